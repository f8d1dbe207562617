"""Running one task at a time without blocking the window."""

import logging
from collections.abc import Callable, Iterator
from threading import Event, Thread
from typing import Any

from PyQt5.QtCore import QObject, QTimer, pyqtSignal

from opentps_stfrue.errors import Cancelled
from opentps_stfrue.runtime.progress import ProgressListener

_logger = logging.getLogger(__name__)

type BackgroundTask = Callable[[ProgressListener, Event], Any]
"""Runs in a background thread. It takes a progress listener and a cancel event, and returns its output."""

type OutputHandler = Callable[[Any], Iterator[None]]
"""A generator that takes a task's output in the GUI thread. Qt processes its events at each `yield`."""


class TaskRunner(QObject):
    """Runs a task in a background thread, and then its output handler in the GUI thread."""

    progress_changed = pyqtSignal(str, float)
    """Emitted with the name of a step and the fraction of it that is done."""
    finished = pyqtSignal(object)
    """Emitted with the exception that ended the task or its handler, which may be `Cancelled`, or with None."""
    _task_returned = pyqtSignal(object, object)

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.is_busy = False
        self._cancel_event = Event()
        self._thread: Thread | None = None
        self._task_returned.connect(self._on_task_returned)

    def start(self, task: BackgroundTask, handle_output: OutputHandler) -> None:
        def run_task() -> None:
            try:
                output = task(self.progress_changed.emit, self._cancel_event)
                self._task_returned.emit(handle_output(output), None)
            except Exception as error:
                self._task_returned.emit(None, error)

        self.is_busy = True
        self._cancel_event = Event()
        self._thread = Thread(target=run_task)
        self._thread.start()

    def cancel(self) -> None:
        """Cancel the task. A handler that has started runs to its end, because part of a result is of no use."""
        self._cancel_event.set()

    def join(self) -> None:
        """Block until the background thread has ended."""
        if self._thread is not None:
            self._thread.join()

    def _on_task_returned(self, handler_steps: Iterator[None] | None, error: Exception | None) -> None:
        if handler_steps is None or self._cancel_event.is_set():
            self._finish(error or Cancelled())
        else:
            self._advance_handler(handler_steps)

    def _advance_handler(self, handler_steps: Iterator[None]) -> None:
        try:
            next(handler_steps)
        except StopIteration:
            self._finish(None)
        except Exception as error:  # PyQt aborts the process if an exception leaves a slot.
            if not isinstance(error, Cancelled):
                _logger.exception("Showing a result failed.")
            self._finish(error)
        else:
            QTimer.singleShot(1, lambda: self._advance_handler(handler_steps))

    def _finish(self, error: Exception | None) -> None:
        self.is_busy = False
        self.finished.emit(error)
