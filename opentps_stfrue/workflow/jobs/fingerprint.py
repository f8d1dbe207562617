"""The fingerprint of a check, which tells a course whether a stored result is still valid.

A fingerprint is `SCAN-REQUEST`. SCAN is the digest of the CBCT's content, by which a course recognises its scans in
the output of any earlier release. REQUEST is the digest of all else that can change the result: the content of every
input file, the options, and the calculating code. Moving the patient's directory changes neither.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from opentps_stfrue.dicom.readers.rt_dose import DoseFiles
from opentps_stfrue.dicom.readers.slice_geometry import SliceStack
from opentps_stfrue.errors import translate_read_errors
from opentps_stfrue.imaging.sidecar import read_cbct_sidecars
from opentps_stfrue.runtime.hashing import compute_digest, get_calculation_digest
from opentps_stfrue.settings.choices import InputRole
from opentps_stfrue.settings.options import CheckRequest
from opentps_stfrue.settings.paths import STARTER_MODEL
from opentps_stfrue.synthesis.bundle.model_card import STARTER_DIRECTORY
from opentps_stfrue.treatment.plan import Plan

_DIGEST_LENGTH = 8
_DETACHED_HEADER_SUFFIXES = (".mhd", ".nhdr")
_DATA_FILE_LINE = re.compile(r"(?im)^(?:ElementDataFile *=|data ?file:) *(.*\S)")


def compute_file_digest(path: Path) -> str:
    with translate_read_errors(path, "a file", "Check its permissions."), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_job_fingerprint(request: CheckRequest, get_file_digest: Callable[[Path], str] = compute_file_digest) -> str:
    """Return the fingerprint of a check.

    Args:
        request: A request whose `inputs.patient_export` is an `Inputs`, so that every input has been selected.
        get_file_digest: `compute_file_digest`, or a cache of it, since the scans of a course share most files.
    """
    inputs = request.inputs.patient_export
    # Sorted, because the names of DICOM files, and so their order, mean nothing.
    input_digests = {
        role.value: sorted(map(get_file_digest, list_input_files(getattr(inputs, role)))) for role in InputRole
    }
    sidecar = read_cbct_sidecars(inputs.cbct).model_dump() if isinstance(inputs.cbct, Path) else None
    # In a directory of masks, each file's name is the name of its structure.
    mask_paths = list_input_files(inputs.structures) if Path(inputs.structures).is_dir() else ()
    named_masks = [(path.name, get_file_digest(path)) for path in mask_paths]
    options = request.model_dump(mode="json", exclude={"inputs": True, "site_file": True, "machine": {"site_file"}})
    option_digests = [list(map(get_file_digest, list_input_files(value))) for value in _list_path_options(request)]

    scan_digest = compute_digest(input_digests[InputRole.CBCT])
    request_digest = compute_digest(
        input_digests, sidecar, named_masks, options, option_digests, get_calculation_digest()
    )
    return f"{scan_digest[:_DIGEST_LENGTH]}-{request_digest[:_DIGEST_LENGTH]}"


def _list_path_options(request: CheckRequest) -> list[object]:
    """Return the values of the options that can name a file or a directory."""
    model = request.synthesis.model
    return [
        *request.machine.list_beam_models(),
        request.machine.scanner,
        STARTER_DIRECTORY if model == STARTER_MODEL else model,
        request.inputs.goals,
        request.inputs.cbct_structures,
        request.alignment.match_on,
    ]


def list_input_files(source: object) -> Iterator[Path]:
    """Yield the files that hold an input. A value that is no path, such as None or "generic", has none."""
    match source:
        case SliceStack():
            yield from dict.fromkeys(frame.path for plane in source.planes for frame in plane)
        case DoseFiles():
            yield from source.paths
        case Plan():
            yield Path(source.source)
        case str() | Path() if Path(source).is_dir():
            yield from filter(Path.is_file, sorted(Path(source).rglob("*")))
        case str() | Path() if Path(source).is_file():
            path = Path(source)
            yield path
            if path.suffix.lower() in _DETACHED_HEADER_SUFFIXES:
                data_file_names = _DATA_FILE_LINE.findall(path.read_text("latin-1"))
                yield from filter(Path.is_file, (path.parent / name for name in data_file_names))
