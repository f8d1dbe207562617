"""The starter's calibration and test scans with structures, research plans and doses. Each is stored once made."""

import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from benchmarks.synthesis import starter_data
from opentps_stfrue.conformal.scale_factors import FactorScore
from opentps_stfrue.datasets.dataset import ScanDataset
from opentps_stfrue.datasets.entry import DatasetEntry
from opentps_stfrue.dicom.writers.rt_ion_plan import write_plan
from opentps_stfrue.errors import EngineNotApplicableError
from opentps_stfrue.imaging.field_of_view import find_field_of_view
from opentps_stfrue.imaging.grid import create_image_like, get_array_view, get_mask_array, indices_to_points
from opentps_stfrue.imaging.image_io import read_image
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.opentps_adapter.machine_reader import load_machine
from opentps_stfrue.opentps_adapter.mcsquare.executable import SHIPPED_MCSQUARE_DIRECTORY
from opentps_stfrue.pipeline.density_overrides import segment_body_image
from opentps_stfrue.pipeline.dose_recalculation import DoseCalculationSetup, load_dose_setup
from opentps_stfrue.pipeline.inputs.loading import load_plan, load_structures
from opentps_stfrue.results.images import write_images
from opentps_stfrue.runtime.progress import RunContext
from opentps_stfrue.settings.site_file import Site
from opentps_stfrue.synthesis.bundle.storage import load_bundle
from opentps_stfrue.training.metrics.range_rays import RangeRays
from opentps_stfrue.treatment.machine import Machine
from opentps_stfrue.treatment.plan import Plan
from opentps_stfrue.workflow.research.dose_options import DoseValidationOptions
from opentps_stfrue.workflow.research.dose_validation import (
    DoseValidation,
    compute_gamma_against_truth,
    validate_scan,
)
from opentps_stfrue.workflow.research.research_plan import make_research_plan
from opentps_stfrue.workflow.research.validation_images import synthesize_validation_scan
from tests import public_data

SHARED_DIRECTORY = public_data.ROOT / "build" / "decisions"
ENGINES_BY_SITE = {starter_data.BODY_SITE: "fast", "thorax": "mc"}
RANGE_FACTORS = np.linspace(0, 2, 21)


@dataclass(frozen=True)
class DosedPatient:
    """The range errors and dose errors of a model on one patient's scan.

    Attributes:
        min_range_factors: For each ray, the smallest range factor whose bounds hold the true range.
        half_widths_mm: The mean half-width of the range bounds, at each of `RANGE_FACTORS`.
        voxel_half_width_mm: The half-width that the voxels' HU bounds would give.
        gamma_percent: The pass rates of the sCT's and the planning CT's doses, against the true CT's. They
            are calculated only for test patients, and only by the fast engine.
        exclusion_reason: Why the patient has no `validation` and no `gamma_percent`, or "".
    """

    name: str
    min_range_factors: np.ndarray
    half_widths_mm: np.ndarray
    voxel_half_width_mm: float
    validation: DoseValidation | None = None
    gamma_percent: dict[str, float] | None = None
    exclusion_reason: str = ""

    @cached_property
    def factor_scores(self) -> list[FactorScore]:
        """The scores of `validation`, which every random split uses again."""
        return self.validation.compute_scores()


def create_site(work_directory: Path = SHARED_DIRECTORY, engine: str = "fast") -> Site:
    """Return `engine` with DCPT's beam model, and a copy of OpenTPS's scanner table.

    A simulated CT has no real scanner, so the table is exact for it. The copy does not count as a generic table.
    """
    scanner = work_directory / "scanner"
    if not scanner.exists():
        shutil.copytree(SHIPPED_MCSQUARE_DIRECTORY / "Scanners" / "UCL_Toshiba", scanner, dirs_exist_ok=True)
    return Site(beam_model=str(public_data.BEAM_MODEL), scanner=str(scanner), engine=engine, anchor=False)


def load_site_setup(plan: Plan, ct: Scan, site: Site, run: RunContext) -> DoseCalculationSetup:
    """Return the set-up for calculating `plan` with the settings of `site`, without a planned dose."""
    return load_dose_setup(plan, ct, site.get_machine_options(), site.get_dose_options(), None, run)


def write_research_plan(plan: Plan, machine: Machine, path: Path) -> None:
    write_plan(plan, path, {}, "", machine.source_axis_distances_mm, machine.beam_model.nozzle_distance_mm)


def load_patients(
    body_site: str, split: str, work_directory: Path = SHARED_DIRECTORY, model: Path | str = "starter"
) -> list[DosedPatient]:
    """Return the patients of a body site in `split`. Those that are not stored yet are measured in parallel."""
    dataset_names = starter_data.DATASETS_BY_SITE[body_site]
    ct_paths = [path for name in dataset_names for path in public_data.list_cts(name, split).values()]
    create_site(work_directory)  # The workers must not copy the scanner table concurrently.
    load = partial(load_patient, work_directory=work_directory, model=model, includes_gamma=split == "test")
    missing_ct_paths = [path for path in ct_paths if not _get_pickle_path(path, work_directory).exists()]
    if len(missing_ct_paths) > 2:
        with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
            list(pool.map(load, missing_ct_paths))
    return list(map(load, ct_paths))


def load_patient(
    ct_path: Path, work_directory: Path, model: Path | str = "starter", includes_gamma: bool = True
) -> DosedPatient:
    """Return the patient of the CT at `ct_path`, after measuring it if it is not stored yet."""
    path = _get_pickle_path(ct_path, work_directory)
    if not path.exists():
        partial_path = path.with_suffix(".part")
        partial_path.write_bytes(pickle.dumps(_measure_patient(ct_path, work_directory, model, includes_gamma)))
        partial_path.rename(path)
    return pickle.loads(path.read_bytes())


