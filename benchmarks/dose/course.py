"""Simulated six-week courses of a test patient, and the contours of the real pancreas CBCT."""

import time
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import opentps_stfrue as stfrue
from benchmarks.dose import dosed_patients
from benchmarks.dose.event_days import Event
from benchmarks.dose.small_inputs import prepare_dicom_dataset, prepare_small_neck
from benchmarks.measure import Figures, run_benchmarks
from opentps_stfrue.analysis.beam_paths import trace_beam
from opentps_stfrue.imaging.grid import (
    create_image_like,
    fill_outside_mask,
    get_array_view,
    get_mask_array,
    indices_to_points,
    points_to_indices,
    resample_image,
)
from opentps_stfrue.imaging.image_io import read_image, write_image
from opentps_stfrue.imaging.registration.deformable import warp_ct
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.imaging.structures.model import Structure
from opentps_stfrue.imaging.structures.propagation import replace_with_cbct_mask
from opentps_stfrue.imaging.structures.rasterisation import ContourSet, RoiContours
from opentps_stfrue.opentps_adapter.images import to_sitk_image
from opentps_stfrue.opentps_adapter.machine_reader import load_machine
from opentps_stfrue.pipeline.contour_propagation import propagate_structures
from opentps_stfrue.pipeline.density_overrides import segment_body_image
from opentps_stfrue.pipeline.inputs.case import load_case
from opentps_stfrue.pipeline.inputs.discovery import gather_inputs
from opentps_stfrue.pipeline.inputs.loading import load_structures
from opentps_stfrue.pipeline.synthetic_ct import synthesize_cts
from opentps_stfrue.results.course_schema import CourseStatus
from opentps_stfrue.runtime.progress import RunContext
from opentps_stfrue.settings.choices import ContourMode, SegmentationMethod
from opentps_stfrue.settings.options import AlignmentOptions, ContourOptions
from opentps_stfrue.settings.site_file import Site
from opentps_stfrue.simulation.cbct import simulate_cbct
from opentps_stfrue.simulation.deformation import AnatomicalVariation
from opentps_stfrue.simulation.scanner import CbctScanner
from opentps_stfrue.simulation.treatment_day import CBCT_LENGTH_MM, add_ct_noise, select_scanned_region
from opentps_stfrue.synthesis.bundle.storage import load_bundle
from opentps_stfrue.training.metrics.image import compute_dice
from opentps_stfrue.treatment.machine import Machine
from opentps_stfrue.treatment.plan import Plan
from opentps_stfrue.workflow.research.research_plan import make_research_plan
from opentps_stfrue.workflow.research.simulate import create_scan_rng
from tests import public_data

_SCAN_COUNT = 12
_FIRST_DAY = date(2027, 3, 1)
_MIN_D95_GY = 0.9 * 70


@dataclass(frozen=True)
class _CoursePatient:
    """A planned patient. `planning_ct` is `ct` with noise, and `fov` is the mask of the slices that a CBCT shows."""

    ct: sitk.Image
    planning_ct: sitk.Image
    fov: sitk.Image
    target: Structure
    plan: Plan
    machine: Machine


def _write_patient(source: Path, directory: Path, site: Site) -> _CoursePatient:
    """Make a research plan for the `head-neck` patient in `source`, and write the planning files to `directory`."""
    scan_rng = create_scan_rng(f"head-neck/{source.name}", 0)
    ct, central_slice = select_scanned_region(read_image(source / "ct.nii.gz").image, scan_rng)
    is_end_slice = np.abs(np.arange(ct.GetDepth()) - central_slice) * ct.GetSpacing()[2] > CBCT_LENGTH_MM / 2
    planning_scan = Scan(create_image_like(add_ct_noise(get_array_view(ct), np.random.default_rng(0)), ct), "pct")
    body = segment_body_image(planning_scan)
    fov = create_image_like(np.broadcast_to(~is_end_slice[:, None, None], get_array_view(ct).shape).copy(), ct)
    target_mask = resample_image(read_image(source / "structures" / "PTV70.nii.gz").image > 0, ct)
    structure_set = ContourSet("", [RoiContours("PTV70", target_mask)]).rasterise_structures(planning_scan)
    machine = load_machine(site.beam_model, site.scanner)
    plan, target = make_research_plan(planning_scan, structure_set, body, body, fov, machine, RunContext())

    (directory / "structures").mkdir(parents=True, exist_ok=True)
    write_image(planning_scan.image, directory / "pct.nii.gz")
    write_image(target.to_image(ct), directory / "structures" / "PTV70.nii.gz")
    dosed_patients.write_research_plan(plan, machine, directory / "plan.dcm")
    return _CoursePatient(ct, planning_scan.image, fov, target, plan, machine)


def _calculate_truth(patient: _CoursePatient, true_ct: sitk.Image, event: Event, site: Site) -> tuple[float, float]:
    """Return the target's D95 on `true_ct` in Gy, and the largest change of a beam's WET in mm."""
    scan = Scan(true_ct, "ct")
    body = segment_body_image(scan)
    dose = to_sitk_image(stfrue.calculate_dose(scan, patient.plan, site=site, cross_check=False).dose)
    machine = patient.machine
    paths = [
        trace_beam(
            beam, machine.source_axis_distances_mm, machine.get_hu_table(), patient.planning_ct, true_ct, body, body
        )
        for beam in machine.resolve_plan(patient.plan).beams
    ]
    daily_mm = event.move_points(indices_to_points(patient.ct, patient.target.get_indices()))
    daily_target = patient.target.copy_with_indices(points_to_indices(patient.ct, daily_mm), patient.ct)
    d95_gy = float(np.percentile(daily_target.intersect(body).sample_image(dose), 5))
    return d95_gy, max(abs(path.wet_change_mm) for path in paths)


