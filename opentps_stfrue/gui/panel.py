"""The Dose check panel, a page of OpenTPS's toolbox. It starts the tasks, and tracks each patient's results."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from threading import Event
from traceback import format_exception
from typing import Any

from PyQt5.QtCore import QEvent, QObject, QTimer, QUrl
from PyQt5.QtGui import QDesktopServices
from PyQt5.QtWidgets import QApplication, QFileDialog

from opentps_stfrue.errors import Cancelled, EngineError, InputError
from opentps_stfrue.gui import result_handlers, viewers
from opentps_stfrue.gui.opentps_patches import patch_opentps_panels
from opentps_stfrue.gui.panel_layout import DISPLAY_STEP, NUMBERED_TASKS, PanelLayout, ResultAction
from opentps_stfrue.gui.result_handlers import PatientState
from opentps_stfrue.gui.task_runner import BackgroundTask, TaskRunner
from opentps_stfrue.gui.widgets import show_error
from opentps_stfrue.results.dicom_export import save_result
from opentps_stfrue.results.stored import StoredCheck
from opentps_stfrue.runtime.progress import ProgressListener, Step
from opentps_stfrue.runtime.temporary_directory import create_temporary_directory
from opentps_stfrue.workflow.gui_session import patient_data
from opentps_stfrue.workflow.gui_session.execution import run_task_in_subprocess
from opentps_stfrue.workflow.gui_session.form_labels import replace_options_with_labels
from opentps_stfrue.workflow.gui_session.results import (
    CheckOutput,
    DemoOutput,
    GenerateOutput,
    PreviewOutput,
    TaskOutput,
)
from opentps_stfrue.workflow.gui_session.selection import FormSelection, GuiTask


@dataclass(frozen=True)
class _FinishedTask:
    output: TaskOutput
    stored_check: StoredCheck | None
    cleanup: ExitStack
    """Deletes the task's files when it is closed."""


