"""Reading an RT Ion Plan, from its file and through OpenTPS's reader."""

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentps.core.io.dicomIO import readDicomPlan

from opentps_stfrue.dicom.readers.rt_ion_plan import parse_plan, read_plan
from opentps_stfrue.dicom.writers.rt_ion_plan import write_plan
from opentps_stfrue.errors import InputError
from opentps_stfrue.opentps_adapter.machine_reader import load_machine
from opentps_stfrue.opentps_adapter.plans import from_proton_plan, to_proton_plan
from opentps_stfrue.treatment.plan import RangeShifterSetting, StatedDose
from tests.builders.dicom_files import FRAME, create_dataset
from tests.builders.plans import create_spot_plan
from tests.public_data import BEAM_MODEL

PLAN = create_spot_plan(
    gantry_deg=70,
    couch_deg=300,
    spots=[(0, 5), (-8, 2)],
    shifter=RangeShifterSetting(250, 74),
    fractions=3,
    frame_of_reference_uid=FRAME,
    stated_dose=StatedDose(6, (1, 2, 3)),
)


@pytest.fixture
def plan_file(tmp_path):
    write_plan(PLAN, tmp_path / "plan.dcm", {"PatientName": "Müller^Ø", "PatientID": "1"}, "1.2.3.4", (2000, 2500), 400)
    return tmp_path / "plan.dcm"


def get_beam(dataset):
    return dataset.IonBeamSequence[0]


def get_control_point(dataset, index):
    return get_beam(dataset).IonControlPointSequence[index]


@pytest.fixture(params=["Eclipse", "RayStation"])
def clinical_dataset(request, shared_data):
    directory = (
        shared_data("proton-head") if request.param == "Eclipse" else shared_data("proton-water") / "plan03_ramp_full"
    )
    return pydicom.dcmread(next(directory.glob("RN*" if request.param == "Eclipse" else "ramped*")))


def compute_total_mu(plan):
    return [plan.fraction_count * sum(layer.mu.sum() for layer in beam.layers) for beam in plan.beams]


def read_total_mu(dataset):
    group = dataset.FractionGroupSequence[0]
    return np.array([item.BeamMeterset * group.NumberOfFractionsPlanned for item in group.ReferencedBeamSequence])


def test_read_plan_clinical_plan_matches_opentps(shared_data):
    (path,) = shared_data("proton-head").glob("RN*")
    actual_plan = read_plan(path)
    opentps_plan = readDicomPlan(str(path))
    assert (actual_plan.spot_count, actual_plan.fraction_count) == (1907, 5)
    assert actual_plan.stated_dose.dose_gy == pytest.approx(8.64, abs=0.005)
    np.testing.assert_allclose(
        np.concatenate([layer.mu for beam in actual_plan.beams for layer in beam.layers]),
        opentps_plan.spotMUs,
        rtol=1e-6,
    )
    np.testing.assert_allclose(
        np.concatenate([layer.spots_mm for beam in actual_plan.beams for layer in beam.layers]), opentps_plan.spotXY
    )
    assert {(beam.range_shifter, layer.shifter.wet_mm) for beam in actual_plan.beams for layer in beam.layers} == {
        ("RS_5CM", 57)
    }


def test_read_plan_couch_rotation_is_kept_by_both_readers(plan_file):
    opentps_plan = readDicomPlan(str(plan_file))
    assert opentps_plan.beams[0].couchAngle == 0  # A defect of OpenTPS's reader.
    for plan in (read_plan(plan_file), from_proton_plan(opentps_plan)):
        (beam,) = plan.beams
        assert (beam.gantry_deg, beam.couch_deg, beam.layers[0].shifter) == (70, 300, RangeShifterSetting(250, 74))
        assert (plan.fraction_count, plan.frame_of_reference_uid, plan.stated_dose) == (3, FRAME, PLAN.stated_dose)


@pytest.mark.parametrize(
    ("get_target", "attributes", "message"),
    [
        (get_beam, {"NumberOfBlocks": 1}, "aperture"),
        (get_beam, {"IonRangeCompensatorSequence": [create_dataset(CompensatorNumber=1)]}, "compensator"),
        (get_beam, {"RadiationType": "ION"}, "ION radiation"),
        (get_beam, {"ScanMode": "UNIFORM"}, "scan mode"),
        (lambda dataset: get_control_point(dataset, 0), {"TableTopRollAngle": 2.0}, "pitch or roll"),
        (lambda dataset: get_control_point(dataset, 1), {"GantryAngle": 75}, "moves"),
        (lambda dataset: dataset.PatientSetupSequence[0], {"PatientPosition": "HFDL"}, "HFDL"),
        (lambda dataset: dataset.PatientSetupSequence[0], {"PatientPosition": ""}, "not stated"),
        (get_beam, {"NumberOfBoli": 1}, "bolus that it does not name"),
        (get_beam, {"RangeShifterSequence": []}, "range shifter that it does not name"),
    ],
)
def test_read_plan_unsupported_feature_raises(plan_file, get_target, attributes, message):
    opentps_plan = readDicomPlan(str(plan_file))
    dataset = pydicom.dcmread(plan_file)
    get_target(dataset).update(attributes)
    dataset.save_as(plan_file)
    with pytest.raises(InputError, match=f"plan.dcm: .*{message}"):
        read_plan(plan_file)
    opentps_plan.ionBeamSequence = dataset.IonBeamSequence
    opentps_plan.patientSetupSequence = dataset.PatientSetupSequence
    with pytest.raises(InputError, match=message):
        from_proton_plan(opentps_plan)


