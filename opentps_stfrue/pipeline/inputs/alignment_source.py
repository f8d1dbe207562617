"""Reading what the alignment options refer to: a registration file, a couch shift or a region to register on."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import SimpleITK as sitk

from opentps_stfrue.dicom.readers.spatial_registration import read_registration
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import get_mask_array, resample_image
from opentps_stfrue.imaging.image_io import get_image_suffix, read_image
from opentps_stfrue.imaging.registration.transforms import CouchShift, create_rigid_transform, read_itk_transform
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.settings.choices import InputRole
from opentps_stfrue.settings.options import AlignmentOptions
from opentps_stfrue.settings.paths import require_readable_path
from opentps_stfrue.treatment.plan import PATIENT_POSITION_SIGNS, Plan

if TYPE_CHECKING:  # This module imports scipy, which the validation of the inputs should not wait for.
    from opentps_stfrue.imaging.structures.model import StructureSet

COUCH_SHIFT_BASIS = "couch shift"
REGISTRATION_FILE_BASIS = "registration file"


@dataclass(frozen=True)
class AlignmentSource:
    """What the user supplied for the alignment.

    At most one of `treatment_transform`, `is_aligned` and `region` is set. With none, the frames of reference decide.
    """

    treatment_transform: sitk.Transform | None = None
    """Maps a point of the planning CT to the point of the CBCT that was treated there."""
    is_aligned: bool = False
    """Whether the user confirms that the CBCT shows the treatment position."""
    region: sitk.Image | None = None
    """The mask on which to register, on the planning CT's grid."""
    basis: str = ""
    """For the report: "registration file", "couch shift", or the name of `region`."""


def get_alignment_roles(options: AlignmentOptions) -> set[InputRole]:
    """Return the inputs that the alignment uses besides the two scans."""
    if options.couch_shift is not None:
        needs_isocentre = any(CouchShift.parse(options.couch_shift).rotation_deg)
        return {InputRole.PLAN} if needs_isocentre else set()
    if options.match_on is not None:
        return set() if get_image_suffix(Path(options.match_on)) else {InputRole.STRUCTURES}
    return set() if options.aligned else {InputRole.REG}


def get_alignment_settings(options: AlignmentOptions) -> dict[str, object]:
    """Return the alignment's entries of `settings` in result.json."""
    shift = None if options.couch_shift is None else CouchShift.parse(options.couch_shift)
    return {
        "aligned": options.aligned,
        "couch_shift": [*shift.shift_mm, *shift.rotation_deg] if shift else None,
        "match_on": options.match_on,
    }


def read_alignment_source(
    options: AlignmentOptions,
    registration_path: Path | None,
    cbct: Scan,
    planning_ct: Scan,
    plan: Plan | None,
    structure_set: StructureSet | None,
) -> AlignmentSource:
    """Read what `options` refer to. `registration_path` is `options.reg`, or the file in the patient's export."""
    if registration_path is not None:
        if registration_path.suffix.lower() == ".tfm":
            matrix = read_itk_transform(registration_path)
        else:
            matrix = read_registration(registration_path, cbct, planning_ct)
        return AlignmentSource(create_rigid_transform(matrix, registration_path), basis=REGISTRATION_FILE_BASIS)
    if options.couch_shift is not None:
        transform = _create_couch_transform(CouchShift.parse(options.couch_shift), planning_ct, plan)
        return AlignmentSource(transform, basis=COUCH_SHIFT_BASIS)
    if options.match_on is not None:
        return _read_match_region(options.match_on, planning_ct, structure_set)
    return AlignmentSource(is_aligned=options.aligned)


def _create_couch_transform(shift: CouchShift, planning_ct: Scan, plan: Plan | None) -> sitk.Transform:
    """Convert `shift` to patient coordinates. Without a plan or a PatientPosition, the patient is head-first supine."""
    beams = plan.beams if plan else ()
    positions = {beam.position for beam in beams} or {planning_ct.tags.get("PatientPosition") or "HFS"}
    isocentres_mm = {beam.isocentre_mm for beam in beams} if any(shift.rotation_deg) else {(0.0, 0.0, 0.0)}
    source = (plan or planning_ct).source
    remedy = "Specify the treatment match with `reg` instead."
    if len(positions) != 1 or not positions <= PATIENT_POSITION_SIGNS.keys():
        raise InputError(
            f"{source}: the patient position is {' and '.join(sorted(positions))}, but `couch_shift` needs one of the "
            f"positions {', '.join(PATIENT_POSITION_SIGNS)}. {remedy}",
            "couch_shift",
        )
    if len(isocentres_mm) != 1:
        raise InputError(
            f"{source}: a `couch_shift` with a rotation needs one isocentre, and there are {len(isocentres_mm)}. "
            f"{remedy}",
            "couch_shift",
        )
    return create_rigid_transform(shift.compute_matrix(positions.pop(), isocentres_mm.pop()))


def _read_match_region(match_on: str, planning_ct: Scan, structure_set: StructureSet | None) -> AlignmentSource:
    """Read the region that `match_on` names, which is a mask image or a structure."""
    if structure_set is None or get_image_suffix(Path(match_on)):
        region = resample_image(read_image(require_readable_path(match_on)).image > 0, planning_ct.image)
        basis = "the given mask"
    else:
        structure = structure_set.get_structure(match_on)
        region = structure.to_image(planning_ct.image)
        basis = structure.name
    if not get_mask_array(region).any():
        raise InputError(
            f'`match_on` is "{match_on}", which has no volume in {planning_ct.source}. Specify another region.',
            "match_on",
        )
    return AlignmentSource(region=region, basis=basis)
