"""Create the attributes that a CT image and an RT Dose share: labels, geometry and pixel format."""

from dataclasses import dataclass

import SimpleITK as sitk
from pydicom import Dataset

from opentps_stfrue.dicom.writers.base import create_dataset, to_decimal_string


@dataclass(frozen=True)
class SeriesLabel:
    """The attributes by which a planning system presents a series to its user."""

    series_number: int
    series_description: str
    """At most 64 characters."""
    image_comments: str


def create_image_attributes(
    image: sitk.Image, slice_index: int, frame_of_reference_uid: str, label: SeriesLabel
) -> Dataset:
    """Describe one slice of `image` in 16-bit pixels. The axes of `image` must be the patient's axes."""
    position_mm = image.TransformIndexToPhysicalPoint((0, 0, slice_index))
    return create_dataset(
        SeriesDescription=label.series_description,
        ImageComments=label.image_comments,
        FrameOfReferenceUID=frame_of_reference_uid,
        PositionReferenceIndicator="",
        ImagePositionPatient=list(map(to_decimal_string, position_mm)),
        ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
        PixelSpacing=list(map(to_decimal_string, image.GetSpacing()[1::-1])),
        SliceThickness=to_decimal_string(image.GetSpacing()[2]),
        Rows=image.GetHeight(),
        Columns=image.GetWidth(),
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        BitsAllocated=16,
        BitsStored=16,
        HighBit=15,
    )
