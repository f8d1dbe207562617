"""Treatment days on which a planned patient differs from the planning CT by one known event."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

from opentps_stfrue.imaging.arrays import AIR_HU
from opentps_stfrue.imaging.grid import (
    create_image_like,
    get_array_view,
    get_spacing_zyx,
    indices_to_points,
    points_to_indices,
)
from opentps_stfrue.imaging.registration.deformable import transform_ct
from opentps_stfrue.imaging.registration.transforms import create_rigid_transform, transform_points
from opentps_stfrue.simulation.cbct import simulate_cbct
from opentps_stfrue.simulation.deformation import AnatomicalVariation
from opentps_stfrue.simulation.scanner import CbctScanner
from opentps_stfrue.simulation.tissue_changes import simulate_immobilisation_mask
from opentps_stfrue.simulation.treatment_day import add_ct_noise
from opentps_stfrue.synthesis.segmentation import segment_body

_UNSCANNED_END_MM = 15.0
_POSTURE_DEFORMATION_MM = 0.7


@dataclass(frozen=True)
class PlannedPatient:
    """The geometry in which events are placed.

    Attributes:
        ct: The planning CT, without noise.
        target_mm: The centre of the target.
        upstream: The unit vector from `target_mm` to the source of an axial beam.
        vertebra_pitch_mm: The shift along z of a match that is wrong by one vertebra.
    """

    ct: sitk.Image
    target_mm: np.ndarray
    upstream: np.ndarray
    vertebra_pitch_mm: float

    @cached_property
    def points_mm(self) -> np.ndarray:
        return indices_to_points(self.ct, np.moveaxis(np.indices(get_array_view(self.ct).shape), 0, -1))

    @cached_property
    def body(self) -> np.ndarray:
        return segment_body(get_array_view(self.ct), get_spacing_zyx(self.ct))

    @cached_property
    def beam_coordinates_mm(self) -> tuple[np.ndarray, np.ndarray]:
        """Each voxel's distance upstream of the target, and its distance across the beam within its slice."""
        offsets_mm = self.points_mm - self.target_mm
        return offsets_mm @ self.upstream, offsets_mm @ np.cross(self.upstream, (0, 0, 1))

    def find_skin_distance_mm(self, half_width_mm: float) -> float:
        """Return how far upstream of the target the body reaches, within `half_width_mm` of the beam's axis."""
        along_mm, across_mm = self.beam_coordinates_mm
        is_near = (np.abs(across_mm) < half_width_mm) & (np.abs(self.points_mm[..., 2] - self.target_mm[2]) < 20)
        return float(along_mm[self.body & is_near].max())


@dataclass(frozen=True)
class Event:
    """What differs between planning and treatment.

    Attributes:
        field_mm: From each daily point to its planning point, before `motion`.
        motion: The patient's rigid set-up error, as a 4 × 4 matrix.
        is_match_error: `motion` comes from a wrong treatment match, and the CBCT shows the patient as planned.
        planning_matter_hu: Matter outside the body, as HU on the CT's grid; likewise `daily_matter_hu`.
        gas: The voxels that hold new gas.
        streaks_hu: The artefacts that are added to the CBCT.
        field_of_view_mm: The diameter of the CBCT.
        length_mm: The length of the CBCT, centred on the target.
    """

    field_mm: sitk.Image | None = None
    motion: np.ndarray | None = None
    is_match_error: bool = False
    planning_matter_hu: np.ndarray | float = AIR_HU
    daily_matter_hu: np.ndarray | float = AIR_HU
    gas: np.ndarray | None = None
    streaks_hu: np.ndarray | float = 0.0
    field_of_view_mm: float = 460.0
    length_mm: float = np.inf

    def move_points(self, planning_mm: np.ndarray) -> np.ndarray:
        """Return the true daily positions of planning points."""
        daily_mm = planning_mm
        if self.field_mm is not None:
            components = np.moveaxis(get_array_view(self.field_mm), -1, 0)
            for _ in range(20):
                indices = points_to_indices(self.field_mm, daily_mm).T
                shift_mm = [ndimage.map_coordinates(values, indices, order=1, mode="nearest") for values in components]
                daily_mm = (daily_mm + planning_mm - np.column_stack(shift_mm)) / 2
        return daily_mm if self.motion is None else transform_points(self.motion, daily_mm)


