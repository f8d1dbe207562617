"""Running the MCsquare executable. Each run has a private temporary directory, and leaves no process behind.

A job is one MCsquare process. It reads `JOB.txt`, logs to `JOB.log`, and writes its dose to the directory `JOB`.
"""

import math
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from threading import Event

import numpy as np
import SimpleITK as sitk
from opentps.core.data.MCsquare import MCsquareConfig
from opentps.core.io import mcsquareIO
from scipy import sparse

from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.engines.base import DoseScenario
from opentps_stfrue.dose.statistical_uncertainty import DEFAULT_BATCH_COUNT
from opentps_stfrue.errors import EngineError
from opentps_stfrue.imaging.grid import create_image_like, get_array_view
from opentps_stfrue.opentps_adapter.images import compute_beamlet_row_indices, to_ct_image, to_roi_mask, to_sitk_image
from opentps_stfrue.opentps_adapter.mcsquare.executable import enable_stock_mcsquare, select_executable
from opentps_stfrue.opentps_adapter.mcsquare.machine_files import (
    BEAM_MODEL_FILE_NAME,
    MATERIAL_DIRECTORY_NAME,
    get_shifter_alias,
    unlist_unused_materials,
    write_machine_files,
)
from opentps_stfrue.opentps_adapter.plans import to_proton_plan
from opentps_stfrue.opentps_adapter.scanner_reader import DENSITY_TABLE_NAME, MATERIAL_TABLE_NAME
from opentps_stfrue.runtime.parallel import CORE_COUNT
from opentps_stfrue.runtime.progress import ProgressCallback, ignore_progress
from opentps_stfrue.runtime.temporary_directory import create_temporary_directory
from opentps_stfrue.treatment.machine import Machine
from opentps_stfrue.treatment.plan import RBE, Plan

_GY_PER_EV_PER_G = 1.602176e-19 * 1000
_POLL_INTERVAL_S = 0.02
_DOSE_FILE_NAME = "Dose.mhd"
_BEAMLET_FILE_NAME = "Sparse_Dose.txt"
_ERROR_LINE = re.compile(r"^.*\berror\b.*$", re.IGNORECASE | re.MULTILINE)
"""After many errors, MCsquare continues with a default value and exits with status 0."""


def simulate_dose(
    ct: sitk.Image,
    plan: Plan,
    machine: Machine,
    primaries: int,
    rng: np.random.Generator,
    report_progress: ProgressCallback = ignore_progress,
) -> DoseDistribution:
    """Simulate the dose to water in Gy(RBE) over all fractions, in independent batches that share `primaries`.

    The axes of `ct` must be the patient's. Each batch is a process with one thread, because only then does MCsquare
    repeat its results on any number of cores.
    """
    batch_primaries = math.ceil(primaries / DEFAULT_BATCH_COUNT)
    scenarios = [DoseScenario(ct, plan)]
    batches = np.stack(
        simulate_scenarios(scenarios, machine, batch_primaries, rng, report_progress, DEFAULT_BATCH_COUNT)
    )
    return DoseDistribution.from_batches(batches, ct, primaries)


def simulate_scenarios(
    scenarios: Sequence[DoseScenario],
    machine: Machine,
    primaries: int,
    rng: np.random.Generator,
    report_progress: ProgressCallback,
    repeat_count: int = 1,
) -> list[np.ndarray]:
    """Simulate `repeat_count` independent [z, y, x] doses in Gy(RBE) for each scenario, each with `primaries`."""
    with _create_work_directory(scenarios, machine) as directory:
        scales_by_job = {}
        for scenario_index, (_, plan) in enumerate(scenarios):
            scale = plan.fraction_count * _compute_spot_scales(plan, machine) @ plan.mu
            for repeat_index in range(repeat_count):
                job = f"dose{scenario_index}-{repeat_index}"
                _write_config(directory, job, scenario_index, rng, Num_Primaries=primaries, Num_Threads=1)
                scales_by_job[job] = scale
        _run_jobs(directory, list(scales_by_job), _DOSE_FILE_NAME, report_progress)
        return [
            np.float32(scale)
            * get_array_view(to_sitk_image(mcsquareIO.readDose(str(directory / job / _DOSE_FILE_NAME))))
            for job, scale in scales_by_job.items()
        ]


