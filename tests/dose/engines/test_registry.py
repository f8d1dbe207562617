"""The registry, and that an engine needs nothing but one class and one registry line."""

import subprocess
import sys

import numpy as np
import pytest

import opentps_stfrue as stfrue
from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.engines.registry import ENGINES, EngineSpec
from tests.builders.images import get_voxel_coordinates
from tests.command_outputs import INPUTS

PEAK_GY = 61.0
GRADIENT_GY_PER_MM = 0.05


class ToyEngine:
    """A dose that falls linearly with the distance from the isocentre, whatever the CT."""

    scenario_counts = []  # noqa: RUF012 - The test reads the calls of all instances.

    def __init__(self, machine, options):
        pass

    def calculate_doses(self, scenarios, report_progress):
        self.scenario_counts.append(len(scenarios))
        doses = []
        for ct, plan in scenarios:
            offsets_mm = np.stack(get_voxel_coordinates(ct), axis=-1) - plan.beams[0].isocentre_mm
            dose_gy = PEAK_GY - GRADIENT_GY_PER_MM * np.linalg.norm(offsets_mm, axis=-1)
            doses.append(DoseDistribution(dose_gy[None].astype("f4"), ct, primaries=0))
        return doses

    def calculate_dose_influence(self, ct, plan, region, report_progress):
        raise NotImplementedError

    def check_applicability(self, cts, plan):
        return []


@pytest.fixture
def toy_engine(monkeypatch):
    monkeypatch.setitem(ENGINES, "toy", EngineSpec("toy", f"{__name__}:ToyEngine", label="Toy cone"))


def test_registered_engine_serves_check_worst_cases_and_report(toy_engine, small_patient, tmp_path):
    result = stfrue.check(**small_patient, aligned=True, engine="toy", goals=INPUTS / "goals.txt", out=tmp_path / "out")
    assert result.record["dose"]["engine"] == "toy"
    assert "commission" not in result.record["timings_s"]  # The fast engine took no part.
    assert ToyEngine.scenario_counts[:2] == [4, 2 * 12]
    assert result.doses["planning"].imageArray.max() == pytest.approx(PEAK_GY, abs=0.3)

    target = next(structure for structure in result.comparison.structures if structure.name == "CTV")
    (worst_case_name,) = (name for name in target.metrics if name.startswith("D98 "))
    loss_gy = target.metrics["D98"].planning - target.metrics[worst_case_name].planning
    assert 0 < loss_gy <= 3 * GRADIENT_GY_PER_MM  # The set-up error is 3 mm.

    report = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "Toy cone" in report
    assert "fast engine" not in report


def test_registered_engine_is_listed_last_for_front_ends(toy_engine):
    assert [spec.label for spec in ENGINES.values()] == ["Monte Carlo", "MCsquare", "Fast", "Toy cone"]


def test_check_unknown_engine_raises_with_registered_names(run_quick_check):
    with pytest.raises(stfrue.InputError, match="Use mc, mcsquare or fast") as error:
        run_quick_check(engine="pencil")
    assert error.value.option == "engine"


def test_registry_import_loads_no_numerical_library():
    code = "import sys, opentps_stfrue.dose.engines.registry; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
