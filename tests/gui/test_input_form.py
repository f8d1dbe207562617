import pytest
from opentps.gui.panels.doseComputationPanel import DoseComputationPanel

from opentps_stfrue.dose.engines.registry import ENGINES, EngineSpec
from opentps_stfrue.gui.input_form import InputForm
from opentps_stfrue.workflow.gui_session.selection import GuiTask
from tests.builders.opentps_patients import find_data_by_name, write_couch_rotation_export
from tests.gui.window import process_events


def test_disabled_button_names_its_missing_inputs(window, load_demo):
    panel = window.panel
    assert panel.requirement_labels["preview"].text() == "Needs a planning CT and a CBCT."
    assert panel.buttons["preview"].toolTip() == "Needs a planning CT and a CBCT."
    assert [name for name, button in panel.buttons.items() if button.isEnabled()] == ["demo"]

    patient = load_demo()
    patient.removePatientData(find_data_by_name(patient, "Demo plan"))
    window.type_text("scanner", "")
    window.form.alignment_box.setCurrentText("From a file")
    process_events()
    assert panel.requirement_labels["check"].text() == "Needs a plan, a scanner and a registration file."

    window.select_data("cbct", find_data_by_name(patient, "Planning CT"))
    assert panel.requirement_labels["generate"].text() == "Needs a CBCT other than the planning CT."
    assert not panel.buttons["generate"].isEnabled()


def test_form_values_reach_the_request(window, load_demo, goals_path):
    load_demo()
    window.form.alignment_box.setCurrentText("Couch shift")
    window.form.contour_box.setCurrentText("All deformed")
    window.form.primaries_box.setValue(12_000)
    texts = {"couch_shift": "0, 0, 1", "match_on": "Hidden", "overrides": "gas=planning; Clip=none", "model": "bundle"}
    for keyword, text in texts.items():
        window.form.text_fields[keyword].line_edit.setText(text)
    request = window.form.get_selection().build_request(GuiTask.CHECK)
    assert dict(request.alignment) == {"reg": None, "aligned": False, "couch_shift": "0, 0, 1", "match_on": None}
    assert request.overrides.overrides == {"gas": "planning", "Clip": "none"}
    assert dict(request.contours) == {"contours": "deformed", "deform_targets": True}
    assert (request.dose.engine, request.dose.primaries) == ("fast", 12_000)
    assert (request.synthesis.model, request.inputs.goals) == ("bundle", str(goals_path))


@pytest.mark.usefixtures("window")
def test_form_lists_a_newly_registered_engine(monkeypatch):
    monkeypatch.setitem(ENGINES, "toy", EngineSpec("toy", "toys:ToyEngine", "Toy", "A uniform dose."))
    form = InputForm()
    assert [form.engine_box.itemText(index) for index in range(form.engine_box.count())] == [
        "Monte Carlo",
        "MCsquare",
        "Fast",
        "Toy",
    ]
    assert "A uniform dose." in form.engine_box.toolTip()
    form.engine_box.setCurrentText("Toy")
    assert form.get_selection().engine == "toy"


def test_planned_dose_is_cleared_with_its_plan(window, load_demo):
    patient = load_demo()
    window.type_text("planned_dose", "dose.dcm")
    window.form.refresh()
    assert window.form.get_selection().inputs.planned_dose == "dose.dcm"
    patient.removePatientData(window.form.get_selection().inputs.plan)
    window.form.refresh()
    assert window.form.get_selection().inputs.planned_dose is None


def test_form_stores_the_typed_machine_but_not_the_demo_machine(window, load_demo, tmp_path):
    patient = window.load_dicom(*write_couch_rotation_export(tmp_path).values())
    window.type_text("beam_model", "/clinic/a=b, ü.txt")
    window.type_text("scanner", "")
    load_demo()
    demo_selection = window.form.get_selection()
    assert (demo_selection.machine.beam_model, demo_selection.alignment.aligned) == ("generic", True)
    stock_panel = window.main_window.findChild(DoseComputationPanel)
    assert stock_panel._selectedROI is None

    window.controller.currentPatient = patient
    assert stock_panel._selectedROI.name == "Boost"
    restarted_form = InputForm()
    restarted_form.show_patient(None, {})
    for selection in (window.form.get_selection(), restarted_form.get_selection()):
        assert (selection.machine.beam_model, selection.machine.scanner) == ("/clinic/a=b, ü.txt", "")
        assert not selection.alignment.aligned
