"""A dataset of CBCT and CT pairs, as image files or as prepared arrays. Only image files need SimpleITK."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from opentps_stfrue.datasets import prepared
from opentps_stfrue.datasets.entry import DatasetEntry
from opentps_stfrue.datasets.pairing import PairingOutcome, ScanPairing
from opentps_stfrue.datasets.sample import TrainingSample
from opentps_stfrue.datasets.split import Split, read_split
from opentps_stfrue.errors import InputError, translate_read_errors
from opentps_stfrue.imaging.sidecar import read_sidecar
from opentps_stfrue.runtime.progress import ProgressCallback, ignore_progress
from opentps_stfrue.runtime.serialization import compute_short_hash


@dataclass(frozen=True)
class ScanDataset:
    """The scans of a dataset directory. Their images are loaded one scan at a time.

    Attributes:
        split: The content of the dataset's `split.csv`, or None if it has none.
        deform: Whether each reference CT is deformed to its CBCT when it is loaded.
        pairings: For a clinic's DICOM archive, what became of each CBCT. It is empty for any other dataset.
    """

    directory: Path
    entries: tuple[DatasetEntry, ...]
    split: Split | None
    deform: bool = False
    pairings: tuple[ScanPairing, ...] = ()

    @property
    def patients(self) -> list[str]:
        return sorted({entry.patient for entry in self.entries})

    @property
    def has_planning(self) -> bool:
        """Whether every scan has a planning CT."""
        return all(entry.has_planning for entry in self.entries)

    @property
    def missing_planning_message(self) -> str:
        """The count of scans without a planning CT. It names no patient, because a shared bundle stores warnings."""
        missing_count = sum(not entry.has_planning for entry in self.entries)
        return f"{missing_count} of {len(self.entries)} scans have no planning CT"

    @property
    def entries_with_structures(self) -> list[DatasetEntry]:
        return [entry for entry in self.entries if entry.has_planning and "structures" in entry.planning_files]

    @property
    def is_prepared(self) -> bool:
        return all("arrays" in entry.files for entry in self.entries)

    def select_patients(self, patients: Collection[str]) -> Self:
        return replace(self, entries=tuple(entry for entry in self.entries if entry.patient in patients))

    def group_by_site(self) -> dict[str, Self]:
        """Return the scans of each stated body site, by its name in lower case. The name is empty if none is stated."""
        entries_by_site = defaultdict(list)
        for entry in self.entries:
            entries_by_site[(entry.description.site or "").casefold()].append(entry)
        return {site: replace(self, entries=tuple(entries)) for site, entries in entries_by_site.items()}

    def load_sample(self, entry: DatasetEntry, with_guide: bool = False) -> TrainingSample:
        """Load one scan. For image files, the guide (the deformed planning CT) is computed only if `with_guide`."""
        if "arrays" in entry.files:
            sample = prepared.read_sample(entry.files["arrays"])
            return replace(sample, metadata=sample.metadata.copy_with_changes(description=entry.description))
        from opentps_stfrue.datasets.preprocessing import preprocess_entry

        return preprocess_entry(entry, self.deform, with_guide)

    def iterate_samples(
        self, report_progress: ProgressCallback = ignore_progress, with_guide: bool = False
    ) -> Iterator[tuple[DatasetEntry, TrainingSample]]:
        """Yield each entry with its sample, and raise an `InputError` if a patient appears under two names."""
        patients_by_fingerprint: dict[str, str] = {}
        for index, entry in enumerate(self.entries):
            report_progress(index / len(self.entries))
            sample = self.load_sample(entry, with_guide)
            self._register_patient(entry, sample, patients_by_fingerprint)
            yield entry, sample

    def cache_samples(
        self, directory: Path, report_progress: ProgressCallback = ignore_progress, with_guide: bool = False
    ) -> Self:
        """Write each scan's arrays to `directory`, and return the dataset that reads them.

        The arrays that an earlier run wrote are reused, unless the scan's files have changed. A scan of an archive that
        cannot be used is left out, and its pairing states why.
        """
        if self.is_prepared:
            return self
        directory.mkdir(exist_ok=True)
        patients_by_fingerprint: dict[str, str] = {}
        cached_entries = []
        pairings = {(pairing.patient, pairing.scan): pairing for pairing in self.pairings}
        for index, entry in enumerate(self.entries):
            report_progress(index / len(self.entries))
            cache_key = _compute_json_hash([_describe_files(entry), self.deform, with_guide])
            array_path = directory / f"{cache_key}.npy"
            try:
                if not array_path.exists():
                    prepared.write_sample(self.load_sample(entry, with_guide), array_path)
            except InputError as error:
                if not pairings:
                    raise
                key = (entry.patient, entry.scan)
                pairings[key] = replace(pairings[key], outcome=PairingOutcome.UNUSABLE_IMAGES, detail=str(error))
                continue
            self._register_patient(entry, prepared.read_sample(array_path), patients_by_fingerprint)
            description = prepared.read_entry(array_path).defaults
            cached_entries.append(replace(entry, files=entry.files | {"arrays": array_path}, description=description))
        _require_paired_scans(self.directory, cached_entries, list(pairings.values()))
        return replace(self, entries=tuple(cached_entries), pairings=tuple(pairings.values()))

    def compute_fingerprint(self) -> str:
        """Return a hash that changes when any file of the dataset changes."""
        return _compute_json_hash([list(map(_describe_files, self.entries)), self.split, self.deform])

    def _register_patient(
        self, entry: DatasetEntry, sample: TrainingSample, patients_by_fingerprint: dict[str, str]
    ) -> None:
        """Add the sample's fingerprints to `patients_by_fingerprint`, unless they belong to another patient."""
        for fingerprint in sample.metadata.fingerprints:
            first_patient = patients_by_fingerprint.setdefault(fingerprint, entry.patient)
            if first_patient != entry.patient:
                raise InputError(
                    f"{self.directory}: {first_patient} and {entry.patient} have the same CT or Patient ID, so they "
                    "are one patient. Move their scans into subdirectories of one patient directory, or assign each "
                    "person a distinct ID."
                )


