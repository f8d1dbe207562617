from dataclasses import replace

import numpy as np
import pytest

from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.simulation.cbct import simulate_cbct
from opentps_stfrue.simulation.projector import Projector
from opentps_stfrue.simulation.scanner import CbctScanner
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates

GRID = create_centred_image(np.zeros((6, 80, 80)), (3, 3, 3))
X, Y, Z = get_voxel_coordinates(GRID)
RADIUS_MM = np.hypot(X, Y)
POSITIONS_MM = (Z[:, 0, 0], Y[0, :, 0], X[0, 0])
WATER_CYLINDER = create_painted_image(GRID, (RADIUS_MM < 100, 0))


def simulate_cbct_hu(ct=WATER_CYLINDER, **scanner_parameters):
    """Scan `ct` with a scanner that is ideal except for `scanner_parameters`."""
    scanner = replace(CbctScanner.sample_randomly(np.random.default_rng(0), severity=0), **scanner_parameters)
    return get_array_view(simulate_cbct(ct, scanner, np.random.default_rng(0), off_centre_mm=0))


def test_projector_disc_gives_chord_lengths_and_reconstructs_it():
    projector = Projector(POSITIONS_MM, np.linspace(0, np.pi, 120, endpoint=False))
    disc_radius_mm = np.hypot(X - 20, Y)
    sinogram = projector.project(disc_radius_mm < 60)
    offsets_mm = projector.bin_positions_mm - 20
    is_central = np.abs(offsets_mm) < 45
    np.testing.assert_allclose(sinogram[0, is_central, 0], 2 * np.sqrt(60**2 - offsets_mm[is_central] ** 2), atol=4)
    reconstruction = projector.reconstruct(sinogram)
    assert reconstruction[disc_radius_mm < 50].mean() == pytest.approx(1, abs=0.01)
    assert np.abs(reconstruction[disc_radius_mm > 70]).mean() < 0.03


def test_projector_cone_beam_magnifies_a_point_by_its_distance_from_the_source():
    """A point 60 mm from the axis is seen 1000 / 940 times as high in one view, and 1000 / 1060 in the opposite one."""
    z_mm = np.arange(30, 70.0)
    volume = np.zeros((len(z_mm), 80, 80))
    volume[20, 60, 40] = 1
    projector = Projector((z_mm, Y[0, :, 0] - 1.5, X[0, 0] - 1.5), np.array([np.pi, 0]), source_distance_mm=1000)
    row_profiles = projector.project(volume).sum(axis=1)
    near_row, far_row = row_profiles @ np.arange(row_profiles.shape[1]) / row_profiles.sum(axis=1)
    assert near_row - far_row == pytest.approx(50 * (1000 / 940 - 1000 / 1060), abs=1)


@pytest.mark.parametrize("fov_diameter_mm", [260, 460], ids=["full fan", "half fan"])
def test_simulate_cbct_cone_beam_is_exact_for_an_object_that_is_constant_along_z(fov_diameter_mm):
    hu = simulate_cbct_hu(source_distance_mm=1000, fov_diameter_mm=fov_diameter_mm)
    np.testing.assert_allclose(hu, get_array_view(WATER_CYLINDER), atol=1)


def test_simulate_cbct_cone_beam_smears_a_disc_only_far_from_the_orbit():
    disc = create_painted_image(GRID, (RADIUS_MM < 100, 0), ((RADIUS_MM < 80) & (np.abs(Z) < 3), 1000))
    scanner = replace(CbctScanner.sample_randomly(np.random.default_rng(0), severity=0), source_distance_mm=1000)
    central_error_hu, distant_error_hu = (
        np.abs(get_array_view(simulate_cbct(disc, scanner, np.random.default_rng(0), 0, central_slice) - disc)).mean()
        for central_slice in (2.5, 27)
    )
    assert distant_error_hu > 5 * central_error_hu


