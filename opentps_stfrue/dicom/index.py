"""Index a directory of files, with any names and at any depth, by DICOM series and SOP instance.

Indexing reads a few attributes from the start of each file, and no pixel data.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path

from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement

from opentps_stfrue.dicom.dataset import (
    PIXEL_DATA_TAG,
    get_sop_class_name,
    get_text,
    normalise_dicom_date,
    read_partial_dataset,
    translate_dicom_errors,
)
from opentps_stfrue.dicom.redaction import redact_identifiers
from opentps_stfrue.dicom.references import read_referenced_series, read_referenced_uids
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.scan import ReferencedSeries
from opentps_stfrue.runtime.progress import ProgressCallback, ignore_progress

MAX_FILE_COUNT = 200_000

PLUGIN_MANUFACTURER = "opentps-stfrue"
"""The Manufacturer of the objects that this package writes."""


class DicomObjectType(StrEnum):
    """The types of DICOM object that a check reads. Each value is the name of the type in messages."""

    CT_SERIES = "CT series"
    PLAN = "plan"
    STRUCTURE_SET = "structure set"
    DOSE = "dose"
    REGISTRATION = "registration"


_OBJECT_TYPE_BY_SOP_CLASS: dict[str, DicomObjectType] = {
    uid.CTImageStorage: DicomObjectType.CT_SERIES,
    uid.EnhancedCTImageStorage: DicomObjectType.CT_SERIES,
    uid.LegacyConvertedEnhancedCTImageStorage: DicomObjectType.CT_SERIES,
    uid.RTIonPlanStorage: DicomObjectType.PLAN,
    uid.RTStructureSetStorage: DicomObjectType.STRUCTURE_SET,
    uid.RTDoseStorage: DicomObjectType.DOSE,
    uid.SpatialRegistrationStorage: DicomObjectType.REGISTRATION,
}
_MEDIA_STORAGE_SOP_CLASS_TAG = 0x00020002
_IMAGE_TYPE_TAG = 0x00080008
_SOP_CLASS_TAG = 0x00080016
_SOP_INSTANCE_TAG = 0x00080018
_SERIES_INSTANCE_TAG = 0x0020000E
_ROI_CONTOUR_SEQUENCE_TAG = 0x30060039

_LABEL_KEYWORDS = ("RTPlanLabel", "StructureSetLabel", "SeriesDescription", "ContentLabel")
_STATUS_KEYWORDS = ("PlanIntent", "ApprovalStatus", "DoseSummationType", "DoseType")
_DATE_KEYWORD_PREFIXES = ("RTPlan", "StructureSet", "Acquisition", "Series", "Content", "InstanceCreation")
_SCANNER_KEYWORDS = ("SeriesDescription", "ImageType", "ProtocolName", "ManufacturerModelName", "StationName")
_CONE_BEAM_PATTERN = re.compile(
    r"cbct|cone.?beam|patient verification|on.?board imager|\bobi\b|\bxvi\b|halcyon|hypersight|imaging.?ring",
    re.IGNORECASE,
)


@dataclass(frozen=True, eq=False)
class DicomObject:
    """A CT series, or one SOP instance of another type. Subscript it with a DICOM keyword to read an attribute."""

    object_type: DicomObjectType
    uid: str
    """The Series Instance UID of a CT series, and otherwise the SOP Instance UID."""
    paths: tuple[Path, ...]
    """The files of a CT series, or all the files that have the SOP Instance UID."""
    instance_uids: frozenset[str]

    @cached_property
    def header(self) -> Dataset:
        """The first file without its pixel data or contours. Access it inside `translate_errors`."""
        is_structure_set = self.object_type == DicomObjectType.STRUCTURE_SET
        stop_tag = _ROI_CONTOUR_SEQUENCE_TAG if is_structure_set else PIXEL_DATA_TAG
        with self.translate_errors():
            return read_partial_dataset(self.paths[0], stop_tag)[0]

    def translate_errors(self) -> AbstractContextManager[None]:
        """Return a context that converts a parser's exception into an `InputError` that names the first file."""
        return translate_dicom_errors(self.paths[0], f"a {self.object_type}")

    def __getitem__(self, keyword: str) -> str:
        """Return an attribute of the first file as text, which is empty if the attribute is absent."""
        with self.translate_errors():
            return get_text(self.header, keyword)

    def get_referenced_uids(self, sequence_keyword: str) -> set[str]:
        """Return the Referenced SOP Instance UIDs of the items of a sequence."""
        with self.translate_errors():
            return read_referenced_uids(self.header, sequence_keyword)

    @cached_property
    def referenced_series(self) -> ReferencedSeries:
        """The images on which a structure set was contoured."""
        with self.translate_errors():
            return read_referenced_series(self.header)

    @property
    def frame_of_reference_uids(self) -> frozenset[str]:
        """The frames of reference that the object states. Only a structure set can have several."""
        if self.object_type == DicomObjectType.STRUCTURE_SET:
            return self.referenced_series.frame_uids
        return frozenset({self["FrameOfReferenceUID"]} - {""})

    @property
    def patient_id(self) -> str:
        """The Patient ID in lower case."""
        return self["PatientID"].casefold()

    @property
    def is_cone_beam(self) -> bool:
        """Whether the description or the scanner's name marks a series as a CBCT. DICOM has no attribute for that."""
        return self.object_type == DicomObjectType.CT_SERIES and any(
            _CONE_BEAM_PATTERN.search(self[keyword]) for keyword in _SCANNER_KEYWORDS
        )

    @property
    def slice_count(self) -> int:
        frame_count = self["NumberOfFrames"]
        return len(self.instance_uids) * (int(frame_count) if frame_count.isdecimal() else 1)

    @property
    def timestamp(self) -> tuple[str, str]:
        """The date and time of acquisition or creation, in the format of `get_timestamp`."""
        return self.get_timestamp(*_DATE_KEYWORD_PREFIXES)

    def get_timestamp(self, *keyword_prefixes: str) -> tuple[str, str]:
        """Return (YYYYMMDD, HHMMSS) for the first prefix with a date, such as "Series" for SeriesDate, or ("", "")."""
        for prefix in keyword_prefixes:
            if self[f"{prefix}Date"]:
                return normalise_dicom_date(self[f"{prefix}Date"]), self[f"{prefix}Time"].replace(":", "")
        return "", ""

    def redact_text(self, text: str) -> str:
        """Return `text` without control characters, and without the name and birth date of this object's patient."""
        patients = [{keyword: self[keyword] for keyword in ("PatientName", "PatientBirthDate")}]
        words = "".join(filter(str.isprintable, text)).split()
        return redact_identifiers(" ".join(redact_identifiers(word, patients) for word in words), patients)

    def __str__(self) -> str:
        """Describe the object so that a user can distinguish it from others, without naming the patient."""
        date, time = self.timestamp
        label = next(filter(None, (self[keyword] for keyword in _LABEL_KEYWORDS)), self.paths[0].name)
        parts = (
            f'"{self.redact_text(label)}"',
            f"{self.slice_count} slices" if self.object_type == DicomObjectType.CT_SERIES else "",
            *(self[keyword].lower() for keyword in _STATUS_KEYWORDS),
            date and f"{date[:4]}-{date[4:6]}-{date[6:]} {time[:2]}:{time[2:4]}".rstrip(" :"),
        )
        return ", ".join(filter(None, parts))


