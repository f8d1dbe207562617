import pytest

from opentps_stfrue.dose.physics.range_energy import compute_water_range_mm


@pytest.mark.parametrize(("energy_mev", "pstar_range_mm"), [(70, 40.8), (100, 77.2), (150, 157.7), (200, 259.6)])
def test_water_range_clinical_energies_matches_nist_pstar(energy_mev, pstar_range_mm):
    assert compute_water_range_mm(energy_mev) == pytest.approx(pstar_range_mm, rel=0.02)
