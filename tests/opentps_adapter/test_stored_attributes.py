"""Patients that OpenTPS saved with this package's data attached, by this version and by earlier ones."""

import dataclasses
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from opentps.core.data import RTStruct
from opentps.core.data.images import CTImage, ROIMask
from opentps.core.data.plan import ProtonPlan
from opentps.core.io.serializedObjectIO import loadDataStructure

import opentps_stfrue as stfrue
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.imaging.structures.model import RoiObservation
from opentps_stfrue.opentps_adapter import loader_patches
from opentps_stfrue.opentps_adapter.images import to_dose_image, to_scan
from opentps_stfrue.opentps_adapter.patient import create_opentps_patient, set_result_tag
from opentps_stfrue.opentps_adapter.plans import from_proton_plan
from opentps_stfrue.opentps_adapter.stored_attributes import (
    deserialise_plan_metadata,
    deserialise_roi_observation,
    serialise_plan_metadata,
    serialise_roi_observation,
)
from opentps_stfrue.opentps_adapter.structures import to_contour_set
from opentps_stfrue.treatment.plan import PlanMetadata, ScheduledBeam, StatedDose
from tests.builders.dicom_export import write_export
from tests.builders.dicom_files import create_override_attributes

SAVED_PATIENTS = Path(__file__).parents[1] / "stored" / "saved-patients"
PLUGIN_NAME = b"opentps_stfrue"


def load_saved_patient(version):
    (patient,) = loadDataStructure(str(SAVED_PATIENTS / f"version-{version}.pbz2"))
    return patient


def assert_no_default_fields(instance):
    """Fail if a field was added without a value in the test, since it could then be lost unnoticed."""
    default_instance = type(instance)()
    for field in dataclasses.fields(instance):
        assert getattr(instance, field.name) != getattr(default_instance, field.name), field.name


@pytest.mark.parametrize("version", [1, 2])
def test_saved_patient_earlier_version_keeps_plan_metadata(version):
    (proton_plan,) = load_saved_patient(version).getPatientDataOfType(ProtonPlan)
    plan = from_proton_plan(proton_plan)
    assert plan.stated_dose == StatedDose(60, (35, 19, 1))
    assert [(beam.beam_number, beam.fraction_count) for beam in plan.metadata.schedule] == [(1, 30), (2, 30)]
    assert plan.metadata.structure_set_uids == {"1.2.3.4"}
    assert plan.metadata.bolus_roi_numbers == {2}
    assert plan.metadata.prescriptions_gy == (60,)
    assert plan.metadata.point_doses == {1: (), 2: (plan.stated_dose,)}[version]
    assert plan.metadata.machine_names == {1: set(), 2: {"RESEARCH"}}[version]


@pytest.mark.parametrize("version", [1, 2])
def test_saved_patient_earlier_version_keeps_ct_and_density_overrides(version):
    patient = load_saved_patient(version)
    (ct,) = patient.getPatientDataOfType(CTImage)
    assert to_scan(ct).tags["PatientID"] == "1"
    (structure_set,) = patient.getPatientDataOfType(RTStruct)
    expected = {"CTV": RoiObservation(1, "CTV"), "Bolus": RoiObservation(2, "BOLUS", {"REL_MASS_DENSITY": 1.2})}
    for structures in (structure_set, patient.getPatientDataOfType(ROIMask)):
        assert {roi.name: roi.observation for roi in to_contour_set(structures).rois} == expected


def test_saved_patient_earlier_version_saved_again_names_no_plugin_class():
    assert PLUGIN_NAME not in pickle.dumps(load_saved_patient(2))


def test_legacy_classes_unpickle_without_prior_import():
    pickles = [b"copentps_stfrue.rays.plan\nOrigin\n.", b"copentps_stfrue.imaging.structures\nObservation\n."]
    for content in pickles:
        script = f"import pickle, sys; pickle.loads({content!r}); assert 'numpy' not in sys.modules"
        subprocess.run([sys.executable, "-c", script], check=True)


def test_saved_patient_current_version_names_no_plugin_class(neck, tmp_path):
    image = neck[::8, ::8, ::8]
    observations = {"CTV": create_override_attributes("CTV", REL_MASS_DENSITY=1.2)}
    paths = write_export(tmp_path, image, image, observations=observations)
    ct = stfrue.read_ct(paths["pct"])
    dose = to_dose_image(image, CtRole.SCT)
    set_result_tag(dose, CtRole.SCT)
    data = [ct, dose, stfrue.read_plan(paths["plan"]), *stfrue.read_structures(paths["structures"], ct).values()]
    data += [loader_patches._read_plan(str(paths["plan"])), loader_patches._read_structures(str(paths["structures"]))]
    assert PLUGIN_NAME not in pickle.dumps(create_opentps_patient("patient", data))


def test_plan_metadata_round_trip_keeps_every_field():
    metadata = PlanMetadata(
        uid="1.2",
        structure_set_uids=frozenset({"1.3"}),
        schedule=(ScheduledBeam(1, 2, 30),),
        bolus_roi_numbers=frozenset({4}),
        tags={"PatientID": "1"},
        prescriptions_gy=(60.0,),
        point_doses=(StatedDose(55.0, (1.0, 2.0, 3.0), may_be_physical=True),),
        volume_prescription_gy=60.0,
        has_unprescribed_beam_doses=True,
        machine_names=frozenset({"Room 1"}),
        source_axis_distances_mm=frozenset({(2000.0, 2500.0)}),
        counts_protons=True,
        warnings=("A warning.",),
    )
    assert_no_default_fields(metadata)
    stored_fields = serialise_plan_metadata(metadata)
    assert PLUGIN_NAME not in pickle.dumps(stored_fields)
    assert deserialise_plan_metadata(stored_fields) == metadata


def test_roi_observation_round_trip_keeps_every_field():
    observation = RoiObservation(2, "BOLUS", {"REL_MASS_DENSITY": 1.2})
    assert_no_default_fields(observation)
    assert deserialise_roi_observation(serialise_roi_observation(observation)) == observation
