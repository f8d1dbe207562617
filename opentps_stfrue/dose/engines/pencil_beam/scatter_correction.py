"""The correction for lateral scatter imbalance.

Where one column of the beam's-eye-view grid scatters more than its neighbours, it loses more protons to them than it
receives. Beam splitting assumes that the neighbours scatter like the receiving column. The correction is the ratio of
two blurs of the dose: with each sending column's variance, and with the receiving column's.
"""

import numpy as np

from opentps_stfrue.dose.engines.pencil_beam.bev_grid import PLANES_PER_SLAB
from opentps_stfrue.runtime.jit import jit_compile
from opentps_stfrue.runtime.parallel import run_on_all_cores

_BASIS_VARIANCES = np.array([0, 0.35, 1, 3, 9, 27], "f4")
"""In cells². A blur of any other variance is interpolated between two of these."""


def apply_scatter_correction(dose: np.ndarray, variances: np.ndarray, column_factors: np.ndarray) -> None:
    """Multiply the [y, x, plane] `dose` in place by the correction, and by the [y, x] `column_factors`.

    Args:
        variances: [slab, y, x]: the lateral variance in cells² by which the CT has scattered the protons.
    """
    slab_sums = dose.reshape(*dose.shape[:2], -1, PLANES_PER_SLAB) @ np.ones(PLANES_PER_SLAB, "f4")
    slab_doses = np.moveaxis(slab_sums, -1, 0)
    needs_correction = (slab_doses * variances).max(axis=(1, 2)) > 0.01 * slab_doses.max()
    corrections = np.ones(slab_doses.shape, "f4")
    if needs_correction.any():
        dose_floor = np.float32(0.003 * slab_doses.max())
        sender_blur, receiver_blur = _compute_blurs(
            slab_doses[needs_correction] + dose_floor, variances[needs_correction].astype("f4")
        )
        corrections[needs_correction] = (sender_blur / receiver_blur).clip(0.3, 2)
    run_on_all_cores(_multiply_by_slab_factors, corrections * column_factors, dose)


def _compute_blurs(dose: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Blur the [slab, y, x] `dose` with the variance of each sending cell, and with that of each receiving cell."""
    sender_blur = np.zeros_like(dose)
    receiver_blur = np.zeros_like(dose)
    remaining_weights = np.ones_like(dose)
    for variance, next_variance in zip(_BASIS_VARIANCES, [*_BASIS_VARIANCES[1:], np.float32(np.inf)], strict=True):
        wider_weights = ((variances - variance) / (next_variance - variance)).clip(0, 1)
        weights = remaining_weights - wider_weights
        if weights.any():
            y_blur, x_blur = (_create_blur_matrix(size, variance) for size in dose.shape[1:])
            sender_blur += y_blur @ (weights * dose) @ x_blur
            receiver_blur += weights * (y_blur @ dose @ x_blur)
        remaining_weights = wider_weights
    return sender_blur, receiver_blur


def _create_blur_matrix(size: int, variance: float) -> np.ndarray:
    """Return the symmetric matrix that convolves `size` cells with a Gaussian."""
    offsets = np.arange(1 - size, size, dtype="f4")
    kernel = np.exp(np.maximum(-(offsets**2) / (2 * variance + 1e-6), -30))
    return (kernel / kernel.sum())[np.subtract.outer(np.arange(size), np.arange(size)) + size - 1]


@jit_compile
def _multiply_by_slab_factors(factors: np.ndarray, dose: np.ndarray, thread_index: int, thread_count: int) -> None:
    """Multiply the [y, x, plane] `dose` by the [slab, y, x] `factors`, interpolated between the slabs' centres."""
    for row in range(thread_index, dose.shape[0], thread_count):
        for column in range(dose.shape[1]):
            for slab in range(len(factors)):
                factor = factors[slab, row, column]
                previous_factor = factors[max(slab - 1, 0), row, column]
                next_factor = factors[min(slab + 1, len(factors) - 1), row, column]
                for plane in range(PLANES_PER_SLAB):
                    offset = (plane + 0.5) / PLANES_PER_SLAB - 0.5
                    dose[row, column, slab * PLANES_PER_SLAB + plane] *= factor + offset * (
                        next_factor - factor if offset > 0 else factor - previous_factor
                    )
