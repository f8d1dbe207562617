"""Converting the images that OpenTPS's reader loads."""

import numpy as np
import pytest
import SimpleITK as sitk
from opentps.core.io.dicomIO import readDicomCT

import opentps_stfrue as stfrue
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.opentps_adapter.images import to_scan
from tests.builders.dicom_files import FRAME, write_series


def read_with_opentps(directory):
    return readDicomCT([str(path) for path in directory.iterdir()])


def test_to_scan_opentps_image_equals_read_ct(neck, tmp_path):
    opentps_ct = read_with_opentps(write_series(neck, tmp_path))
    plugin_ct = stfrue.read_ct(tmp_path)
    np.testing.assert_array_equal(plugin_ct.imageArray, opentps_ct.imageArray)
    np.testing.assert_allclose(plugin_ct.origin, opentps_ct.origin)
    np.testing.assert_array_equal(get_array_view(to_scan(opentps_ct).image), get_array_view(neck))
    assert to_scan(opentps_ct).frame_uid == FRAME


@pytest.mark.parametrize("orientation", ["RPI", "RAS"], ids=["feet first", "prone"])
def test_to_scan_feet_first_or_prone_opentps_image_raises(neck, tmp_path, orientation):
    opentps_ct = read_with_opentps(write_series(sitk.DICOMOrient(neck, orientation), tmp_path))
    assert not np.allclose(opentps_ct.origin, neck.GetOrigin())  # A defect of OpenTPS's reader.
    with pytest.raises(stfrue.InputError, match="misplaces"):
        to_scan(opentps_ct)
