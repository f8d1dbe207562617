"""DICOM files for tests, built from the standard without the code under test."""

import numpy as np
import SimpleITK as sitk
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

FRAME = "1.2.3.1"
OTHER_FRAME = "1.2.3.2"


def create_dataset(**elements):
    dataset = Dataset()
    dataset.update(elements)
    return dataset


def write_dataset(path, sop_class, **elements):
    dataset = create_dataset(SOPClassUID=sop_class, SOPInstanceUID=uid.generate_uid(), **elements)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    dataset.save_as(path, enforce_file_format=True)
    return path


def format_decimal_strings(values):
    return [f"{value:.8f}" for value in np.ravel(values)]


def create_pixel_attributes(array):
    bits = {"BitsAllocated": 16, "BitsStored": 16, "HighBit": 15, "PixelRepresentation": 0, "SamplesPerPixel": 1}
    shape = {"Rows": array.shape[-2], "Columns": array.shape[-1], "PhotometricInterpretation": "MONOCHROME2"}
    return bits | shape | {"PixelData": np.rint(array).astype("<u2").tobytes()}


def write_series(image, directory, frame=FRAME, **elements):
    directory.mkdir(exist_ok=True)
    series, direction = uid.generate_uid(), np.reshape(image.GetDirection(), (3, 3))
    for z, hu in enumerate(sitk.GetArrayFromImage(image)):
        tags = {
            "Modality": "CT",
            "PatientName": "Secret^Name",
            "PatientID": "1",
            "StudyInstanceUID": "1.2.3.9",
            "SeriesInstanceUID": series,
            "FrameOfReferenceUID": frame,
            "PatientPosition": "HFS",
            "ImagePositionPatient": format_decimal_strings(image.TransformIndexToPhysicalPoint((0, 0, z))),
            "ImageOrientationPatient": format_decimal_strings(direction.T[:2]),
            "PixelSpacing": format_decimal_strings(image.GetSpacing()[1::-1]),
            "RescaleSlope": 1,
            "RescaleIntercept": -1024,
        }
        write_dataset(
            directory / f"{series[-6:]}-{z * 7919 % 1000:03}.dcm",
            uid.CTImageStorage,
            **tags | elements,
            **create_pixel_attributes(hu + 1024),
        )
    return directory


def create_circle(radius, z, centre=(0, 0)):
    angle = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    return np.column_stack([centre[0] + radius * np.cos(angle), centre[1] + radius * np.sin(angle), angle * 0 + z])


def create_rectangle(x, y, z):
    return np.array([(x[0], y[0], z), (x[1], y[0], z), (x[1], y[1], z), (x[0], y[1], z)], float)


def create_override_attributes(kind="", **properties):
    """The attributes of an RT ROI Observation."""
    stated = [
        create_dataset(ROIPhysicalProperty=name, ROIPhysicalPropertyValue=value) for name, value in properties.items()
    ]
    return {"RTROIInterpretedType": kind, "ROIPhysicalPropertiesSequence": stated}


def write_rtstruct(path, structures, frame=FRAME, observed=None, **observation):
    """`structures` maps names to polygons, or lists such pairs. `observed` has attributes for some of the names."""
    numbered = list(enumerate(structures.items() if isinstance(structures, dict) else structures, start=1))

    def contour(points):
        return create_dataset(
            ContourGeometricType="CLOSED_PLANAR",
            NumberOfContourPoints=len(points),
            ContourData=format_decimal_strings(points),
        )

    return write_dataset(
        path,
        uid.RTStructureSetStorage,
        SeriesInstanceUID=uid.generate_uid(),
        StructureSetROISequence=[
            create_dataset(ROINumber=n, ROIName=name, ReferencedFrameOfReferenceUID=frame) for n, (name, _) in numbered
        ],
        ROIContourSequence=[
            create_dataset(
                ReferencedROINumber=n, ROIDisplayColor=[0, 0, 0], ContourSequence=list(map(contour, polygons))
            )
            for n, (_, polygons) in numbered
        ],
        RTROIObservationsSequence=[
            create_dataset(ReferencedROINumber=n, **(observed or {}).get(name, observation))
            for n, (name, _) in numbered
        ],
    )


def write_reg(path, fixed_frame, moving_frame, moving_to_fixed):
    def entry(frame, matrix):
        matrices = [create_dataset(FrameOfReferenceTransformationMatrix=format_decimal_strings(matrix))]
        return create_dataset(
            FrameOfReferenceUID=frame, MatrixRegistrationSequence=[create_dataset(MatrixSequence=matrices)]
        )

    entries = [entry(fixed_frame, np.eye(4)), entry(moving_frame, moving_to_fixed)]
    return write_dataset(
        path, uid.SpatialRegistrationStorage, FrameOfReferenceUID=fixed_frame, RegistrationSequence=entries
    )


def write_rtdose(path, dose, frame=FRAME, descending=False, **elements):
    gy, step = sitk.GetArrayFromImage(dose), -1 if descending else 1
    tags = {
        "FrameOfReferenceUID": frame,
        "DoseUnits": "GY",
        "DoseType": "EFFECTIVE",
        "DoseSummationType": "PLAN",
        "DoseGridScaling": 0.002,
        "NumberOfFrames": len(gy),
        "GridFrameOffsetVector": format_decimal_strings(step * dose.GetSpacing()[2] * np.arange(len(gy))),
        "ImagePositionPatient": format_decimal_strings(
            dose.TransformIndexToPhysicalPoint((0, 0, len(gy) - 1 if descending else 0))
        ),
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": format_decimal_strings(dose.GetSpacing()[1::-1]),
    }
    return write_dataset(path, uid.RTDoseStorage, **tags | elements, **create_pixel_attributes(gy[::step] / 0.002))
