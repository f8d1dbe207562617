"""Writing the images and tables of a check into its result directory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.analysis.anatomical_change import AnatomicalChanges
from opentps_stfrue.analysis.beam_paths import BeamPath
from opentps_stfrue.analysis.comparison import DoseComparison
from opentps_stfrue.analysis.goals.assessment import PlanAssessment
from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.imaging.grid import create_image_like, indices_to_points
from opentps_stfrue.imaging.image_io import write_image
from opentps_stfrue.imaging.registration.deformation_field import DeformationField
from opentps_stfrue.imaging.registration.transforms import transform_points
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.results.csv_tables import DVH_FILE_NAME, METRICS_FILE_NAME, write_dvh_table, write_metrics_table
from opentps_stfrue.results.figure_data import FIGURE_DATA_FILE_NAME, extract_figure_data, write_figure_data
from opentps_stfrue.results.images import IMAGE_SUFFIX, write_images
from opentps_stfrue.results.record import Record, parse_record
from opentps_stfrue.results.schema import CheckRecord
from opentps_stfrue.results.stored import (
    DEFORMATION_FIELD_FILE_NAME,
    DOSE_PREFIX,
    DOSE_VARIANCE_PREFIX,
    LazyMapping,
    StoredCheck,
)


@dataclass(frozen=True, kw_only=True)
class CheckFiles:
    """What a check stores besides its record. Images are on the planning CT's grid unless stated otherwise."""

    planning_ct: Scan
    images: Mapping[str, sitk.Image]
    """The synthetic CT, its bounds and the CBCT's field of view, by file name without the suffix."""
    doses: Mapping[str, sitk.Image]
    """By CT role."""
    overridden_cts: Mapping[str, sitk.Image]
    """The four CTs with their density overrides, by role. Like `cbct` and `daily_body`, they are only for figures."""
    cbct: sitk.Image
    daily_body: sitk.Image
    changes: AnatomicalChanges
    comparison: DoseComparison
    assessment: PlanAssessment
    beam_paths: Sequence[BeamPath]
    dose_variances: Mapping[str, sitk.Image] = field(default_factory=dict)
    """From `compute_dose_variances`, on the dose engine's grid."""
    deformation_field: sitk.Image | None = None
    """From `create_deformation_field`, on its own grid."""


def write_check_files(files: CheckFiles, record: Record, directory: Path) -> StoredCheck:
    """Write all files of a check except `result.json`, the report and DICOM.

    Returns:
        The result as `load_result` would return it, except that its images are those in memory.
    """
    summary = parse_record(CheckRecord, record)
    structures = files.comparison.structures
    images = {**files.images, **{DOSE_PREFIX + role: dose for role, dose in files.doses.items()}}
    write_images(directory, files.planning_ct, images)

    masks = LazyMapping(
        {
            structure.name: partial(structure.daily_structure.to_image, files.planning_ct.image)
            for structure in structures
        }
    )
    for name, section in summary.structures.items():
        (directory / section.file).parent.mkdir(exist_ok=True)
        write_images(directory, files.planning_ct, {section.file.removesuffix(IMAGE_SUFFIX): masks[name]})

    variances = {DOSE_VARIANCE_PREFIX + role: variance for role, variance in files.dose_variances.items()}
    for name, variance in variances.items():
        write_image(variance, directory / f"{name}{IMAGE_SUFFIX}")
    if files.deformation_field is not None:
        write_image(files.deformation_field, directory / DEFORMATION_FIELD_FILE_NAME)

    write_metrics_table(files.comparison, files.assessment, directory / METRICS_FILE_NAME)
    write_dvh_table(files.comparison, directory / DVH_FILE_NAME)
    figure_data = extract_figure_data(
        cts=files.overridden_cts,
        cbct=files.cbct,
        daily_body=files.daily_body,
        planning_dose=files.doses[CtRole.PLANNING],
        planning_structures=[structure.planning_structure for structure in structures],
        changes=files.changes,
        wet_maps=[beam_path.wet_map for beam_path in files.beam_paths],
    )
    write_figure_data(figure_data, directory / FIGURE_DATA_FILE_NAME)
    return StoredCheck(directory, record, summary, images | variances, masks)


def compute_dose_variances(doses: Mapping[str, DoseDistribution]) -> dict[str, sitk.Image]:
    """Estimate the variance of each voxel of the planning and sCT doses, in Gy(RBE)², from their batches.

    A deterministic engine gives no variances. Neither do anchored doses, which are one Monte Carlo planning dose plus
    an approximate engine's changes. They repeat the same noise on every day, so a sum of their variances would
    understate the error of an accumulated dose.
    """
    if any(dose.is_anchored or dose.batch_count == 1 for dose in doses.values()):
        return {}
    return {str(role): _compute_variance_of_mean(doses[role]) for role in (CtRole.PLANNING, CtRole.SCT)}


def create_deformation_field(deformation: DeformationField, setup_matrix: np.ndarray) -> sitk.Image:
    """Create the vector image of displacements (x, y, z) in mm from each daily point to its planning point.

    Args:
        deformation: The displacements from the synthetic CT to the planning CT after `setup_matrix` has moved it.
        setup_matrix: The 4 × 4 matrix that moved the planning CT to where the patient lies on the treatment day.
    """
    displacement_mm = deformation.displacement_mm
    if not np.array_equal(setup_matrix, np.eye(4)):
        indices = np.moveaxis(np.indices(displacement_mm.shape[:3]), 0, -1)
        daily_points_mm = indices_to_points(deformation.grid, indices)
        planning_points_mm = transform_points(np.linalg.inv(setup_matrix), daily_points_mm + displacement_mm)
        displacement_mm = planning_points_mm - daily_points_mm
    image = sitk.GetImageFromArray(displacement_mm.astype("f4"), isVector=True)
    image.CopyInformation(deformation.grid)
    return image


def _compute_variance_of_mean(dose: DoseDistribution) -> sitk.Image:
    # One slice at a time, because `var` allocates a copy of its input.
    variance = [batches.var(axis=0, ddof=1) / dose.batch_count for batches in dose.batches.swapaxes(0, 1)]
    return create_image_like(np.array(variance), dose.ct)
