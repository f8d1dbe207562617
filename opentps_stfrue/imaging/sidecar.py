"""Sidecar files: TOML files beside a scan, with the acquisition metadata that a NIfTI or MetaImage file cannot hold.

A scan's or patient's directory may have a scan.toml, and a dataset's root a dataset.toml. The file nearest to the scan
takes precedence.
"""

import os
import tomllib
import unicodedata
from pathlib import Path

from pydantic import Field, field_validator

from opentps_stfrue.errors import InputError, translate_read_errors
from opentps_stfrue.runtime.serialization import FrozenModel
from opentps_stfrue.runtime.text_files import read_text

ACQUISITION_KEYWORDS = {
    "scanner": "ManufacturerModelName",
    "kvp": "KVP",
    "protocol": "ProtocolName",
    "site": "BodyPartExamined",
}
"""The sidecar fields that are compared with a model's calibration, each with its DICOM keyword."""

SIMULATED_KEYWORD = "Simulated"
"""The key that marks a simulated CBCT in `Scan.tags`. It is not a DICOM keyword."""


class ScanSidecar(FrozenModel):
    """The content of a sidecar file. The field names are its keys, and None means unknown."""

    scanner: str | None = None
    """The model name of the CBCT scanner."""
    kvp: float | None = Field(default=None, gt=0)
    protocol: str | None = None
    site: str | None = None
    """The body site."""
    simulated: bool | None = None
    different_days: bool | None = None
    """Whether the CBCT and its reference CT were acquired on different days."""
    source: str | None = None
    """Another name of this patient."""
    fingerprints: tuple[str, ...] | None = None
    """The hashes that identify the CT from which the scan was simulated."""
    settings: dict[str, float] | None = None
    """The parameters of the simulation."""

    @field_validator("kvp", mode="before")
    @classmethod
    def _parse_kvp(cls, kvp: object) -> object:
        """Accept text such as "120 kVp". Blank text and "0" mean unknown."""
        if not isinstance(kvp, str):
            return kvp
        return float(kvp.lower().rstrip("kvp ") or 0) or None

    @field_validator("scanner", "protocol", "site")
    @classmethod
    def _normalise_text(cls, text: str | None) -> str | None:
        return unicodedata.normalize("NFC", text or "").strip() or None

    def merge_with_defaults(self, defaults: "ScanSidecar") -> "ScanSidecar":
        """Return a copy in which each unknown field has its value from `defaults`."""
        return defaults.copy_with_changes(**self.model_dump(exclude_none=True))


def read_sidecar(path: Path) -> ScanSidecar:
    """Read a sidecar file, whose keys may have any letter case. A missing file gives an empty sidecar."""
    if not path.exists():
        return ScanSidecar()
    with translate_read_errors(path, "TOML", 'Write one setting a line, such as scanner = "TrueBeam".'):
        document = tomllib.loads(read_text(path).replace("\xa0", " "))
        fields = {key.lower(): value for key, value in document.items()}
        for key, value in document.items():
            if fields[key.lower()] != value:
                raise InputError(f"{path}: {key} is set twice, in different letter case. Remove one of the lines.")
        unknown_keys = fields.keys() - ScanSidecar.model_fields.keys()
        if unknown_keys:
            raise InputError(
                f'{path}: there is no setting "{min(unknown_keys)}". Use {", ".join(ScanSidecar.model_fields)}.'
            )
        return ScanSidecar.parse(fields)


def read_cbct_sidecars(cbct_path: Path) -> ScanSidecar:
    """Merge the sidecars that apply to a dataset's CBCT, which is named "cbct". Any other scan has an empty sidecar."""
    sidecar = ScanSidecar()
    is_dataset_cbct = cbct_path.name.lower().partition(".")[0] == "cbct"
    if not is_dataset_cbct or not os.path.exists(cbct_path):  # noqa: PTH110 - Path.exists raises PermissionError
        return sidecar
    parents = cbct_path.absolute().parents[:3]  # The CBCT is in DATASET/PATIENT or in DATASET/PATIENT/SCAN.
    scan_files = [directory / "scan.toml" for directory in parents[:2]]
    dataset_files = [directory / "dataset.toml" for directory in parents[1:]]
    for path in scan_files + dataset_files:
        sidecar = sidecar.merge_with_defaults(read_sidecar(path))
    return sidecar
