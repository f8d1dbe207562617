import pickle
from dataclasses import replace

import pytest

from opentps_stfrue.errors import InputError
from opentps_stfrue.settings.options import AlignmentOptions, MachineOptions
from opentps_stfrue.workflow.gui_session.selection import FormSelection, GuiTask


@pytest.fixture
def write_site(tmp_path, monkeypatch):
    def write_text(text):
        (tmp_path / "site.toml").write_text(text)
        monkeypatch.setenv("STFRUE_SITE", str(tmp_path / "site.toml"))

    return write_text


def test_list_missing_inputs_of_empty_form_depends_on_task():
    scans = ["a planning CT", "a CBCT"]
    assert {task: FormSelection().list_missing_inputs(task) for task in GuiTask} == {
        "demo": [],
        "preview": scans,
        "generate": scans,
        "check": [*scans, "a plan", "structures", "a beam model", "a scanner"],
    }


def test_list_missing_inputs_includes_structures_to_match_on(demo_selection):
    inputs = demo_selection.inputs.copy_with_changes(structures=None)
    selection = replace(demo_selection, inputs=inputs, alignment=AlignmentOptions(match_on=""))
    assert selection.list_missing_inputs(GuiTask.PREVIEW) == ["structures", "a structure to match on"]


def test_list_missing_inputs_needs_no_beam_model_if_site_maps_machines(demo_selection, write_site):
    selection = replace(demo_selection, machine=MachineOptions(beam_model="", scanner="generic"))
    assert selection.list_missing_inputs(GuiTask.CHECK) == ["a beam model"]
    write_site("[beam_models]\nRoom1 = 'generic'")
    assert selection.list_missing_inputs(GuiTask.CHECK) == []


def test_build_request_pickles_without_opentps_objects(demo_selection):
    assert b"opentps.core" not in pickle.dumps(demo_selection.build_request(GuiTask.CHECK))


@pytest.mark.parametrize(
    ("alignment", "expected"),
    [({}, []), ({"couch_shift": "0, 0, 1"}, ["plan"]), ({"match_on": "CTV"}, ["structures"])],
)
def test_build_request_of_preview_holds_only_what_the_alignment_needs(demo_selection, alignment, expected):
    request = replace(demo_selection, alignment=AlignmentOptions(**alignment)).build_request(GuiTask.PREVIEW)
    assert [name for name, value in request.inputs if value is not None] == ["cbct", "pct", *expected]


def test_build_request_takes_from_the_site_only_what_the_form_lacks(demo_selection, write_site):
    write_site("seed = 3\nprimaries = 5000\ndicom = true\nengine = 'mcsquare'\ncontours = 'fixed'")
    request = demo_selection.build_request(GuiTask.CHECK)
    assert (request.dose.seed, request.dose.primaries, request.dose.engine) == (3, None, "fast")
    assert (request.contours.contours, request.output.dicom) == ("rigid", False)


@pytest.mark.parametrize("option", ["engine", "contours"])
def test_build_request_refuses_misspelt_site_setting_that_the_form_replaces(demo_selection, write_site, option):
    write_site(f"{option} = 'misspelt'")
    with pytest.raises(InputError, match=r"misspelt.*site\.toml") as error_info:
        demo_selection.build_request(GuiTask.CHECK)
    assert error_info.value.option == option
