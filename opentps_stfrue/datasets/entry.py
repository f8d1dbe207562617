"""One scan of a dataset, before its images are read."""

from dataclasses import dataclass, field
from pathlib import Path

from opentps_stfrue.imaging.sidecar import ScanSidecar
from opentps_stfrue.runtime.serialization import compute_short_hash


@dataclass(frozen=True)
class DatasetEntry:
    """The files and the description of one CBCT and its reference CT.

    Attributes:
        patient: The patient's name in the dataset.
        scan: The scan's name, which is empty for a patient's only scan.
        has_planning: Whether the scan has a planning CT besides its reference CT.
        files: The paths of `cbct`, `ct` and optionally `pct` and `mask`, or of `arrays` in a prepared dataset.
        description: What the scan's own `scan.toml` states. It overrides `dataset.toml`.
        defaults: What the directory layout implies. `dataset.toml` overrides it.
        planning_files: The paths of the planning CT's `structures` and `plan`, if they exist.
    """

    patient: str
    scan: str
    has_planning: bool
    files: dict[str, Path] = field(compare=False)
    description: ScanSidecar = field(default_factory=ScanSidecar, compare=False)
    defaults: ScanSidecar = field(default_factory=ScanSidecar, compare=False)
    planning_files: dict[str, Path] = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        return f"{self.patient}/{self.scan}" if self.scan else self.patient

    @property
    def name_hashes(self) -> set[str]:
        """The hashes of the patient's names. A model bundle stores these, and never the names."""
        return {compute_short_hash(name) for name in (self.patient, self.description.source) if name}
