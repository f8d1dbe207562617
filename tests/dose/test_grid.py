import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opentps_stfrue.dose.grid import downsample_ct
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.opentps_adapter.machine_conversion import to_mcsquare_calibration
from tests.builders.images import create_centred_image


@given(st.integers(0, 999))
def test_downsample_ct_mixed_tissues_conserves_mass(generic, seed):
    hu = np.random.default_rng(seed).choice([-1000, -100, 0, 40, 900, 2400], (4, 8, 8))
    downsampled_ct = downsample_ct(create_centred_image(hu, (0.6, 0.6, 1.2)), generic.get_hu_table())
    assert downsampled_ct.GetSize() == (2, 2, 2)
    convert_to_density = to_mcsquare_calibration(generic.ct_calibration).convertHU2MassDensity
    expected_density = convert_to_density(hu).mean()
    assert convert_to_density(get_array_view(downsampled_ct)).mean() == pytest.approx(expected_density, rel=1e-4)
