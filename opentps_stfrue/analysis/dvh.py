"""Dose-volume histograms (DVHs) and their metrics.

Dx is the lowest dose in the part x of a structure that receives the most dose. Vx is the volume that receives at least
the dose x. Both are computed from the sorted voxel doses, so there are no histogram bins and no upper dose limit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from opentps_stfrue.dose.scenarios import RobustnessSettings

DOSE_UNIT = "Gy(RBE)"


class DvhMetricKind(StrEnum):
    """The quantity that a metric reads from a DVH. The values are stored in results and in model bundles."""

    MEAN_DOSE = "Dmean"
    DOSE_AT_VOLUME_PERCENT = "D%"
    DOSE_AT_VOLUME_CC = "Dcc"
    VOLUME_PERCENT_AT_DOSE = "V%"
    VOLUME_CC_AT_DOSE = "Vcc"


class WorstCaseDirection(StrEnum):
    """The extreme over the robustness scenarios that is the worst case. The values are stored in model bundles."""

    LOWEST = "lowest"
    HIGHEST = "highest"


class WorstCaseSpec(NamedTuple):
    """Selects the lowest or the highest value of a metric over the nominal dose and the robustness scenarios."""

    direction: WorstCaseDirection
    robustness: RobustnessSettings

    def __str__(self) -> str:
        return f"{self.direction} within {self.robustness}"


_VOLUME_UNITS = {DvhMetricKind.VOLUME_PERCENT_AT_DOSE: "%", DvhMetricKind.VOLUME_CC_AT_DOSE: "cc"}
_RELATIVE_VOLUME_KINDS = (DvhMetricKind.DOSE_AT_VOLUME_PERCENT, DvhMetricKind.VOLUME_PERCENT_AT_DOSE)
_EXTREME_DOSE_NAMES = {0.0: "Dmax", 100.0: "Dmin"}


@dataclass(frozen=True)
class DvhMetric:
    """The definition of a DVH metric.

    Attributes:
        kind: The quantity.
        level: The x of Dx, as a volume in % or cm³, or the x of Vx, as a dose in Gy(RBE).
        worst_case: The robustness scenarios over which the metric is evaluated, or None for the nominal dose.
    """

    kind: DvhMetricKind
    level: float = 0.0
    worst_case: WorstCaseSpec | None = None

    @property
    def name(self) -> str:
        """The name under which results store the metric, such as "D95" or "V20Gy in cc"."""
        nominal_name = {
            DvhMetricKind.MEAN_DOSE: "Dmean",
            DvhMetricKind.DOSE_AT_VOLUME_PERCENT: _EXTREME_DOSE_NAMES.get(self.level, f"D{self.level:g}"),
            DvhMetricKind.DOSE_AT_VOLUME_CC: f"D{self.level:g}cc",
            DvhMetricKind.VOLUME_PERCENT_AT_DOSE: f"V{self.level:g}Gy",
            DvhMetricKind.VOLUME_CC_AT_DOSE: f"V{self.level:g}Gy in cc",
        }[self.kind]
        return f"{nominal_name} {self.worst_case}" if self.worst_case else nominal_name

    @property
    def is_dose(self) -> bool:
        """Whether the value of the metric is a dose, as opposed to a volume."""
        return self.kind not in _VOLUME_UNITS

    @property
    def unit(self) -> str:
        """The unit of the metric's value: `DOSE_UNIT`, "%" or "cc"."""
        return _VOLUME_UNITS.get(self.kind, DOSE_UNIT)


MEAN_DOSE_METRIC = DvhMetric(DvhMetricKind.MEAN_DOSE)

DEFAULT_METRICS = (
    MEAN_DOSE_METRIC,
    *(DvhMetric(DvhMetricKind.DOSE_AT_VOLUME_PERCENT, volume_percent) for volume_percent in (98, 95, 50, 2)),
)
"""The metrics that every structure gets, with or without goals."""

DEFAULT_METRIC_NAMES = tuple(metric.name for metric in DEFAULT_METRICS)


def compute_dvh_metrics(dose_gy: np.ndarray, metrics: Sequence[DvhMetric], volume_cc: float) -> np.ndarray:
    """Compute the nominal value of each of `metrics`.

    Args:
        dose_gy: The doses at points that each represent the same part of a structure's volume.
        metrics: The metrics. Their `worst_case` is ignored.
        volume_cc: The volume of the structure. Only metrics with a volume in cm³ use it.

    Returns:
        One value for each metric, or NaN for an empty structure. Dx beyond the structure's volume is the minimum dose.
    """
    if not dose_gy.size:
        return np.full(len(metrics), np.nan)
    sorted_gy = np.sort(dose_gy, axis=None)  # The sort is vectorised, so it is faster than np.percentile's selection.
    return np.array([_compute_metric(sorted_gy, metric, volume_cc) for metric in metrics])


def compute_default_metrics_gy(dose_gy: np.ndarray) -> np.ndarray:
    """Compute `DEFAULT_METRICS` from the voxel doses of a structure."""
    return compute_dvh_metrics(dose_gy, DEFAULT_METRICS, np.nan)


def compute_cumulative_dvh(dose_gy: np.ndarray, levels_gy: np.ndarray) -> np.ndarray:
    """Compute the percentage of the voxel doses that are at least each of `levels_gy`. No voxels give NaN."""
    if not dose_gy.size:
        return np.full(len(levels_gy), np.nan)
    return 100 * _compute_volume_fractions(np.sort(dose_gy), levels_gy)


def _compute_metric(sorted_gy: np.ndarray, metric: DvhMetric, volume_cc: float) -> float:
    if metric.kind == DvhMetricKind.MEAN_DOSE:
        return sorted_gy.mean(dtype=float)
    total_volume = 100 if metric.kind in _RELATIVE_VOLUME_KINDS else volume_cc
    if not metric.is_dose:
        return total_volume * float(_compute_volume_fractions(sorted_gy, np.array(metric.level)))
    quantile = max(1 - metric.level / total_volume, 0)
    index, upper_weight = divmod(quantile * (len(sorted_gy) - 1), 1)
    lower_gy, upper_gy = sorted_gy.take([int(index), int(index) + 1], mode="clip").tolist()
    return lower_gy + upper_weight * (upper_gy - lower_gy)


def _compute_volume_fractions(sorted_gy: np.ndarray, levels_gy: np.ndarray) -> np.ndarray:
    """Return the fraction of the ascending doses `sorted_gy` that are at least each of `levels_gy`."""
    return 1 - np.searchsorted(sorted_gy, levels_gy.astype(sorted_gy.dtype)) / sorted_gy.size
