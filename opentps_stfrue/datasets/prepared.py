"""Reading and writing a prepared dataset, which training can read without SimpleITK.

The directory holds the index `prepared.json` and, for each scan, its arrays (`.npy`) and its metadata (`.json`).
"""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from opentps_stfrue.datasets.entry import DatasetEntry
from opentps_stfrue.datasets.sample import VOLUME_NAMES, SampleMetadata, TrainingSample
from opentps_stfrue.errors import InputError, translate_read_errors

FORMAT_VERSION = 1

_INDEX_FILE_NAME = "prepared.json"
_REMEDY = "Copy the dataset again, or prepare it again."


def is_prepared(directory: Path) -> bool:
    return (directory / _INDEX_FILE_NAME).exists()


def find_prepared_entries(directory: Path) -> list[DatasetEntry]:
    """Read the entries that the index lists."""
    index_path = directory / _INDEX_FILE_NAME
    with translate_read_errors(index_path, "a prepared dataset", _REMEDY):
        index = json.loads(index_path.read_bytes())
        if index["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{directory}: the prepared dataset has a newer format ({index['format_version']}) than this release "
                f"reads ({FORMAT_VERSION}). Upgrade opentps-stfrue."
            )
        array_paths = [directory / Path(name).name for name in index["scans"]]
    return list(map(read_entry, array_paths))


def read_entry(array_path: Path) -> DatasetEntry:
    metadata = read_sample(array_path).metadata
    files = {"arrays": array_path}
    return DatasetEntry(metadata.patient, metadata.scan, metadata.has_planning, files, defaults=metadata.description)


def read_sample(array_path: Path) -> TrainingSample:
    """Open a scan as a memory map, so that only the voxels that are used are read."""
    metadata_path = array_path.with_suffix(".json")
    with translate_read_errors(metadata_path, "the metadata of a prepared scan", _REMEDY):
        metadata = SampleMetadata.parse(json.loads(metadata_path.read_bytes()))
    min_volume_count = 5 if metadata.has_planning else 3
    with translate_read_errors(array_path, f"the arrays of {metadata.patient}", _REMEDY):
        stack = np.asarray(np.lib.format.open_memmap(array_path, mode="r"))
        if stack.dtype != "i2" or stack.ndim != 4 or not min_volume_count <= stack.shape[1] <= len(VOLUME_NAMES):
            raise ValueError(
                f"the array is {stack.dtype} of shape {stack.shape}; expected int16 of shape [slice, volume, row, "
                f"column] with {min_volume_count} to {len(VOLUME_NAMES)} volumes"
            )
    return TrainingSample(metadata, stack)


def write_sample(sample: TrainingSample, array_path: Path) -> None:
    """Write a scan. `array_path` is created last and atomically, so its existence means that the scan is complete."""
    array_path.with_suffix(".json").write_text(sample.metadata.model_dump_json(indent=1) + "\n", encoding="utf-8")
    partial_path = array_path.with_suffix(".partial")
    with partial_path.open("wb") as file:
        np.save(file, sample.stack)
    partial_path.replace(array_path)


def write_index(entries: Iterable[DatasetEntry], directory: Path) -> None:
    index = {"format_version": FORMAT_VERSION, "scans": [entry.files["arrays"].name for entry in entries]}
    (directory / _INDEX_FILE_NAME).write_text(json.dumps(index, indent=1) + "\n", encoding="utf-8")
