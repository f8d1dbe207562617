"""Small widgets that fit a narrow panel, and that never interpret names from the patient's data as HTML."""

import html
import os
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from PyQt5.QtCore import Qt, pyqtSignal
from PyQt5.QtWidgets import (
    QComboBox,
    QFileDialog,
    QHBoxLayout,
    QLabel,
    QLineEdit,
    QMessageBox,
    QSizePolicy,
    QToolButton,
    QWidget,
)

_MAX_POPUP_WIDTH = 700


def format_tooltip(text: str) -> str:
    """Return `text` as an escaped HTML paragraph, which Qt wraps."""
    return f"<p>{html.escape(text)}</p>"


class PlainTextLabel(QLabel):
    """A label with wrapped, selectable plain text. It is hidden while it is empty."""

    def __init__(self, text: str = "", colour: str = "") -> None:
        super().__init__()
        self.setTextFormat(Qt.PlainText)
        self.setWordWrap(True)
        self.setTextInteractionFlags(Qt.TextSelectableByMouse)
        self.setMinimumWidth(1)
        self.setStyleSheet(f"color: {colour}" if colour else "")
        self.setText(text)
        if not text:
            self.hide()

    def set_lines(self, *lines: str) -> None:
        self.setText("\n".join(lines))
        self.setVisible(any(lines))


class NarrowComboBox(QComboBox):
    """A combo box that long items do not widen. Its popup list is as wide as they need."""

    def __init__(self) -> None:
        super().__init__()
        self.setSizePolicy(QSizePolicy.Ignored, QSizePolicy.Fixed)

    def showPopup(self) -> None:
        self.view().setMinimumWidth(min(self.view().sizeHintForColumn(0) + 30, _MAX_POPUP_WIDTH))
        super().showPopup()


class PatientDataSelector(NarrowComboBox):
    """A combo box of a patient's objects. It shows the suggested object until the user selects another."""

    def __init__(self) -> None:
        super().__init__()
        self._items: list[Any] = [None]
        self.user_selection: Any = None
        self.currentIndexChanged.connect(self._on_user_selection)

    @property
    def selected_data(self) -> Any:
        return self._items[self.currentIndex()]

    def set_candidates(self, candidates: Sequence[Any], suggestion: Any) -> None:
        """Replace the items without emitting a signal. `suggestion` is one of `candidates`, or None."""
        self._items = [None, *candidates]
        if not any(candidate is self.user_selection for candidate in candidates):
            self.user_selection = None
        selection = suggestion if self.user_selection is None else self.user_selection
        self.blockSignals(True)
        self.clear()
        self.addItems(["Choose…" if candidates else "None loaded", *_make_distinct_labels(candidates)])
        self.setCurrentIndex(next(index for index, item in enumerate(self._items) if item is selection))
        self.blockSignals(False)
        self.setToolTip(format_tooltip(self.currentText()))

    def _on_user_selection(self) -> None:
        self.user_selection = self.selected_data
        self.setToolTip(format_tooltip(self.currentText()))


def _make_distinct_labels(candidates: Sequence[Any]) -> list[str]:
    """Return each candidate's name. Daily scans often share a name, so a repeated name gets a number and a date."""
    names = [str(getattr(candidate, "name", candidate)) for candidate in candidates]
    return [
        f"{number}. {name} {getattr(candidate, 'seriesDate', '')}" if names.count(name) > 1 else name
        for number, (name, candidate) in enumerate(zip(names, candidates, strict=True), start=1)
    ]


class BrowseMode(Enum):
    """What the browse button of a `TextField` selects."""

    NONE = auto()
    FILE = auto()
    DIRECTORY = auto()


class TextField(QWidget):
    """A line of text, with a browse button if it holds a path."""

    changed = pyqtSignal()
    """Emitted for every change of the text."""
    edited = pyqtSignal(str)
    """Emitted with the new value for a change that the user made."""

    def __init__(self, placeholder: str, browse_mode: BrowseMode) -> None:
        super().__init__()
        self._placeholder = placeholder
        self._browse_mode = browse_mode
        self.setToolTip(placeholder)

        self.line_edit = QLineEdit(placeholderText=placeholder)
        self.line_edit.setSizePolicy(QSizePolicy.Ignored, QSizePolicy.Fixed)
        self.line_edit.textChanged.connect(lambda: self.changed.emit())
        self.line_edit.textEdited.connect(lambda: self.edited.emit(self.value))
        browse_button = QToolButton(text="…")
        browse_button.clicked.connect(self._browse)

        layout = QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(2)
        layout.addWidget(self.line_edit, 1)
        layout.addWidget(browse_button)
        browse_button.setVisible(browse_mode is not BrowseMode.NONE)

    @property
    def value(self) -> str:
        """The text with `~` expanded, and without the quotes that a file manager puts around a copied path."""
        text = self.line_edit.text().strip().strip('"')
        return os.path.expanduser(text)  # noqa: PTH111 - `Path` would turn "" into "."

    def _browse(self) -> None:
        if self._browse_mode is BrowseMode.DIRECTORY:
            path = QFileDialog.getExistingDirectory(self, self._placeholder, self.value)
        else:
            path, _ = QFileDialog.getOpenFileName(self, self._placeholder, self.value)
        if path:
            self.line_edit.setText(path)
            self.edited.emit(path)


def show_error(parent: QWidget, message: str, details: str = "") -> None:
    """Open an error dialog, and return without waiting for the user to close it."""
    dialog = QMessageBox(QMessageBox.Critical, "Dose check", message, QMessageBox.Ok, parent)
    dialog.setTextFormat(Qt.PlainText)
    dialog.setDetailedText(details)
    dialog.setAttribute(Qt.WA_DeleteOnClose)
    dialog.open()
