"""The cases on which the engines are compared with MCsquare, whose reference doses are stored once calculated."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from benchmarks.dose.check import make_pancreas_plan
from benchmarks.dose.commands import run_dose_command
from benchmarks.dose.small_inputs import prepare_small_neck
from benchmarks.dose.water import write_plan03_phantom
from opentps_stfrue.dicom.readers.ct_series import read_scan
from opentps_stfrue.dicom.readers.rt_ion_plan import read_plan
from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.engines.pencil_beam.commissioning import commission_model, list_shifter_keys
from opentps_stfrue.dose.engines.pencil_beam.model import PencilBeamModel
from opentps_stfrue.dose.grid import crop_to_beams, downsample_ct
from opentps_stfrue.imaging.grid import create_image_like, get_array_view, indices_to_points, resample_image
from opentps_stfrue.imaging.image_io import read_image, write_image
from opentps_stfrue.opentps_adapter.machine_reader import load_machine
from opentps_stfrue.opentps_adapter.mcsquare.runner import simulate_dose, simulate_scenarios
from opentps_stfrue.pipeline.inputs.loading import load_structures
from opentps_stfrue.treatment.machine import Machine
from opentps_stfrue.treatment.plan import Layer, Plan
from tests import public_data
from tests.builders.image_space_cbct import change_weight

SETUP_SHIFT = sitk.TranslationTransform(3, [3 / np.sqrt(3)] * 3)
"""A shift of 3 mm that is parallel to no beam."""

_WEIGHT_LOSS_MM = 4.0
_MIN_RUN_PRIMARIES = 240_000
_MAX_RUN_PRIMARIES = 3e7
_SMALL_PRIMARIES = 24_000
_SMALL_TARGET_RADIUS_MM = 12.0
_DENTAL_METAL_HU = 2800

_FAST_ENGINE = ("--engine", "fast")
_RANGE_SHIFTER = ("--range-shifter", "RS_5CM")
_HEAD_NECK_PLAN_OPTIONS = {
    "pt_3": ("--gantry", "60,180,300", *_RANGE_SHIFTER, "--engine", "mcsquare"),
    "pt_21": ("--gantry", "50,310", *_RANGE_SHIFTER, *_FAST_ENGINE),
    "pt_131": ("--gantry", "0,110,250", *_RANGE_SHIFTER, *_FAST_ENGINE),
    "pt_238": ("--gantry", "90,270", *_FAST_ENGINE),
    "pt_288": ("--gantry", "30,140", *_RANGE_SHIFTER, *_FAST_ENGINE),
}
"""The first test patient, and the four whose PTV70 has the fewest voxels, because MCsquare's time grows with those."""


@cache
def load_dcpt_machine() -> Machine:
    return load_machine(public_data.BEAM_MODEL, "generic")


def load_pencil_beam_model(machine: Machine, plan: Plan) -> PencilBeamModel:
    """Return the fast engine's model, with kernels for the range shifters of `plan`."""
    return commission_model(machine, list_shifter_keys(plan), simulate_scenarios)


