"""Images for tests, built without the code under test."""

import gzip

import numpy as np
import SimpleITK as sitk


def create_centred_image(array, spacing_xyz=(2.0, 2.0, 2.0)):
    image = sitk.GetImageFromArray(np.asarray(array, "f4"))
    image.SetSpacing(list(map(float, spacing_xyz)))
    image.SetOrigin((-(np.array(image.GetSize()) - 1) * spacing_xyz / 2).tolist())
    return image


def get_voxel_coordinates(image):
    """Return the x, y and z coordinates of each voxel of an axis-aligned image."""
    geometry = zip(image.GetOrigin(), image.GetSpacing(), image.GetSize(), strict=True)
    axes = [origin_mm + spacing_mm * np.arange(size) for origin_mm, spacing_mm, size in geometry]
    return np.meshgrid(*axes[::-1], indexing="ij")[::-1]


def create_painted_image(grid, *layers, background=-1000.0):
    """Create an image on `grid` from pairs of a mask and its value. A later layer covers an earlier one."""
    hu = np.full(grid.GetSize()[::-1], background, "f4")
    for mask, value in layers:
        hu[mask] = value
    image = sitk.GetImageFromArray(hu)
    image.CopyInformation(grid)
    return image


def read_uncompressed_bytes(path):
    """Return the content of a file. Equal content can have different gzip streams."""
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
