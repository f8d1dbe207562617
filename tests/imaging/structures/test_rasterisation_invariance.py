"""Rasterisation does not depend on the order in which a structure is stored."""

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from opentps_stfrue.imaging.grid import get_mask_array
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.imaging.structures.rasterisation import ContourSet, RoiContours, read_mask_directory
from tests.builders.dicom_files import FRAME, create_circle
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates

CT = Scan(create_centred_image(np.zeros((21, 100, 100)), (1, 1, 2)), "ct", tags={"FrameOfReferenceUID": FRAME})


def test_read_mask_directory_other_orientation_gives_same_mask(tmp_path):
    x, y, z = get_voxel_coordinates(CT.image)
    mask = create_painted_image(CT.image, ((x > 10) & (y < -5) & (z > 3), 255), background=0)
    sitk.WriteImage(sitk.DICOMOrient(mask, "RAI"), tmp_path / "Left.Eye.nii.gz")
    structure = read_mask_directory(tmp_path).rasterise_structures(CT).get_structure("Left.Eye")
    np.testing.assert_array_equal(get_mask_array(structure.to_image(CT.image)), get_mask_array(mask > 0))
    assert not structure.extends_beyond_image


@given(st.randoms(), st.sampled_from([(0, 1, 2), (2, 0, 1), (1, 2, 0)]))
def test_rasterise_structures_any_contour_order_gives_same_structure(random, axes):
    """On a grid of cubic voxels, sagittal and coronal contours also give the same structure."""
    ct = Scan(create_centred_image(np.zeros((30, 30, 30))), "ct")
    polygons = [create_circle(radius_mm, z, (3.1, -1.3)) for z in (-3, -1, 1, 7) for radius_mm in (17, 6 + z / 2)]
    shuffled_polygons = [
        np.roll(polygon[:: random.choice([1, -1])], random.randrange(90), axis=0)[:, axes] for polygon in polygons
    ]
    random.shuffle(shuffled_polygons)
    first, second = (
        ContourSet("", [RoiContours("a", geometry)]).rasterise_structures(ct).get_structure("a")
        for geometry in (polygons, shuffled_polygons)
    )
    assert second.voxel_count == pytest.approx(first.voxel_count)
    expected = get_mask_array(first.to_image(ct.image)).T.transpose(axes).T
    np.testing.assert_array_equal(get_mask_array(second.to_image(ct.image)), expected)
    np.testing.assert_allclose(
        second.sample_indices.mean(axis=0)[::-1], first.sample_indices.mean(axis=0)[::-1][list(axes)], atol=0.01
    )