@dataclass(frozen=True)
class DicomIndex:
    """The DICOM objects below a directory, sorted by type and UID."""

    directory: Path
    objects: tuple[DicomObject, ...]
    ignored_file_counts: Counter[str]
    """The number of files in each category that a check does not read, such as "MR Image" or "scouts"."""

    def get_objects(self, object_type: DicomObjectType) -> list[DicomObject]:
        return [dicom_object for dicom_object in self.objects if dicom_object.object_type == object_type]

    def find_by_path(self, path: Path) -> DicomObject | None:
        """Return the object that the file at `path` belongs to, if any."""
        for dicom_object in self.objects:
            if any(member.name == path.name and member.samefile(path) for member in dicom_object.paths):
                return dicom_object
        return None

    def create_missing_error(self, description: str, remedy: str) -> InputError:
        """Create the error for an input that the directory lacks. The message lists what the directory contains."""
        sop_class_names = {get_sop_class_name(dicom_object["SOPClassUID"]) for dicom_object in self.objects}
        categories = sorted(sop_class_names | self.ignored_file_counts.keys())
        contents = f", only {', '.join(categories)}" if categories else ""
        return InputError(f"{self.directory}: the directory holds no {description}{contents}. {remedy}")


@dataclass(frozen=True)
class _IndexEntry:
    """A file's position in the index."""

    object_type: DicomObjectType
    object_uid: str
    instance_uid: str


def index_directory(
    directory: Path,
    report_progress: ProgressCallback = ignore_progress,
    paths: list[Path] | None = None,
    error_messages: list[str] | None = None,
) -> DicomIndex:
    """Index all files below `directory`, or only `paths`.

    A damaged DICOM file is never skipped silently, because it may be a required input. It raises an `InputError`,
    unless `error_messages` is given to receive the message.
    """
    instance_uids_by_object: dict[tuple[DicomObjectType, str], dict[Path, str]] = defaultdict(dict)
    ignored_file_counts: Counter[str] = Counter()
    paths = list(iterate_files(directory)) if paths is None else paths
    for file_index, path in enumerate(paths):
        if not file_index % 200:
            report_progress(file_index / len(paths))
        try:
            with translate_dicom_errors(path, "DICOM"):
                entry = _classify_file(path)
        except InputError as error:
            if error_messages is None:
                raise
            error_messages.append(str(error))
            continue
        if isinstance(entry, _IndexEntry):
            instance_uids_by_object[entry.object_type, entry.object_uid][path] = entry.instance_uid or str(path)
        else:
            ignored_file_counts[entry] += 1
    objects = tuple(
        DicomObject(object_type, object_uid, tuple(uid_by_path), frozenset(uid_by_path.values()))
        for (object_type, object_uid), uid_by_path in sorted(instance_uids_by_object.items())
    )
    return DicomIndex(directory, objects, ignored_file_counts)


