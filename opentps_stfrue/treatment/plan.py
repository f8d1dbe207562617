"""A scanned proton treatment plan as plain data.

A plan has beams, a beam has energy layers, and a layer has spots. A spot is one position of the scanned pencil beam,
and its meterset, in monitor units (MU), sets its number of protons. A range shifter is a slab in front of the patient
that shortens the range by its water-equivalent thickness (WET). Angles and beam axes follow IEC 61217, and points are
in DICOM patient coordinates.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

RBE = 1.1
"""The relative biological effectiveness of protons: Gy(RBE) is the physical dose times this factor."""

RESEARCH_MACHINE = "RESEARCH"
"""The TreatmentMachineName of the plans that this package writes."""

type Point = tuple[float, float, float]

PATIENT_POSITION_SIGNS = {"HFS": (1, 1, 1), "FFS": (-1, 1, -1), "HFP": (-1, -1, 1), "FFP": (1, -1, -1)}
"""For each PatientPosition, the signs of the DICOM x, y and z axes relative to those of a head-first supine patient."""


def get_couch_axes(position: str) -> np.ndarray:
    """Return the IEC 61217 table top axes (lateral, towards the gantry, up) as rows in patient coordinates."""
    return np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]]) * PATIENT_POSITION_SIGNS[position]


@dataclass(frozen=True)
class RangeShifterSetting:
    """The position and thickness of the range shifter in one energy layer."""

    distance_mm: float
    """From the isocentre to the downstream face."""
    wet_mm: float | None
    """None until `Machine.resolve_plan` has taken it from the beam model, if the plan states none."""


@dataclass(frozen=True)
class Layer:
    """The spots of a beam that have one nominal energy."""

    energy_mev: float
    spots_mm: np.ndarray
    """[spot, x or y]: the positions in the isocentre plane, in IEC gantry coordinates."""
    mu: np.ndarray
    """The meterset of each spot per fraction. With several fraction groups, it is the mean over all their fractions.

    The values are numbers of protons while the plan's `PlanMetadata.counts_protons` is set.
    """
    shifter: RangeShifterSetting | None = None
    """None if the range shifter is out of the beam."""


@dataclass(frozen=True)
class Beam:
    """The energy layers that are delivered from one direction."""

    name: str
    gantry_deg: float
    couch_deg: float
    isocentre_mm: Point
    layers: tuple[Layer, ...]
    range_shifter: str | None = None
    """The ID of the range shifter in the beam model."""
    position: str = "HFS"
    """The patient's position on the couch: a key of `PATIENT_POSITION_SIGNS`."""

    @property
    def mu(self) -> np.ndarray:
        """The meterset of each spot, layer by layer."""
        return np.concatenate([layer.mu for layer in self.layers])

    @property
    def spots_mm(self) -> np.ndarray:
        """[spot, x or y]: the position of each spot, layer by layer."""
        return np.concatenate([layer.spots_mm for layer in self.layers])

    def convert_to_position(self, position: str) -> Self:
        """Return the beam that takes the same path through a patient who lies in `position`. No spot changes."""
        _, y_sign, z_sign = np.multiply(PATIENT_POSITION_SIGNS[self.position], PATIENT_POSITION_SIGNS[position])
        gantry_deg = self.gantry_deg + 180 * (y_sign < 0)
        couch_deg = y_sign * self.couch_deg + 180 * (z_sign < 0)
        return replace(self, gantry_deg=float(gantry_deg % 360), couch_deg=float(couch_deg % 360), position=position)

    def compute_axes(self) -> np.ndarray:
        """Return the IEC 61217 gantry axes X, Y and Z (towards the source) as rows in patient coordinates."""
        gantry, couch = np.radians([self.gantry_deg, self.couch_deg])
        room_axes = [[np.cos(gantry), 0, -np.sin(gantry)], [0, 1, 0], [np.sin(gantry), 0, np.cos(gantry)]]
        room_to_couch = [[np.cos(couch), -np.sin(couch), 0], [np.sin(couch), np.cos(couch), 0], [0, 0, 1]]
        return np.array(room_axes) @ room_to_couch @ get_couch_axes(self.position)

    def compute_spot_axes(self, source_axis_distances_mm: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
        """Return each spot's point in the isocentre plane and its unit direction of travel, both as [spot, xyz].

        Args:
            source_axis_distances_mm: From the isocentre to the scanning magnets for x and for y.
        """
        spots_mm = self.spots_mm
        axes = self.compute_axes()
        points_mm = self.isocentre_mm + spots_mm @ axes[:2]
        directions = (spots_mm / source_axis_distances_mm) @ axes[:2] - axes[2]
        return points_mm, directions / np.linalg.norm(directions, axis=1, keepdims=True)


@dataclass(frozen=True)
class StatedDose:
    """The dose that a plan states for itself, in Gy(RBE) over all fractions."""

    dose_gy: float
    point_mm: Point | None = None
    may_be_physical: bool = False
    """Whether the plan leaves open if `dose_gy` includes the RBE."""


class ScheduledBeam(NamedTuple):
    """A beam in a fraction group, identified by their DICOM numbers."""

    group_number: int
    beam_number: int
    fraction_count: int


@dataclass(frozen=True)
class PlanMetadata:
    """What a plan's DICOM file states besides its beams. All fields are empty for a plan that has no such file."""

    uid: str = ""
    structure_set_uids: frozenset[str] = frozenset()
    schedule: tuple[ScheduledBeam, ...] = ()
    bolus_roi_numbers: frozenset[int] = frozenset()
    """The boluses that all beams cross."""
    tags: dict[str, str] = field(default_factory=dict, repr=False)
    """The DICOM attributes of the patient and the study, by keyword."""
    prescriptions_gy: tuple[float, ...] = ()
    point_doses: tuple[StatedDose, ...] = ()
    """The doses at points that are known in Gy(RBE)."""
    volume_prescription_gy: float | None = None
    """The highest prescription, if it has no point and there is one fraction group."""
    has_unprescribed_beam_doses: bool = False
    """Whether the beams state doses whose sum is none of the prescriptions."""
    machine_names: frozenset[str] = frozenset()
    """The beams' TreatmentMachineName values."""
    source_axis_distances_mm: frozenset[tuple[float, float]] = frozenset()
    """The beams' VirtualSourceAxisDistances values."""
    counts_protons: bool = False
    """Whether the metersets are numbers of protons. `Machine.resolve_plan` converts them to MU."""
    warnings: tuple[str, ...] = ()
    """Warnings about how the file was interpreted."""


@dataclass(frozen=True)
class Plan:
    """The beams of one fraction, and the number of fractions."""

    source: str
    """The file or object that the plan was read from, for messages."""
    beams: tuple[Beam, ...]
    fraction_count: int
    frame_of_reference_uid: str = ""
    stated_dose: StatedDose | None = None
    metadata: PlanMetadata = field(default_factory=PlanMetadata)

    @property
    def layers(self) -> list[Layer]:
        """The energy layers of all beams."""
        return [layer for beam in self.beams for layer in beam.layers]

    @property
    def mu(self) -> np.ndarray:
        """The meterset of each spot, beam by beam."""
        return np.concatenate([beam.mu for beam in self.beams])

    @property
    def spot_count(self) -> int:
        return len(self.mu)

    @property
    def prescriptions_gy(self) -> tuple[float, ...]:
        """The distinct prescriptions of the targets. The dose that a DICOM plan states at a point is not one."""
        if self.stated_dose and not self.metadata.uid:
            return (self.stated_dose.dose_gy,)
        return self.metadata.prescriptions_gy
