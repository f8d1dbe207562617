"""One patient of a clinic's archive: a plan with its CT and structures, repeat CTs and CBCTs, all as DICOM."""

from dataclasses import replace

import numpy as np
import SimpleITK as sitk
from contourpy import contour_generator
from pydicom import uid

from opentps_stfrue.dicom.writers.rt_ion_plan import write_plan
from opentps_stfrue.imaging.grid import get_array_view, indices_to_points
from tests.builders.dicom_export import (
    GENERIC_SOURCE_AXIS_DISTANCES_MM,
    PATIENT_ATTRIBUTES,
    SPOT_POSITIONS_MM,
    edit_dicom_file,
    read_first_dataset,
    set_referenced_series,
)
from tests.builders.dicom_files import create_circle, write_rtstruct, write_series
from tests.builders.plans import create_spot_plan

CBCT_ATTRIBUTES = {"ManufacturerModelName": "Patient Verification", "KVP": "125"}
"""As in a real Varian export, there is no protocol name. The body part is missing too."""


def write_scan(image, directory, date, offset_mm=(0, 0, 0), frame=None, **elements):
    """Write a series of the patient whose ID is the name of the parent of `directory`, by default in a new frame."""
    image = sitk.Image(image)
    image.SetOrigin(np.add(image.GetOrigin(), offset_mm).tolist())
    directory.parent.mkdir(parents=True, exist_ok=True)
    tags = {"PatientID": directory.parent.name, "SeriesDate": date} | elements
    return write_series(image, directory, frame or uid.generate_uid(), **tags)


def write_planning(directory, ct, date, name="planning", plan=None, masks=None, machine=None):
    """Write a planning CT with a structure set and a plan of the same day, and return the CT's frame of reference."""
    frame = uid.generate_uid()
    ct_directory = write_scan(ct, directory / name, date, frame=frame)
    contours = {"CTV": [create_circle(15, z) for z in (-5, 5)]}
    if masks:
        contours = {structure: trace_contours(mask) for structure, mask in masks.items()}
    structures = set_referenced_series(write_rtstruct(directory / f"{name}.rs", contours, frame), ct_directory)
    edit_dicom_file(structures, PatientID=directory.name)
    plan = plan or create_spot_plan(120, 90, spots=SPOT_POSITIONS_MM)
    write_plan(
        replace(plan, frame_of_reference_uid=frame),
        directory / f"{name}.rp",
        PATIENT_ATTRIBUTES | {"PatientID": directory.name},
        read_first_dataset(structures).SOPInstanceUID,
        machine.source_axis_distances_mm if machine else GENERIC_SOURCE_AXIS_DISTANCES_MM,
        machine.beam_model.nozzle_distance_mm if machine else 400,
    )
    edit_dicom_file(directory / f"{name}.rp", RTPlanDate=date)
    return frame


def trace_contours(mask):
    """Return the outlines of each slice of `mask`, as polygons in mm."""
    return [
        indices_to_points(mask, np.column_stack([np.full(len(line), z), line[:, ::-1] - 1]))[:-1]
        for z, plane in enumerate(get_array_view(mask))
        for line in contour_generator(z=np.pad(plane, 1).astype(float)).lines(0.5)
    ]
