"""Reading and validating beam models."""

import numpy as np
import pytest
from opentps.core.io.mcsquareIO import readBDL

from opentps_stfrue.errors import InputError
from opentps_stfrue.opentps_adapter.beam_model_reader import read_beam_model
from opentps_stfrue.opentps_adapter.machine_conversion import BDL_COLUMNS, to_bdl
from opentps_stfrue.opentps_adapter.machine_reader import load_machine
from tests.builders.machines import GENERIC_BEAM_MODEL, format_beam_model

MODEL_TEXT = format_beam_model()


def test_read_beam_model_generic_file_equals_opentps_reader():
    actual = to_bdl(read_beam_model(GENERIC_BEAM_MODEL))
    expected = readBDL(GENERIC_BEAM_MODEL)
    for attribute in (*BDL_COLUMNS, "nozzle_isocenter", "smx", "smy"):
        np.testing.assert_array_equal(getattr(actual, attribute), getattr(expected, attribute))
    assert list(map(str, actual.rangeShifters)) == list(map(str, expected.rangeShifters))


@pytest.mark.parametrize(
    "content",
    [
        ("# Århus, Lægdsmand\n" + MODEL_TEXT).encode("cp1252"),
        MODEL_TEXT.replace("\n", "\r\n").encode("utf-16"),
        MODEL_TEXT.encode("utf-8-sig"),
        MODEL_TEXT.replace(".", ",").encode(),
        MODEL_TEXT.replace("\n", "\t\t\n\n").encode(),
        MODEL_TEXT.replace("Isocenter", "isocentre").encode(),
    ],
    ids=["cp1252", "utf-16", "byte order mark", "decimal comma", "empty cells and rows", "spelling"],
)
def test_load_machine_any_encoding_or_locale_gives_same_beam_model(tmp_path, content):
    (tmp_path / "model.txt").write_bytes(content)
    machine = load_machine(tmp_path / "model.txt", "generic")
    assert machine.source_axis_distances_mm == (2000, 2500)
    assert machine.energy_range_mev == (70, 230)
    assert machine.get_range_shifter("RS_Block").density_g_cc == 1.19
    assert machine.beam_model.divergences_rad[0, 1, 1] == 0.003


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "message"),
    [
        ("0.003 0.3", "0.003 1.3", "Correlation1x is 1.3 in the row of 70 MeV"),
        ("230 230", "230 2300", "MeanEnergy is 2300"),
        ("230 230 0.5", "230 230", "line 24 has 17 values"),
        ("230 230 0.5", "230 230 nan", "EnergySpread is nan"),
        ("2000.0", "2.0", "magnet distances are 2 and 2500"),
        ("2000.0", "2,000", "line 7: the comma in 2,000"),
        ("RS_material = 64", "RS_material = 640", "no material number 640"),
        ("RS_density = 1.19", "RS_density = 1190", "RS_density 1190"),
    ],
)
def test_load_machine_invalid_beam_model_value_raises(tmp_path, valid_text, invalid_text, message):
    (tmp_path / "model.txt").write_text(MODEL_TEXT.replace(valid_text, invalid_text))
    with pytest.raises(InputError, match=f"model.txt: .*{message}"):
        load_machine(tmp_path / "model.txt", "generic")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: "\n".join(text.splitlines()[:-3]), "announces 26 energies"),
        (lambda text: text.replace("RS_WET", "# RS_WET"), "no RS_WET"),
        (lambda text: "energy,mu\n70,1", "format not supported"),
    ],
)
def test_load_machine_corrupt_beam_model_file_raises(tmp_path, corrupt, message):
    (tmp_path / "bdl.txt").write_text(corrupt(GENERIC_BEAM_MODEL.read_text()))
    with pytest.raises(InputError, match=f"bdl.txt: .*{message}"):
        load_machine(tmp_path / "bdl.txt", "generic")
