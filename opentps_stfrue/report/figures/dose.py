"""The figures of a check's doses and dose-volume histograms (DVHs). The sCT is the synthetic CT of the treatment day.

`doses_gy` holds the planes of the `planning` and `sct` doses. Colour scales are relative to `high_dose_gy`, the mean
planning dose in its high-dose region.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from opentps_stfrue.imaging.ct_role import DAILY_CT_ROLES, CtRole
from opentps_stfrue.report.figures.planes import (
    PLANE_NAMES,
    create_three_panels,
    draw_ct_plane,
    draw_outline,
    draw_plane,
)
from opentps_stfrue.report.rendering import escape_math_text
from opentps_stfrue.results.figure_data import AXIAL, FigureData, Planes
from opentps_stfrue.results.stored import StoredCheck

_STRUCTURE_COLOURS = [colormaps["tab10"](index) for index in (3, 0, 2, 1, 4, 9, 6, 8, 5, 7)]
MAX_DVH_COUNT = len(_STRUCTURE_COLOURS)


def draw_doses_and_dvhs(
    result: StoredCheck,
    figure_data: FigureData,
    doses_gy: Mapping[str, Planes],
    fov: Planes,
    high_dose_gy: float,
    structure_names: Sequence[str],
) -> Figure:
    """Draw the axial dose on the planning CT and on the sCT, each with its day's contours, and the DVHs below."""
    geometry = figure_data.geometry
    hot_spot = result.summary.hot_spot
    max_dose_gy = max([1.15 * high_dose_gy, *([hot_spot.dose_gy, hot_spot.planning_dose_gy] if hot_spot else [])])
    figure = Figure((10, 7.6), layout="constrained")
    top_figure, bottom_figure = figure.subfigures(2, height_ratios=(1.15, 1), squeeze=False)[:, 0]
    panels = top_figure.subplots(1, 2)
    planning_axes, sct_axes = panels
    draw_ct_plane(planning_axes, geometry, figure_data.planning_hu[AXIAL], "Planning CT")
    draw_ct_plane(sct_axes, geometry, figure_data.sct_hu[AXIAL], "Today's sCT")
    for axes, role in zip(panels, (CtRole.PLANNING, CtRole.SCT), strict=True):
        dose_gy = np.ma.masked_less(doses_gy[role][AXIAL], 0.1 * high_dose_gy)
        overlay = draw_plane(axes, geometry, dose_gy, cmap="turbo", vmin=0, vmax=max_dose_gy, alpha=0.55)
    planning_masks = dict(zip(result.summary.structures, figure_data.planning_masks, strict=True))
    for name, colour in zip(structure_names, _STRUCTURE_COLOURS, strict=False):
        draw_outline(planning_axes, planning_masks[name], colour)
        draw_outline(sct_axes, geometry.extract_planes(result.masks[name])[AXIAL], colour)
    draw_outline(sct_axes, fov[AXIAL], "white", is_dashed=True)
    top_figure.colorbar(overlay, ax=panels, label="Gy(RBE)", shrink=0.8)
    _plot_dvhs(bottom_figure.subplots(), result, structure_names)
    return figure


def draw_dvhs(result: StoredCheck, structure_names: Sequence[str]) -> Figure:
    """Draw only the DVHs, for a result that has no figure data."""
    figure = Figure((10, 3.5), layout="constrained")
    _plot_dvhs(figure.subplots(), result, structure_names)
    return figure


def draw_dose_difference(figure_data: FigureData, doses_gy: Mapping[str, Planes], high_dose_gy: float) -> Figure:
    """Draw the sCT dose minus the planning dose in three planes, inside the daily body."""
    figure, panels = create_three_panels()
    limit_gy = 0.25 * high_dose_gy
    for axis, axes in enumerate(panels):
        draw_ct_plane(axes, figure_data.geometry, figure_data.sct_hu[axis], PLANE_NAMES[axis], axis)
        change_gy = doses_gy[CtRole.SCT][axis] - doses_gy[CtRole.PLANNING][axis]
        is_hidden = (np.abs(change_gy) < 0.02 * high_dose_gy) | (figure_data.daily_body[axis] == 0)
        overlay = draw_plane(
            axes,
            figure_data.geometry,
            np.ma.masked_where(is_hidden, change_gy),
            axis,
            cmap="RdBu_r",
            vmin=-limit_gy,
            vmax=limit_gy,
            alpha=0.85,
        )
    figure.colorbar(overlay, ax=panels, label="sCT − planning, Gy(RBE)", shrink=0.8, extend="both")
    return figure


def _plot_dvhs(axes: Axes, result: StoredCheck, structure_names: Sequence[str]) -> None:
    """Plot each structure's planning and sCT DVH, and the envelope of the DVHs on the sCT and on its bounds."""
    handles: list[Line2D | Patch] = []
    for name, colour in zip(structure_names, _STRUCTURE_COLOURS, strict=False):
        dvh = result.dvhs[name]
        daily_percent = np.array([dvh.volume_percent[role] for role in DAILY_CT_ROLES])
        axes.fill_between(
            dvh.dose_gy, daily_percent.min(axis=0), daily_percent.max(axis=0), color=colour, alpha=0.22, linewidth=0
        )
        axes.plot(dvh.dose_gy, dvh.volume_percent[CtRole.PLANNING], "--", color=colour, linewidth=1.2)
        handles += axes.plot(
            dvh.dose_gy, dvh.volume_percent[CtRole.SCT], color=colour, label=escape_math_text(name[:28])
        )
    handles += [
        Line2D([], [], color="black", linestyle="--", label="Planning CT"),
        Line2D([], [], color="black", label="sCT"),
        Patch(color="black", alpha=0.22, linewidth=0, label="Envelope of sCT and\nbound scenarios"),
    ]
    # Explicit labels keep a name that starts with an underscore, which matplotlib would omit.
    labels = [str(handle.get_label()) for handle in handles]
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1.03), frameon=False, fontsize=9)
    max_dose_gy = max(dvh.dose_gy[-1] for dvh in result.dvhs.values())
    axes.set(xlabel="Dose, Gy(RBE)", ylabel="Volume, %", xlim=(0, max_dose_gy), ylim=(0, 102))
    axes.grid(alpha=0.25)
