"""`stfrue calibrate`, and the bounds that a check gets from its bundles."""

import shutil

import numpy as np
import pytest
import SimpleITK as sitk

import opentps_stfrue as stfrue
from opentps_stfrue.conformal.registry import CONFORMAL_METHODS
from opentps_stfrue.datasets.dataset import open_dataset
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.opentps_adapter.images import to_ct_image
from opentps_stfrue.synthesis.bundle.storage import load_bundle
from opentps_stfrue.training.prediction import predict_sample
from tests.builders.cohort import PATIENTS, VOXEL_MM, copy_patients, create_short_neck, write_split_table
from tests.builders.dicom_files import write_series
from tests.builders.image_space_cbct import simulate_image_space_cbct
from tests.command_outputs import STORED
from tests.programs import run_cli


def synthesize_new_scan(model, upsampling_factor=1, size_factor=1.0):
    """Return the synthesis of a patient who has lost 5 mm of fat, the true HU, and the mask of the visible body.

    Args:
        upsampling_factor: Each pixel is divided into this many pixels a side.
        size_factor: The patient is this much larger than those of the cohort.
    """
    true_ct = create_short_neck(fat_loss_mm=5)
    planning_ct = create_short_neck()
    for image in (true_ct, planning_ct):
        image.SetSpacing([VOXEL_MM * size_factor] * 3)
    cbct = simulate_image_space_cbct(true_ct, np.random.default_rng(0))
    true_ct, planning_ct, cbct = (
        sitk.Expand(image, (upsampling_factor, upsampling_factor, 1), sitk.sitkNearestNeighbor)
        for image in (true_ct, planning_ct, cbct)
    )
    result = stfrue.synthesize(to_ct_image(cbct, "cbct"), to_ct_image(planning_ct, "pct"), aligned=True, model=model)
    return result, get_array_view(true_ct).T.copy(), result.body.imageArray & result.fov.imageArray


def compute_coverage(result, true_hu, body):
    return ((result.lower.imageArray <= true_hu) & (true_hu <= result.upper.imageArray))[body].mean()


@pytest.fixture
def calibrate_quickly(prepared_cohort, patients_by_role, tmp_path):
    """A function that calibrates a model on four slices of five patients, and returns the bundle's directory."""
    dataset = shutil.copytree(prepared_cohort, tmp_path / "dataset")
    calibration_patients = patients_by_role["calibration"][:5]
    write_split_table(dataset, calibration=calibration_patients, train=set(PATIENTS) - set(calibration_patients))

    def calibrate_model(model, **options):
        return stfrue.calibrate(model, dataset, out=tmp_path / "model", alpha=0.2, slices=4, **options).folder

    return calibrate_model


def test_calibrate_default_method_gives_adaptive_asymmetric_bounds(calibrated_model):
    result, true_hu, body = synthesize_new_scan(calibrated_model)
    sct_hu, lower_hu, upper_hu = (image.imageArray for image in (result.sct, result.lower, result.upper))
    assert compute_coverage(result, true_hu, body) > 0.8
    width_hu = upper_hu - lower_hu
    assert width_hu[body & (true_hu > 500)].mean() > 1.2 * width_hu[body & (true_hu == 45)].mean()
    assert (upper_hu - sct_hu != sct_hu - lower_hu)[body].mean() > 0.5
    assert result.record["model"]["coverage_range"][0] < 0.8
    assert result.record["model"]["domain"]["site"] == "neck"


@pytest.mark.parametrize("is_guided", [False, True])
def test_synthesize_equals_calibration_prediction_beyond_training_crop(
    cohort, prepared_cohort, calibrated_model, is_guided
):
    model = STORED / "bundle-3" if is_guided else calibrated_model
    bundle = load_bundle(model)
    dataset = open_dataset(prepared_cohort)
    sample = dataset.load_sample(dataset.entries[0])
    assert min(sample.stack.shape[2:]) > bundle.card.input_config.crop_size
    estimate = predict_sample(bundle, bundle.card.input_config, sample)

    result = stfrue.synthesize(cohort / "p00" / "cbct.nii.gz", cohort / "p00" / "pct.nii.gz", aligned=True, model=model)

    expected_volumes_hu = (estimate.hu, *estimate.compute_bounds_hu(bundle))
    for image, expected_hu in zip((result.sct, result.lower, result.upper), expected_volumes_hu, strict=True):
        np.testing.assert_array_equal(image.imageArray.T, expected_hu)


def test_calibrate_starter_without_planning_cts_makes_check_warn(cohort, tmp_path):
    dataset = copy_patients(cohort, PATIENTS[:2], tmp_path / "dataset", excluded_files=["pct.*"])
    model = stfrue.calibrate("starter", dataset, out=tmp_path / "model", alpha=0.4, slices=4).folder
    result, _, _ = synthesize_new_scan(model)
    assert any("without the shading correction" in warning for warning in result.record["warnings"])


@pytest.mark.parametrize("method", CONFORMAL_METHODS)
def test_calibrate_each_method_gives_bounds_that_cover_truth(trained_model, calibrate_quickly, method):
    result, true_hu, body = synthesize_new_scan(calibrate_quickly(trained_model, method=method.upper()))
    assert compute_coverage(result, true_hu, body) > 0.65
    reasons = result.record["model"]["outside_domain"]
    assert any("a few slices" in reason for reason in reasons)
    has_method_warning = any(reason.startswith(method) for reason in reasons)
    assert has_method_warning == (method in ("pw-scp", "pw-scp-adj", "pw-crc"))


