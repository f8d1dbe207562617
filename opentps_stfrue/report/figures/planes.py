"""Drawing planes of a patient. A plane's `axis` is the [z, y, x] axis to which it is perpendicular."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from opentps_stfrue.results.figure_data import AXIAL, PlaneGeometry

PLANE_NAMES = ("Axial", "Coronal", "Sagittal")

_SIDE_LABELS = (("R", "L"), ("R", "L"), ("A", "P"))
"""The patient's sides at the left and right edge of each plane."""
_CT_STYLE: dict[str, Any] = {"cmap": "gray", "vmin": -600, "vmax": 700}


def create_three_panels() -> tuple[Figure, np.ndarray]:
    """Create a figure with three axes side by side."""
    figure = Figure((10, 3.1), layout="constrained")
    return figure, figure.subplots(1, 3)


def draw_plane(axes: Axes, geometry: PlaneGeometry, plane: np.ndarray, axis: int = AXIAL, **style: Any) -> AxesImage:
    """Draw `plane` with the true aspect ratio of its pixels. `style` has the arguments of `imshow`."""
    row_spacing_mm, column_spacing_mm = np.delete(geometry.spacing_mm, axis)
    axes.set(xticks=[], yticks=[])
    return axes.imshow(plane, aspect=row_spacing_mm / column_spacing_mm, interpolation="nearest", **style)


def draw_ct_plane(axes: Axes, geometry: PlaneGeometry, plane_hu: np.ndarray, title: str, axis: int = AXIAL) -> None:
    """Draw a plane of a CT in grey, with its labels."""
    draw_plane(axes, geometry, plane_hu, axis, **_CT_STYLE)
    label_plane(axes, title, axis)


def draw_outline(axes: Axes, mask: np.ndarray, colour: Any, is_dashed: bool = False) -> None:
    """Draw the edge of the 2D `mask`, if it has one."""
    if mask.any() and not mask.all():
        axes.contour(mask, [0.5], colors=[colour], linewidths=1.1, linestyles="--" if is_dashed else "-")


def label_plane(axes: Axes, title: str, axis: int) -> None:
    """Set the title, and mark the patient's sides."""
    axes.set_title(title)
    for x, side in zip((0.03, 0.97), _SIDE_LABELS[axis], strict=True):
        axes.text(x, 0.5, side, color="white", fontsize=8, ha="center", transform=axes.transAxes)
