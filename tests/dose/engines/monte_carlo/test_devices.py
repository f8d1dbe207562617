"""The CUDA launcher: in numba's simulator, and on a real device."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

from opentps_stfrue.dose.engines.base import DoseScenario
from opentps_stfrue.dose.engines.monte_carlo import devices
from opentps_stfrue.dose.engines.monte_carlo.cpu import simulate_on_cpu
from opentps_stfrue.dose.engines.monte_carlo.problem import create_problem
from opentps_stfrue.errors import EngineError
from tests.builders.engine_doses import create_shifted_plan, create_water_block

SIMULATOR_SCRIPT = """
import pickle, sys
from opentps_stfrue.dose.engines.monte_carlo.cuda import simulate_on_cuda
from opentps_stfrue.dose.engines.monte_carlo.devices import require_agreement_with_cpu
require_agreement_with_cpu(simulate_on_cuda, pickle.load(sys.stdin.buffer), history_count=100)
"""


@pytest.fixture
def problem(generic):
    plan = generic.resolve_plan(create_shifted_plan(130, "RS_Block", 150, 40))
    return create_problem(DoseScenario(create_water_block(), plan), generic)


def test_cuda_launcher_in_the_simulator_agrees_with_the_cpu(problem):
    process = subprocess.run(
        [sys.executable, "-W", "ignore::RuntimeWarning", "-c", SIMULATOR_SCRIPT],  # The random numbers overflow.
        input=pickle.dumps(problem),
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"},
        capture_output=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr.decode()


@pytest.mark.parametrize("factor", [1.02, np.nan])
def test_device_that_disagrees_with_the_cpu_is_refused(problem, monkeypatch, factor):
    def simulate_wrongly(problem, streams, history_count, scores, report_progress):
        simulate_on_cpu(problem, streams, history_count, scores, report_progress)
        scores *= factor

    monkeypatch.setattr(devices, "_find_cuda_simulator", lambda: simulate_wrongly)
    with pytest.raises(EngineError, match="CUDA_VISIBLE_DEVICES"):
        devices.select_simulator(problem)


def test_device_that_fails_gives_the_remedy(problem):
    def fail(*_):
        raise RuntimeError("No driver.")

    with pytest.raises(EngineError, match=r"No driver\. Set .* CUDA_VISIBLE_DEVICES"):
        devices.require_agreement_with_cpu(fail, problem, history_count=10)


@pytest.mark.gpu
def test_real_device_is_selected_after_it_agrees_with_the_cpu(problem):
    assert devices.select_simulator(problem).__name__ == "simulate_on_cuda"