def is_dicom_file(path: Path) -> bool:
    """Return whether the file has the DICOM preamble, or starts like a DICOM dataset without one.

    Such a dataset starts with an element of group 2 or 8, and has one of the standard's UIDs in its first kilobyte.
    """
    with translate_dicom_errors(path, "a file"), path.open("rb") as file:
        first_bytes = file.read(1024)
    has_preamble = first_bytes[128:132] == b"DICM"
    return has_preamble or (first_bytes[:2] in (b"\2\0", b"\10\0") and b"1.2.840.10008." in first_bytes)


def iterate_files(directory: Path) -> Iterator[Path]:
    """Yield the files below `directory` in sorted order, following each symbolic link to a directory at most once.

    The temporary directories of this package and the metadata files of macOS are skipped.
    """

    def raise_input_error(error: OSError) -> None:
        raise InputError(f"{error.filename}: the directory cannot be read ({error.strerror}). Check its permissions.")

    visited_directories = set()
    file_count = 0
    for parent, subdirectory_names, file_names in os.walk(directory, onerror=raise_input_error, followlinks=True):
        real_parent = os.path.realpath(parent)
        if real_parent in visited_directories:
            subdirectory_names.clear()
            continue
        visited_directories.add(real_parent)
        subdirectory_names[:] = sorted(
            name for name in subdirectory_names if not name.startswith((".stfrue-", "__MACOSX"))
        )
        file_count += len(file_names)
        if file_count > MAX_FILE_COUNT:
            raise InputError(
                f"{directory}: the directory holds over {MAX_FILE_COUNT:,} files. Specify the directory of one patient."
            )
        paths = (Path(parent, name) for name in sorted(file_names) if not name.startswith("._"))
        yield from filter(Path.is_file, paths)


def lacks_dose_grid(header: Dataset, has_pixel_data: bool) -> bool:
    """Return whether an RT Dose holds only DVHs, points or one plane. A truncated grid does not count."""
    if "DoseSummationType" not in header:  # It follows the image attributes, so these may be truncated.
        return False
    if not header.get("Rows") or int(header.get("NumberOfFrames") or 1) == 1:
        return True
    return not has_pixel_data and "DVHSequence" in header and "ReferencedRTPlanSequence" in header


def _classify_file(path: Path) -> _IndexEntry | str:
    """Return the file's index entry, or the name of its category if a check does not read such files."""
    if not is_dicom_file(path) and path.suffix.lower() != ".dcm":
        return "files that are not DICOM"
    tags = (_IMAGE_TYPE_TAG, _SOP_CLASS_TAG, _SOP_INSTANCE_TAG, _SERIES_INSTANCE_TAG)
    dataset, is_complete = read_partial_dataset(path, _SERIES_INSTANCE_TAG + 1, tags)
    file_meta = getattr(dataset, "file_meta", dataset)
    sop_class = _get_raw_text(dataset, _SOP_CLASS_TAG) or _get_raw_text(file_meta, _MEDIA_STORAGE_SOP_CLASS_TAG)
    object_type = _OBJECT_TYPE_BY_SOP_CLASS.get(sop_class)
    instance_uid = _get_raw_text(dataset, _SOP_INSTANCE_TAG)
    if object_type is None and re.fullmatch(r"\d+(\.\d+){3,}", sop_class):
        return get_sop_class_name(sop_class)
    if object_type == DicomObjectType.DOSE and lacks_dose_grid(*read_partial_dataset(path, PIXEL_DATA_TAG)):
        return "RT Doses without a 3D grid"
    if object_type is None or not is_complete:
        raise InputError(f"{path}: the DICOM file is damaged or cut off. Export the file again, or remove it.")
    if "LOCALIZER" in _get_raw_text(dataset, _IMAGE_TYPE_TAG):
        return "scouts"
    is_series = object_type == DicomObjectType.CT_SERIES
    object_uid = _get_raw_text(dataset, _SERIES_INSTANCE_TAG) if is_series else instance_uid
    return _IndexEntry(object_type, object_uid or "none", instance_uid)


def _get_raw_text(dataset: Dataset, tag: int) -> str:
    """Return an element's value, or "" if it is truncated. Bypassing pydicom's conversion nearly halves the time."""
    element = dataset.get_item(tag)
    if not isinstance(element, RawDataElement):
        return str(element.value or "") if element else ""
    if not element.value or len(element.value) != element.length:
        return ""
    return element.value.decode("ascii", "replace").strip(" \0")
