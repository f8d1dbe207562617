"""Patients that came through OpenTPS's own DICOM import, with tasks in real subprocesses."""

import pytest
from opentps.core.data.images import DoseImage
from opentps.gui.panels.doseComputationPanel import DoseComputationPanel

from tests.builders.opentps_patients import write_couch_rotation_export


def load_export(window, directory):
    patient = window.load_dicom(*write_couch_rotation_export(directory).values())
    window.type_text("beam_model", "generic")
    window.type_text("scanner", "generic")
    return patient


def test_stock_dose_panel_after_check_uses_the_sct_and_the_couch_rotation(window, tmp_path, temporary_directory):
    patient = load_export(window, tmp_path)
    assert patient.plans[0].beams[0].couchAngle == 0  # OpenTPS's reader drops the angle.
    window.form.engine_box.setCurrentText("Fast")
    window.run_task("check")
    sct = window.controller.mainImage
    daily_dose = patient.getPatientDataOfType(DoseImage)[1].imageArray

    stock_panel = window.main_window.findChild(DoseComputationPanel)
    stock_panel.selectedCT = sct
    stock_panel._selectedROI = None
    stock_panel._numProtons.setValue(60_000)
    stock_panel._statUncertainty.setValue(0)  # Otherwise it simulates until the noise is 2%.
    stock_panel._runButton.click()
    physical_dose = patient.getPatientDataOfType(DoseImage)[-1]
    physical_dose.resampleOn(sct)
    in_beam = (daily_dose > 0.2 * daily_dose.max()) & (sct.imageArray > -500)
    assert 1.1 * physical_dose.imageArray[in_beam].mean() == pytest.approx(daily_dose[in_beam].mean(), rel=0.05)

    assert window.dvh_window.result.directory.is_relative_to(temporary_directory)
    window.controller.patientList.remove(patient)
    assert not list(temporary_directory.glob("stfrue-*"))


def test_invalid_option_is_named_by_its_form_label_and_changes_nothing(window, tmp_path):
    patient = load_export(window, tmp_path)
    original_data = patient.patientData
    window.form.primaries_box.setValue(5)
    window.click_button("check")
    assert window.wait_for_task()[0].startswith('"Primaries" is 5.')
    assert patient.patientData == original_data
    assert patient.plans[0].beams[0].couchAngle == 0
