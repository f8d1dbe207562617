"""Finding the inputs of a check among the options and in a patient's export, which is a directory of DICOM files.

Only headers and the plan are read here, so that a wrong input is reported before any slow import or calculation.
`dicom.selection` decides which objects of an export belong together.
"""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opentps_stfrue.dicom.index import DicomIndex, DicomObject, index_directory
from opentps_stfrue.dicom.readers.ct_series import validate_image_headers
from opentps_stfrue.dicom.readers.rt_dose import DoseFiles
from opentps_stfrue.dicom.readers.rt_ion_plan import read_plan
from opentps_stfrue.dicom.readers.slice_geometry import read_slice_stack
from opentps_stfrue.dicom.selection import InputSelector, create_dose_files, is_filesystem_path
from opentps_stfrue.errors import InputError
from opentps_stfrue.pipeline.inputs.alignment_source import get_alignment_roles
from opentps_stfrue.pipeline.inputs.input_types import PlanInput
from opentps_stfrue.runtime.progress import ProgressCallback, ignore_progress
from opentps_stfrue.settings.choices import InputRole
from opentps_stfrue.settings.options import CheckRequest, InputSources
from opentps_stfrue.settings.paths import PathLike, is_none_keyword, require_readable_path
from opentps_stfrue.treatment.plan import Plan

SYNTHESIS_ROLES = (InputRole.PCT, InputRole.CBCT)
"""The inputs of `synthesize`, besides those of the alignment."""
DOSE_ROLES = (*SYNTHESIS_ROLES, InputRole.STRUCTURES, InputRole.PLAN, InputRole.PLANNED_DOSE)
"""The inputs of `check`, besides those of the alignment."""

_OPTIONAL_ROLES = (InputRole.REG, InputRole.PLANNED_DOSE)


@dataclass(frozen=True)
class Inputs:
    """The inputs of a check, as specified or found. An input that is absent is None.

    Attributes:
        pct: The planning CT: a path, the headers of a DICOM series, or the caller's object.
        structures: The path of the structures, or the caller's objects.
        plan: The plan, which is already read.
        planned_dose: The RT Dose files of the planning system.
        cbct: The CBCT, in the same forms as `pct`.
        reg: The path of the registration file.
        chosen: A description of each input that was taken from the patient's export, by its keyword.
        warnings: Warnings about the selection.
    """

    pct: Any
    structures: Any
    plan: Any
    planned_dose: DoseFiles | None
    cbct: Any
    reg: Path | None
    chosen: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


def gather_request_inputs(
    request: CheckRequest, roles: Collection[InputRole], report_progress: ProgressCallback = ignore_progress
) -> Inputs:
    """Return the inputs that `request` specifies, and find those of `roles` and of its alignment that it omits."""
    sources = request.inputs
    specified = {role: request.alignment.reg if role == InputRole.REG else getattr(sources, role) for role in InputRole}
    required_roles = {*roles, *get_alignment_roles(request.alignment)}
    return gather_inputs(sources.patient_export, specified, required_roles, report_progress)


def replace_request_inputs(request: CheckRequest, inputs: Inputs) -> CheckRequest:
    """Return a copy of `request` that uses `inputs`, which were gathered for it, without searching again."""
    sources = InputSources(
        patient_export=inputs, goals=request.inputs.goals, cbct_structures=request.inputs.cbct_structures
    )
    return request.copy_with_changes(inputs=sources, alignment=request.alignment.copy_with_changes(reg=None))


def gather_inputs(
    patient_export: PathLike | Inputs | DicomIndex | None,
    specified: Mapping[Any, Any],
    roles: Collection[str],
    report_progress: ProgressCallback = ignore_progress,
) -> Inputs:
    """Combine the `specified` inputs with those that `patient_export` supplies.

    Args:
        patient_export: A directory, its index, the result of an earlier call, or None.
        specified: The caller's value for each role: a path, a UID in the export, an object, or None. For the
            registration and the planned dose, "none" turns the search off.
        roles: The roles to search for, unless they are specified.
        report_progress: Called while the export is indexed.
    """
    if isinstance(patient_export, Inputs):
        return _reuse_inputs(patient_export, specified, roles)
    disabled_roles = {role for role in _OPTIONAL_ROLES if is_none_keyword(specified.get(role))}
    values = {role: None if role in disabled_roles else specified.get(role) for role in InputRole}
    missing_roles = [role for role in InputRole if role in roles and values[role] is None]
    missing_roles = [role for role in missing_roles if role not in disabled_roles]
    if patient_export is None:
        return _resolve_without_export(values, missing_roles)
    index = patient_export if isinstance(patient_export, DicomIndex) else _index_export(patient_export, report_progress)
    return _select_from_export(InputSelector(index), values, missing_roles)


def resolve_plan(plan: PlanInput | None) -> Plan | None:
    """Read `plan` if it is a path, or convert it if it is an OpenTPS plan."""
    if plan is None or isinstance(plan, Plan):
        return plan
    if isinstance(plan, str | os.PathLike):
        return read_plan(require_readable_path(plan))
    from opentps_stfrue.opentps_adapter.plans import from_proton_plan

    return from_proton_plan(plan)