@dataclass(frozen=True)
class ReferenceCase:
    """A plan on three anatomies: `planning`, `weight loss` and `shift`. `directory` stores their CTs and doses."""

    directory: Path
    ct: sitk.Image
    plan: Plan
    target: sitk.Image | None
    prescription_gy: float
    machine: Machine = field(default_factory=load_dcpt_machine)

    def load_cts(self) -> dict[str, sitk.Image]:
        """Return the CT of each anatomy, on the dose grid of a check."""
        paths = {anatomy: self.directory / f"{anatomy}.mha" for anatomy in ("planning", "weight loss", "shift")}
        if not all(path.exists() for path in paths.values()):
            machine = self.machine
            weight_loss_ct = change_weight(self.ct, _WEIGHT_LOSS_MM, np.random.default_rng(0))
            shifted_ct = resample_image(self.ct, self.ct, None, SETUP_SHIFT)
            coarse_cts = [downsample_ct(ct, machine.get_hu_table()) for ct in (self.ct, weight_loss_ct, shifted_ct)]
            cropped_cts = crop_to_beams(coarse_cts, self.plan, machine.source_axis_distances_mm)
            for path, ct in zip(paths.values(), cropped_cts, strict=True):
                sitk.WriteImage(ct, path)
        return {anatomy: sitk.ReadImage(path) for anatomy, path in paths.items()}

    def calculate_reference(self, anatomy: str, max_noise: float, small: bool) -> DoseDistribution:
        """Return MCsquare's dose, after adding runs until its relative noise is under `max_noise`, unless `small`."""
        dose = self._load_dose(anatomy)
        if small:
            return dose or self.add_run(anatomy, _SMALL_PRIMARIES)
        while dose is None or dose.relative_noise >= max_noise:
            missing_primaries = dose.primaries * (1.02 * (dose.relative_noise / max_noise) ** 2 - 1) if dose else 0
            self.add_run(anatomy, int(np.clip(missing_primaries, _MIN_RUN_PRIMARIES, _MAX_RUN_PRIMARIES)))
            dose = self._load_dose(anatomy)
        return dose

    def add_run(self, anatomy: str, primaries: int) -> DoseDistribution:
        """Simulate `primaries` with new seeds, add them to the stored dose, and return the new run's dose alone."""
        stored_dose = self._load_dose(anatomy)
        stored_primaries = stored_dose.primaries if stored_dose else 0
        rng = np.random.default_rng([stored_primaries, len(anatomy)])
        new_dose = simulate_dose(self.load_cts()[anatomy], self.plan, self.machine, primaries, rng)
        total_primaries = stored_primaries + primaries
        batches = new_dose.batches
        if stored_dose:
            batches = (stored_dose.batches * stored_primaries + batches * primaries) / total_primaries
        partial_path = self.directory / f"{anatomy}.part.npz"
        np.savez(partial_path, batches=batches, primaries=total_primaries)
        partial_path.rename(self.directory / f"{anatomy}.npz")
        return new_dose

    def _load_dose(self, anatomy: str) -> DoseDistribution | None:
        path = self.directory / f"{anatomy}.npz"
        if not path.exists():
            return None
        with np.load(path) as arrays:
            return DoseDistribution(arrays["batches"], self.load_cts()[anatomy], int(arrays["primaries"]))

    def get_target_mask(self, planning_dose: DoseDistribution) -> sitk.Image:
        """Return the target on the grid of `ct` or, if the plan has none, the tissue within its 90% isodose."""
        if self.target is not None:
            return self.target
        return resample_image(create_image_like(planning_dose.find_high_dose_region(0.9), planning_dose.ct), self.ct)


def _read_case(
    directory: Path, ct: Path, plan: Path, prescription_gy: float, structures: Path | None = None, target_name: str = ""
) -> ReferenceCase:
    scan = read_scan(ct)
    target = load_structures(structures, scan).get_structure(target_name).to_image(scan.image) if structures else None
    resolved_plan = load_dcpt_machine().resolve_plan(read_plan(plan))
    return ReferenceCase(directory, scan.image, resolved_plan, target, prescription_gy)


def _create_water_case(directory: Path, small: bool) -> ReferenceCase:
    """Return the central 40 × 40 mm of `plan03`. So small a field lacks much of its halo."""
    case = _read_case(directory, *write_plan03_phantom(directory), 2.0)

    def crop_layer(layer: Layer) -> Layer:
        is_central = np.abs(layer.spots_mm).max(axis=1) <= 20
        return replace(layer, spots_mm=layer.spots_mm[is_central], mu=layer.mu[is_central])

    beams = tuple(replace(beam, layers=tuple(map(crop_layer, beam.layers))) for beam in case.plan.beams)
    return replace(case, plan=replace(case.plan, beams=beams))


def _create_head_case(directory: Path, small: bool) -> ReferenceCase:
    source = public_data.unpack_dataset("proton-head")
    return _read_case(directory, source, next(source.glob("RN*")), 8.64)


def _create_pancreas_case(directory: Path, small: bool) -> ReferenceCase:
    source = public_data.unpack_dataset("pancreas")
    make_pancreas_plan(directory / "plan", small=False)
    plan = directory / "plan" / "plan.dcm"
    return _read_case(directory, source / "planning-ct", plan, 50, source / "planning-ct-structures.dcm", "ROI")


def _create_planned_case(
    directory: Path, ct: Path, structures: Path, target_name: str, plan_options: tuple[str, ...], small: bool
) -> ReferenceCase:
    inputs = ("--ct", ct, "--structures", structures)
    prescription = ("--target", target_name, "--dose", 70, "--fractions", 35)
    run_dose_command("plan", directory / "plan", *inputs, *prescription, *plan_options, small=small)
    return _read_case(directory, ct, directory / "plan" / "plan.dcm", 70, structures, target_name)


def _create_head_neck_case(patient: str, directory: Path, small: bool) -> ReferenceCase:
    """Return the case of `patient`. A `small` case has that patient's beams on the small neck."""
    source = prepare_small_neck(directory.parent).parent if small else public_data.unpack_dataset("head-neck") / patient
    plan_options = _HEAD_NECK_PLAN_OPTIONS[patient]
    return _create_planned_case(directory, source / "ct.nii.gz", source / "structures", "PTV70", plan_options, small)


