"""Preselecting the inputs of a check among an OpenTPS patient's data."""

import numpy as np
from opentps.core.data import ROIContour, RTStruct
from opentps.core.data.images import CTImage, ROIMask
from opentps.core.data.plan import ProtonPlan

from opentps_stfrue.opentps_adapter.patient import ALL_MASKS, create_opentps_patient, set_result_tag, suggest_inputs


def create_ct(name, frame_uid="1"):
    return CTImage(np.zeros((3, 3, 3)), name=name, frameOfReferenceUID=frame_uid, sopInstanceUIDs=[f"{name}.1"])


def create_structure_set(image):
    structures = RTStruct(f"on {image.name}", sopInstanceUID=f"rs.{image.name}")
    contour = ROIContour()
    contour.referencedSOPInstanceUIDs.extend(image.sopInstanceUIDs)
    structures.appendContour(contour)
    return structures


def create_plan(frame_uid="1", structures=None):
    proton_plan = ProtonPlan(name="plan")
    proton_plan.frameOfReferenceUID = frame_uid
    proton_plan.referencedStructureSetSequence = [
        {"ReferencedSOPInstanceUID": structures and structures.sopInstanceUID}
    ]
    return proton_plan


def get_suggested_names(*data):
    """Return the names of the suggested planning CT, CBCT, plan and structures."""
    suggestions = suggest_inputs(create_opentps_patient("p", data))
    return [getattr(suggestion, "name", None) for suggestion in suggestions.values()]


def test_suggest_inputs_references_decide_between_contoured_scans():
    ct_a = create_ct("a")
    ct_b = create_ct("b")
    structures_a = create_structure_set(ct_a)
    structures_b = create_structure_set(ct_b)
    assert get_suggested_names(ct_a, ct_b, structures_a, structures_b) == [None] * 4
    plan = create_plan(structures=structures_b)
    assert get_suggested_names(ct_a, ct_b, structures_a, structures_b, plan) == ["b", "a", "plan", "on b"]
    assert suggest_inputs(create_opentps_patient("p", [ct_a, ct_b, structures_a, structures_b]), pct=ct_a) == {
        "pct": ct_a,
        "cbct": ct_b,
        "plan": None,
        "structures": structures_a,
    }
    assert get_suggested_names(ct_a, ct_b, structures_b) == ["b", "a", None, "on b"]


def test_suggest_inputs_frame_or_name_distinguishes_scans():
    assert get_suggested_names(create_ct("a", "2"), create_ct("b"), create_plan())[:2] == ["b", "a"]
    assert get_suggested_names(create_ct("kV CBCT"), create_ct("b"))[:2] == ["b", "kV CBCT"]
    assert get_suggested_names(create_ct("CBCT 1"), create_ct("CBCT 2"), create_ct("b"))[:2] == ["b", None]


def test_suggest_inputs_cbct_structure_set_is_not_suggested():
    cbct = create_ct("CBCT")
    assert get_suggested_names(create_ct("b"), cbct, create_structure_set(cbct)) == ["b", "CBCT", None, None]


def test_suggest_inputs_masks_are_suggested_without_contours():
    planning_ct = create_ct("b")
    patient = create_opentps_patient(
        "p", [planning_ct, create_ct("CBCT"), ROIMask(np.ones((3, 3, 3), bool), name="CTV")]
    )
    assert suggest_inputs(patient)["structures"] == ALL_MASKS
    structures = create_structure_set(planning_ct)
    patient.appendPatientData(structures)
    assert suggest_inputs(patient)["structures"] is structures


def test_suggest_inputs_planning_ct_resolves_ambiguous_structure_sets():
    ct_a = create_ct("a", "2")
    ct_b = create_ct("b")
    structure_sets = [create_structure_set(ct_a), create_structure_set(ct_b)]
    assert get_suggested_names(ct_a, ct_b, *structure_sets, create_plan()) == ["b", "a", "plan", "on b"]


def test_suggest_inputs_without_patient_suggests_nothing():
    assert suggest_inputs(None) == dict.fromkeys(["pct", "cbct", "plan", "structures"])


def test_suggest_inputs_result_images_are_not_suggested():
    sct = create_ct("sCT of CBCT")
    set_result_tag(sct, "#1")
    assert get_suggested_names(create_ct("b"), create_ct("CBCT"), sct)[:2] == ["b", "CBCT"]
