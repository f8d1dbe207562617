import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.imaging.image_io import read_image
from tests.builders.images import create_centred_image

IMAGE = create_centred_image(np.random.default_rng(0).integers(-1000, 1000, (20, 22, 24)), (1, 2, 3))
SUFFIXES = [".nii", ".nii.gz", ".mha", ".nrrd"]


@given(st.sampled_from(["LPS", "RAS", "RPI", "LAI", "SLP", "AIR"]), st.sampled_from(SUFFIXES))
def test_read_image_any_orientation_gives_same_image_and_restores_orientation(tmp_path, orientation, suffix):
    stored_image = sitk.DICOMOrient(IMAGE, orientation)
    sitk.WriteImage(stored_image, tmp_path / f"ct{suffix}")
    scan = read_image(tmp_path / f"ct{suffix}")
    assert scan.image.IsSameImageGeometryAs(IMAGE)
    np.testing.assert_array_equal(get_array_view(scan.image), get_array_view(IMAGE))
    assert scan.to_stored_orientation(scan.image).IsSameImageGeometryAs(stored_image)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("size_fraction", [0, 0.002, 0.7])
def test_read_image_truncated_file_raises_without_itk_output(tmp_path, capfd, suffix, size_fraction):
    path = tmp_path / f"ct{suffix}"
    sitk.WriteImage(IMAGE, path)
    path.write_bytes(path.read_bytes()[: int(size_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=f"ct{suffix}"):
        read_image(path)
    assert capfd.readouterr().err == ""


def test_read_image_compressed_nifti_ignores_uncompressed_file_of_same_name(tmp_path):
    sitk.WriteImage(IMAGE, tmp_path / "ct.nii.gz")
    sitk.WriteImage(IMAGE * 0, tmp_path / "ct.nii")
    np.testing.assert_array_equal(get_array_view(read_image(tmp_path / "ct.nii.gz").image), get_array_view(IMAGE))


def test_read_image_oversized_header_raises_before_reading_voxels(tmp_path):
    header = "NDims = 3\nDimSize = 9000 9000 9000\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    (tmp_path / "huge.mha").write_text(header)
    with pytest.raises(InputError, match="over the limit"):
        read_image(tmp_path / "huge.mha")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_read_image_nan_voxels_raises(tmp_path, suffix):
    sitk.WriteImage(create_centred_image(np.full((4, 4, 4), np.nan)), tmp_path / f"ct{suffix}")
    with pytest.raises(InputError, match="NaN"):
        read_image(tmp_path / f"ct{suffix}")
