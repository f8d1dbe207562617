"""Convert between SimpleITK images and OpenTPS images.

This is the only module in which arrays change axis order: this package's are [z, y, x], and OpenTPS's are [x, y, z].
An OpenTPS image has no direction matrix, so its axes must be the patient's. The DICOM data that it has no field for is
kept in attributes named `dicom*`, which OpenTPS saves with the patient:

    dicomTags: The DICOM attributes by keyword.
    dicomSlices: A point in each original slice, if the image was resampled from unevenly spaced slices.
    dicomNotes: What this package's reader did to the scan, as phrases for messages.
    dicomFault: The error message of this package's reader, if it rejected a series that OpenTPS loaded. The GUI can
        still display such an image, but `to_scan` raises the message as an `InputError`.
"""

import numpy as np
import SimpleITK as sitk
from opentps.core.data import SparseBeamlets
from opentps.core.data.images import CTImage, DoseImage, Image3D, ROIMask
from pydicom.uid import generate_uid
from scipy import sparse

from opentps_stfrue.dicom.readers.slice_spacing import is_evenly_spaced
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.arrays import AIR_HU
from opentps_stfrue.imaging.grid import align_to_patient_axes, get_array_view
from opentps_stfrue.imaging.scan import Scan, require_volume_size

_AXIAL_ORIENTATION = (1, 0, 0, 0, 1, 0)
_IMAGE_ATTRIBUTE_BY_KEYWORD = {
    "FrameOfReferenceUID": "frameOfReferenceUID",
    "SeriesInstanceUID": "seriesInstanceUID",
    "StudyInstanceUID": "studyInstanceUID",
    "PatientPosition": "patientPosition",
    "StudyDate": "studyDate",
    "StudyTime": "studyTime",
    "StudyID": "studyID",
    "AccessionNumber": "accessionNumber",
}
_PATIENT_ATTRIBUTE_BY_KEYWORD = {
    "PatientID": "id",
    "PatientName": "name",
    "PatientBirthDate": "birthDate",
    "PatientSex": "sex",
}


def to_sitk_image(image: Image3D) -> sitk.Image:
    """Convert an OpenTPS image to float32, or to uint8 if it is a mask."""
    values = np.asarray(image.imageArray)
    sitk_image = sitk.GetImageFromArray(np.ascontiguousarray(values.T, "u1" if values.dtype == bool else "f4"))
    sitk_image.SetOrigin(list(map(float, image.origin)))
    sitk_image.SetSpacing(list(map(float, image.spacing)))
    return sitk_image


def to_scan(ct: Image3D) -> Scan:
    """Convert an OpenTPS image to a `Scan`. Raise an `InputError` if OpenTPS's DICOM reader got its geometry wrong."""
    source = f'image "{getattr(ct, "name", type(ct).__name__)}"'
    if not isinstance(ct, Image3D) or ct.imageArray is None:
        raise InputError(f"{source}: not a CT image with voxels. Pass a CTImage, or a path.")
    require_volume_size(np.shape(ct.imageArray), source)
    _require_correct_geometry(ct, source)
    return Scan(
        image=to_sitk_image(ct),
        source=source,
        stored_orientation="LPS",
        tags=_collect_dicom_tags(ct),
        instance_uids=frozenset(map(str, getattr(ct, "sopInstanceUIDs", None) or ())),
        slice_positions_mm=getattr(ct, "dicomSlices", None),
        processing_notes=getattr(ct, "dicomNotes", ()),
    )


def overwrite_ct_from_scan(ct: CTImage, scan: Scan) -> None:
    """Replace the voxels, geometry and DICOM metadata of `ct` by those of `scan`."""
    arguments = _create_image_arguments(scan.image, ct.name, AIR_HU)
    ct.imageArray = arguments["imageArray"]
    ct.origin = arguments["origin"]
    ct.spacing = arguments["spacing"]
    ct.imageOrientationPatient = list(_AXIAL_ORIENTATION)
    ct.sliceLocation = ct.origin[2] + ct.spacing[2] * np.arange(ct.gridSize[2])
    attach_scan_metadata(ct, scan)


def attach_scan_metadata(ct: CTImage, scan: Scan) -> None:
    """Store the DICOM metadata of `scan` on `ct`, from which `to_scan` restores it."""
    ct.dicomTags = scan.tags
    ct.dicomSlices = scan.slice_positions_mm
    ct.dicomNotes = scan.processing_notes
    ct.sopInstanceUIDs = ct.sopInstanceUIDs or sorted(scan.instance_uids)


def to_ct_image(image: sitk.Image, name: str, frame_of_reference_uid: str = "") -> CTImage:
    """Convert an image in HU. An oblique one is resampled along the patient's axes, and padded with air."""
    ct = CTImage(**_create_image_arguments(image, name, AIR_HU), frameOfReferenceUID=frame_of_reference_uid)
    ct.imageOrientationPatient = list(_AXIAL_ORIENTATION)
    return ct


