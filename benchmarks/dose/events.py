"""Verdicts on treatment days with a known truth: simulated CBCTs, stale priors, the starter and the fast engine.

Each day is one default `check`, and is stored once it is measured. Goals are drawn as in `benchmarks.dose.decisions`,
with limits within 10% of the truth. Few of those fail by 10%, so as many again are drawn around the planning value.
A goal's margin is the distance of the truth from its limit, as a fraction of the prescription or of the volume.
It is negative if the goal truly fails.
"""

import json
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import opentps_stfrue as stfrue
from benchmarks.dose import dosed_patients
from benchmarks.dose.decisions import draw_limits, get_goal_relations
from benchmarks.dose.dosed_patients import SHARED_DIRECTORY
from benchmarks.dose.event_days import EVENTS, Event, PlannedPatient, make_images
from benchmarks.dose.small_inputs import prepare_small_neck
from benchmarks.measure import Figures, run_benchmarks
from benchmarks.synthesis import starter_data
from opentps_stfrue.analysis.dvh import DOSE_UNIT, MEAN_DOSE_METRIC, DvhMetric
from opentps_stfrue.analysis.goals.assessment import assess_goal
from opentps_stfrue.analysis.goals.model import Goal
from opentps_stfrue.analysis.goals.verdict import Verdict
from opentps_stfrue.imaging.arrays import AIR_HU, find_bounding_box
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.imaging.grid import (
    crop_image,
    get_array_view,
    get_spacing_zyx,
    indices_to_points,
    points_to_indices,
)
from opentps_stfrue.imaging.image_io import read_image
from opentps_stfrue.imaging.registration.transforms import create_rigid_transform
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.imaging.structures.model import Structure
from opentps_stfrue.imaging.structures.rigid_propagation import DailyAnatomy
from opentps_stfrue.pipeline.daily_doses import COMPARED_ROLES, DailyImages, calculate_daily_doses
from opentps_stfrue.pipeline.density_overrides import segment_body_image
from opentps_stfrue.pipeline.inputs.loading import load_plan, load_structures
from opentps_stfrue.planning.beam_arrangement import RESEARCH_DOSE_GY
from opentps_stfrue.results.course_schema import CourseStatus
from opentps_stfrue.results.course_trend import ScanResult
from opentps_stfrue.results.record import Record
from opentps_stfrue.runtime.memory import tune_memory
from opentps_stfrue.runtime.progress import RunContext
from opentps_stfrue.settings.site_file import Site
from opentps_stfrue.simulation.treatment_day import SIMULATED_SCANNER_NAME, remove_ct_noise
from opentps_stfrue.treatment.plan import Plan
from opentps_stfrue.workflow.check import CheckResult
from tests import public_data

type GoalRelations = dict[str, dict[DvhMetric, str]]
"""The relation of each goal, by structure name and metric."""

SMALL_EVENT_NAMES = ("nothing", "shift x 20 mm", "bolus added")

_NECK_COUNT = 6
_DAY_COUNTS_BY_KIND = {"shift": 3, "rotation": 2, "field": 2}
_WORST_CASE_INTERVAL = 5
"""A worst case costs 37 further doses, so only every fifth day has that goal."""

_PADDING_MM = 76.0
"""The air that is added around each CT, to hold an arm or a couch."""

_CLEAR_MARGIN = 0.02
_GROSS_MARGIN = 0.10
_MAX_UNVERIFIED_MU_FRACTION = 0.05


@dataclass(frozen=True)
class Subject:
    """A patient with a research plan. `structures` are on the grid of `patient.ct`, with the target first."""

    name: str
    body_site: str
    patient: PlannedPatient
    plan: Plan
    structures: Sequence[Structure]


