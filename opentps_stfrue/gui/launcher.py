"""Starting OpenTPS with the panels that the plugin manifest declares."""

import pkgutil
import signal
from typing import Any

from opentps_stfrue.errors import InputError
from opentps_stfrue.runtime.platform import has_display
from opentps_stfrue.settings.plugin_manifest import read_manifest

_QUIT_RETRY_INTERVAL_MS = 50
_SIGNAL_POLL_INTERVAL_MS = 200


def add_panel(view_controller: Any) -> Any:
    """Add the Dose check panel to the toolbox of an OpenTPS window.

    Args:
        view_controller: The `ViewController` of the window, as `opentps.gui.main.viewController` returns it.

    Returns:
        The panel, which is a `QWidget`.
    """
    for title, import_path in read_manifest().panels.items():
        panel = pkgutil.resolve_name(import_path)(view_controller)
        view_controller.mainWindow.mainToolbar.addWidget(panel, title)
    return panel


def launch_gui() -> None:
    """Open OpenTPS's window with the panel, and return when the window is closed or the process is interrupted."""
    if not has_display():
        raise InputError('There is no display (DISPLAY is not set). Start the GUI on a desktop, or use "stfrue check".')
    from opentps.gui.main import runWithMainWindow, viewController
    from PyQt5.QtCore import QTimer
    from PyQt5.QtWidgets import QApplication

    controller = viewController()
    panel = add_panel(controller)

    # `quit` is repeated because OpenTPS's disclaimer dialog runs an event loop of its own before the main one.
    quit_timer = QTimer(interval=_QUIT_RETRY_INTERVAL_MS, timeout=QApplication.quit)
    # Python handles a signal only while it runs Python code, and not while Qt waits for events.
    signal_timer = QTimer(interval=_SIGNAL_POLL_INTERVAL_MS, timeout=lambda: None)
    signal_timer.start()

    def handle_interrupt(*_: object) -> None:
        panel.shut_down()
        quit_timer.start()

    for signal_number in signal.valid_signals():
        if signal.getsignal(signal_number) is signal.default_int_handler:
            signal.signal(signal_number, handle_interrupt)
    runWithMainWindow(controller.mainWindow)