def _create_thorax_case(directory: Path, small: bool) -> ReferenceCase:
    """Return a sphere of 44 mm diameter at the right hilum, treated through the lung."""
    ct_path = public_data.list_trunk_cts()["trunk/thorax"]
    ct = read_scan(ct_path).image
    centre_mm = indices_to_points(ct, np.array([56, 150, 98]))
    return _create_sphere_case(directory, ct_path, centre_mm, 22, ("--gantry", "270,220", *_FAST_ENGINE), small)


def _create_sphere_case(
    directory: Path, ct_path: Path, centre_mm: np.ndarray, radius_mm: float, plan_options: tuple[str, ...], small: bool
) -> ReferenceCase:
    structures = directory / "structures"
    if not (structures / "PTV.nii.gz").exists():
        ct = read_scan(ct_path).image
        points_mm = indices_to_points(ct, np.moveaxis(np.indices(get_array_view(ct).shape), 0, -1))
        structures.mkdir(exist_ok=True)
        sphere = np.linalg.norm(points_mm - centre_mm, axis=-1) < radius_mm
        write_image(create_image_like(sphere, ct), structures / "PTV.nii.gz")
    return _create_planned_case(directory, ct_path, structures, "PTV", plan_options, small)


def _find_centroid_mm(mask: sitk.Image) -> np.ndarray:
    return indices_to_points(mask, np.argwhere(get_array_view(mask)).mean(axis=0))


def _create_dental_case(patient: str, directory: Path, small: bool) -> ReferenceCase:
    """Return a sphere 30 mm behind the dental metal of a `neck` patient, treated through that metal."""
    ct_path = public_data.unpack_dataset("neck") / patient / "ct.nii"
    centre_mm = _find_centroid_mm(read_scan(ct_path).image > _DENTAL_METAL_HU) + np.array([0, 30, 0])
    plan_options = ("--gantry", "35,325", *_RANGE_SHIFTER)
    return _create_sphere_case(directory, ct_path, centre_mm, _SMALL_TARGET_RADIUS_MM, plan_options, small)


def _create_lung_case(patient: str, lung: str, gantry: str, directory: Path, small: bool) -> ReferenceCase:
    """Return a sphere at the centroid of one lung of a `thorax` patient."""
    source = public_data.unpack_dataset("thorax") / patient
    centre_mm = _find_centroid_mm(read_image(source / "structures" / f"{lung}.nii.gz").image > 0)
    plan_options = ("--gantry", gantry, *_RANGE_SHIFTER)
    return _create_sphere_case(directory, source / "ct.nii", centre_mm, _SMALL_TARGET_RADIUS_MM, plan_options, small)


def _create_small_pancreas_case(directory: Path, small: bool) -> ReferenceCase:
    """Return a sphere at the centroid of the structure `ROI`."""
    source = public_data.unpack_dataset("pancreas")
    scan = read_scan(source / "planning-ct")
    roi = load_structures(source / "planning-ct-structures.dcm", scan).get_structure("ROI").to_image(scan.image)
    arguments = (_find_centroid_mm(roi), _SMALL_TARGET_RADIUS_MM, ("--gantry", "0,180"), small)
    return _create_sphere_case(directory, source / "planning-ct", *arguments)


CASE_BUILDERS: dict[str, Callable[[Path, bool], ReferenceCase]] = {
    "water": _create_water_case,
    "head": _create_head_case,
    "pancreas": _create_pancreas_case,
    **{patient: partial(_create_head_neck_case, patient) for patient in _HEAD_NECK_PLAN_OPTIONS},
    "thorax": _create_thorax_case,
}
"""The cases of the fast engine."""

SMALL_TARGET_CASE_BUILDERS: dict[str, Callable[[Path, bool], ReferenceCase]] = {
    "pancreas-sphere": _create_small_pancreas_case,
    "dental-1": partial(_create_dental_case, "0522c0519"),
    "dental-2": partial(_create_dental_case, "0522c0773"),
    "lung-1": partial(_create_lung_case, "LCTSC-Test-S1-102", "Lung_R", "270,200"),
    "lung-2": partial(_create_lung_case, "LCTSC-Test-S2-102", "Lung_L", "90,20"),
    "lung-3": partial(_create_lung_case, "LCTSC-Test-S3-102", "Lung_R", "0,180"),
}
"""The further cases of the Monte Carlo engine. Their small targets save MCsquare hours."""


def open_case(name: str, work_directory: Path, small: bool) -> ReferenceCase:
    """Return the case `name`, whose files all benchmarks share beside their work directories.

    `small` runs have files of their own, so that they do not change the seeds of the full runs.
    """
    directory = work_directory.parent / ("references-small" if small else "references") / name
    directory.mkdir(parents=True, exist_ok=True)
    return (CASE_BUILDERS | SMALL_TARGET_CASE_BUILDERS)[name](directory, small)