def load_subject(ct_path: Path, body_site: str, work_directory: Path) -> Subject | None:
    """Return the planning CT, structures and research plan of a patient, or None if there is no target to plan for."""
    directory = dosed_patients.make_planned_patient(ct_path, work_directory, body_site)
    if directory is None:
        return None
    ct = remove_ct_noise(read_image(directory / "pct.nii.gz").image)
    padding = [round(_PADDING_MM / ct.GetSpacing()[0])] * 2 + [0]
    scan = Scan(sitk.ConstantPad(ct, padding, padding, AIR_HU), str(ct_path))
    structure_set = load_structures(directory / "structures", scan)
    structures = sorted(structure_set.structures, key=lambda structure: not structure.is_target)
    plan = load_plan(directory / "plan.dcm", scan)
    target_mm = indices_to_points(scan.image, structures[0].get_indices().mean(axis=0))
    vertebra_pitch_mm = 17.0 if body_site == starter_data.BODY_SITE else 32.0
    patient = PlannedPatient(scan.image, target_mm, plan.beams[1].compute_axes()[2], vertebra_pitch_mm)
    return Subject(ct_path.parent.name, body_site, patient, plan, structures)


def _get_kind(event_name: str) -> str:
    return event_name.split()[0]


def select_events(patient_index: int) -> list[str]:
    """Return events of every kind for a patient. The variants of a kind rotate, so that six patients cover them all."""
    names_by_kind = defaultdict(list)
    for name in EVENTS:
        names_by_kind[_get_kind(name)].append(name)
    selected_names = []
    for kind, names in names_by_kind.items():
        day_count = _DAY_COUNTS_BY_KIND.get(kind, 1)
        selected_names += [names[(patient_index * day_count + offset) % len(names)] for offset in range(day_count)]
    return selected_names


def measure_day(subject: Subject, event_name: str, has_worst_case: bool, site: Site) -> Figures:
    """Check one day, and calculate its truth. A refused check gives a day on which nothing is assessed."""
    rng = np.random.default_rng(zlib.crc32(f"{subject.name} {event_name}".encode()))
    event = EVENTS[event_name](subject.patient, rng)
    images = make_images(subject.patient, event, rng)
    goal_relations = {
        structure.name: {
            metric: relation
            for metric, relation in get_goal_relations(structure.is_target, RESEARCH_DOSE_GY).items()
            if has_worst_case or not metric.worst_case
        }
        for structure in subject.structures
    }
    day: Figures = {
        "patient": subject.name,
        "event": event_name,
        "is_neck": subject.body_site == starter_data.BODY_SITE,
    }
    try:
        true_values = _calculate_true_values(subject, event, images["true"], goal_relations, site)
    except stfrue.InputError as error:
        return day | {"without_truth": str(error).partition(": ")[2]}
    rows = [
        {"structure": structure_name, "metric": metric.name, "unit": metric.unit, "relation": relation}
        | {"truth": true_values[structure_name, metric], "verdict": Verdict.NOT_ASSESSABLE}
        for structure_name, relations in goal_relations.items()
        for metric, relation in relations.items()
        if np.isfinite(true_values[structure_name, metric])
    ]
    try:
        result = _run_check(subject, event, images, goal_relations, site)
        if event_name == "nothing":
            fixed_d95_gy = _run_check(subject, event, images, {}, site, contours="fixed").record["targets"][0]["sct"]
            day["d95_change_by_moving"] = result.record["targets"][0]["sct"] / fixed_d95_gy - 1
    except stfrue.InputError as error:
        return day | {"refusal": str(error).partition(": ")[2], "beams_in_fov": True, "rows": rows}
    goal_sections = {(section["structure"], section["metric"]): section for section in result.record["goals"]}
    for row in rows:
        key = row["structure"], row["metric"]
        row |= {"verdict": result.answer.metric_verdicts[key], "goal": goal_sections[key]}
    target = subject.structures[0]
    points_mm = indices_to_points(subject.patient.ct, target.get_indices())
    shift_error_mm = result.record["structures"][target.name]["shift_mm"] - (event.move_points(points_mm) - points_mm)
    return day | {
        "beams_in_fov": all(
            max(beam.outside_fov_mu_fraction, beam.unscanned_mu_fraction) <= _MAX_UNVERIFIED_MU_FRACTION
            for beam in result.beams
        ),
        "target_position_error_mm": float(np.linalg.norm(shift_error_mm.mean(axis=0))),
        "outside_domain": result.record["model"]["outside_domain"],
        "rows": rows,
        "record": result.record,
    }


