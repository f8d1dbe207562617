"""Write a dose as an RT Dose (DICOM PS3.3, A.18)."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk
from pydicom import uid
from pydicom.valuerep import DSfloat

from opentps_stfrue.dicom.writers.base import create_dataset, create_sop_instance, create_uid, to_decimal_string
from opentps_stfrue.dicom.writers.image_plane import SeriesLabel, create_image_attributes
from opentps_stfrue.dicom.writers.study_context import DicomStudyContext
from opentps_stfrue.imaging.grid import align_to_patient_axes, get_array_view

_MAX_STORED_VALUE = 65_000
"""The pixel value of the maximum dose. It leaves a margin below 2¹⁶ for the rounding of DoseGridScaling."""


def write_rt_dose(image: sitk.Image, path: Path, context: DicomStudyContext, label: SeriesLabel) -> None:
    """Write `image`, in Gy(RBE) over all fractions, as the dose of the whole plan that `context` references."""
    image = align_to_patient_axes(image, 0)
    dose_gy = get_array_view(image)
    grid_scaling = DSfloat(f"{max(float(dose_gy.max()), 1e-6) / _MAX_STORED_VALUE:.6e}")
    plan_reference = create_dataset(
        ReferencedSOPClassUID=uid.RTIonPlanStorage, ReferencedSOPInstanceUID=context.plan_uid
    )
    dataset = create_sop_instance(
        uid.RTDoseStorage, "RTDOSE", context.study_attributes, create_uid(), label.series_number
    )
    dataset.update(create_image_attributes(image, 0, context.frame_of_reference_uid, label))
    dataset.update(
        create_dataset(
            OperatorsName="",
            NumberOfFrames=len(dose_gy),
            FrameIncrementPointer="GridFrameOffsetVector",
            GridFrameOffsetVector=[to_decimal_string(z * image.GetSpacing()[2]) for z in range(len(dose_gy))],
            DoseUnits="GY",
            DoseType="EFFECTIVE",
            DoseSummationType="PLAN",
            DoseComment=label.series_description,
            ReferencedRTPlanSequence=[plan_reference],
            DoseGridScaling=grid_scaling,
            PixelRepresentation=0,
            PixelData=b"".join(np.rint(frame / float(grid_scaling)).astype("<u2").tobytes() for frame in dose_gy),
        )
    )
    dataset.save_as(path, enforce_file_format=True)
