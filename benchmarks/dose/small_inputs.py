"""Reduced copies of the public data, for the `small` runs. All cases share them, beside their work directories."""

import shutil
from pathlib import Path

import numpy as np
import pydicom

from opentps_stfrue.imaging.arrays import AIR_HU, find_bounding_box
from opentps_stfrue.imaging.grid import clip_image, create_image_like, crop_image, get_array_view, get_spacing_zyx
from opentps_stfrue.imaging.image_io import read_image, write_image
from tests import public_data

_PIXEL_BINNING = 4
_SLICE_STRIDES = {"pancreas": 1, "proton-head": 3}

_MAX_NECK_HU = 1500
_TARGET_RADIUS_MM = 18.0
_HALF_LENGTH_MM = 60.0


def prepare_dicom_dataset(name: str, work_directory: Path, small: bool) -> Path:
    """Return the directory of `pancreas` or `proton-head`. If `small`, its scans have voxels of 2 to 4 mm."""
    source = public_data.unpack_dataset(name)
    if not small:
        return source
    directory = work_directory.parent / "small-inputs" / name
    if not directory.exists():
        partial_directory = shutil.copytree(source, directory.with_suffix(".part"), dirs_exist_ok=True)
        for path in partial_directory.rglob("[1C]*.dcm"):
            _downsample_slice(path, _PIXEL_BINNING, _SLICE_STRIDES[name])
        partial_directory.rename(directory)
    return directory


def _downsample_slice(path: Path, binning: int, slice_stride: int) -> None:
    """Average blocks of `binning` × `binning` pixels in a DICOM file, or delete it if `slice_stride` skips it."""
    dataset = pydicom.dcmread(path)
    if dataset.InstanceNumber % slice_stride:
        path.unlink()
        return
    dataset.SliceThickness *= slice_stride
    pixels = dataset.pixel_array
    dataset.Rows //= binning
    dataset.Columns //= binning
    blocks = pixels.reshape(dataset.Rows, binning, dataset.Columns, binning)
    dataset.PixelData = np.rint(blocks.mean(axis=(1, 3))).astype(pixels.dtype).tobytes()
    spacing_mm = np.array(dataset.PixelSpacing, float)  # Between rows, and between columns.
    diagonal_mm = spacing_mm[::-1] @ np.array(dataset.ImageOrientationPatient, float).reshape(2, 3)
    origin_mm = np.array(dataset.ImagePositionPatient, float) + (binning - 1) / 2 * diagonal_mm
    dataset.ImagePositionPatient = origin_mm.round(5).tolist()
    dataset.PixelSpacing = (binning * spacing_mm).round(8).tolist()
    dataset.save_as(path)


def prepare_small_neck(work_directory: Path) -> Path:
    """Return the CT path of the test patient pt_299, cropped to 120 mm of slices, with two organs and a small target.

    The target is the part of PTV70 within 18 mm of its voxel that is nearest to its centroid. The dental metal is
    clipped to the density of bone, because it would shadow too much of so small a target for the fast engine.
    """
    directory = work_directory.parent / "small-inputs" / "head-neck" / "pt_299"
    ct_path = directory / "ct.nii.gz"
    if ct_path.exists():
        return ct_path
    source = public_data.unpack_dataset("head-neck") / "pt_299"
    ct = read_image(source / "ct.nii.gz").image
    masks = {
        name: get_array_view(read_image(source / "structures" / f"{name}.nii.gz").image) > 0
        for name in ("PTV70", "SpinalCord", "RightParotid")
    }
    spacing_mm = get_spacing_zyx(ct)
    points_mm = np.moveaxis(np.indices(masks["PTV70"].shape), 0, -1) * spacing_mm
    target_mm = points_mm[masks["PTV70"]]
    centre_mm = target_mm[np.linalg.norm(target_mm - target_mm.mean(axis=0), axis=1).argmin()]
    masks["PTV70"] &= np.linalg.norm(points_mm - centre_mm, axis=-1) < _TARGET_RADIUS_MM
    tissue = (get_array_view(ct) > -500) & (np.abs(points_mm[..., 0] - centre_mm[0]) < _HALF_LENGTH_MM)
    box = find_bounding_box(tissue, np.array([0, 20, 20]) / spacing_mm)
    (directory / "structures").mkdir(parents=True, exist_ok=True)
    for name, mask in masks.items():
        write_image(crop_image(create_image_like(mask, ct), box), directory / "structures" / f"{name}.nii.gz")
    write_image(clip_image(crop_image(ct, box), AIR_HU, _MAX_NECK_HU), ct_path)
    return ct_path
