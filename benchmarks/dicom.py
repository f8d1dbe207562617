"""Reading and writing DICOM at clinical sizes and beyond, with the headers and pixels of the public data."""

import multiprocessing
import resource
import shutil
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pydicom
import SimpleITK as sitk
from pydicom.uid import generate_uid

from benchmarks.dose.commands import MACHINE_ARGUMENTS
from benchmarks.measure import Figures, get_peak_memory_bytes, run_benchmarks, run_command
from opentps_stfrue.dicom.readers.ct_series import read_scan
from opentps_stfrue.dicom.readers.rt_structure_set import read_structure_set
from opentps_stfrue.dicom.writers.study_context import DicomStudyContext
from opentps_stfrue.imaging.ct_role import DAILY_CT_ROLES, CtRole
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.results.dicom_series import write_result_ct, write_result_dose
from tests import public_data
from tests.programs import STFRUE

_ADDRESS_SPACE_LIMIT_BYTES = 1_500_000_000
_SIZE_FACTORS = {"baseline": 1, "ten_times": 10}
_4_GB_ELEMENT_HEADER = b"\x01\x40\x01\x10\xf0\xff\xff\xf0"


def _write_series(directory: Path, template: Path, slice_count: int, stride: int = 1, **attributes: object) -> Path:
    """Write copies of the first slice in `template`, with every `stride`-th pixel and with changed `attributes`."""
    dataset = pydicom.dcmread(min(template.glob("[1C]*.dcm")))
    pixels = np.ascontiguousarray(dataset.pixel_array[::stride, ::stride])
    dataset.PixelData = pixels.tobytes()
    dataset.Rows, dataset.Columns = pixels.shape
    dataset.SeriesInstanceUID = generate_uid()
    dataset.update(attributes)
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(slice_count):
        dataset.SOPInstanceUID = generate_uid()
        dataset.InstanceNumber = index + 1
        dataset.ImagePositionPatient[2] = index
        dataset.save_as(directory / f"IM{index}")
    return directory


def _limit_address_space() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (_ADDRESS_SPACE_LIMIT_BYTES, _ADDRESS_SPACE_LIMIT_BYTES))


def _time_command(*arguments: object, limit_memory: bool = False) -> Figures:
    start = time.perf_counter()
    process = subprocess.run(
        [STFRUE, *map(str, arguments)],
        capture_output=True,
        text=True,
        preexec_fn=_limit_address_space if limit_memory else None,
    )
    return {
        "wall_s": round(time.perf_counter() - start, 2),
        "status": process.returncode,
        "output": process.stdout + process.stderr,
    }


def measure_sorting(work_directory: Path, small: bool) -> Figures:
    """Time `stfrue find` from its start, on the head phantom's export among daily CBCTs in the file system's cache."""
    directory = work_directory / "export"
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(public_data.unpack_dataset("proton-head"), directory)
    cbct_file_count = (500 if small else 5000) - len(list(directory.iterdir()))
    template = public_data.unpack_dataset("pancreas") / "cbct"
    for day_index, slice_count in enumerate(np.diff(np.r_[0:cbct_file_count:100, cbct_file_count])):
        cbct = _write_series(directory / f"day {day_index}", template, slice_count, PatientID="E2E_test_PG1_1")
    runs = [_time_command("find", directory, "--cbct", cbct / "IM0") for _ in range(1 if small else 3)]
    file_count = sum(path.is_file() for path in directory.rglob("*"))
    shutil.rmtree(directory)
    if runs[0]["status"]:
        raise RuntimeError(runs[0]["output"])
    return {"files": file_count, "wall_s": [run["wall_s"] for run in runs], "output": runs[0]["output"]}


def _measure_read_and_write(series_directory: Path, output_directory: Path) -> Figures:
    initial_bytes = psutil.Process().memory_info().rss
    start = time.perf_counter()
    scan = read_scan(series_directory)
    read_end = time.perf_counter()
    read_peak_bytes = get_peak_memory_bytes()
    context = DicomStudyContext.from_planning_ct(scan)
    write_result_ct(CtRole.SCT, scan.image, context, output_directory)
    write_result_dose(CtRole.SCT, sitk.Abs(scan.image), context, output_directory / "dose.dcm", engine="mcsquare")
    return {
        "slices": scan.image.GetDepth(),
        "read_s": round(read_end - start, 2),
        "read_gb": round((read_peak_bytes - initial_bytes) / 1e9, 3),
        "write_s": round(time.perf_counter() - read_end, 2),
        "both_gb": round((get_peak_memory_bytes() - initial_bytes) / 1e9, 3),
    }


