"""The stock assembly: OpenTPS's masks and dose calculator, the paper's network, and pymedphys's gamma.

The network has random weights, so the doses are calculated on our sCT and bounds. It is given only the slices that the
CBCT shows. Imports, files, registration and a report are not timed.
"""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from opentps.core.data.images import CTImage
from opentps.core.data.plan import ProtonPlan
from opentps.core.processing.doseCalculation.protons.mcsquareDoseCalculator import MCsquareDoseCalculator
from opentps.core.processing.segmentation.segmentationCT import SegmentationCT

import opentps_stfrue as stfrue
from benchmarks.dose.fast import compute_pymedphys_gamma
from benchmarks.measure import Figures
from benchmarks.speed.patients import PatientFiles
from opentps_stfrue.opentps_adapter.machine_conversion import to_bdl, to_mcsquare_calibration
from opentps_stfrue.opentps_adapter.machine_reader import load_machine
from opentps_stfrue.training.presets import PRESETS


def measure_steps(patient: PatientFiles, work_directory: Path, small: bool, primaries: int) -> Figures:
    """Return the seconds of each step. A step whose time is stored in the work directory is not repeated."""
    timings_path = work_directory / "steps.json"
    timings_s = json.loads(timings_path.read_text()) if timings_path.exists() else {}

    def time_step(name: str, run: Callable[[], object]) -> None:
        if name not in timings_s:
            start = time.perf_counter()
            run()
            timings_s[name] = round(time.perf_counter() - start, 1)
            timings_path.write_text(json.dumps(timings_s))

    planning_ct = stfrue.read_ct(patient.pct)
    synthesis = stfrue.synthesize(patient.cbct, patient.pct, aligned=patient.aligned)
    time_step("masks", lambda: SegmentationCT(planning_ct).segmentBones(SegmentationCT(planning_ct).segmentBody()))

    preset = PRESETS["unetpp"]["small" if small else "paper"]
    network = preset.network_config.copy_with_changes(has_quantile_head=False).build_network("cbct+seg")
    network.eval().to(memory_format=torch.channels_last)
    slice_count = int(synthesis.fov.imageArray.any(axis=(0, 1)).sum())
    image_size = preset.crop_size or 32
    network_input = torch.rand(1, 3, image_size, image_size)
    with torch.inference_mode():
        network.predict(network_input, [0])
        time_step("network", lambda: [network.predict(network_input, [0]) for _ in range(slice_count)])

    plan = stfrue.read_plan(patient.plan)
    cts = {"planning": planning_ct, "sct": synthesis.sct, "lower": synthesis.lower, "upper": synthesis.upper}
    for role, ct in cts.items():
        calculator = _create_calculator(patient, primaries)
        time_step(f"dose_{role}", partial(_write_dose, calculator, ct, plan, work_directory / role))

    planning_dose = np.load(work_directory / "planning.npy")
    daily_dose = np.load(work_directory / "sct.npy")
    ones = np.ones((8, 8, 8))
    compute_pymedphys_gamma(ones, ones, planning_ct.spacing, ones > 0)  # The first call compiles.
    time_step(
        "gamma",
        lambda: compute_pymedphys_gamma(planning_dose, daily_dose, planning_ct.spacing, synthesis.body.imageArray),
    )
    return {"slices": slice_count, "steps_s": timings_s, "total_s": round(sum(timings_s.values()), 1)}


def _create_calculator(patient: PatientFiles, primaries: int) -> MCsquareDoseCalculator:
    stfrue.enable_stock_mcsquare()
    machine = load_machine(patient.beam_model, patient.scanner)
    calculator = MCsquareDoseCalculator()
    calculator.beamModel = to_bdl(machine.beam_model)
    calculator.ctCalibration = to_mcsquare_calibration(machine.ct_calibration)
    calculator.nbPrimaries = primaries
    return calculator


def _write_dose(calculator: MCsquareDoseCalculator, ct: CTImage, plan: ProtonPlan, path: Path) -> None:
    np.save(path, calculator.computeDose(ct, plan).imageArray)
