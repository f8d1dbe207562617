"""Random differences in a patient's shape and position between planning and a treatment day.

The daily CT is the input, and the planning CT is derived from it by a displacement field. Within this module, a
displacement is [axis, z, y, x] in mm, and points from each voxel to where its value is sampled.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from opentps_stfrue.imaging.grid import downsample_image, get_array_view, get_spacing_zyx
from opentps_stfrue.imaging.morphology import compute_signed_distance_mm
from opentps_stfrue.imaging.registration.deformable import warp_ct
from opentps_stfrue.simulation.random_fields import generate_smooth_noise
from opentps_stfrue.synthesis.segmentation import segment_body

_FIELD_SPACING_MM = 4.0

_SURFACE_DECAY_MM = 15.0
"""The displacement of the skin decays over about this depth."""

_SHOULDER_RANGE_MM = (110.0, 190.0)
"""The motion of a shoulder grows between these distances from the midline, so a small field of view hardly shows it."""


@dataclass(frozen=True)
class AnatomicalVariation:
    """A patient's change between planning and treatment. `deformation_mm` to `rotation_deg` are standard deviations.

    Attributes:
        surface_loss_mm: The thickness of tissue lost at the skin. A negative value is a gain.
        tumour_shrinkage_mm: The decrease of the radius of a tumour under the skin.
        deformation_mm: The smooth deformation of the whole body.
        organ_motion_mm: The small-scale deformation of soft tissue that is far from skin and bone.
        bend_mm: The change of posture: how far the body bends sideways and forwards, 100 mm from its centre.
        shift_mm: The set-up error along each axis.
        rotation_deg: The set-up error about each axis.
        shoulder_motion_mm: The largest distance by which each shoulder or flank moves, independently of the rest.
    """

    surface_loss_mm: float
    tumour_shrinkage_mm: float = 0.0
    deformation_mm: float = 0.0
    organ_motion_mm: float = 0.0
    bend_mm: float = 0.0
    shift_mm: float = 0.0
    rotation_deg: float = 0.0
    shoulder_motion_mm: float = 0.0

    @classmethod
    def sample_randomly(cls, rng: np.random.Generator) -> Self:
        """Return a typical variation: 70% of patients lose weight and 30% gain it, and half have a tumour shrink."""
        return cls(
            surface_loss_mm=rng.uniform(2, 10) * rng.choice([1, -0.8], p=[0.7, 0.3]),
            tumour_shrinkage_mm=rng.uniform(3, 10) * (rng.random() < 0.5),
            deformation_mm=rng.uniform(0.5, 2),
            organ_motion_mm=rng.uniform(0, 3),
            bend_mm=2.5,
            shift_mm=1.2,
            rotation_deg=0.6,
            shoulder_motion_mm=15.0,
        )

    def create_planning_ct(self, daily_ct: sitk.Image, rng: np.random.Generator) -> sitk.Image:
        """Return the patient of `daily_ct` before a random change of this size."""
        return warp_ct(daily_ct, self.create_displacement_field(daily_ct, rng))

    def create_displacement_field(self, daily_ct: sitk.Image, rng: np.random.Generator) -> sitk.Image:
        """Return a random vector image, in mm along the patient's axes, from each planning point to its daily point."""
        coarse_ct = downsample_image(daily_ct, _FIELD_SPACING_MM)
        hu = get_array_view(coarse_ct)
        spacing_mm = get_spacing_zyx(coarse_ct)
        body = segment_body(hu, spacing_mm)
        depth_mm = compute_signed_distance_mm(body, spacing_mm)
        body_centre_index = np.argwhere(body).mean(axis=0)
        positions_mm = ((np.indices(hu.shape, "f4").T - body_centre_index) * spacing_mm).T

        def generate_random_vectors(scale_mm: float) -> np.ndarray:
            return np.array([generate_smooth_noise(hu.shape, scale_mm / spacing_mm, rng) for _ in range(3)])

        unevenness = 1 + 0.2 * generate_smooth_noise(hu.shape, 80 / spacing_mm, rng)
        displacement_mm = _compute_surface_displacement(depth_mm, spacing_mm, -self.surface_loss_mm) * unevenness
        displacement_mm += _simulate_swelling(positions_mm, body & (depth_mm < 20), self.tumour_shrinkage_mm, rng)

        mobility = ndimage.gaussian_filter(((depth_mm > 20) & (hu < 150)).astype("f4"), 6 / spacing_mm) ** 4
        body_deformation_mm = self.deformation_mm * generate_random_vectors(60)
        displacement_mm += body_deformation_mm + self.organ_motion_mm * mobility * generate_random_vectors(25)
        displacement_mm[1:] += rng.normal(0, self.bend_mm, (2, 1, 1, 1)) * (positions_mm[0] / 100) ** 2
        displacement_mm += np.cross(np.radians(rng.normal(0, self.rotation_deg, 3)), positions_mm, axis=0)
        displacement_mm += rng.normal(0, self.shift_mm, (3, 1, 1, 1))
        if self.shoulder_motion_mm:
            displacement_mm += _simulate_shoulder_motion(positions_mm[2], self.shoulder_motion_mm, rng)

        direction = np.reshape(daily_ct.GetDirection(), (3, 3))
        field = sitk.GetImageFromArray(np.moveaxis(displacement_mm[::-1], 0, -1) @ direction.T, isVector=True)
        field.CopyInformation(coarse_ct)
        return field