def make_images(patient: PlannedPatient, event: Event, rng: np.random.Generator) -> dict[str, sitk.Image]:
    """Return the planning CT `pct`, the `true` CT in the treatment position, and the simulated `cbct`."""
    grid = patient.ct

    def add_matter(matter_hu: np.ndarray | float) -> np.ndarray:
        return np.where(patient.body, get_array_view(grid), np.maximum(get_array_view(grid), matter_hu))

    daily_hu = add_matter(event.daily_matter_hu)
    if event.gas is not None:
        daily_hu += ndimage.gaussian_filter(event.gas.astype("f4"), 0.45) * (AIR_HU - daily_hu)
    daily_ct = create_image_like(daily_hu, grid)
    deformation = [] if event.field_mm is None else [sitk.DisplacementFieldTransform(sitk.Image(event.field_mm))]
    motion = [] if event.motion is None else [create_rigid_transform(np.linalg.inv(event.motion))]

    def transform_daily_ct(transforms: list[sitk.Transform]) -> sitk.Image:
        return transform_ct(daily_ct, sitk.CompositeTransform(transforms)) if transforms else daily_ct

    true_ct = transform_daily_ct(deformation + motion)
    scanned_ct = transform_daily_ct(deformation) if event.is_match_error else true_ct
    scanner = CbctScanner.sample_randomly(rng, rng.uniform(0.7, 1.3), event.field_of_view_mm)
    cbct_hu = get_array_view(simulate_cbct(scanned_ct, scanner, rng))
    cbct_hu = np.where(cbct_hu > AIR_HU, np.maximum(cbct_hu + event.streaks_hu, AIR_HU), AIR_HU)
    z_mm = patient.points_mm[:, 0, 0, 2]
    is_end_slice = (z_mm < z_mm.min() + _UNSCANNED_END_MM) | (z_mm > z_mm.max() - _UNSCANNED_END_MM)
    cbct_hu[is_end_slice | (np.abs(z_mm - patient.target_mm[2]) > event.length_mm / 2)] = AIR_HU
    arrays = {
        "pct": add_ct_noise(add_matter(event.planning_matter_hu), rng),
        "true": add_ct_noise(get_array_view(true_ct), rng),
        "cbct": np.rint(cbct_hu),
    }
    return {name: create_image_like(hu, grid) for name, hu in arrays.items()}


def _make_posture(patient: PlannedPatient, rng: np.random.Generator, weight_loss_mm: float = 0.0) -> Event:
    variation = AnatomicalVariation(-weight_loss_mm, deformation_mm=_POSTURE_DEFORMATION_MM)
    return Event(variation.create_displacement_field(patient.ct, rng))


def _make_setup_error(
    patient: PlannedPatient, rng: np.random.Generator, axis: int, shift_mm: float = 0.0, angle_deg: float = 0.0
) -> Event:
    """Shift along `axis`, or rotate about that axis through the centroid of the body. The sign is random."""
    direction = np.eye(3)[axis] * rng.choice([-1, 1])
    centre_mm = patient.points_mm[patient.body].mean(axis=0)
    motion = np.eye(4)
    motion[:3, :3] = Rotation.from_rotvec(angle_deg * direction, degrees=True).as_matrix()
    motion[:3, 3] = centre_mm + shift_mm * direction - motion[:3, :3] @ centre_mm
    return replace(_make_posture(patient, rng), motion=motion)


def _make_wrong_match(patient: PlannedPatient, rng: np.random.Generator) -> Event:
    return replace(_make_setup_error(patient, rng, 2, patient.vertebra_pitch_mm), is_match_error=True)


def _make_tumour_change(patient: PlannedPatient, rng: np.random.Generator, growth_mm: float) -> Event:
    """Move the tissue 25 mm from the target's centre outwards by `growth_mm`, and the rest by less."""
    relative_offsets = (patient.points_mm - patient.target_mm) / 25
    falloff = np.exp((1 - (relative_offsets**2).sum(axis=-1, keepdims=True)) / 2)
    field = sitk.GetImageFromArray(-growth_mm * relative_offsets * falloff, isVector=True)
    field.CopyInformation(patient.ct)
    return Event(field)


def _make_gas(patient: PlannedPatient, rng: np.random.Generator) -> Event:
    centre_mm = patient.target_mm + patient.upstream * min(20, patient.find_skin_distance_mm(10) / 3)
    pocket = np.linalg.norm(patient.points_mm - centre_mm, axis=-1) < rng.uniform(8, 14)
    return replace(_make_posture(patient, rng), gas=pocket & patient.body & (np.abs(get_array_view(patient.ct)) < 200))


def _make_streaks(patient: PlannedPatient, rng: np.random.Generator) -> Event:
    """Draw bright and dark radial streaks around a point near the target, in 10 mm of slices."""
    offsets_mm = patient.points_mm - patient.target_mm - 15 * patient.upstream
    angle = np.arctan2(offsets_mm[..., 1], offsets_mm[..., 0])
    radius_mm = np.hypot(offsets_mm[..., 0], offsets_mm[..., 1])
    pattern = sum(np.cos(count * angle + rng.uniform(0, 7)) for count in (2, 6, 10, 14)) / 2
    streaks_hu = rng.uniform(400, 900) * pattern / (1 + radius_mm / 30) * (np.abs(offsets_mm[..., 2]) < 5)
    return replace(_make_posture(patient, rng), streaks_hu=streaks_hu)


