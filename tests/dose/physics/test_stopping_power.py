"""Bethe's formula against NIST's PSTAR tables."""

import pytest

from opentps_stfrue.dose.physics.stopping_power import estimate_metal_rsp
from tests.builders.machines import read_pstar


@pytest.mark.parametrize(("element", "density"), [("titanium", 4.43), ("iron", 8.0), ("tungsten", 19.3)])
def test_estimate_metal_rsp_from_mass_density_matches_pstar(element, density):
    expected = density * read_pstar(element, 100) / read_pstar("Water", 100)
    assert estimate_metal_rsp(density, is_electron_density=False) == pytest.approx(expected, rel=0.02)