def _compute_surface_displacement(depth_mm: np.ndarray, spacing_mm: np.ndarray, loss_mm: float) -> np.ndarray:
    """Return the displacement that moves the skin inward by `loss_mm`. `depth_mm` is positive inside the body."""
    smoothed_depth_mm = ndimage.gaussian_filter(depth_mm, 5 / spacing_mm)
    outward_normal = -np.array(
        [
            np.gradient(smoothed_depth_mm, voxel_mm, axis=axis) if depth_mm.shape[axis] > 1 else 0 * smoothed_depth_mm
            for axis, voxel_mm in enumerate(spacing_mm)
        ]
    )
    relative_depth = (depth_mm - abs(loss_mm)).clip(0) / (_SURFACE_DECAY_MM + abs(loss_mm))
    return outward_normal * loss_mm * np.exp(-(relative_depth**2))


def _simulate_shoulder_motion(x_mm: np.ndarray, max_motion_mm: float, rng: np.random.Generator) -> np.ndarray:
    """Return the displacement that moves what lies far to each side of the midline, where `x_mm` is 0."""
    vectors_mm = rng.normal(0, (1, 0.7, 0.3), (2, 3))  # A shoulder moves mostly along z, and hardly sideways.
    vectors_mm *= rng.uniform(0, max_motion_mm, (2, 1)) / np.linalg.norm(vectors_mm, axis=1, keepdims=True)
    start_mm, end_mm = _SHOULDER_RANGE_MM
    ramps = ((np.array([x_mm, -x_mm]) - start_mm) / (end_mm - start_mm)).clip(0, 1)
    return np.tensordot(vectors_mm.T, ramps**2 * (3 - 2 * ramps), 1)


def _simulate_swelling(
    positions_mm: np.ndarray, candidate_mask: np.ndarray, growth_mm: float, rng: np.random.Generator
) -> np.ndarray:
    """Return the displacement that enlarges a sphere around a random voxel of `candidate_mask` by `growth_mm`."""
    centre_mm = rng.choice(positions_mm[:, candidate_mask], axis=1)
    radius_mm = rng.uniform(18, 30)
    relative_offsets = (positions_mm - centre_mm[:, None, None, None]) / radius_mm
    return -growth_mm * relative_offsets * np.exp((1 - (relative_offsets**2).sum(axis=0)) / 2)
