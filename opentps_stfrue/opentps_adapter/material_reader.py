"""Loading the materials that OpenTPS ships for MCsquare, and correcting those whose data is wrong."""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from opentps.core.data.CTCalibrations.MCsquareCalibration import MCsquareCTCalibration
from opentps.core.data.CTCalibrations.MCsquareCalibration._mcsquareMaterial import MCsquareMaterial

from opentps_stfrue.dose.physics.stopping_power import ELEMENTS, Absorber
from opentps_stfrue.errors import InputError
from opentps_stfrue.opentps_adapter.machine_conversion import from_mcsquare_material
from opentps_stfrue.treatment.materials import Material, StoppingPowerTable

WATER_MATERIAL_NUMBER = 17

_AVOGADRO = 6.02214e23
_CHECKED_ENERGIES_MEV = np.array([70.0, 100.0, 150.0, 200.0, 250.0])
_RELATIVE_TOLERANCE = 0.03
"""Shell corrections, which Bethe's formula omits here, reach 2.5% in lead at 70 MeV."""

_JOIN_MEV = 30.0
"""A wrong stopping power table is replaced by the formula above this energy."""

_JOIN_RELATIVE_TOLERANCE = 0.06
_SHELL_EXPONENT = 0.6
"""Above `_JOIN_MEV`, the shell corrections in the tables of titanium, iron and tungsten fall with this power."""


@cache
def load_material(number: int) -> Material:
    """Load a material of MCsquare's list as it is shipped, without corrections."""
    if number not in _get_material_numbers().values():
        raise ValueError(f"MCsquare has no material number {number}")
    material = from_mcsquare_material(MCsquareCTCalibration().loadMaterial(number))
    # Share one copy of each element, whose nuclear tables are large, among all mixtures.
    return replace(material, components=tuple(load_material(component.number) for component in material.components))


@cache
def _get_material_numbers() -> dict[str, int]:
    """Return the number of each shipped material by its case-folded name."""
    return {entry["name"].casefold(): entry["ID"] for entry in MCsquareMaterial.getMaterialList()}


def correct_material(material: Material, source: str) -> Material:
    """Return `material`, or a copy with a corrected composition and stopping power table.

    The shipped tables of materials 74 to 80 agree with Bethe's formula at 30 MeV and are 8 to 12% low at 200 MeV.

    Raises:
        InputError: The table disagrees with the formula at all energies. `source` names the file that uses it.
    """
    material = _correct_composition(material)
    absorber = _create_absorber(material)
    if absorber is None:
        return material
    table = material.stopping_power
    ratios = table.interpolate(_CHECKED_ENERGIES_MEV) / absorber.compute_stopping_power(_CHECKED_ENERGIES_MEV)
    if np.abs(ratios - 1).max() <= _RELATIVE_TOLERANCE:
        return material
    deviation = table.interpolate(_JOIN_MEV) / absorber.compute_stopping_power(_JOIN_MEV) - 1
    if not abs(deviation) <= _JOIN_RELATIVE_TOLERANCE:
        raise InputError(
            f'{source}: the stopping power of material "{material.name}" differs from Bethe\'s formula by '
            f"{deviation:+.0%} at {_JOIN_MEV:g} MeV. Correct its table or its composition, or use another material."
        )
    is_replaced = table.energies_mev > _JOIN_MEV
    replaced_mev = table.energies_mev[is_replaced]
    shell_factor = 1 + deviation * (_JOIN_MEV / replaced_mev) ** _SHELL_EXPONENT
    corrected_values = table.mev_cm2_per_g.copy()
    corrected_values[is_replaced] = shell_factor * absorber.compute_stopping_power(replaced_mev)
    return replace(material, stopping_power=StoppingPowerTable(table.energies_mev, corrected_values))


def _correct_composition(material: Material) -> Material:
    """Resolve a shipped mixture's components by name. Ti-6Al-4V lists its titanium under the number of iron."""
    numbers = _get_material_numbers()
    if numbers.get(material.name.casefold()) != material.number:
        return material
    path = Path(MCsquareMaterial.getFolderFromMaterialNumber(material.number), "Material_Properties.dat")
    components = re.findall(r"(?m)^\s*Mixture_Component\s+(\d+)\s+(\S+)", path.read_text(encoding="latin-1"))
    listed_numbers = [int(number) for number, _ in components]
    numbers_by_name = [numbers.get(name.casefold(), int(number)) for number, name in components]
    if numbers_by_name == listed_numbers or [component.number for component in material.components] != listed_numbers:
        return material
    return replace(material, components=tuple(map(load_material, numbers_by_name)))


def _create_absorber(material: Material) -> Absorber | None:
    """Return None for a material with an element that `ELEMENTS` lacks, which only a caller's own object can have."""
    names = [element.name.casefold() for element in material.components or [material]]
    if not set(names) <= ELEMENTS.keys():
        return None
    absorber = Absorber.from_elements(dict(zip(names, material.mass_percentages or [1.0], strict=True)))
    # A mixture lists substitutes for elements without nuclear data, so its electron density is more exact.
    stated_mol_per_g = material.electrons_per_cc / material.density_g_cc / _AVOGADRO
    if abs(stated_mol_per_g / absorber.electron_mol_per_g - 1) < 0.1:
        return Absorber(stated_mol_per_g, absorber.excitation_ev)
    return absorber
