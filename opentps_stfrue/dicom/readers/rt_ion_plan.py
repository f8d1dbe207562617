"""Read an RT Ion Plan (DICOM PS3.3, C.8.8.25), and refuse the features that the dose engines cannot model.

A fraction group lists the beams that are delivered together, with their metersets and the number of fractions. A
meterset is in monitor units (MU) or in numbers of protons (NP). The control points of a beam divide its meterset among
energy layers and spots.
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydicom import Dataset
from pydicom.uid import RTIonPlanStorage

from opentps_stfrue.dicom.dataset import PATIENT_AND_STUDY_KEYWORDS, get_text, open_dataset
from opentps_stfrue.dicom.readers.beam_devices import RangeShifterUsage, find_scatterer, read_range_shifter
from opentps_stfrue.dicom.readers.plan_doses import parse_point, read_plan_doses
from opentps_stfrue.dicom.references import read_referenced_uids
from opentps_stfrue.errors import InputError
from opentps_stfrue.treatment.plan import PATIENT_POSITION_SIGNS, Beam, Layer, Plan, PlanMetadata, ScheduledBeam

_UNSUPPORTED_ACCESSORIES = (  # The description, the keyword of the count and the keyword of the sequence.
    ("an aperture", "NumberOfBlocks", "IonBlockSequence"),
    ("a compensator", "NumberOfCompensators", "IonRangeCompensatorSequence"),
    ("a wedge", "NumberOfWedges", "IonWedgeSequence"),
    ("a range modulator", "NumberOfRangeModulators", "RangeModulatorSequence"),
)
_TILT_KEYWORDS = ("TableTopPitchAngle", "TableTopRollAngle", "GantryPitchAngle", "TableTopEccentricAngle")
_MAX_COORDINATE = 10_000
"""A position in mm or an angle in degrees of this magnitude is taken for damage to the file."""


class _BeamDelivery(NamedTuple):
    """One treatment beam in one fraction group."""

    scheduled_beam: ScheduledBeam
    beam_item: Dataset
    """The item of the Ion Beam Sequence."""
    reference_item: Dataset
    """The item of the fraction group's Referenced Beam Sequence."""


def read_plan(path: Path) -> Plan:
    """Read an RT Ion Plan file."""
    with open_dataset(path, RTIonPlanStorage, "a proton plan (RT Ion Plan)") as dataset:
        return parse_plan(dataset, str(path))


def parse_plan(dataset: Dataset, source: str) -> Plan:
    """Convert an RT Ion Plan dataset to a `Plan`. `source` names the plan in messages.

    Several fraction groups are merged: the MU of a beam is its mean over the fractions of all groups.
    """
    deliveries = _list_deliveries(dataset, source)
    schedule = tuple(delivery.scheduled_beam for delivery in deliveries)
    fraction_count = sum({beam.group_number: beam.fraction_count for beam in schedule}.values())
    beam_items = {delivery.scheduled_beam.beam_number: delivery.beam_item for delivery in deliveries}
    total_mu = defaultdict[int, float](float)
    for delivery in deliveries:
        _validate_delivery(delivery, source)
        scheduled_beam = delivery.scheduled_beam
        meterset = float(delivery.reference_item.BeamMeterset)
        total_mu[scheduled_beam.beam_number] += meterset * scheduled_beam.fraction_count
    shifters = {number: read_range_shifter(item, f"{source}: beam {number}") for number, item in beam_items.items()}
    beams = []
    for number, item in beam_items.items():
        position = _read_patient_position(dataset, item, source)
        beams.append(_parse_beam(item, total_mu[number] / fraction_count, position, shifters[number], source))
    doses = read_plan_doses(dataset, [(delivery.scheduled_beam, delivery.reference_item) for delivery in deliveries])
    metadata = PlanMetadata(
        uid=get_text(dataset, "SOPInstanceUID"),
        structure_set_uids=frozenset(read_referenced_uids(dataset, "ReferencedStructureSetSequence")),
        schedule=schedule,
        bolus_roi_numbers=_read_bolus_roi_numbers(beam_items.values(), source),
        tags={keyword: get_text(dataset, keyword) for keyword in PATIENT_AND_STUDY_KEYWORDS},
        prescriptions_gy=doses.prescriptions_gy,
        point_doses=doses.point_doses,
        volume_prescription_gy=doses.volume_prescription_gy,
        has_unprescribed_beam_doses=doses.has_unprescribed_beam_doses,
        machine_names=frozenset(get_text(item, "TreatmentMachineName") for item in beam_items.values()) - {""},
        source_axis_distances_mm=_read_source_axis_distances(beam_items.values()),
        counts_protons=_has_metersets_in_protons(beam_items.values(), source),
        warnings=tuple(f"Beam {number}: {shifter.warning}" for number, shifter in shifters.items() if shifter.warning),
    )
    frame_of_reference_uid = get_text(dataset, "FrameOfReferenceUID")
    return Plan(source, tuple(beams), fraction_count, frame_of_reference_uid, doses.stated_dose, metadata)


