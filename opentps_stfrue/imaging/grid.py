"""Conversions between SimpleITK images, arrays, indices and points, and changes of an image's grid.

A grid is the geometry of an image: its size, origin, spacing and direction. A parameter named `grid` is an image whose
voxel values are not used. A mask is a uint8 image of zeros and ones. Arrays and indices are [z, y, x], and points are
(x, y, z) in mm in patient coordinates.
"""

import itertools

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.imaging.arrays import Box, compute_block_shape, find_bounding_box


class _ImageBuffer:
    """Exposes an image's memory to NumPy, and keeps the image alive for as long as an array refers to it."""

    def __init__(self, image: sitk.Image) -> None:
        self.image = image
        self.view = sitk.GetArrayViewFromImage(image)
        self.__array_interface__ = self.view.__array_interface__


def get_array_view(image: sitk.Image) -> np.ndarray:
    """Return the voxels of `image` as a read-only array, without copying them."""
    return np.asarray(_ImageBuffer(image))


def get_mask_array(mask: sitk.Image) -> np.ndarray:
    """Return the voxels of `mask` as a read-only boolean array, without copying them."""
    return get_array_view(mask).view(bool)


def create_image_like(array: np.ndarray, grid: sitk.Image) -> sitk.Image:
    """Copy `array` to an image on `grid`. A boolean array becomes a mask, and any other a float32 image."""
    image = sitk.GetImageFromArray(array.view(np.uint8) if array.dtype == bool else array.astype("f4", copy=False))
    image.CopyInformation(grid)
    return image


def get_geometry(image: sitk.Image) -> tuple[object, ...]:
    """Return the size, origin, spacing and direction of `image`, for a comparison or a cache key."""
    return image.GetSize(), image.GetOrigin(), image.GetSpacing(), image.GetDirection()


def get_image_content(image: sitk.Image) -> tuple[object, ...]:
    """Return the geometry and the voxels of `image`, for a cache key."""
    return get_geometry(image), get_array_view(image)


def get_shape_zyx(image: sitk.Image) -> np.ndarray:
    """Return the number of voxels along each array axis."""
    return np.array(image.GetSize()[::-1])


def get_spacing_zyx(image: sitk.Image) -> np.ndarray:
    """Return the voxel size in mm along each array axis."""
    return np.array(image.GetSpacing()[::-1])


def get_voxel_volume_cc(image: sitk.Image) -> float:
    """Return the volume of one voxel in cm³."""
    return float(np.prod(image.GetSpacing())) / 1000


def points_to_indices(image: sitk.Image, points_mm: np.ndarray) -> np.ndarray:
    """Convert (x, y, z) points along the last axis to continuous [z, y, x] indices of `image`."""
    return ((points_mm - np.array(image.GetOrigin())) @ np.linalg.inv(_get_index_to_mm_matrix(image)).T)[..., ::-1]


def indices_to_points(image: sitk.Image, index_zyx: np.ndarray) -> np.ndarray:
    """Convert continuous [z, y, x] indices of `image` along the last axis to (x, y, z) points in mm."""
    return index_zyx[..., ::-1] @ _get_index_to_mm_matrix(image).T + np.array(image.GetOrigin())


def _get_index_to_mm_matrix(image: sitk.Image) -> np.ndarray:
    return np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()


def get_corner_points_mm(image: sitk.Image) -> np.ndarray:
    """Return the centres of the eight corner voxels, as an 8 × 3 array."""
    index_ranges = [(0, size - 1) for size in image.GetSize()[::-1]]
    return indices_to_points(image, np.array(list(itertools.product(*index_ranges))))


def crop_image(image: sitk.Image, box: Box) -> sitk.Image:
    """Return the part of `image` in `box`, at its original position."""
    return image[box[::-1]]


def crop_to_mask(image: sitk.Image, mask: sitk.Image) -> sitk.Image | None:
    """Crop `image` to the bounding box of `mask` with a margin of one voxel. Return None if `mask` is empty."""
    mask_array = get_mask_array(mask)
    return crop_image(image, find_bounding_box(mask_array, 1)) if mask_array.any() else None


