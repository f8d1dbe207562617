"""Time and memory with ten times the slices, spots, structures or scans, through the command line."""

import copy
import shutil
from itertools import chain
from pathlib import Path

import numpy as np
import pydicom
from pydicom.uid import generate_uid

from benchmarks.measure import Figures
from benchmarks.speed.interfaces import CommandCall, create_cold_cache_environment, time_cli
from benchmarks.speed.patients import prepare_patient, write_course
from tests import public_data

_FAST_ENGINE = {"beam_model": public_data.BEAM_MODEL, "scanner": "generic", "engine": "fast", "anchor": False}


def multiply_slices(series_directories: list[Path], output_directory: Path, multiplier: int) -> None:
    """Repeat the first series along the patient, with the slices of the other series that lie within it."""
    series = [list(map(pydicom.dcmread, directory.iterdir())) for directory in series_directories]
    positions_mm = sorted(float(dataset.ImagePositionPatient[2]) for dataset in series[0])
    length_mm = len(positions_mm) * (positions_mm[1] - positions_mm[0])
    for dataset in chain.from_iterable(series):
        z_mm = float(dataset.ImagePositionPatient[2])
        if not positions_mm[0] - 1 < z_mm < positions_mm[-1] + 1:
            continue
        for repetition in range(multiplier):
            dataset.ImagePositionPatient[2] = round(z_mm + length_mm * repetition, 3)
            entropy = [dataset.SeriesInstanceUID, str(dataset.ImagePositionPatient)]
            dataset.SOPInstanceUID = generate_uid(entropy_srcs=entropy)
            dataset.save_as(output_directory / dataset.SOPInstanceUID)


def multiply_spots(plan_path: Path, output_path: Path, multiplier: int) -> None:
    """Divide each spot among `multiplier` spots within 3 mm of it."""
    dataset = pydicom.dcmread(plan_path)
    for beam in dataset.IonBeamSequence:
        for point in beam.IonControlPointSequence:
            spots_mm = np.tile(point.ScanSpotPositionMap, multiplier)
            point.ScanSpotPositionMap = (spots_mm + np.random.default_rng(0).uniform(-3, 3, len(spots_mm))).tolist()
            point.ScanSpotMetersetWeights = (np.tile(point.ScanSpotMetersetWeights, multiplier) / multiplier).tolist()
            point.NumberOfScanSpotPositions *= multiplier
    dataset.save_as(output_path)


def multiply_structures(structures_path: Path, output_path: Path, multiplier: int) -> None:
    dataset = pydicom.dcmread(structures_path)
    for sequence, number_keyword in (
        (dataset.StructureSetROISequence, "ROINumber"),
        (dataset.ROIContourSequence, "ReferencedROINumber"),
    ):
        original_items = list(sequence)
        for repetition in range(1, multiplier):
            for item in copy.deepcopy(original_items):
                item[number_keyword].value += 1000 * repetition
                if "ROIName" in item:
                    item.ROIName += f" {repetition}"
                sequence.append(item)
    dataset.save_as(output_path)


def measure_check(work_directory: Path, small: bool) -> Figures:
    """Time `check FOLDER --dicom` on the pancreas, without cached results."""
    patient = prepare_patient("clinical", work_directory, False)
    environment = create_cold_cache_environment(work_directory) | {"STFRUE_CACHE_GB": "0"}
    figures = {}
    for name in ("baseline", "spots", "structures", "slices"):
        multipliers = dict.fromkeys(("spots", "structures", "slices"), 1) | {name: 2 if small else 10}
        export = work_directory / f"{name}-export"
        export.mkdir(exist_ok=True)
        multiply_slices([patient.pct, patient.cbct], export, multipliers["slices"])
        multiply_spots(patient.plan, export / "plan.dcm", multipliers["spots"])
        multiply_structures(patient.structures, export / "structures.dcm", multipliers["structures"])
        call = CommandCall("check", (export,), _FAST_ENGINE | {"dicom": True})
        figures[name] = time_cli(call, work_directory / name, environment)
        for large_directory in (export, work_directory / name / "dicom"):
            shutil.rmtree(large_directory, ignore_errors=True)
    return figures


def measure_course(work_directory: Path, small: bool) -> Figures:
    """Time a course of one scan and one of ten."""
    figures = {}
    for scan_count in (1, 2 if small else 10):
        export = work_directory / f"patient-{scan_count}"
        write_course(export, scan_count, work_directory)
        call = CommandCall("course", (export,), _FAST_ENGINE | {"aligned": True})
        environment = create_cold_cache_environment(work_directory / f"cache-{scan_count}")
        figures[scan_count] = time_cli(call, work_directory / f"course-{scan_count}", environment)
    return figures
