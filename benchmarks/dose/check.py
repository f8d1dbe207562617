"""The whole check through the command line: its time, its memory and its findings."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk

from benchmarks.dose.commands import run_dose_command
from benchmarks.dose.small_inputs import prepare_dicom_dataset
from benchmarks.measure import Figures, run_benchmarks, run_command
from opentps_stfrue.analysis.beam_paths import trace_beam
from opentps_stfrue.dicom.readers.ct_series import read_scan
from opentps_stfrue.dicom.readers.rt_ion_plan import read_plan
from opentps_stfrue.dicom.readers.rt_structure_set import read_structure_set
from opentps_stfrue.imaging.grid import create_image_like, downsample_image, get_spacing_zyx, resample_image
from opentps_stfrue.imaging.image_io import write_image
from opentps_stfrue.opentps_adapter.machine_reader import load_machine
from tests import public_data
from tests.builders.image_space_cbct import change_weight, simulate_image_space_cbct

_SMALL_ENGINE_ARGUMENTS = ("--engine", "fast", "--no-anchor")

_REPORTED_KEYS = (
    "wall_s",
    "peak_gb",
    "timings_s",
    "verdict",
    "reasons",
    "alignment",
    "soft_tissue",
    "dose",
    "beams",
    "gamma",
    "plan",
)


def _select_figures(record: Figures) -> Figures:
    return {key: record[key] for key in _REPORTED_KEYS if key in record}


def measure_demo(work_directory: Path, small: bool) -> Figures:
    return _select_figures(run_command("demo", work_directory / "demo"))


def make_pancreas_plan(output_directory: Path, small: bool) -> Figures:
    """Make a research plan for the structure `ROI`. A `small` plan treats a 30 mm cube at its centre, with one beam."""
    directory = prepare_dicom_dataset("pancreas", output_directory.parent, small)
    ct = directory / "planning-ct"
    structures = directory / "planning-ct-structures.dcm"
    if small:
        structures = _write_cube_target(ct, structures, output_directory.with_name("cube"))
    inputs = ("--ct", ct, "--structures", structures)
    prescription = ("--target", "ROI", "--gantry", "0" if small else "0,180", "--dose", 50, "--fractions", 25)
    return run_dose_command("plan", output_directory, *inputs, *prescription, "--engine", "fast", small=small)


def _write_cube_target(ct: Path, structures: Path, mask_directory: Path) -> Path:
    scan = read_scan(ct)
    box = read_structure_set(structures).rasterise_structures(scan).get_structure("ROI").box
    centre = np.array([(extent.start + extent.stop) // 2 for extent in box])
    half_size = np.rint(15 / get_spacing_zyx(scan.image)).astype(int)
    cube = np.zeros(scan.image.GetSize()[::-1], bool)
    cube[tuple(map(slice, centre - half_size, centre + half_size))] = True
    mask_directory.mkdir(parents=True, exist_ok=True)
    write_image(create_image_like(cube, scan.image), mask_directory / "ROI.nii.gz")
    return mask_directory


def measure_pancreas(work_directory: Path, small: bool) -> Figures:
    """Check a research plan on the real CBCT."""
    directory = prepare_dicom_dataset("pancreas", work_directory, small)
    plan_record = make_pancreas_plan(work_directory / "plan", small)
    scans = ("--cbct", directory / "cbct", "--pct", directory / "planning-ct")
    plan = ("--plan", work_directory / "plan" / "plan.dcm", "--structures", directory / "planning-ct-structures.dcm")
    engine = _SMALL_ENGINE_ARGUMENTS if small else ()
    check_record = run_dose_command("check", work_directory / "check", *scans, *plan, *engine, small=small)
    return {"plan": _select_figures(plan_record), "check": _select_figures(check_record)}


def write_head_cbct(cbct_path: Path, small: bool = False) -> tuple[sitk.Image, sitk.Image]:
    """Simulate a 1.2 mm CBCT of the head phantom after 4 mm of weight loss, and return the planning and true CTs."""
    planning_ct = read_scan(prepare_dicom_dataset("proton-head", cbct_path.parent, small)).image
    rng = np.random.default_rng(0)
    true_ct = change_weight(downsample_image(planning_ct, 2.4 if small else 1.2), 4.0, rng)
    write_image(simulate_image_space_cbct(true_ct, rng, field_mm=280), cbct_path)
    return planning_ct, true_ct


def measure_head(work_directory: Path, small: bool) -> Figures:
    """Check the clinical plan of the head phantom, and add each beam's true change of water-equivalent thickness."""
    directory = prepare_dicom_dataset("proton-head", work_directory, small)
    cbct_path = work_directory / "cbct.nii.gz"
    planning_ct, true_ct = write_head_cbct(cbct_path, small)
    (plan,) = directory.glob("RN*")
    (structures,) = directory.glob("RS*")
    inputs = ("--cbct", cbct_path, "--pct", directory, "--plan", plan, "--structures", structures, "--aligned")
    engine = _SMALL_ENGINE_ARGUMENTS if small else ()
    figures = _select_figures(run_dose_command("check", work_directory / "check", *inputs, *engine, small=small))

    machine = load_machine(public_data.BEAM_MODEL, "generic")
    whole_image = planning_ct > -4000
    true_ct = resample_image(true_ct, planning_ct, None)
    true_paths = [
        trace_beam(
            beam,
            machine.source_axis_distances_mm,
            machine.get_hu_table(),
            planning_ct,
            true_ct,
            body=whole_image,
            fov=whole_image,
        )
        for beam in machine.resolve_plan(read_plan(plan)).beams
    ]
    return figures | {"true_wet_change_mm": [path.wet_change_mm for path in true_paths]}


if __name__ == "__main__":
    run_benchmarks(__doc__, {"demo": measure_demo, "pancreas": measure_pancreas, "head": measure_head})
