"""A simulated dataset of small neck phantoms, and copying its patients."""

import shutil

import SimpleITK as sitk

import opentps_stfrue as stfrue
from opentps_stfrue.simulation.phantom import create_neck_phantom

PATIENTS = tuple(f"p{index:02}" for index in range(14))
"""A random split has 4 training patients, 9 calibration patients and 1 test patient."""

VOXEL_MM = 6.0


def create_short_neck(fat_loss_mm=0.0):
    """Return the eight central slices of the neck phantom."""
    return create_neck_phantom(VOXEL_MM, fat_loss_mm)[0][:, :, 6:14]


def simulate_cohort(directory, patients=PATIENTS):
    """Write a dataset in which each of `patients` has another build, and return its directory."""
    ct_paths = [directory / f"{patient}.nii.gz" for patient in patients]
    for index, path in enumerate(ct_paths):
        sitk.WriteImage(create_short_neck(fat_loss_mm=0.6 * index), path)
    return stfrue.simulate(ct_paths, out=directory / "dataset", site="neck").folder


def copy_patients(dataset, patients, destination, excluded_files=()):
    """Copy `patients` into a new dataset, without the files that match a pattern of `excluded_files`."""
    for patient in patients:
        shutil.copytree(dataset / patient, destination / patient, ignore=shutil.ignore_patterns(*excluded_files))
    return destination


def write_split_table(dataset, **patients_by_role):
    rows = [f"{patient},{role}\n" for role, patients in patients_by_role.items() for patient in patients]
    (dataset / "split.csv").write_text("patient,split\n" + "".join(rows))
