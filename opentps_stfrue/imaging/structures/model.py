"""Structures (regions of interest) on the grid of a CT.

A structure has two representations. Its mask holds whole voxels. If it comes from contours or has been moved, it also
has sample points, which are spread evenly through its exact volume. DVH metrics use the samples where they exist,
because whole voxels misrepresent a small structure.
"""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Self

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.arrays import Box
from opentps_stfrue.imaging.grid import (
    create_image_like,
    crop_image,
    get_array_view,
    get_mask_array,
    get_shape_zyx,
    indices_to_points,
    points_to_indices,
)

DEVICE_ROI_TYPES = ("SUPPORT", "FIXATION", "BOLUS")
"""The values of RT ROI Interpreted Type that denote an object and not anatomy."""

_SUBSAMPLE_COUNT = 30_000


class PropagationMethod(StrEnum):
    """How a structure was transferred from the planning CT to the daily anatomy. The values are stored in results."""

    FIXED = "fixed"
    RIGID = "rigid"
    DEFORMED = "deformed"
    DRAWN_ON_CBCT = "drawn on the CBCT"


@dataclass(frozen=True)
class RoiObservation:
    """The attributes of a structure in the RT ROI Observations module (DICOM PS3.3, C.8.8.8).

    Attributes:
        number: The ROI Number.
        interpreted_type: The RT ROI Interpreted Type, such as "PTV".
        properties: The ROI Physical Properties of a density override, such as {"REL_MASS_DENSITY": 1.2}.
    """

    number: int = 0
    interpreted_type: str = ""
    properties: Mapping[str, float] = field(default_factory=dict)

    @property
    def may_change_density(self) -> bool:
        """Whether the structure is a density override or a device."""
        return bool(self.properties) or self.interpreted_type in DEVICE_ROI_TYPES


@dataclass(frozen=True)
class PartialVolumeMask:
    """The fraction of each voxel that a structure fills, in a box that may extend beyond the image.

    Attributes:
        corner: The [z, y, x] index of the box's first voxel, which may be negative.
        volume_fractions: [z, y, x], from 0 to 1.
    """

    corner: np.ndarray
    volume_fractions: np.ndarray