class CheckPanel(PanelLayout):
    """The panel in the window of an OpenTPS `ViewController`. A result goes to the patient whose task it was."""

    def __init__(self, controller: Any) -> None:
        super().__init__()
        patient_data.patch_opentps_dicom_readers()
        patch_opentps_panels(controller)
        self._controller = controller
        self._current_patient: Any = None
        self._task_patient: Any = None
        self._is_shut_down = False
        self.patient_states: dict[Any, PatientState] = defaultdict(PatientState)
        self.runner = TaskRunner(self)
        self.runner.progress_changed.connect(self.show_progress)
        self.runner.finished.connect(self._on_task_finished)
        # An import adds many objects. The timer combines their signals into one refresh.
        self._refresh_timer = QTimer(self, singleShot=True, timeout=self._refresh_patient_data)

        for task in GuiTask:
            self.buttons[task].clicked.connect(lambda _, task=task: self._start_task(task))
        self.buttons[ResultAction.SHOW_DVHS].clicked.connect(self._show_dvhs)
        self.buttons[ResultAction.OPEN_REPORT].clicked.connect(self._open_report)
        self.buttons[ResultAction.SAVE].clicked.connect(lambda: self._save_result(with_dicom=False))
        self.buttons[ResultAction.SAVE_DICOM].clicked.connect(lambda: self._save_result(with_dicom=True))
        self.cancel_button.clicked.connect(self.runner.cancel)
        self.form.changed.connect(self._update_buttons)
        controller.currentPatientChangedSignal.connect(self._on_patient_changed)
        controller.patientRemovedSignal.connect(self._on_patient_removed)
        controller.mainWindow.installEventFilter(self)
        QApplication.instance().aboutToQuit.connect(self.shut_down)
        self._on_patient_changed(controller.currentPatient)

    def shut_down(self) -> None:
        """End the running task, and delete the result files that were not saved."""
        self._is_shut_down = True
        self.runner.cancel()
        self.runner.join()
        for state in self.patient_states.values():
            state.discard_results()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Close:
            self.shut_down()
        return False

    @property
    def _current_state(self) -> PatientState:
        return self.patient_states[self._current_patient]

    def _on_patient_changed(self, patient: Any) -> None:
        previous_patient = self._current_patient
        if previous_patient is not None:
            previous_patient.patientDataAddedSignal.disconnect(self._schedule_refresh)
            previous_patient.patientDataRemovedSignal.disconnect(self._schedule_refresh)
            if self._current_state.dvh_window:
                self._current_state.dvh_window.hide()
            # OpenTPS would draw these contours on the next patient.
            list(result_handlers.hide_preview_contours(previous_patient))
        if patient is not None:
            patient.patientDataAddedSignal.connect(self._schedule_refresh)
            patient.patientDataRemovedSignal.connect(self._schedule_refresh)
        self._current_patient = patient
        self.form.show_patient(patient, self._current_state.settings)
        self._schedule_refresh()

    def _on_patient_removed(self, patient: Any) -> None:
        if patient is self._task_patient:
            self.runner.cancel()
        self.patient_states.pop(patient, PatientState()).discard_results()
        viewers.release_viewer_copies(patient_data.get_result_data(patient))

    def _schedule_refresh(self, *_: object) -> None:
        self._refresh_timer.start(0)

    def _refresh_patient_data(self) -> None:
        patient = self._current_patient
        if patient is not None:
            for data in patient.patientData:
                data.nameChangedSignal.connectIfNotAlready(self._schedule_refresh)
            if patient_data.has_sct(patient):
                patient_data.restore_couch_angles(patient)
        self.form.refresh()

    def _update_buttons(self) -> None:
        selection = self.form.get_selection()
        state = self._current_state
        missing_inputs: dict[str, list[str]] = {task: selection.list_missing_inputs(task) for task in NUMBERED_TASKS}
        for action in (ResultAction.SHOW_DVHS, ResultAction.OPEN_REPORT, ResultAction.SAVE):
            missing_inputs[action] = [] if state.dvh_window else ["a dose check"]
        missing_inputs[ResultAction.SAVE_DICOM] = [] if state.dicom_source else ["an sCT"]
        self.show_state(self.runner.is_busy, missing_inputs, state.notes)

    def _start_task(self, task: GuiTask) -> None:
        selection = self.form.get_selection()
        patient = None if task is GuiTask.DEMO else selection.patient
        self._start_runner(partial(_run_task, task, selection), partial(self._handle_output, task, selection), patient)

    def _start_runner(
        self, task: BackgroundTask, handle_output: Callable[[Any], Generator[None]], patient: Any
    ) -> None:
        self._task_patient = patient
        self.runner.start(task, lambda output: self._stop_if_patient_is_removed(handle_output(output), patient))
        self._update_buttons()

    def _stop_if_patient_is_removed(self, handler_steps: Generator[None], patient: Any) -> Iterator[None]:
        """Run `handler_steps`, but raise `Cancelled` once `patient` is removed or the panel is shut down."""
        with closing(handler_steps):
            while not self._is_shut_down and (patient is None or patient in self._controller.patientList.patients):
                try:
                    next(handler_steps)
                except StopIteration:
                    return
                yield
        raise Cancelled

    def _handle_output(self, task: GuiTask, selection: FormSelection, finished: _FinishedTask) -> Generator[None]:
        output = finished.output
        if isinstance(output, DemoOutput):
            yield from self._add_demo_patient(output)
            return
        state = self.patient_states[selection.patient]
        match output:
            case PreviewOutput():
                steps = result_handlers.handle_preview(self._controller, selection, state, output)
            case GenerateOutput():
                state.discard_sct()
                state.sct_cleanup = finished.cleanup
                steps = result_handlers.handle_sct(self._controller, selection, state, output)
            case CheckOutput():
                assert finished.stored_check is not None
                state.discard_results()
                state.check_cleanup = finished.cleanup
                steps = result_handlers.handle_check(self._controller, selection, state, output, finished.stored_check)
        yield from viewers.defer_rendering(self._controller, steps)
        self.scroll_to_task(task)

    def _add_demo_patient(self, output: DemoOutput) -> Iterator[None]:
        patient = patient_data.create_opentps_patient("Demo phantom", output.patient_data)
        self.patient_states[patient].settings = output.settings
        self._controller.patientList.append(patient)
        yield
        self._controller.currentPatient = patient
        yield from viewers.show_viewer_state(self._controller, patient, viewers.ViewerState(output.patient_data[0]))

    def _on_task_finished(self, error: Exception | None) -> None:
        self._task_patient = None
        if self._is_shut_down:
            return
        self._update_buttons()
        if isinstance(error, InputError | EngineError):
            show_error(self, replace_options_with_labels(str(error)))
        elif error is not None and not isinstance(error, Cancelled):
            details = "".join(format_exception(error))
            show_error(self, "The step failed with an internal error. Please report the details.", details)

    def _show_dvhs(self) -> None:
        dvh_window = self._current_state.dvh_window
        if dvh_window:
            dvh_window.show()
            dvh_window.raise_()

    def _open_report(self) -> None:
        dvh_window = self._current_state.dvh_window
        if dvh_window:
            path = dvh_window.result.directory / "report.html"
            if not QDesktopServices.openUrl(QUrl.fromLocalFile(str(path))):
                show_error(self, f"{path}: no browser could be started. Save the results, and open the report there.")

    def _save_result(self, with_dicom: bool) -> None:
        """Copy the last check to a directory that the user names or, `with_dicom`, export the last check or sCT."""
        patient = self._current_patient
        state = self._current_state
        output_path, _ = QFileDialog.getSaveFileName(
            self, "Name a new folder for the results", "dose-check", options=QFileDialog.DontConfirmOverwrite
        )
        if not output_path:
            return
        if with_dicom and state.dicom_source:
            result_directory, study_context = state.dicom_source
        elif not with_dicom and state.dvh_window:
            result_directory = state.dvh_window.result.directory
            study_context = None
        else:
            return

        def add_note(_: None) -> Generator[None]:
            state.notes[ResultAction.SAVE] = [f"Saved to {output_path}"]
            yield

        self.show_progress(Step.WRITE, 0.0)
        self._start_runner(partial(save_result, result_directory, output_path, study_context), add_note, patient)


def _run_task(task: GuiTask, selection: FormSelection, progress: ProgressListener, cancel: Event) -> _FinishedTask:
    """Run `task`, in the background thread. Its files are deleted at once unless they are a result to save later."""
    cleanup = ExitStack()
    try:
        work_directory = cleanup.enter_context(create_temporary_directory())
        output = run_task_in_subprocess(task, selection, work_directory, progress, cancel)
        progress(DISPLAY_STEP, 0.0)
        stored_check = result_handlers.prepare_output(output, selection)
    except BaseException:
        cleanup.close()
        raise
    if not isinstance(output, CheckOutput | GenerateOutput):
        cleanup.close()
    return _FinishedTask(output, stored_check, cleanup)
