import numpy as np

from opentps_stfrue.imaging.grid import get_array_view, get_spacing_zyx
from opentps_stfrue.simulation.tissue_changes import TissueChanges
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates

GRID = create_centred_image(np.zeros((30, 100, 130)))
X, Y, Z = get_voxel_coordinates(GRID)
BODY = np.hypot(X / 120, Y / 85) < 1
LUNG = np.hypot(X - 55, Y) < 40
SINUS = np.hypot(X + 50, Y) < 12
CHEST_CT = create_painted_image(GRID, (BODY, 40), (LUNG, -800), (SINUS, -1000))
CHEST = TissueChanges(get_array_view(CHEST_CT), get_spacing_zyx(GRID))


def test_effusion_supine_patient_fills_only_posterior_lung():
    change_hu = CHEST.simulate_effusion(20)
    assert np.abs((CHEST.hu + change_hu)[LUNG & (Y > 24)]).max() < 100
    assert np.abs(change_hu)[(Y < 14) | (X < 0)].max() < 1


def test_gas_pockets_need_existing_gas():
    solid_body = TissueChanges(np.where(SINUS, 40, CHEST.hu), CHEST.spacing_mm)
    for seed in range(5):
        assert not solid_body.simulate_gas_pockets(np.random.default_rng(seed)).any()


def test_tissue_changes_each_affects_only_its_tissue():
    rng = np.random.default_rng(2)
    lung_with_wall = np.hypot(X - 55, Y) < 46
    sinus_with_wall = np.hypot(X + 50, Y) < 18
    deep_tissue = np.hypot(X / 112, Y / 77) < 1
    for change_hu, allowed_region, expected_sign in (
        (sum(CHEST.simulate_filled_cavities(rng) for _ in range(4)), sinus_with_wall, 1),
        (sum(CHEST.simulate_atelectasis(rng) for _ in range(4)), lung_with_wall, 1),
        (CHEST.simulate_lung_density_change(50), LUNG, 1),
        (CHEST.simulate_contrast_agent(rng), BODY, 1),
        (sum(CHEST.simulate_gas_pockets(rng) for _ in range(4)), deep_tissue, -1),
    ):
        assert (expected_sign * change_hu).max() >= 45
        assert (expected_sign * change_hu).min() >= 0
        assert np.abs(change_hu[~allowed_region]).max() < 1
