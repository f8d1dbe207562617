"""A sparse correction of a synthetic CT, which results from the detection of artefacts or of external objects."""

from dataclasses import dataclass, field

import numpy as np

from opentps_stfrue.imaging.doubtful_region import DoubtfulRegion

type VoxelIndices = tuple[np.ndarray, ...]
"""The z, y and x indices of a set of voxels, as `np.nonzero` returns them."""


@dataclass(frozen=True)
class VoxelUpdate:
    """New values and expected errors for some voxels.

    Attributes:
        indices: The voxels to update. `hu` and `error_hu` have one value for each.
        hu: The new values.
        error_hu: The expected distance of the true value from `hu`, in either direction.
        change_cc: The volume of matter that has changed since planning, under the keys "added" and "removed".
        doubtful_region: The voxels whose error the calibrated bounds would not cover, if any.
    """

    indices: VoxelIndices
    hu: np.ndarray
    error_hu: np.ndarray
    change_cc: dict[str, float] = field(default_factory=dict)
    doubtful_region: DoubtfulRegion | None = None