def _list_deliveries(dataset: Dataset, source: str) -> list[_BeamDelivery]:
    """Return the treatment beams of all fraction groups, without set-up and imaging beams."""
    beam_items = {item.BeamNumber: item for item in dataset.get("IonBeamSequence", [])}
    deliveries = []
    for default_number, group in enumerate(dataset.get("FractionGroupSequence", []), start=1):
        group_number = int(group.get("FractionGroupNumber") or default_number)
        fraction_count = group.get("NumberOfFractionsPlanned")
        for reference_item in group.get("ReferencedBeamSequence", []):
            beam_item = beam_items.get(reference_item.ReferencedBeamNumber)
            if beam_item is None:
                raise InputError(
                    f"{source}: beam {reference_item.ReferencedBeamNumber} is missing. Export the plan again."
                )
            delivery_type = get_text(beam_item, "TreatmentDeliveryType").upper() or "TREATMENT"
            if delivery_type not in ("TREATMENT", "CONTINUATION"):
                continue
            if int(fraction_count or 0) < 1:
                raise InputError(
                    f"{source}: fraction group {group_number} states no number of fractions. "
                    "Set NumberOfFractionsPlanned, and export the plan again."
                )
            scheduled_beam = ScheduledBeam(group_number, int(beam_item.BeamNumber), int(fraction_count))
            deliveries.append(_BeamDelivery(scheduled_beam, beam_item, reference_item))
    if not deliveries:
        raise InputError(f"{source}: the plan has no treatment beam in a fraction group. Export the treatment plan.")
    return deliveries


def _validate_delivery(delivery: _BeamDelivery, source: str) -> None:
    """Raise an `InputError` if the beam has an unsupported feature, or no meterset."""
    beam_label = f"{source}: beam {delivery.scheduled_beam.beam_number}"
    if unsupported_feature := _find_unsupported_feature(delivery.beam_item):
        raise InputError(
            f"{beam_label} {unsupported_feature}, which cannot be calculated. Use a scanned proton plan "
            "with fixed beams and at most one range shifter in each."
        )
    if not 0 < float(delivery.reference_item.get("BeamMeterset") or 0) < np.inf:
        raise InputError(f"{beam_label} has no MU. Calculate the plan, and export it again.")


def _find_unsupported_feature(beam: Dataset) -> str | None:
    """Describe the first feature of `beam` that no engine models, as a phrase to follow "beam 1"."""
    control_points = beam.IonControlPointSequence
    collimators = beam.get("IonBeamLimitingDeviceSequence", [])
    scatterer_id = find_scatterer(beam)
    features = {
        f"uses {beam.RadiationType} radiation": beam.RadiationType != "PROTON",
        f"has the scan mode {beam.ScanMode}": beam.ScanMode not in ("MODULATED", "MODULATED_SPEC"),
        "scans lines": beam.get("ModulatedScanModeType", "STATIONARY") not in ("STATIONARY", "LEAPING"),
        "treats in a chair": beam.get("PatientSupportType") == "CHAIR",
        **{
            f"has {accessory}": beam.get(count_keyword) or beam.get(sequence_keyword)
            for accessory, count_keyword, sequence_keyword in _UNSUPPORTED_ACCESSORIES
        },
        "has a bolus that it does not name": beam.get("NumberOfBoli") and not beam.get("ReferencedBolusSequence"),
        "has a range shifter that it does not name": (
            beam.get("NumberOfRangeShifters") and not beam.get("RangeShifterSequence")
        ),
        "has a multileaf aperture": any("MLC" in item.RTBeamLimitingDeviceType for item in collimators),
        f"has the scatterer {scatterer_id} in its path": scatterer_id,
        "has a couch or gantry pitch or roll": any(
            abs((float(control_point.get(keyword) or 0) + 180) % 360 - 180) > 0.01
            for control_point in control_points
            for keyword in _TILT_KEYWORDS
        ),
        "moves while it is on": any(
            control_point.get(keyword) not in (None, control_points[0].get(keyword))
            for control_point in control_points
            for keyword in ("GantryAngle", "PatientSupportAngle", "IsocenterPosition")
        ),
    }
    return next((description for description, is_present in features.items() if is_present), None)


