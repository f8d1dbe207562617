"""The corrections of MCsquare's materials, against NIST's PSTAR tables."""

from dataclasses import replace

import numpy as np
import pytest

from opentps_stfrue.errors import InputError
from opentps_stfrue.opentps_adapter.material_reader import correct_material, load_material
from tests.builders.machines import read_pstar


@pytest.mark.parametrize(
    ("number", "reference_fractions"),
    [
        (74, {"titanium": 0.94, "aluminium": 0.06}),
        (75, {"ABS_Resin": 1}),
        (76, {"Tough_water": 1}),
        (77, {"tungsten": (73 / 180.948) / (74 / 183.84)}),  # The adjacent element, scaled by Z/A.
        (78, {"copper": 0.864, "lead": 0.136}),
        (79, {"carbon": (26 / 55.255) / (6 / 12.011)}),
        (80, {"Tusk": 1}),
    ],
)
def test_correct_material_wrong_shipped_table_matches_pstar(number, reference_fractions):
    energies_mev = np.array([50, 100, 200, 250])
    expected = sum(fraction * read_pstar(name, energies_mev) for name, fraction in reference_fractions.items())
    shipped = load_material(number)
    assert shipped.stopping_power.interpolate(200) < 0.95 * expected[2]
    corrected = correct_material(shipped, "table")
    np.testing.assert_allclose(corrected.stopping_power.interpolate(energies_mev), expected, rtol=0.015)


def test_correct_material_other_shipped_materials_are_unchanged():
    for number in (*range(1, 74), 81, 82):
        assert correct_material(load_material(number), "table") is load_material(number)


def test_correct_material_wrong_at_all_energies_raises():
    material = load_material(64)
    table = material.stopping_power
    wrong_material = replace(material, stopping_power=replace(table, mev_cm2_per_g=1.2 * table.mev_cm2_per_g))
    with pytest.raises(InputError, match=r'table: .*"PMMA" differs from Bethe.* \+2\d%'):
        correct_material(wrong_material, "table")
