"""The arrays from which a network predicts one scan's synthetic CT.

The priors are the body and bone masks that the network receives.
"""

from dataclasses import dataclass

import numpy as np

from opentps_stfrue.imaging.arrays import Box, find_bounding_box
from opentps_stfrue.synthesis.haze import HAZE_FEATURE_COUNT, measure_haze

BODY_SEARCH_MARGIN_MM = 40.0
"""The daily body is assumed to lie within this distance of the planning body's bounding box."""


class NoCommonTissueError(ValueError):
    """The field of view contains too little of the planning CT's soft tissue for a comparison."""


@dataclass(frozen=True)
class NetworkInput:
    """A CBCT with its priors, as [z, y, x] arrays on one grid. Images in HU are cropped to `box`, and masks are not.

    Attributes:
        box: The part of the grid that the network sees.
        raw_hu: The uncorrected CBCT.
        cbct_hu: The CBCT that the network sees: shading-corrected, if the network was trained that way.
        body: The body prior, which in a check is segmented from the planning CT.
        bone: The bone prior, likewise.
        fov: The CBCT's field of view.
        spacing_mm: The voxel size.
        centre_yx: The index of the centre of `body` inside `fov`.
        deformed_planning_hu: The planning CT without contrast agent, deformed to the CBCT and continuously beyond it,
            on the whole grid. It is None for a network that takes no guide.
        adjacent_slices_hu: The preceding and the following slice of each slice of `cbct_hu`, if `cbct_hu` is a
            selection of non-consecutive slices.
        uncropped_raw_hu: `raw_hu` on the whole grid. Without it, external objects are compared only inside `box`.
        scan_haze: The result of `measure_haze` for the whole scan, if this input is only a patch of it.
    """

    box: Box
    raw_hu: np.ndarray
    cbct_hu: np.ndarray
    body: np.ndarray
    bone: np.ndarray
    fov: np.ndarray
    spacing_mm: np.ndarray
    centre_yx: tuple[int, int]
    deformed_planning_hu: np.ndarray | None = None
    adjacent_slices_hu: tuple[np.ndarray, ...] = ()
    uncropped_raw_hu: np.ndarray | None = None
    scan_haze: np.ndarray | None = None

    @property
    def guide_hu(self) -> np.ndarray | None:
        """The guide: the part of `deformed_planning_hu` that the network sees."""
        return None if self.deformed_planning_hu is None else self.deformed_planning_hu[self.box]

    def measure_haze(self) -> np.ndarray:
        """Return the scan's haze features, which are zero without a guide."""
        if self.guide_hu is None:
            return np.zeros(HAZE_FEATURE_COUNT, "f4")
        return measure_haze(self.cbct_hu, self.guide_hu, self.fov[self.box], self.spacing_mm)

    def get_channels(self, guided: bool) -> list[np.ndarray]:
        """Return the network's input channels, cropped to `box`: CBCT, body and bone.

        A guided network takes more: the preceding slice, the following slice, the field of view, the guide, a flag that
        is set if there is a guide, and the haze features.
        """
        cbct_hu = self.cbct_hu
        channels = [cbct_hu, self.body[self.box], self.bone[self.box]]
        if not guided:
            return channels
        adjacent_slices_hu = self.adjacent_slices_hu or (
            cbct_hu.take(np.arange(len(cbct_hu)) + offset, axis=0, mode="clip") for offset in (-1, 1)
        )
        guide_hu = cbct_hu if self.guide_hu is None else self.guide_hu
        haze = self.measure_haze() if self.scan_haze is None else self.scan_haze
        constants = (np.broadcast_to(value, cbct_hu.shape) for value in (self.guide_hu is not None, *haze))
        return [*channels, *adjacent_slices_hu, self.fov[self.box], guide_hu, *constants]


def find_patient_box(planning_body: np.ndarray, fov: np.ndarray, spacing_mm: np.ndarray) -> Box:
    """Return the bounding box of the part of `fov` that can contain the daily body.

    Raises:
        NoCommonTissueError: `planning_body` is entirely outside `fov`.
    """
    search_region = np.zeros_like(fov)
    visible_body = planning_body & fov
    if not visible_body.any():
        raise NoCommonTissueError
    search_region[find_bounding_box(visible_body, BODY_SEARCH_MARGIN_MM / spacing_mm)] = True
    return find_bounding_box(search_region & fov)
