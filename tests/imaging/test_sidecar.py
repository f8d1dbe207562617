"""Reading the `dataset.toml` and `scan.toml` files that users type."""

import pytest

from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.sidecar import read_sidecar


def test_read_sidecar_normalises_keys_units_and_blank_values(tmp_path):
    path = tmp_path / "dataset.toml"
    path.write_text('\ufeffScanner = " TrueBeam "\r\nkVp = "125 kV"\r\nsite = ""', encoding="utf-8")
    assert read_sidecar(path).model_dump(exclude_none=True) == {"scanner": "TrueBeam", "kvp": 125}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_read_sidecar_decodes_windows_files(tmp_path, encoding):
    path = tmp_path / "scan.toml"
    path.write_text('protocol =\xa0"Schädel\xa0Standard"\n', encoding=encoding, newline="\r\n")
    assert read_sidecar(path).protocol == "Schädel Standard"


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [("simulatd = true", 'no setting "simulatd"'), ("kVp = 100\nkvp = 125", "kVp is set twice")],
)
def test_read_sidecar_unknown_or_repeated_key_raises(tmp_path, text, expected_message):
    path = tmp_path / "scan.toml"
    path.write_text(text)
    with pytest.raises(InputError, match=expected_message):
        read_sidecar(path)
