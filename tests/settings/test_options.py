import pickle
from pathlib import Path

import numpy as np
import pytest

from opentps_stfrue.errors import InputError
from opentps_stfrue.settings.choices import ContourMode
from opentps_stfrue.settings.options import AlignmentOptions, ContourOptions, DoseOptions, SynthesisOptions
from opentps_stfrue.settings.request import build_check_request, build_synthesis_request


@pytest.mark.parametrize(
    ("group_type", "option", "value"),
    [
        (DoseOptions, "primaries", 999),
        (DoseOptions, "primaries", 3e9),
        (DoseOptions, "primaries", float("nan")),
        (DoseOptions, "seed", -1),
        (ContourOptions, "contours", "deformable"),
        (ContourOptions, "deform_targets", True),
        (SynthesisOptions, "segmentation", "theirs"),
        (AlignmentOptions, "aligned", "maybe"),
    ],
)
def test_option_group_invalid_value_raises_on_construction_and_copy(group_type, option, value):
    changes = {option: value}
    for create_group in (
        lambda: group_type(**changes),
        lambda: group_type().copy_with_changes(**changes),
        lambda: group_type().model_copy(update=changes),
    ):
        with pytest.raises(InputError, match=f"`{option}`") as error_info:
            create_group()
        assert error_info.value.option == option


def test_alignment_options_two_methods_raise():
    with pytest.raises(InputError, match="`aligned` and `couch_shift` contradict"):
        AlignmentOptions(aligned=True, couch_shift="1,2,3")


def test_alignment_options_reg_none_combines_with_other_method():
    assert AlignmentOptions(reg=Path("none"), aligned=True).aligned


def test_alignment_options_float32_couch_shift_keeps_its_decimals():
    assert AlignmentOptions(couch_shift=np.array([0.1, 2, -3], "f4")).couch_shift == "0.1 2.0 -3.0"


def test_build_check_request_keywords_replace_site_settings(tmp_path):
    site_path = tmp_path / "site.toml"
    site_path.write_text("seed = 4\ncontours = 'misspelt'\nscanner = 'generic'\n[overrides]\n'Gas*' = 'planning'")
    request = build_check_request(
        site_path, folder="export", contours="Deformed", seed=None, overrides={"Gas": "all"}, engine="unregistered"
    )
    assert (request.inputs.patient_export, request.site_file) == ("export", str(site_path))
    assert (request.dose.seed, request.dose.engine, request.machine.scanner) == (4, "unregistered", "generic")
    assert request.contours.contours is ContourMode.DEFORMED
    assert (request.overrides.overrides, request.overrides.site_overrides) == ({"Gas": "all"}, {"Gas*": "planning"})
    assert pickle.loads(pickle.dumps(request)) == request


def test_build_check_request_unknown_keyword_raises_type_error():
    with pytest.raises(TypeError, match="primarys"):
        build_check_request(primarys=2000)


def test_build_synthesis_request_ignores_invalid_dose_setting(tmp_path):
    (tmp_path / "site.toml").write_text("primaries = 1\ndicom = true")
    assert build_synthesis_request(tmp_path / "site.toml").output.dicom
    with pytest.raises(InputError, match=r"`primaries` is 1\..*site\.toml"):
        build_check_request(tmp_path / "site.toml")
