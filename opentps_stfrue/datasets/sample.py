"""One scan of a dataset as plain arrays, with all its images on the grid of the reference CT."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

import numpy as np
from pydantic import PositiveFloat

from opentps_stfrue.imaging.sidecar import ScanSidecar
from opentps_stfrue.runtime.serialization import FrozenModel
from opentps_stfrue.synthesis.body_site import BodySite, detect_body_site
from opentps_stfrue.synthesis.bundle.model_card import InputConfig
from opentps_stfrue.synthesis.network_input import NetworkInput, find_patient_box

type VolumeName = Literal["masks", "truth", "cbct", "harmonised", "planning", "deformed"]
"""The volumes, in their stored order. The last three exist only for a scan with a planning CT.

`truth` is the reference CT, and `harmonised` the shading-corrected CBCT. `deformed` is the planning CT after its
deformation to the CBCT.
"""

type MaskName = Literal["stale_body", "stale_bone", "true_body", "true_bone", "fov", "in_loss", "scored"]
"""The masks, in the order of their bits.

The stale masks are segmented on the planning CT, and the true ones on the reference CT. `fov` is the CBCT's field of
view. Training uses the voxels of `in_loss`, and evaluation those of `scored`.
"""

VOLUME_NAMES: tuple[VolumeName, ...] = get_args(VolumeName.__value__)
MASK_NAMES: tuple[MaskName, ...] = get_args(MaskName.__value__)


class SampleMetadata(FrozenModel):
    """What a prepared dataset stores beside a scan's arrays. The field names are the keys of that JSON file.

    Attributes:
        deformed: Whether the reference CT was deformed to the CBCT.
        fingerprints: Hashes of the CTs' voxels and of the Patient ID, which identify the patient under another name.
        spacing_mm: The voxel spacing [z, y, x].
        middle_yx: The pixel index of the patient's centre.
        index_to_planning: The rows of the 3 × 4 matrix from a voxel index (x, y, z) to the planning CT's coordinates in
            mm. It is empty for a scan that was prepared without it.
    """

    patient: str
    scan: str
    description: ScanSidecar
    has_planning: bool
    deformed: bool
    fingerprints: tuple[str, ...]
    spacing_mm: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    middle_yx: tuple[int, int]
    index_to_planning: tuple[tuple[float, ...], ...] = ()


@dataclass(frozen=True)
class TrainingSample:
    """The images and masks of one scan.

    Attributes:
        stack: The int16 array [z, volume, y, x], in the order of `VOLUME_NAMES`. Each mask is one bit of volume 0.
        adjacent_stacks: If the slices of `stack` are not consecutive, the stacks of the slices before and after them.
    """

    metadata: SampleMetadata
    stack: np.ndarray
    adjacent_stacks: tuple[np.ndarray, ...] = ()

    @classmethod
    def from_arrays(
        cls, metadata: SampleMetadata, volumes: Mapping[VolumeName, np.ndarray], masks: Mapping[MaskName, np.ndarray]
    ) -> Self:
        """Pack volumes in HU and boolean masks, each [z, y, x]."""
        mask_bits = sum(masks[name].astype("u1") << bit for bit, name in enumerate(MASK_NAMES))
        volume_names = VOLUME_NAMES[1 : 1 + len(volumes)]
        rounded_volumes = [np.rint(volumes[name]).clip(-1000, 30_000).astype("i2") for name in volume_names]
        return cls(metadata, np.stack([np.asarray(mask_bits, "i2"), *rounded_volumes], axis=1))

    @property
    def spacing_mm(self) -> np.ndarray:
        return np.array(self.metadata.spacing_mm)

    def get_hu(self, name: VolumeName) -> np.ndarray:
        return self.stack[:, VOLUME_NAMES.index(name)]

    def get_mask(self, name: MaskName) -> np.ndarray:
        return self.get_hu("masks") & (1 << MASK_NAMES.index(name)) != 0

    def detect_body_site(self) -> BodySite:
        """Return the body site as a check detects it, or from the reference CT if there is no planning CT."""
        hu = self.get_hu("planning" if self.metadata.has_planning else "truth")
        return detect_body_site(hu, self.get_mask("stale_body"), self.get_mask("fov"), self.spacing_mm)

    def to_network_input(self, config: InputConfig, uncropped: bool = False) -> NetworkInput:
        """Select the volumes and priors that `config` asks for, cropped as in a check unless `uncropped`."""
        fov = self.get_mask("fov")
        body = self.get_mask("stale_body" if config.uses_stale_priors else "true_body")
        bone = self.get_mask("stale_bone" if config.uses_stale_priors else "true_bone")
        is_cropped = config.uses_shading_correction and not uncropped
        box = find_patient_box(body, fov, self.spacing_mm) if is_cropped else (slice(None),) * 3
        cbct_index = VOLUME_NAMES.index("harmonised" if config.uses_shading_correction else "cbct")
        has_guide = config.guided and config.uses_shading_correction
        return NetworkInput(
            box,
            self.get_hu("cbct")[box],
            self.stack[:, cbct_index][box].astype("f4"),
            body,
            bone,
            fov,
            self.spacing_mm,
            self.metadata.middle_yx,
            self.get_hu("deformed").astype("f4") if has_guide else None,
            tuple(stack[:, cbct_index][box] for stack in self.adjacent_stacks),
            self.get_hu("cbct"),
        )

    def extract_region(self, crop_size: int | None = None, slice_count: int | None = None) -> "TrainingSample":
        """Return at most `crop_size` pixels a side around the patient's centre, in at most `slice_count` slices.

        The slices are spread evenly over those that have scored voxels.
        """
        stack = self.stack
        metadata = self.metadata
        adjacent_stacks: list[np.ndarray] = []
        if crop_size:
            centre_y, centre_x = metadata.middle_yx
            start_y, start_x = (max(centre - crop_size // 2, 0) for centre in metadata.middle_yx)
            stop_y, stop_x = (centre - crop_size // 2 + crop_size for centre in metadata.middle_yx)
            stack = stack[..., start_y:stop_y, start_x:stop_x]
            metadata = metadata.copy_with_changes(middle_yx=(centre_y - start_y, centre_x - start_x))
        if slice_count:
            scored_indices = np.flatnonzero(replace(self, stack=stack).get_mask("scored").any(axis=(1, 2)))
            if len(scored_indices) > slice_count:
                stride = len(scored_indices) / slice_count
                indices = scored_indices[((np.arange(slice_count) + 0.5) * stride).astype(int)]
                stack, *adjacent_stacks = (stack[(indices + offset).clip(0, len(stack) - 1)] for offset in (0, -1, 1))
                spacing_mm = (metadata.spacing_mm[0] * stride, *metadata.spacing_mm[1:])
                metadata = metadata.copy_with_changes(spacing_mm=spacing_mm)
        return TrainingSample(metadata, stack, tuple(adjacent_stacks))
