"""Showing images in OpenTPS's own viewers.

OpenTPS draws a *viewer copy* of each image or mask (`Image3DForViewer`, `ROIMaskForViewer`). Calling such a class
creates the copy the first time, and returns the same copy afterwards. The generators here run in the GUI thread, and
yield wherever Qt may process its events.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from opentps.gui.viewer.dataForViewer.dataMultiton import DataMultiton
from opentps.gui.viewer.dataForViewer.image3DForViewer import Image3DForViewer
from opentps.gui.viewer.dataForViewer.ROIMaskForViewer import ROIMaskForViewer
from opentps.gui.viewer.dataViewerComponents.image3DViewer import Image3DViewer

_DISPLAY_RANGE_HU = (-500, 600)
_MAX_DIFFERENCE_OPACITY = 0.8


@dataclass(frozen=True)
class ViewerState:
    """What the viewers should show: a CT in grey, an optional overlay in colour, and the contours of masks."""

    main_image: Any
    overlay: Any = None
    overlay_range: tuple[float, float] = _DISPLAY_RANGE_HU
    is_difference: bool = False
    """Whether the overlay is signed, so that zero is transparent."""
    contour_masks: Sequence[Any] = ()
    centre_mm: Sequence[float] | None = None
    """The point (x, y, z) that all slices pass through."""


def create_viewer_copies(images: Sequence[Any], masks: Sequence[Any] = ()) -> None:
    """Create the viewer copies ahead of their use. This draws nothing, so it can run outside the GUI thread."""
    for image in images:
        Image3DForViewer(image)
    for mask in masks:
        ROIMaskForViewer(mask)


def release_viewer_copies(data_items: Sequence[Any]) -> None:
    """Drop the viewer copies of `data_items`. OpenTPS would keep them, and with them the data, until it exits."""
    released_ids = set(map(id, data_items))
    viewer_copies = DataMultiton._allViewerDatas
    viewer_copies[:] = [viewer_copy for viewer_copy in viewer_copies if id(viewer_copy.data) not in released_ids]


def defer_rendering(controller: Any, steps: Iterator[None]) -> Iterator[None]:
    """Run `steps` with rendering suspended, and then render once. OpenTPS renders dozens of times for each change."""
    viewers = controller.mainWindow.findChildren(Image3DViewer)
    render_windows = [viewer._renderWindow for viewer in viewers]
    for render_window in render_windows:
        render_window.SetInAbortCheck(True)  # VTK then skips each call of `Render`.
    try:
        yield from steps
    finally:
        for render_window in render_windows:
            render_window.SetInAbortCheck(False)
    for viewer, render_window in zip(viewers, render_windows, strict=True):
        if viewer.isVisible() and viewer.primaryImage is not None:
            render_window.Render()
            yield


def hide_contours(masks: Sequence[Any]) -> Iterator[None]:
    for viewer_copy in map(ROIMaskForViewer, masks):
        if viewer_copy.visible:
            viewer_copy.visible = False
            yield


def show_viewer_state(controller: Any, patient: Any, state: ViewerState) -> Iterator[None]:
    """Show `state`, stopping if another patient is selected. Independent views stay as the user set them."""
    if not _can_show_patient(controller, patient):
        return
    for _ in _apply_viewer_state(controller, state):
        yield
        if not _can_show_patient(controller, patient):
            return


def _can_show_patient(controller: Any, patient: Any) -> bool:
    return controller.currentPatient is patient and not controller.independentViewsEnabled


def _apply_viewer_state(controller: Any, state: ViewerState) -> Iterator[None]:
    if state.overlay is None:
        controller.secondaryImage = None
        yield
    main_copy = Image3DForViewer(state.main_image)
    main_copy.range = _DISPLAY_RANGE_HU
    if state.centre_mm is not None:
        main_copy.selectedPosition = state.centre_mm
    yield
    controller.mainImage = state.main_image
    yield
    all_viewers = controller.mainWindow.findChildren(Image3DViewer)
    viewers = [viewer for viewer in all_viewers if viewer.primaryImage is state.main_image]
    for viewer in viewers:  # A viewer's caption would keep the last slice number and the last overlay's name.
        viewer._setPrimaryName(state.main_image.name)
        viewer._setSecondaryName(state.overlay.name if state.overlay else "")
    if state.overlay is not None:
        overlay_copy = Image3DForViewer(state.overlay)
        overlay_copy.range = state.overlay_range
        controller.secondaryImage = state.overlay
        yield
        overlay_copy.lookupTableName = "bwr" if state.is_difference else "magma"
        yield
        if state.is_difference:
            _make_zero_transparent(overlay_copy)
            yield
    for mask in state.contour_masks:
        ROIMaskForViewer(mask).visible = True
        for viewer in viewers:
            # `showContour` would also treat the overlay as a dose, and compute its DVH in each viewer.
            viewer._contourLayer.setNewContour(mask)
            yield


def _make_zero_transparent(overlay_copy: Any) -> None:
    """Make the colour table transparent at its centre.

    OpenTPS's tables are transparent at and below their low end, which would hide the worst underdose.
    """
    table = overlay_copy.lookupTable
    last_index = table.GetNumberOfTableValues() - 1
    for index in range(last_index + 1):
        distance_from_centre = abs(2 * index / last_index - 1)
        opacity = min(2 * distance_from_centre, _MAX_DIFFERENCE_OPACITY)
        table.SetTableValue(index, *table.GetTableValue(index)[:3], opacity)
    table.SetBelowRangeColor(table.GetTableValue(0))
    table.SetAboveRangeColor(table.GetTableValue(last_index))
    table.BuildSpecialColors()
    overlay_copy.lookupTableChangedSignal.emit(table)
