"""Cancelling a task, removing its patient, and closing or killing the window."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from PyQt5.QtCore import Qt
from PyQt5.QtTest import QTest

from opentps_stfrue.workflow.gui_session import execution
from opentps_stfrue.workflow.gui_session.selection import GuiTask
from tests.gui.window import wait_until
from tests.manual import read_snippets
from tests.programs import restore_sigint, run_cli
from tests.workflow.jobs import worker_functions
from tests.workflow.jobs.processes import wait_for_exit

USER_SCRIPT = """
import sys
import psutil
from PyQt5.QtCore import QTimer
from PyQt5.QtWidgets import QApplication, QMessageBox

def act():
    from opentps_stfrue.gui.panel import CheckPanel
    if disclaimer := QApplication.activeModalWidget():
        disclaimer.button(QMessageBox.Ok).click()
        return
    (panel,) = [widget for widget in QApplication.allWidgets() if isinstance(widget, CheckPanel)]
    if not panel.runner.is_busy:
        panel.buttons["demo"].click()
    elif any(child.children() for child in psutil.Process().children()):
        timer.stop()
        print("running", flush=True)
        if sys.stdin.readline() == "close\\n":
            panel.window().close()

app = QApplication([])
timer = QTimer(interval=100, timeout=act)
timer.start()
"""
"""Starts the demo, and prints "running" once its worker has a child process."""

ENDLESS_DEMO_SCRIPT = f"""
from opentps_stfrue.workflow.gui_session import execution
execution._TASK_MODULE = "{worker_functions.__name__}"
execution._FUNCTION_NAMES["demo"] = "run_endless_job"
"""
"""Replaces the demo by a job that starts a child process at once."""

STFRUE_GUI_SCRIPT = "from opentps_stfrue.cli import main; sys.argv = ['stfrue', 'gui']; main()"
(MANUAL_LAUNCHER_SCRIPT,) = read_snippets("docs/gui.md", "python")


def wait_for_grandchild():
    """Wait until the worker has a child process, and return both."""
    wait_until(lambda: any(child.children() for child in psutil.Process().children()), timeout_s=200)
    return psutil.Process().children(recursive=True)


@pytest.fixture
def endless_check(monkeypatch):
    """Replace the check by a job that starts a child process at once, and never ends."""
    monkeypatch.setattr(execution, "_TASK_MODULE", worker_functions.__name__)
    monkeypatch.setitem(execution._FUNCTION_NAMES, GuiTask.CHECK, "run_endless_job")
    for name, value in worker_functions.get_worker_environment().items():
        monkeypatch.setenv(name, value)


def test_cancel_during_mcsquare_leaves_no_process_file_or_data(window, load_demo, temporary_directory):
    patient = load_demo()
    original_data = patient.patientData
    window.form.engine_box.setCurrentText("MCsquare")
    window.form.primaries_box.setValue(100_000_000)
    window.click_button("check")
    wait_until(lambda: window.panel.step_label.text() == "Calculating dose…", timeout_s=200)
    processes = wait_for_grandchild()
    assert not window.panel.buttons["generate"].isEnabled()

    QTest.mouseClick(window.panel.cancel_button, Qt.LeftButton)
    assert window.wait_for_task() == []
    wait_for_exit(processes)
    assert patient.patientData == original_data
    assert not list(temporary_directory.glob("stfrue-*"))
    assert window.panel.buttons["check"].isEnabled()


@pytest.mark.usefixtures("endless_check")
def test_removing_the_patient_ends_its_task(window, load_demo, temporary_directory):
    other_patient = load_demo()
    original_data = other_patient.patientData
    removed_patient = load_demo()
    window.click_button("check")
    processes = wait_for_grandchild()
    wait_until(lambda: window.panel.progress_bar.value() == 50, timeout_s=10)

    window.controller.patientList.remove(removed_patient)
    assert window.wait_for_task() == []
    wait_for_exit(processes)
    assert other_patient.patientData == original_data
    assert not list(temporary_directory.glob("stfrue-*"))


def test_killed_worker_is_reported(window, load_demo):
    load_demo()
    window.click_button("generate")
    wait_until(psutil.Process().children)
    psutil.Process().children()[0].kill()
    assert "stopped without a result" in window.wait_for_task()[0]


@pytest.mark.parametrize(
    ("launcher_script", "ending"),
    [
        (ENDLESS_DEMO_SCRIPT + MANUAL_LAUNCHER_SCRIPT, "close"),
        (ENDLESS_DEMO_SCRIPT + STFRUE_GUI_SCRIPT, "SIGINT"),
        (STFRUE_GUI_SCRIPT, "SIGKILL"),  # The worker itself must end MCsquare here, so the demo is the real one.
    ],
    ids=["close", "ctrl-c", "crash"],
)
def test_ending_the_window_during_a_task_leaves_no_process_and_no_file(tmp_path, launcher_script, ending):
    environment = os.environ | worker_functions.get_worker_environment() | {"TMPDIR": str(tmp_path)}
    with psutil.Popen(
        [sys.executable, "-c", USER_SCRIPT + launcher_script],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=restore_sigint,
    ) as gui:
        assert "running\n" in gui.stdout
        processes = gui.children(recursive=True)
        print(ending, file=gui.stdin, flush=True)
        if ending != "close":
            gui.send_signal(getattr(signal, ending))
        assert gui.wait(30) == (-signal.SIGKILL if ending == "SIGKILL" else 0)
    wait_for_exit(processes)
    assert not list(tmp_path.glob("stfrue-*"))


def test_gui_command_without_display_is_refused(monkeypatch):
    monkeypatch.delenv("DISPLAY")
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    process = run_cli("gui")
    assert process.returncode == 2
    assert "no display" in process.stderr
