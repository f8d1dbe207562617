"""The directory layouts in which a dataset of image files is recognised."""

from pathlib import Path

from opentps_stfrue.datasets.entry import DatasetEntry
from opentps_stfrue.datasets.layouts import default, dicom_archive, pancreatic, synthrad
from opentps_stfrue.datasets.pairing import ScanPairing

LAYOUTS = (synthrad.find_synthrad_entries, pancreatic.find_pancreatic_entries)
"""The public datasets. Each function lists the scans in a directory, or none for another layout."""


def find_entries(directory: Path) -> tuple[list[DatasetEntry], list[ScanPairing]]:
    """Return the scans in `directory` and, if it is a clinic's DICOM archive, what became of each CBCT."""
    entries = next(filter(None, (find_layout_entries(directory) for find_layout_entries in LAYOUTS)), None)
    if entries:
        return entries, []
    if dicom_archive.is_dicom_archive(directory):
        return dicom_archive.pair_archive_scans(directory)
    return default.find_default_entries(directory), []
