"""Convert between `Plan` and OpenTPS's `ProtonPlan`.

OpenTPS's DICOM reader gets some plans wrong, but keeps the file's sequences on the object. These are parsed again here,
to detect those plans. The data that a `ProtonPlan` has no field for is kept in the added attributes `statedDose`,
`dicomOrigin` and, on each beam, `treatedPosition`, which OpenTPS saves with the patient (see `stored_attributes`).
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from opentps.core.data.plan import PlanProtonBeam, PlanProtonLayer, ProtonPlan, RangeShifter
from pydicom import Dataset

from opentps_stfrue.dicom.dataset import translate_dicom_errors
from opentps_stfrue.dicom.readers.rt_ion_plan import parse_plan
from opentps_stfrue.errors import InputError
from opentps_stfrue.opentps_adapter.beam_model_reader import create_range_shifter
from opentps_stfrue.opentps_adapter.stored_attributes import (
    deserialise_plan_metadata,
    deserialise_stated_dose,
    serialise_plan_metadata,
    serialise_stated_dose,
)
from opentps_stfrue.treatment.plan import Beam, Layer, Plan, PlanMetadata, RangeShifterSetting


def to_proton_plan(plan: Plan, get_range_shifter: Callable[[str], RangeShifter] = create_range_shifter) -> ProtonPlan:
    """Convert `plan` for OpenTPS. `get_range_shifter` returns the device for a range shifter's ID.

    OpenTPS treats every patient as head-first supine (HFS), so each beam gets the angles that give the same direction
    in that position.
    """
    proton_plan = ProtonPlan(name=plan.source)
    proton_plan.numberOfFractionsPlanned = plan.fraction_count
    proton_plan.frameOfReferenceUID = plan.frame_of_reference_uid
    attach_plan_metadata(proton_plan, plan)
    for beam in plan.beams:
        hfs_beam = beam.convert_to_position("HFS")
        proton_beam = PlanProtonBeam()
        proton_beam.treatedPosition = beam.position
        proton_beam.name = hfs_beam.name
        proton_beam.gantryAngle = hfs_beam.gantry_deg
        proton_beam.couchAngle = hfs_beam.couch_deg
        proton_beam.isocenterPosition = list(hfs_beam.isocentre_mm)
        proton_beam.rangeShifter = [get_range_shifter(hfs_beam.range_shifter)] if hfs_beam.range_shifter else None
        for layer in hfs_beam.layers:
            proton_beam.appendLayer(_to_proton_layer(layer))
        proton_plan.appendBeam(proton_beam)
    return proton_plan


def attach_plan_metadata(proton_plan: ProtonPlan, plan: Plan) -> None:
    """Store the stated dose and the metadata of `plan` on `proton_plan`, for `from_proton_plan` to restore."""
    proton_plan.statedDose = serialise_stated_dose(plan.stated_dose) if plan.stated_dose else None
    proton_plan.dicomOrigin = serialise_plan_metadata(plan.metadata)


def from_proton_plan(proton_plan: ProtonPlan) -> Plan:
    """Convert an OpenTPS plan. One that OpenTPS read from DICOM is validated by the same rules as a file."""
    source = f'plan "{getattr(proton_plan, "name", type(proton_plan).__name__)}"'
    if not isinstance(proton_plan, ProtonPlan):
        raise InputError(f"{source}: not a proton plan. Pass a ProtonPlan, or an RT Ion Plan file.")
    stored_dose = getattr(proton_plan, "statedDose", None)
    stored_metadata = getattr(proton_plan, "dicomOrigin", None)
    stated_dose = deserialise_stated_dose(stored_dose) if stored_dose else None
    metadata = deserialise_plan_metadata(stored_metadata) if stored_metadata else None
    shifter_source = None
    if getattr(proton_plan, "ionBeamSequence", None):
        file_plan = _parse_dicom_sequences(proton_plan, source)
        if metadata is None:  # Otherwise `loader_patches` has corrected the plan.
            if defect := find_reader_defect(proton_plan, file_plan):
                raise InputError(
                    f"{source}: OpenTPS's reader {defect}. Pass the plan's file to the stfrue command, or load it "
                    "with opentps_stfrue.read_plan."
                )
            if has_misread_shifters(proton_plan, file_plan):
                shifter_source = file_plan
        stated_dose = stated_dose or file_plan.stated_dose
        metadata = metadata or file_plan.metadata
    beams = tuple(
        _from_proton_beam(proton_beam, source, include_shifters=shifter_source is None)
        for proton_beam in proton_plan.beams
        if proton_beam.meterset > 0
    )
    if shifter_source:
        beams = _restore_shifters(beams, shifter_source)
    if not beams:
        raise InputError(f"{source}: the plan has no spots with MU. Optimise the plan first.")
    fraction_count = int(proton_plan.numberOfFractionsPlanned)
    frame_of_reference_uid = getattr(proton_plan, "frameOfReferenceUID", "")
    return Plan(source, beams, fraction_count, frame_of_reference_uid, stated_dose, metadata or PlanMetadata())


def find_reader_defect(proton_plan: ProtonPlan, file_plan: Plan) -> str | None:
    """Describe what OpenTPS's reader got wrong in `proton_plan`, apart from couch angles and range shifters.

    `file_plan` is the same file as this package reads it. The result is a phrase to follow "OpenTPS's reader".
    """
    if any(beam.get("TreatmentDeliveryType") in (None, "", "CONTINUATION") for beam in proton_plan.ionBeamSequence):
        return "leaves out a beam that is not of the type TREATMENT"
    if len(proton_plan.fractionGroupSequence) > 1:
        return "reads only the first fraction group"
    for beam in file_plan.beams:
        if beam.position != "HFS":
            return f"takes the position {beam.position} for HFS"
    return None


def has_misread_shifters(proton_plan: ProtonPlan, file_plan: Plan) -> bool:
    """Return whether OpenTPS's reader got the range shifters of `proton_plan` wrong.

    It uses only the first setting of each control point, and interprets neither slab lists nor invalid distances.
    """
    beam_items = proton_plan.ionBeamSequence
    settings = {
        str(setting_item.get("RangeShifterSetting"))
        for beam_item in beam_items
        for control_point in beam_item.get("IonControlPointSequence", [])
        for setting_item in control_point.get("RangeShifterSettingsSequence", [])
    }
    has_several_shifters = any(len(beam_item.get("RangeShifterSequence", [])) > 1 for beam_item in beam_items)
    has_invalid_distance = bool(file_plan.metadata.warnings)
    return has_several_shifters or has_invalid_distance or not settings <= {"IN", "OUT", "0", "1"}


def get_couch_angle(proton_beam: PlanProtonBeam) -> float:
    """Return the couch angle in degrees. OpenTPS's reader sets `patientSupportAngle`, which its dose engine ignores."""
    return float(proton_beam.couchAngle or getattr(proton_beam, "patientSupportAngle", 0))


