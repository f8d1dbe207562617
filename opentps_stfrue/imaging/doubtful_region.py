"""A region of a synthetic CT whose error the calibrated bounds do not cover."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class DoubtfulRegion:
    """Voxels that the CBCT does not determine, with the other values that they could have.

    Attributes:
        cause: A noun phrase for messages, such as "streaks in slices 31 to 35".
        mask: The affected voxels, as [z, y, x] on the whole grid of the synthetic CT.
        alternatives_hu: Each array holds one plausible value for each voxel of `mask`, in the order of `hu[mask]`.
        is_measured: The alternatives are the error limits of what the CBCT shows, so they support an interval however
            far apart they are. Otherwise they are guesses, which only show whether the region matters.
    """

    cause: str
    mask: np.ndarray
    alternatives_hu: tuple[np.ndarray, ...]
    is_measured: bool = False
