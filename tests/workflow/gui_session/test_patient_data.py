import numpy as np
from opentps.core.data.images import DoseImage, Image3D

from opentps_stfrue.workflow.gui_session import patient_data
from opentps_stfrue.workflow.gui_session.results import CheckOutput, GenerateOutput


def add_check_output(patient, checksum):
    """Add the output of a check whose sCT has `checksum`, and return the names of the data that is new."""
    array = np.zeros((2, 2, 2))
    synthesis = GenerateOutput({"sct": Image3D(array)}, checksum, [0, 0, 0], [], None, None)
    output = CheckOutput(synthesis, {"sct": DoseImage(array)}, [0, 0, 0], 1.0)
    sct_number, images = patient_data.tag_images(synthesis, patient, "CBCT")
    data_items = [*images.values(), *patient_data.tag_doses(output, sct_number, patient, "Plan")]
    new_items = [data for data in data_items if data not in patient.patientData]
    patient.appendPatientDataList(new_items)
    return [data.name for data in new_items]


def test_tagging_numbers_each_distinct_sct_and_replaces_nothing():
    patient = patient_data.create_opentps_patient("Patient", [])
    assert add_check_output(patient, "aaaa") == ["sCT #1 of CBCT", "sCT #1, Gy(RBE), Plan"]
    assert add_check_output(patient, "bbbb") == ["sCT #2 of CBCT", "sCT #2, Gy(RBE), Plan"]
    assert add_check_output(patient, "aaaa") == ["sCT #1, Gy(RBE), Plan (2)"]
    assert len(patient_data.get_result_data(patient)) == 5
