"""Volumes and DVH metrics from contours, against analytic shapes and against dicompyler-core."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pydicom.dicomio
import SimpleITK as sitk

from benchmarks.measure import Figures, run_benchmarks
from opentps_stfrue.analysis.dvh import DEFAULT_METRIC_NAMES, compute_default_metrics_gy
from opentps_stfrue.dicom.readers.rt_dose import DoseFiles, read_planned_dose
from opentps_stfrue.dicom.readers.rt_structure_set import read_structure_set
from opentps_stfrue.imaging.grid import create_image_like, get_voxel_volume_cc, indices_to_points, points_to_indices
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.imaging.structures.model import Structure
from opentps_stfrue.imaging.structures.rasterisation import ContourSet, RoiContours
from tests import public_data

_SPACINGS_MM = ((0.6, 0.6, 1.5), (1.0, 1.0, 2.0), (1.2, 1.2, 3.0))
_CENTRE_GY = 50.0
_GRADIENT_GY_PER_MM = 0.5
_INTEGRATION_POSITIONS = (np.arange(200_000) + 0.5) / 100_000 - 1

type AreaProfile = Callable[[np.ndarray], np.ndarray]
"""The area of a shape's cross-section, in any unit, at positions from −1 to 1 along an axis."""


@dataclass(frozen=True)
class _Shape:
    """A shape of unit half-width. `create_polygons` returns its contours at a height."""

    create_polygons: Callable[[float], list[np.ndarray]]
    volume: float
    x_profile: AreaProfile
    z_profile: AreaProfile


def _create_circle(radius: float) -> np.ndarray:
    angle = np.linspace(0, 2 * np.pi, 180, endpoint=False)
    return radius * np.column_stack([np.cos(angle), np.sin(angle)])


def _compute_half_chord(position: np.ndarray, radius: float = 1.0) -> np.ndarray:
    return np.sqrt((radius**2 - position**2).clip(0))


_SQUARE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)], float)
_SHAPES = {
    "sphere": _Shape(
        lambda z: [_create_circle(np.sqrt(1 - z**2))], 4 / 3 * np.pi, lambda x: 1 - x**2, lambda z: 1 - z**2
    ),
    "cylinder": _Shape(lambda z: [_create_circle(1)], 2 * np.pi, _compute_half_chord, np.ones_like),
    "tube": _Shape(
        lambda z: [_create_circle(1), _create_circle(0.6)],
        2 * np.pi * 0.64,
        lambda x: _compute_half_chord(x) - _compute_half_chord(x, 0.6),
        np.ones_like,
    ),
    "box": _Shape(lambda z: [_SQUARE], 8, np.ones_like, np.ones_like),
}


def _compute_expected_metrics_gy(profile: AreaProfile, half_width_mm: float) -> np.ndarray:
    """Return the default metrics of a symmetric shape, in a dose that rises along the axis of `profile`."""
    areas = profile(_INTEGRATION_POSITIONS)
    colder_volume_fractions = [1 - int(name[1:]) / 100 for name in DEFAULT_METRIC_NAMES[1:]]
    positions = [0, *np.interp(colder_volume_fractions, areas.cumsum() / areas.sum(), _INTEGRATION_POSITIONS)]
    return _CENTRE_GY + _GRADIENT_GY_PER_MM * half_width_mm * np.array(positions)


def _compute_shape_errors(
    shape: _Shape, half_width_mm: float, centre_mm: np.ndarray, heights_mm: np.ndarray, grid: sitk.Image
) -> tuple[float, float]:
    """Contour `shape` at `heights_mm` from its centre, and return its volume and worst metric error in percent."""
    polygons = [
        centre_mm + np.column_stack([half_width_mm * polygon, np.full(len(polygon), height_mm)])
        for height_mm in heights_mm
        for polygon in shape.create_polygons(height_mm / half_width_mm)
    ]
    (structure,) = ContourSet("shape", [RoiContours("shape", polygons)]).rasterise_structures(Scan(grid, "")).structures
    offsets_mm = indices_to_points(grid, np.moveaxis(np.indices(grid.GetSize()[::-1]), 0, -1)) - centre_mm
    metric_errors = []
    for axis, profile in ((0, shape.x_profile), (2, shape.z_profile)):
        dose = create_image_like(_CENTRE_GY + _GRADIENT_GY_PER_MM * offsets_mm[..., axis], grid)
        metrics_gy = compute_default_metrics_gy(structure.sample_image(dose))
        metric_errors.append(metrics_gy / _compute_expected_metrics_gy(profile, half_width_mm) - 1)
    volume_mm3 = 1000 * structure.voxel_count * get_voxel_volume_cc(grid)
    return 100 * abs(volume_mm3 / (shape.volume * half_width_mm**3) - 1), 100 * float(np.abs(metric_errors).max())


