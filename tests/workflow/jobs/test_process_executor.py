import operator
import os
import signal
import subprocess
import sys
from functools import partial
from queue import Queue
from threading import Event

import psutil
import pytest

from opentps_stfrue.errors import Cancelled, InputError
from opentps_stfrue.workflow.jobs.process_executor import SubprocessExecutor
from tests.workflow.jobs import worker_functions
from tests.workflow.jobs.processes import has_exited, wait_for_exit

PARENT_SCRIPT = """
import sys, threading
from pathlib import Path
from opentps_stfrue.workflow.jobs.process_executor import SubprocessExecutor
from tests.workflow.jobs.worker_functions import run_endless_child

executor = SubprocessExecutor(Path(sys.argv[1]), "os", threading.Event())
executor.submit(run_endless_child, progress=lambda *_: print("running", flush=True)).result()
"""


@pytest.fixture(autouse=True)
def set_worker_environment(monkeypatch):
    for name, value in worker_functions.get_worker_environment().items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def cancel():
    return Event()


@pytest.fixture
def executor(tmp_path, cancel):
    previous_children = set(psutil.Process().children())
    with SubprocessExecutor(tmp_path, "colorsys", cancel) as executor:
        yield executor
        cancel.set()
    assert set(psutil.Process().children()) <= previous_children


def test_submit_returns_result_and_forwards_distinct_progress(executor):
    messages = []
    future = executor.submit(worker_functions.add_with_progress, 1, second=2, progress=lambda *m: messages.append(m))
    assert future.result() == 3
    assert messages == [("add", 0.0), ("add", 0.5), ("add", 1.0)]


def test_input_error_keeps_its_type_and_option(executor):
    error = executor.submit(worker_functions.raise_input_error).exception()
    assert (type(error), str(error), error.option) == (InputError, "`seed` is -1.", "seed")


def test_unexpected_error_arrives_with_the_worker_traceback(executor):
    with pytest.raises(RuntimeError, match=r"(?s)Traceback.*ZeroDivisionError"):
        executor.submit(operator.truediv, 1, 0).result()


def test_killed_worker_raises_with_the_end_of_its_log(executor):
    with pytest.raises(RuntimeError, match=r"(?s)stopped without a result.*Last words"):
        executor.submit(worker_functions.kill_own_process).result()


def test_worker_is_a_new_interpreter_with_its_own_temporary_directory(executor, tmp_path):
    description = executor.submit(worker_functions.describe_process).result()
    assert "colorsys" in description["modules"]
    assert "pytest" not in description["modules"]
    assert description["temporary_directory"] == str(tmp_path)


def test_child_of_the_worker_does_not_inherit_its_input_pipe(executor):
    assert executor.submit(worker_functions.get_child_stdin).result() == os.devnull


def test_second_call_is_refused(executor):
    executor.submit(int)
    with pytest.raises(RuntimeError, match="only one call"):
        executor.submit(int)


def test_cancel_kills_the_worker_and_its_child(executor, cancel):
    steps = Queue()
    future = executor.submit(worker_functions.run_endless_child, progress=lambda step, _: steps.put(step))
    child = psutil.Process(int(steps.get(timeout=60)))
    worker = child.parent()
    cancel.set()
    assert isinstance(future.exception(timeout=10), Cancelled)
    executor.shutdown()
    assert has_exited(worker)
    wait_for_exit([child])


def test_killed_parent_leaves_no_process_and_no_work_directory(tmp_path):
    work_directory = tmp_path / "work"
    work_directory.mkdir()
    ignore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)  # as for a window started in the background
    command = [sys.executable, "-c", PARENT_SCRIPT, work_directory]
    with psutil.Popen(command, stdout=subprocess.PIPE, preexec_fn=ignore_sigint) as parent:
        assert parent.stdout.readline() == b"running\n"
        descendants = parent.children(recursive=True)
        parent.kill()
    assert len(descendants) == 2
    wait_for_exit(descendants)
    assert not work_directory.exists()