@pytest.mark.usefixtures("skip_figures")
def test_calibrate_diffusion_model_gives_reproducible_bounds(
    prepared_cohort, calibrate_quickly, shrink_diffusion_preset, tmp_path
):
    shrink_diffusion_preset(sample_count=3, channels=(8, 16))
    stfrue.train(prepared_cohort, out=tmp_path / "trained", network="fast-ddpm", steps=40, batch=4, crop=32)
    model = calibrate_quickly(tmp_path / "trained")
    result, true_hu, body = synthesize_new_scan(model)
    assert compute_coverage(result, true_hu, body) > 0.8
    repeated_result, _, _ = synthesize_new_scan(model)
    np.testing.assert_array_equal(repeated_result.upper.imageArray, result.upper.imageArray)


def test_calibrate_pixelwise_bounds_follow_millimetres_and_reject_larger_patient(
    trained_model, prepared_cohort, tmp_path
):
    model = stfrue.calibrate(
        trained_model, prepared_cohort, out=tmp_path / "model", method="pw-scp-adj", alpha=0.2
    ).folder
    coarse, _, _ = synthesize_new_scan(model)
    fine, _, _ = synthesize_new_scan(model, upsampling_factor=3)

    coarse_margins_hu = (coarse.upper.imageArray - coarse.sct.imageArray)[:, :, 4]
    fine_margins_hu = (fine.upper.imageArray - fine.sct.imageArray)[1::3, 1::3, 4]
    has_margins = (coarse_margins_hu > 0) & (fine_margins_hu > 0)
    assert (coarse_margins_hu == fine_margins_hu)[has_margins].mean() > 0.95
    assert coarse_margins_hu[has_margins].std() > 10
    assert any("pixels are 2 mm" in warning for warning in fine.record["warnings"])
    with pytest.raises(stfrue.InputError, match=r"fixed to pixel positions.*`method=adaptive`"):
        synthesize_new_scan(model, size_factor=1.6)


def test_calibrate_domain_holds_only_scans_with_the_same_acquisition(trained_model, patients_by_role, cohort, tmp_path):
    patients = patients_by_role["calibration"][:3]
    dataset = copy_patients(cohort, patients, tmp_path / "dataset", excluded_files=["scan.toml"])
    (dataset / "dataset.toml").write_text('scanner = "Ring"\nkVp = 100\nprotocol = "Head"\nsite = "Neck"')
    model = stfrue.calibrate(trained_model, dataset, out=tmp_path / "model", alpha=0.3).folder
    tags = {"ManufacturerModelName": "Ring", "ProtocolName": "Head", "BodyPartExamined": "NECK"}
    image = sitk.ReadImage(cohort / "p00" / "cbct.nii.gz", sitk.sitkFloat32)
    for kvp, expected_reason_count in ((100, 0), (125, 1)):
        cbct = write_series(image, tmp_path / str(kvp), KVP=kvp, **tags)
        result = stfrue.synthesize(cbct, cohort / "p00" / "pct.nii.gz", aligned=True, model=model)
        assert len(result.record["model"]["outside_domain"]) == expected_reason_count


@pytest.mark.parametrize(
    ("command", "role", "is_renamed"),
    [
        ("calibrate", "train", False),
        ("calibrate", "validation", True),
        ("evaluate", "train", True),
        ("evaluate", "calibration", True),
    ],
)
def test_calibrate_and_evaluate_reject_used_patient_under_any_name(
    calibrated_model, patients_by_role, cohort, tmp_path, command, role, is_renamed
):
    patient = patients_by_role[role][0]
    dataset = copy_patients(cohort, [patient, *patients_by_role["test"]], tmp_path / "dataset", ["scan.toml"])
    name = "anonymous" if is_renamed else patient
    (dataset / patient).rename(dataset / name)
    options = {"alpha": 0.4} if command == "calibrate" else {}
    with pytest.raises(stfrue.InputError, match=f"{name}: calibrated was (trained|calibrated) on this patient"):
        getattr(stfrue, command)(calibrated_model, dataset, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_calibrate_command_counts_patients_not_scans(trained_model, patients_by_role, cohort, tmp_path):
    patients = patients_by_role["calibration"][:5]
    dataset = copy_patients(cohort, patients, tmp_path / "dataset")
    for patient in patients:
        shutil.copytree(cohort / patient, dataset / patient / "second")
    assert len(open_dataset(dataset).entries) == 10
    process = run_cli("calibrate", trained_model, dataset, "--out", tmp_path / "out")
    assert process.returncode == 2
    assert "at least 9 calibration patients, and there are 5" in process.stderr


def test_synthesize_uncalibrated_model_raises(trained_model):
    with pytest.raises(stfrue.InputError, match="no bounds yet"):
        synthesize_new_scan(trained_model)


@pytest.mark.usefixtures("skip_figures")
def test_synthesize_model_without_cbct_input_raises(prepared_cohort, tmp_path):
    model = stfrue.train(prepared_cohort, out=tmp_path / "model", inputs="seg", steps=1, batch=2, crop=16).folder
    with pytest.raises(stfrue.InputError, match="no change of the anatomy"):
        synthesize_new_scan(model)
