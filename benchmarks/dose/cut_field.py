"""Beams that enter through a shoulder outside a 250 mm field of view, with simulated CBCTs and stale priors.

Each test patient of `head-neck` gets a spherical target at the level of the shoulders, an organ behind it, and two
beams from one side. The shoulders move by up to 15 mm. Doses are from the fast engine.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

import opentps_stfrue as stfrue
from benchmarks.dose import dosed_patients
from benchmarks.dose.decisions import draw_limits, get_goal_relations
from benchmarks.measure import Figures, run_benchmarks
from benchmarks.synthesis import starter_data
from opentps_stfrue.analysis.dvh_intervals import add_dvh_intervals
from opentps_stfrue.analysis.goals.assessment import assess_goal
from opentps_stfrue.analysis.goals.model import Goal
from opentps_stfrue.analysis.goals.verdict import Verdict
from opentps_stfrue.datasets.dataset import open_dataset
from opentps_stfrue.errors import EngineNotApplicableError
from opentps_stfrue.imaging.grid import get_array_view, get_spacing_zyx
from opentps_stfrue.imaging.image_io import read_image
from opentps_stfrue.imaging.sidecar import ScanSidecar
from opentps_stfrue.planning.beam_arrangement import RESEARCH_DOSE_GY
from opentps_stfrue.runtime.progress import RunContext
from opentps_stfrue.simulation.tissue_changes import TissueChanges
from opentps_stfrue.simulation.treatment_day import TreatmentDay, simulate_day
from opentps_stfrue.synthesis.bundle.storage import load_bundle
from opentps_stfrue.training.metrics.range_rays import RangeRays
from opentps_stfrue.workflow.research.dose_validation import load_or_make_plan, validate_scan
from opentps_stfrue.workflow.research.simulate import create_scan_rng, write_day
from opentps_stfrue.workflow.research.validation_images import TRUE_CT, synthesize_validation_scan
from tests import public_data

_FOV_DIAMETER_MM = 250.0
_MIN_SHOULDER_WIDTH_MM = 330.0
_HALF_LENGTH_MM = 50.0
_GANTRY_DEG = [80, 100]


def _simulate_shoulders(ct_path: Path) -> TreatmentDay | None:
    """Simulate the slices around the top of the shoulders, or return None if the CT has none."""
    ct = read_image(ct_path).image
    spacing_mm = get_spacing_zyx(ct)
    body = TissueChanges(get_array_view(ct), spacing_mm).body
    shoulder_slices = np.flatnonzero(body.any(axis=1).sum(axis=1) * spacing_mm[2] > _MIN_SHOULDER_WIDTH_MM)
    half_count = round(_HALF_LENGTH_MM / spacing_mm[0])
    if len(shoulder_slices) < half_count:
        return None
    central_z = max(int(shoulder_slices[-1]) - round(10 / spacing_mm[0]), half_count)
    slab = ct[:, :, central_z - half_count : central_z + half_count]
    day = simulate_day(slab, create_scan_rng(f"cut/{ct_path.parent.name}", 0), fov_diameter_mm=_FOV_DIAMETER_MM)
    planning_ct = day.images["pct"]
    central_z = planning_ct.GetDepth() // 2
    centre = np.array([central_z, *np.argwhere(get_array_view(planning_ct)[central_z] > -300).mean(axis=0)])
    for name, offset_mm, radius_mm in (("PTV", 35, 16), ("Distal", 0, 12)):
        day.structures[name] = starter_data.create_sphere(
            planning_ct, centre + (0, 0, offset_mm) / spacing_mm, radius_mm
        )
    return day


def _measure_patient(ct_path: Path, directory: Path, work_directory: Path) -> Figures:
    site = dosed_patients.create_site(work_directory)
    patient_directory = directory / ct_path.parent.name
    if not (patient_directory / "plan").exists():
        day = _simulate_shoulders(ct_path)
        if day is None:
            return {"excluded": "no shoulders"}
        write_day(day, patient_directory, ScanSidecar(site=starter_data.BODY_SITE))
        prescription = {"target": "PTV", "gantry_deg": _GANTRY_DEG, "dose_gy": RESEARCH_DOSE_GY}
        planning_files = (patient_directory / "pct.nii.gz", patient_directory / "structures")
        stfrue.make_plan(*planning_files, **prescription, site=site, out=patient_directory / "plan")
    dataset = open_dataset(directory)
    sample = dataset.load_sample(dataset.entries[0], with_guide=True)
    bundle = load_bundle("starter").select_site(starter_data.BODY_SITE)
    scan = synthesize_validation_scan(bundle, dataset.entries[0], sample)
    calibration = bundle.card.calibration
    rays = RangeRays.from_sample(sample, scan.estimate, crosses_outside_fov=True)
    figures = rays.compute_outside_scores(calibration.range_factor, calibration.outside_fov.range_factor)
    undeformed = replace(
        scan.estimate, hu=np.where(sample.get_mask("fov"), scan.estimate.hu, sample.get_hu("planning"))
    )
    undeformed_scores = RangeRays.from_sample(sample, undeformed, crosses_outside_fov=True).compute_outside_scores(0, 0)
    figures["undeformed_ray_error_mm"] = undeformed_scores["outside_ray_error_mm"]
    options = dosed_patients.create_validation_options(site)
    try:
        validation, daily_doses = validate_scan(*load_or_make_plan(scan, options, RunContext()), options, RunContext())
    except EngineNotApplicableError:
        return figures | {"excluded": "beyond the fast engine's limits"}

    comparison = add_dvh_intervals(validation.comparison, validation.dose_factors)
    rng = np.random.default_rng(0)
    is_assessed, is_covered, is_right, is_wrong = [], [], [], []
    for structure in comparison.structures:
        true_dose = daily_doses.doses[TRUE_CT]
        true_structure = structure.daily_structure.intersect(true_dose.body)
        for metric, relation in get_goal_relations(structure.name == "PTV", comparison.high_dose_gy).items():
            result = structure.metrics[metric.name]
            true_value = true_dose.compute_metrics(true_structure, [metric])[1][0]
            is_assessed.append(not result.unassessable_reason)
            if is_assessed[-1]:
                is_covered.append(result.interval_low - 1e-6 <= true_value <= result.interval_high + 1e-6)
            for limit in draw_limits(true_value, comparison.high_dose_gy if metric.is_dose else 100, rng):
                goal = Goal(structure.name, metric, relation, limit, "")
                verdict = assess_goal(goal, result.interval_low, result.interval_high)
                is_decided = is_assessed[-1] and verdict in (Verdict.MET, Verdict.NOT_MET)
                is_right.append(is_decided and (verdict == Verdict.MET) == goal.is_satisfied_by(true_value))
                is_wrong.append(is_decided and not is_right[-1])
    flags = {
        "assessed": is_assessed,
        "dvh_coverage": is_covered,
        "right_verdicts": is_right,
        "wrong_verdicts": is_wrong,
    }
    return figures | {name: float(np.mean(values)) for name, values in flags.items() if values}


def measure_cut_field(work_directory: Path, small: bool) -> Figures:
    """Return the mean of each figure over the patients, and the reasons for which some have no dose."""
    patients = []
    for ct_path in list(public_data.list_cts("head-neck", "test").values())[: 1 if small else None]:
        path = work_directory / f"{ct_path.parent.name}.json"
        if not path.exists():
            path.write_text(json.dumps(_measure_patient(ct_path, path.with_suffix(""), work_directory)))
        patients.append(json.loads(path.read_bytes()))
    names = dict.fromkeys(name for patient in patients for name in patient if name != "excluded")
    means = {name: round(float(np.nanmean([patient.get(name, np.nan) for patient in patients])), 3) for name in names}
    return means | {"excluded": [patient["excluded"] for patient in patients if "excluded" in patient]}


if __name__ == "__main__":
    run_benchmarks(__doc__, {"cut-field": measure_cut_field})