def measure_analytic_shapes(work_directory: Path, small: bool) -> Figures:
    """Measure shapes of 24 to 84 mm, off the voxel centres, in a dose that rises by 1% a millimetre along x or z."""
    rng = np.random.default_rng(0)
    errors_by_case = {}
    spacings_mm = _SPACINGS_MM[1:] if small else _SPACINGS_MM
    half_widths_mm = (12,) if small else (12, 24, 42)
    for spacing_mm, half_width_mm, is_between_slices in itertools.product(spacings_mm, half_widths_mm, (False, True)):
        grid = sitk.Image([int((2 * half_width_mm + 14) / step_mm) for step_mm in spacing_mm], sitk.sitkFloat32)
        grid.SetSpacing(spacing_mm)
        slice_mm = spacing_mm[2]
        heights_mm = np.arange(slice_mm / 2 - half_width_mm, half_width_mm, slice_mm)
        centre_z_mm = slice_mm * (1 + 0.4 * is_between_slices) - heights_mm[0]
        centre_mm = np.array([*(half_width_mm + rng.uniform(5, 7, 2)), centre_z_mm])
        for name, shape in _SHAPES.items():
            case = f"{name} {2 * half_width_mm} mm, slices {slice_mm} mm{', between them' * is_between_slices}"
            errors_by_case[case] = _compute_shape_errors(shape, half_width_mm, centre_mm, heights_mm, grid)
    worst_volume_case = max(errors_by_case, key=lambda case: errors_by_case[case][0])
    worst_metric_case = max(errors_by_case, key=lambda case: errors_by_case[case][1])
    return {
        "cases": len(errors_by_case),
        "worst_volume_percent": errors_by_case[worst_volume_case][0],
        "worst_metric_percent": errors_by_case[worst_metric_case][1],
        "worst_cases": [worst_volume_case, worst_metric_case],
        "median_percent": np.median(list(errors_by_case.values()), axis=0).tolist(),
    }


def _compute_named_metrics_gy(structure: Structure, dose: sitk.Image) -> dict[str, float]:
    metrics_gy = compute_default_metrics_gy(structure.sample_image(dose))
    return dict(zip(DEFAULT_METRIC_NAMES, metrics_gy.round(3).tolist(), strict=True))


def measure_dicompyler(work_directory: Path, small: bool) -> Figures:
    """Compare the DVH metrics of RayStation's dose and structures for `plan03`.

    `polygon_cc` is the contours' area times their pitch. dicompyler samples the dose only on the contours' planes, so
    our metrics are also given on those.
    """
    pydicom.dicomio.read_file = pydicom.dcmread  # dicompyler's last release uses the old name.
    from dicompylercore import dicomparser, dvhcalc

    directory = public_data.unpack_dataset("proton-water") / "plan03_ramp_full"
    (structures_path,) = directory.glob("RS*")
    (dose_path,) = directory.glob("RD*.3000.*")
    dose = read_planned_dose(DoseFiles.from_path(dose_path), Scan(sitk.Image([2] * 3, sitk.sitkFloat32), "no CT"))
    voxel_cc = get_voxel_volume_cc(dose)
    structures = read_structure_set(structures_path).rasterise_structures(Scan(dose, "dose")).structures
    parser = dicomparser.DicomParser(str(structures_path))
    figures = {}
    for structure in structures[:2] if small else structures:
        planes = parser.GetStructureCoordinates(structure.observation.number)
        reference_dvh = dvhcalc.get_dvh(str(structures_path), str(dose_path), structure.observation.number)
        polygons = [np.array(contour["data"], float).T for plane in planes.values() for contour in plane]
        area_mm2 = sum(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y, _ in polygons)
        plane_indices = points_to_indices(dose, np.array([polygon[:, 0] for polygon in polygons]))[:, 0]
        snapped_indices = structure.sample_indices.copy()
        snapped_indices[:, 0] = plane_indices[np.abs(snapped_indices[:, :1] - plane_indices).argmin(axis=1)]
        volume_cc = (structure.voxel_count + structure.outside_voxel_count) * voxel_cc
        figures[structure.name] = {
            "polygon_cc": area_mm2 * parser.CalculatePlaneThickness(planes) / 1000,
            "ours": _compute_named_metrics_gy(structure, dose) | {"volume_cc": volume_cc},
            "ours_on_planes": _compute_named_metrics_gy(replace(structure, sample_indices=snapped_indices), dose),
            "dicompyler": {
                "Dmean": round(float(reference_dvh.mean), 3),
                **{name: float(reference_dvh.statistic(name).value) for name in DEFAULT_METRIC_NAMES[1:]},
                "volume_cc": float(reference_dvh.volume),
            },
            "beyond_the_dose_grid_cc": structure.outside_voxel_count * voxel_cc,
        }
    return figures


if __name__ == "__main__":
    run_benchmarks(__doc__, {"analytic": measure_analytic_shapes, "dicompyler": measure_dicompyler})
