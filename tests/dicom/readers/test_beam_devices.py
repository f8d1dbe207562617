"""Range shifters, scatterers and metersets as planning systems export them."""

import numpy as np
import pydicom
import pytest
from opentps.core.io.dicomIO import readDicomPlan

import opentps_stfrue as stfrue
from opentps_stfrue.dicom.readers.rt_ion_plan import parse_plan, read_plan
from opentps_stfrue.dicom.writers.rt_ion_plan import write_plan
from opentps_stfrue.errors import InputError
from opentps_stfrue.opentps_adapter import loader_patches
from opentps_stfrue.opentps_adapter.machine_reader import load_machine
from opentps_stfrue.opentps_adapter.plans import from_proton_plan
from opentps_stfrue.treatment.plan import RangeShifterSetting
from tests.builders.dicom_files import FRAME, create_dataset
from tests.builders.machines import write_beam_model
from tests.builders.plans import create_spot_plan


@pytest.fixture
def dataset(tmp_path):
    """A plan of 10 fractions, with one beam, two spots of 1 MU at 150 MeV and a range shifter."""
    plan = create_spot_plan(
        150, spots=[(0, 0), (5, 0)], shifter=RangeShifterSetting(250, 40), fractions=10, frame_of_reference_uid=FRAME
    )
    write_plan(plan, tmp_path / "plan.dcm", {}, "1.2.3.4", (2000, 2500), 400)
    return pydicom.dcmread(tmp_path / "plan.dcm")


@pytest.fixture(params=["file", "read_plan", "OpenTPS reader", "GUI reader"])
def load_plan(request, tmp_path):
    """A function that loads a dataset, by each route that a plan can take to an engine."""
    readers = {
        "file": read_plan,
        "read_plan": lambda path: from_proton_plan(stfrue.read_plan(path)),
        "OpenTPS reader": lambda path: from_proton_plan(readDicomPlan(str(path))),
        "GUI reader": lambda path: from_proton_plan(loader_patches._read_plan(str(path))),
    }

    def load_dataset(dataset):
        dataset.save_as(tmp_path / "edited.dcm")
        return readers[request.param](tmp_path / "edited.dcm")

    return load_dataset


@pytest.fixture
def machine(tmp_path):
    return load_machine(write_beam_model(tmp_path / "model.txt"), "generic")


def get_control_points(dataset):
    return dataset.IonBeamSequence[0].IonControlPointSequence


def update_shifter_settings(dataset, **attributes):
    for control_point in get_control_points(dataset):
        control_point.RangeShifterSettingsSequence[0].update(attributes)


def add_shifter(dataset, setting, index):
    beam = dataset.IonBeamSequence[0]
    beam.NumberOfRangeShifters = 2
    beam.RangeShifterSequence.insert(
        index, create_dataset(RangeShifterNumber=2, RangeShifterID="B", RangeShifterType="BINARY")
    )
    for control_point in beam.IonControlPointSequence:
        control_point.RangeShifterSettingsSequence.insert(
            index, create_dataset(ReferencedRangeShifterNumber=2, RangeShifterSetting=setting)
        )


@pytest.mark.parametrize("distance_mm", [-61.5, 0.0])
def test_range_shifter_without_positive_distance_is_placed_at_snout(dataset, load_plan, distance_mm):
    update_shifter_settings(dataset, IsocenterToRangeShifterDistance=distance_mm)
    get_control_points(dataset)[0].SnoutPosition = 430.0
    plan = load_plan(dataset)
    assert plan.beams[0].layers[0].shifter == RangeShifterSetting(430, 40)
    assert "placed at the snout, 430 mm" in plan.metadata.warnings[0]


def test_range_shifter_without_distance_or_snout_raises(dataset):
    update_shifter_settings(dataset, IsocenterToRangeShifterDistance=-61.5)
    get_control_points(dataset)[0].SnoutPosition = None
    with pytest.raises(InputError, match=r"has no position: .* -61\.5 mm"):
        parse_plan(dataset, "plan")


