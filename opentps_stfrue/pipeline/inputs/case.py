"""Loading a case: one patient's planning CT and daily CBCT, with the plan and structures if the command uses them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from opentps_stfrue.dicom.patient_id import has_conflicting_patient_ids
from opentps_stfrue.dicom.selection import UNREFERENCED_STRUCTURE_SET_WARNING
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.imaging.sidecar import ACQUISITION_KEYWORDS, SIMULATED_KEYWORD, read_cbct_sidecars
from opentps_stfrue.imaging.structures.model import StructureSet
from opentps_stfrue.pipeline.inputs.alignment_source import AlignmentSource, read_alignment_source
from opentps_stfrue.pipeline.inputs.discovery import Inputs, gather_request_inputs
from opentps_stfrue.pipeline.inputs.loading import load_ct, load_plan, load_scan, load_structures
from opentps_stfrue.results.redaction import list_labels
from opentps_stfrue.runtime.progress import ProgressCallback, RunContext, ignore_progress
from opentps_stfrue.settings.choices import InputRole
from opentps_stfrue.settings.options import AlignmentOptions, CheckRequest
from opentps_stfrue.treatment.plan import Plan

_MIN_BYTES_PER_VOXEL = 45
"""A lower limit of the peak memory of a check, for each voxel of the planning CT."""


@dataclass(frozen=True)
class PatientCase:
    """The loaded data of one patient on one treatment day."""

    cbct: Scan
    planning_ct: Scan
    plan: Plan | None
    structure_set: StructureSet | None
    alignment_source: AlignmentSource
    inputs: Inputs
    """What the case was loaded from."""

    @property
    def patient_tags(self) -> list[Mapping[str, str]]:
        """The DICOM attributes of each input that can identify the patient."""
        return [self.planning_ct.tags, self.cbct.tags, self.plan.metadata.tags if self.plan else {}]

    @property
    def labels(self) -> list[str]:
        """The names of the structures and beams, which can contain the patient's name."""
        return list_labels(self.structure_set, self.plan)


def read_case(
    request: CheckRequest,
    roles: Collection[InputRole],
    run: RunContext,
    report_progress: ProgressCallback = ignore_progress,
) -> PatientCase:
    """Find the inputs of `request` that have one of `roles` or that its alignment needs, and load them."""
    return load_case(gather_request_inputs(request, roles, report_progress), request.alignment, run)


def load_case(inputs: Inputs, options: AlignmentOptions, run: RunContext) -> PatientCase:
    """Load `inputs`, and verify that they belong together."""
    planning_ct = load_ct(inputs.pct)
    _require_enough_memory(planning_ct)
    plan = None if inputs.plan is None else load_plan(inputs.plan, planning_ct)
    structure_set = None if inputs.structures is None else load_structures(inputs.structures, planning_ct)
    cbct = _add_sidecar_tags(load_scan(inputs.cbct))
    if plan and not planning_ct.patient_id:  # Otherwise the alignment compares the CBCT with the planning CT.
        require_same_patient(cbct, plan.metadata.tags.get("PatientID", ""), plan.source)
    structure_warnings = validate_structure_set(structure_set, plan) if structure_set else []
    run.warnings += dict.fromkeys([*inputs.warnings, *structure_warnings])
    alignment_source = read_alignment_source(options, inputs.reg, cbct, planning_ct, plan, structure_set)
    return PatientCase(cbct, planning_ct, plan, structure_set, alignment_source, inputs)


def require_same_patient(cbct: Scan, patient_id: str, source: str) -> None:
    """Raise an `InputError` if the Patient ID of `cbct` conflicts with `patient_id`, which was read from `source`."""
    if has_conflicting_patient_ids(cbct.patient_id, patient_id):
        raise InputError(f"{cbct.source}: its Patient ID is not that of {source}. Specify the data of one patient.")


def validate_structure_set(structure_set: StructureSet, plan: Plan | None) -> list[str]:
    """Return the warnings about `structure_set`, or raise an `InputError` if it is not in the frame of `plan`.

    Each is also compared with the planning CT's frame of reference, but a CT that is not DICOM has none.
    """
    warnings = list(structure_set.warnings)
    if plan is None:
        return warnings
    plan_frame_uid = plan.frame_of_reference_uid
    if plan_frame_uid and structure_set.frame_uid and plan_frame_uid != structure_set.frame_uid:
        raise InputError(
            f"{structure_set.source}: its frame of reference is not that of {plan.source}. "
            "Specify the structure set of that plan with `structures`.",
            "structures",
        )
    referenced_uids = plan.metadata.structure_set_uids
    if referenced_uids and structure_set.uid not in referenced_uids:
        warnings.append(UNREFERENCED_STRUCTURE_SET_WARNING)
    return warnings


def _require_enough_memory(planning_ct: Scan) -> None:
    required_bytes = _MIN_BYTES_PER_VOXEL * planning_ct.image.GetNumberOfPixels()
    total_bytes = psutil.virtual_memory().total
    if required_bytes > total_bytes:
        raise InputError(
            f"{planning_ct.source}: a scan of this size needs over {required_bytes / 1e9:.0f} GB of memory, and this "
            f"computer has {total_bytes / 1e9:.0f} GB. Crop or resample the scan."
        )


def _add_sidecar_tags(cbct: Scan) -> Scan:
    """Add the acquisition metadata of the CBCT's scan.toml and dataset.toml, if it has any, to its tags."""
    sidecar = read_cbct_sidecars(Path(cbct.source))
    values = {keyword: getattr(sidecar, name) for name, keyword in ACQUISITION_KEYWORDS.items()}
    tags = {keyword: str(value) for keyword, value in values.items() if value}
    if sidecar.simulated:
        tags[SIMULATED_KEYWORD] = "yes"
    return replace(cbct, tags=cbct.tags | tags) if tags else cbct
