"""Patients for the GUI's tests, as OpenTPS objects and as DICOM exports."""

from dataclasses import replace

import numpy as np
import SimpleITK as sitk

import opentps_stfrue as stfrue
from opentps_stfrue.dicom.writers.rt_ion_plan import write_plan
from opentps_stfrue.simulation.phantom import create_neck_phantom
from tests.builders.dicom_export import GENERIC_SOURCE_AXIS_DISTANCES_MM, SPOT_POSITIONS_MM
from tests.builders.dicom_files import FRAME, create_circle, write_rtstruct, write_series
from tests.builders.image_space_cbct import simulate_image_space_cbct
from tests.builders.plans import create_spot_plan


def read_demo_data(paths):
    """Return the planning CT, CBCT, plan and masks of the check arguments `paths`, under the demo patient's names."""
    planning_ct = stfrue.read_ct(paths["pct"])
    planning_ct.name = "Planning CT"
    cbct = stfrue.read_ct(paths["cbct"])
    cbct.name = "Simulated CBCT"
    plan = stfrue.read_plan(paths["plan"])
    plan.name = "Demo plan"
    return [planning_ct, cbct, plan, *stfrue.read_structures(paths["structures"], planning_ct).values()]


def create_scan_pair(orientation="LPS", weight_loss_mm=5):
    """Return the planning CT and a CBCT of the neck phantom in 4 mm voxels, with their axes in `orientation`."""
    planning_ct = create_neck_phantom(4.0)[0]
    cbct = simulate_image_space_cbct(create_neck_phantom(4.0, weight_loss_mm)[0], np.random.default_rng(0))
    return sitk.DICOMOrient(planning_ct, orientation), sitk.DICOMOrient(cbct, orientation)


def write_couch_rotation_export(directory, orientation="LPS", **cbct_attributes):
    """Write DICOM files with one beam at gantry 90° and couch 30° and a PTV named Boost, and return their paths."""
    planning_ct, cbct = create_scan_pair(orientation)
    plan = replace(create_spot_plan(120, 90, 30, SPOT_POSITIONS_MM, frame_of_reference_uid=FRAME), fraction_count=2)
    write_plan(plan, directory / "plan.dcm", {"PatientID": "1"}, "", GENERIC_SOURCE_AXIS_DISTANCES_MM, 400)
    contours = {"Boost": [create_circle(15, z) for z in range(-14, 16, 4)]}
    return {
        "pct": write_series(planning_ct, directory / "ct", SeriesDescription="Neck"),
        "cbct": write_series(cbct, directory / "cb", SeriesDescription="CBCT", **cbct_attributes),
        "plan": directory / "plan.dcm",
        "structures": write_rtstruct(directory / "rs.dcm", contours, RTROIInterpretedType="PTV"),
    }


def find_data_by_name(patient, name_prefix):
    (data,) = [data for data in patient.patientData if data.name.startswith(name_prefix)]
    return data
