"""Decode the stored pixel values of a DICOM image, in any lossless transfer syntax."""

from collections.abc import Iterator

import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import iter_pixels

from opentps_stfrue.errors import InputError

_END_OF_IMAGE_MARKER = b"\xff\xd9"


def iterate_pixel_frames(dataset: Dataset, source: object) -> Iterator[np.ndarray]:
    """Validate the pixel data, and return an iterator over its frames, [row, column], before any rescaling."""
    transfer_syntax = dataset.file_meta.TransferSyntaxUID
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    if "PixelData" not in dataset:
        raise InputError(f"{source}: the file is cut off before its pixels. Copy or export the file again.")
    if not transfer_syntax.is_encapsulated:
        expected_byte_count = frame_count * (dataset.Rows * dataset.Columns * dataset.BitsAllocated // 8)
        if len(dataset.PixelData) > 1 + expected_byte_count:  # A value of odd length has one byte of padding.
            raise InputError(
                f"{source}: PixelData has {len(dataset.PixelData)} bytes, but the header states "
                f"{expected_byte_count}. Export the file again."
            )
    elif transfer_syntax != uid.RLELossless:
        for frame in generate_frames(dataset.PixelData, number_of_frames=frame_count):
            is_truncated = _END_OF_IMAGE_MARKER not in frame[-8:]
            if is_truncated or _read_encoded_shape(frame, transfer_syntax) != (dataset.Rows, dataset.Columns):
                raise InputError(
                    f"{source}: the compressed pixels are cut off or damaged. Copy or export the file again."
                )
    # pydicom's default JPEG-LS decoder raises no error for a damaged image.
    decoding_plugin = "pyjpegls" if transfer_syntax in uid.JPEGLSTransferSyntaxes else ""
    return iter_pixels(dataset, raw=True, decoding_plugin=decoding_plugin)


def _read_encoded_shape(frame: bytes, transfer_syntax: uid.UID) -> tuple[int, int]:
    """Read the rows and columns in a compressed frame's own header, for which a decoder would allocate memory."""
    import libjpeg
    import openjpeg

    codec = openjpeg if transfer_syntax in uid.JPEG2000TransferSyntaxes else libjpeg
    parameters = codec.get_parameters(frame)
    return parameters["rows"], parameters["columns"]
