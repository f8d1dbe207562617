"""The figures of a check's anatomy: what changed, how uncertain the synthetic CT (sCT) is, and the alignment.

`fov` holds the planes of the CBCT's field of view.
"""

import numpy as np
from matplotlib.figure import Figure

from opentps_stfrue.report.figures.planes import (
    PLANE_NAMES,
    create_three_panels,
    draw_ct_plane,
    draw_outline,
    draw_plane,
    label_plane,
)
from opentps_stfrue.results.figure_data import AXIAL, AnatomyMaps, FigureData, Planes

_WIDTH_TICKS_HU = (0, 10, 100, 1000)
_FUSION_WINDOW_HU = (-1000, 700)


def draw_anatomical_changes(maps: AnatomyMaps) -> Figure:
    """Draw the changes of the skin, of gas and of density along the patient's z axis."""
    figure = Figure((10, 3.3), layout="constrained")
    skin_axes, gas_axes, density_axes = figure.subplots(1, 3, sharey=True)
    for axes, values, title, unit, limit in (
        (skin_axes, maps.skin_displacement_mm, "Skin, unrolled", "mm outwards", 12),
        (gas_axes, maps.gained_tissue_mm, "Gas and lung, from the front", "mm of tissue gained", 30),
        (density_axes, maps.density_change_hu, "Density, from the front", "HU", 150),
    ):
        axes.set(title=title, facecolor="0.75")
        axes.set_xticks([0, 1], ["R", "L"])
        image = axes.imshow(
            values,
            "RdBu_r",
            aspect="auto",
            interpolation="nearest",
            vmin=-limit,
            vmax=limit,
            origin="lower",
            extent=(0, 1, *maps.z_range_mm),
        )
        figure.colorbar(image, label=unit, shrink=0.8, extend="both")
    skin_axes.set_xticks(np.linspace(0, 1, 5), ["P", "R", "A", "L", "P"])
    skin_axes.set_ylabel("z, mm")
    return figure


def draw_uncertainty(figure_data: FigureData, fov: Planes) -> Figure:
    """Draw the axial sCT, its difference from the planning CT, and the width of its intervals on a log scale."""
    geometry = figure_data.geometry
    figure, (sct_axes, change_axes, width_axes) = create_three_panels()
    draw_ct_plane(sct_axes, geometry, figure_data.sct_hu[AXIAL], "Today's sCT")
    draw_outline(sct_axes, fov[AXIAL], "yellow", is_dashed=True)

    change_hu = figure_data.sct_hu[AXIAL] - figure_data.planning_hu[AXIAL]
    change_image = draw_plane(change_axes, geometry, change_hu, cmap="RdBu_r", vmin=-500, vmax=500)
    figure.colorbar(change_image, label="HU", shrink=0.7, extend="both")
    change_axes.set_title("sCT − planning CT")

    log_ticks = np.log1p(_WIDTH_TICKS_HU)
    log_width = np.log1p(figure_data.interval_width_hu)
    width_image = draw_plane(width_axes, geometry, log_width, cmap="magma", vmin=0, vmax=log_ticks[-1])
    colour_bar = figure.colorbar(width_image, label="HU", shrink=0.7)
    colour_bar.set_ticks(log_ticks.tolist(), labels=list(map(str, _WIDTH_TICKS_HU)))
    width_axes.set_title("Uncertainty: upper − lower")
    draw_outline(width_axes, figure_data.daily_body[AXIAL], "white")
    return figure


def draw_alignment(figure_data: FigureData, fov: Planes) -> Figure:
    """Fuse the planning CT in magenta with the CBCT in green, in three planes."""
    figure, panels = create_three_panels()
    for axis, axes in enumerate(panels):
        planning_brightness = np.interp(figure_data.planning_hu[axis], _FUSION_WINDOW_HU, (0, 1))
        cbct_brightness = np.interp(figure_data.cbct_hu[axis], _FUSION_WINDOW_HU, (0, 1))
        is_in_fov = fov[axis] > 0
        is_tissue = is_in_fov & (figure_data.daily_body[axis] > 0) & (cbct_brightness > 0)
        if is_tissue.any():  # Match the brightness, so that aligned tissue is grey.
            gain = np.median(planning_brightness[is_tissue] / cbct_brightness[is_tissue])
            cbct_brightness = (cbct_brightness * gain).clip(0, 1)
        green = np.where(is_in_fov, cbct_brightness, planning_brightness)
        draw_plane(axes, figure_data.geometry, np.dstack([planning_brightness, green, planning_brightness]), axis)
        draw_outline(axes, fov[axis], "yellow", is_dashed=True)
        label_plane(axes, PLANE_NAMES[axis], axis)
    return figure
