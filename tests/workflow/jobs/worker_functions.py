"""Functions for a worker process to run. This module imports little, so that the worker starts quickly."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from opentps_stfrue.errors import InputError

ROOT = Path(__file__).parents[3]


def add_with_progress(first, second, progress):
    for fraction_done in (0.0, 0.5, 0.5, 1.0):
        progress("add", fraction_done)
    print("Libraries print to the standard output.", flush=True)
    return first + second


def raise_input_error():
    raise InputError("`seed` is -1.", "seed")


def get_child_stdin():
    return subprocess.check_output(["readlink", "/proc/self/fd/0"], text=True).strip()


def describe_process():
    return {"modules": set(sys.modules), "temporary_directory": tempfile.gettempdir()}


def run_endless_child(progress):
    """Start a child process, report its ID as the step, and wait for it as the MCsquare runner does."""
    with subprocess.Popen(["sleep", "600"]) as child:
        try:
            progress(str(child.pid), 0.5)
            while True:
                try:
                    child.wait(0.05)
                except subprocess.TimeoutExpired:
                    continue
        finally:
            child.kill()


def run_endless_job(request, output_directory, progress, cancel):
    run_endless_child(progress)


def kill_own_process():
    print("Last words.", file=sys.stderr, flush=True)
    os.kill(os.getpid(), 9)


def get_worker_environment():
    """Return the environment variables with which a worker can import this module."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))}
