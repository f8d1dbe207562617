import re

import pytest

from opentps_stfrue.errors import InputError
from opentps_stfrue.settings.site_file import load_site

CANONICAL_TEXT = """\
beam_model = 'room 1/bdl.txt'
scanner = 'generic'
primaries = 2e6
dicom = true
[overrides]
'Gas*' = 'planning'
"""


@pytest.fixture
def load_site_text(tmp_path):
    (tmp_path / "room 1").mkdir()
    (tmp_path / "room 1" / "bdl.txt").touch()

    def write_and_load(text):
        (tmp_path / "site.toml").write_text(text, encoding="utf-8", newline="")
        return load_site(tmp_path / "site.toml")

    return write_and_load


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_TEXT,
        "\ufeff# Our clinic\n\n" + CANONICAL_TEXT.replace("\n", "\r\n\r\n").replace("/", "\\"),
        "[Machine]\n"
        + CANONICAL_TEXT.replace("beam_model", "Beam-Model").replace("primaries", "[defaults]\nPRIMARIES"),
        CANONICAL_TEXT.replace("'generic'", '" Generic "').replace("2e6", "'2000000'").replace("true", "'Yes'"),
    ],
    ids=["canonical", "windows", "headings", "quoted"],
)
def test_load_site_spelling_variants_give_same_settings(load_site_text, tmp_path, text):
    site = load_site_text(text)
    assert (site.beam_model, site.scanner, site.model) == (str(tmp_path / "room 1" / "bdl.txt"), "generic", "starter")
    assert (site.primaries, site.dicom, site.overrides) == (2e6, True, {"Gas*": "planning"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("beam_modle = 'generic'", 'no setting "beam_modle". Use beam_model'),
        ("scanner = generic", "line 1"),
        (r'scanner = "tables\new"', "single quotes"),
        ("scanner = 'absent'", "no such file"),
        ("seed = 1\n[more]\nSeed = 2", "set twice"),
        ("primaries = '1,5'", "primaries"),
        ("[overrides]\nGas = 'all'\nprimaries = '1e6'", "above the heading"),
    ],
)
def test_load_site_invalid_file_raises_with_cause(load_site_text, text, message):
    with pytest.raises(InputError, match=f"site.toml: .*{message}"):
        load_site_text(text)


def test_load_site_prefers_option_then_environment_then_user_file(tmp_path, monkeypatch):
    (tmp_path / "opentps-stfrue").mkdir()
    (tmp_path / "opentps-stfrue" / "site.toml").write_text("seed = 1")
    (tmp_path / "other.toml").write_text("seed = 2")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert load_site().seed == 0
    monkeypatch.delenv("STFRUE_SITE")
    assert load_site().seed == 1
    monkeypatch.setenv("STFRUE_SITE", str(tmp_path / "other.toml"))
    assert [load_site().override_settings(seed=seed).seed for seed in (None, 0)] == [2, 0]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_load_site_windows_encoding_is_decoded(tmp_path, encoding):
    (tmp_path / "site.toml").write_text("[overrides]\n'Gås i tarm' = 'planning'\n", encoding=encoding)
    assert load_site(tmp_path / "site.toml").overrides == {"Gås i tarm": "planning"}


def test_override_settings_text_values_are_converted():
    site = load_site().override_settings(show_patient="false", dicom="yes", seed="3", engine=" Fast ")
    assert (site.show_patient, site.dicom, site.seed, site.engine) == (False, True, 3, "fast")


@pytest.mark.parametrize(
    ("name", "value"), [("show_patient", "maybe"), ("seed", 1.5), ("primaries", "many"), ("engine", 3), ("model", [])]
)
def test_override_settings_invalid_value_raises_with_name_and_value(name, value):
    with pytest.raises(InputError, match=re.escape(f"`{name}` is {value!r}")):
        load_site().override_settings(**{name: value})
