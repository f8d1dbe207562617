"""The speed of the fast engine and of our gamma, beside their peers. Of repeated runs, the fastest counts."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from benchmarks.dose.commands import MACHINE_ARGUMENTS
from benchmarks.dose.fast import compute_pymedphys_gamma, find_gamma_region
from benchmarks.dose.references import ReferenceCase, load_dcpt_machine, load_pencil_beam_model, open_case
from benchmarks.measure import Figures, get_peak_memory_bytes, run_benchmarks, run_command
from opentps_stfrue.analysis.beam_paths import trace_beam
from opentps_stfrue.analysis.dvh import compute_cumulative_dvh, compute_default_metrics_gy
from opentps_stfrue.analysis.gamma import compute_gamma
from opentps_stfrue.dose.engines.pencil_beam.calculation import calculate_pencil_beam_doses
from opentps_stfrue.imaging.grid import create_image_like, get_array_view, get_mask_array, get_spacing_zyx
from opentps_stfrue.treatment.plan import Layer
from tests import public_data

_PYRADPLAN_REQUIREMENT = "pyRadPlan==0.10.2"


def _time_fastest_call(function: Callable[[], object], small: bool) -> float:
    """Return the seconds of the fastest of three calls, or of one call if `small`."""
    return round(min(timeit.repeat(function, number=1, repeat=1 if small else 3)), 4)


def _time_pyradplan(case: ReferenceCase, ct: sitk.Image, work_directory: Path) -> float:
    """Install pyRadPlan in an environment of its own, and return the seconds that it takes for the dose on `ct`."""
    uv = Path(sys.executable).with_name("uv")
    python = public_data.ROOT / "build" / "peer" / "bin" / "python"
    if not python.exists():
        subprocess.run([uv, "venv", "--python", sys.executable, python.parents[1]], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", python, _PYRADPLAN_REQUIREMENT, "numba"], check=True)
    sitk.WriteImage(ct, work_directory / "ct.mha")
    sitk.WriteImage(create_image_like(find_gamma_region(ct), ct), work_directory / "body.mha")
    beams = [
        {
            "gantry": beam.gantry_deg,
            "couch": beam.couch_deg,
            "isocentre": beam.isocentre_mm,
            "spots": [
                (layer.energy_mev, *spot) for layer in beam.layers for spot in np.c_[layer.spots_mm, layer.mu].tolist()
            ],
        }
        for beam in case.plan.beams
    ]
    (work_directory / "beams.json").write_text(json.dumps(beams))
    script = Path(__file__).with_name("pyradplan_peer.py")
    subprocess.run([python, "-P", script, work_directory], check=True, stdout=sys.stderr)
    return round(json.loads((work_directory / "pyradplan.json").read_text()), 2)


def measure_engines(case_name: str, work_directory: Path, small: bool) -> Figures:
    """Time one dose of each engine on the dose grid of a check. MCsquare's run is added to the case's reference."""
    case = open_case(case_name, work_directory, small)
    cts = list(case.load_cts().values())
    model = load_pencil_beam_model(load_dcpt_machine(), case.plan)
    pilot_dose = case.calculate_reference("planning", 0.1, small)
    start = time.perf_counter()
    mcsquare_dose = case.add_run("planning", 12_000 if small else pilot_dose.estimate_required_primaries())
    figures: Figures = {
        "spots": case.plan.spot_count,
        "grid": cts[0].GetSize(),
        "mcsquare_s": round(time.perf_counter() - start, 1),
        "mcsquare_noise_percent": round(100 * mcsquare_dose.relative_noise, 2),
        "primaries": mcsquare_dose.primaries,
        "fast_s": _time_fastest_call(lambda: calculate_pencil_beam_doses(cts[:1], case.plan, model), small),
        "fast_four_cts_s": _time_fastest_call(
            lambda: calculate_pencil_beam_doses([*cts, cts[0]], case.plan, model), small
        ),
    }
    if not small and not any(beam.range_shifter for beam in case.plan.beams):
        figures["pyradplan_s"] = _time_pyradplan(case, cts[0], work_directory)
    return figures


def measure_commissioning(work_directory: Path, small: bool) -> Figures:
    """Time the head plan's dose twice. The first run has an empty cache, so it fits kernels and compiles code."""
    directory = public_data.unpack_dataset("proton-head")
    arguments = ("--ct", directory, "--plan", next(directory.glob("RN*")), *MACHINE_ARGUMENTS, "--engine", "fast")
    environment = dict(os.environ)
    if not small:
        environment["XDG_CACHE_HOME"] = str(work_directory / "cache")
        environment["NUMBA_CACHE_DIR"] = str(work_directory / "compiled")
    figures = {}
    for run_name in ("first", "second"):
        record = run_command("dose", work_directory / run_name, *arguments, environment=environment)
        figures[run_name] = {key: record[key] for key in ("wall_s", "peak_gb", "timings_s")}
    return figures


