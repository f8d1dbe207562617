"""Write an image as a derived CT series (DICOM PS3.3, A.3)."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from pydicom import uid

from opentps_stfrue.dicom.writers.base import create_dataset, create_sop_instance, create_uid
from opentps_stfrue.dicom.writers.image_plane import SeriesLabel, create_image_attributes
from opentps_stfrue.dicom.writers.study_context import DicomStudyContext
from opentps_stfrue.imaging.arrays import AIR_HU
from opentps_stfrue.imaging.grid import align_to_patient_axes, get_array_view


@dataclass(frozen=True)
class CtSeriesLabel(SeriesLabel):
    """The labels of a derived CT series."""

    image_type: str
    """The fourth value of ImageType, after DERIVED, SECONDARY and AXIAL."""
    derivation_description: str


def write_ct_series(
    image: sitk.Image, directory: Path, file_prefix: str, context: DicomStudyContext, label: CtSeriesLabel
) -> None:
    """Create `directory`, and write each slice of `image` in whole HU as `<file_prefix>.0001.dcm` and so on.

    The image is first aligned with the patient's axes, because OpenTPS reads no other orientation correctly.
    """
    image = align_to_patient_axes(image, AIR_HU)
    series_uid = create_uid()
    directory.mkdir(parents=True)
    for slice_index, slice_hu in enumerate(get_array_view(image)):
        instance_number = slice_index + 1
        dataset = create_sop_instance(
            uid.CTImageStorage, "CT", context.study_attributes, series_uid, label.series_number, instance_number
        )
        dataset.update(create_image_attributes(image, slice_index, context.frame_of_reference_uid, label))
        dataset.update(
            create_dataset(
                ImageType=["DERIVED", "SECONDARY", "AXIAL", label.image_type],
                DerivationDescription=label.derivation_description,
                PatientPosition=context.patient_position,
                Laterality="",
                KVP="",
                AcquisitionNumber="",
                PixelRepresentation=1,
                RescaleIntercept=0,
                RescaleSlope=1,
                RescaleType="HU",
                WindowCenter=40,
                WindowWidth=400,
                PixelData=np.rint(slice_hu).clip(-32768, 32767).astype("<i2").tobytes(),
            )
        )
        dataset.save_as(directory / f"{file_prefix}.{instance_number:04}.dcm", enforce_file_format=True)
