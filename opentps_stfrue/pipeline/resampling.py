"""The steps before the network: segmenting the planning CT, and aligning and resampling the CBCT to its grid.

The *priors* are the planning CT's body and bone masks. The *residual* is the set-up error that the alignment leaves.
"""

from dataclasses import dataclass, replace

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.imaging.arrays import AIR_HU
from opentps_stfrue.imaging.field_of_view import convert_to_hounsfield, find_field_of_view
from opentps_stfrue.imaging.grid import resample_image
from opentps_stfrue.imaging.registration.deformable import transform_ct
from opentps_stfrue.imaging.registration.transforms import create_rigid_transform
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.pipeline.alignment import Alignment, compute_alignment
from opentps_stfrue.pipeline.inputs.alignment_source import COUCH_SHIFT_BASIS, AlignmentSource
from opentps_stfrue.pipeline.inputs.case import require_same_patient
from opentps_stfrue.pipeline.inputs.loading import format_scan_warnings
from opentps_stfrue.pipeline.priors import compute_priors
from opentps_stfrue.runtime.progress import RunContext, Step
from opentps_stfrue.settings.choices import AlignmentMethod, SegmentationMethod
from opentps_stfrue.synthesis.priors import SegmentationPriors

# Models are trained and calibrated with set-up errors up to these limits, and with the planning CT left in place.
_MAX_UNAPPLIED_RESIDUAL_MM = 6.0
_MAX_UNAPPLIED_RESIDUAL_DEG = 4.0


@dataclass(frozen=True)
class ReferenceCt:
    """The planning CT and its priors as the network receives them: moved to the patient after a large set-up error."""

    ct: sitk.Image
    priors: SegmentationPriors
    matrix: np.ndarray
    """The 4 × 4 matrix that moved them, which is usually the identity."""


@dataclass(frozen=True)
class AlignedCbct:
    """A CBCT in HU on the planning CT's grid, with the results of its alignment."""

    cbct: sitk.Image
    fov: sitk.Image
    """The mask of the CBCT's field of view."""
    priors: SegmentationPriors
    """The body and bone masks of the unmoved planning CT."""
    alignment: Alignment
    reference: ReferenceCt


def align_and_resample(
    cbct: Scan, planning_ct: Scan, source: AlignmentSource, segmentation: SegmentationMethod, run: RunContext
) -> AlignedCbct:
    """Align `cbct` with `planning_ct` as `source` says, and resample it to that grid."""
    require_same_patient(cbct, planning_ct.patient_id, planning_ct.source)
    cbct = replace(cbct, image=convert_to_hounsfield(cbct.image))
    priors = compute_priors(planning_ct, segmentation, run)
    with run.track_step(Step.ALIGN):
        alignment = compute_alignment(cbct, planning_ct, priors.body, source)
        reference = _create_reference_ct(planning_ct.image, priors, alignment)
        fov = find_field_of_view(cbct.image, reference.ct, reference.priors.body, alignment.transform)
        resampled_cbct = resample_image(cbct.image, planning_ct.image, AIR_HU, alignment.transform)
    run.warnings += _get_alignment_warnings(alignment)
    run.warnings += format_scan_warnings(CBCT=cbct, planning_CT=planning_ct)
    return AlignedCbct(resampled_cbct, fov, priors, alignment, reference)


def _create_reference_ct(planning_ct: sitk.Image, priors: SegmentationPriors, alignment: Alignment) -> ReferenceCt:
    """Move the planning CT and its priors by the residual, if that exceeds the set-up errors of training."""
    residual = alignment.residual
    if residual.distance_mm <= _MAX_UNAPPLIED_RESIDUAL_MM and residual.angle_deg <= _MAX_UNAPPLIED_RESIDUAL_DEG:
        return ReferenceCt(planning_ct, priors, np.eye(4))
    inverse = create_rigid_transform(np.linalg.inv(alignment.residual_matrix))
    body = resample_image(priors.body, planning_ct, None, inverse)
    bone = resample_image(priors.bone, planning_ct, None, inverse)
    moved_ct = sitk.Round(transform_ct(planning_ct, inverse))
    return ReferenceCt(moved_ct, SegmentationPriors(body, bone), alignment.residual_matrix)


def _get_alignment_warnings(alignment: Alignment) -> list[str]:
    if alignment.source == AlignmentMethod.OUR_REGISTRATION:
        return ["The CBCT was aligned by our registration, which hides any set-up error."]
    if alignment.residual.is_small:
        return []
    warnings = [f"The patient lies {alignment.residual} from the planned position."]
    if alignment.basis == COUCH_SHIFT_BASIS:
        warnings.append("Check the couch shift's signs and unit, and that the CBCT was in the plan's coordinates.")
    return warnings
