"""Reading NIfTI, MetaImage and NRRD files, and writing compressed NIfTI files."""

import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from isal import igzip

from opentps_stfrue.errors import InputError, translate_read_errors
from opentps_stfrue.imaging.grid import cast_to_int16_if_lossless, get_array_view, get_orientation, reorient_image
from opentps_stfrue.imaging.scan import Scan, require_finite, require_volume_size
from opentps_stfrue.runtime.temporary_directory import create_temporary_directory

_NIFTI_HEADER_BYTES = 352
_NIFTI_FLOAT_DATATYPES = ("16", "64")
_COPY_BUFFER_BYTES = 1 << 24
_STDERR_DESCRIPTOR = 2
_IMAGE_IO_BY_SUFFIX = {
    ".nii.gz": "NiftiImageIO",
    ".nii": "NiftiImageIO",
    ".mha": "MetaImageIO",
    ".mhd": "MetaImageIO",
    ".nrrd": "NrrdImageIO",
    ".nhdr": "NrrdImageIO",
}


def get_image_suffix(path: Path) -> str | None:
    """Return the lower-case suffix of a supported image file, such as ".nii.gz", or None for any other path."""
    return next((suffix for suffix in _IMAGE_IO_BY_SUFFIX if path.name.lower().endswith(suffix)), None)


def read_image_header(path: Path) -> sitk.ImageFileReader:
    """Return a reader that has read only the header of `path`, after validating that it describes a scalar volume."""
    suffix = get_image_suffix(path)
    if suffix is None:
        raise InputError(
            f"{path}: the file is not an image volume. Specify a directory of DICOM CT slices, or a file that ends in "
            f"{', '.join(_IMAGE_IO_BY_SUFFIX)}."
        )
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.SetImageIO(_IMAGE_IO_BY_SUFFIX[suffix])
    with translate_read_errors(path, "an image", "Export it again."), suppress_itk_output():
        reader.ReadImageInformation()
        require_volume_size(reader.GetSize(), path)
        component_count = reader.GetNumberOfComponents()
        if component_count != 1:
            raise InputError(f"{path}: the image has {component_count} values per voxel. Specify a scalar image.")
    return reader


def read_image(path: Path) -> Scan:
    """Read an image file as float32 in LPS orientation. Discard its metadata, which may identify the patient."""
    reader = read_image_header(path)
    with translate_read_errors(path, "an image", "Export it again."), suppress_itk_output():
        reader.SetOutputPixelType(sitk.sitkFloat32)
        image = _read_nifti(path, reader) if reader.GetImageIO() == "NiftiImageIO" else reader.Execute()
    for key in image.GetMetaDataKeys():
        image.EraseMetaData(key)
    return Scan(reorient_image(image), str(path), get_orientation(image))


def write_image(image: sitk.Image, path: Path) -> None:
    """Write `image` to `path`, which ends in ".nii.gz". Whole numbers are stored in 16 bits."""
    image = cast_to_int16_if_lossless(image)
    uncompressed_path = path.with_suffix("")
    with suppress(RuntimeError):  # ITK's error names no cause, and ITK misses some failures, so test the size instead.
        sitk.WriteImage(image, str(uncompressed_path))
    expected_bytes = _NIFTI_HEADER_BYTES + get_array_view(image).nbytes
    if not uncompressed_path.exists() or uncompressed_path.stat().st_size < expected_bytes:
        raise OSError(errno.ENOSPC, "No space left on device")
    # ITK's gzip and Python's are several times slower.
    with uncompressed_path.open("rb") as source, igzip.GzipFile(path, "wb", compresslevel=1, mtime=0) as target:
        shutil.copyfileobj(source, target, _COPY_BUFFER_BYTES)
    uncompressed_path.unlink()


def _read_nifti(path: Path, reader: sitk.ImageFileReader) -> sitk.Image:
    """Validate the content of `path`, and let ITK read a private copy of it.

    ITK takes the voxels of x.nii.gz from an x.nii in the same directory. It also reads NaN, and the missing end of a
    truncated file, as 0, which is water.
    """
    voxel_offset = int(float(reader.GetMetaData("vox_offset")))
    bytes_per_voxel = int(reader.GetMetaData("bitpix")) // 8
    expected_bytes = voxel_offset + int(np.prod(reader.GetSize())) * bytes_per_voxel
    with igzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        content = file.read(expected_bytes + 1)  # Reading beyond the end makes gzip verify its checksum.
    if len(content) < expected_bytes:
        raise InputError(f"{path}: the file ends before its last voxel. Copy or export it again.")
    if reader.GetMetaData("datatype") in _NIFTI_FLOAT_DATATYPES:
        byte_order = "<" if content[0] else ">"  # The header starts with its own size as a 32-bit integer.
        voxel_bytes = memoryview(content)[voxel_offset:expected_bytes]
        require_finite(np.frombuffer(voxel_bytes, f"{byte_order}f{bytes_per_voxel}"), path)
    with create_temporary_directory() as directory:
        copy_path = directory / "image.nii"
        copy_path.write_bytes(content)
        return sitk.ReadImage(str(copy_path), sitk.sitkFloat32)


@contextmanager
def suppress_itk_output() -> Iterator[None]:
    """Discard the process's stderr, to which ITK's readers print diagnostics in addition to raising an error."""
    sys.stderr.flush()
    original_stderr = os.dup(_STDERR_DESCRIPTOR)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), _STDERR_DESCRIPTOR)
        try:
            yield
        finally:
            os.dup2(original_stderr, _STDERR_DESCRIPTOR)
            os.close(original_stderr)
