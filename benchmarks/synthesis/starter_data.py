"""The starter model's simulated scans, as prepared datasets. A scan that exists is not simulated again."""

import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.datasets import prepared
from opentps_stfrue.datasets.dataset import ScanDataset, open_dataset
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.arrays import find_bounding_box
from opentps_stfrue.imaging.grid import create_image_like, crop_image, get_array_view, get_spacing_zyx
from opentps_stfrue.imaging.image_io import read_image
from opentps_stfrue.imaging.morphology import dilate, erode, fill_holes
from opentps_stfrue.imaging.sidecar import ScanSidecar
from opentps_stfrue.simulation.tissue_changes import TissueChanges
from opentps_stfrue.simulation.treatment_day import TreatmentDay, simulate_day
from opentps_stfrue.workflow.research.prepare import write_split
from opentps_stfrue.workflow.research.simulate import create_scan_rng, read_adjacent_structures, write_day
from tests import public_data

WORK_DIRECTORY = public_data.ROOT / "build" / "starter"
BODY_SITE = "head and neck"
BODY_SITES = {"head-neck": BODY_SITE, "neck": BODY_SITE, "thorax": "thorax"}
"""The body site of each data set that has calibration and test patients."""

DATASETS_BY_SITE = {BODY_SITE: ("head-neck", "neck"), "thorax": ("thorax",)}

_TARGET_RADIUS_MM = 16.0

_DAY_COUNTS = {"head-neck": 4, "neck": 24, "thorax": 12, "trunk": 25}
"""The number of training slabs of each patient, by data set."""


class _ScanSpec(NamedTuple):
    source: str
    ct_path: Path
    day_index: int
    is_augmented: bool = False


def prepare_held_out_set(
    dataset_names: Sequence[str], split: str, work_directory: Path = WORK_DIRECTORY, scan_count: int | None = None
) -> Path:
    """Prepare one scan of each `calibration` or `test` patient of the data sets, as `stfrue prepare` would."""
    directory = work_directory / "-".join([*dataset_names, split])
    if not prepared.is_prepared(directory):
        directory.mkdir(parents=True, exist_ok=True)
        ct_paths = [path for name in dataset_names for path in public_data.list_cts(name, split).values()]
        entries = [simulate_patient(path, work_directory).entries[0] for path in ct_paths[:scan_count]]
        for entry in entries:
            for path in (entry.files["arrays"], entry.files["arrays"].with_suffix(".json")):
                (directory / path.name).unlink(missing_ok=True)
                (directory / path.name).hardlink_to(path)
        prepared.write_index(entries, directory)
    return directory


def simulate_patient(ct_path: Path, work_directory: Path = WORK_DIRECTORY, body_site: str | None = None) -> ScanDataset:
    """Return the first simulated day of a CT as a dataset of one scan, with its structures and its stored arrays.

    A patient without a target gets a spherical one. The default `body_site` is that of the CT's data set.
    """
    dataset_name, patient = ct_path.parts[-3:-1]
    directory = work_directory / "patients" / patient
    if not directory.exists():
        source = f"{dataset_name}/{patient}"
        ct = read_image(ct_path)
        rng = create_scan_rng(source, 0)
        day = simulate_day(ct.image, rng, structures=read_adjacent_structures(ct_path, ct))
        if dataset_name in ("neck", "thorax"):
            day.structures["PTV"] = _seed_target(day, rng)
        partial_directory = directory.with_name(f"{patient}.part")
        shutil.rmtree(partial_directory, ignore_errors=True)
        write_day(
            day, partial_directory / patient, ScanSidecar(source=source, site=body_site or BODY_SITES[dataset_name])
        )
        partial_directory.rename(directory)
    return open_dataset(directory).cache_samples(work_directory / "arrays", with_guide=True)


def _seed_target(day: TreatmentDay, rng: np.random.Generator) -> sitk.Image:
    """Return a sphere around a random point of deep soft tissue in the CBCT, beside a lung if there is one."""
    ct = day.images["pct"]
    spacing_mm = get_spacing_zyx(ct)
    anatomy = TissueChanges(get_array_view(ct), spacing_mm)
    is_scanned = erode(np.pad(fill_holes(get_array_view(day.images["cbct"]) > -700), 1), 25.0, spacing_mm)
    candidates = is_scanned[1:-1, 1:-1, 1:-1] & (np.abs(anatomy.hu) < 100)
    if anatomy.is_chest:
        candidates &= dilate(anatomy.lung, 8.0, spacing_mm)
    return create_sphere(ct, rng.choice(np.argwhere(candidates)), _TARGET_RADIUS_MM)


def create_sphere(grid: sitk.Image, centre_index: np.ndarray, radius_mm: float) -> sitk.Image:
    """Return the mask of a sphere around the [z, y, x] index `centre_index`."""
    indices = np.indices(get_array_view(grid).shape, sparse=True)
    offsets_mm = [(indices[axis] - centre_index[axis]) * get_spacing_zyx(grid)[axis] for axis in range(3)]
    return create_image_like(sum(offset_mm**2 for offset_mm in offsets_mm) < radius_mm**2, grid)