def _to_proton_layer(layer: Layer) -> PlanProtonLayer:
    proton_layer = PlanProtonLayer(layer.energy_mev)
    # appendSpot compares each spot with all earlier ones, which takes 30 s for a large plan and fails on a repeat.
    proton_layer._x = layer.spots_mm[:, 0].copy()
    proton_layer._y = layer.spots_mm[:, 1].copy()
    proton_layer._mu = layer.mu.copy()
    if layer.shifter:
        proton_layer.rangeShifterSettings.rangeShifterSetting = "IN"
        proton_layer.rangeShifterSettings.isocenterToRangeShifterDistance = layer.shifter.distance_mm
        proton_layer.rangeShifterSettings.rangeShifterWaterEquivalentThickness = layer.shifter.wet_mm
    return proton_layer


def _parse_dicom_sequences(proton_plan: ProtonPlan, source: str) -> Plan:
    """Parse the sequences that OpenTPS's reader kept from the plan's file."""
    dataset = Dataset()
    with translate_dicom_errors(source, "a proton plan (RT Ion Plan)"):
        dataset.SOPInstanceUID = getattr(proton_plan, "sopInstanceUID", "")
        dataset.ReferencedStructureSetSequence = getattr(proton_plan, "referencedStructureSetSequence", [])
        dataset.IonBeamSequence = proton_plan.ionBeamSequence
        dataset.FractionGroupSequence = proton_plan.fractionGroupSequence
        dataset.PatientSetupSequence = proton_plan.patientSetupSequence
        dataset.DoseReferenceSequence = proton_plan.doseReferenceSequence
        return parse_plan(dataset, source)


