"""The hot spot: the highest dose in the patient's tissue, whether or not a structure contains it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from opentps_stfrue.analysis.dvh_metrics import DoseOnCt
from opentps_stfrue.analysis.summary import describe_hot_spot
from opentps_stfrue.dose.distribution import MIN_TISSUE_HU
from opentps_stfrue.imaging.grid import (
    get_array_view,
    get_mask_array,
    get_spacing_zyx,
    indices_to_points,
    points_to_indices,
    resample_image,
)
from opentps_stfrue.imaging.structures.model import Structure

_SMOOTHING_MM = 2.5
"""The maximum of a Monte Carlo dose is mostly noise, so such a dose is smoothed by a Gaussian of this sigma."""


@dataclass(frozen=True)
class HotSpot:
    """The maximum of the daily dose. Doses are in Gy(RBE).

    Attributes:
        dose_gy: The daily maximum.
        position_mm: Its DICOM patient coordinates.
        structures: The names of the structures that contain it.
        planning_dose_gy: The maximum of the planning dose, which may be at another position.
        is_smoothed: Whether the daily dose was smoothed against statistical noise.
    """

    dose_gy: float
    position_mm: tuple[float, ...]
    structures: tuple[str, ...]
    planning_dose_gy: float
    is_smoothed: bool

    def __str__(self) -> str:
        return describe_hot_spot(
            self.dose_gy, self.position_mm, self.structures, self.planning_dose_gy, self.is_smoothed
        )


def find_hot_spot(planning_dose: DoseOnCt, daily_dose: DoseOnCt, daily_structures: Sequence[Structure]) -> HotSpot:
    """Find the maximum of `daily_dose`, and those of `daily_structures` that contain it."""
    dose_gy, position_mm = _find_maximum(daily_dose)
    planning_dose_gy, _ = _find_maximum(planning_dose)
    index = np.rint(points_to_indices(daily_dose.body, position_mm)).astype(int)
    names = tuple(structure.name for structure in daily_structures if _contains_voxel(structure, index))
    rounded_position_mm = tuple(position_mm.round(1).tolist())
    return HotSpot(dose_gy, rounded_position_mm, names, planning_dose_gy, daily_dose.dose.is_stochastic)


def _contains_voxel(structure: Structure, index: np.ndarray) -> bool:
    box_index = index - [axis_range.start for axis_range in structure.box]
    is_in_box = ((box_index >= 0) & (box_index < structure.mask.shape)).all()
    return bool(is_in_box and structure.mask[tuple(box_index)])


def _find_maximum(dose_on_ct: DoseOnCt) -> tuple[float, np.ndarray]:
    """Return the highest dose in the tissue of the body, and its patient coordinates in mm."""
    ct = dose_on_ct.dose.ct
    is_tissue = get_mask_array(resample_image(dose_on_ct.body, ct)) & (get_array_view(ct) > MIN_TISSUE_HU)
    dose_gy = get_array_view(dose_on_ct.dose.mean) * is_tissue
    if dose_on_ct.dose.is_stochastic:
        smoothed_gy, tissue_weight = (
            ndimage.gaussian_filter(values.astype("f4"), _SMOOTHING_MM / get_spacing_zyx(ct), truncate=2)
            for values in (dose_gy, is_tissue)
        )
        dose_gy = is_tissue * smoothed_gy / tissue_weight.clip(0.01)
    index = np.unravel_index(dose_gy.argmax(), dose_gy.shape)
    return float(dose_gy[index]), indices_to_points(ct, np.array(index))
