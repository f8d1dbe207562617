"""The five steps in the real window."""

import copy
import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from opentps.core.data.images import CTImage, DoseImage
from opentps.gui.panels.doseComputationPanel import DoseComputationPanel
from opentps.gui.viewer.dataForViewer.image3DForViewer import Image3DForViewer
from opentps.gui.viewer.dataViewerComponents.image3DViewer import Image3DViewer
from PyQt5.QtCore import Qt
from PyQt5.QtGui import QDesktopServices
from PyQt5.QtTest import QTest
from PyQt5.QtWidgets import QFileDialog

from opentps_stfrue.workflow.gui_session.results import DemoOutput
from tests.builders.opentps_patients import find_data_by_name

pytestmark = pytest.mark.usefixtures("cache_tasks")

RESULT_COUNT_OF_CHECK = 9
"""Four images and five doses."""


def list_visible_contours(window):
    viewer = next(viewer for viewer in window.main_window.findChildren(Image3DViewer) if viewer.isVisible())
    return [contour.name for contour in viewer._contourLayer.contours]


def answer_save_dialog(monkeypatch, path):
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_, **__: (str(path), ""))


def test_demo_button_adds_and_shows_a_patient_with_its_settings(window, demo_data, demo_settings, monkeypatch):
    output = DemoOutput(copy.deepcopy(demo_data), demo_settings)
    monkeypatch.setattr("opentps_stfrue.gui.panel.run_task_in_subprocess", lambda *_: output)
    window.run_task("demo")
    selected_names = [selector.currentText() for selector in window.form.data_selectors.values()]
    assert selected_names == ["Planning CT", "Simulated CBCT", "Demo plan", "All masks"]
    assert window.controller.mainImage is find_data_by_name(window.patient, "Planning CT")
    assert window.form.get_selection().alignment.aligned
    assert window.panel.buttons["check"].isEnabled()


def test_steps_in_order_add_and_show_their_results(window, load_demo, tmp_path, monkeypatch):
    patient = load_demo()
    panel = window.panel
    controller = window.controller
    planning_ct = find_data_by_name(patient, "Planning CT")
    cbct = find_data_by_name(patient, "Simulated CBCT")
    original_arrays = [planning_ct.imageArray.copy(), cbct.imageArray.copy()]

    window.run_task("preview")
    assert (controller.mainImage, controller.secondaryImage) == (
        planning_ct,
        find_data_by_name(patient, "Aligned CBCT"),
    )
    assert list_visible_contours(window) == ["Body prior (preview)", "Bone prior (preview)"]
    assert "as scanned" in panel.note_labels["preview"].text()
    assert "pitch, yaw, roll" in panel.note_labels["preview"].text()

    window.run_task("generate")
    sct, lower, upper = (
        find_data_by_name(patient, f"{name} #1") for name in ("sCT", "Lower bound CT", "Upper bound CT")
    )
    assert all(isinstance(ct, CTImage) and ct.hasSameGrid(planning_ct) for ct in (sct, lower, upper))
    uncertainty = find_data_by_name(patient, "Uncertainty")
    np.testing.assert_array_equal(uncertainty.imageArray, upper.imageArray - lower.imageArray)
    assert (controller.mainImage, list_visible_contours(window)) == (sct, [])
    assert "physical" in panel.note_labels["generate"].text()
    answer_save_dialog(monkeypatch, tmp_path / "sct")
    window.run_task("dicom")
    assert sorted(path.name for path in (tmp_path / "sct" / "dicom").iterdir()) == ["lower", "sct", "upper"]

    steps = []
    panel.runner.progress_changed.connect(lambda step, _: steps.append(step))
    window.run_task("check")
    assert {"priors", "align", "network", "dose", "compare"} < set(steps)
    planning_dose, daily_dose, _, _, difference = patient.getPatientDataOfType(DoseImage)
    target = find_data_by_name(patient, "CTV").imageArray
    assert planning_dose.imageArray[target].mean() == pytest.approx(60, rel=0.02)
    assert planning_dose.imageArray[target].std() < 2  # MCsquare's noise at these primaries would be over 10%.
    expected_difference = daily_dose.imageArray - planning_dose.imageArray
    np.testing.assert_array_equal(difference.imageArray[target], expected_difference[target])
    assert len(patient.getPatientDataOfType(CTImage)) == 5  # The sCT of step 3 is not added again.
    assert (controller.mainImage, controller.secondaryImage) == (sct, difference)
    colour_table = Image3DForViewer(difference).lookupTable
    assert colour_table.GetOpacity(-60) > 0.5 > 0.05 > colour_table.GetOpacity(0)

    for image, original_array in zip((planning_ct, cbct), original_arrays, strict=True):
        np.testing.assert_array_equal(image.imageArray, original_array)
    assert panel.scroll_area.widget().width() <= panel.scroll_area.viewport().width() <= 270
    assert "torch" not in sys.modules


