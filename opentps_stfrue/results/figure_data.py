"""`figure_data.npz`: the 2D arrays that a report's figures need and that the other files of a check do not hold.

The figures show three orthogonal planes through the high-dose region. A plane is identified by the [z, y, x] axis to
which it is perpendicular: 0 is axial, 1 coronal and 2 sagittal. Planes keep the file far smaller than volumes would.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.analysis.wet_maps import WetChangeMap
from opentps_stfrue.errors import translate_read_errors
from opentps_stfrue.imaging.arrays import Box, find_bounding_box
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.imaging.grid import get_array_view, get_mask_array, get_spacing_zyx, indices_to_points
from opentps_stfrue.results.record import DAMAGED_RESULT_REMEDY

if TYPE_CHECKING:
    from opentps_stfrue.analysis.anatomical_change import AnatomicalChanges
    from opentps_stfrue.imaging.structures.model import Structure

FIGURE_DATA_FILE_NAME = "figure_data.npz"
AXIAL = 0

_HIGH_DOSE_FRACTION = 0.7
_BODY_MARGIN_MM = 20

type Planes = tuple[np.ndarray, ...]
"""The axial, coronal and sagittal plane of one image."""


@dataclass(frozen=True)
class PlaneGeometry:
    """The three planes through the voxel `centre_index` of the planning grid, cropped to `box`. All are [z, y, x]."""

    centre_index: np.ndarray
    box: Box
    spacing_mm: np.ndarray

    def extract_planes(self, image: sitk.Image) -> Planes:
        """Copy the planes of an image on the planning grid. The coronal and sagittal planes have the head on top."""
        volume = get_array_view(image)
        planes = []
        for axis, index in enumerate(self.centre_index):
            plane = volume[(*self.box[:axis], index, *self.box[axis + 1 :])]
            planes.append(np.array(plane if axis == AXIAL else plane[::-1]))
        return tuple(planes)


@dataclass(frozen=True)
class AnatomyMaps:
    """The anatomical changes, projected to 2D. Rows run along z, and NaN marks where the CBCT shows no body."""

    skin_displacement_mm: np.ndarray
    """[z, sector], outwards. The sectors run from the back through the right, the front and the left."""
    gained_tissue_mm: np.ndarray
    """[z, x]: the thickness along y of gas or lung that became tissue, minus that of the reverse change."""
    density_change_hu: np.ndarray
    """[z, x]: the largest other change along y."""
    z_range_mm: np.ndarray
    """The patient coordinates of the outer edges of the first and last row."""


@dataclass(frozen=True)
class FigureData:
    """The content of the file. The CTs include their density overrides."""

    geometry: PlaneGeometry
    planning_hu: Planes
    sct_hu: Planes
    cbct_hu: Planes
    daily_body: Planes
    interval_width_hu: np.ndarray
    """The axial plane of the upper CT minus the lower CT."""
    planning_masks: np.ndarray
    """[structure, y, x]: the axial plane of each structure as drawn on the planning CT, in the record's order."""
    anatomy_maps: AnatomyMaps
    wet_maps: tuple[WetChangeMap, ...]
    """The change in water-equivalent thickness for each beam, in the record's order."""


def extract_figure_data(
    *,
    cts: Mapping[str, sitk.Image],
    cbct: sitk.Image,
    daily_body: sitk.Image,
    planning_dose: sitk.Image,
    planning_structures: Sequence[Structure],
    changes: AnatomicalChanges,
    wet_maps: Sequence[WetChangeMap],
) -> FigureData:
    """Extract the figure data from images on the planning grid. `cts` are by role, with their density overrides."""
    geometry = _select_planes(planning_dose, daily_body)
    lower_hu = geometry.extract_planes(cts[CtRole.LOWER])[AXIAL]
    upper_hu = geometry.extract_planes(cts[CtRole.UPPER])[AXIAL]
    return FigureData(
        geometry=geometry,
        planning_hu=geometry.extract_planes(cts[CtRole.PLANNING]),
        sct_hu=geometry.extract_planes(cts[CtRole.SCT]),
        cbct_hu=geometry.extract_planes(cbct),
        daily_body=geometry.extract_planes(daily_body),
        interval_width_hu=upper_hu - lower_hu,
        planning_masks=np.array(
            [_extract_axial_mask(structure, geometry, daily_body) for structure in planning_structures]
        ),
        anatomy_maps=_project_changes(changes, daily_body),
        wet_maps=tuple(wet_maps),
    )