def measure_growth(work_directory: Path, small: bool) -> Figures:
    """Read a scan of 512 × 512 × 150 and one of ten times that, and write each as CT and dose, in a new process."""
    template = public_data.unpack_dataset("pancreas") / "planning-ct"
    figures = {}
    for name, factor in _SIZE_FACTORS.items():
        directory = _write_series(work_directory / name, template, factor * (6 if small else 150))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            figures[name] = pool.submit(_measure_read_and_write, directory, directory / "out").result()
        shutil.rmtree(directory)
    return figures


def measure_oversized_headers(work_directory: Path, small: bool) -> Figures:
    """Time the refusal of small files whose headers declare gigabytes, with 1.5 GB of address space."""
    template = public_data.unpack_dataset("pancreas") / "planning-ct"
    output = ("--out", work_directory / "out")
    scans = {
        "slices": _write_series(work_directory / "slices", template, 3, 16, Rows=65_535, Columns=65_535),
        "frames": _write_series(work_directory / "frames", template, 1, 16, NumberOfFrames=2**31 - 1),
        "mha": work_directory / "huge.mha",
    }
    scans["mha"].write_text("NDims = 3\nDimSize = 5000 5000 5000\nElementType = MET_SHORT\nElementDataFile = LOCAL\n")
    commands = {name: ("segment", scan) for name, scan in scans.items()}

    dose = pydicom.dcmread(min((public_data.unpack_dataset("proton-water") / "plan03_ramp_full").glob("RD*")))
    dose.NumberOfFrames = 10**7
    dose.save_as(work_directory / "dose.dcm")
    (plan,) = public_data.unpack_dataset("proton-head").glob("RN*")
    (work_directory / "plan.dcm").write_bytes(plan.read_bytes() + _4_GB_ELEMENT_HEADER)
    dose_command = ("dose", "--ct", _write_series(work_directory / "ct", template, 3, 16), *MACHINE_ARGUMENTS)
    commands["dose"] = (*dose_command, "--plan", plan, "--planned-dose", work_directory / "dose.dcm")
    commands["element"] = (*dose_command, "--plan", work_directory / "plan.dcm")
    return {name: _time_command(*command, *output, limit_memory=True) for name, command in commands.items()}


def measure_contours(work_directory: Path, small: bool) -> Figures:
    """Time the reading of the head phantom's structure set, and of one with ten copies of each structure."""
    directory = public_data.unpack_dataset("proton-head")
    ct = read_scan(directory)
    dataset = pydicom.dcmread(next(directory.glob("RS*")))
    rois = list(dataset.StructureSetROISequence)
    path = work_directory / "rs.dcm"
    figures = {}
    for name, factor in _SIZE_FACTORS.items():
        dataset.StructureSetROISequence = rois * factor
        dataset.save_as(path)
        start = time.perf_counter()
        structure_count = len(read_structure_set(path).rasterise_structures(ct).structures)
        figures[name] = {"structures": structure_count, "read_s": round(time.perf_counter() - start, 2)}
    return figures


def measure_round_trip(work_directory: Path, small: bool) -> Figures:
    """Run `synthesize --dicom` on the pancreas, validate each file, and read them back with GDCM and OpenTPS."""
    from opentps.core.io.dicomIO import readDicomCT

    output_directory = work_directory / "out"
    record = run_command("synthesize", output_directory, public_data.unpack_dataset("pancreas"), "--dicom")
    error_count = 0
    max_difference_hu = 0.0
    for role in DAILY_CT_ROLES:
        paths = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(output_directory / "dicom" / role))
        for path in paths:
            error_count += subprocess.run(["dciodvfy", path], capture_output=True).stderr.count(b"Error")
        nifti_image = sitk.ReadImage(output_directory / f"{role}.nii.gz")
        gdcm_image = sitk.ReadImage(paths)
        opentps_image = readDicomCT(list(paths))
        for image in (gdcm_image, nifti_image):
            np.testing.assert_allclose(
                [image.GetOrigin(), image.GetSpacing()], [opentps_image.origin, opentps_image.spacing], atol=1e-4
            )
        for hu in (get_array_view(gdcm_image), opentps_image.imageArray.T):
            max_difference_hu = max(max_difference_hu, float(np.abs(hu - get_array_view(nifti_image)).max()))
    return {
        "dciodvfy_errors": error_count,
        "max_difference_hu": max_difference_hu,
        **{key: record[key] for key in ("wall_s", "timings_s", "chosen")},
    }


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            "sorting": measure_sorting,
            "growth": measure_growth,
            "claims": measure_oversized_headers,
            "contours": measure_contours,
            "round-trip": measure_round_trip,
        },
    )