def test_dvh_window_shows_the_goals_and_highlights_a_structure(window, load_demo):
    load_demo()
    window.run_task("check")
    dvh_window = window.dvh_window
    goal_cells = [dvh_window.goal_table.item(0, column).text() for column in (0, 1, 6, 7)]
    assert goal_cells == ["CTV", "D95 >= 95% of 60 Gy", "fails", "uncalibrated"]
    assert dvh_window.goal_table.isVisible()
    assert "(the estimate fails)" in window.panel.note_labels["check"].text()
    assert dvh_window.position_list.item(0).text().startswith("CTV: rigid, moved ")

    structure_list = dvh_window.structure_list
    (cord_item,) = structure_list.findItems("SpinalCord", Qt.MatchExactly)
    QTest.mouseClick(structure_list.viewport(), Qt.LeftButton, pos=structure_list.visualItemRect(cord_item).center())
    emphases = [(curves.sct_curve.opts["pen"].width(), curves.band.opacity()) for curves in dvh_window.curves]
    assert emphases == [(1, 0.25), (1, 0.25), (3, 1)]


def test_save_and_report_buttons_give_the_result_that_is_shown(window, load_demo, tmp_path, monkeypatch):
    load_demo()
    window.run_task("check")
    opened_paths = []
    monkeypatch.setattr(QDesktopServices, "openUrl", lambda url: not opened_paths.append(Path(url.toLocalFile())))
    saved = tmp_path / "saved"
    answer_save_dialog(monkeypatch, saved)
    window.run_task("report")
    window.run_task("save")

    assert opened_paths[0].read_bytes() == (saved / "report.html").read_bytes()
    assert json.loads((saved / "result.json").read_text())["command"] == "check"
    with (saved / "metrics.csv").open(encoding="utf-8-sig") as file:
        for row_index, row in enumerate(csv.DictReader(file)):
            cells = [window.dvh_window.metric_table.item(row_index, column).text() for column in range(5)]
            assert cells[:2] == [row["structure"], row["metric"] + (", %" if row["unit"] == "%" else "")]
            expected = [float(row[column]) for column in ("planning", "sct", "change")]
            assert list(map(float, cells[2:])) == pytest.approx(expected, abs=0.0051)
    window.click_button("save")
    assert "already holds files" in window.wait_for_task()[0]


def test_repeated_tasks_replace_only_the_preview(window, load_demo):
    patient = load_demo()
    window.run_task("preview")
    window.run_task("check")
    first_data = patient.patientData
    window.run_task("preview")
    assert len(patient.patientData) == len(first_data)
    window.run_task("check")
    names = [data.name for data in patient.patientData]
    assert len(set(names)) == len(names) == len(first_data) + 5
    assert all(data in patient.patientData for data in first_data if "preview" not in data.name)


def test_result_goes_to_its_own_patient_while_another_is_selected(window, load_demo):
    second_patient = load_demo()
    first_patient = load_demo()
    original_data = second_patient.patientData
    window.click_button("check")
    window.controller.currentPatient = second_patient
    assert window.wait_for_task() == []
    assert len(first_patient.patientData) == len(original_data) + RESULT_COUNT_OF_CHECK
    assert second_patient.patientData == original_data
    assert window.controller.mainImage not in first_patient.patientData
    assert not window.panel.patient_states[first_patient].dvh_window.isVisible()
    assert not window.panel.buttons["report"].isEnabled()
    assert not window.panel.note_labels["check"].text()

    window.controller.currentPatient = first_patient
    assert window.panel.buttons["report"].isEnabled()
    window.controller.currentPatient = second_patient
    stock_ct_box = window.main_window.findChild(DoseComputationPanel)._ctComboBox
    listed_cts = [stock_ct_box.itemData(index) for index in range(stock_ct_box.count())]
    assert listed_cts == second_patient.getPatientDataOfType(CTImage)


def test_preview_shows_long_name_as_plain_text_and_stays_with_its_patient(window, load_demo):
    name = "<h1>CBCT</h1>" + "1.2.840." * 20
    find_data_by_name(load_demo(), "Simulated CBCT").name = name
    window.run_task("preview")
    assert window.form.data_selectors["cbct"].currentText() == name
    assert name in window.panel.note_labels["preview"].text()
    assert window.panel.note_labels["preview"].textFormat() == Qt.PlainText
    assert window.panel.scroll_area.widget().width() <= window.panel.scroll_area.viewport().width()
    load_demo()
    assert list_visible_contours(window) == []
