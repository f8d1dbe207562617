"""A beam's-eye map of the change in water-equivalent thickness (WET) between the planning CT and the synthetic CT."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from opentps_stfrue.treatment.plan import Beam

PIXEL_MM = 3.0
SIGNIFICANT_WET_CHANGE_MM = 3.0

_SPOT_RADIUS_PIXELS = 2
"""A spot of the plan covers the pixels up to this far from its own, along x and y."""


@dataclass(frozen=True)
class WetChangeMap:
    """The WET change up to the deepest spot at each position of a beam's field.

    Arrays are [y, x] in the isocentre plane, in IEC gantry coordinates. They are NaN outside the field.

    Attributes:
        origin_mm: The x and y of the first pixel.
        change_mm: The WET on the synthetic CT minus the WET on the planning CT.
        low_mm: The lower end of the interval of the change. It is also NaN for a ray that crosses tissue outside the
            CBCT's field of view, and if the model has no calibrated bounds of the proton range.
        high_mm: The upper end of that interval.
    """

    origin_mm: tuple[float, float]
    change_mm: np.ndarray
    low_mm: np.ndarray
    high_mm: np.ndarray


def is_wet_change_significant(low_mm: np.ndarray, high_mm: np.ndarray) -> np.ndarray:
    """Return where the whole interval of a WET change is farther than 3 mm from zero."""
    return (low_mm > SIGNIFICANT_WET_CHANGE_MM) | (high_mm < -SIGNIFICANT_WET_CHANGE_MM)


def create_distal_spot_grid(beam: Beam) -> tuple[Beam, np.ndarray, tuple[np.ndarray, ...]]:
    """Cover the field of `beam` with one spot for each pixel, at the highest energy that the beam has near that pixel.

    Returns:
        grid_beam: `beam` with those spots.
        origin_mm: The x and y of the first pixel.
        pixel_indices: The y indices and the x indices of the spots of `grid_beam`.
    """
    active_layers = [layer for layer in beam.layers if layer.mu.any()]
    layers = sorted(active_layers, key=lambda layer: layer.energy_mev) or list(beam.layers)
    spots_mm = np.concatenate([layer.spots_mm for layer in layers])
    origin_mm = spots_mm.min(axis=0) - _SPOT_RADIUS_PIXELS * PIXEL_MM
    spot_width_pixels = 2 * _SPOT_RADIUS_PIXELS + 1
    shape = np.ceil(np.ptp(spots_mm, axis=0)[::-1] / PIXEL_MM).astype(int) + spot_width_pixels
    distal_layer_indices = np.full(shape, -1)
    for layer_index, layer in enumerate(layers):
        x, y = np.rint((layer.spots_mm[layer.mu > 0] - origin_mm) / PIXEL_MM).astype(int).T
        distal_layer_indices[y, x] = layer_index
    distal_layer_indices = ndimage.maximum_filter(distal_layer_indices, spot_width_pixels)
    pixels_by_layer = [np.argwhere(distal_layer_indices == layer_index) for layer_index in range(len(layers))]
    grid_layers = tuple(
        replace(layer, spots_mm=origin_mm + PIXEL_MM * pixels[:, ::-1], mu=np.ones(len(pixels)))
        for layer, pixels in zip(layers, pixels_by_layer, strict=True)
    )
    return replace(beam, layers=grid_layers), origin_mm, tuple(np.concatenate(pixels_by_layer).T)


def create_wet_change_map(
    origin_mm: np.ndarray,
    pixel_indices: tuple[np.ndarray, ...],
    change_mm: np.ndarray,
    low_mm: np.ndarray,
    high_mm: np.ndarray,
) -> WetChangeMap:
    """Arrange values for the spots of `create_distal_spot_grid` as images."""
    y, x = pixel_indices
    images = np.full((3, y.max(initial=0) + 1, x.max(initial=0) + 1), np.nan)
    images[:, y, x] = (change_mm, low_mm, high_mm)
    return WetChangeMap((float(origin_mm[0]), float(origin_mm[1])), *images)
