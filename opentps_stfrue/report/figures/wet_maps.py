"""The figure of each beam's change in water-equivalent thickness (WET), in beam's-eye view."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure

from opentps_stfrue.analysis.wet_maps import PIXEL_MM, WetChangeMap, is_wet_change_significant
from opentps_stfrue.report.rendering import escape_math_text

_MAX_COLUMN_COUNT = 3


def draw_wet_maps(beam_names: Sequence[str], wet_maps: Sequence[WetChangeMap]) -> Figure:
    """Draw the WET change of each beam in the left half, and the half-width of its interval in the right half."""
    beam_count = len(beam_names)
    row_count = math.ceil(beam_count / _MAX_COLUMN_COUNT)
    figure = Figure((10, 0.9 + 1.9 * row_count), layout="constrained")
    left_figure, right_figure = figure.subfigures(1, 2, squeeze=False).flat
    for subfigure, draw_map, label, extend in (
        (left_figure, _draw_change, "WET change, mm", "both"),
        (right_figure, _draw_half_width, "Half-width of its interval, mm", "max"),
    ):
        panels = subfigure.subplots(row_count, min(beam_count, _MAX_COLUMN_COUNT), squeeze=False).ravel()
        for axes, name, wet_map in zip(panels[:beam_count], beam_names, wet_maps, strict=True):
            mesh = draw_map(axes, wet_map)
            axes.set(aspect="equal", facecolor="0.75")
            axes.set_title(escape_math_text(name[:16]), fontsize=10)
            axes.tick_params(labelsize=7)
        for axes in panels[beam_count:]:
            axes.remove()
        subfigure.colorbar(mesh, ax=panels[:beam_count], label=label, location="bottom", shrink=0.7, extend=extend)
    return figure


def _draw_change(axes: Axes, wet_map: WetChangeMap) -> QuadMesh:
    """Draw the change, with a dot on every second pixel where it is significant."""
    x_mm, y_mm = _compute_pixel_positions_mm(wet_map)
    mesh = axes.pcolormesh(x_mm, y_mm, wet_map.change_mm, cmap="RdBu_r", vmin=-15, vmax=15)
    rows, columns = np.nonzero(is_wet_change_significant(wet_map.low_mm, wet_map.high_mm)[::2, ::2])
    axes.plot(x_mm[2 * columns], y_mm[2 * rows], "k.", markersize=1.5)
    return mesh


def _draw_half_width(axes: Axes, wet_map: WetChangeMap) -> QuadMesh:
    x_mm, y_mm = _compute_pixel_positions_mm(wet_map)
    return axes.pcolormesh(x_mm, y_mm, (wet_map.high_mm - wet_map.low_mm) / 2, cmap="viridis", vmin=0, vmax=8)


def _compute_pixel_positions_mm(wet_map: WetChangeMap) -> tuple[np.ndarray, np.ndarray]:
    """Return the x of each column and the y of each row."""
    row_count, column_count = wet_map.change_mm.shape
    first_x_mm, first_y_mm = wet_map.origin_mm
    return first_x_mm + PIXEL_MM * np.arange(column_count), first_y_mm + PIXEL_MM * np.arange(row_count)