def write_figure_data(figure_data: FigureData, path: Path) -> None:
    """Write the arrays without loss, so that the figures of a loaded result equal the original ones."""
    geometry = figure_data.geometry
    anatomy_maps = figure_data.anatomy_maps
    arrays = {
        "centre_index": geometry.centre_index,
        "box": np.array([[side.start, side.stop] for side in geometry.box]),
        "spacing_mm": geometry.spacing_mm,
        "interval_width_hu": figure_data.interval_width_hu,
        "planning_masks": figure_data.planning_masks,
        "skin_displacement_mm": anatomy_maps.skin_displacement_mm,
        "gained_tissue_mm": anatomy_maps.gained_tissue_mm,
        "density_change_hu": anatomy_maps.density_change_hu,
        "z_range_mm": anatomy_maps.z_range_mm,
        "wet_origins_mm": np.array([wet_map.origin_mm for wet_map in figure_data.wet_maps]),
    }
    for axis in range(3):
        arrays[f"planning_hu_{axis}"] = figure_data.planning_hu[axis]
        arrays[f"sct_hu_{axis}"] = figure_data.sct_hu[axis]
        arrays[f"cbct_hu_{axis}"] = figure_data.cbct_hu[axis]
        arrays[f"daily_body_{axis}"] = figure_data.daily_body[axis]
    for index, wet_map in enumerate(figure_data.wet_maps):
        arrays[f"wet_change_mm_{index}"] = np.array([wet_map.change_mm, wet_map.low_mm, wet_map.high_mm])
    np.savez_compressed(path, allow_pickle=False, **arrays)


def read_figure_data(path: Path) -> FigureData:
    """Read the file that `write_figure_data` wrote."""
    with (
        translate_read_errors(path, "the figure data of a result", DAMAGED_RESULT_REMEDY),
        path.open("rb") as file,
        np.load(file, allow_pickle=False) as arrays,
    ):

        def read_planes(name: str) -> Planes:
            return tuple(arrays[f"{name}_{axis}"] for axis in range(3))

        box = tuple(slice(start, stop) for start, stop in arrays["box"].tolist())
        return FigureData(
            geometry=PlaneGeometry(arrays["centre_index"], box, arrays["spacing_mm"]),
            planning_hu=read_planes("planning_hu"),
            sct_hu=read_planes("sct_hu"),
            cbct_hu=read_planes("cbct_hu"),
            daily_body=read_planes("daily_body"),
            interval_width_hu=arrays["interval_width_hu"],
            planning_masks=arrays["planning_masks"],
            anatomy_maps=AnatomyMaps(
                skin_displacement_mm=arrays["skin_displacement_mm"],
                gained_tissue_mm=arrays["gained_tissue_mm"],
                density_change_hu=arrays["density_change_hu"],
                z_range_mm=arrays["z_range_mm"],
            ),
            wet_maps=tuple(
                WetChangeMap((x_mm, y_mm), *arrays[f"wet_change_mm_{index}"])
                for index, (x_mm, y_mm) in enumerate(arrays["wet_origins_mm"].tolist())
            ),
        )


def _select_planes(planning_dose: sitk.Image, daily_body: sitk.Image) -> PlaneGeometry:
    """Centre the planes on the high-dose voxel that is nearest to the centroid of all high-dose voxels."""
    spacing_mm = get_spacing_zyx(daily_body)
    dose_gy = get_array_view(planning_dose)
    high_dose_indices = np.argwhere(dose_gy >= _HIGH_DOSE_FRACTION * dose_gy.max())
    distances_mm = np.linalg.norm((high_dose_indices - high_dose_indices.mean(axis=0)) * spacing_mm, axis=1)
    centre_index = high_dose_indices[distances_mm.argmin()].copy()
    visible_region = get_mask_array(daily_body).copy()
    visible_region[tuple(centre_index)] = True
    return PlaneGeometry(centre_index, find_bounding_box(visible_region, _BODY_MARGIN_MM / spacing_mm), spacing_mm)


def _extract_axial_mask(structure: Structure, geometry: PlaneGeometry, grid: sitk.Image) -> np.ndarray:
    plane = np.zeros((grid.GetHeight(), grid.GetWidth()), bool)
    slice_index = geometry.centre_index[AXIAL] - structure.box[AXIAL].start
    if 0 <= slice_index < len(structure.mask):
        plane[structure.box[1:]] = structure.mask[slice_index]
    return plane[geometry.box[1:]]


def _project_changes(changes: AnatomicalChanges, grid: sitk.Image) -> AnatomyMaps:
    """Project the changes of gas and density along y. `grid` is the planning grid."""
    slice_thickness_mm, row_spacing_mm, _ = changes.spacing_mm
    first_z_mm = indices_to_points(grid, np.array([changes.box[0].start, 0, 0]))[2]
    slice_count = len(changes.daily_body)
    nan_outside_body = np.where(changes.daily_body.any(axis=1), 0, np.nan)
    largest_change_rows = np.abs(changes.density_change_hu).argmax(axis=1, keepdims=True)
    largest_change_hu = np.take_along_axis(changes.density_change_hu, largest_change_rows, 1)[:, 0]
    return AnatomyMaps(
        skin_displacement_mm=changes.skin_displacement_mm,
        gained_tissue_mm=nan_outside_body - changes.gas_change.sum(axis=1) * row_spacing_mm,
        density_change_hu=nan_outside_body + largest_change_hu,
        z_range_mm=np.array(
            [first_z_mm - slice_thickness_mm / 2, first_z_mm + (slice_count - 0.5) * slice_thickness_mm]
        ),
    )