def simulate_beamlets(
    ct: sitk.Image,
    plan: Plan,
    machine: Machine,
    region: np.ndarray,
    primaries_per_spot: int,
    rng: np.random.Generator,
    report_progress: ProgressCallback,
) -> sparse.csc_array:
    """Simulate the dose of each spot in Gy(RBE) per MU, as [voxel of the mask `region`, spot]."""
    job = "beamlets"
    with _create_work_directory([DoseScenario(ct, plan)], machine) as directory:
        _write_config(
            directory,
            job,
            0,
            rng,
            Num_Primaries=primaries_per_spot,
            Num_Threads=CORE_COUNT,
            Beamlet_Mode=True,
            Beamlet_Parallelization=True,
            Dose_MHD_Output=False,
            Dose_Sparse_Output=True,
            Dose_Sparse_Threshold=2000.0,
        )
        _run_jobs(directory, [job], _BEAMLET_FILE_NAME, report_progress)
        beamlets = mcsquareIO.readBeamlets(
            str(directory / job / _BEAMLET_FILE_NAME),
            _compute_spot_scales(plan, machine),
            np.array(ct.GetOrigin()),
            to_roi_mask(create_image_like(region, ct), "region"),
        )
    return sparse.csc_array(beamlets.toSparseMatrix()[compute_beamlet_row_indices(region)])


def _compute_spot_scales(plan: Plan, machine: Machine) -> np.ndarray:
    """Return for each spot the factor from MCsquare's eV/g per proton to Gy(RBE) per MU."""
    energies_mev = np.array([layer.energy_mev for layer in plan.layers for _ in layer.mu])
    return machine.beam_model.compute_protons_per_mu(energies_mev) * _GY_PER_EV_PER_G * RBE


@contextmanager
def _create_work_directory(scenarios: Sequence[DoseScenario], machine: Machine) -> Iterator[Path]:
    """Yield a temporary directory with the machine's files, and the CT and plan of each scenario."""
    enable_stock_mcsquare()  # OpenTPS copies the materials with their modes, and then writes to the copies.
    with create_temporary_directory() as directory:
        energies_mev = (layer.energy_mev for _, plan in scenarios for layer in plan.layers)
        bdl = write_machine_files(machine, energies_mev, directory)
        unlist_unused_materials(directory)
        shifters = {shifter.ID: shifter for shifter in bdl.rangeShifters}
        for index, (ct, plan) in enumerate(scenarios):
            ct_image = to_ct_image(ct, "CT")
            proton_plan = to_proton_plan(plan, lambda name: shifters[get_shifter_alias(machine, name)])
            mcsquareIO.writeCT(ct_image, str(directory / f"CT{index}.mhd"))
            mcsquareIO.writePlan(proton_plan, str(directory / f"plan{index}.txt"), ct_image, bdl)
        yield directory


def _write_config(directory: Path, job: str, scenario_index: int, rng: np.random.Generator, **settings: object) -> None:
    """Write a job's configuration. Its paths are relative, because MCsquare accepts neither spaces nor long paths."""
    config = MCsquareConfig()
    config.config.update(
        CT_File=f"CT{scenario_index}.mhd",
        HU_Density_Conversion_File=DENSITY_TABLE_NAME,
        HU_Material_Conversion_File=MATERIAL_TABLE_NAME,
        BDL_Machine_Parameter_File=BEAM_MODEL_FILE_NAME,
        BDL_Plan_File=f"plan{scenario_index}.txt",
        Output_Directory=job,
        Dose_to_Water_conversion="OnlineSPR",
        Compute_stat_uncertainty=False,
        RNG_Seed=int(rng.integers(1, 2**30)),
        **settings,
    )
    (directory / job).mkdir()
    mcsquareIO.writeConfig(config, str(directory / f"{job}.txt"))


def _run_jobs(directory: Path, jobs: Sequence[str], output_name: str, report_progress: ProgressCallback) -> None:
    """Run one job on each core at a time. Any exception kills all processes.

    Worker threads start the processes: an interrupt, which only the main thread gets, could lose one that is starting.
    """
    executable = select_executable()
    stop_event = Event()
    pool = ThreadPoolExecutor(CORE_COUNT)
    try:
        pending = {pool.submit(_run_job, executable, directory, job, output_name, stop_event) for job in jobs}
        while pending:
            finished, pending = wait(pending, _POLL_INTERVAL_S, FIRST_COMPLETED)
            report_progress(1 - len(pending) / len(jobs))
            for future in finished:
                future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        stop_event.set()
        pool.shutdown()


def _run_job(executable: Path, directory: Path, job: str, output_name: str, stop_event: Event) -> None:
    """Run one process until it ends or `stop_event` is set. Raise an `EngineError` unless it wrote `output_name`."""
    log_path = directory / f"{job}.log"
    with (
        log_path.open("wb") as log_file,
        subprocess.Popen(
            [executable, f"{job}.txt"],
            cwd=directory,
            env=os.environ | {"MCsquare_Materials_Dir": MATERIAL_DIRECTORY_NAME},
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
        ) as process,
    ):
        while process.poll() is None and not stop_event.wait(_POLL_INTERVAL_S):
            pass
        process.kill()
    log = log_path.read_text(errors="replace")
    error_lines = _ERROR_LINE.findall(log)
    if process.returncode or error_lines or not (directory / job / output_name).exists():
        log_tail = " ".join((" ".join(error_lines) or log).split())[-400:]
        raise EngineError(f"MCsquare failed (status {process.returncode}): {log_tail} Run `stfrue doctor`.")
