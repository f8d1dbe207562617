"""A real CT in each form that clinics export. GDCM reads the uncompressed form, and DCMTK compresses it."""

import copy
import shutil
import subprocess

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from highdicom.legacy import LegacyConvertedEnhancedCTImage
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames

from opentps_stfrue.dicom.readers.ct_series import read_scan
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import get_array_view
from tests.builders.dicom_files import create_dataset, write_series
from tests.builders.images import create_centred_image
from tests.programs import require_program

ORIENTATIONS = ["LPS", "RPI", "RAS", "LAI", "ALS", "PRS", "PLI", "ARI", "PIR", "LIP"]
"""Supine, prone and on either side, each head and feet first; sagittal; coronal."""
IMAGE = create_centred_image(np.random.default_rng(0).integers(-1000, 1000, (7, 60, 50)), (1, 2, 3))


def save_slices(slices, directory):
    directory.mkdir(parents=True, exist_ok=True)
    for dataset in slices:
        dataset.save_as(directory / f"{dataset.SOPInstanceUID}.dcm")
    return directory


def read_with_gdcm(directory):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)), sitk.sitkFloat32)


@pytest.fixture(scope="module")
def uncompressed_directory(real_slices, tmp_path_factory):
    return save_slices(real_slices, tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def expected_image(uncompressed_directory):
    return read_with_gdcm(uncompressed_directory)


def assert_scan_equals(path, expected_image):
    actual = read_scan(path).image
    assert actual.IsSameImageGeometryAs(expected_image, 1e-4)
    np.testing.assert_array_equal(get_array_view(actual), get_array_view(expected_image))


@pytest.fixture(scope="module", params=["dcmcjpeg +e1", "dcmcjpeg +el +sv 6", "dcmcjpls", "dcmcrle", "JPEG 2000"])
def compressed_directory(request, uncompressed_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("compressed")
    for path in uncompressed_directory.iterdir():
        if request.param == "JPEG 2000":
            dataset = pydicom.dcmread(path)
            dataset.compress(uid.JPEG2000Lossless)
            dataset.save_as(directory / path.name)
        else:
            program, *options = request.param.split()
            subprocess.run([require_program(program), *options, path, directory / path.name], check=True)
    return directory


def vary_rescale_by_slice(slices):
    for z, dataset in enumerate(slices):
        hu = dataset.pixel_array.astype(int) + int(dataset.RescaleIntercept)
        dataset.update(
            {"RescaleSlope": (1, 0.5, 0.25)[z % 3], "RescaleIntercept": -1024 - z, "BitsStored": 16, "HighBit": 15}
        )
        dataset.PixelData = ((hu - dataset.RescaleIntercept) / dataset.RescaleSlope).astype("<u2").tobytes()


def test_read_scan_nested_among_other_files_gives_same_image(slices, expected_image, tmp_path):
    for z, dataset in enumerate(slices):
        directory = tmp_path / f"{z % 3}" / f"ü {z % 2}"
        directory.mkdir(parents=True, exist_ok=True)
        dataset.save_as(directory / ("IM{}", "{}.DCM", "{}.ima", "1.2.{}")[z % 4].format(z * 7 % 16))
    slices[3].save_as(tmp_path / "0" / "exported twice")
    for name, image_type in (("scout", "LOCALIZER"), ("unmarked scout", "AXIAL")):
        scout = copy.deepcopy(slices[0])
        scout.SOPInstanceUID = uid.generate_uid()
        scout.ImageOrientationPatient = [1, 0, 0, 0, 0, -1]
        scout.ImageType = ["ORIGINAL", "PRIMARY", image_type]
        scout.save_as(tmp_path / "1" / name)
    slices[0].SOPClassUID = uid.MRImageStorage
    slices[0].SeriesInstanceUID = uid.generate_uid()
    slices[0].save_as(tmp_path / "mr.dcm", enforce_file_format=True)
    for name, content in {
        "notes.txt": b"hello",
        "Thumbs.db": bytes(range(256)),
        "empty": b"",
        "._IM0.dcm": b"\0\5",
    }.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "1" / "loop").symlink_to(tmp_path)
    assert_scan_equals(tmp_path, expected_image)


@pytest.mark.parametrize("encoding", ["no preamble", "bare implicit", "bare explicit", "big endian", "deflated"])
def test_read_scan_legacy_encoding_gives_same_image(uncompressed_directory, expected_image, tmp_path, encoding):
    options = {
        "bare implicit": ["-F", "+ti"],
        "bare explicit": ["-F", "+te"],
        "big endian": ["+tb"],
        "deflated": ["+td"],
    }
    for index, path in enumerate(uncompressed_directory.iterdir()):
        if encoding in options:
            subprocess.run([require_program("dcmconv"), *options[encoding], path, tmp_path / str(index)], check=True)
        else:
            (tmp_path / str(index)).write_bytes(path.read_bytes()[132:])
    assert_scan_equals(tmp_path, expected_image)


def test_read_scan_lossless_compression_gives_same_image(compressed_directory, expected_image):
    assert pydicom.dcmread(next(compressed_directory.iterdir())).file_meta.TransferSyntaxUID.is_compressed
    assert_scan_equals(compressed_directory, expected_image)


def test_read_scan_truncated_compressed_pixels_raises(compressed_directory, tmp_path):
    path = min(shutil.copytree(compressed_directory, tmp_path / "ct").iterdir())
    dataset = pydicom.dcmread(path)
    (frame,) = generate_frames(dataset.PixelData, number_of_frames=1)
    dataset.PixelData = encapsulate([frame[: len(frame) // 4 * 2]])
    dataset.save_as(path)
    with pytest.raises(InputError, match=path.name):
        read_scan(path.parent)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transfer_syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless])
@pytest.mark.parametrize("sop_class", [uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage])
def test_read_scan_enhanced_multi_frame_gives_same_image(slices, expected_image, tmp_path, transfer_syntax, sop_class):
    vary_rescale_by_slice(slices)
    multi_frame = LegacyConvertedEnhancedCTImage(slices[::-1], uid.generate_uid(), 1, uid.generate_uid(), 1)
    assert "PixelValueTransformationSequence" in multi_frame.PerFrameFunctionalGroupsSequence[0]
    multi_frame.SOPClassUID = multi_frame.file_meta.MediaStorageSOPClassUID = sop_class
    multi_frame.save_as(tmp_path / "ct")
    if transfer_syntax == uid.RLELossless:
        subprocess.run([require_program("dcmcrle"), tmp_path / "ct", tmp_path / "ct"], check=True)
    assert_scan_equals(tmp_path, expected_image)
    assert_scan_equals(tmp_path / "ct", expected_image)


def test_read_scan_per_slice_rescale_gives_same_image(slices, expected_image, tmp_path):
    vary_rescale_by_slice(slices)
    assert_scan_equals(save_slices(slices, tmp_path), expected_image)


@pytest.mark.parametrize(
    ("stored_value", "tags"),
    [
        (-2000, {}),
        (-2000, {"PixelPaddingValue": ("US", 63536)}),
        (32767, {"PixelPaddingValue": ("SS", 32767)}),
        (5000, {"PixelPaddingValue": ("SS", 6000), "PixelPaddingRangeLimit": ("SS", 4500)}),
        (1040, {"PixelPaddingValue": ("SS", 1040)}),  # 40 HU, which much of the patient has too
    ],
)
def test_read_scan_padding_becomes_air(slices, expected_image, tmp_path, stored_value, tags):
    y, x = np.ogrid[-1:1:103j, -1:1:128j]
    is_padding = np.hypot(y, x) > 1.2
    for dataset in slices:
        dataset.PixelData = np.where(is_padding, stored_value, dataset.pixel_array.astype(int)).astype("<i2").tobytes()
        dataset.update({"PixelRepresentation": 1, "BitsStored": 16, "HighBit": 15})
        for keyword, (vr, value) in tags.items():
            dataset.add_new(keyword, vr, value)
    actual = get_array_view(read_scan(save_slices(slices, tmp_path)).image)
    np.testing.assert_array_equal(actual, np.where(is_padding, -1000, get_array_view(expected_image)))


@pytest.mark.parametrize("value", [None, 1, -5])
def test_read_scan_wrong_spacing_attributes_gives_same_image(slices, expected_image, tmp_path, value):
    for dataset in slices:
        dataset.SliceThickness = dataset.SpacingBetweenSlices = dataset.SliceLocation = dataset.InstanceNumber = value
    assert_scan_equals(save_slices(slices, tmp_path), expected_image)


@pytest.mark.parametrize("stored_value", [0, 1000], ids=["air", "water"])
def test_read_scan_blank_end_slices_become_air(slices, expected_image, tmp_path, stored_value):
    for dataset in (*slices[:2], slices[-1]):
        dataset.PixelData = np.full((dataset.Rows, dataset.Columns), stored_value, "<u2").tobytes()
    actual = get_array_view(read_scan(save_slices(slices, tmp_path)).image)
    np.testing.assert_array_equal(actual[2:-1], get_array_view(expected_image)[2:-1])
    assert (actual[[0, 1, -1]] == -1000).all()


def test_read_scan_uneven_slices_are_interpolated_at_finest_spacing(slices, expected_image, tmp_path):
    retained_indices = [0, 2, 4, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]
    for index, z in enumerate(retained_indices):
        slices[z].InstanceNumber = index
    scan = read_scan(save_slices([slices[z] for z in retained_indices], tmp_path))
    actual = get_array_view(scan.image)
    expected = get_array_view(expected_image)
    assert scan.image.IsSameImageGeometryAs(expected_image, 1e-4)
    np.testing.assert_array_equal(actual[retained_indices], expected[retained_indices])
    np.testing.assert_allclose(actual[3], (expected[2] + expected[4]) / 2)
    assert "3 to 6 mm apart" in scan.processing_notes[0]


@pytest.mark.parametrize("is_renumbered", [True, False])
@pytest.mark.parametrize("missing_indices", [[1], [7], [14], [5, 6], [5, 7], [3, 11], [4, 5, 6, 7, 8]])
def test_read_scan_missing_slices_raises(slices, tmp_path, missing_indices, is_renumbered):
    remaining_slices = [dataset for z, dataset in enumerate(slices) if z not in missing_indices]
    for index, dataset in enumerate(remaining_slices if is_renumbered else []):
        dataset.InstanceNumber = index
    with pytest.raises(InputError, match="slices are missing"):
        read_scan(save_slices(remaining_slices, tmp_path))


def test_read_scan_alternate_slices_missing_raises(slices, tmp_path):
    with pytest.raises(InputError, match="slices are missing"):
        read_scan(save_slices(slices[:8:2] + slices[8:], tmp_path))
    with pytest.raises(InputError, match=r"slices are missing: .*3 mm thick lie 6 mm apart"):
        read_scan(save_slices(slices[::2], tmp_path / "all through"))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"PixelSpacing": None}, "PixelSpacing is missing"),
        ({"PixelSpacing": [4, 4]}, "differs from the other slices"),
        ({"PixelSpacing": [60, 60]}, r"PixelSpacing is \[60.0, 60.0\]"),
        ({"ImageOrientationPatient": [1, 0, 0, 1, 0, 0]}, "two perpendicular unit vectors"),
        ({"RescaleSlope": 0}, "RescaleSlope is 0"),
        ({"RescaleIntercept": None}, "RescaleIntercept is missing"),
        ({"FrameOfReferenceUID": "1.2.3"}, "FrameOfReferenceUID is not that of"),
        ({"RescaleType": "Z_EFF"}, "not HU"),
        ({"ImagePositionPatient": [0, 0, 0]}, "sheared"),
        ({"PixelData": bytes(103 * 128 * 2)}, "is blank"),
        ({"Rows": 60_000, "Columns": 60_000}, "over the limit"),
        ({"NumberOfFrames": 2_000_000_000}, "over the limit"),
        ({"PerFrameFunctionalGroupsSequence": [create_dataset(), create_dataset()]}, "where each frame lies"),
    ],
)
def test_read_scan_inconsistent_slice_raises(slices, tmp_path, attributes, message):
    slices[6].update(attributes)
    with pytest.raises(InputError, match=message):
        read_scan(save_slices(slices, tmp_path))