def measure_evaluation(work_directory: Path, small: bool) -> Figures:
    """Time gamma, a DVH and the beam paths on the pancreas, for the planning dose against that after weight loss."""
    from opentps.core.data import DVH

    from opentps_stfrue.opentps_adapter.images import to_dose_image, to_roi_mask

    machine = load_dcpt_machine()
    case = open_case("water" if small else "pancreas", work_directory, small)
    cts = list(case.load_cts().values())[:2]
    planning_dose, daily_dose = calculate_pencil_beam_doses(cts, case.plan, load_pencil_beam_model(machine, case.plan))
    doses_gy = (get_array_view(planning_dose.mean), get_array_view(daily_dose.mean))
    spacing_mm = get_spacing_zyx(cts[0])
    region = find_gamma_region(cts[0])

    # The first call compiles.
    compute_pymedphys_gamma(*(dose_gy[:8, :8, :8] + 1 for dose_gy in doses_gy), spacing_mm, np.ones((8, 8, 8), bool))
    start = time.perf_counter()
    pass_percent = compute_pymedphys_gamma(*doses_gy, spacing_mm, region)
    figures: Figures = {"pymedphys": {"pass_percent": pass_percent, "s": round(time.perf_counter() - start, 2)}}
    compute_our_gamma = partial(compute_gamma, *doses_gy, spacing_mm, region, 2, 2)
    figures["ours"] = {
        "pass_percent": compute_our_gamma().pass_percent,
        "s": _time_fastest_call(compute_our_gamma, small),
    }

    dose = planning_dose.resample_to_grid(case.ct)
    body = case.ct > -300
    opentps_dose = to_dose_image(dose, "dose")
    opentps_body = to_roi_mask(body, "body")

    def compute_our_dvh() -> object:
        body_gy = get_array_view(dose)[get_mask_array(body)]
        return compute_default_metrics_gy(body_gy), compute_cumulative_dvh(body_gy, np.linspace(0, 60, 401))

    figures["dvh_of_the_body_s"] = {
        "ours": _time_fastest_call(compute_our_dvh, small),
        "opentps": _time_fastest_call(lambda: DVH(opentps_body, opentps_dose), small),
    }
    trace_arguments = (machine.source_axis_distances_mm, machine.get_hu_table(), case.ct, case.ct, body, body)
    figures["wet_of_all_spots_s"] = _time_fastest_call(
        lambda: [trace_beam(beam, *trace_arguments) for beam in case.plan.beams], small
    )
    return figures


def _measure_spot_count(case_name: str, work_directory: Path, small: bool, spot_count: int) -> Figures:
    case = open_case(case_name, work_directory, small)
    rng = np.random.default_rng(0)

    def resample_spots(layer: Layer) -> Layer:
        indices = rng.integers(len(layer.mu), size=int(np.ceil(len(layer.mu) * spot_count / case.plan.spot_count)))
        jitter_mm = rng.uniform(-3, 3, (len(indices), 2))
        return replace(layer, spots_mm=layer.spots_mm[indices] + jitter_mm, mu=layer.mu[indices])

    beams = tuple(replace(beam, layers=tuple(map(resample_spots, beam.layers))) for beam in case.plan.beams)
    plan = replace(case.plan, beams=beams)
    ct = case.load_cts()["planning"]
    model = load_pencil_beam_model(load_dcpt_machine(), plan)
    duration_s = _time_fastest_call(lambda: calculate_pencil_beam_doses([ct], plan, model), small)
    return {"spots": plan.spot_count, "s": duration_s, "peak_gb": round(get_peak_memory_bytes() / 1e9, 2)}


def measure_spot_counts(work_directory: Path, small: bool) -> Figures:
    """Measure the pancreas plan with its spots resampled to several counts, each in a new process."""
    measure = partial(_measure_spot_count, "water" if small else "pancreas", work_directory, small)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return {"runs": list(pool.map(measure, [50_000] if small else [5_000, 50_000, 500_000]))}


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            **{f"speed-{name}": partial(measure_engines, name) for name in ("head", "pancreas")},
            "commissioning": measure_commissioning,
            "evaluation": measure_evaluation,
            "spots": measure_spot_counts,
        },
    )
