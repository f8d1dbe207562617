"""Reading and validating a scanner's density table."""

import numpy as np
import pytest

from opentps_stfrue.errors import InputError
from opentps_stfrue.opentps_adapter.scanner_reader import read_scanner

TABLE = "HU\tg/cm3\n-1000\t0.001\n0\t1.0\n1000\t1.6\n"


def read_density_text(directory, text):
    (directory / "HU_Material_Conversion.txt").write_text("-1050 13\n-900 17\n")
    (directory / "HU_Density_Conversion.txt").write_text(text, encoding="utf-8")
    return read_scanner(directory)


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff120 kVp, our CT\n\n" + TABLE.replace("\n", "\r\n\r\n"),
        TABLE.replace("\t", ","),
        TABLE.replace("\t", ",,"),
        "HU;g/cm3;Tissue\n-1000;0,001;air\n0;1;water\n1000;1,6;bone 2\n",
        "Density\tHU\n0.001\t-1000\n1.0\t0\n1.6\t1000\n",
        TABLE.replace("\t", ";").replace(".", ","),
        TABLE + "100 1.119\n101 1.076\n500 1.3\n",  # Schneider's conversion drops between soft tissue and bone.
        "1000 1.6 # bone\n0 1\n−1000 1e-3",
    ],
)
def test_read_scanner_any_separator_or_order_gives_same_densities(tmp_path, text):
    densities = read_density_text(tmp_path, text).compute_densities(np.array([-1000, 0, 500]))
    np.testing.assert_allclose(densities, [0.001, 1, 1.3])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE + "2,000\t2.2", "line 5"),
        (TABLE + "bone 2", "line 5"),
        ("(1024),0.001\n-950,0.05\n0,1\n", "line 1"),
        ("-1024 n/a\n-950 0.05\n0 1\n", "line 1"),
        ("0 0.001\n1000 1\n", "from air"),
        ("HU,g/cm3\nn/a,0.001\n-950,0.05\n0,1\n", "line 2"),
        ("-950;0,05\n0;1\n1.200;1,7\n", "1.200 may have a point"),
        ("", "two or more"),
        (TABLE + "#REF!\t1.9", "line 5 starts with a spreadsheet error"),
        (TABLE + "1500\tnan", "line 5 holds a number that is not finite"),
        (TABLE + "70 10.97\n", "10.97 g/cm³ at 70 HU on line 5 is impossible"),
        (TABLE + "1500 18.5\n", "line 5 is impossible"),
        (TABLE + "1200 1.2\n1500 1.9\n", "falls from 1.6 g/cm³ at 1000 HU on line 4 to 1.2 g/cm³ at 1200 HU on line 5"),
    ],
)
def test_read_scanner_ambiguous_or_impossible_table_raises(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_density_text(tmp_path, text)
