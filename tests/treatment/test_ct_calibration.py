"""The HU table of a scanner with metal, against NIST's PSTAR tables."""

import numpy as np
import pytest

from opentps_stfrue.dose.grid import downsample_ct
from opentps_stfrue.dose.scenarios import create_density_scaled_cts
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.opentps_adapter.machine_reader import load_machine
from tests.builders.images import create_centred_image
from tests.builders.machines import read_pstar, write_scanner

TITANIUM_RSP = 4.54 * read_pstar("titanium", 100) / read_pstar("Water", 100)
TITANIUM_TABLES = {
    "step": ("2999 2.6\n3000 4.54\n4000 4.54\n", "3000 73\n"),
    "step at the last row": ("2999 2.6\n3000 4.54\n", "3000 73\n"),
    "material starts on the plateau": ("2900 2.6\n3000 4.54\n4000 4.54\n", "3050 73\n"),
    "steel follows": ("2999 2.6\n3000 4.54\n4000 4.54\n4001 7.9\n5000 7.9\n", "3000 73\n4001 9\n"),
}


@pytest.mark.parametrize("tables", TITANIUM_TABLES.values(), ids=TITANIUM_TABLES)
@pytest.mark.parametrize("thickness_mm", [1, 3, 6])
def test_hu_table_downsampling_and_scaling_titanium_keep_its_wet(tmp_path, tables, thickness_mm):
    table = load_machine("generic", write_scanner(tmp_path, *tables)).get_hu_table()
    hu = np.zeros((4, 12, 4))
    hu[:, 3 : 3 + thickness_mm] = 3071
    coarse_ct = downsample_ct(create_centred_image(hu, (1, 1, 1)), table)
    lighter_ct = create_density_scaled_cts(coarse_ct, table, 3)[0]
    expected_mm = 12 + thickness_mm * (TITANIUM_RSP - 1)
    for ct, factor in ((coarse_ct, 1), (lighter_ct, 0.97)):
        wet_mm = table.look_up(table.rsp, get_array_view(ct)[0, :, 0]).sum() * coarse_ct.GetSpacing()[1]
        assert wet_mm == pytest.approx(factor * expected_mm, rel=0.005)
