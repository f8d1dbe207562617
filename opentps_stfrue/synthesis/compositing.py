"""Compositing: the synthetic CT takes the patient from the network's output, and all else from the planning CT.

"All else" is the anatomy outside the CBCT's field of view (FOV), which is deformed to continue the anatomy inside it,
and devices such as the couch and the immobilisation mask. Arrays are [z, y, x] on one grid.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from opentps_stfrue.imaging.arrays import AIR_HU, find_bounding_box
from opentps_stfrue.imaging.morphology import dilate, get_in_plane_spacing
from opentps_stfrue.synthesis.segmentation import SKIN_HU, segment_body

SHELL_MM = 5.0
"""The bounds extend this far outside the daily skin, where a shifted surface changes the proton range most."""

_MAX_SCATTER_HU = -750.0
"""Where tissue was lost, a predicted value up to this is scatter, and becomes air."""

_SEAM_WIDTH_MM = 8


@dataclass(frozen=True)
class CompositeCt:
    """A complete CT of the treatment day.

    Attributes:
        hu: The voxel values.
        body: The daily body mask, which outside the FOV is the deformed planning CT's.
        bounds_mask: The voxels that have bounds: the daily body and a shell of `SHELL_MM` around its skin, inside the
            FOV, without devices.
    """

    hu: np.ndarray
    body: np.ndarray
    bounds_mask: np.ndarray


def composite_with_planning_ct(
    predicted_hu: np.ndarray,
    planning_hu: np.ndarray,
    planning_body: np.ndarray,
    fov: np.ndarray,
    spacing_mm: np.ndarray,
    deformed_hu: np.ndarray | None = None,
) -> CompositeCt:
    """Combine the network's output `predicted_hu`, which is valid inside `fov`, with the planning CT.

    `deformed_hu` is the planning CT after its deformation to the CBCT. It supplies the patient outside `fov`.
    """
    is_updated = fov
    if deformed_hu is None:
        deformed_hu = planning_hu
    else:
        is_updated = fov | dilate(np.abs(deformed_hu - planning_hu) > 1, 1.0, np.ones(3))
    predicted_hu = np.where(fov, predicted_hu, deformed_hu)
    body = _segment_daily_body(predicted_hu, planning_body, is_updated, spacing_mm)

    # One or two voxels outside the skin are partly tissue, so they move with the skin.
    capped_spacing_mm = np.minimum(spacing_mm, 2.0)
    planning_skin = dilate(planning_body, 2.0, capped_spacing_mm) & (planning_hu < SKIN_HU)
    vacated = (planning_body | planning_skin) & ~body
    devices = ~(body | vacated) & (planning_hu > AIR_HU + 100)
    skin = dilate(body & is_updated, 1.0, np.ones(3)) & ~body

    sct_hu = np.where(vacated, np.float32(AIR_HU), planning_hu)
    sct_hu[skin] = np.maximum(np.minimum(predicted_hu[skin], SKIN_HU), np.where(devices[skin], sct_hu[skin], AIR_HU))
    # An immobilisation mask that touched the skin is part of `planning_body`, so only the CBCT shows that it remains.
    np.copyto(sct_hu, predicted_hu, where=body | (vacated & (predicted_hu > _MAX_SCATTER_HU)))
    sct_hu = np.where(is_updated, sct_hu, planning_hu)
    _blend_seam(sct_hu, deformed_hu, body, fov, spacing_mm)
    return CompositeCt(sct_hu, body, dilate(body, SHELL_MM, spacing_mm) & fov & ~devices)


def _segment_daily_body(
    daily_hu: np.ndarray, planning_body: np.ndarray, is_updated: np.ndarray, spacing_mm: np.ndarray
) -> np.ndarray:
    """Segment the body in `is_updated`, without components that are apart from `planning_body`, such as an object."""
    body = segment_body(daily_hu, spacing_mm, planning_body)
    labels, label_count = ndimage.label(body)
    body &= (np.bincount(labels[planning_body], minlength=label_count + 1) > 0)[labels]
    return np.where(is_updated, body, planning_body)


def _blend_seam(
    sct_hu: np.ndarray, planning_hu: np.ndarray, body: np.ndarray, fov: np.ndarray, spacing_mm: np.ndarray
) -> None:
    """Fade `sct_hu` into `planning_hu`, in place, where the edge of `fov` cuts `body`.

    The fade weakens for differences over 200 HU and ends at 400 HU, so gas, skin and bone that moved are preserved.
    """
    box = find_bounding_box(fov, (0, 1, 1))
    truncated = body[box] & ~fov[box]
    step_count = int(_SEAM_WIDTH_MM / spacing_mm[1])
    if not truncated.any():
        return
    proximity = np.zeros(truncated.shape, "u1")  # `step_count` at the edge, and 0 beyond the seam
    for radius in range(1, step_count + 1):
        proximity += dilate(truncated, radius, get_in_plane_spacing(np.ones(3)))
    seam = (proximity > 0) & body[box] & fov[box]
    difference_hu = planning_hu[box][seam] - sct_hu[box][seam]
    similarity = (2 - np.abs(difference_hu) / 200).clip(0, 1)
    sct_hu[box][seam] += np.rint(difference_hu * proximity[seam] / (step_count + 0.5) * similarity)
