"""Write a research plan as an unapproved RT Ion Plan (DICOM PS3.3, A.49)."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

from pydicom import Dataset, uid

from opentps_stfrue.dicom.writers.base import (
    create_dataset,
    create_sop_instance,
    create_study_attributes,
    create_uid,
    to_decimal_string,
)
from opentps_stfrue.treatment.plan import RESEARCH_MACHINE, Beam, Layer, Plan


def write_plan(
    plan: Plan,
    path: Path,
    ct_tags: Mapping[str, str],
    structure_set_uid: str,
    source_axis_distances_mm: tuple[float, float],
    nozzle_distance_mm: float,
) -> None:
    """Write `plan` with one fraction group.

    Args:
        plan: The plan, whose beams all have the same patient position.
        path: The file to write.
        ct_tags: The planning CT's DICOM attributes. The plan joins its patient and study, if it has them.
        structure_set_uid: The SOP Instance UID of the structure set to reference, or "" for none.
        source_axis_distances_mm: The distances from the isocentre to the virtual sources in x and y.
        nozzle_distance_mm: The SnoutPosition of a beam without a range shifter.
    """
    creation_time = datetime.now()
    dataset = create_sop_instance(uid.RTIonPlanStorage, "RTPLAN", create_study_attributes(ct_tags), create_uid(), 1)
    plan_attributes = create_dataset(
        OperatorsName="",
        RTPlanLabel="RESEARCH",
        RTPlanDescription="Research plan. Not for treatment.",
        RTPlanDate=creation_time.strftime("%Y%m%d"),
        RTPlanTime=creation_time.strftime("%H%M%S"),
        PlanIntent="RESEARCH",
        RTPlanGeometry="PATIENT" if structure_set_uid else "TREATMENT_DEVICE",
        ApprovalStatus="UNAPPROVED",
        PatientSetupSequence=[create_dataset(PatientSetupNumber=1, PatientPosition=plan.beams[0].position)],
        FractionGroupSequence=[_create_fraction_group(plan)],
        IonBeamSequence=[
            _create_beam_item(beam, beam_number, source_axis_distances_mm, nozzle_distance_mm)
            for beam_number, beam in enumerate(plan.beams, start=1)
        ],
    )
    dataset.update(plan_attributes)
    for beam_item in dataset.IonBeamSequence:
        beam_item.PrimaryDosimeterUnit = "NP" if plan.metadata.counts_protons else "MU"
    if plan.frame_of_reference_uid:
        dataset.update(create_dataset(FrameOfReferenceUID=plan.frame_of_reference_uid, PositionReferenceIndicator=""))
    if structure_set_uid:
        dataset.ReferencedStructureSetSequence = [
            create_dataset(ReferencedSOPClassUID=uid.RTStructureSetStorage, ReferencedSOPInstanceUID=structure_set_uid)
        ]
    if plan.stated_dose and plan.stated_dose.point_mm:
        dataset.DoseReferenceSequence = [
            create_dataset(
                DoseReferenceNumber=1,
                DoseReferenceStructureType="COORDINATES",
                DoseReferencePointCoordinates=list(map(to_decimal_string, plan.stated_dose.point_mm)),
                DoseReferenceType="TARGET",
                TargetPrescriptionDose=to_decimal_string(plan.stated_dose.dose_gy),
            )
        ]
    dataset.save_as(path, enforce_file_format=True)


def _compute_meterset(beam: Beam) -> float:
    return sum(float(layer.mu.sum()) for layer in beam.layers)


def _create_fraction_group(plan: Plan) -> Dataset:
    return create_dataset(
        FractionGroupNumber=1,
        NumberOfFractionsPlanned=plan.fraction_count,
        NumberOfBeams=len(plan.beams),
        NumberOfBrachyApplicationSetups=0,
        ReferencedBeamSequence=[
            create_dataset(ReferencedBeamNumber=beam_number, BeamMeterset=to_decimal_string(_compute_meterset(beam)))
            for beam_number, beam in enumerate(plan.beams, start=1)
        ],
    )


def _create_beam_item(
    beam: Beam, beam_number: int, source_axis_distances_mm: tuple[float, float], nozzle_distance_mm: float
) -> Dataset:
    """Create an item of the Ion Beam Sequence. A layer has one control point with its weights, and one with zeros."""
    control_points: list[Dataset] = []
    cumulative_mu = 0.0
    for layer in beam.layers:
        control_points.append(_create_control_point(len(control_points), beam, layer, cumulative_mu, layer.mu.tolist()))
        cumulative_mu += float(layer.mu.sum())
        control_points.append(
            _create_control_point(len(control_points), beam, layer, cumulative_mu, [0.0] * len(layer.mu))
        )
    control_points[0].update(_create_geometry_attributes(beam, nozzle_distance_mm))
    beam_item = create_dataset(
        BeamNumber=beam_number,
        BeamName=beam.name,
        BeamType="STATIC",
        RadiationType="PROTON",
        ScanMode="MODULATED",
        ModulatedScanModeType="STATIONARY",
        TreatmentMachineName=RESEARCH_MACHINE,
        TreatmentDeliveryType="TREATMENT",
        VirtualSourceAxisDistances=list(source_axis_distances_mm),
        NumberOfWedges=0,
        NumberOfCompensators=0,
        NumberOfBoli=0,
        NumberOfBlocks=0,
        NumberOfRangeShifters=int(beam.range_shifter is not None),
        NumberOfLateralSpreadingDevices=0,
        NumberOfRangeModulators=0,
        PatientSupportType="TABLE",
        ReferencedPatientSetupNumber=1,
        FinalCumulativeMetersetWeight=to_decimal_string(cumulative_mu),
        NumberOfControlPoints=len(control_points),
        IonControlPointSequence=control_points,
    )
    if beam.range_shifter is not None:
        beam_item.RangeShifterSequence = [
            create_dataset(RangeShifterNumber=1, RangeShifterID=beam.range_shifter, RangeShifterType="BINARY")
        ]
    return beam_item


def _create_control_point(index: int, beam: Beam, layer: Layer, cumulative_mu: float, weights: list[float]) -> Dataset:
    control_point = create_dataset(
        ControlPointIndex=index,
        NominalBeamEnergy=to_decimal_string(layer.energy_mev),
        CumulativeMetersetWeight=to_decimal_string(cumulative_mu),
        ScanSpotTuneID="1",
        NumberOfScanSpotPositions=len(weights),
        ScanSpotPositionMap=layer.spots_mm.ravel().tolist(),
        ScanSpotMetersetWeights=weights,
        NumberOfPaintings=1,
    )
    if beam.range_shifter is not None:
        setting_item = create_dataset(
            ReferencedRangeShifterNumber=1, RangeShifterSetting="IN" if layer.shifter else "OUT"
        )
        if layer.shifter:
            setting_item.IsocenterToRangeShifterDistance = layer.shifter.distance_mm
            setting_item.RangeShifterWaterEquivalentThickness = layer.shifter.wet_mm
        control_point.RangeShifterSettingsSequence = [setting_item]
    return control_point


def _create_geometry_attributes(beam: Beam, nozzle_distance_mm: float) -> Dataset:
    """Create the gantry, couch and isocentre attributes, which only the first control point must state."""
    shifter = beam.layers[0].shifter
    return create_dataset(
        GantryAngle=to_decimal_string(beam.gantry_deg % 360),
        GantryRotationDirection="NONE",
        GantryPitchAngle=0.0,
        GantryPitchRotationDirection="NONE",
        BeamLimitingDeviceAngle=0,
        BeamLimitingDeviceRotationDirection="NONE",
        PatientSupportAngle=to_decimal_string(beam.couch_deg % 360),
        PatientSupportRotationDirection="NONE",
        TableTopPitchAngle=0.0,
        TableTopPitchRotationDirection="NONE",
        TableTopRollAngle=0.0,
        TableTopRollRotationDirection="NONE",
        TableTopVerticalPosition=None,
        TableTopLongitudinalPosition=None,
        TableTopLateralPosition=None,
        # OpenTPS cannot read an empty SnoutPosition.
        SnoutPosition=shifter.distance_mm if shifter else nozzle_distance_mm,
        IsocenterPosition=list(map(to_decimal_string, beam.isocentre_mm)),
    )
