"""Drawing a split of the patients, and reading one from a table."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opentps_stfrue.datasets.split import draw_split, get_split_members, read_split
from opentps_stfrue.errors import InputError


def list_patients(count):
    return [f"p{index}" for index in range(count)]


@pytest.mark.parametrize(
    ("patient_count", "alpha", "expected_sizes"),
    [(180, 0.1, [126, 36, 18]), (40, 0.1, [27, 9, 4]), (11, 0.1, [1, 9, 1]), (40, 0.05, [17, 19, 4])],
)
def test_draw_split_is_70_20_10_with_enough_calibration_patients(patient_count, alpha, expected_sizes):
    split = draw_split(list_patients(patient_count), alpha, 0, (), "data")
    assert [len(get_split_members(split, role)) for role in ("train", "calibration", "test")] == expected_sizes


@given(st.permutations(list_patients(30)), st.integers(0, 99))
def test_draw_split_ignores_order_and_holds_out_no_trained_patient(patients, seed):
    trained_patients = list_patients(12)
    split = draw_split(patients, 0.1, seed, trained_patients, "data")
    assert split == draw_split(list_patients(30), 0.1, seed, trained_patients, "data")
    assert set(trained_patients) <= set(get_split_members(split, "train"))


def test_draw_split_too_few_patients_raises():
    with pytest.raises(InputError, match=r"data: .*needs 9 for calibration.*at least 11"):
        draw_split(list_patients(10), 0.1, 0, (), "data")


@pytest.mark.parametrize(
    "text",
    [
        "patient,split\np0,train\np1,calibration\np9,test\n",
        "\ufeffOur split;;\r\n\r\nSplit;Note;Patient\r\nTraining;a, b;P0\r\n;;\r\n CAL ;;p1\r\n",
        '"patient"\t"split"\n"p0"\t"train"\n"p1"\t"calib"\n"p0"\t"train"',
    ],
)
def test_read_split_accepts_spreadsheet_exports(tmp_path, text):
    path = tmp_path / "split.csv"
    path.write_text(text, encoding="utf-8")
    assert read_split(path, list_patients(2)) == {"p0": "train", "p1": "calibration"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_read_split_decodes_windows_files_and_matches_decomposed_names(tmp_path, encoding):
    path = tmp_path / "split.csv"
    path.write_text('Subject ID;Set;Note\n# 2027\nMüller;train;"two\nlines"\n#7;test;\n', encoding=encoding)
    decomposed_name = "Mu\u0308ller"  # As macOS spells the directory.
    assert read_split(path, [decomposed_name, "#7"]) == {decomposed_name: "train", "#7": "test"}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("patient,split\np0,train\np1,test\np1,train", "p1 is in both"),
        ("patient,split\np0,train", "does not list p1"),
        ("patient,split\np0,train\np1,hold", "hold"),
        ("patient,split,split\np0,train,test", "two split columns"),
        ('patient,split,note\np0,train,"open\np0,test,', "line 2.*quotation mark"),
        ("patient,split\np0,train\n#REF!,#REF!\n,test", "line 4.*patient cell"),
    ],
)
def test_read_split_ambiguous_table_raises(tmp_path, text, expected_message):
    path = tmp_path / "split.csv"
    path.write_text(text)
    with pytest.raises(InputError, match=f"split.csv.*{expected_message}"):
        read_split(path, list_patients(2))
