"""Reading an RT Structure Set and rasterising it, against analytic volumes."""

from dataclasses import replace

import numpy as np
import pytest

from opentps_stfrue.dicom.readers.rt_structure_set import read_structure_set
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import get_mask_array, get_voxel_volume_cc
from opentps_stfrue.imaging.scan import Scan
from tests.builders.dicom_files import FRAME, OTHER_FRAME, create_circle, create_rectangle, write_rtstruct
from tests.builders.images import create_centred_image, get_voxel_coordinates

KEYHOLE = [(0, 0), (9, 0), (9, 9), (0, 9), (0, 3), (3, 3), (3, 6), (6, 6), (6, 3), (0, 3)]
CT = Scan(create_centred_image(np.zeros((21, 100, 100)), (1, 1, 2)), "ct", tags={"FrameOfReferenceUID": FRAME})


def rasterise_via_file(tmp_path, structures, **options):
    return read_structure_set(write_rtstruct(tmp_path / "rs.dcm", structures, **options)).rasterise_structures(CT)


def compute_volume_cc(structure, ct=CT):
    return (structure.voxel_count + structure.outside_voxel_count) * get_voxel_volume_cc(ct.image)


def create_box(x, y, z_positions_mm):
    return [create_rectangle(x, y, z) for z in z_positions_mm]


def test_structure_set_tube_with_gap_has_analytic_volume_and_centre(tmp_path):
    z_positions_mm = (-10, -8, -6, 6, 8, 10)
    tube = rasterise_via_file(
        tmp_path, {"tube": [create_circle(radius_mm, z, (7, -4)) for z in z_positions_mm for radius_mm in (20, 10)]}
    ).get_structure("TUBE")
    assert tube.mask.sum() * get_voxel_volume_cc(CT.image) == pytest.approx(
        np.pi * (20**2 - 10**2) * 12 / 1000, rel=0.01
    )
    centre = [axis[get_mask_array(tube.to_image(CT.image))].mean() for axis in get_voxel_coordinates(CT.image)]
    np.testing.assert_allclose(centre, (7, -4, 0), atol=0.1)


def test_structure_set_sparse_contours_leave_no_gaps(tmp_path):
    rod = rasterise_via_file(tmp_path, {"rod": [create_circle(15, z) for z in (-12, -6, 0, 6, 12)]}).get_structure(
        "rod"
    )
    assert rod.mask.sum() * get_voxel_volume_cc(CT.image) == pytest.approx(np.pi * 15**2 * 30 / 1000, rel=0.02)


def test_structure_set_tiny_empty_and_protruding_rois_are_distinguished(tmp_path):
    structure_set = rasterise_via_file(
        tmp_path, {"tiny": [create_circle(0.2, 0)], "empty": [], "long": [create_circle(5, z) for z in range(0, 30, 2)]}
    )
    summary = [(structure.mask.any(), structure.extends_beyond_image) for structure in structure_set.structures]
    assert summary == [(True, False), (False, False), (True, True)]


def test_structure_set_other_frame_of_reference_raises(tmp_path):
    with pytest.raises(InputError, match="frame of reference"):
        rasterise_via_file(tmp_path, {"a": [create_circle(5, 0)]}, frame=OTHER_FRAME)


@pytest.mark.parametrize(
    ("polygons", "expected_mm3"),
    [
        (create_box((0.2, 0.5), (0.1, 0.3), [0]), 0.3 * 0.2 * 2),
        (create_box((-3.3, 7.1), (0.3, 5), (-3, -1, 1)), 10.4 * 4.7 * 6),
        (create_box((0, 9), (0, 9), np.arange(0, 5, 0.5)), 81 * 5),
        (create_box((0, 9), (0, 9), (-10, 10)), 81 * 4),
        (create_box((0, 9), (0, 9), (0, 2)) * 2, 81 * 4),
        (
            [
                *create_box((0, 30), (0, 30), [0]),
                *create_box((5, 25), (5, 25), [0]),
                *create_box((9, 12), (9, 12), [0]),
            ],
            2 * 509,
        ),
        ([np.array([(x, y, 0) for x, y in KEYHOLE], float)], 2 * (81 - 9)),
    ],
    ids=[
        "in a voxel",
        "between slices",
        "finer than slices",
        "two islands",
        "stored twice",
        "island in a hole",
        "keyhole",
    ],
)
def test_structure_set_polygons_have_exact_volume(tmp_path, polygons, expected_mm3):
    structure = rasterise_via_file(tmp_path, {"a": polygons}).get_structure("a")
    assert 1000 * compute_volume_cc(structure) == pytest.approx(expected_mm3, rel=1e-3)
    assert structure.mask.any() and not structure.extends_beyond_image


def test_structure_set_finely_spaced_roi_causes_no_gaps_in_another(tmp_path):
    structure_set = rasterise_via_file(
        tmp_path,
        {"fine": create_box((0, 9), (0, 9), np.arange(-9, 9, 0.5)), "a": create_box((0, 10), (0, 10), (0, 2, 4))},
    )
    assert compute_volume_cc(structure_set.get_structure("a")) == pytest.approx(0.6)


def test_structure_set_volume_outside_image_is_counted(tmp_path):
    structure = rasterise_via_file(tmp_path, {"a": create_box((40, 70), (0, 10), (0, 2))}).get_structure("a")
    assert structure.extends_beyond_image
    np.testing.assert_allclose(
        np.array([structure.voxel_count, structure.outside_voxel_count]) * 2, [400, 800], rtol=0.002
    )


def test_structure_set_contours_on_uneven_slices_extend_halfway(tmp_path):
    z_positions_mm = [-18, -12, -6, 0, 2, 4, 6, 8, 10, 12, 14]
    ct = replace(CT, slice_positions_mm=np.outer(z_positions_mm, [0, 0, 1]))
    path = write_rtstruct(tmp_path / "rs", {"a": create_box((0, 10), (0, 10), z_positions_mm[1:6])})
    assert compute_volume_cc(read_structure_set(path).rasterise_structures(ct).get_structure("a")) == pytest.approx(
        0.1 * (15 + 5)
    )


def test_structure_set_duplicate_names_get_unique_suffixes(tmp_path):
    structure_set = rasterise_via_file(
        tmp_path,
        [(name, create_box((0, width_mm), (0, 10), [0])) for width_mm, name in enumerate(["CTV", "CTV (1)", "CTV"], 1)],
    )
    assert {structure.name: round(compute_volume_cc(structure), 3) for structure in structure_set.structures} == {
        "CTV (2)": 0.02,
        "CTV (1)": 0.04,
        "CTV (3)": 0.06,
    }
    with pytest.raises(InputError, match="Choose one of"):
        structure_set.get_structure("CTV")
