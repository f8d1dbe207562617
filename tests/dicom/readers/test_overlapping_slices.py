"""Series whose zones overlap. HU rises linearly with z, so interpolation is exact."""

import numpy as np
import pytest
from pydicom import uid

from opentps_stfrue.dicom.readers.ct_series import read_scan
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import get_array_view
from tests.builders.dicom_files import FRAME, create_pixel_attributes, format_decimal_strings, write_dataset
from tests.builders.images import get_voxel_coordinates


def write_zones(directory, *zones):
    """Each zone is its first z, spacing, slice count and AcquisitionNumber. Zones differ by 1 HU in one pixel."""
    instance_number = 0
    for zone_index, (first_mm, spacing_mm, count, acquisition) in enumerate(zones):
        for z_mm in first_mm + spacing_mm * np.arange(count):
            instance_number += 1
            stored_values = np.full((4, 4), 1024 + 20 * z_mm)
            stored_values[0, 0] = zone_index
            write_dataset(
                directory / f"{instance_number}.dcm",
                uid.CTImageStorage,
                SeriesInstanceUID="1.2.3",
                FrameOfReferenceUID=FRAME,
                InstanceNumber=instance_number,
                AcquisitionNumber=acquisition,
                SliceThickness=spacing_mm,
                ImagePositionPatient=format_decimal_strings([0, 0, z_mm]),
                ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
                PixelSpacing=[1, 1],
                RescaleSlope=1,
                RescaleIntercept=-1024,
                **create_pixel_attributes(stored_values),
            )
    return directory


@pytest.mark.parametrize(
    "zones",
    [
        [(0, 1.25, 4, None), (2.3, 2.5, 15, None)],
        [(0, 2.5, 8, 1), (12.5, 1.25, 12, 2)],
        [(0, 2.5, 10, 1), (17.5, 2.5, 10, 2)],
        [(0, 2.5, 10, None), (17.7, 2.5, 10, None)],
        [(0, 5, 12, 1), (20.2, 0.625, 8, 2)],
        [(0, 1, 8, 1), (6.5, 3, 6, 2), (20.2, 1, 8, 1)],
    ],
    ids=["offset", "shared planes", "one thickness", "equal tags", "fine inside coarse", "coarse between fine"],
)
def test_read_scan_overlapping_zones_are_resampled(tmp_path, zones):
    scan = read_scan(write_zones(tmp_path, *zones))
    z_mm = get_voxel_coordinates(scan.image)[2][:, 1, 1]
    last_mm = max(first_mm + spacing_mm * (count - 1) for first_mm, spacing_mm, count, _ in zones)
    np.testing.assert_allclose(z_mm[[0, -1]], [0, last_mm], atol=1e-6)
    np.testing.assert_allclose(get_array_view(scan.image)[:, 1, 1], 20 * z_mm, atol=2.5)
    assert "overlapping zones" in scan.processing_notes[-1]


@pytest.mark.parametrize(
    ("zones", "message"),
    [
        ([(0, 2.5, 10, 1), (0, 2.5, 10, 2)], "have the same position"),
        ([(0, 2.5, 10, 1), (0.2, 2.5, 10, 2)], "nearly meet|slices are missing"),
        ([(0, 1.25, 8, 1), (18, 2.5, 10, 2)], "slices are missing"),
    ],
    ids=["two phases", "two offset phases", "gap between zones"],
)
def test_read_scan_repeated_or_separated_zones_raises(tmp_path, zones, message):
    with pytest.raises(InputError, match=message):
        read_scan(write_zones(tmp_path, *zones))
