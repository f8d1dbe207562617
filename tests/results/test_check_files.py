"""The optional files that dose accumulation needs: the dose variance and the deformation field."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

import opentps_stfrue as stfrue
from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.imaging.image_io import write_image
from opentps_stfrue.imaging.registration.deformation_field import DeformationField
from opentps_stfrue.results.check_files import compute_dose_variances, create_deformation_field, write_check_files
from opentps_stfrue.results.record import write_record
from tests.builders.images import create_centred_image
from tests.command_outputs import STORED

SHAPE = (10, 12, 14)
GRID = create_centred_image(np.zeros(SHAPE, "f4"), (2.0, 3.0, 4.0))


def create_noisy_dose(batch_count, batch_sigma_gy=3.0):
    batches = np.random.default_rng(0).normal(60, batch_sigma_gy, (batch_count, *SHAPE)).astype("f4")
    return DoseDistribution(batches, GRID, 1000)


def create_uniform_deformation(displacement_mm):
    return DeformationField(GRID, np.broadcast_to(np.array(displacement_mm, float), (*SHAPE, 3)))


def test_compute_dose_variances_gives_the_variance_of_the_mean():
    doses = {"planning": create_noisy_dose(12, 3.0), "sct": create_noisy_dose(12, 6.0), "lower": create_noisy_dose(12)}
    variances = compute_dose_variances(doses)
    assert list(variances) == ["planning", "sct"]
    assert variances["sct"].GetSpacing() == GRID.GetSpacing()
    # The mean of 1,680 sample variances has a standard error of 1%.
    assert get_array_view(variances["planning"]).mean() == pytest.approx(3.0**2 / 12, rel=0.04)
    assert get_array_view(variances["sct"]).mean() == pytest.approx(6.0**2 / 12, rel=0.04)


@pytest.mark.parametrize(
    "dose", [create_noisy_dose(1), replace(create_noisy_dose(12), is_anchored=True)], ids=["deterministic", "anchored"]
)
def test_compute_dose_variances_without_independent_noise_gives_none(dose):
    assert compute_dose_variances({"planning": dose, "sct": dose}) == {}


def test_create_deformation_field_includes_the_setup_offset():
    # The patient lies turned by 90° around z and then shifted by 10 mm along x.
    setup_matrix = np.array([[0, -1, 0, 10], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], float)
    field = create_deformation_field(create_uniform_deformation([1, 2, 3]), setup_matrix)
    x, y, z = GRID.TransformIndexToPhysicalPoint((3, 4, 5))
    transform = sitk.DisplacementFieldTransform(sitk.Cast(field, sitk.sitkVectorFloat64))
    assert transform.TransformPoint((x, y, z)) == pytest.approx((y + 2, -(x + 1 - 10), z + 3))


def test_stored_deformation_field_keeps_its_axes_and_refuses_truncation(tmp_path):
    shutil.copy(STORED / "result-1" / "result.json", tmp_path)
    path = tmp_path / "deformation_field.nii.gz"
    write_image(create_deformation_field(create_uniform_deformation([1, 2, 3]), np.eye(4)), path)
    result = stfrue.load_result(tmp_path)
    assert "deformation_field" not in result.images
    assert result.deformation_field.GetOrigin() == pytest.approx(GRID.GetOrigin())
    assert (get_array_view(result.deformation_field) == [1, 2, 3]).all()
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(stfrue.InputError, match=r"deformation_field\.nii\.gz: .*Restore the result"):
        _ = result.deformation_field


def test_write_check_files_stores_dose_variances_on_their_own_grid(check_result, tmp_path):
    variances = compute_dose_variances(dict.fromkeys(("planning", "sct"), create_noisy_dose(12)))
    write_check_files(replace(check_result._files, dose_variances=variances), check_result.record, tmp_path)
    write_record(check_result.record, tmp_path)
    result = stfrue.load_result(tmp_path)
    assert list(result.dose_variances) == ["planning", "sct"]
    assert list(result.doses) == ["planning", "sct", "lower", "upper"]
    assert result.dose_variances["sct"].GetOrigin() == pytest.approx(GRID.GetOrigin())
    np.testing.assert_array_equal(get_array_view(result.dose_variances["sct"]), get_array_view(variances["sct"]))