def _format_goal(structure_name: str, metric: DvhMetric, relation: str) -> str:
    """Return a line of a goals file. Its limit is arbitrary, because only the metric's interval is used."""
    line = f"{structure_name}, {replace(metric, worst_case=None).name} {relation} 1 {'Gy' if metric.is_dose else '%'}"
    return f"{line}, worst-case" if metric.worst_case else line


def _run_check(
    subject: Subject,
    event: Event,
    images: dict[str, sitk.Image],
    goal_relations: GoalRelations,
    site: Site,
    contours: str | None = None,
) -> CheckResult:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        (directory / "structures").mkdir()
        box = find_bounding_box(get_array_view(images["cbct"]) > -600, 40 / get_spacing_zyx(images["cbct"]))
        images_by_stem = {"pct": images["pct"], "cbct": crop_image(images["cbct"], (slice(None), *box[1:]))}
        for structure in subject.structures:
            images_by_stem[f"structures/{structure.name}"] = structure.to_image(images["pct"])
        for stem, image in images_by_stem.items():
            sitk.WriteImage(image, directory / f"{stem}.nii")
        (directory / "scan.toml").write_text(
            f'scanner = "{SIMULATED_SCANNER_NAME}"\nprotocol = "standard"\n'
            f'site = "{subject.body_site}"\nsimulated = true\n'
        )
        goal_lines = [
            _format_goal(structure_name, metric, relation)
            for structure_name, relations in goal_relations.items()
            for metric, relation in relations.items()
        ]
        (directory / "goals.txt").write_text("\n".join(goal_lines))
        match = np.linalg.inv(event.motion) if event.is_match_error else np.eye(4)
        sitk.WriteTransform(create_rigid_transform(match), directory / "match.tfm")
        return stfrue.check(
            directory / "cbct.nii",
            directory / "pct.nii",
            # The plan was optimised without any matter that its planning CT now has, so its stated dose is invalid.
            replace(subject.plan, stated_dose=None) if np.any(event.planning_matter_hu > AIR_HU) else subject.plan,
            directory / "structures",
            site=site,
            reg=directory / "match.tfm",
            goals=directory / "goals.txt" if goal_lines else None,
            contours=contours,
        )


def _calculate_true_values(
    subject: Subject, event: Event, true_ct: sitk.Image, goal_relations: GoalRelations, site: Site
) -> dict[tuple[str, DvhMetric], float]:
    """Calculate the dose on the true CT, and its metrics at the true positions of the structures."""
    scan = Scan(true_ct, "the true CT")
    run = RunContext()
    setup = dosed_patients.load_site_setup(replace(subject.plan, stated_dose=None), scan, site, run)
    body = segment_body_image(scan)
    all_metrics = [metric for relations in goal_relations.values() for metric in relations]
    # The true CT takes the role of the sCT. Worst cases also need a planning CT.
    roles = COMPARED_ROLES if any(metric.worst_case for metric in all_metrics) else (CtRole.SCT,)
    anatomy = DailyAnatomy(true_ct, body, true_ct, np.eye(4), true_ct, body, body)
    images = DailyImages(dict.fromkeys(roles, true_ct), dict.fromkeys(roles, body), anatomy, doubtful_regions=())
    dose = calculate_daily_doses(images, setup, (), all_metrics, run, (CtRole.SCT,)).doses[CtRole.SCT]
    true_values = {}
    for structure in subject.structures:
        daily_mm = event.move_points(indices_to_points(true_ct, structure.get_indices()))
        daily_structure = structure.copy_with_indices(points_to_indices(true_ct, daily_mm), true_ct).intersect(body)
        metrics = list(goal_relations[structure.name])
        values = dose.compute_metrics(daily_structure, metrics)[1].tolist()
        true_values |= {(structure.name, metric): value for metric, value in zip(metrics, values, strict=True)}
    return true_values


