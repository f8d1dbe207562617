"""Validate the spacing of slices, and resample uneven ones.

The offset of a slice is its position along the slice normal, in mm. Offsets are in increasing order, and a gap is the
difference of two consecutive ones. SliceThickness and SpacingBetweenSlices are too often wrong to define the spacing.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.scan import require_volume_size

MISSING_SLICE_RATIO = 1.75
"""A missing slice doubles a gap. A gap of at least this multiple of the expected one counts as doubled."""

_TOLERANCE_MM = 0.1
_MAX_GAP_MM = 10.0


def is_evenly_spaced(offsets_mm: np.ndarray) -> bool:
    """Return whether every slice lies within 0.1 mm of its position at an even spacing."""
    even_offsets_mm = np.linspace(offsets_mm[0], offsets_mm[-1], len(offsets_mm))
    return bool(np.abs(offsets_mm - even_offsets_mm).max() <= _TOLERANCE_MM)


def require_no_gap(
    offsets_mm: np.ndarray, source: object, instance_numbers: np.ndarray, thicknesses_mm: np.ndarray
) -> None:
    """Raise an `InputError` if uneven spacing is due to missing slices, or to slices that nearly coincide.

    Intended uneven spacing comes in zones of at least three gaps, or with slices that are thicker in proportion.
    `instance_numbers` and `thicknesses_mm` are NaN where they are unknown.
    """
    if is_evenly_spaced(offsets_mm):
        return
    gaps_mm = np.diff(offsets_mm)
    # A morphological opening keeps a larger gap only where it belongs to a run of three.
    eroded_gaps_mm = sliding_window_view(np.pad(gaps_mm, 2), 3).min(axis=1)
    zone_gaps_mm = np.maximum(sliding_window_view(eroded_gaps_mm, 3).max(axis=1), gaps_mm.min())
    number_steps = np.abs(np.diff(instance_numbers))
    skips_number = (
        (number_steps >= MISSING_SLICE_RATIO * number_steps[gaps_mm.argmin()])
        & (gaps_mm >= MISSING_SLICE_RATIO * gaps_mm.min())
        & (number_steps > 1)
    )
    has_varying_thickness = np.ptp(thicknesses_mm) > 0
    is_covered = has_varying_thickness & (gaps_mm <= 0.55 * (thicknesses_mm[:-1] + thicknesses_mm[1:]))
    exceeds_zone_gap = gaps_mm >= MISSING_SLICE_RATIO * zone_gaps_mm
    lacks_slice = ((exceeds_zone_gap | skips_number) & ~is_covered) | (gaps_mm > _MAX_GAP_MM)
    if lacks_slice.any():
        raise InputError(
            f"{source}: slices are missing: a gap of {gaps_mm[lacks_slice][0]:g} mm follows the slice at "
            f"{offsets_mm[:-1][lacks_slice][0]:g} mm, and the median gap is {np.median(gaps_mm):g} mm. "
            "Export all slices."
        )
    is_thin_zone = gaps_mm >= 0.5 * np.minimum(thicknesses_mm[:-1], thicknesses_mm[1:])
    if ((gaps_mm < 0.15 * np.median(gaps_mm)) & ~(is_thin_zone & has_varying_thickness)).any():
        raise InputError(
            f"{source}: two slices nearly meet at {offsets_mm[gaps_mm.argmin()]:g} mm. Export one acquisition."
        )


def resample_to_even_spacing(values: np.ndarray, offsets_mm: np.ndarray, source: object) -> tuple[np.ndarray, float]:
    """Return `values`, [slice, row, column], at an even spacing, and that spacing in mm.

    Uneven slices are interpolated linearly at the 10th percentile of their gaps. Even ones are returned unchanged.
    """
    extent_mm = float(offsets_mm[-1] - offsets_mm[0])
    if is_evenly_spaced(offsets_mm):
        return values, extent_mm / (len(offsets_mm) - 1)
    slice_count = round(extent_mm / np.quantile(np.diff(offsets_mm), 0.1, method="lower")) + 1
    require_volume_size((*values.shape[:0:-1], slice_count), source)
    resampled = np.empty((slice_count, *values.shape[1:]), "f4")
    even_offsets_mm = np.linspace(offsets_mm[0], offsets_mm[-1], slice_count)
    for z, fractional_index in enumerate(np.interp(even_offsets_mm, offsets_mm, range(len(offsets_mm)))):
        lower_index = min(int(fractional_index), len(offsets_mm) - 2)
        weight = np.float32(round(fractional_index - lower_index, 4))
        resampled[z] = values[lower_index] + weight * (values[lower_index + 1] - values[lower_index])
    return resampled, extent_mm / (slice_count - 1)
