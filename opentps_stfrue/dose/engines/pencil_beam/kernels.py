"""Kernels: the dose of a thin beam of one energy, as a sum of Gaussians whose weights are fitted at each depth.

The first Gaussian is the core, of protons that have only scattered. The next four are the halo of the nuclear
reactions in the patient. Behind a range shifter, four more are the spray of the reactions in it. Depths are stored in
units of the range, so that energies interpolate well. The range is R80, where the dose falls to 80% beyond its peak.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.optimize import nnls
from scipy.special import ndtr

from opentps_stfrue.dose.physics.scattering import compute_scattering_moments
from opentps_stfrue.treatment.materials import Medium

RELATIVE_DEPTHS = np.linspace(0, 1.25, 626)
"""The depths at which weights are stored, in units of the range."""

_HALO_RELATIVE_SIGMAS = np.array([0.04, 0.08, 0.16, 0.32])
"""Standard deviations, in units of the range."""

_SPRAY_ANGLES_RAD = np.array([0.08, 0.16, 0.32, 0.64])
_OPEN_BEAM_GAUSSIAN_COUNT = 1 + len(_HALO_RELATIVE_SIGMAS)


@dataclass(frozen=True)
class Slab:
    """A range shifter of one water-equivalent thickness."""

    medium: Medium
    wet_mm: float


def compute_kernel_variances(
    water: Medium, slab: Slab | None, range_mm: float, depth_mm: np.ndarray, slab_distance_mm: np.ndarray | float
) -> np.ndarray:
    """Return the variance of each Gaussian in mm², along a new first axis.

    Args:
        range_mm: The residual range behind the slab.
        depth_mm: The water-equivalent depth of each point.
        slab_distance_mm: The geometric distance of each point from the slab's downstream face.
    """
    core_mm2 = compute_scattering_moments(water, range_mm, depth_mm).position_variance + np.zeros_like(slab_distance_mm)
    added_sigmas_mm = [0, *(_HALO_RELATIVE_SIGMAS * range_mm)]
    if slab:
        slab_moments = compute_scattering_moments(slab.medium, range_mm + slab.wet_mm, slab.wet_mm)
        core_mm2 = core_mm2 + slab_moments.compute_position_variance(slab_distance_mm)
        centre_distance_mm = slab_distance_mm + slab.wet_mm / slab.medium.rsp / 2
        added_sigmas_mm += [angle * centre_distance_mm for angle in _SPRAY_ANGLES_RAD]
    return np.stack([core_mm2 + sigma_mm**2 for sigma_mm in added_sigmas_mm])


@dataclass(frozen=True)
class PencilBeamSimulation:
    """The Monte Carlo dose of one proton in uniform tissue, integrated over strips that lie across the beam."""

    dose_gy_mm2: np.ndarray
    """[depth, strip]"""
    depths_mm: np.ndarray
    """Water-equivalent, in equal steps."""
    strip_edges_mm: np.ndarray
    spot_size_mm: float
    """The standard deviation of the beam at the nozzle."""
    air_gap_mm: float
    """From the range shifter to the tissue."""

    @property
    def range_mm(self) -> float:
        return find_r80_mm(self.depths_mm, self.dose_gy_mm2.sum(axis=1))


def find_r80_mm(depths_mm: np.ndarray, dose: np.ndarray) -> float:
    """Return the depth at which a depth-dose curve falls to 80% of its peak for the last time."""
    last_index = np.flatnonzero(dose >= 0.8 * dose.max())[-1]
    bracket = [last_index + 1, last_index]
    return float(np.interp(0.8 * dose.max(), dose[bracket], depths_mm[bracket]))


@dataclass(frozen=True)
class Kernels:
    """The kernels of several energies, for the open beam or for the beam behind one slab."""

    energies_mev: np.ndarray
    ranges_mm: np.ndarray
    """Behind the slab."""
    weights: np.ndarray
    """[energy, Gaussian, relative depth], in Gy mm² per proton."""
    slab_wet_mm: float

    def compute_range(self, energy_mev: float) -> tuple[float, float]:
        """Return the range in mm, including the slab, and its derivative in mm/MeV.

        Beyond the simulated energies, the range is extrapolated as a power law.
        """
        log_energy = np.log(energy_mev)
        clipped_log_energy = np.clip(log_energy, *self._log_range_spline.x[[0, -1]])
        exponent = float(self._log_range_spline(clipped_log_energy, 1))
        log_range = self._log_range_spline(clipped_log_energy) + exponent * (log_energy - clipped_log_energy)
        range_mm = float(np.exp(log_range))
        return range_mm, exponent * range_mm / energy_mev

    def interpolate_weights(self, range_mm: float) -> tuple[np.ndarray, np.ndarray]:
        """Return depths in mm and the [Gaussian, depth] weights, for a residual range behind the slab.

        A range under the shortest simulated one gets the distal part of that kernel.
        """
        scale_mm = max(range_mm, self.ranges_mm[0])
        log_ranges = self._log_total_spline.x
        fractional_index = np.interp(np.log(scale_mm), log_ranges, np.arange(len(log_ranges)))
        index = min(int(fractional_index), len(log_ranges) - 2)
        lower_shape, upper_shape = (weights / weights.sum() for weights in self.weights[index : index + 2])
        shape = lower_shape + (fractional_index - index) * (upper_shape - lower_shape)
        total = np.exp(self._log_total_spline(np.log(scale_mm)))
        return RELATIVE_DEPTHS * scale_mm + range_mm - scale_mm, total * shape

    @cached_property
    def _log_range_spline(self) -> CubicSpline:
        return CubicSpline(np.log(self.energies_mev), np.log(self.ranges_mm + self.slab_wet_mm))

    @cached_property
    def _log_total_spline(self) -> CubicSpline:
        return CubicSpline(np.log(self.ranges_mm), np.log(self.weights.sum(axis=(1, 2))))


def fit_kernel_weights(
    simulation: PencilBeamSimulation, water: Medium, slab: Slab | None, open_beam: Kernels | None
) -> np.ndarray:
    """Return the non-negative [Gaussian, relative depth] weights that reproduce `simulation`.

    Behind a slab, the core and the halo keep the ratios that they have in `open_beam`, and only their sum is fitted.
    """
    range_mm = simulation.range_mm
    slab_distances_mm = simulation.air_gap_mm + simulation.depths_mm / water.rsp
    variances = compute_kernel_variances(water, slab, range_mm, simulation.depths_mm, slab_distances_mm)
    sigmas_mm = np.sqrt(variances + simulation.spot_size_mm**2)
    strip_fractions = np.diff(ndtr(simulation.strip_edges_mm / sigmas_mm[..., None]))
    open_weights = open_beam.interpolate_weights(range_mm)[1] if open_beam else None
    weights = np.zeros(variances.shape)
    for depth_index, (depth_mm, profile) in enumerate(zip(simulation.depths_mm, simulation.dose_gy_mm2, strict=True)):
        mixing = np.eye(len(variances))  # [fitted coefficient, Gaussian]
        if open_weights is not None:
            ratios = open_weights[:, np.searchsorted(RELATIVE_DEPTHS, min(depth_mm / range_mm, 0.99))]
            core_and_halo = ratios / ratios.sum() @ mixing[:_OPEN_BEAM_GAUSSIAN_COUNT]
            mixing = np.vstack([core_and_halo, mixing[_OPEN_BEAM_GAUSSIAN_COUNT:]])
        # Fit cumulative doses, so that a faint, wide halo counts with its whole integral.
        basis = _accumulate_from_axis(mixing @ strip_fractions[:, depth_index])
        target = _accumulate_from_axis(profile)
        coefficients = nnls(basis.T, target)[0]
        normalisation = target[-1] / (coefficients @ basis[:, -1]) if coefficients.any() else 0
        weights[:, depth_index] = coefficients @ mixing * normalisation
    return np.array([np.interp(RELATIVE_DEPTHS * range_mm, simulation.depths_mm, row, right=0) for row in weights])


def _accumulate_from_axis(profiles: np.ndarray) -> np.ndarray:
    """Return the dose within each distance of the beam axis, which lies in the middle of the last array axis."""
    middle = profiles.shape[-1] // 2
    return (profiles[..., middle:] + profiles[..., middle - 1 :: -1]).cumsum(axis=-1)