def test_read_scan_slice_path_selects_its_series(slices, expected_image, tmp_path):
    first_path = min(save_slices(slices, tmp_path).iterdir())
    write_series(expected_image[:20, :20, :4], tmp_path)
    with pytest.raises(InputError, match=f"2 CT series.*{first_path.name}"):
        read_scan(tmp_path)
    assert_scan_equals(first_path, expected_image)


def test_read_scan_oblique_axes_matches_gdcm(expected_image, tmp_path):
    oblique = sitk.Image(expected_image)
    oblique.SetDirection(sitk.Euler3DTransform((0, 0, 0), 0.2, -0.1, 0.3).GetMatrix())
    assert_scan_equals(write_series(oblique, tmp_path), read_with_gdcm(tmp_path))


@settings(max_examples=12)
@given(st.sampled_from(ORIENTATIONS), st.randoms())
def test_read_scan_any_file_order_and_orientation_gives_same_image(
    expected_image, tmp_path_factory, orientation, random
):
    cropped_image = expected_image[50:62, 40:50, :]
    directory = write_series(sitk.DICOMOrient(cropped_image, orientation), tmp_path_factory.mktemp("order"))
    for path in list(directory.iterdir()):
        path.rename(path.with_name(f"{random.random()}-{path.name}"))
    assert_scan_equals(directory, cropped_image)