def _restore_shifters(beams: tuple[Beam, ...], file_plan: Plan) -> tuple[Beam, ...]:
    """Return `beams` with the range shifters of the file from which OpenTPS read them."""
    if _list_layer_energies(beams) != _list_layer_energies(file_plan.beams):
        raise InputError(
            f"{file_plan.source}: OpenTPS's reader misreads the range shifters, and the layers differ from the file's. "
            "Load the plan with opentps_stfrue.read_plan."
        )
    restored_beams = []
    for beam, file_beam in zip(beams, file_plan.beams, strict=True):
        layer_pairs = zip(beam.layers, file_beam.layers, strict=True)
        layers = tuple(replace(layer, shifter=file_layer.shifter) for layer, file_layer in layer_pairs)
        restored_beams.append(replace(beam, layers=layers, range_shifter=file_beam.range_shifter))
    return tuple(restored_beams)


def _list_layer_energies(beams: tuple[Beam, ...]) -> list[list[float]]:
    return [[round(layer.energy_mev, 3) for layer in beam.layers] for beam in beams]


def _from_proton_beam(proton_beam: PlanProtonBeam, source: str, include_shifters: bool) -> Beam:
    """Convert a beam without its spots of zero MU, and with its angles for the position in which it is treated."""
    devices = proton_beam.rangeShifter if isinstance(proton_beam.rangeShifter, list) else [proton_beam.rangeShifter]
    devices = devices if include_shifters else []
    layers = []
    for proton_layer in proton_beam.layers:
        shifter = _read_shifter_setting(proton_layer, devices, source)
        has_mu = proton_layer.spotMUs > 0
        if has_mu.any():
            spots_mm = np.array(proton_layer.spotXY)[has_mu]
            layers.append(Layer(float(proton_layer.nominalEnergy), spots_mm, proton_layer.spotMUs[has_mu], shifter))
    x_mm, y_mm, z_mm = map(float, proton_beam.isocenterPosition)
    hfs_beam = Beam(
        name=str(proton_beam.name),
        gantry_deg=float(proton_beam.gantryAngle),
        couch_deg=get_couch_angle(proton_beam),
        isocentre_mm=(x_mm, y_mm, z_mm),
        layers=tuple(layers),
        range_shifter=devices[0].ID if any(layer.shifter for layer in layers) else None,
    )
    return hfs_beam.convert_to_position(getattr(proton_beam, "treatedPosition", "HFS"))


def _read_shifter_setting(
    proton_layer: PlanProtonLayer, devices: list[RangeShifter | None], source: str
) -> RangeShifterSetting | None:
    """Return the setting of the layer's range shifter, or None if its beam has none or it is retracted."""
    if not devices or not devices[0]:
        return None
    settings = proton_layer.rangeShifterSettings
    setting = str(settings.rangeShifterSetting).upper()
    if setting in ("OUT", "0"):
        return None
    if setting not in ("IN", "1") or len(devices) > 1:
        raise InputError(
            f"{source}: only one range shifter, IN or OUT, can be calculated, but a beam has {len(devices)} with the "
            f"setting {setting}. Use a plan with one binary range shifter in each beam."
        )
    wet_mm = settings.rangeShifterWaterEquivalentThickness or None
    return RangeShifterSetting(float(settings.isocenterToRangeShifterDistance), wet_mm)
