"""Multiple Coulomb scattering of protons in the Fermi–Eyges theory.

The theory describes a thin beam, in one plane that contains its axis, by a Gaussian distribution of lateral position
and angle. The scattering power is the increase in the variance of the angle per millimetre of path.
"""

from dataclasses import dataclass

import numpy as np

from opentps_stfrue.dose.physics.range_energy import compute_energy_for_range_mev
from opentps_stfrue.dose.physics.stopping_power import PROTON_MASS_MEV
from opentps_stfrue.treatment.materials import WATER_RADIATION_LENGTH_MM, Medium

_SCATTERING_CONSTANT_MEV = 18.3 / np.sqrt(2)
"""MCsquare's constant in Rossi's formula, projected on a plane."""


@dataclass(frozen=True)
class FermiEygesMoments:
    """The second moments of the angle in rad and the lateral position in mm."""

    angle_variance: np.ndarray
    covariance: np.ndarray
    position_variance: np.ndarray

    def compute_position_variance(self, distance_mm: np.ndarray | float) -> np.ndarray:
        """Return the variance of the position in mm² after a further `distance_mm` in vacuum."""
        return self.position_variance + distance_mm * (2 * self.covariance + distance_mm * self.angle_variance)


def compute_scattering_power(energy_mev: np.ndarray, radiation_length_mm: float) -> np.ndarray:
    """Return the scattering power in rad²/mm by Rossi's formula."""
    momentum_times_speed = energy_mev * (energy_mev + 2 * PROTON_MASS_MEV) / (energy_mev + PROTON_MASS_MEV)
    return (_SCATTERING_CONSTANT_MEV / momentum_times_speed) ** 2 / radiation_length_mm


def compute_power_range_product(range_mm: np.ndarray | float) -> np.ndarray:
    """Return water's scattering power in rad²/mm times the residual range. The product hardly depends on the range."""
    energy_mev = compute_energy_for_range_mev(np.asarray(range_mm))
    return compute_scattering_power(energy_mev, WATER_RADIATION_LENGTH_MM) * range_mm


def compute_scattering_moments(medium: Medium, range_mm: float, depth_mm: np.ndarray | float) -> FermiEygesMoments:
    """Return the moments that scattering in `medium` adds up to `depth_mm`. They are constant beyond the range.

    Both `range_mm` and `depth_mm` are water-equivalent. The integrals are analytic, because the scattering power is
    taken as inversely proportional to the residual range.
    """
    residual_mm = np.maximum(range_mm - np.asarray(depth_mm), 1e-3 * range_mm)
    path_mm = range_mm - residual_mm
    log_ratio = np.log(range_mm / residual_mm)
    power_range = compute_power_range_product(range_mm - path_mm / 3) * medium.scattering_power / medium.rsp
    position_integral = np.maximum(path_mm * (range_mm - 3 * residual_mm) / 2 + residual_mm**2 * log_ratio, 0)
    return FermiEygesMoments(
        angle_variance=power_range * log_ratio,
        covariance=power_range * (path_mm - residual_mm * log_ratio) / medium.rsp,
        position_variance=power_range * position_integral / medium.rsp**2,
    )