@pytest.mark.parametrize(
    "orientation", ["LPS", "RPI", "RAS", "LAI", "PRS", "PIR"], ids=["HFS", "FFS", "HFP", "FFP", "side", "sagittal"]
)
def test_read_scan_any_patient_position_gives_same_image(tmp_path, orientation):
    scan = read_scan(write_series(sitk.DICOMOrient(IMAGE, orientation), tmp_path))
    assert scan.image.IsSameImageGeometryAs(IMAGE)
    np.testing.assert_array_equal(get_array_view(scan.image), get_array_view(IMAGE))


def test_read_scan_real_series_matches_gdcm(shared_data):
    directory = shared_data("pancreas") / "planning-ct"
    expected = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))
    actual = read_scan(directory).image
    assert actual.IsSameImageGeometryAs(expected, 1e-4)
    np.testing.assert_array_equal(get_array_view(actual), get_array_view(expected))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "missing"),
        (
            lambda path: path.with_name("other").write_bytes(path.read_bytes()[:-2] + b"\1\1"),
            "two slices have the same position",
        ),
        (lambda path: write_series(IMAGE, path.parent), "2 CT series"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "cannot be read"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "cut off"),
        (lambda path: path.write_bytes(b""), "damaged"),
    ],
)
def test_read_scan_incomplete_or_mixed_series_raises(tmp_path, damage, message):
    write_series(IMAGE, tmp_path)
    damage(next(tmp_path.glob("*-757.dcm")))  # the middle slice
    with pytest.raises(InputError, match=message):
        read_scan(tmp_path)