@dataclass(frozen=True)
class Structure:
    """One structure on the grid of a CT.

    Attributes:
        name: The name, which is unique in its structure set.
        box: The part of the grid that `mask` covers.
        mask: The voxels of `box` whose centres are inside the structure.
        extends_beyond_image: A part of the structure lies outside the image.
        observation: The DICOM attributes other than the name and shape.
        sample_indices: [sample, 3], the continuous [z, y, x] indices of the sample points within the image. If None,
            the samples are the voxels of `mask`.
        voxels_per_sample: The volume that each sample represents, in voxels.
        outside_voxel_count: The volume outside the image, in voxels.
        partial_volume: Present only if the structure may change density.
        propagation_method: How the structure was transferred from the planning CT.
        shift_mm: The displacement of the centroid since planning, along the patient's x, y and z.
        candidates: Subsampled copies of the structure at the other positions that the images support.
    """

    name: str
    box: Box
    mask: np.ndarray
    extends_beyond_image: bool = False
    observation: RoiObservation = field(default_factory=RoiObservation)
    sample_indices: np.ndarray | None = None
    voxels_per_sample: float = 1.0
    outside_voxel_count: float = 0.0
    partial_volume: PartialVolumeMask | None = None
    propagation_method: PropagationMethod = PropagationMethod.FIXED
    shift_mm: tuple[float, ...] = (0.0, 0.0, 0.0)
    candidates: tuple["Structure", ...] = ()

    @property
    def is_target(self) -> bool:
        """Whether the type, or the start of the name, is that of a target volume."""
        has_target_type = re.fullmatch("[PCGI]TV", self.observation.interpreted_type)
        return bool(has_target_type or re.match("[PCGI]TV|TARGET", self.name.upper()))

    @property
    def displacement_mm(self) -> float:
        """The length of `shift_mm`."""
        return float(np.linalg.norm(self.shift_mm))

    @property
    def is_displaced_ptv(self) -> bool:
        """Whether this is a PTV that was moved. Covering it demands its whole margin on top of the set-up error."""
        return self.displacement_mm > 0 and (self.observation.interpreted_type == "PTV" or "PTV" in self.name.upper())

    @property
    def voxel_count(self) -> float:
        """The volume within the image, in voxels."""
        sample_count = int(self.mask.sum()) if self.sample_indices is None else len(self.sample_indices)
        return self.voxels_per_sample * sample_count

    def get_indices(self) -> np.ndarray:
        """Return the [z, y, x] indices of the samples, in the order of `sample_image`."""
        if self.sample_indices is None:
            return np.argwhere(self.mask) + [axis_range.start for axis_range in self.box]
        return self.sample_indices

    def copy_with_indices(self, indices: np.ndarray, grid: sitk.Image) -> Self:
        """Return a copy that is sampled at `indices`. Those outside `grid` count as volume outside the image."""
        max_index = get_shape_zyx(grid) - 1
        is_inside = ((indices >= -0.5) & (indices <= max_index + 0.5)).all(axis=1)
        return replace(
            self,
            sample_indices=indices[is_inside].clip(0, max_index).astype("f4"),
            extends_beyond_image=self.extends_beyond_image or not is_inside.all(),
            outside_voxel_count=self.outside_voxel_count + self.voxels_per_sample * int((~is_inside).sum()),
        )

    def subsample(self) -> Self:
        """Return a copy with at most 30,000 samples, which is enough to estimate a change in a DVH metric."""
        indices = self.get_indices()
        if len(indices) <= _SUBSAMPLE_COUNT:
            return self
        selection = np.sort(np.random.default_rng(0).choice(len(indices), _SUBSAMPLE_COUNT, replace=False))
        return replace(
            self, sample_indices=indices[selection].astype("f4"), voxels_per_sample=self.voxel_count / _SUBSAMPLE_COUNT
        )

    def intersect(self, mask: sitk.Image) -> Self:
        """Return the part of the structure within `mask`, which is on the same grid."""
        sample_indices = None if self.sample_indices is None else self.sample_indices[self.sample_image(mask) > 0]
        return replace(self, mask=self.mask & get_mask_array(mask)[self.box], sample_indices=sample_indices)

    def sample_image(self, image: sitk.Image) -> np.ndarray:
        """Return the value of `image`, which is on the same grid, at each sample.

        A mask is interpolated by nearest neighbour, and any other image linearly.
        """
        values = get_array_view(image)
        if self.sample_indices is None:
            return values[self.box][self.mask]
        if image.GetPixelID() == sitk.sitkUInt8:
            return values[tuple(np.rint(self.sample_indices).astype(int).T)]
        return ndimage.map_coordinates(values, self.sample_indices.T, order=1, mode="nearest")

    def sample_images_on_other_grid(self, images: Sequence[sitk.Image], grid: sitk.Image) -> Iterator[np.ndarray]:
        """Yield the values of each image at the samples, interpolated linearly, and 0 outside the image.

        `images` share one grid, which may differ from the structure's own `grid`.
        """
        indices = points_to_indices(images[0], indices_to_points(grid, self.get_indices()))
        half_shape = get_shape_zyx(images[0]) / 2
        is_inside = (np.abs(indices + 0.5 - half_shape) <= half_shape).all(axis=1)
        return (
            is_inside * ndimage.map_coordinates(get_array_view(image), indices.T, order=1, mode="nearest")
            for image in images
        )

    def to_image(self, grid: sitk.Image) -> sitk.Image:
        """Return the mask as an image on the whole `grid`."""
        full_mask = np.zeros(grid.GetSize()[::-1], bool)
        full_mask[self.box] = self.mask
        return create_image_like(full_mask, grid)

    def to_cropped_image(self, grid: sitk.Image) -> sitk.Image:
        """Return the mask as an image on the part `box` of `grid`. The box must not be empty."""
        return create_image_like(np.ascontiguousarray(self.mask), crop_image(grid, self.box))


@dataclass(frozen=True)
class StructureSet:
    """Structures on one grid, at least one of which lies within the image.

    Attributes:
        source: The path or name that identifies the set in messages.
        structures: The structures, in the order of the source.
        uid: The SOP Instance UID, or "" if there is none.
        frame_uid: The Frame of Reference UID, or "" if there is none.
        warnings: The warnings for the user that arose in reading the set.
    """

    source: str
    structures: tuple[Structure, ...]
    uid: str = ""
    frame_uid: str = ""
    warnings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not any(structure.mask.any() for structure in self.structures):
            raise InputError(
                f"{self.source}: no structure lies in the CT. Specify the structures that were drawn on that CT."
            )

    def get_structure(self, name: str, location: str = "") -> Structure:
        """Return the structure called `name`. Letter case matters only if two names differ in nothing else.

        Raises:
            InputError: No structure or several match. The message starts with `location`, which says where `name` was
                specified, such as a line of a goal file.
        """
        matches = [structure for structure in self.structures if structure.name == name]
        if not matches:
            folded_name = name.strip().casefold()
            matches = [structure for structure in self.structures if structure.name.casefold() == folded_name]
        if len(matches) == 1:
            return matches[0]
        names = [structure.name for structure in self.structures]
        nearest_name = max(
            names, key=lambda candidate: difflib.SequenceMatcher(None, candidate.casefold(), name.casefold()).ratio()
        )
        subject = f"{location}: {self.source}" if location else f"{self.source}: the structure set"
        raise InputError(
            f'{subject} has no structure "{name}". The nearest is "{nearest_name}". Choose one of: {", ".join(names)}.'
        )
