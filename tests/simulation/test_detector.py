import numpy as np
import pytest

from opentps_stfrue.simulation.detector import ATTENUATION_BY_ENERGY


def test_attenuation_table_matches_nist():
    """The inputs are mass attenuation coefficients in cm²/g at 40, 60, 80 and 100 keV."""
    log_energies_kev = np.log([40, 60, 80, 100])
    water_per_cm = np.array([0.2683, 0.2059, 0.1837, 0.1707])
    bone_per_cm = 1.92 * np.array([0.6655, 0.3148, 0.2229, 0.1855])
    bone_ratios = bone_per_cm / water_per_cm
    excess_at_65_kev = np.exp(np.interp(np.log(65), log_energies_kev, np.log(bone_ratios))) - 1
    expected = np.column_stack([water_per_cm / 10, (bone_ratios - 1) / excess_at_65_kev])[[0, 1, 3]]
    assert np.array(ATTENUATION_BY_ENERGY) == pytest.approx(expected, rel=0.02)