def resolve_planned_dose(planned_dose: PathLike | None, plan: Plan | None) -> DoseFiles | None:
    """Return the files of `planned_dose`: an RT Dose, or a directory with the dose of `plan` or of all its beams."""
    if planned_dose is None or plan is None or is_none_keyword(planned_dose):
        return None
    path = require_readable_path(planned_dose)
    if not path.is_dir():
        return DoseFiles.from_path(path)
    doses = InputSelector(index_directory(path)).select_planned_dose(plan.metadata.uid, plan.metadata.schedule)
    if not doses:
        raise InputError(
            f"{planned_dose}: the directory holds no dose of the whole plan {plan.source}, nor of all its beams. "
            "Export those doses from the planning system.",
            "planned_dose",
        )
    return create_dose_files(doses)


def resolve_image(image: Any) -> Any:
    """Validate the headers of `image` if it is a path, and return it in a form that `loading.load_scan` accepts."""
    return validate_image_headers(require_readable_path(image)) if isinstance(image, str | os.PathLike) else image


def _reuse_inputs(inputs: Inputs, specified: Mapping[str, Any], roles: Collection[str]) -> Inputs:
    """Return `inputs`, without its registration if another alignment method is used."""
    for role, value in specified.items():
        if value is not None:
            raise InputError(
                f"`{role}` is specified, but the inputs in `folder` are found already. Pass `{role}` to find_inputs.",
                str(role),
            )
    if InputRole.REG in roles:
        return inputs
    descriptions = {role: description for role, description in inputs.chosen.items() if role != InputRole.REG}
    return replace(inputs, reg=None, chosen=descriptions)


def _resolve_without_export(values: Mapping[InputRole, Any], missing_roles: Collection[InputRole]) -> Inputs:
    missing_options = [f"`{role}`" for role in missing_roles if role not in _OPTIONAL_ROLES]
    if missing_options:
        raise InputError(
            f"Some inputs are missing. Specify the patient's export as `folder`, or {' and '.join(missing_options)}."
        )
    plan = resolve_plan(values[InputRole.PLAN])
    return Inputs(
        cbct=resolve_image(values[InputRole.CBCT]),
        pct=resolve_image(values[InputRole.PCT]),
        structures=values[InputRole.STRUCTURES],
        plan=plan,
        planned_dose=resolve_planned_dose(values[InputRole.PLANNED_DOSE], plan),
        reg=_resolve_path(values[InputRole.REG]),
    )


def _index_export(directory: PathLike, report_progress: ProgressCallback) -> DicomIndex:
    if not require_readable_path(directory).is_dir():
        raise InputError(
            f"{directory}: `folder` is not a directory. Specify the directory of the patient's export, unpacked.",
            "folder",
        )
    return index_directory(Path(directory), report_progress)


def _select_from_export(
    selector: InputSelector, values: dict[InputRole, Any], missing_roles: Collection[InputRole]
) -> Inputs:
    specified_objects = {role: selector.resolve_option(role, value) for role, value in values.items()}
    selected_objects = selector.select_inputs(specified_objects, missing_roles)
    exported = {  # An option can also name a DICOM object outside the export.
        role: dicom_object
        for role, dicom_object in selected_objects.items()
        if dicom_object is not None and dicom_object in selector.index.objects
    }
    descriptions = {role: str(dicom_object) for role, dicom_object in exported.items()}
    paths = values | {role: exported[role].paths[0] for role in exported if not is_filesystem_path(values[role])}

    plan = resolve_plan(paths[InputRole.PLAN])
    if plan and (InputRole.PLANNED_DOSE in missing_roles or InputRole.PLANNED_DOSE in exported):
        specified_dose = exported.get(InputRole.PLANNED_DOSE)
        doses = selector.select_planned_dose(plan.metadata.uid, plan.metadata.schedule, specified_dose)
        planned_dose = create_dose_files(doses) if doses else None
        if doses:
            sum_note = f", the sum of {len(doses)} files" if len(doses) > 1 else ""
            descriptions[InputRole.PLANNED_DOSE] = f"{doses[0]}{sum_note}"
    else:
        planned_dose = resolve_planned_dose(values[InputRole.PLANNED_DOSE], plan)

    return Inputs(
        cbct=_resolve_series(exported.get(InputRole.CBCT), values[InputRole.CBCT]),
        pct=_resolve_series(exported.get(InputRole.PCT), values[InputRole.PCT]),
        structures=paths[InputRole.STRUCTURES],
        plan=plan,
        planned_dose=planned_dose,
        reg=_resolve_path(paths[InputRole.REG]),
        chosen={role.value: descriptions[role] for role in InputRole if role in descriptions},
        warnings=tuple(selector.warnings),
    )


def _resolve_series(exported_series: DicomObject | None, specified_image: Any) -> Any:
    if exported_series is None:
        return resolve_image(specified_image)
    source = f"{os.path.commonpath(exported_series.paths)}, series {exported_series.uid}"
    return read_slice_stack(exported_series, source)


def _resolve_path(path: PathLike | None) -> Path | None:
    return None if path is None else require_readable_path(path)