def _assess_random_goals(day: Figures, centred_on: str) -> Iterator[Figures]:
    """Draw goals around each metric's `truth` or `planning` value, and assess them as the check does."""
    rng = np.random.default_rng(zlib.crc32(f"{day['patient']} {day['event']} {centred_on}".encode()))
    for row in day["rows"]:
        goal_section = row.get("goal", {})
        scale = RESEARCH_DOSE_GY if row["unit"] == DOSE_UNIT else 100
        centre = row["truth"] if centred_on == "truth" else goal_section.get("planning") or 0
        interval = np.array([goal_section.get("interval_low"), goal_section.get("interval_high")], float)
        for limit in draw_limits(centre, scale, rng):
            goal = Goal(row["structure"], MEAN_DOSE_METRIC, row["relation"], limit, "")
            interval_verdict = assess_goal(goal, *interval)
            yield {
                "margin": abs(row["truth"] - limit) / scale * (1 if goal.is_satisfied_by(row["truth"]) else -1),
                "verdict": row["verdict"] or interval_verdict,
                "interval_verdict": interval_verdict,
                "is_stable": "record" in day and _is_course_stable(day["record"], goal_section, goal),
            }


def _is_course_stable(record: Record, goal_section: Figures, goal: Goal) -> bool:
    """Return whether the scan of `record` is stable in a course whose only goal is `goal`."""
    planning_value, sct_value = np.array([goal_section["planning"], goal_section["sct"]], float)
    goal_section = goal_section | {
        "limit": goal.limit,
        "planning_passes": bool(goal.is_satisfied_by(planning_value)),
        "estimate_passes": bool(goal.is_satisfied_by(sct_value)),
    }
    unassessable_reason = goal_section["not_assessable"]
    reasons = {"not assessable": [unassessable_reason] if unassessable_reason else [], "uncalibrated": []}
    scan = ScanResult("", None, "", record=record | {"goals": [goal_section], "reasons": reasons})
    return scan.status == CourseStatus.STABLE


def _compute_percent(flags: Sequence[bool]) -> float | None:
    return round(100 * float(np.mean(flags)), 2) if flags else None


def _compute_right_verdict_percent(goals: Sequence[Figures]) -> float | None:
    return _compute_percent(
        [goal["verdict"] == (Verdict.MET if goal["margin"] > 0 else Verdict.NOT_MET) for goal in goals]
    )


def summarise_days(days: Sequence[Figures]) -> Figures:
    """Return the error rates over all days, and the rates of answers in the starter's domain."""
    scored_days = [day for day in days if "rows" in day]
    goals_by_day = [(day, list(_assess_random_goals(day, "truth"))) for day in scored_days]
    goals = [goal for _, day_goals in goals_by_day for goal in day_goals]
    failing_goals = [goal for goal in goals if goal["margin"] < -_CLEAR_MARGIN]
    holding_goals = [goal for goal in goals if goal["margin"] > _CLEAR_MARGIN]
    planning_goals = [goal for day in scored_days for goal in _assess_random_goals(day, "planning")]
    gross_failures = [goal for goal in goals + planning_goals if goal["margin"] < -_GROSS_MARGIN]
    neck_goals = [
        goal | {"is_in_domain": not day.get("outside_domain")}
        for day, day_goals in goals_by_day
        if day["is_neck"] and day["beams_in_fov"]
        for goal in day_goals
        if abs(goal["margin"]) > _CLEAR_MARGIN
    ]
    in_domain_goals = [goal for goal in neck_goals if goal["is_in_domain"]]
    is_covered = [
        row["goal"]["interval_low"] - 1e-6 <= row["truth"] <= row["goal"]["interval_high"] + 1e-6
        for day in scored_days
        for row in day["rows"]
        if row.get("goal", {}).get("interval_low") is not None
    ]
    return {
        "days": len(days),
        "refused": sum("refusal" in day for day in days),
        "without_truth": len(days) - len(scored_days),
        "goals": len(goals),
        "failing_called_met_percent": _compute_percent([goal["verdict"] == Verdict.MET for goal in failing_goals]),
        "holding_called_not_met_percent": _compute_percent(
            [goal["verdict"] == Verdict.NOT_MET for goal in holding_goals]
        ),
        "failing_called_met_by_any_interval_percent": _compute_percent(
            [goal["interval_verdict"] == Verdict.MET for goal in failing_goals]
        ),
        "gross_failures": len(gross_failures),
        "gross_failures_called_met": sum(goal["verdict"] == Verdict.MET for goal in gross_failures),
        "gross_failures_in_a_stable_course": sum(goal["is_stable"] for goal in gross_failures),
        "in_domain_goals": len(in_domain_goals),
        "right_verdict_percent": _compute_right_verdict_percent(in_domain_goals),
        "right_verdict_on_all_necks_percent": _compute_right_verdict_percent(neck_goals),
        "assessed_percent": _compute_percent([goal["verdict"] != Verdict.NOT_ASSESSABLE for goal in in_domain_goals]),
        "covered_percent": _compute_percent(is_covered),
        "largest_d95_change_by_moving_percent": max(
            (round(100 * abs(day["d95_change_by_moving"]), 2) for day in days if "d95_change_by_moving" in day),
            default=None,
        ),
        "largest_target_position_error_mm": max(
            (round(day["target_position_error_mm"], 1) for day in days if "record" in day), default=None
        ),
    }


