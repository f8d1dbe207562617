import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opentps_stfrue.errors import InputError
from opentps_stfrue.runtime.text_files import read_text

WESTERN_WORDS = ("Rückenmark", "Größe", "Œil", "Médula", "høyre", "±", "cm³", "µ", "–", "\xa0", "CTV", "45", "#", "\t")
UNICODE_WORDS = ("≥", "≤", "脊髄", "мозг", "Rdzeń")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@settings(derandomize=True, deadline=None, max_examples=50)
@given(data=st.data(), newline=st.sampled_from(["\n", "\r\n", "\r"]), ascii_line_count=st.sampled_from([0, 1, 500]))
def test_read_text_round_trips_short_and_long_files(tmp_path_factory, encoding, data, newline, ascii_line_count):
    vocabulary = WESTERN_WORDS if encoding == "cp1252" else WESTERN_WORDS + UNICODE_WORDS
    words = data.draw(st.lists(st.sampled_from(vocabulary), max_size=6))
    text = "CTV, D95 >= 57 Gy\n" * ascii_line_count + " ".join(words) + "\n"
    path = tmp_path_factory.getbasetemp() / "round-trip.txt"
    path.write_text(text, encoding=encoding, newline=newline)
    assert read_text(path) == text


def test_read_text_returns_empty_string_for_empty_file(tmp_path):
    (tmp_path / "empty.txt").touch()
    assert read_text(tmp_path / "empty.txt") == ""


def test_read_text_rejects_binary_and_missing_files(tmp_path):
    (tmp_path / "image.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(range(256)))
    with pytest.raises(InputError, match=r"image\.png.*binary.*UTF-8"):
        read_text(tmp_path / "image.png")
    with pytest.raises(InputError, match=r"missing\.txt.*No such file"):
        read_text(tmp_path / "missing.txt")