def test_simulate_cbct_field_narrows_in_the_end_slices():
    """The end slices are 7.5 mm from the orbit, and the cone is 8 mm high on the axis: 1000 × (1 − 7.5 / 8) is 62.5."""
    is_measured = simulate_cbct_hu(source_distance_mm=1000, length_mm=16) > -500
    assert RADIUS_MM[0][is_measured[0]].max() == pytest.approx(62.5, abs=3)
    assert RADIUS_MM[1][is_measured[1]].max() > 95


def test_simulate_cbct_missing_views_cause_streaks_beside_bone():
    ct = create_painted_image(GRID, (RADIUS_MM < 100, 0), (np.hypot(X - 50, Y) < 10, 1500))
    hu = simulate_cbct_hu(ct, missing_view_fraction=0.6)[(RADIUS_MM < 80) & (X < 20)]
    assert hu.std() > 15 > abs(hu.mean())


def test_simulate_cbct_detector_saturation_darkens_the_skin():
    hu = simulate_cbct_hu(saturation_mm=20)
    assert hu[(RADIUS_MM > 92) & (RADIUS_MM < 98)].mean() < hu[RADIUS_MM < 20].mean() - 50


def test_simulate_cbct_metal_causes_a_darker_band_than_its_saturated_value_does():
    ct = create_painted_image(GRID, (RADIUS_MM < 100, 0), (np.hypot(np.abs(X) - 30, Y) < 7, 3071))
    saturated_hu, metal_hu = (
        simulate_cbct_hu(ct, beam_hardening=1, metal_excess=excess)[RADIUS_MM < 6].mean() for excess in (0, 2)
    )
    assert metal_hu < saturated_hu - 100


def test_simulate_cbct_ideal_scanner_returns_ct():
    np.testing.assert_allclose(simulate_cbct_hu(), get_array_view(WATER_CYLINDER), atol=1)


@pytest.mark.parametrize("scanner_parameters", [{"scatter_to_primary_ratio": 0.5}, {"beam_hardening": 1}])
def test_simulate_cbct_scatter_or_beam_hardening_causes_cupping(scanner_parameters):
    hu = simulate_cbct_hu(**scanner_parameters)
    assert hu[RADIUS_MM < 20].mean() < hu[(RADIUS_MM > 80) & (RADIUS_MM < 94)].mean() - 15


def test_simulate_cbct_beam_hardening_causes_dark_band_between_bones():
    ct = create_painted_image(GRID, (RADIUS_MM < 100, 0), (np.hypot(np.abs(X) - 45, Y) < 18, 1500))
    hu = simulate_cbct_hu(ct, beam_hardening=1, spectrum_softness=1)
    assert hu[RADIUS_MM < 10].mean() < hu[np.hypot(X, Y - 40) < 10].mean() - 20


def test_simulate_cbct_truncation_causes_bright_rim_and_air_outside():
    hu = simulate_cbct_hu(fov_diameter_mm=150, extrapolation_mm=15)
    assert hu[(RADIUS_MM > 66) & (RADIUS_MM < 72)].mean() > hu[RADIUS_MM < 20].mean() + 100
    assert (hu[RADIUS_MM > 79] == -1000).all()


def test_simulate_cbct_long_extrapolation_causes_dark_rim():
    hu = simulate_cbct_hu(fov_diameter_mm=180, extrapolation_mm=250)
    assert hu[(RADIUS_MM > 82) & (RADIUS_MM < 88)].mean() < hu[RADIUS_MM < 20].mean() - 100


def test_simulate_cbct_noise_has_specified_standard_deviation():
    assert simulate_cbct_hu(noise_hu=30)[RADIUS_MM < 60].std() == pytest.approx(30, rel=0.35)


def test_simulate_cbct_moving_gas_causes_streaks_in_surrounding_tissue():
    ct_with_gas = create_painted_image(GRID, (RADIUS_MM < 100, 0), (RADIUS_MM < 15, -1000))
    ring = (RADIUS_MM > 35) & (RADIUS_MM < 80)
    assert simulate_cbct_hu(ct_with_gas, motion_mm=3)[ring].std() > 2 * simulate_cbct_hu(motion_mm=3)[ring].std()
