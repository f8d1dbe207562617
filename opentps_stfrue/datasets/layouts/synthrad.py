"""The layout of SynthRAD2023 and SynthRAD2025 as downloaded: `Task2/REGION/PATIENT`."""

from dataclasses import replace
from pathlib import Path

from opentps_stfrue.datasets.entry import DatasetEntry
from opentps_stfrue.datasets.layouts.default import find_default_entries
from opentps_stfrue.imaging.directory_layout import list_subdirectories
from opentps_stfrue.imaging.sidecar import ScanSidecar

_BODY_PARTS = {"brain": "BRAIN", "pelvis": "PELVIS", "ab": "ABDOMEN", "hn": "HEADNECK", "th": "CHEST"}
"""The DICOM Body Part Examined of each region."""


def find_synthrad_entries(directory: Path) -> list[DatasetEntry]:
    """List the scans under `directory`, which is a region, `Task2`, or up to two levels above `Task2`."""
    return [
        replace(entry, defaults=ScanSidecar(site=_BODY_PARTS[region.name.lower()], different_days=True))
        for region in _find_region_directories(directory)
        if region.name.lower() in _BODY_PARTS
        for entry in find_default_entries(region)
    ]


def _find_region_directories(directory: Path) -> list[Path]:
    if _is_task_directory(directory.resolve().parent):
        return [directory.resolve()]
    children = list_subdirectories(directory)
    tasks = list(filter(_is_task_directory, (directory, *children)))
    if not tasks:
        tasks = [path for child in children for path in list_subdirectories(child) if _is_task_directory(path)]
    return [region for task in tasks for region in list_subdirectories(task)]


def _is_task_directory(path: Path) -> bool:
    return path.name.lower() == "task2"
