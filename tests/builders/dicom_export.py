"""A planning system's export, with the references that the standard asks for."""

import numpy as np
import pydicom
from pydicom import uid

from opentps_stfrue.dicom.writers.rt_ion_plan import write_plan
from tests.builders.dicom_files import (
    FRAME,
    OTHER_FRAME,
    create_circle,
    create_dataset,
    write_reg,
    write_rtdose,
    write_rtstruct,
    write_series,
)
from tests.builders.images import create_centred_image
from tests.builders.plans import create_spot_plan

PATIENT_ATTRIBUTES = {
    "PatientName": "Müller^Jo",
    "PatientID": "1",
    "PatientBirthDate": "19601231",
    "StudyInstanceUID": "1.2.3.9",
}
GENERIC_SOURCE_AXIS_DISTANCES_MM = (2234.8, 1859.1)
SPOT_POSITIONS_MM = [(x, y) for x in (-6, 0, 6) for y in (-6, 0, 6)]


def edit_dicom_file(path, copy_path=None, **elements):
    """Set `elements` in a file, or in a copy at `copy_path` that gets a new UID. Return the written path."""
    dataset = pydicom.dcmread(path)
    dataset.update(elements | ({"SOPInstanceUID": uid.generate_uid()} if copy_path else {}))
    dataset.save_as(copy_path or path, enforce_file_format=True)
    return copy_path or path


def read_first_dataset(path):
    """Read a file, or the first file of a directory."""
    return pydicom.dcmread(min(path.iterdir()) if path.is_dir() else path)


def create_references(*paths):
    """Create the sequence items that reference each file of `paths`, which may be directories."""
    files = (file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path]))
    return [
        create_dataset(ReferencedSOPClassUID=dataset.SOPClassUID, ReferencedSOPInstanceUID=dataset.SOPInstanceUID)
        for dataset in map(read_first_dataset, files)
    ]


def set_referenced_series(path, ct):
    """Make the structure set at `path` reference the series in the directory `ct`."""
    series = create_dataset(
        SeriesInstanceUID=read_first_dataset(ct).SeriesInstanceUID, ContourImageSequence=create_references(ct)
    )
    frame = create_dataset(RTReferencedStudySequence=[create_dataset(RTReferencedSeriesSequence=[series])])
    return edit_dicom_file(path, ReferencedFrameOfReferenceSequence=[frame], **PATIENT_ATTRIBUTES)


def write_export(directory, pct, cbct, plan=None, structures=None, observations=None, cbct_to_pct=None, **tags):
    """Write all inputs of a check under arbitrary names, and return the path of each by its role.

    The CBCT has its own frame of reference, which a Spatial Registration with the matrix `cbct_to_pct` links to the
    planning CT's. `tags` are set on both series.
    """
    (directory / "a" / "b").mkdir(parents=True)
    tags = PATIENT_ATTRIBUTES | {"SpecificCharacterSet": "ISO_IR 192"} | tags
    paths = {
        "pct": write_series(pct, directory / "a" / "1", SeriesDescription="Neck 2 mm", SeriesDate="20260105", **tags),
        "cbct": write_series(
            cbct, directory / "2", OTHER_FRAME, SeriesDescription="kV CBCT", SeriesDate="20260120", **tags
        ),
        "structures": directory / "a" / "b" / "3",
        "plan": directory / "4.dcm",
        "dose": directory / "a" / "5.DCM",
        "reg": write_reg(directory / "6", FRAME, OTHER_FRAME, np.eye(4) if cbct_to_pct is None else cbct_to_pct),
    }
    structures = structures or {"CTV": [create_circle(15, z) for z in (-5, 5)]}
    set_referenced_series(write_rtstruct(paths["structures"], structures, observed=observations), paths["pct"])
    plan = plan or create_spot_plan(120, 90, spots=SPOT_POSITIONS_MM, frame_of_reference_uid=FRAME)
    write_plan(
        plan,
        paths["plan"],
        PATIENT_ATTRIBUTES,
        read_first_dataset(paths["structures"]).SOPInstanceUID,
        GENERIC_SOURCE_AXIS_DISTANCES_MM,
        400,
    )
    write_rtdose(
        paths["dose"],
        create_centred_image(np.ones((3, 4, 5))),
        ReferencedRTPlanSequence=create_references(paths["plan"]),
        PatientID="1",
    )
    return paths
