"""Finding the rigid transform between the planning CT and the CBCT.

The transform decides which set-up error the check sees, so its origin is recorded. The *residual* is the further
offset that a registration of the patient's anatomy would add. It estimates the set-up error that remains at treatment.
"""

from dataclasses import dataclass, field

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.field_of_view import compute_signal_hull
from opentps_stfrue.imaging.registration.rigid import NoOverlapError, RigidRegistration
from opentps_stfrue.imaging.registration.transforms import SetupOffset, transform_to_matrix
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.pipeline.inputs.alignment_source import COUCH_SHIFT_BASIS, AlignmentSource
from opentps_stfrue.settings.choices import AlignmentMethod


@dataclass(frozen=True)
class Alignment:
    """The transform that was applied to the CBCT, and the set-up error that it leaves."""

    source: AlignmentMethod
    is_confirmed: bool
    """Whether the user confirmed, with `aligned`, that the CBCT shows the treatment position."""
    transform: sitk.Transform
    """Maps points of the planning CT to points of the CBCT."""
    applied: SetupOffset
    """`transform` as a shift and a rotation about the centre of the scans' overlap."""
    residual: SetupOffset
    """The offset that a registration would add to `transform`."""
    residual_matrix: np.ndarray = field(repr=False, compare=False)
    """The residual as a 4 × 4 matrix, from planning points to where the alignment leaves that anatomy."""
    basis: str = ""
    """Either "registration file" or "couch shift" for a treatment match, or the region of our registration, if any."""

    @property
    def unconfirmed_residual(self) -> SetupOffset | None:
        """The residual if it is unknown whether the couch was moved after the scan, or else None."""
        return self.residual if self.source == AlignmentMethod.AS_SCANNED and not self.is_confirmed else None


def compute_alignment(cbct: Scan, planning_ct: Scan, planning_body: sitk.Image, source: AlignmentSource) -> Alignment:
    """Determine the transform from `source` and the frames of reference, and measure its residual."""
    identity = sitk.Euler3DTransform()
    registration = RigidRegistration(cbct.image, compute_signal_hull(cbct.image), planning_ct.image, planning_body)
    try:
        method, transform = _find_initial_transform(registration, cbct, planning_ct, source)
        centre_mm = registration.compute_overlap_centre_mm(transform)
        if method == AlignmentMethod.OUR_REGISTRATION:
            best_transform = registration.refine(transform)
        else:
            best_transform = registration.search_longitudinally(transform)
    except NoOverlapError:
        raise create_no_overlap_error(cbct, planning_ct) from None
    if source.region is not None:
        try:
            transform = registration.refine(best_transform, source.region)
        except NoOverlapError:
            raise InputError(
                f"{cbct.source}: the CBCT shows too little of {source.basis}. Specify another region with `match_on`.",
                "match_on",
            ) from None
    applied = SetupOffset.from_transforms(identity, transform, centre_mm)
    residual = SetupOffset.from_transforms(transform, best_transform, centre_mm)
    if source.basis == COUCH_SHIFT_BASIS:
        _require_plan_coordinates(cbct, planning_ct, residual)
    residual_matrix = np.linalg.inv(transform_to_matrix(transform)) @ transform_to_matrix(best_transform)
    return Alignment(method, source.is_aligned, transform, applied, residual, residual_matrix, source.basis)


def create_no_overlap_error(cbct: Scan, planning_ct: Scan) -> InputError:
    """Return the error for two scans that have no soft tissue in common."""
    return InputError(
        f"{cbct.source}: the CBCT does not overlap the patient's soft tissue in {planning_ct.source}. Check that both "
        "scans show the same body site, and specify their match with `reg`."
    )


def _find_initial_transform(
    registration: RigidRegistration, cbct: Scan, planning_ct: Scan, source: AlignmentSource
) -> tuple[AlignmentMethod, sitk.Transform]:
    identity = sitk.Euler3DTransform()
    if source.treatment_transform is not None:
        return AlignmentMethod.TREATMENT_MATCH, source.treatment_transform
    has_both_frames = bool(cbct.frame_uid and planning_ct.frame_uid)
    has_same_frame = has_both_frames and cbct.frame_uid == planning_ct.frame_uid
    if source.is_aligned or (has_same_frame and source.region is None):
        return AlignmentMethod.AS_SCANNED, identity
    if not has_both_frames:
        # Raise NoOverlapError for scans that lie apart: without two frames to explain that, a file is faulty.
        registration.compute_overlap_centre_mm(identity)
    return AlignmentMethod.OUR_REGISTRATION, registration.search_globally()


def _require_plan_coordinates(cbct: Scan, planning_ct: Scan, residual: SetupOffset) -> None:
    """Raise an `InputError` if a couch shift evidently does not account for the scans' different frames."""
    has_different_frames = cbct.frame_uid and planning_ct.frame_uid and cbct.frame_uid != planning_ct.frame_uid
    if has_different_frames and not residual.is_small:
        raise InputError(
            f"{cbct.source}: the CBCT has its own frame of reference and is still {residual} off after the couch "
            "shift, so it is not in the plan's coordinates. Specify the treatment match with `reg` instead.",
            "couch_shift",
        )
