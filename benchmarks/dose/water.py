"""The plan `plan03` in water against RayStation's dose, by pymedphys's gamma index."""

from pathlib import Path

import numpy as np
import pydicom
import pymedphys
import SimpleITK as sitk

from benchmarks.dose.commands import run_dose_command
from benchmarks.measure import Figures, run_benchmarks
from opentps_stfrue.imaging.grid import get_array_view
from tests import public_data

_HALF_WIDTHS_MM = np.array([100, 102.5, 102.5])  # Of the box `External`, in z, y and x.
_VOXEL_MM = 2.5


def write_plan03_phantom(work_directory: Path) -> tuple[Path, Path]:
    """Write the CT of the water phantom, and return its path and that of the plan."""
    shape = (2 * _HALF_WIDTHS_MM / _VOXEL_MM).astype(int)
    ct = sitk.GetImageFromArray(np.pad(np.zeros(shape, "i2"), 2, constant_values=-1000))
    ct.SetSpacing([_VOXEL_MM] * 3)
    ct.SetOrigin((-_HALF_WIDTHS_MM[::-1] - 1.5 * _VOXEL_MM).tolist())
    ct_path = work_directory / "water.nii.gz"
    sitk.WriteImage(ct, ct_path)
    return ct_path, public_data.unpack_dataset("proton-water") / "plan03_ramp_full" / "ramped_2Gy_ver2_full.dcm"


def measure_plan03(work_directory: Path, small: bool) -> Figures:
    """Compare the default dose with RayStation's. A `small` run uses the fast engine, and every fourth point."""
    ct, plan = write_plan03_phantom(work_directory)
    dose_directory = work_directory / "dose"
    engine = ("--engine", "fast") if small else ("--primaries", 1.5e7)
    record = run_dose_command("dose", dose_directory, "--ct", ct, "--plan", plan, *engine, small=small)

    # RayStation's dose is that of a base plan whose beams run along y, so ours is rotated by 90° about z.
    (reference_path,) = plan.parent.glob("RD*.3000.*")
    gy_per_unit = float(pydicom.dcmread(reference_path).DoseGridScaling)
    reference = sitk.ReadImage(reference_path, sitk.sitkFloat32) * gy_per_unit
    rotation = sitk.Euler3DTransform((0, 0, 0), 0, 0, np.pi / 2)
    evaluated = sitk.Resample(sitk.ReadImage(dose_directory / "dose.nii.gz"), reference, rotation)
    evaluated_gy = get_array_view(evaluated).astype(float)
    axes_mm = [
        origin_mm + 2.0 * np.arange(size)
        for origin_mm, size in zip(reference.GetOrigin()[::-1], reference.GetSize()[::-1], strict=True)
    ]
    points_mm = np.stack(np.meshgrid(*axes_mm, indexing="ij"), axis=-1)
    reference_gy = get_array_view(reference) * (np.abs(points_mm) < _HALF_WIDTHS_MM - 1).all(axis=-1)
    high_dose_region = reference_gy >= 0.8 * reference_gy.max()
    stride = 4 if small else 1
    gamma = pymedphys.gamma(
        tuple(axis_mm[::stride].copy() for axis_mm in axes_mm),
        reference_gy[::stride, ::stride, ::stride].astype(float),
        tuple(axes_mm),
        evaluated_gy,
        3,
        3,
        lower_percent_dose_cutoff=10,
        max_gamma=1.1,
        skip_once_passed=True,
        global_normalisation=float(reference_gy.max()),
    )
    return {
        "ours_over_raystation": float(evaluated_gy[high_dose_region].mean() / reference_gy[high_dose_region].mean()),
        "gamma_3_3_percent": float(100 * (gamma[~np.isnan(gamma)] <= 1).mean()),
        **{key: record[key] for key in ("wall_s", "dose")},
    }


if __name__ == "__main__":
    run_benchmarks(__doc__, {"plan03": measure_plan03})
