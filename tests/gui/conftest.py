"""One real OpenTPS window for all tests, as users keep one open all day."""

import copy
import os
import pickle
import tempfile
import types

import psutil
import pytest

from opentps_stfrue.opentps_adapter.patient import create_opentps_patient
from opentps_stfrue.workflow.gui_session.execution import run_task_in_subprocess
from tests.builders.opentps_patients import read_demo_data


class ModuleWithoutDisplay(pytest.Module):
    """Stands in for a test module, whose import would abort without a display, with one skipped test."""

    def collect(self):
        def skip_module():
            pytest.skip("There is no display. On Debian or Ubuntu, install the packages in .ci/packages.txt.")

        return [pytest.Function.from_parent(self, name="test_module", callobj=skip_module)]

    def _getobj(self):
        return types.ModuleType(self.path.stem)


def pytest_pycollect_makemodule(module_path, parent):
    return None if os.environ.get("DISPLAY") else ModuleWithoutDisplay.from_parent(parent, path=module_path)


@pytest.fixture(scope="session")
def temporary_directory(tmp_path_factory):
    """The directory of the panel's temporary files."""
    directory = tmp_path_factory.mktemp("temporary")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(tempfile, "tempdir", str(directory))
        yield directory


@pytest.fixture(scope="session")
def session_window(temporary_directory):
    from tests.gui.window import WindowDriver

    window = WindowDriver()
    yield window
    window.main_window.close()


@pytest.fixture
def window(session_window):
    """The window without patients. A test must leave no child process."""
    yield session_window
    session_window.panel.runner.cancel()
    session_window.wait_for_task()
    for patient in session_window.controller.patientList.patients:
        session_window.controller.patientList.remove(patient)
    assert not psutil.Process().children(recursive=True)


@pytest.fixture(scope="session")
def demo_data(small_patient):
    return read_demo_data(small_patient)


@pytest.fixture
def demo_settings():
    return {"aligned": True, "beam_model": "generic", "scanner": "generic", "primaries": 24_000}


@pytest.fixture(scope="session")
def goals_path(tmp_path_factory):
    from tests.manual import read_snippets

    path = tmp_path_factory.mktemp("goals") / "goals.txt"
    path.write_text(read_snippets("docs/goals.md", "text")[0])
    return path


@pytest.fixture
def load_demo(window, demo_data, demo_settings, goals_path):
    """A function that adds and selects a copy of `small_patient`, with the fast engine and the manual's goals."""
    from tests.gui.window import process_events

    def load_patient():
        patient = create_opentps_patient("Demo phantom", [copy.deepcopy(data) for data in demo_data])
        window.panel.patient_states[patient].settings = demo_settings
        window.controller.patientList.append(patient)
        window.controller.currentPatient = patient
        process_events()
        window.form.engine_box.setCurrentText("Fast")
        window.type_text("goals", goals_path)
        return patient

    return load_patient


@pytest.fixture(scope="session")
def pickled_outputs():
    return {}


@pytest.fixture
def cache_tasks(window, pickled_outputs, tmp_path_factory, monkeypatch):
    """Run each task in its subprocess only once a session, and then repeat its progress and output.

    A test that uses this must not change the form's values after `load_demo`.
    """

    def run_or_repeat_task(task, selection, work_directory, progress, cancel):
        if task not in pickled_outputs:
            messages = []
            directory = tmp_path_factory.mktemp(task)
            output = run_task_in_subprocess(
                task, selection, directory, lambda *message: messages.append(message), cancel
            )
            pickled_outputs[task] = pickle.dumps((messages, output))
        messages, output = pickle.loads(pickled_outputs[task])
        for message in messages:
            progress(*message)
        return output

    monkeypatch.setattr("opentps_stfrue.gui.panel.run_task_in_subprocess", run_or_repeat_task)
