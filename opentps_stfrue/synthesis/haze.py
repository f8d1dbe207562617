"""The haze of a shading-corrected CBCT: how much brighter than air it shows air.

Scatter brightens lung as a true change of its density would. Air tells the two apart, but a network that sees small
patches rarely has it in view. So the haze is measured once in the whole scan, and is an input of the network.
"""

import numpy as np

from opentps_stfrue.imaging.arrays import AIR_HU
from opentps_stfrue.imaging.cells import CellGrid
from opentps_stfrue.imaging.morphology import dilate, erode, fill_holes, get_in_plane_spacing

HAZE_FEATURE_COUNT = 4

_CELL_MM = 4.2
_MIN_CELL_COUNT = 12
_MAX_HAZE_HU = 400.0


def measure_haze(cbct_hu: np.ndarray, guide_hu: np.ndarray, fov: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Return the haze in HU around the skin and in the airways, and for each a flag that is 1 if it was measured.

    `guide_hu` is the planning CT deformed to the CBCT. All arrays are [z, y, x] on one grid.
    """
    grid = CellGrid.from_volume(fov.shape, spacing_mm, _CELL_MM)
    in_plane_mm = get_in_plane_spacing(grid.spacing_mm)
    cbct_cells = grid.average(cbct_hu)
    guide_cells = grid.average(guide_hu)
    body = fill_holes(guide_cells > -500)
    air = erode(grid.sample(fov), 8.0, in_plane_mm) & (guide_cells < -900) & (cbct_cells < AIR_HU + _MAX_HAZE_HU)
    around_skin = air & dilate(body, 25.0, in_plane_mm) & ~dilate(body | (cbct_cells > -500), 6.0, in_plane_mm)
    lung = dilate(erode(body & (guide_cells < -500), 14.0, in_plane_mm), 18.0, in_plane_mm)
    airways = air & body & ~lung
    # A low percentile ignores the cells that fluid or a moved wall has brightened.
    measurements = [
        (np.percentile(cbct_cells[mask], percent) - AIR_HU, 1) if mask.sum() >= _MIN_CELL_COUNT else (0, 0)
        for mask, percent in ((around_skin, 60), (airways, 20))
    ]
    return np.array(measurements, "f4").T.ravel()