def _draw_arm(patient: PlannedPatient, offset_mm: float = 0.0) -> np.ndarray:
    along_mm, across_mm = patient.beam_coordinates_mm
    radius_mm = np.hypot(along_mm - patient.find_skin_distance_mm(20) - 38, across_mm - offset_mm)
    return _blur_edges(np.where(radius_mm < 8, 700, np.where(radius_mm < 30, 30, AIR_HU)))


def _draw_layer(patient: PlannedPatient, thickness_mm: float, hu: float) -> np.ndarray:
    """Draw a layer on the skin, on the side that the beam enters."""
    distance_mm = ndimage.distance_transform_edt(~patient.body, get_spacing_zyx(patient.ct))
    along_mm, across_mm = patient.beam_coordinates_mm
    volume_fraction = ((thickness_mm - distance_mm) / patient.ct.GetSpacing()[0] + 1).clip(0, 1)
    return AIR_HU + (hu - AIR_HU) * volume_fraction * ((along_mm > 0) & (np.abs(across_mm) < 60))


def _draw_mask(patient: PlannedPatient, gap_mm: float) -> np.ndarray:
    return simulate_immobilisation_mask(patient.body, get_spacing_zyx(patient.ct), gap_mm, np.random.default_rng(0))


def _draw_couch(patient: PlannedPatient, thickness_mm: float, offset_mm: float = 0.0) -> np.ndarray:
    """Draw a plate across the beam, 160 mm wide. With `offset_mm` its edge moves into the beam."""
    along_mm, across_mm = patient.beam_coordinates_mm
    depth_mm = along_mm - patient.find_skin_distance_mm(80) - 6
    is_plate = (depth_mm > 0) & (depth_mm < thickness_mm) & (np.abs(across_mm - offset_mm) < 80)
    return _blur_edges(np.where(is_plate, -500, AIR_HU))


def _blur_edges(hu: np.ndarray) -> np.ndarray:
    return ndimage.gaussian_filter(hu.astype("f4"), 0.5)


type MatterDrawer = Callable[[PlannedPatient], np.ndarray]


def _make_matter_change(
    patient: PlannedPatient,
    rng: np.random.Generator,
    planning: MatterDrawer | None = None,
    daily: MatterDrawer | None = None,
) -> Event:
    return replace(
        _make_posture(patient, rng),
        planning_matter_hu=planning(patient) if planning else AIR_HU,
        daily_matter_hu=daily(patient) if daily else AIR_HU,
    )


_BOLUS = partial(_draw_layer, thickness_mm=6, hu=20)
_PILLOW = partial(_draw_layer, thickness_mm=30, hu=-750)
_MASK = partial(_draw_mask, gap_mm=4)
_COUCH = partial(_draw_couch, thickness_mm=8)
_MATTER_CHANGES = {
    "arm added": {"daily": _draw_arm},
    "arm moved": {"planning": partial(_draw_arm, offset_mm=75), "daily": partial(_draw_arm, offset_mm=25)},
    "bolus added": {"daily": _BOLUS},
    "bolus removed": {"planning": _BOLUS},
    "pillow added": {"daily": _PILLOW},
    "pillow removed": {"planning": _PILLOW},
    "mask added": {"daily": _MASK},
    "mask removed": {"planning": _MASK},
    "couch thicker": {"planning": _COUCH, "daily": partial(_draw_couch, thickness_mm=24)},
    "couch moved": {"planning": _COUCH, "daily": partial(_COUCH, offset_mm=80)},
}

EVENTS: dict[str, Callable[[PlannedPatient, np.random.Generator], Event]] = {
    "nothing": lambda patient, rng: Event(),
    **{
        f"shift {name} {shift_mm} mm": partial(_make_setup_error, axis=axis, shift_mm=shift_mm)
        for shift_mm in (20, 2, 10, 5)
        for axis, name in enumerate("xyz")
    },
    **{
        f"rotation {name} {angle_deg} degrees": partial(_make_setup_error, axis=axis, angle_deg=angle_deg)
        for angle_deg in (6, 3)
        for axis, name in enumerate("xyz")
    },
    "vertebra mismatch": _make_wrong_match,
    **{name: partial(_make_matter_change, **drawers) for name, drawers in _MATTER_CHANGES.items()},
    "weight loss": partial(_make_posture, weight_loss_mm=8),
    "weight gain": partial(_make_posture, weight_loss_mm=-6),
    "tumour shrinkage": partial(_make_tumour_change, growth_mm=-5),
    "tumour growth": partial(_make_tumour_change, growth_mm=5),
    "gas": _make_gas,
    "streaks": _make_streaks,
    "field short": lambda patient, rng: replace(_make_posture(patient, rng, 6), length_mm=70),
    "field narrow": lambda patient, rng: replace(_make_posture(patient, rng, 6), field_of_view_mm=150),
}
"""The function that creates each event, by name. The first word of a name is the event's kind."""