def to_image_3d(image: sitk.Image, name: str, fill_value: float) -> Image3D:
    """Convert any image. An oblique one is resampled along the patient's axes, and padded with `fill_value`."""
    return Image3D(**_create_image_arguments(image, name, fill_value))


def to_dose_image(image: sitk.Image, name: str) -> DoseImage:
    return DoseImage(**_create_image_arguments(image, name, 0))


def to_roi_mask(image: sitk.Image, name: str) -> ROIMask:
    return ROIMask(**_create_image_arguments(image, name, 0, bool))


def compute_beamlet_row_indices(region: np.ndarray) -> np.ndarray:
    """Return the row of each voxel of the [z, y, x] mask `region` in a beamlet matrix of OpenTPS.

    That matrix has the dose of one spot in each column, and a row for each voxel of the grid. From row to row, x varies
    fastest and z slowest. The x and y indices descend, and the z index ascends.
    """
    return np.arange(region.size, dtype="i4").reshape(region.shape)[:, ::-1, ::-1][region]


def to_sparse_beamlets(matrix: sparse.csc_array, region: np.ndarray, grid: sitk.Image) -> SparseBeamlets:
    """Convert a dose-influence matrix, with a row for each voxel of the mask `region` on `grid`."""
    csc_arrays = (matrix.data, compute_beamlet_row_indices(region)[matrix.indices], matrix.indptr)
    beamlets = SparseBeamlets()
    beamlets.setUnitaryBeamlets(sparse.csc_matrix(csc_arrays, shape=(region.size, matrix.shape[1])))
    beamlets.doseOrigin = grid.GetOrigin()
    beamlets.doseSpacing = grid.GetSpacing()
    beamlets.doseGridSize = grid.GetSize()
    return beamlets


def _collect_dicom_tags(ct: Image3D) -> dict[str, str]:
    """Return the DICOM attributes of `ct`. Those from its files take precedence, except for the frame of reference."""
    tags = {keyword: str(getattr(ct, name, None) or "") for keyword, name in _IMAGE_ATTRIBUTE_BY_KEYWORD.items()}
    for keyword, name in _PATIENT_ATTRIBUTE_BY_KEYWORD.items():
        tags[keyword] = str(getattr(ct.patient, name, None) or "")
    file_tags = getattr(ct, "dicomTags", {})
    return tags | {keyword: value for keyword, value in file_tags.items() if keyword != "FrameOfReferenceUID"}


def _require_correct_geometry(ct: Image3D, source: str) -> None:
    remedy = "Pass the scan's directory to the stfrue command, or load it with opentps_stfrue.read_ct."
    if read_error := getattr(ct, "dicomFault", None):  # Set by `loader_patches`.
        raise InputError(read_error)
    if _has_unsupported_orientation(ct):
        raise InputError(
            f"{source}: the scan is feet-first, prone or oblique, and OpenTPS's reader misplaces such scans. {remedy}"
        )
    # OpenTPS's `copy` and its registration drop the orientation, and keep the mirrored voxels.
    if not hasattr(ct, "imageOrientationPatient") and ct.patient:
        for other_ct in filter(_has_unsupported_orientation, ct.patient.getPatientDataOfType(CTImage)):
            raise InputError(
                f'{source}: the image states no orientation, and may come from "{other_ct.name}", which OpenTPS\'s '
                f"reader misplaced. {remedy}"
            )
    locations_mm = getattr(ct, "sliceLocation", None)
    if locations_mm is not None and len(locations_mm) > 1 and not is_evenly_spaced(np.array(locations_mm)):
        raise InputError(
            f"{source}: slices are missing, duplicated or unevenly spaced, which OpenTPS's reader ignores. {remedy}"
        )


def _has_unsupported_orientation(ct: Image3D) -> bool:
    direction_cosines = np.array(getattr(ct, "imageOrientationPatient", None) or _AXIAL_ORIENTATION, float)
    return bool(np.any(ct.angles) or not np.allclose(direction_cosines, _AXIAL_ORIENTATION, atol=1e-3))


def _create_image_arguments(
    image: sitk.Image, name: str, fill_value: float, dtype: type = np.float32
) -> dict[str, object]:
    """Return the constructor arguments that all OpenTPS images share."""
    image = align_to_patient_axes(image, fill_value)
    return {
        "name": str(name),  # A saved patient must not hold an enum of this package.
        "imageArray": get_array_view(image).T.astype(dtype),
        "origin": image.GetOrigin(),
        "spacing": image.GetSpacing(),
        "seriesInstanceUID": generate_uid(None),
    }
