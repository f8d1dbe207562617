"""The widgets of the panel and their layout. `panel.py` adds the behaviour."""

from collections.abc import Mapping, Sequence
from enum import StrEnum

from PyQt5.QtCore import QTimer
from PyQt5.QtWidgets import QHBoxLayout, QLabel, QProgressBar, QPushButton, QScrollArea, QVBoxLayout, QWidget

from opentps_stfrue.gui.input_form import InputForm
from opentps_stfrue.gui.widgets import PlainTextLabel
from opentps_stfrue.runtime.progress import Step
from opentps_stfrue.workflow.gui_session.form_labels import replace_options_with_labels
from opentps_stfrue.workflow.gui_session.selection import GuiTask


class ResultAction(StrEnum):
    """What a button of step 5 does with a result. The other buttons each start a `GuiTask`."""

    SHOW_DVHS = "dvh"
    OPEN_REPORT = "report"
    SAVE = "save"
    SAVE_DICOM = "dicom"


DISPLAY_STEP = "show"
"""The progress step in which the panel prepares a task's output for the viewers."""

NUMBERED_TASKS = (GuiTask.PREVIEW, GuiTask.GENERATE, GuiTask.CHECK)

_BUTTON_LABELS: dict[str, str] = {
    GuiTask.PREVIEW: "2. Preview alignment",
    GuiTask.GENERATE: "3. Generate sCT",
    GuiTask.CHECK: "4. Check dose",
    ResultAction.SHOW_DVHS: "DVHs",
    ResultAction.OPEN_REPORT: "Report",
    ResultAction.SAVE: "Save…",
    ResultAction.SAVE_DICOM: "Save with DICOM…",
    GuiTask.DEMO: "Load demo patient",
}
_STEP_LABELS: dict[str, str] = {
    Step.START: "Starting",
    Step.READ: "Reading",
    Step.SPOTS: "Placing spots",
    Step.OPTIMISE: "Optimising the plan",
    Step.PRIORS: "Finding body and bone",
    Step.ALIGN: "Aligning",
    Step.HARMONISE: "Correcting shading",
    Step.NETWORK: "Making the sCT",
    Step.BOUNDS: "Making the bounds",
    Step.ANATOMY: "Finding what changed",
    Step.DOSE: "Calculating dose",
    Step.COMMISSION: "Commissioning the fast engine",
    Step.ANCHOR: "Monte Carlo on the planning CT",
    Step.SCENARIOS: "Calculating worst cases",
    Step.CONTOURS: "Propagating the contours",
    Step.COMPARE: "Comparing",
    Step.WRITE: "Writing",
    DISPLAY_STEP: "Showing",
}
_WARNING_COLOUR = "#8a4b00"
_LAYOUT_DELAY_MS = 100


class PanelLayout(QWidget):
    """The five steps in a scroll area, above a progress bar and a Cancel button that stay visible.

    Buttons and their labels are keyed by `GuiTask` or `ResultAction`. Those of step 5 share the labels of `SAVE`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.form = InputForm()
        self.buttons = {key: QPushButton(label) for key, label in _BUTTON_LABELS.items()}
        label_keys: tuple[str, ...] = (*NUMBERED_TASKS, ResultAction.SAVE)
        self.requirement_labels = {key: PlainTextLabel(colour=_WARNING_COLOUR) for key in label_keys}
        self.note_labels = {key: PlainTextLabel() for key in label_keys}
        self.step_label = PlainTextLabel()
        self.progress_bar = QProgressBar()
        self.cancel_button = QPushButton("Cancel")

        self.scroll_area = QScrollArea(widgetResizable=True, frameShape=QScrollArea.NoFrame)
        self.scroll_area.setWidget(self._create_steps_widget())
        self._progress_widget = self._create_progress_widget()
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.scroll_area)
        layout.addWidget(self._progress_widget)

    def _create_steps_widget(self) -> QWidget:
        widget = QWidget()
        layout = QVBoxLayout(widget)
        layout.setContentsMargins(4, 4, 4, 4)
        layout.setSpacing(3)
        layout.addLayout(_create_row(QLabel("<b>1. Choose</b>"), self.buttons[GuiTask.DEMO]))
        layout.addWidget(self.form)
        for task in NUMBERED_TASKS:
            self.buttons[task].setStyleSheet("font-weight: bold")
            layout.addSpacing(4)
            layout.addWidget(self.buttons[task])
            layout.addWidget(self.requirement_labels[task])
            layout.addWidget(self.note_labels[task])
        row_actions = (ResultAction.SHOW_DVHS, ResultAction.OPEN_REPORT, ResultAction.SAVE)
        for action in row_actions:
            self.buttons[action].setMinimumWidth(50)
        layout.addSpacing(4)
        layout.addLayout(_create_row(QLabel("<b>5.</b>"), *(self.buttons[action] for action in row_actions)))
        layout.addWidget(self.buttons[ResultAction.SAVE_DICOM])
        layout.addWidget(self.requirement_labels[ResultAction.SAVE])
        layout.addWidget(self.note_labels[ResultAction.SAVE])
        layout.addStretch()
        return widget

    def _create_progress_widget(self) -> QWidget:
        widget = QWidget()
        layout = QVBoxLayout(widget)
        layout.setContentsMargins(4, 0, 4, 0)
        layout.addWidget(self.step_label)
        layout.addLayout(_create_row(self.progress_bar, self.cancel_button))
        return widget

    def show_progress(self, step: str, fraction_done: float) -> None:
        self.step_label.set_lines(f"{_STEP_LABELS.get(step, step)}…")
        self.progress_bar.setMaximum(100 if fraction_done else 0)  # A maximum of 0 shows a busy indicator.
        self.progress_bar.setValue(round(100 * fraction_done))

    def scroll_to_task(self, task: GuiTask) -> None:
        """Scroll to the notes of `task`, or for a check to the buttons below them, once Qt has laid them out."""
        widget = self.buttons[ResultAction.SAVE_DICOM] if task is GuiTask.CHECK else self.note_labels[task]
        QTimer.singleShot(_LAYOUT_DELAY_MS, lambda: self.scroll_area.ensureWidgetVisible(widget, 0, 10))

    def show_state(
        self, is_busy: bool, missing_inputs: Mapping[str, Sequence[str]], notes: Mapping[str, Sequence[str]]
    ) -> None:
        """Enable each button that can be used, say what the others need, and show the `notes` of each step."""
        self._progress_widget.setVisible(is_busy)
        for key, button in self.buttons.items():
            requirement = f"Needs {_join_phrases(missing_inputs[key])}." if missing_inputs.get(key) else ""
            must_wait = is_busy and key not in (ResultAction.SHOW_DVHS, ResultAction.OPEN_REPORT)
            button.setEnabled(not requirement and not must_wait)
            button.setToolTip(requirement or ("Wait for the running step, or cancel it." if must_wait else ""))
            if key in self.note_labels:
                self.requirement_labels[key].set_lines(requirement)
                self.note_labels[key].set_lines(*map(replace_options_with_labels, notes.get(key, ())))


def _join_phrases(phrases: Sequence[str]) -> str:
    """Return "a", "a and b" or "a, b and c"."""
    return " and ".join(filter(None, (", ".join(phrases[:-1]), phrases[-1])))


def _create_row(*widgets: QWidget) -> QHBoxLayout:
    row = QHBoxLayout()
    for widget in widgets:
        row.addWidget(widget, stretch=0 if isinstance(widget, QLabel) else 1)
    return row
