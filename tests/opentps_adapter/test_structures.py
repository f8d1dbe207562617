"""Converting the structures that OpenTPS's reader loads."""

import numpy as np
import pydicom
import pytest
from opentps.core.io.dicomIO import readDicomStruct

import opentps_stfrue as stfrue
from opentps_stfrue.opentps_adapter.images import to_ct_image
from opentps_stfrue.opentps_adapter.structures import to_contour_set
from tests.builders.dicom_files import create_circle, create_dataset, write_rtstruct


def test_read_structures_opentps_object_equals_file(neck, tmp_path):
    path = write_rtstruct(tmp_path / "rs.dcm", {"rod": [create_circle(15, z, (9, 3)) for z in (1, 3, 5)]})
    ct = to_ct_image(neck, "ct")
    masks = [stfrue.read_structures(source, ct)["rod"].imageArray for source in (path, readDicomStruct(str(path)))]
    assert masks[0].any()
    np.testing.assert_array_equal(*masks)


def test_to_contour_set_polygons_shared_with_empty_roi_raises(tmp_path):
    path = write_rtstruct(tmp_path / "rs.dcm", {"CTV": [create_circle(9, 1)]})
    dataset = pydicom.dcmread(path)
    dataset.StructureSetROISequence.append(
        create_dataset(ROINumber=2, ROIName="Cord", ReferencedFrameOfReferenceUID="1")
    )
    dataset.save_as(path)
    structures = readDicomStruct(str(path))
    assert structures.contours[1].polygonMesh  # A defect of OpenTPS's reader.
    with pytest.raises(stfrue.InputError, match="the same contours"):
        to_contour_set(structures)
