"""The figure of a course: each goal, target dose and anatomical measure over the dates of its scans."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from opentps_stfrue.report.rendering import escape_math_text

type TrendRow = Mapping[str, Any]
"""A row of `trend.csv` by column, plus `is_assessed`. Empty columns may be absent: a refused scan has no `quantity`."""

_WET_CHANGE = "WET change"
"""The start of the quantity of each beam. WET is water-equivalent thickness."""


def draw_trends(rows: Sequence[TrendRow]) -> Figure:
    """Draw a panel for each quantity, except that the beams share one. A dotted line marks each new plan."""
    panels = _group_rows(rows)
    rows_with_plan = [row for row in rows if row["plan"]]
    replan_dates = [row["date"] for previous, row in pairwise(rows_with_plan) if row["plan"] != previous["plan"]]
    grid_row_count = (len(panels) + 1) // 2
    figure = Figure((10, 0.2 + 2.2 * grid_row_count), layout="constrained")
    grid = figure.subplots(grid_row_count, 2, sharex=True, squeeze=False).ravel()
    for axes, (title, rows_by_quantity) in zip(grid, panels.items(), strict=False):
        for quantity, series_rows in rows_by_quantity.items():
            _draw_series(axes, series_rows, escape_math_text(quantity.removeprefix(f"{_WET_CHANGE}, ")))
        for replan_date in replan_dates:
            axes.axvline(replan_date, color="0.3", linestyle=":")
        if title == _WET_CHANGE:
            axes.legend(fontsize=7, ncols=3)
        axes.set_title(escape_math_text(title[:70]), fontsize=9)
        axes.set_ylabel(series_rows[0]["unit"])
        locator = dates.AutoDateLocator(minticks=3, maxticks=7)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, show_offset=False))
        axes.tick_params(labelbottom=True, labelsize=8)
        axes.grid(alpha=0.25)
    for axes in grid[len(panels) :]:
        axes.remove()
    return figure


def _group_rows(rows: Sequence[TrendRow]) -> dict[str, dict[str, list[TrendRow]]]:
    """Group the rows by panel title and quantity."""
    panels: dict[str, dict[str, list[TrendRow]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if "quantity" in row:
            quantity = row["quantity"]
            title = _WET_CHANGE if quantity.startswith(_WET_CHANGE) else quantity
            panels[title][quantity].append(row)
    return panels


def _draw_series(axes: Axes, rows: Sequence[TrendRow], label: str) -> None:
    """Draw one quantity with its intervals, planning value and limit. A value that is not assessable is a cross."""
    scan_dates = np.array([row["date"] for row in rows])
    is_assessed = np.array([row.get("is_assessed", True) for row in rows])

    def get_column(name: str) -> np.ndarray:
        return np.array([row.get(name) for row in rows], float)

    values = get_column("value")
    (line,) = axes.plot(scan_dates, np.where(is_assessed, values, np.nan), "o-", markersize=4, label=label)
    axes.vlines(
        scan_dates[is_assessed],
        get_column("interval_low")[is_assessed],
        get_column("interval_high")[is_assessed],
        color=line.get_color(),
        linewidth=5,
        alpha=0.3,
    )
    axes.plot(scan_dates[~is_assessed], values[~is_assessed], "x", color="0.4")
    planning_values = get_column("planning") if "planning" in rows[0] else np.zeros(len(rows))
    axes.plot(scan_dates, planning_values, "--", color="0.4", linewidth=1, drawstyle="steps-post", marker="_")
    axes.plot(scan_dates, get_column("limit"), color="#b42318", linewidth=1, drawstyle="steps-post", marker="_")