def _get_pickle_path(ct_path: Path, work_directory: Path) -> Path:
    return work_directory / f"{ct_path.parent.name}.pickle"


def create_validation_options(site: Site) -> DoseValidationOptions:
    """Return the options of `site`. Worst cases take several minutes a patient by Monte Carlo, and are left out."""
    return DoseValidationOptions(
        site.get_machine_options(), site.get_dose_options(), site.get_override_options(), site.engine == "fast"
    )


def simulate_patient(ct_path: Path, work_directory: Path, body_site: str | None = None) -> ScanDataset:
    """Return the patient's simulated scan. Those of the full runs are shared with the benchmarks of the sCT."""
    scan_directory = starter_data.WORK_DIRECTORY if work_directory == SHARED_DIRECTORY else work_directory
    return starter_data.simulate_patient(ct_path, scan_directory, body_site)


def make_planned_patient(ct_path: Path, work_directory: Path, body_site: str | None = None) -> Path | None:
    """Return a directory with a patient's `pct.nii.gz`, research `plan.dcm` and `structures`, if there is a target."""
    directory = work_directory / "planned" / ct_path.parent.name
    if not directory.exists():
        partial_directory = directory.with_suffix(".part")
        (partial_directory / "structures").mkdir(parents=True, exist_ok=True)
        entry = simulate_patient(ct_path, work_directory, body_site).entries[0]
        _write_planned_patient(entry, create_site(work_directory), partial_directory)
        partial_directory.rename(directory)
    return directory if (directory / "plan.dcm").exists() else None


def _write_planned_patient(entry: DatasetEntry, site: Site, directory: Path) -> None:
    """Make the research plan without the network, so that it serves every model."""
    scan = read_image(entry.files["pct"])
    body = segment_body_image(scan)
    fov = find_field_of_view(read_image(entry.files["cbct"]).image, scan.image, body, sitk.Euler3DTransform())
    structure_set = load_structures(entry.planning_files["structures"], scan)
    machine = load_machine(site.beam_model, site.scanner)
    research_plan = make_research_plan(scan, structure_set, body, body, fov, machine, RunContext())
    if research_plan:
        plan, target = research_plan
        structures = [target, *(structure for structure in structure_set.structures if not structure.is_target)]
        masks = {f"structures/{structure.name}": structure.to_image(scan.image) for structure in structures}
        write_images(directory, scan, masks | {"pct": scan.image})
        write_research_plan(plan, machine, directory / "plan.dcm")


def write_abdomen(work_directory: Path) -> Path:
    """Write the `trunk` abdomen with a target and two organs, all spheres, and return the path of its CT."""
    directory = work_directory / "inputs" / "abdomen"
    if not (directory / "ct.nii.gz").exists():
        scan = read_image(public_data.unpack_dataset("trunk") / "abdomen" / "ct.nii.gz")
        points_mm = indices_to_points(scan.image, np.moveaxis(np.indices(get_array_view(scan.image).shape), 0, -1))
        centre_mm = points_mm[get_mask_array(segment_body_image(scan))].mean(axis=0)
        spheres = {"PTV": ((0, -35, 0), 22), "Distal": ((0, 2, 0), 14), "Lateral": ((40, -35, 0), 16)}
        masks = {
            f"structures/{name}": create_image_like(
                np.linalg.norm(points_mm - centre_mm - offset_mm, axis=-1) < radius_mm, scan.image
            )
            for name, (offset_mm, radius_mm) in spheres.items()
        }
        (directory / "structures").mkdir(parents=True, exist_ok=True)
        write_images(directory, scan, masks)
        write_images(directory, scan, {"ct": scan.image})  # Written last, because it marks the directory as complete.
    return directory / "ct.nii.gz"


def _measure_patient(ct_path: Path, work_directory: Path, model: Path | str, includes_gamma: bool) -> DosedPatient:
    dataset = simulate_patient(ct_path, work_directory)
    entry = dataset.entries[0]
    bundle = load_bundle(model).select_site(entry.description.site)
    sample = dataset.load_sample(entry, with_guide=True)
    scan = synthesize_validation_scan(bundle, entry, sample)
    estimate = scan.estimate
    rays = RangeRays.from_sample(sample, estimate)
    half_widths_mm = np.array([-np.subtract(*rays.compute_bounds_mm(factor)).mean() / 2 for factor in RANGE_FACTORS])
    voxel_half_width_mm = rays.compute_scores(0, *estimate.compute_bounds_hu(bundle))["voxel_ray_half_width_mm"]
    patient = DosedPatient(ct_path.parent.name, rays.find_minimum_factors(), half_widths_mm, voxel_half_width_mm)

    directory = make_planned_patient(ct_path, work_directory)
    if directory is None:
        return replace(patient, exclusion_reason="no target in the CBCT")
    scan = replace(scan, structure_set=load_structures(directory / "structures", scan.planning_ct))
    site = create_site(work_directory, ENGINES_BY_SITE[entry.description.site])
    run = RunContext()
    setup = load_site_setup(load_plan(directory / "plan.dcm", scan.planning_ct), scan.planning_ct, site, run)
    try:
        validation, daily_doses = validate_scan(scan, setup, create_validation_options(site), run)
    except EngineNotApplicableError:
        return replace(patient, exclusion_reason="beyond the fast engine's limits")
    if not validation.true_values:
        return replace(patient, exclusion_reason="not assessable")
    gamma_percent = compute_gamma_against_truth(daily_doses, run) if includes_gamma and site.engine == "fast" else None
    return replace(patient, validation=validation, gamma_percent=gamma_percent)
