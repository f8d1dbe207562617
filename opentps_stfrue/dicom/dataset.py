"""Read one DICOM file as a pydicom dataset, and report a damaged file as an `InputError`."""

import mmap
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.filereader import read_partial

from opentps_stfrue.errors import InputError, translate_read_errors

PIXEL_DATA_TAG = 0x7FE00010

PATIENT_AND_STUDY_KEYWORDS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyInstanceUID", "StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
"""The attributes that the readers keep, so that a written object can join the same patient and study."""

_TAG_AFTER_GROUP_8 = 0x00090000
_TAG_AFTER_ALL = 1 << 32
_UNDEFINED_LENGTH = 0xFFFFFFFF
_TRANSFER_SYNTAX_BY_ENCODING = {  # The key is (is implicit VR, is little endian).
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


@contextmanager
def translate_dicom_errors(source: object, description: str) -> Iterator[None]:
    """Convert pydicom's exceptions into an `InputError` that names `source`, and suppress its warnings.

    pydicom parses a value only when it is accessed, so every access to a user's dataset belongs in this context.
    `description` is the expected content with its article, such as "a CT slice".
    """
    with translate_read_errors(source, description, "Export the file again."), warnings.catch_warnings(action="ignore"):
        yield


def read_partial_dataset(path: Path, stop_tag: int, tags: Sequence[int] = ()) -> tuple[Dataset, bool]:
    """Read the elements before `stop_tag`, or only `tags` of them.

    The file is memory-mapped, so that a damaged length field cannot allocate more bytes than the file has.

    Returns:
        The dataset, and whether the file continues to an element at or after `stop_tag`.
    """
    has_reached_stop_tag = False

    def should_stop(tag: int, vr: str | None, length: int) -> bool:
        nonlocal has_reached_stop_tag
        if int(tag) < stop_tag:
            return False
        has_reached_stop_tag = True
        return True

    with path.open("rb") as file:
        if not file.read(1):
            return Dataset(), False
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            try:
                dataset = read_partial(cast(BinaryIO, content), should_stop, force=True, specific_tags=list(tags))
            except ValueError:
                if tags:  # A skipped element ends beyond the file, where a memory map cannot seek.
                    return read_partial_dataset(path, stop_tag)
                raise
    return dataset, has_reached_stop_tag


def read_dataset(path: Path) -> Dataset:
    """Read a whole file, and refuse a truncated one. A missing Transfer Syntax UID is inferred from the encoding."""
    dataset, _ = read_partial_dataset(path, _TAG_AFTER_ALL)
    if "SOPClassUID" not in dataset:
        raise InputError(f"{path}: the file is not DICOM, or is cut off. Copy or export the file again.")
    for element in dataset.values():
        if isinstance(element, RawDataElement) and len(element.value or b"") < element.length < _UNDEFINED_LENGTH:
            raise InputError(f"{path}: the file cannot be read, because it is cut off. Copy or export the file again.")
    if "TransferSyntaxUID" not in dataset.file_meta:
        encoding = cast(tuple[bool, bool], dataset.original_encoding)
        dataset.file_meta.TransferSyntaxUID = _TRANSFER_SYNTAX_BY_ENCODING[encoding]
    return dataset


@contextmanager
def open_dataset(path: Path, expected_sop_class: uid.UID, description: str) -> Iterator[Dataset]:
    """Read a file of `expected_sop_class`, and yield its dataset inside `translate_dicom_errors`."""
    with translate_dicom_errors(path, description):
        sop_class = read_partial_dataset(path, _TAG_AFTER_GROUP_8)[0].get("SOPClassUID")
        if sop_class is None:
            raise InputError(f"{path}: not a DICOM file. Specify {description}.")
        if sop_class != expected_sop_class:
            hint = ", as photon plans are" if sop_class == uid.RTPlanStorage else ""
            raise InputError(f"{path}: the object is {get_sop_class_name(sop_class)}{hint}. Specify {description}.")
        yield read_dataset(path)


def get_sop_class_name(sop_class: str) -> str:
    """Return the name of a SOP Class UID, such as "RT Ion Plan"."""
    return uid.UID(sop_class).name.removesuffix(" Storage")


def normalise_dicom_date(value: str) -> str:
    """Return a date as YYYYMMDD. Older systems write separators, as in 2026.01.05."""
    return re.sub(r"[-./]", "", value)


def get_text(dataset: Dataset, keyword: str) -> str:
    """Return an attribute as text without padding, or "" if it is absent or empty."""
    return str(dataset.get(keyword) or "").strip()
