"""The default layout: a directory for each patient, with a subdirectory for each scan if there are several."""

from pathlib import Path

from opentps_stfrue.datasets.entry import DatasetEntry
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.directory_layout import (
    IMAGE_ROLES,
    find_image_files,
    find_planning_files,
    list_subdirectories,
)
from opentps_stfrue.imaging.sidecar import read_sidecar

_IGNORED_DIRECTORIES = ("overview", "overviews")
"""SynthRAD stores its preview images in these, beside the patients."""


def find_default_entries(directory: Path) -> list[DatasetEntry]:
    """List the scans of every patient directory in `directory`."""
    if find_image_files(directory):
        raise InputError(
            f"{directory}: the dataset is one patient's directory. Specify the parent of all patient directories."
        )
    return [
        entry
        for patient_directory in list_subdirectories(directory)
        if patient_directory.name.lower() not in _IGNORED_DIRECTORIES
        for entry in _find_patient_entries(patient_directory)
    ]


def _find_patient_entries(patient_directory: Path) -> list[DatasetEntry]:
    """List one patient's scans. An image in the patient directory, such as the planning CT, belongs to each scan."""
    patient_images = find_image_files(patient_directory)
    patient_sidecar = read_sidecar(patient_directory / "scan.toml")
    images_by_directory = {
        directory: images
        for directory in list_subdirectories(patient_directory)
        if directory.name.lower() not in (*IMAGE_ROLES, "structures") and (images := find_image_files(directory))
    }
    if "cbct" in patient_images or not images_by_directory:
        images_by_directory = {patient_directory: patient_images} | images_by_directory

    entries = []
    for directory, scan_images in images_by_directory.items():
        files = patient_images | scan_images
        if "cbct" not in scan_images or "ct" not in files:
            role = "ct" if "cbct" in scan_images else "cbct"
            raise InputError(
                f"{directory}: the scan has no {role} image. Add {role}.nii.gz (or .mha, .nrrd, or a DICOM directory "
                f"named {role}), or move the directory out of the dataset."
            )
        planning_files = find_planning_files(directory)
        if "pct" not in scan_images:
            planning_files = find_planning_files(patient_directory) | planning_files
        entries.append(
            DatasetEntry(
                patient=patient_directory.name,
                scan="" if directory == patient_directory else directory.name,
                has_planning="pct" in files,
                files=files,
                description=read_sidecar(directory / "scan.toml").merge_with_defaults(patient_sidecar),
                planning_files=planning_files,
            )
        )
    return entries
