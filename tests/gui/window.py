"""A driver for the real OpenTPS window with the panel, which works it by mouse and keyboard. It needs a display."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pydicom
from opentps.core.data import Patient
from opentps.core.io import dataLoader
from opentps.gui.main import viewController
from PyQt5.QtCore import QEventLoop, QSettings, Qt, QTimer
from PyQt5.QtTest import QTest
from PyQt5.QtWidgets import QApplication, QMessageBox, QWidget

import opentps_stfrue as stfrue


def process_events(duration_ms: int = 20) -> None:
    loop = QEventLoop()
    QTimer.singleShot(duration_ms, loop.quit)
    loop.exec_()


def wait_until(condition: Callable[[], object], timeout_s: float = 1500) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        process_events()


class WindowDriver:
    """Buttons are named by the values of `GuiTask` and `ResultAction`, and fields by their option keywords."""

    def __init__(self) -> None:
        self._settings_directory = tempfile.TemporaryDirectory()  # Leave the user's own settings alone.
        QSettings.setPath(QSettings.NativeFormat, QSettings.UserScope, self._settings_directory.name)
        self.controller = viewController()
        self.main_window = self.controller.mainWindow
        self.panel = stfrue.add_panel(self.controller)
        self.form = self.panel.form
        self.main_window.mainToolbar.setCurrentWidget(self.panel)
        self.main_window.move(0, 0)
        self.main_window.show()
        process_events(200)

    @property
    def patient(self) -> Patient:
        return self.controller.currentPatient

    @property
    def dvh_window(self) -> QWidget | None:
        """The window of the current patient's last check. Its `result` is the stored check."""
        return self.panel.patient_states[self.patient].dvh_window

    def load_dicom(self, *paths: Path) -> Patient:
        """Load files as the Load data button does, and select their patient."""
        dataLoader.loadData(self.controller.patientList, list(map(str, paths)))
        self.controller.currentPatient = self.controller.patientList[-1]
        process_events()
        return self.patient

    def type_text(self, keyword: str, text: object) -> None:
        line_edit = self.form.text_fields[keyword].line_edit
        line_edit.selectAll()
        QTest.keyClick(line_edit, Qt.Key_Delete)
        line_edit.insert(str(text))

    def select_data(self, keyword: str, data: object) -> None:
        selector = self.form.data_selectors[keyword]
        for index in range(1, selector.count()):
            selector.setCurrentIndex(index)
            if selector.selected_data is data:
                return
        raise LookupError(f"{data} is not offered as {keyword}.")

    def select_loaded_data(self, keyword: str, path: Path) -> None:
        """Select the object that was loaded from a DICOM file or directory."""
        uid = pydicom.dcmread(next(path.iterdir()) if path.is_dir() else path).SeriesInstanceUID
        self.select_data(keyword, next(data for data in self.patient.patientData if data.seriesInstanceUID == uid))

    def click_button(self, name: str) -> None:
        button = self.panel.buttons[name]
        if not button.isEnabled():
            raise RuntimeError(f"The button {name} is disabled: {button.toolTip()}")
        QTest.mouseClick(button, Qt.LeftButton)

    def wait_for_task(self) -> list[str]:
        """Wait until the panel is idle, close its error dialogs, and return their texts."""
        wait_until(lambda: not self.panel.runner.is_busy)
        process_events()
        dialogs = [dialog for dialog in self.panel.findChildren(QMessageBox) if dialog.isVisible()]
        messages = [dialog.text() + dialog.detailedText() for dialog in dialogs]
        for dialog in dialogs:
            dialog.close()
        return messages

    def run_task(self, name: str) -> None:
        """Click a button and wait, and raise if the panel shows an error."""
        self.click_button(name)
        messages = self.wait_for_task()
        if messages:
            raise RuntimeError(*messages)

    def save_screenshot(self, path: Path, widget: QWidget | None = None) -> None:
        """Grab from the screen, because Qt's own grab misses what VTK draws."""
        process_events(700)
        QApplication.primaryScreen().grabWindow((widget or self.main_window).winId()).save(str(path))
