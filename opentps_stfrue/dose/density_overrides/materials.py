"""Conversion of the physical properties of a density override to the HU that represents its material.

The properties are the ROI Physical Properties of DICOM (PS3.3, C.8.8.8). RSP is the stopping power relative to water.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from opentps_stfrue.dose.physics.stopping_power import WATER, Absorber, estimate_metal_rsp
from opentps_stfrue.errors import InputError
from opentps_stfrue.treatment.ct_calibration import HuTable

ESTIMATED_METAL_PHRASE = "stopping power estimated for a metal"
"""The phrase in a material's description which says that its RSP was estimated from its density."""

_MAX_TISSUE_DENSITY = 2.4
"""Relative to water, by mass or by electrons. An override that is denser is a metal or a ceramic."""

_METAL_RSP_TOLERANCE = 0.03
_INTEGER_HU_TOLERANCE = 0.005
_FRACTIONAL_HU_TOLERANCE = 0.02


class OverrideMaterial(NamedTuple):
    """The stated property in words, the HU that represents it, and the RSP of that HU."""

    description: str
    hu: float
    rsp: float


def resolve_material(properties: Mapping[str, float], hu_table: HuTable, label: str) -> OverrideMaterial:
    """Find the HU that matches the property in `properties` that best determines the stopping power.

    Args:
        properties: The ROI Physical Properties, by their DICOM terms.
        hu_table: The scanner table.
        label: The file and the structure, for error messages.
    """
    electron_density = _get_electron_density(properties)
    quantities = (
        ("stopping power", properties.get("REL_STOP_RATIO"), hu_table.rsp),
        ("stopping power by Bethe's formula", _compute_bethe_rsp(properties, electron_density), hu_table.rsp),
        ("mass density", properties.get("REL_MASS_DENSITY"), hu_table.density),
        ("electron density", electron_density, hu_table.electron_density),
    )
    for quantity, value, column in quantities:
        if value is None or not value >= 0:  # The negation also skips NaN.
            continue
        description = f"relative {quantity} {value:.4g}"
        hu = _find_hu(value, column, hu_table)
        if column is not hu_table.rsp and value > _MAX_TISSUE_DENSITY:
            # Many tables extrapolate bone, which stops protons 25% more than titanium of the same density.
            metal_rsp = estimate_metal_rsp(value, column is hu_table.electron_density)
            if hu is None or abs(hu_table.look_up(hu_table.rsp, np.array(hu)) / metal_rsp - 1) > _METAL_RSP_TOLERANCE:
                description += f", {ESTIMATED_METAL_PHRASE} {metal_rsp:.3g}"
                hu = _find_hu(metal_rsp, hu_table.rsp, hu_table)
        if hu is None:
            raise InputError(
                f"{label} is overridden to a {description}, which the scanner table does not reach. Extend the table."
            )
        return OverrideMaterial(description, hu, float(hu_table.look_up(hu_table.rsp, np.array(hu))))
    raise InputError(
        f"{label} has a density override with no density or stopping power. "
        "Assign either in the planning system, and export the structure set again."
    )


def _get_electron_density(properties: Mapping[str, float]) -> float | None:
    """Return the relative electron density as stated, or else from the mass density and a plausible Z/A."""
    electron_density = properties.get("REL_ELEC_DENSITY")
    mass_density = properties.get("REL_MASS_DENSITY")
    if electron_density is None and mass_density is not None and 0.3 < properties.get("EFF_Z_PER_A", 0) < 1:
        return mass_density * properties["EFF_Z_PER_A"] / WATER.electron_mol_per_g
    return electron_density


def _compute_bethe_rsp(properties: Mapping[str, float], electron_density: float | None) -> float | None:
    """Return the RSP by Bethe's formula, or None without an electron density and a mean excitation energy."""
    excitation_energy_ev = properties.get("MEAN_EXCI_ENERGY", 0)
    if electron_density is not None and excitation_energy_ev > 1:
        return electron_density * Absorber(WATER.electron_mol_per_g, excitation_energy_ev).compute_mass_stopping_ratio()
    return None


def _find_hu(value: float, column: np.ndarray, hu_table: HuTable) -> float | None:
    """Return the HU at which `column` of `hu_table` is within 2% of `value`, preferably an integer, or None.

    Overrides are blended by density, so only an HU that `HuTable.find_hu_by_density` returns keeps its material.
    """
    densities = hu_table.density[hu_table.increasing_rows]
    integer_hu = hu_table.hu[hu_table.increasing_rows]
    fractional_hu = hu_table.find_hu_by_density(np.arange(densities[0], min(densities[-1], 30), 0.005))
    for candidates_hu, tolerance in (
        (integer_hu, _INTEGER_HU_TOLERANCE),
        (np.concatenate([integer_hu, fractional_hu]), _FRACTIONAL_HU_TOLERANCE),
    ):
        errors = np.abs(hu_table.look_up(column, candidates_hu) - value)
        if errors.min() <= tolerance * max(value, 1):
            return float(candidates_hu[errors.argmin()])
    return None