def fill_outside_mask(image: sitk.Image, mask: sitk.Image, value: float) -> sitk.Image:
    """Return a copy of `image` in which the voxels outside `mask` have `value`."""
    return sitk.Mask(image, mask, value)


def clip_image(image: sitk.Image, low: float, high: float | None = None) -> sitk.Image:
    """Limit the values of `image` to the range from `low` to `high`, five times faster than ITK's `Clamp`."""
    return create_image_like(get_array_view(image).clip(low, high), image)


def cast_to_int16_if_lossless(image: sitk.Image) -> sitk.Image:
    """Convert a float32 image to int16 if that changes no value. Return any other image unchanged."""
    if image.GetPixelID() != sitk.sitkFloat32:
        return image
    int16_image = sitk.Cast(image, sitk.sitkInt16)
    return int16_image if np.array_equal(get_array_view(int16_image), get_array_view(image)) else image


def resample_image(
    image: sitk.Image, grid: sitk.Image, fill_value: float | None = 0.0, transform: sitk.Transform | None = None
) -> sitk.Image:
    """Resample `image` to `grid`: a mask by nearest neighbour, and any other image linearly.

    Args:
        image: The image to resample.
        grid: The grid of the result.
        fill_value: The value outside `image`. None repeats the nearest voxel at its edge.
        transform: Maps points of `grid` to points of `image`. The default is the identity.
    """
    interpolator = sitk.sitkNearestNeighbor if image.GetPixelID() == sitk.sitkUInt8 else sitk.sitkLinear
    repeats_edge = fill_value is None
    return sitk.Resample(
        image, grid, transform or sitk.Transform(), interpolator, fill_value or 0.0, image.GetPixelID(), repeats_edge
    )


def downsample_image(image: sitk.Image, max_spacing_mm: float) -> sitk.Image:
    """Average the largest blocks of whole voxels that fit in `max_spacing_mm`. A mask becomes volume fractions."""
    size = np.array(image.GetSize())
    factors = compute_block_shape(image.GetSize(), np.array(image.GetSpacing()), max_spacing_mm)
    padding = -size % factors
    if padding.any():
        image = sitk.ZeroFluxNeumannPad(image, [0, 0, 0], padding.tolist())
    return sitk.BinShrink(sitk.Cast(image, sitk.sitkFloat32), factors.tolist())


def upsample_image(image: sitk.Image, max_spacing_mm: float) -> sitk.Image:
    """Split each voxel into equal voxels of at most `max_spacing_mm`, which keep its value."""
    factors = np.ceil(np.array(image.GetSpacing()) / max_spacing_mm - 1e-3).astype(int)
    return sitk.Expand(image, factors.tolist(), sitk.sitkNearestNeighbor)


def get_orientation(image: sitk.Image) -> str:
    """Return the patient directions in which the x, y and z indices increase, as a code such as "LPS"."""
    return sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(image.GetDirection())


def reorient_image(image: sitk.Image, code: str = "LPS") -> sitk.Image:
    """Permute and flip the axes to the orientation `code`, without interpolation.

    All calculations use LPS, in which slices are axial.
    """
    return image if get_orientation(image) == code else sitk.DICOMOrient(image, code)


def align_to_patient_axes(image: sitk.Image, fill_value: float) -> sitk.Image:
    """Return `image` with the identity direction, which OpenTPS requires. Only an oblique image is interpolated."""
    image = reorient_image(image)
    if np.allclose(image.GetDirection(), np.eye(3).ravel(), atol=1e-4):
        return image
    corners_mm = get_corner_points_mm(image)
    size = np.ceil(np.ptp(corners_mm, axis=0) / image.GetSpacing()).astype(int) + 1
    grid = sitk.Image(size.tolist(), sitk.sitkUInt8)
    grid.SetSpacing(image.GetSpacing())
    grid.SetOrigin(corners_mm.min(axis=0).tolist())
    return resample_image(image, grid, fill_value)