@pytest.mark.parametrize("index", [0, 1])
def test_range_shifter_retracted_second_device_is_ignored(dataset, load_plan, index):
    add_shifter(dataset, "OUT", index)
    (beam,) = load_plan(dataset).beams
    assert (beam.range_shifter, beam.layers[0].shifter) == ("RS_Block", RangeShifterSetting(250, 40))


def test_range_shifter_two_inserted_devices_raises(dataset):
    add_shifter(dataset, "IN", 1)
    with pytest.raises(InputError, match=r"several range shifters \(RS_Block, B\)"):
        parse_plan(dataset, "plan")


@pytest.mark.parametrize(("setting", "expected"), [("0110", RangeShifterSetting(250, 40)), ("0000", None)])
def test_range_shifter_slab_list_uses_stated_wet(dataset, load_plan, setting, expected):
    update_shifter_settings(dataset, RangeShifterSetting=setting)
    assert load_plan(dataset).beams[0].layers[0].shifter == expected


@pytest.mark.parametrize(("shifter_type", "setting"), [("BINARY", "0110"), ("ANALOG", "1")])
def test_range_shifter_variable_without_wet_raises(dataset, shifter_type, setting):
    dataset.IonBeamSequence[0].RangeShifterSequence[0].RangeShifterType = shifter_type
    update_shifter_settings(dataset, RangeShifterSetting=setting, RangeShifterWaterEquivalentThickness=None)
    with pytest.raises(InputError, match="gives no thickness"):
        parse_plan(dataset, "plan")


@pytest.mark.parametrize(
    ("device_type", "setting", "wet_mm", "is_refused"),
    [
        ("SCATTERER", "IN", 3.0, True),
        ("SCATTERER", "IN", None, True),
        ("SCATTERER", "OUT", 3.0, False),
        ("SCATTERER", "IN", 0.0, False),
        ("MAGNET", "IN", None, False),
    ],
)
def test_scatterer_with_material_in_beam_raises(dataset, load_plan, device_type, setting, wet_mm, is_refused):
    dataset.IonBeamSequence[0].LateralSpreadingDeviceSequence = [
        create_dataset(
            LateralSpreadingDeviceNumber=1, LateralSpreadingDeviceID="Foil", LateralSpreadingDeviceType=device_type
        )
    ]
    get_control_points(dataset)[0].LateralSpreadingDeviceSettingsSequence = [
        create_dataset(
            ReferencedLateralSpreadingDeviceNumber=1,
            LateralSpreadingDeviceSetting=setting,
            LateralSpreadingDeviceWaterEquivalentThickness=wet_mm,
        )
    ]
    if is_refused:
        with pytest.raises(InputError, match='scatterer "Foil"'):
            load_plan(dataset)
    else:
        assert load_plan(dataset).spot_count == 2


def test_meterset_in_protons_is_converted_to_mu_once(dataset, load_plan, machine):
    dataset.IonBeamSequence[0].PrimaryDosimeterUnit = "NP"
    dataset.FractionGroupSequence[0].ReferencedBeamSequence[0].BeamMeterset = 9e8
    plan = machine.resolve_plan(machine.resolve_plan(load_plan(dataset)))
    np.testing.assert_allclose(plan.mu, [3, 3])  # the model has 1.5e8 protons per MU at 150 MeV


@pytest.mark.parametrize("distances_mm", [[2500, 2000], [2000, 2800]])
def test_source_axis_distances_unlike_beam_model_raises(dataset, load_plan, machine, distances_mm):
    dataset.IonBeamSequence[0].VirtualSourceAxisDistances = distances_mm
    with pytest.raises(InputError, match=f"VirtualSourceAxisDistances is {distances_mm[0]} and {distances_mm[1]}"):
        machine.resolve_plan(load_plan(dataset))
