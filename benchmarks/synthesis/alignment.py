"""Rigid registration: its error on simulated CBCTs, and its dependence on the start for the real CBCT."""

import zlib
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from benchmarks.measure import Figures, run_benchmarks
from opentps_stfrue.dicom.readers.ct_series import read_scan
from opentps_stfrue.imaging.field_of_view import compute_signal_hull
from opentps_stfrue.imaging.grid import resample_image
from opentps_stfrue.imaging.image_io import read_image
from opentps_stfrue.imaging.registration.rigid import RigidRegistration
from opentps_stfrue.imaging.registration.transforms import SetupOffset
from opentps_stfrue.synthesis.priors import segment_priors
from tests import public_data
from tests.builders.image_space_cbct import change_weight, simulate_image_space_cbct


def _create_registration(cbct: sitk.Image, planning_ct: sitk.Image) -> RigidRegistration:
    return RigidRegistration(cbct, compute_signal_hull(cbct), planning_ct, segment_priors(planning_ct).body)


def _sample_setup_error(ct: sitk.Image, rng: np.random.Generator) -> sitk.Euler3DTransform:
    centre_mm = ct.TransformContinuousIndexToPhysicalPoint([size / 2 for size in ct.GetSize()])
    return sitk.Euler3DTransform(centre_mm, *np.radians(rng.uniform(-3, 3, 3)), rng.uniform(-8, 8, 3))


def _summarise_offsets(offsets: list[SetupOffset]) -> Figures:
    sizes = {"mm": [offset.distance_mm for offset in offsets], "deg": [offset.angle_deg for offset in offsets]}
    return {
        f"{statistic.__name__}_{unit}": round(float(statistic(values)), 2)
        for unit, values in sizes.items()
        for statistic in (np.median, np.max)
    }


def measure_simulated_match(work_directory: Path, small: bool) -> Figures:
    """Register the test patients and the trunks, after 4 mm of weight loss and up to 8 mm and 3° on each axis."""
    cts = public_data.list_cts("head-neck", "test") | public_data.list_trunk_cts()
    errors = []
    for patient, ct_path in list(cts.items())[:: 12 if small else 1]:
        ct = read_image(ct_path).image
        rng = np.random.default_rng([zlib.crc32(patient.encode()), 0])
        true_transform = _sample_setup_error(ct, rng)
        daily_ct = resample_image(change_weight(ct, 4, rng), ct, None, true_transform.GetInverse())
        registration = _create_registration(simulate_image_space_cbct(daily_ct, rng, field_mm=260), ct)
        centre_mm = registration.compute_overlap_centre_mm(true_transform)
        errors.append(SetupOffset.from_transforms(true_transform, registration.search_globally(), centre_mm))
    return _summarise_offsets(errors)


def measure_real_match(work_directory: Path, small: bool) -> Figures:
    """Register the pancreas CBCT from several starts. It has no true transform, so the spread is about the first."""
    directory = public_data.unpack_dataset("pancreas")
    rng = np.random.default_rng(0)
    identity = sitk.Euler3DTransform()
    planning_ct = read_scan(directory / "planning-ct").image
    registration = _create_registration(read_scan(directory / "cbct").image, planning_ct)
    reference = registration.refine(identity)
    centre_mm = registration.compute_overlap_centre_mm(identity)
    starts = [
        registration.search_globally(),
        *(_sample_setup_error(planning_ct, rng) for _ in range(0 if small else 5)),
    ]
    offsets = [SetupOffset.from_transforms(reference, registration.refine(start), centre_mm) for start in starts]
    residual = SetupOffset.from_transforms(identity, reference, centre_mm)
    return {"shift_mm": residual.shift_mm, "rotation_deg": residual.rotation_deg, "spread": _summarise_offsets(offsets)}


if __name__ == "__main__":
    run_benchmarks(__doc__, {"simulated-match": measure_simulated_match, "real-match": measure_real_match})
