"""Convert the data that this package attaches to OpenTPS plans and structures to and from builtin types.

OpenTPS pickles these attributes when it saves a patient. With only builtin types in them, the file opens without this
package, and after any of its classes is renamed. The dictionary keys are therefore a stored format: a key may be
added, but never renamed. A key that an older file lacks takes the field's default.
"""

from collections.abc import Mapping
from typing import Any

from opentps_stfrue.imaging.structures.model import RoiObservation
from opentps_stfrue.treatment.plan import PlanMetadata, ScheduledBeam, StatedDose

type StoredFields = dict[str, Any]

_STATED_DOSE_FIELD_BY_KEY = {"dose_gy": "dose_gy", "point_mm": "point_mm", "may_be_physical": "may_be_physical"}
_OBSERVATION_FIELD_BY_KEY = {"number": "number", "kind": "interpreted_type", "properties": "properties"}
_PLAN_METADATA_FIELD_BY_KEY = {
    "uid": "uid",
    "structure_sets": "structure_set_uids",
    "schedule": "schedule",
    "boli": "bolus_roi_numbers",
    "tags": "tags",
    "prescriptions_gy": "prescriptions_gy",
    "point_doses": "point_doses",
    "volume_prescription_gy": "volume_prescription_gy",
    "has_unprescribed_beam_doses": "has_unprescribed_beam_doses",
    "machines": "machine_names",
    "source_distances_mm": "source_axis_distances_mm",
    "counts_protons": "counts_protons",
    "notes": "warnings",
}


def serialise_stated_dose(stated_dose: StatedDose) -> StoredFields:
    return _to_stored_fields(stated_dose, _STATED_DOSE_FIELD_BY_KEY)


def deserialise_stated_dose(stored_fields: StoredFields) -> StatedDose:
    return StatedDose(**_to_arguments(stored_fields, _STATED_DOSE_FIELD_BY_KEY))


def serialise_roi_observation(observation: RoiObservation) -> StoredFields:
    return _to_stored_fields(observation, _OBSERVATION_FIELD_BY_KEY)


def deserialise_roi_observation(stored_fields: StoredFields) -> RoiObservation:
    return RoiObservation(**_to_arguments(stored_fields, _OBSERVATION_FIELD_BY_KEY))


def serialise_plan_metadata(metadata: PlanMetadata) -> StoredFields:
    stored_fields = _to_stored_fields(metadata, _PLAN_METADATA_FIELD_BY_KEY)
    stored_fields["schedule"] = tuple(map(tuple, metadata.schedule))
    stored_fields["point_doses"] = tuple(map(serialise_stated_dose, metadata.point_doses))
    return stored_fields


def deserialise_plan_metadata(stored_fields: StoredFields) -> PlanMetadata:
    arguments = _to_arguments(stored_fields, _PLAN_METADATA_FIELD_BY_KEY)
    arguments["schedule"] = tuple(ScheduledBeam(*entry) for entry in stored_fields.get("schedule", ()))
    arguments["point_doses"] = tuple(map(deserialise_stated_dose, stored_fields.get("point_doses", ())))
    return PlanMetadata(**arguments)


def _to_stored_fields(instance: object, field_by_key: Mapping[str, str]) -> StoredFields:
    return {key: getattr(instance, field_name) for key, field_name in field_by_key.items()}


def _to_arguments(stored_fields: StoredFields, field_by_key: Mapping[str, str]) -> dict[str, Any]:
    return {field_name: stored_fields[key] for key, field_name in field_by_key.items() if key in stored_fields}
