"""Patches for faults in OpenTPS's own panels that crash it, or mix up two patients, when the patient changes."""

from functools import cache
from typing import Any

from opentps.gui.panels.doseComputationPanel import DoseComputationPanel
from opentps.gui.panels.patientDataWidgets import PatientDataComboBox
from opentps.gui.panels.planOptimizationPanel.objectivesWindow import ROITable
from opentps.gui.viewer.dataViewerComponents.dvhPlot import DVHPlot


def patch_opentps_panels(controller: Any) -> None:
    """Patch OpenTPS's widget classes, and the dose panels in the window of the `ViewController`."""
    _patch_widget_classes()
    for panel in controller.mainWindow.findChildren(DoseComputationPanel):
        controller.currentPatientChangedSignal.connect(lambda patient, panel=panel: _reset_roi_list(panel, patient))


@cache  # Patch once in a process.
def _patch_widget_classes() -> None:
    original_fill_roi_table = ROITable._fillRoiTable
    original_remove_dvh = DVHPlot.removeDVH

    def remove_all_data(combo_box: Any) -> None:
        """Iterate over a copy. OpenTPS removes items from the list that it iterates over, and so skips every other."""
        for data in list(combo_box._patientData):
            combo_box._removeData(data)

    def fill_roi_table(table: Any) -> None:
        """Clear the table first. OpenTPS keeps its rows when the last patient is removed, and then raises."""
        table._rois = []
        table.setRowCount(0)
        original_fill_roi_table(table)

    def remove_dvh(plot: Any, dvh: Any) -> None:
        """Ignore a removed curve. OpenTPS removes a curve with its overlay, and raises when its contour follows."""
        if dvh in plot.DVHs:
            original_remove_dvh(plot, dvh)

    PatientDataComboBox._removeAllData = remove_all_data
    ROITable._fillRoiTable = fill_roi_table
    DVHPlot.removeDVH = remove_dvh


def _reset_roi_list(dose_panel: Any, patient: Any) -> None:
    """List the ROIs of `patient`. The panel would otherwise set everything outside the last patient's ROI to air."""
    dose_panel._roiComboBox.blockSignals(True)
    dose_panel._removeAllROIs()
    dose_panel._roiComboBox.clear()
    dose_panel._rois = []
    dose_panel._selectedROI = None
    if patient is not None:
        dose_panel._updateROIComboBox()
    dose_panel._roiComboBox.blockSignals(False)
