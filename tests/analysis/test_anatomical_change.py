"""Changes of a soft-tissue cylinder, whose radius is 70 mm on the planning CT."""

import numpy as np
import pytest

from opentps_stfrue.analysis.anatomical_change import find_anatomical_changes
from opentps_stfrue.imaging.grid import get_array_view, get_spacing_zyx
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates

GRID = create_centred_image(np.zeros((30, 180, 180)), (1, 1, 2))
X, Y, Z = get_voxel_coordinates(GRID)
RADIUS_MM = np.hypot(X, Y)
PLANNING_BODY = RADIUS_MM < 70
FULL_FOV = np.ones(X.shape, bool)


def create_sphere(centre_x_mm, radius_mm):
    return np.sqrt((X - centre_x_mm) ** 2 + Y**2 + Z**2) < radius_mm


def find_changes(daily_body=PLANNING_BODY, daily_inserts=(), planning_inserts=(), fov=FULL_FOV):
    """Find the changes between two CTs. Each insert is a mask and its HU."""
    sct_hu = get_array_view(create_painted_image(GRID, (daily_body, 20), *daily_inserts))
    planning_hu = get_array_view(create_painted_image(GRID, (PLANNING_BODY, 20), *planning_inserts))
    return find_anatomical_changes(sct_hu, planning_hu, daily_body, PLANNING_BODY, fov, get_spacing_zyx(GRID))


@pytest.mark.parametrize("displacement_mm", [-8, 0, 6])
def test_find_anatomical_changes_radius_change_gives_only_skin_displacement(displacement_mm):
    changes = find_changes(70 + displacement_mm > RADIUS_MM)
    assert np.nanmedian(changes.skin_displacement_mm) == pytest.approx(displacement_mm, abs=1)
    assert not changes.gas_change.any()
    assert not changes.density_change_hu.any()


def test_find_anatomical_changes_loss_on_right_side_is_quarter_turn_from_back():
    changes = find_changes(PLANNING_BODY & (X > -60))  # The x axis points to the patient's left.
    sector_displacements_mm = changes.skin_displacement_mm.mean(axis=0)
    assert sector_displacements_mm.argmin() / len(sector_displacements_mm) == pytest.approx(0.25, abs=0.05)


def test_find_anatomical_changes_spheres_give_their_volumes():
    changes = find_changes(
        daily_inserts=[(create_sphere(-35, 15), -1000), (create_sphere(35, 20), 110)],
        planning_inserts=[(create_sphere(-3, 10), -1000)],
    )
    cell_cc = changes.spacing_mm.prod() / 1000
    assert (changes.gas_change > 0).sum() * cell_cc == pytest.approx(4 / 3 * np.pi * 1.5**3, rel=0.15)
    assert (changes.gas_change < 0).sum() * cell_cc == pytest.approx(4 / 3 * np.pi, rel=0.2)
    assert (changes.density_change_hu > 0).sum() * cell_cc == pytest.approx(4 / 3 * np.pi * 2**3, rel=0.2)
    assert not (changes.density_change_hu < 0).any()


def test_find_anatomical_changes_skin_outside_fov_is_nan():
    assert np.isnan(find_changes(fov=RADIUS_MM < 40).skin_displacement_mm).all()
