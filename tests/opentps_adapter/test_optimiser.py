"""OpenTPS's spot placement for patient positions that OpenTPS does not know."""

import numpy as np

from opentps_stfrue.opentps_adapter.optimiser import place_spots
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates


def test_place_spots_feet_first_prone_covers_target(generic):
    """The target is an L, so a mirrored field would miss it."""
    grid = create_centred_image(np.zeros((24, 50, 50)), (4, 4, 4))
    x, y, z = get_voxel_coordinates(grid)
    target = (np.abs(y) < 8) & (np.abs(x) < 30) & (np.abs(z) < 30) & ((x > 14) | (z > 14))
    (beam,) = place_spots(grid, create_painted_image(grid, (target, 1)) > 0, [20], "FFP", None, generic).beams
    points, directions = beam.compute_spot_axes(generic.source_axis_distances_mm)
    target_plane_points = points - directions * (points[:, 1:2] / directions[:, 1:2])
    assert (beam.gantry_deg, beam.couch_deg, beam.position) == (20, 0, "FFP")
    np.testing.assert_allclose(target_plane_points.mean(axis=0), [x[target].mean(), 0, z[target].mean()], atol=4)
    assert not ((target_plane_points[:, 0] < -5) & (target_plane_points[:, 2] < -5)).any()