def prepare_first_days(directory: Path, cts: dict[str, Path]) -> Path:
    """Prepare the first simulated day of each CT. A key of `cts` names the patient and seeds the simulation."""
    return _prepare_dataset(directory, [_ScanSpec(source, ct_path, 0) for source, ct_path in cts.items()])


def prepare_validation_set(work_directory: Path = WORK_DIRECTORY, scan_count: int | None = None) -> Path:
    """Prepare two whole scans of each of the training patients who are left out of the loss."""
    scans = [
        _ScanSpec(source, ct_path, day_index)
        for source, ct_path in _list_validation_cts().items()
        for day_index in (0, 1)
    ]
    return _prepare_dataset(work_directory / "validation", scans[:scan_count])


def prepare_training_set(work_directory: Path = WORK_DIRECTORY, small: bool = False, multiplier: int = 1) -> Path:
    """Prepare augmented slabs of the training patients of all sites. `multiplier` scales their number."""
    cts = public_data.list_cts("head-neck", "train")
    validation_cts = {}
    if not small:
        cts |= public_data.list_cts("neck", "train") | public_data.list_cts("thorax", "train")
        cts |= public_data.list_trunk_cts()
        validation_cts = _list_validation_cts()
    scans = [
        _ScanSpec(source, ct_path, day_index, is_augmented=True)
        for source, ct_path in cts.items()
        for day_index in range(4 if source in validation_cts else multiplier * _DAY_COUNTS[source.partition("/")[0]])
    ]
    scans = scans[: 2 if small else None]
    directory = _prepare_dataset(work_directory / f"train-{multiplier}", scans)
    split = {scan.ct_path.parent.name: "validation" if scan.source in validation_cts else "train" for scan in scans}
    write_split(split, directory / "split.csv")
    return directory


def _list_validation_cts() -> dict[str, Path]:
    return dict(ct for name in BODY_SITES for ct in list(public_data.list_cts(name, "train").items())[1::10])


def _prepare_dataset(directory: Path, scans: list[_ScanSpec]) -> Path:
    if not prepared.is_prepared(directory):
        directory.mkdir(parents=True, exist_ok=True)
        if len(scans) < 5:
            array_paths = [_prepare_scan(directory, scan) for scan in scans]
        else:
            with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
                array_paths = list(pool.map(partial(_prepare_scan, directory), scans))
        prepared.write_index(map(prepared.read_entry, filter(Path.exists, array_paths)), directory)
    return directory


def _prepare_scan(directory: Path, scan: _ScanSpec) -> Path:
    """Return the path of the scan's arrays. It does not exist if an augmented scan is too poor to be loaded."""
    patient = scan.ct_path.parent.name
    array_path = directory / f"{patient}-{scan.day_index}.npy"
    if array_path.exists():
        return array_path
    rng = create_scan_rng(scan.source, scan.day_index)
    ct = read_image(scan.ct_path).image
    day = simulate_day(_sample_slab(ct, rng) if scan.is_augmented else ct, rng, scan.is_augmented)
    with tempfile.TemporaryDirectory() as temporary_directory:
        sidecar = ScanSidecar(source=scan.source, site=BODY_SITES.get(scan.source.partition("/")[0]))
        write_day(day, Path(temporary_directory, patient, f"scan-{scan.day_index + 1}"), sidecar)
        dataset = open_dataset(Path(temporary_directory))
        try:
            prepared.write_sample(dataset.load_sample(dataset.entries[0], with_guide=True), array_path)
        except InputError:
            if not scan.is_augmented:
                raise
    return array_path


def _sample_slab(ct: sitk.Image, rng: np.random.Generator) -> sitk.Image:
    """Return some slices of `ct`, rescaled and sometimes resampled: many short scans train better than few long."""
    ct = crop_image(ct, find_bounding_box(get_array_view(ct) > -500, (0, 12, 12)))
    pixel_mm = ct.GetSpacing()[0]
    slice_count = 20 if pixel_mm > 3.2 else 12
    start = int(rng.integers(max(ct.GetDepth() - slice_count, 0) + 1))
    slab = ct[:, :, start : start + slice_count]
    slab.SetSpacing((np.array(slab.GetSpacing()) * rng.uniform(1 if pixel_mm < 1.5 else 0.85, 1.15)).tolist())
    if rng.random() < 0.2:
        factor = 0.7 if pixel_mm < 1.5 else 1.4
        zoom = np.array([factor, factor, 1])
        size = (slab.GetSize() * zoom).astype(int).tolist()
        spacing_mm = (slab.GetSpacing() / zoom).tolist()
        slab = sitk.Resample(
            slab, size, sitk.Transform(), sitk.sitkBSpline, slab.GetOrigin(), spacing_mm, slab.GetDirection(), -1000
        )
    return slab
