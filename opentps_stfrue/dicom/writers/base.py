"""Create the datasets and the attributes that all written DICOM objects share."""

import re
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version

from highdicom.base import SOPClass
from pydicom import Dataset, config, uid
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement
from pydicom.valuerep import DSfloat

from opentps_stfrue.dicom.dataset import PATIENT_AND_STUDY_KEYWORDS, normalise_dicom_date
from opentps_stfrue.dicom.index import PLUGIN_MANUFACTURER


def create_uid() -> str:
    """Create a UID from a random UUID, which needs no registered prefix."""
    return uid.generate_uid(None)


def create_study_attributes(*sources: Mapping[str, str]) -> dict[str, str]:
    """Return the patient and study attributes of the first of `sources` that has a Study Instance UID.

    If none has one, use the patient of the first source in a new study. Invalid values are omitted, except that UIDs
    and the Patient ID are copied as they are, since a planning system matches objects by them.
    """
    source = next((source for source in sources if source.get("StudyInstanceUID")), sources[0])
    attributes = {}
    for keyword in PATIENT_AND_STUDY_KEYWORDS:
        value_representation = dictionary_VR(keyword)
        value = source.get(keyword, "")
        if value_representation == "DA":
            value = normalise_dicom_date(value)
        elif value_representation == "TM":
            value = re.sub("[-:/]", "", value)
        validation_mode = config.IGNORE if value_representation == "UI" or keyword == "PatientID" else config.RAISE
        with suppress(ValueError):
            DataElement(keyword, value_representation, value, validation_mode=validation_mode)
            attributes[keyword] = value
    sex = source.get("PatientSex", "")[:1].upper()
    attributes["PatientSex"] = sex if sex in ("M", "F", "O") else ""
    return attributes | {"StudyInstanceUID": attributes.get("StudyInstanceUID") or create_uid()}


def create_sop_instance(
    sop_class: str,
    modality: str,
    study_attributes: Mapping[str, str],
    series_uid: str,
    series_number: int,
    instance_number: int = 1,
) -> Dataset:
    """Create an object with its patient, study, series and equipment modules, and a new SOP Instance UID.

    The transfer syntax is implicit VR, because explicit VR limits a list of numbers to 64 kB.
    """
    dataset = SOPClass(
        study_attributes["StudyInstanceUID"],
        series_uid,
        series_number,
        create_uid(),
        sop_class,
        instance_number,
        modality,
        manufacturer=PLUGIN_MANUFACTURER,
        software_versions=version("opentps-stfrue"),
        specific_character_set="ISO_IR 192",
    )
    dataset.update(create_dataset(**study_attributes))
    return dataset


def create_dataset(**attributes: object) -> Dataset:
    """Create a dataset or a sequence item from DICOM keywords and their values."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def to_decimal_string(value: float) -> DSfloat:
    """Convert a number to a Decimal String (DS), which has at most 16 characters."""
    return DSfloat(round(float(value), 8), auto_format=True)
