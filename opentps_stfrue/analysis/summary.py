"""The summary of a check, from computed or from stored values: its main DVH metrics, and its highest dose."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

_MAX_TARGET_COUNT = 4
_MAX_OTHER_COUNT = 3


class MetricChange(Protocol):
    """A computed or a stored metric."""

    @property
    def change(self) -> float | None:
        """The value on the synthetic CT minus the value on the planning CT."""


def select_summary_metrics[T: MetricChange](
    metrics: Mapping[str, Mapping[str, T]], target_names: Collection[str]
) -> list[tuple[str, T]]:
    """Select D95 and D2 of the first targets, then the Dmean or D2 of the other structures that changed most.

    Args:
        metrics: The metrics of the structures that are not empty, by structure name and metric name.

    Returns:
        The structure name and the metric of each row.
    """

    def get_absolute_change(metric: T) -> float:
        return abs(metric.change or 0)

    targets = [name for name in metrics if name in target_names][:_MAX_TARGET_COUNT]
    target_rows = [(name, metrics[name][metric_name]) for name in targets for metric_name in ("D95", "D2")]
    other_rows = [
        (name, max(metrics[name]["Dmean"], metrics[name]["D2"], key=get_absolute_change))
        for name in metrics
        if name not in target_names
    ]
    other_rows.sort(key=lambda row: -get_absolute_change(row[1]))
    return target_rows + other_rows[:_MAX_OTHER_COUNT]


def describe_hot_spot(
    dose_gy: float,
    position_mm: Sequence[float],
    structure_names: Sequence[str],
    planning_dose_gy: float,
    is_smoothed: bool,
) -> str:
    """Describe the highest daily dose, its patient coordinates, and the highest dose on the planning CT."""
    position = ", ".join(f"{value:.0f}" for value in position_mm)
    location = f"in {', '.join(structure_names)}" if structure_names else "outside all structures"
    return (
        f"{dose_gy:.1f} Gy(RBE){', smoothed against noise,' if is_smoothed else ''} at ({position}) mm, "
        f"{location}; the planning CT's is {planning_dose_gy:.1f}"
    )
