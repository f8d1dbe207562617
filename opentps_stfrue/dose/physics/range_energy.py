"""The range of protons in water by the Bragg–Kleeman rule, which is accurate to 2% from 70 to 230 MeV."""

import numpy as np

# Bortfeld's constants for water, in range = coefficient × energy ** exponent.
_RANGE_COEFFICIENT_MM = 0.022
_RANGE_EXPONENT = 1.77


def compute_water_range_mm(energy_mev: float) -> float:
    """Return the depth in water at which protons of the given kinetic energy stop."""
    return _RANGE_COEFFICIENT_MM * energy_mev**_RANGE_EXPONENT


def compute_energy_for_range_mev(range_mm: np.ndarray) -> np.ndarray:
    """Return the kinetic energy of the protons that stop at each depth in water."""
    return (range_mm / _RANGE_COEFFICIENT_MM) ** (1 / _RANGE_EXPONENT)
