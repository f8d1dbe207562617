"""The 3D dose that every dose engine returns, and its high-dose region."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from opentps_stfrue.dose.statistical_uncertainty import (
    TARGET_RELATIVE_NOISE,
    DoseStatistic,
    compute_relative_noise,
    compute_root_mean_square,
    sample_statistic_errors,
)
from opentps_stfrue.imaging.grid import (
    create_image_like,
    get_array_view,
    get_mask_array,
    get_spacing_zyx,
    resample_image,
)
from opentps_stfrue.runtime.parallel import map_in_threads
from opentps_stfrue.settings.options import MAX_PRIMARIES

MIN_TISSUE_HU = -900.0
"""Dose counts only above this HU. The planned-dose check, the high-dose region and the optimiser must agree on it."""

MAX_GAS_HU = -950.0
"""Below this HU a voxel has so little mass that its own Monte Carlo dose is not used."""

_HIGH_DOSE_SMOOTHING_MM = 3


@dataclass(frozen=True)
class DoseDistribution:
    """A dose in Gy(RBE) over all fractions.

    Attributes:
        batches: Independent estimates of the whole dose, as [batch, z, y, x]. A stochastic engine returns two or more,
            so that any statistic of the dose has a standard error. A deterministic engine returns one.
        ct: The CT on which the dose was calculated. It defines the dose grid.
        primaries: The number of simulated protons in all batches together, or 0 for a deterministic engine. A
            correlated dose has that of its planning dose.
        is_anchored: Whether the dose is a stochastic engine's planning dose (the anchor) plus a deterministic engine's
            change.
        is_correlated: Whether each batch shares noise with the same batch of the planning dose, so that the noise
            partly cancels in their difference.
    """

    batches: np.ndarray
    ct: sitk.Image
    primaries: int
    is_anchored: bool = False
    is_correlated: bool = False

    @classmethod
    def from_batches(cls, batches: np.ndarray, ct: sitk.Image, primaries: int) -> Self:
        """Create a dose from raw Monte Carlo `batches`, in which `replace_gas_dose` changes the gas voxels."""
        replace_gas_dose(batches, ct)
        return cls(batches, ct, primaries)

    @property
    def batch_count(self) -> int:
        return len(self.batches)

    @property
    def is_stochastic(self) -> bool:
        """Whether the dose has statistical noise."""
        return self.batch_count > 1 or self.primaries > 0

    @cached_property
    def mean(self) -> sitk.Image:
        """The mean of the batches, which is the best estimate of the dose."""
        return create_image_like(self.batches.mean(axis=0), self.ct)

    @cached_property
    def high_dose_gy(self) -> float:
        """The mean dose in the high-dose region."""
        return float(get_array_view(self.mean)[self.find_high_dose_region()].mean())

    @cached_property
    def relative_noise(self) -> float:
        """The standard error of one voxel in the high-dose region, as a fraction of the dose there."""
        if self.batch_count == 1:
            return 0.0
        return compute_relative_noise(self.batches[:, self.find_high_dose_region()])

    def resample_to_grid(self, grid: sitk.Image) -> sitk.Image:
        """Return the mean dose on `grid`. It is zero outside the dose grid."""
        return resample_image(self.mean, grid)

    def find_high_dose_region(self, threshold_fraction: float = 0.8) -> np.ndarray:
        """Return the mask of the tissue that receives at least `threshold_fraction` of the near-maximum dose."""
        tissue = create_image_like(get_array_view(self.ct) > MIN_TISSUE_HU, self.ct)
        return find_high_dose_voxels(self.mean, tissue, threshold_fraction)

    def estimate_required_primaries(self) -> int:
        """Estimate the number of primaries that gives `TARGET_RELATIVE_NOISE`. It is never less than `primaries`."""
        variance_ratio = (self.relative_noise / TARGET_RELATIVE_NOISE) ** 2
        return min(int(self.primaries * max(variance_ratio, 1)), MAX_PRIMARIES)

    def sample_errors(self, region: np.ndarray, statistic: DoseStatistic) -> np.ndarray:
        """Return samples, along the first axis, of the error in `statistic` of the doses in the mask `region`."""
        return sample_statistic_errors(self.batches[:, region], statistic)

    def estimate_standard_error(self, region: np.ndarray, statistic: DoseStatistic) -> np.ndarray:
        """Estimate the standard error in `statistic` of the doses in the mask `region`.

        For a percentile the estimate can be a sixth too low, whereas a jackknife can be nearly twice too high.
        """
        return compute_root_mean_square(self.sample_errors(region, statistic))


def replace_gas_dose(batches: np.ndarray, ct: sitk.Image) -> None:
    """Give each gas voxel of `batches` the mass-weighted mean dose of the 3 × 3 × 3 voxels around it.

    MCsquare's dose in gas consists of rare, very large values. Both Monte Carlo engines follow this rule, so that a
    structure that contains gas has the same DVH with either.
    """
    is_gas = get_array_view(ct) < MAX_GAS_HU
    if not is_gas.any():
        return
    relative_mass = (get_array_view(ct) + 1001).clip(1)
    neighbourhood_mass = ndimage.uniform_filter(relative_mass, 3)[is_gas]

    def replace_in_batch(batch: np.ndarray) -> None:
        batch[is_gas] = (ndimage.uniform_filter(batch * relative_mass, 3)[is_gas] / neighbourhood_mass).clip(0)

    map_in_threads(replace_in_batch, batches)


def mask_external_air(dose: sitk.Image, ct: sitk.Image, body: sitk.Image) -> sitk.Image:
    """Set `dose` to zero in the air around `body`, where it is only noise. All three images share a grid."""
    return sitk.Mask(dose, body | (ct > MIN_TISSUE_HU))


def find_high_dose_voxels(dose: sitk.Image, tissue: sitk.Image, threshold_fraction: float) -> np.ndarray:
    """Return the mask of the `tissue` whose smoothed dose is at least `threshold_fraction` of the near-maximum.

    The near-maximum is the 99th percentile of the smoothed doses that exceed half of their maximum.
    """
    is_tissue = get_mask_array(tissue)
    sigma_voxels = _HIGH_DOSE_SMOOTHING_MM / get_spacing_zyx(dose)
    smoothed_gy = ndimage.gaussian_filter(get_array_view(dose) * is_tissue, sigma_voxels, truncate=2) * is_tissue
    if smoothed_gy.max() <= 0:
        return np.zeros(smoothed_gy.shape, bool)
    near_maximum_gy = np.percentile(smoothed_gy[smoothed_gy > smoothed_gy.max() / 2], 99)
    return smoothed_gy >= threshold_fraction * near_maximum_gy