def open_dataset(directory: Path, deform: bool = False) -> ScanDataset:
    """List the scans in `directory`, in any known layout, and read its `dataset.toml` and `split.csv`."""
    entries, pairings = _find_entries(directory, deform)
    _require_paired_scans(directory, entries, pairings)
    if not entries:
        raise InputError(
            f"{directory}: the dataset holds no patients. Create a directory for each patient, with cbct.nii.gz and "
            "ct.nii.gz."
        )
    duplicate_names = [name for name, count in Counter(map(str, entries)).items() if count > 1]
    if duplicate_names:
        raise InputError(f"{directory}: the dataset holds {duplicate_names[0]} twice. Remove or rename one.")

    paths_by_name = {path.name.lower(): path for path in directory.iterdir()}
    dataset_sidecar = read_sidecar(paths_by_name.get("dataset.toml", directory / "dataset.toml"))
    described_entries = []
    for entry in entries:
        defaults = dataset_sidecar.merge_with_defaults(entry.defaults)
        described_entries.append(replace(entry, description=entry.description.merge_with_defaults(defaults)))
    dataset = ScanDataset(directory, tuple(described_entries), None, deform or bool(pairings), tuple(pairings))
    if "split.csv" in paths_by_name:
        return replace(dataset, split=read_split(paths_by_name["split.csv"], dataset.patients))
    return dataset


def get_patient_hashes(entry: DatasetEntry, sample: TrainingSample) -> set[str]:
    """Return every hash by which a bundle recognises the patient: of the names, the CTs and the Patient ID."""
    return entry.name_hashes | set(sample.metadata.fingerprints)


def _require_paired_scans(directory: Path, entries: Sequence[DatasetEntry], pairings: Sequence[ScanPairing]) -> None:
    if pairings and not entries:
        examples = "\n".join(f"  {pairing}" for pairing in pairings[:5])
        raise InputError(
            f"{directory}: no CBCT of the archive has a usable repeat CT. Export each patient's plan, structures, "
            f"planning CT, repeat CTs and CBCTs into one directory.\n{examples}"
        )


def _find_entries(directory: Path, deform: bool) -> tuple[list[DatasetEntry], list[ScanPairing]]:
    if not directory.is_dir():
        raise InputError(f"{directory}: the dataset is not a directory. Specify the parent of the patient directories.")
    if not prepared.is_prepared(directory):
        from opentps_stfrue.datasets.layouts.registry import find_entries

        return find_entries(directory)
    entries = prepared.find_prepared_entries(directory)
    if deform and not all(prepared.read_sample(entry.files["arrays"]).metadata.deformed for entry in entries):
        raise InputError(
            f"{directory}: the dataset was prepared without `deform`. Prepare it again with that option.", "deform"
        )
    return entries, []


def _compute_json_hash(value: object) -> str:
    """Hash plain data as JSON, so that the hash does not depend on the names of classes."""
    return compute_short_hash(json.dumps(value, sort_keys=True))


def _describe_files(entry: DatasetEntry) -> list[object]:
    """Return the entry's name and description, and the name, size and modification time of each of its files."""
    description: list[object] = [str(entry), entry.description.model_dump(exclude_none=True)]
    for path in entry.files.values():
        with translate_read_errors(path, "an image", "Check the path and its permissions."):
            files = sorted(path.rglob("*")) if path.is_dir() else [path]
            description += [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return description
