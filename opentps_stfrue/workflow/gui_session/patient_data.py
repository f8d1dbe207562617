"""The data of an OpenTPS patient as the panel sees it: the inputs to offer, and the results that it has added.

A result carries a *tag*, which keeps it from being offered as an input. A preview's tag is "preview", and a new preview
replaces the last. Any other result is never replaced. Its tag is "#NUMBER KIND CHECKSUM", with the number and the
checksum of its synthetic CT (sCT).
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from itertools import chain, count
from typing import TYPE_CHECKING, Any

from opentps_stfrue.opentps_adapter.loader_patches import patch_opentps_dicom_readers
from opentps_stfrue.opentps_adapter.mcsquare.executable import enable_stock_mcsquare
from opentps_stfrue.opentps_adapter.patient import (
    create_opentps_patient,
    get_input_candidates,
    get_result_tag,
    restore_couch_angles,
    set_result_tag,
    suggest_inputs,
)
from opentps_stfrue.workflow.gui_session.results import CheckOutput, GenerateOutput, PreviewOutput

if TYPE_CHECKING:
    from opentps.core.data import Patient, PatientData
    from opentps.core.data.images import Image3D

# The GUI does not import the adapter, and reaches these of its functions through this module.
__all__ = ["create_opentps_patient", "enable_stock_mcsquare", "patch_opentps_dicom_readers", "restore_couch_angles"]

_PREVIEW_TAG = "preview"
_CT_TITLES = {"planning": "Planning CT", "sct": "sCT", "lower": "Lower bound CT", "upper": "Upper bound CT"}
_IMAGE_NAMES = _CT_TITLES | {"uncertainty": "Uncertainty in HU"}
_DOSE_NAMES = _CT_TITLES | {"difference": "sCT − planning"}


def list_input_choices(
    patient: Patient | None, user_selections: Mapping[str, Any]
) -> tuple[Mapping[str, list[Any]], Mapping[str, Any]]:
    """Return the candidates and the suggested one, or None, for each of `pct`, `cbct`, `plan` and `structures`.

    The suggestions follow from the planning CT and the plan in `user_selections`, where those are still candidates.
    """
    candidates = get_input_candidates(patient)
    planning_ct, plan = (
        next((candidate for candidate in candidates[keyword] if candidate is user_selections.get(keyword)), None)
        for keyword in ("pct", "plan")
    )
    return candidates, suggest_inputs(patient, planning_ct, plan)


def get_preview_data(patient: Patient) -> list[PatientData]:
    return [data for data in patient.patientData if get_result_tag(data) == _PREVIEW_TAG]


def get_preview_masks(patient: Patient) -> list[PatientData]:
    return [mask for mask in patient.roiMasks if get_result_tag(mask) == _PREVIEW_TAG]


def get_result_data(patient: Patient) -> list[PatientData]:
    """Return all that the panel has added to `patient`."""
    return [data for data in patient.patientData if get_result_tag(data)]


def has_sct(patient: Patient) -> bool:
    return any(get_result_tag(data) != _PREVIEW_TAG for data in get_result_data(patient))


def tag_preview(preview: PreviewOutput) -> list[PatientData]:
    """Tag and return the image and the masks of `preview`."""
    data_items = [preview.cbct, preview.body, preview.bone]
    for data in data_items:
        set_result_tag(data, _PREVIEW_TAG)
    return data_items


def tag_images(output: GenerateOutput, patient: Patient, cbct_name: str) -> tuple[int, dict[str, Image3D]]:
    """Name and tag the images of `output`.

    Returns:
        sct_number: The number of an equal sCT of `patient`, or else the next free number.
        images: By kind, the image of `output`, or the equal image that `patient` already holds.
    """
    existing_data = {tag: data for data in patient.patientData if (tag := get_result_tag(data))}
    numbers_by_tag = {tag: int(match[1]) for tag in existing_data if (match := re.match(r"#(\d+)", tag))}
    equal_sct_numbers = (number for tag, number in numbers_by_tag.items() if output.checksum in tag)
    sct_number = next(equal_sct_numbers, max(numbers_by_tag.values(), default=0) + 1)
    images = {}
    for kind, image in output.images.items():
        tag = f"#{sct_number} {kind} {output.checksum}"
        image.name = f"{_IMAGE_NAMES[kind]} #{sct_number} of {cbct_name}"
        set_result_tag(image, tag)
        images[kind] = existing_data.get(tag, image)
    return sct_number, images


def tag_doses(output: CheckOutput, sct_number: int, patient: Patient, plan_name: str) -> list[Image3D]:
    """Tag and return the doses of `output`, with names that no data of `patient` has."""
    names = {kind: f"{_DOSE_NAMES[kind]} #{sct_number}, Gy(RBE), {plan_name}" for kind in output.doses}
    suffix = _find_unused_suffix(names.values(), patient)
    for kind, dose in output.doses.items():
        dose.name = names[kind] + suffix
        set_result_tag(dose, f"#{sct_number} dose {output.synthesis.checksum}")
    return list(output.doses.values())


def _find_unused_suffix(names: Collection[str], patient: Patient) -> str:
    used_names = {data.name for data in patient.patientData}
    suffixes = chain([""], (f" ({number})" for number in count(2)))
    return next(suffix for suffix in suffixes if used_names.isdisjoint(name + suffix for name in names))