@given(st.floats(0, 0.95))
def test_read_plan_truncated_file_raises(plan_file, retained_fraction):
    truncated_path = plan_file.with_name("cut.dcm")
    truncated_path.write_bytes(plan_file.read_bytes()[: int(retained_fraction * plan_file.stat().st_size)])
    with pytest.raises(InputError, match=r"cut\.dcm"):
        read_plan(truncated_path)


def test_read_plan_raystation_beam_doses_are_weighted(shared_data):
    plan = read_plan(shared_data("proton-water") / "plan03_ramp_full" / "ramped_2Gy_ver2_full.dcm")
    assert plan.stated_dose.dose_gy == pytest.approx(2.074, rel=0.01)  # its RT Dose at that point


def test_parse_plan_setup_beams_and_repainting_add_no_mu(clinical_dataset):
    expected = read_total_mu(clinical_dataset)
    for item in clinical_dataset.IonBeamSequence[0].IonControlPointSequence:
        item.NumberOfPaintings = 4  # the weights stay the totals
    setup_beam = create_dataset(BeamNumber=9, TreatmentDeliveryType="SETUP", RadiationType="PHOTON", ScanMode="NONE")
    clinical_dataset.IonBeamSequence.insert(0, setup_beam)
    clinical_dataset.FractionGroupSequence[0].ReferencedBeamSequence.insert(0, create_dataset(ReferencedBeamNumber=9))
    np.testing.assert_allclose(compute_total_mu(parse_plan(clinical_dataset, "plan")), expected, rtol=1e-4)


def test_parse_plan_fraction_groups_are_summed(clinical_dataset):
    expected = read_total_mu(clinical_dataset)
    first_group = clinical_dataset.FractionGroupSequence[0]
    boost = create_dataset(
        ReferencedBeamNumber=first_group.ReferencedBeamSequence[1].ReferencedBeamNumber, BeamMeterset=50
    )
    clinical_dataset.FractionGroupSequence.append(
        create_dataset(FractionGroupNumber=2, NumberOfFractionsPlanned=3, ReferencedBeamSequence=[boost])
    )
    expected[1] += 3 * 50
    plan = parse_plan(clinical_dataset, "plan")
    assert (plan.fraction_count, plan.stated_dose) == (first_group.NumberOfFractionsPlanned + 3, None)
    np.testing.assert_allclose(compute_total_mu(plan), expected, rtol=1e-4)
    np.testing.assert_allclose(compute_total_mu(from_proton_plan(to_proton_plan(plan))), expected, rtol=1e-4)


def test_parse_plan_shifter_without_wet_uses_beam_model(shared_data):
    dataset = pydicom.dcmread(next(shared_data("proton-head").glob("RN*")))
    dataset.walk(lambda parent, element: element.keyword == "RangeShifterWaterEquivalentThickness" and element.clear())
    plan = parse_plan(dataset, "plan")
    assert {layer.shifter.wet_mm for beam in plan.beams for layer in beam.layers} == {None}
    assert {
        layer.shifter.wet_mm
        for beam in load_machine(BEAM_MODEL, "generic").resolve_plan(plan).beams
        for layer in beam.layers
    } == {57}


def test_parse_plan_bolus_on_some_beams_raises(clinical_dataset):
    clinical_dataset.IonBeamSequence[0].ReferencedBolusSequence = [create_dataset(ReferencedROINumber=7)]
    with pytest.raises(InputError, match="same bolus"):
        parse_plan(clinical_dataset, "plan")
    for item in clinical_dataset.IonBeamSequence:
        item.ReferencedBolusSequence = [create_dataset(ReferencedROINumber=7)]
    assert parse_plan(clinical_dataset, "plan").metadata.bolus_roi_numbers == {7}


@pytest.mark.parametrize("position", ["FFS", "HFP", "FFP"])
def test_read_plan_patient_position_is_kept_and_opentps_reader_refused(plan_file, position):
    dataset = pydicom.dcmread(plan_file)
    dataset.PatientSetupSequence[0].PatientPosition = position
    dataset.save_as(plan_file)
    for plan in (read_plan(plan_file), from_proton_plan(to_proton_plan(read_plan(plan_file)))):
        assert [(beam.position, beam.gantry_deg, beam.couch_deg) for beam in plan.beams] == [(position, 70, 300)]
    with pytest.raises(InputError, match=position):
        from_proton_plan(readDicomPlan(str(plan_file)))