def _find_first_scan_number(flags: list[bool]) -> int | None:
    """Return the position of the first true flag, counted from 1."""
    return flags.index(True) + 1 if any(flags) else None


def measure_course(weight_loss_mm: float, work_directory: Path, small: bool) -> Figures:
    """Check two scans a week, each with its own set-up error and scanner artefacts. A second run adds the last scan.

    A scan should be flagged if, on its true CT, the goal fails, D95 has fallen by 3%, or the water-equivalent
    thickness (WET) of a beam has changed by 3 mm.
    """
    scan_count = 2 if small else _SCAN_COUNT
    source = prepare_small_neck(work_directory).parent if small else public_data.unpack_dataset("head-neck") / "pt_100"
    site = dosed_patients.create_site(work_directory)
    directory = work_directory / "patient"
    patient = _write_patient(source, directory, site)
    goals_path = work_directory / "goals.txt"
    goals_path.write_text(f"PTV70, D95 >= {_MIN_D95_GY} Gy\n")
    run_course = partial(
        stfrue.course, directory, goals=goals_path, site=site, aligned=True, out=work_directory / "result"
    )

    planned_d95_gy, _ = _calculate_truth(patient, patient.planning_ct, Event(), site)
    truths = []
    for index in range(scan_count):
        rng = np.random.default_rng([1, index])
        variation = AnatomicalVariation(
            -weight_loss_mm * (index + 1) / scan_count, deformation_mm=0.5, shift_mm=0.5, rotation_deg=0.3
        )
        field_mm = variation.create_displacement_field(patient.ct, rng)
        true_ct = warp_ct(patient.ct, field_mm)
        truths.append(_calculate_truth(patient, true_ct, Event(field_mm), site))
        scanner = CbctScanner.sample_randomly(rng, rng.uniform(0.7, 1.3), 460)
        cbct = fill_outside_mask(simulate_cbct(true_ct, scanner, rng), patient.fov, -1000)
        if index == scan_count - 1:
            start = time.perf_counter()
            run_course()
            first_run_end = time.perf_counter()
        write_image(cbct, directory / f"cbct-{_FIRST_DAY + timedelta(3.5 * index)}.nii.gz")
    (course,) = run_course().patients
    second_run_end = time.perf_counter()

    first_flagged = course.first_flagged
    first_failure = course.find_first_scan(CourseStatus.FAILS)
    min_unflagged_d95_gy = max(_MIN_D95_GY, 0.97 * planned_d95_gy)
    return {
        "statuses": [scan.status for scan in course.scans],
        "first_flagged": _find_first_scan_number([scan is first_flagged for scan in course.scans]),
        "truly_first": _find_first_scan_number(
            [d95_gy < min_unflagged_d95_gy or wet_change_mm > 3 for d95_gy, wet_change_mm in truths]
        ),
        "first_failure": _find_first_scan_number([scan is first_failure for scan in course.scans]),
        "truly_first_failure": _find_first_scan_number([d95_gy < _MIN_D95_GY for d95_gy, _ in truths]),
        "d95_gy": [
            [scan.record and round(scan.record["targets"][0]["sct"], 1), round(true_d95_gy, 1)]
            for scan, (true_d95_gy, _) in zip(course.scans, truths, strict=True)
        ],
        "true_wet_mm": [round(wet_change_mm, 1) for _, wet_change_mm in truths],
        "earlier_scans_s": round(first_run_end - start, 1),
        "last_scan_s": round(second_run_end - first_run_end, 1),
    }


def measure_stomach(work_directory: Path, small: bool) -> Figures:
    """Return each contour mode's Dice with the structures that were drawn on the real CBCT, in its field of view."""
    directory = prepare_dicom_dataset("pancreas", work_directory, small)
    run = RunContext()
    paths = {
        "cbct": directory / "cbct",
        "pct": directory / "planning-ct",
        "structures": directory / "planning-ct-structures.dcm",
    }
    case = load_case(gather_inputs(None, paths, ()), AlignmentOptions(), run)
    synthesis = synthesize_cts(case, load_bundle("starter"), SegmentationMethod.STFRUE, run)
    cbct_structures = {
        structure.name.replace("CBCT", "planCT"): structure
        for structure in load_structures(directory / "cbct-structures.dcm", case.cbct).structures
        if "cbct" in structure.name.lower()
    }
    structure_set = replace(
        case.structure_set, structures=tuple(map(case.structure_set.get_structure, cbct_structures))
    )
    structures_by_mode = {
        mode: propagate_structures(structure_set, {}, (), synthesis, ContourOptions(contours=mode), run).structures
        for mode in (ContourMode.FIXED, ContourMode.RIGID, ContourMode.DEFORMED)
    }

    def get_mask_in_fov(structure: Structure) -> np.ndarray:
        return get_mask_array(structure.to_image(synthesis.planning_ct.image))[get_mask_array(synthesis.fov)]

    figures: Figures = {}
    for structure in structure_set.structures:
        cbct_mask = cbct_structures[structure.name].to_image(case.cbct.image)
        true_structure = replace_with_cbct_mask(structure, cbct_mask, synthesis.alignment.transform, synthesis.fov)
        true_mask = get_mask_in_fov(true_structure)
        figures[structure.name] = {
            mode: round(compute_dice(get_mask_in_fov(daily_structures.get(structure.name, structure)), true_mask), 3)
            for mode, daily_structures in structures_by_mode.items()
        }
    return figures


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            "losing-weight": partial(measure_course, 8.0),
            "stable": partial(measure_course, 0.0),
            "stomach": measure_stomach,
        },
    )
