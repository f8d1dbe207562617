"""Writing and reading the NIfTI images of a result directory."""

from collections.abc import Mapping
from pathlib import Path

import SimpleITK as sitk
from isal import igzip

from opentps_stfrue.errors import InputError, translate_read_errors
from opentps_stfrue.imaging.image_io import read_image, suppress_itk_output, write_image
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.results.record import DAMAGED_RESULT_REMEDY
from opentps_stfrue.runtime.parallel import map_in_threads

IMAGE_SUFFIX = ".nii.gz"


def write_images(directory: Path, scan: Scan, images: Mapping[str, sitk.Image]) -> None:
    """Write each of `images`, which lie on the grid of `scan`, as NAME.nii.gz in the voxel order of the scan's file."""

    def write_named_image(name: str) -> None:
        write_image(scan.to_stored_orientation(images[name]), directory / f"{name}{IMAGE_SUFFIX}")

    map_in_threads(write_named_image, images, max_thread_count=2)


def read_result_image(path: Path) -> sitk.Image:
    """Read a scalar image as 32-bit floats, in LPS voxel order."""
    if not path.is_file():
        raise InputError(f"{path}: the file is missing from the result. {DAMAGED_RESULT_REMEDY}")
    try:
        return read_image(path).image
    except InputError as error:
        raise InputError(f"{error} {DAMAGED_RESULT_REMEDY}") from error


def read_result_mask(path: Path) -> sitk.Image:
    """Read a mask as 8-bit zeros and ones, in LPS voxel order."""
    return read_result_image(path) > 0


def read_vector_image(path: Path) -> sitk.Image:
    """Read an image with three 32-bit floats in each voxel."""
    with translate_read_errors(path, "a vector image", DAMAGED_RESULT_REMEDY), suppress_itk_output():
        igzip.decompress(path.read_bytes())  # This verifies the checksum. ITK reads a missing end as zeros.
        image = sitk.ReadImage(str(path), sitk.sitkVectorFloat32)
        if image.GetNumberOfComponentsPerPixel() != 3:
            raise ValueError(f"a voxel has {image.GetNumberOfComponentsPerPixel()} values, and 3 were expected")
    return image
