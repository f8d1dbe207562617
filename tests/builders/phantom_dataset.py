"""Prepared datasets of a neck phantom at any image size, with noise for its CBCT."""

import numpy as np
from scipy import ndimage

from opentps_stfrue.datasets.prepared import read_entry, write_index, write_sample
from opentps_stfrue.datasets.sample import MASK_NAMES, SampleMetadata, TrainingSample
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.imaging.sidecar import ScanSidecar
from opentps_stfrue.simulation.phantom import create_neck_phantom
from opentps_stfrue.workflow.research.prepare import write_split


def write_phantom_dataset(directory, patients, image_size=416):
    """Write the dataset unless it exists. `patients` maps each name to its split and its slice count.

    One CBCT voxel in 200 has an error that can span the whole HU window, as at metal.
    """
    if (directory / "split.csv").exists():
        return directory
    directory.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    neck_hu = get_array_view(create_neck_phantom()[0])[::8]
    neck_hu = ndimage.zoom(neck_hu, (1, *(image_size / np.array(neck_hu.shape[1:]))), order=1)
    for patient, (_, slice_count) in patients.items():
        true_hu = neck_hu[rng.integers(len(neck_hu), size=slice_count)]
        cbct_hu = true_hu + 40 * rng.standard_normal(true_hu.shape, "f4")
        outlier_count = cbct_hu.size // 200
        cbct_hu.ravel()[rng.integers(cbct_hu.size, size=outlier_count)] = rng.uniform(-1000, 3071, outlier_count)
        masks = {name: true_hu > _get_threshold_hu(name) for name in MASK_NAMES}
        metadata = SampleMetadata(
            patient=patient,
            scan="",
            description=ScanSidecar(simulated=True),
            has_planning=True,
            deformed=False,
            fingerprints=(),
            spacing_mm=(3, 224 / image_size, 224 / image_size),
            middle_yx=(image_size // 2, image_size // 2),
        )
        volumes = {"truth": true_hu, "cbct": cbct_hu, "harmonised": cbct_hu, "planning": true_hu, "deformed": true_hu}
        write_sample(TrainingSample.from_arrays(metadata, volumes, masks), directory / f"{patient}.npy")
    write_index([read_entry(directory / f"{patient}.npy") for patient in patients], directory)
    write_split({patient: split for patient, (split, _) in patients.items()}, directory / "split.csv")
    return directory


def _get_threshold_hu(mask_name):
    if "bone" in mask_name:
        return 200
    return -500 if "body" in mask_name or mask_name == "scored" else -2000