def measure_days(
    subject: Subject, event_names: Sequence[str], site: Site, work_directory: Path, worst_case_offset: int | None
) -> list[Figures]:
    """Measure the days that `work_directory` does not hold yet. Without `worst_case_offset`, none has a worst case."""
    days = []
    for index, event_name in enumerate(event_names):
        path = work_directory / f"{subject.name} {event_name}.json"
        if not path.exists():
            has_worst_case = worst_case_offset is not None and (index + worst_case_offset) % _WORST_CASE_INTERVAL == 0
            partial_path = path.with_suffix(".part")
            partial_path.write_text(json.dumps(measure_day(subject, event_name, has_worst_case, site)))
            partial_path.rename(path)
        days.append(json.loads(path.read_bytes()))
    return days


def _list_patients() -> list[tuple[Path, str]]:
    """Return the CT and body site of the six test patients whose plans have the fewest spots, and of the abdomen."""
    spot_counts = {}
    for ct_path in public_data.list_cts("head-neck", "test").values():
        subject = load_subject(ct_path, starter_data.BODY_SITE, SHARED_DIRECTORY)
        if subject:
            spot_counts[ct_path] = subject.plan.spot_count
    necks = [(ct_path, starter_data.BODY_SITE) for ct_path in sorted(spot_counts, key=spot_counts.get)[:_NECK_COUNT]]
    return [*necks, (dosed_patients.write_abdomen(SHARED_DIRECTORY), "abdomen")]


def _measure_listed_patient(work_directory: Path, patient_index: int, patient: tuple[Path, str]) -> list[Figures]:
    tune_memory()
    subject = load_subject(*patient, SHARED_DIRECTORY)
    site = dosed_patients.create_site()
    return measure_days(subject, select_events(patient_index), site, work_directory, patient_index)


def measure_events(work_directory: Path, small: bool) -> Figures:
    """Summarise all days, and those of each kind of event. A `small` run has `SMALL_EVENT_NAMES` on one patient."""
    if small:
        subject = load_subject(prepare_small_neck(work_directory), starter_data.BODY_SITE, work_directory)
        site = dosed_patients.create_site(work_directory)
        days = measure_days(subject, SMALL_EVENT_NAMES, site, work_directory, None)
    else:
        patients = _list_patients()
        with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
            days_by_patient = pool.map(partial(_measure_listed_patient, work_directory), range(len(patients)), patients)
            days = [day for patient_days in days_by_patient for day in patient_days]
    days_by_kind = defaultdict(list)
    for day in days:
        days_by_kind[_get_kind(day["event"])].append(day)
    summaries_by_kind = {kind: summarise_days(kind_days) for kind, kind_days in days_by_kind.items()}
    return summarise_days(days) | {"by_kind": summaries_by_kind}


if __name__ == "__main__":
    run_benchmarks(__doc__, {"events": measure_events})
