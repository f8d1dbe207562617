from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk
from opentps.core.data.images import CTImage

import opentps_stfrue as stfrue
from opentps_stfrue.imaging.grid import create_image_like, get_array_view
from opentps_stfrue.opentps_adapter.images import to_ct_image
from opentps_stfrue.simulation.phantom import create_neck_phantom
from tests.builders.dicom_files import write_series
from tests.builders.image_space_cbct import simulate_image_space_cbct
from tests.builders.images import get_voxel_coordinates


def simulate_scan(ct):
    return simulate_image_space_cbct(ct, np.random.default_rng(1), field_mm=210)


def synthesize_from_array(cbct_hu, planning_ct):
    cbct = to_ct_image(create_image_like(cbct_hu, planning_ct), "cbct")
    return stfrue.synthesize(cbct, to_ct_image(planning_ct, "pct"), aligned=True)


def synthesize_with_artefact(planning_ct, artefact_hu):
    cbct = simulate_scan(planning_ct)
    cbct_hu = get_array_view(cbct)
    return synthesize_from_array(cbct_hu + artefact_hu * (cbct_hu > -600), planning_ct)


@pytest.fixture(scope="module")
def coarse_neck():
    return create_neck_phantom(4.0)[0]


@pytest.fixture(scope="module")
def short_neck(neck):
    """The central 32 mm of the neck phantom, in 2 mm voxels."""
    return neck[:, :, 20:-20]


def test_synthesize_weight_loss_is_followed_and_bounds_cover_truth(neck):
    true_ct, _ = create_neck_phantom(fat_loss_mm=8)
    full_cbct = simulate_scan(true_ct)
    cbct = to_ct_image(full_cbct[:, :, 6:-6], "cbct")
    planning_ct = to_ct_image(neck, "pct")
    original_cbct_hu = cbct.imageArray.copy()
    planning_hu = planning_ct.imageArray.copy()

    result = stfrue.synthesize(cbct, planning_ct, aligned=True)

    images = (result.sct, result.lower, result.upper)
    sct_hu, lower_hu, upper_hu = (image.imageArray for image in images)
    true_hu = get_array_view(true_ct).T
    fov = result.fov.imageArray
    body = fov & result.body.imageArray
    lost_tissue = fov & (planning_hu - true_hu > 700) & (true_hu < -950)
    width_hu = upper_hu - lower_hu
    assert all(isinstance(image, CTImage) and image.hasSameGrid(planning_ct) for image in images)
    assert (sct_hu[lost_tissue] < -800).mean() > 0.95
    assert np.abs(sct_hu - true_hu)[body].mean() < np.abs(get_array_view(full_cbct).T - true_hu)[body].mean() / 3
    assert ((lower_hu <= true_hu) & (true_hu <= upper_hu))[body].mean() > 0.9
    assert ((lower_hu <= sct_hu) & (sct_hu <= upper_hu)).all()
    assert not fov[:, :, :6].any()
    assert result.record["anatomy"]["skin_mm"]["median"] == pytest.approx(-8, abs=1.5)
    assert not any("self-check" in reason for reason in result.record["model"]["outside_domain"])
    assert np.median(width_hu[body & (true_hu > 300)]) > 2 * np.median(width_hu[body & (true_hu == 45)])
    assert np.abs(sct_hu - true_hu)[~fov].mean() < np.abs(planning_hu - true_hu)[~fov].mean()
    assert (width_hu[~fov & result.body.imageArray] > 0).all()
    np.testing.assert_array_equal(cbct.imageArray, original_cbct_hu)
    np.testing.assert_array_equal(planning_ct.imageArray, planning_hu)


def test_synthesize_feet_first_series_gives_same_sct_on_its_own_grid(coarse_neck, tmp_path):
    cbct = simulate_scan(coarse_neck)
    feet_first_ct = sitk.DICOMOrient(coarse_neck, "RPI")
    cbct_directory = write_series(sitk.DICOMOrient(cbct, "RPI"), tmp_path / "cbct")
    result = stfrue.synthesize(cbct_directory, write_series(feet_first_ct, tmp_path / "pct"), out=tmp_path / "out")
    expected = stfrue.synthesize(to_ct_image(cbct, "cbct"), to_ct_image(coarse_neck, "pct"), aligned=True)
    np.testing.assert_array_equal(result.sct.imageArray, expected.sct.imageArray)
    assert sitk.ReadImage(tmp_path / "out" / "sct.nii.gz").IsSameImageGeometryAs(feet_first_ct)


def test_synthesize_uncorrectable_shading_raises(short_neck):
    x, y, _ = get_voxel_coordinates(short_neck)
    shaded_hu = (get_array_view(short_neck) + 1000) * np.exp(0.9 * np.sin(x / 3.5) * np.sin(y / 3.5)) - 1000
    with pytest.raises(stfrue.InputError, match=r"soft tissue is \d+ HU off"):
        synthesize_from_array(shaded_hu, short_neck)


def test_synthesize_image_without_anatomy_raises(coarse_neck):
    noise_hu = np.random.default_rng(0).normal(0, 30, get_array_view(coarse_neck).shape)
    with pytest.raises(stfrue.InputError, match="does not show the planning CT's anatomy"):
        synthesize_from_array(noise_hu, coarse_neck)


def test_synthesize_other_patient_id_raises(coarse_neck, tmp_path):
    cbct_directory = write_series(coarse_neck, tmp_path / "cbct", PatientID="2")
    with pytest.raises(stfrue.InputError, match="Patient ID"):
        stfrue.synthesize(cbct_directory, write_series(coarse_neck, tmp_path / "pct"))


def test_synthesize_insufficient_memory_raises(neck, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1e7))
    with pytest.raises(stfrue.InputError, match="GB of memory"):
        stfrue.synthesize(to_ct_image(neck, "cbct"), to_ct_image(neck, "pct"))


def test_synthesize_severe_streaks_in_10_mm_of_slices_raise(neck):
    planning_ct = neck[:, :, 10:-10]
    _, y, z = get_voxel_coordinates(planning_ct)
    with pytest.raises(stfrue.InputError, match="HU of artefacts in the worst slices, and the limit is"):
        synthesize_with_artefact(planning_ct, 350 * np.sin(y / 2.5) * (np.abs(z - 1) < 5))


def test_synthesize_noise_above_calibration_is_out_of_domain(short_neck):
    noise_hu = np.random.default_rng(0).normal(0, 120, get_array_view(short_neck).shape)
    reasons = synthesize_with_artefact(short_neck, noise_hu).record["model"]["outside_domain"]
    assert any("HU of noise, and at most" in reason for reason in reasons)