def _parse_beam(beam: Dataset, mu: float, patient_position: str, shifter: RangeShifterUsage, source: str) -> Beam:
    """Convert an item of the Ion Beam Sequence, scaling its spot weights to a total of `mu` per fraction."""
    beam_label = f"{source}: beam {beam.BeamNumber}"
    control_points = beam.IonControlPointSequence
    isocentre_mm = parse_point(control_points[0].get("IsocenterPosition"))
    gantry_deg = float(control_points[0].GantryAngle)
    couch_deg = float(control_points[0].get("PatientSupportAngle") or 0)
    if isocentre_mm is None or not (np.abs([*isocentre_mm, gantry_deg, couch_deg]) < _MAX_COORDINATE).all():
        raise InputError(f"{beam_label} has no isocentre, or a damaged one. Calculate the plan, and export it again.")
    mu_per_weight = mu / float(beam.FinalCumulativeMetersetWeight)

    layers = []
    energy_mev = np.nan
    for control_point, shifter_setting in zip(control_points, shifter.settings, strict=True):
        # The energy is stated only where it changes (C.8.8.14.5).
        energy_mev = float(control_point.get("NominalBeamEnergy") or energy_mev)
        weights = np.atleast_1d(np.array(control_point.get("ScanSpotMetersetWeights") or 0, float))
        has_weight = weights > 0
        if has_weight.any():
            spots_mm = np.array(control_point.ScanSpotPositionMap, float).reshape(len(weights), 2)
            if np.isnan(energy_mev):
                raise InputError(f"{beam_label} has spots without a NominalBeamEnergy. Export the plan again.")
            if not (np.abs(spots_mm) < _MAX_COORDINATE).all():
                raise InputError(f"{beam_label}: ScanSpotPositionMap is damaged. Export the plan again.")
            layers.append(Layer(energy_mev, spots_mm[has_weight], weights[has_weight] * mu_per_weight, shifter_setting))
    # The weights are the totals over all paintings (C.8.8.25.7), so they must add up to the beam's meterset.
    spot_mu_sum = sum(layer.mu.sum() for layer in layers)
    if not np.isclose(spot_mu_sum, mu, rtol=0.005):
        raise InputError(
            f"{beam_label}: the spot weights do not add up to the meterset: they give {spot_mu_sum:g} of {mu:g} MU. "
            "Export the plan again."
        )
    name = str(beam.get("BeamName") or f"Beam {beam.BeamNumber}")
    return Beam(name, gantry_deg, couch_deg, isocentre_mm, tuple(layers), shifter.shifter_id, patient_position)


def _read_patient_position(dataset: Dataset, beam: Dataset, source: str) -> str:
    """Return the position of the patient set-up that `beam` references, or else the one that all set-ups share."""
    setups = dataset.get("PatientSetupSequence", [])
    setup_number = beam.get("ReferencedPatientSetupNumber")
    referenced_setups = [
        setup for setup in setups if setup_number is not None and setup.get("PatientSetupNumber") == setup_number
    ]
    positions = {get_text(setup, "PatientPosition").upper() for setup in referenced_setups or setups}
    if len(positions) != 1 or not positions <= PATIENT_POSITION_SIGNS.keys():
        position_text = " or ".join(sorted(positions)) or "not stated"
        raise InputError(
            f"{source}: the patient position of beam {beam.BeamNumber} is {position_text}. "
            f"Use a plan with one of {', '.join(PATIENT_POSITION_SIGNS)}."
        )
    return positions.pop()


def _read_bolus_roi_numbers(beams: Iterable[Dataset], source: str) -> frozenset[int]:
    """Return the ROI numbers of the boluses, which must be the same for all beams."""
    roi_number_sets = {
        frozenset(int(item.ReferencedROINumber) for item in beam.get("ReferencedBolusSequence", [])) for beam in beams
    }
    if len(roi_number_sets) > 1:
        raise InputError(
            f"{source}: the beams do not all use the same bolus, but all are calculated on one CT. Export the beams "
            "of each bolus as a separate plan."
        )
    return roi_number_sets.pop()


def _read_source_axis_distances(beams: Iterable[Dataset]) -> frozenset[tuple[float, float]]:
    """Return the distinct VirtualSourceAxisDistances in mm, without empty ones and placeholders of 0."""
    pairs = (np.broadcast_to(np.array(beam.get("VirtualSourceAxisDistances") or 0, float), 2) for beam in beams)
    return frozenset((float(x_mm), float(y_mm)) for x_mm, y_mm in pairs if min(x_mm, y_mm) > 0)


def _has_metersets_in_protons(beams: Iterable[Dataset], source: str) -> bool:
    units = {get_text(beam, "PrimaryDosimeterUnit").upper() or "MU" for beam in beams}
    if units not in ({"MU"}, {"NP"}):
        raise InputError(
            f"{source}: PrimaryDosimeterUnit is {' and '.join(sorted(units))}. Export all beams in MU, or all in NP."
        )
    return units == {"NP"}
