"""Water-equivalent thickness (WET): the line integral of the proton stopping power relative to water."""

import numpy as np

from opentps_stfrue.imaging.arrays import find_centre_yx

_TABLE_HU = (-1000, -500, -200, -100, 0, 50, 200, 1500, 3071)
_TABLE_STOPPING_POWER = (0, 0.53, 0.84, 0.97, 1, 1.09, 1.12, 1.6, 2.32)


def approximate_stopping_power(hu: np.ndarray) -> np.ndarray:
    """Convert `hu` to relative stopping power, with water exactly 1.

    The table approximates that of OpenTPS's generic scanner, which a GPU server without OpenTPS does not have.
    """
    return np.interp(hu, _TABLE_HU, _TABLE_STOPPING_POWER)


def compute_midplane_wet_mm(hu: np.ndarray, body: np.ndarray, fov: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Return the WET inside `fov` of each ray from the front, back, left and right to the mid-plane of `body`.

    Arrays are [z, y, x]. Rays that miss `body`, or cross it outside `fov`, are omitted.
    """
    stopping_power = approximate_stopping_power(hu) * fov
    wet_by_side_mm = []
    for axis, centre in enumerate(find_centre_yx(body & fov), start=1):
        halves = (np.split(volume, [centre], axis) for volume in (stopping_power, body, fov))
        for half_stopping_power, half_body, half_fov in zip(*halves, strict=True):
            is_valid_ray = half_body.any(axis) & ~(half_body & ~half_fov).any(axis)
            wet_by_side_mm.append(half_stopping_power.sum(axis)[is_valid_ray] * spacing_mm[axis])
    return np.concatenate(wet_by_side_mm)
