"""Writing and reading the tables of a result: `metrics.csv`, and the dose-volume histograms (DVHs) in `dvh.csv`."""

from __future__ import annotations

import csv
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from opentps_stfrue.errors import translate_read_errors
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.results.record import DAMAGED_RESULT_REMEDY
from opentps_stfrue.runtime.csv_writer import write_csv

if TYPE_CHECKING:
    from opentps_stfrue.analysis.comparison import DoseComparison
    from opentps_stfrue.analysis.goals.assessment import PlanAssessment

METRICS_FILE_NAME = "metrics.csv"
DVH_FILE_NAME = "dvh.csv"

_METRICS_HEADER = (
    "structure,metric,unit,planning,sct,change,noise,lower_ct,upper_ct,interval_low,interval_high,goal,"
    "estimate_passes,verdict"
)
_METRIC_VALUE_COLUMNS = _METRICS_HEADER.split(",")[3:-3]
_DVH_COLUMN_BY_ROLE = {
    CtRole.PLANNING: "planning",
    CtRole.SCT: "sct",
    CtRole.LOWER: "lower_ct",
    CtRole.UPPER: "upper_ct",
}
_FORMULA_ESCAPE = re.compile(r"\A'(?=\s*[=+\-@])")
"""The apostrophe that `write_csv` puts before text that a spreadsheet would run as a formula."""


@dataclass(frozen=True)
class MetricRow:
    """A row of `metrics.csv`. Values are in `unit`, to five decimals, and None if unknown."""

    structure: str
    metric: str
    unit: str
    planning: float | None
    sct: float | None
    """The value on the synthetic CT of the treatment day. `planning` is the value on the planning CT."""
    change: float | None
    """`sct - planning`."""
    noise: float | None
    """The standard error of `change`."""
    lower_ct: float | None
    """The value on the synthetic CT's lower bound. With `upper_ct`, it is a what-if value and not an interval."""
    upper_ct: float | None
    interval_low: float | None
    """The lower limit of the conformal interval around `sct`."""
    interval_high: float | None
    goal: str
    """The text of the goal, or "". A metric with several goals has a row for each."""
    estimate_passes: bool | None
    """Whether `sct` satisfies the goal, regardless of its interval. None without a goal."""
    verdict: str


@dataclass(frozen=True)
class StructureDvh:
    """The cumulative DVHs of one structure."""

    dose_gy: np.ndarray
    volume_percent: dict[str, np.ndarray]
    """By CT role, the volume that receives at least `dose_gy`. It is NaN for an empty structure."""


def write_metrics_table(comparison: DoseComparison, assessment: PlanAssessment, path: Path) -> None:
    """Write a row for each metric of each structure. A metric with several goals has a row for each goal."""
    write_csv(path, _METRICS_HEADER, _generate_metric_rows(comparison, assessment))


def write_dvh_table(comparison: DoseComparison, path: Path) -> None:
    """Write a row for each structure and dose level."""
    rows = (
        [structure.name, *values]
        for structure in comparison.structures
        for values in zip(
            comparison.levels_gy, *(structure.dvh_percent[role] for role in _DVH_COLUMN_BY_ROLE), strict=True
        )
    )
    write_csv(path, ",".join(["structure", "dose_gy", *_DVH_COLUMN_BY_ROLE.values()]), rows)


def read_result_table(path: Path, literal_texts: Collection[str] = ()) -> list[dict[str, str]]:
    """Read a CSV file of a result as one dictionary of texts for each row, without the spreadsheet escapes.

    Args:
        literal_texts: Texts that are known to be original, even if they look like an escaped formula.
    """

    def unescape(text: str) -> str:
        return text if text in literal_texts else _FORMULA_ESCAPE.sub("", text)

    with (
        translate_read_errors(path, "a table of a result", DAMAGED_RESULT_REMEDY),
        path.open(encoding="utf-8-sig", newline="") as file,
    ):
        reader = csv.reader(file)
        header = next(reader, [])
        if not header:
            raise ValueError("the header row is missing")
        rows = []
        for cells in filter(None, reader):
            if len(cells) != len(header):
                raise ValueError(f"line {reader.line_num} has {len(cells)} cells, and the header has {len(header)}")
            rows.append(dict(zip(header, map(unescape, cells), strict=True)))
    return rows


def read_metrics_table(path: Path, structure_names: Collection[str]) -> list[MetricRow]:
    """Read `metrics.csv`, which must have rows for all of `structure_names`."""
    with translate_read_errors(path, "a table of DVH metrics", DAMAGED_RESULT_REMEDY):
        return [
            MetricRow(
                structure=row["structure"],
                metric=row["metric"],
                unit=row["unit"],
                **{column: float(row[column]) if row[column] else None for column in _METRIC_VALUE_COLUMNS},
                goal=row["goal"],
                estimate_passes=row["estimate_passes"].lower() == "true" if row["estimate_passes"] else None,
                verdict=row["verdict"],
            )
            for row in _read_structure_rows(path, structure_names, _METRICS_HEADER.split(","))
        ]


def read_dvh_table(path: Path, structure_names: Collection[str]) -> dict[str, StructureDvh]:
    """Read `dvh.csv`, which must have rows for all of `structure_names`, and return the DVHs by name."""
    value_columns = ["dose_gy", *_DVH_COLUMN_BY_ROLE.values()]
    values_by_structure = defaultdict(list)
    with translate_read_errors(path, "a table of DVHs", DAMAGED_RESULT_REMEDY):
        for row in _read_structure_rows(path, structure_names, ["structure", *value_columns]):
            values_by_structure[row["structure"]].append([float(row[column] or "nan") for column in value_columns])
    dvhs = {}
    for name, values in values_by_structure.items():
        dose_gy, *volumes_percent = np.transpose(values)
        dvhs[name] = StructureDvh(dose_gy, dict(zip(map(str, _DVH_COLUMN_BY_ROLE), volumes_percent, strict=True)))
    return dvhs


def _generate_metric_rows(comparison: DoseComparison, assessment: PlanAssessment) -> Iterator[list[object]]:
    goal_cells_by_metric: dict[tuple[str, str], list[list[str]]] = defaultdict(list)
    for goal_verdict in assessment.goals:
        goal_cells_by_metric[goal_verdict.goal.structure, goal_verdict.metric.name].append(
            [goal_verdict.goal.text, str(goal_verdict.estimate_passes).lower(), goal_verdict.verdict]
        )
    for structure in comparison.structures:
        for metric in structure.metrics.values():
            key = (structure.name, metric.name)
            values = [
                metric.planning,
                metric.sct,
                metric.change,
                metric.noise,
                metric.lower_ct,
                metric.upper_ct,
                metric.interval_low,
                metric.interval_high,
            ]
            for goal_cells in goal_cells_by_metric.get(key, [["", "", assessment.metric_verdicts[key]]]):
                yield [structure.name, metric.name, metric.unit, *values, *goal_cells]


def _read_structure_rows(path: Path, structure_names: Collection[str], columns: list[str]) -> list[dict[str, str]]:
    """Read a table, and raise a `ValueError` if it lacks one of `columns` or `structure_names`."""
    rows = read_result_table(path, structure_names)
    for column in columns:
        if rows and column not in rows[0]:
            raise ValueError(f"the column {column} is missing")
    listed_names = {row["structure"] for row in rows}
    for name in structure_names:
        # The names =A and '=A are stored as the same text.
        if listed_names.isdisjoint((name, f"'{name}")):
            raise ValueError(f'the structure "{name}" has no rows')
    return rows
