"""Fixtures that tests of several packages share. The expensive ones are created once for all test processes."""

import os
import pickle
from importlib.util import find_spec
from unittest import mock

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

import opentps_stfrue as stfrue
from opentps_stfrue.runtime.memory import tune_memory
from opentps_stfrue.simulation.phantom import create_neck_phantom
from tests import public_data
from tests.command_outputs import INPUTS

if find_spec("opentps"):  # The GPU tests run without OpenTPS.
    import opentps_stfrue.opentps_adapter

tune_memory()
os.environ["STFRUE_SITE"] = ""  # Ignore the developer's site file.
os.environ["STFRUE_CACHE_GB"] = "0"  # Ignore the results that an earlier run has cached.

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

GENERIC_MACHINE = {"beam_model": "generic", "scanner": "generic"}


def pytest_collection_modifyitems(config, items):
    gpu_items = [item for item in items if item.get_closest_marker("gpu")]
    if gpu_items:
        import torch

        if not torch.cuda.is_available():
            config.hook.pytest_deselected(items=gpu_items)
            items[:] = [item for item in items if item not in gpu_items]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Rasterise a report's figures, which takes half of a small check's time, only for tests that can look at them."""
    is_needed = {"report", "acceptance", "benchmark_smoke", "gui"} & set(
        item.path.relative_to(item.config.rootpath).parts
    )
    if is_needed or "check_result" in item.fixturenames:
        return (yield)
    with mock.patch("opentps_stfrue.report.check_report.encode_data_url", lambda figure: "data:,"):
        return (yield)


def pytest_sessionfinish(session):
    if os.environ.get("CI") and session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def create_once(tmp_path_factory):
    """A function that calls `create(directory)` once for each `name` in a test run, and returns its picklable value."""
    run_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_directory = run_directory.parent

    def get_or_create(name, create):
        value_path = run_directory / f"{name}.pickle"
        with FileLock(value_path.with_suffix(".lock")):
            if not value_path.exists():
                value_path.write_bytes(pickle.dumps(create(tmp_path_factory.mktemp(name))))
        return pickle.loads(value_path.read_bytes())

    return get_or_create


@pytest.fixture(scope="session")
def shared_data():
    """A function that returns the directory of a public data set by its name."""
    if not public_data.BEAM_MODEL.exists():
        pytest.skip(
            f"The public test data is not in {public_data.ARCHIVES}. "
            "Obtain it as docs/test-data.md describes, and set STFRUE_TEST_DATA to its directory."
        )
    return public_data.unpack_dataset


@pytest.fixture(scope="session")
def generic():
    """The machine of OpenTPS's generic beam model and scanner."""
    from opentps_stfrue.opentps_adapter.machine_reader import load_machine

    return load_machine("generic", "generic")


@pytest.fixture(scope="session")
def neck():
    """The CT of the neck phantom."""
    return create_neck_phantom()[0]


@pytest.fixture(scope="session")
def small_patient():
    """The arguments of a check of the demo patient (a neck that lost 8 mm) in 6 mm voxels. Change no file."""
    export = INPUTS / "export"
    return {
        "cbct": INPUTS / "cbct-2027-03-15.nii.gz",
        "pct": export / "pct.nii.gz",
        "plan": export / "plan.dcm",
        "structures": export / "structures",
    } | GENERIC_MACHINE


@pytest.fixture(scope="session")
def run_quick_check(small_patient):
    """A function that checks `small_patient` with changed arguments: with the fast engine, unless given `primaries`."""

    def run_check(**changes):
        engine = {} if "primaries" in changes else {"engine": "fast", "anchor": False, "primaries": 24_000}
        return stfrue.check(**(small_patient | engine | changes))

    return run_check


@pytest.fixture(scope="session")
def _check_output_path(tmp_path_factory):
    return tmp_path_factory.mktemp("check") / "result"


@pytest.fixture(scope="session")
def check_result(run_quick_check, _check_output_path):
    """An aligned check of `small_patient` with the fast engine and the goals of `stored/inputs/goals.txt`."""
    return run_quick_check(aligned=True, goals=INPUTS / "goals.txt", out=_check_output_path)


@pytest.fixture(scope="session")
def check_directory(check_result, _check_output_path):
    """The output directory of `check_result`. The files must not be changed."""
    return _check_output_path
