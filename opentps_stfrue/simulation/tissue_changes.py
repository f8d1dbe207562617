"""Random changes of density that no deformation explains, such as gas, fluid and contrast agent."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from opentps_stfrue.imaging.arrays import AIR_HU, find_centre_yx
from opentps_stfrue.imaging.morphology import IN_PLANE_CONNECTIVITY, dilate, erode, get_in_plane_spacing
from opentps_stfrue.simulation.random_fields import generate_smooth_noise
from opentps_stfrue.synthesis.body_site import MIN_THORAX_LUNG_FRACTION
from opentps_stfrue.synthesis.segmentation import segment_body

_FLUID_HU = 15.0
_FAT_HU = -100
_METAL_HU = 3071.0
_MIN_TRUNK_AREA_MM2 = 30_000.0
_MAX_AIRWAY_OFFSET_MM = 35.0
_MIN_LUNG_AREA_MM2 = 1200.0
_MIN_LUNG_MEAN_HU = -900


@dataclass(frozen=True)
class TissueChanges:
    """Simulates changes of one CT. Each `simulate_` method returns the difference to add to `hu`, as [z, y, x]."""

    hu: np.ndarray
    spacing_mm: np.ndarray

    @cached_property
    def body(self) -> np.ndarray:
        """The mask of the patient."""
        return segment_body(self.hu, self.spacing_mm)

    @cached_property
    def lung(self) -> np.ndarray:
        """The mask of the cavities whose cross-section in a slice is large and denser than gas."""
        labels, _ = ndimage.label(self._cavities, IN_PLANE_CONNECTIVITY)
        voxel_counts = np.bincount(labels.ravel())
        mean_hu = np.bincount(labels.ravel(), self.hu.ravel()) / voxel_counts.clip(1)
        areas_mm2 = voxel_counts * self.spacing_mm[1:].prod()
        is_lung = (areas_mm2 > _MIN_LUNG_AREA_MM2) & (mean_hu > _MIN_LUNG_MEAN_HU)
        return self._cavities & is_lung[labels]

    @property
    def is_chest(self) -> bool:
        """Whether lung makes up as much of the body as in a scan of the thorax."""
        return bool(self.lung.sum() > MIN_THORAX_LUNG_FRACTION * self.body.sum())

    @cached_property
    def _cavities(self) -> np.ndarray:
        """The mask of gas and lung inside the body."""
        return erode(self.body, max(4.0, self.spacing_mm[1]), self.spacing_mm) & (self.hu < -300)

    @cached_property
    def _gas(self) -> np.ndarray:
        """The mask of the gas in the sinuses, the airways and the bowel."""
        return self._cavities & (self.hu < -700) & ~dilate(self.lung, 15.0, self.spacing_mm)

    def simulate_gas_pockets(self, rng: np.random.Generator) -> np.ndarray:
        """Add gas in deep soft tissue: anywhere near gas in the bowel, and elsewhere only by widening a cavity."""
        deep_soft_tissue = erode(self.body, 15.0, self.spacing_mm) & (np.abs(self.hu) < 150)
        is_trunk_slice = self.body.sum(axis=(1, 2)) * self.spacing_mm[1:].prod() > _MIN_TRUNK_AREA_MM2
        _, centre_x = find_centre_yx(self.body)
        is_lateral = np.abs(np.arange(self.hu.shape[2]) - centre_x) * self.spacing_mm[2] > _MAX_AIRWAY_OFFSET_MM
        bowel_gas = self._gas & is_trunk_slice[:, None, None] & is_lateral
        in_plane_spacing_mm = get_in_plane_spacing(self.spacing_mm)
        near_bowel = dilate(bowel_gas, 45.0, in_plane_spacing_mm) & erode(self.body, 25.0, in_plane_spacing_mm)
        near_cavity = dilate(self._gas, 6.0, in_plane_spacing_mm)
        allowed = deep_soft_tissue & ~dilate(self.hu > 250, 5.0, self.spacing_mm)
        pockets = near_bowel & self._generate_blobs(rng.uniform(8, 25), rng.uniform(1, 1.8), rng)
        pockets |= near_cavity & self._generate_blobs(25, 0.5, rng)
        return self._replace_tissue(allowed & pockets, AIR_HU)

    def simulate_metal(self, rng: np.random.Generator) -> np.ndarray:
        """Turn a few parts of the densest bone, such as teeth, into saturated metal."""
        dense_bone = self.body & (self.hu > max(900.0, 0.6 * self.hu.max()))
        return self._replace_tissue(dense_bone & self._generate_blobs(10, 1.3, rng), _METAL_HU).clip(0)

    def simulate_filled_cavities(self, rng: np.random.Generator) -> np.ndarray:
        """Fill some of the sinuses, airways and gas in the bowel with fluid."""
        blobs = self._generate_blobs(40, rng.uniform(-0.5, 0.7), rng)
        return self._fill_with_fluid(self._cavities & ~self.lung & blobs)

    def simulate_effusion(self, depth_mm: float) -> np.ndarray:
        """Fill the lungs of a supine patient with fluid, to `depth_mm` above their most posterior point."""
        rows = np.arange(self.hu.shape[1])
        lowest_row = rows[self.lung.any(axis=(0, 2))].max(initial=0)
        is_submerged = (lowest_row - rows) * self.spacing_mm[1] < depth_mm
        return self._fill_with_fluid(self.lung & is_submerged[:, None])

    def simulate_atelectasis(self, rng: np.random.Generator) -> np.ndarray:
        """Collapse parts of the lungs, to between 30% and 100% of the density change to fluid."""
        return rng.uniform(0.3, 1) * self._fill_with_fluid(self.lung & self._generate_blobs(35, 1, rng))

    def simulate_lung_density_change(self, change_hu: float | np.ndarray) -> np.ndarray:
        """Change the lungs by `change_hu`, but not below the value of air."""
        return np.maximum(self.lung * change_hu, AIR_HU - self.hu).astype("f4")

    def simulate_regional_density_change(self, change_hu: float, rng: np.random.Generator) -> np.ndarray:
        """Change the soft tissue in about a third of the body by `change_hu`, with a gradual edge like an oedema."""
        region = (2 * generate_smooth_noise(self.hu.shape, 100 / self.spacing_mm, rng) - 0.4).clip(0, 1)
        return change_hu * region * (self.body & (np.abs(self.hu) < 150))

    def simulate_contrast_agent(self, rng: np.random.Generator) -> np.ndarray:
        """Enhance vessels, which run along z, and small and large organs, each by its own amount."""
        perfused_tissue = erode(self.body, 10.0, self.spacing_mm) & (np.abs(self.hu - 55) < 45)
        enhancements_hu = [
            _smooth_mask(perfused_tissue & self._generate_blobs(scale_mm, threshold, rng)) * rng.uniform(0, max_hu)
            for scale_mm, threshold, max_hu in ((np.array([80, 7, 7]), 1.6, 220), (35, 1.5, 180), (80, 1.0, 80))
        ]
        return np.maximum.reduce(enhancements_hu)

    def simulate_soft_tissue_exchange(self, rng: np.random.Generator) -> np.ndarray:
        """Replace some bowel or muscle by fat, and the reverse."""
        soft_tissue = self.body & (np.abs(self.hu + 20) < 130)
        scale_mm = rng.uniform(8, 25)
        muscle_hu = rng.uniform(10, 60)
        to_fat_hu = self._replace_tissue(soft_tissue & self._generate_blobs(scale_mm, 1.4, rng), _FAT_HU)
        to_muscle_hu = self._replace_tissue(soft_tissue & self._generate_blobs(scale_mm, 1.4, rng), muscle_hu)
        return to_fat_hu + to_muscle_hu

    def _generate_blobs(self, scale_mm: float | np.ndarray, threshold: float, rng: np.random.Generator) -> np.ndarray:
        """Return the mask in which a smooth random field exceeds `threshold` standard deviations."""
        return generate_smooth_noise(self.hu.shape, scale_mm / self.spacing_mm, rng) > threshold

    def _replace_tissue(self, mask: np.ndarray, new_hu: float) -> np.ndarray:
        return _smooth_mask(mask) * (new_hu - self.hu)

    def _fill_with_fluid(self, mask: np.ndarray) -> np.ndarray:
        """Fill `mask` and the partial-volume voxels of its wall, which would otherwise remain as a dark line."""
        wall = dilate(mask, 1.0, np.ones(3)) & self.body & ~self._cavities
        return _smooth_mask(mask | wall).clip(mask * 0.9) * (_FLUID_HU - self.hu).clip(0)


def simulate_immobilisation_mask(
    body: np.ndarray, spacing_mm: np.ndarray, gap_mm: float, rng: np.random.Generator
) -> np.ndarray:
    """Return the HU of a 2.5 mm thermoplastic shell at `gap_mm` from `body`, and air elsewhere.

    If a pixel is wider than 2.5 mm, the shell is one pixel thick and correspondingly less dense.
    """
    interior = dilate(body, gap_mm, spacing_mm)
    thickness_mm = max(2.5, float(spacing_mm[1]))
    shell = dilate(interior, thickness_mm, spacing_mm) & ~interior
    return AIR_HU + _smooth_mask(shell) * rng.uniform(600, 1100) * 2.5 / thickness_mm


def _smooth_mask(mask: np.ndarray) -> np.ndarray:
    """Convert `mask` to volume fractions whose edge is as sharp as one in a CT."""
    return ndimage.gaussian_filter(mask.astype("f4"), 0.45)
