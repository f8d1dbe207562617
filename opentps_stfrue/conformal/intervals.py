"""The input and output types that all conformal methods for HU intervals share.

A network predicts an HU value for each voxel, and two heuristic radii: how far below and above that estimate it expects
the true value. The radii carry no guarantee. A `Calibrator` observes the `ScanErrors` of calibration scans, whose true
CT is known. It fits an `IntervalRule`, which converts the radii to an interval that misses at most a fraction α of
the voxels of a new patient. Radii and errors are whole HU.

"The paper" is STF-RUE, the publication that this package implements (see docs/paper.md).
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np

MAX_RADIUS_HU = 4095
"""The width of the network's HU window. No error is larger, so no interval needs a larger radius."""

TISSUE_LOWER_LIMITS_HU = {"air": -np.inf, "fat": -300, "soft": -30, "bone": 200}
"""The tissue classes, with the lowest true HU of each. Air includes gas and lung."""


def classify_tissue(hu: np.ndarray) -> np.ndarray:
    """Return the index in `TISSUE_LOWER_LIMITS_HU` of each voxel's tissue class, as uint8."""
    thresholds_hu = list(TISSUE_LOWER_LIMITS_HU.values())[1:]
    return sum((hu >= threshold_hu for threshold_hu in thresholds_hu), np.zeros(hu.shape, "u1"))


@dataclass(frozen=True)
class ScanErrors:
    """The prediction errors of one calibration scan. All arrays are [slice, y, x].

    Attributes:
        error_hu: The true value minus the estimate.
        lower_radius_hu: The heuristic radius below the estimate (the paper's heuristic lower bound).
        upper_radius_hu: The heuristic radius above the estimate.
        coverage_mask: The voxels whose coverage is reported.
        additional_masks: Other regions, in each of which the patient-level methods must reach the coverage too.
        scan_weight: One over the number of this patient's scans.
        tissue_classes: The index in `TISSUE_LOWER_LIMITS_HU` of each voxel's class in the true CT.
    """

    error_hu: np.ndarray
    lower_radius_hu: np.ndarray
    upper_radius_hu: np.ndarray
    coverage_mask: np.ndarray
    additional_masks: tuple[np.ndarray, ...] = ()
    scan_weight: float = 1.0
    tissue_classes: np.ndarray | None = None


@dataclass(frozen=True)
class IntervalRule:
    """An interval that extends `factor × heuristic radius + margin_hu` to each side of the estimate.

    Attributes:
        factor: The scale of the heuristic radius.
        margin_hu: One number, or one for each pixel position as [y, x].
        tissue_multipliers: For each tissue class, the multiplier of the interval's radii that applies to true values of
            that class. Empty if the classes are not distinguished.
    """

    factor: float | np.ndarray
    margin_hu: float | np.ndarray
    tissue_multipliers: tuple[float, ...] = ()

    def compute_radius_hu(self, heuristic_hu: np.ndarray, multiplier: float = 1.0) -> np.ndarray:
        """Convert heuristic radii to calibrated radii, rounded up to whole HU."""
        factor = np.asarray(self.factor, "f4")
        margin_hu = np.asarray(self.margin_hu, "f4")
        radius_hu = (factor * heuristic_hu + margin_hu) * np.float32(multiplier)
        return np.ceil(radius_hu, out=radius_hu).clip(max=MAX_RADIUS_HU, out=radius_hu)

    def compute_bounds_hu(
        self, hu: np.ndarray, lower_radius_hu: np.ndarray, upper_radius_hu: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper bounds around the estimate `hu`, from its heuristic radii.

        The interval is the narrowest one that includes, for each tissue class, all HU values of that class that lie
        within that class's radius of the estimate. It is therefore valid for a voxel's true class without knowing the
        class (label-conditional conformal prediction).
        """
        lower_hu = hu - self.compute_radius_hu(lower_radius_hu)
        upper_hu = hu + self.compute_radius_hu(upper_radius_hu)
        class_ranges_hu = pairwise([*TISSUE_LOWER_LIMITS_HU.values(), np.inf])
        for (start_hu, stop_hu), multiplier in zip(class_ranges_hu, self.tissue_multipliers, strict=False):
            if multiplier > 1:
                class_lower_hu = np.maximum(hu - self.compute_radius_hu(lower_radius_hu, multiplier), start_hu)
                class_upper_hu = np.minimum(hu + self.compute_radius_hu(upper_radius_hu, multiplier), stop_hu - 1)
                is_nonempty = class_lower_hu <= class_upper_hu
                np.minimum(lower_hu, class_lower_hu, out=lower_hu, where=is_nonempty)
                np.maximum(upper_hu, class_upper_hu, out=upper_hu, where=is_nonempty)
        return lower_hu, upper_hu


class Calibrator(Protocol):
    """Fits an `IntervalRule`. It stores only histograms, so its memory does not grow with the number of scans."""

    def add_scan(self, errors: ScanErrors) -> None:
        """Accumulate the errors of one calibration scan."""

    def fit_rule(self, alpha: float, patient_count: int) -> IntervalRule:
        """Return the rule with miscoverage `alpha` for the added scans, which are of `patient_count` patients."""
