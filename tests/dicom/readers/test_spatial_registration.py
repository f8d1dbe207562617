"""Reading the matrix between two scans from a Spatial Registration."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid
from scipy.spatial.transform import Rotation

from opentps_stfrue.dicom.readers.spatial_registration import read_registration
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.scan import Scan
from tests.builders.dicom_files import FRAME, OTHER_FRAME, create_dataset, format_decimal_strings, write_dataset
from tests.builders.images import create_centred_image

PCT, CBCT = (
    Scan(
        create_centred_image(np.zeros((2, 2, 2))),
        name,
        tags={"FrameOfReferenceUID": frame_uid},
        instance_uids=frozenset({f"{frame_uid}.1"}),
    )
    for name, frame_uid in (("pct", FRAME), ("cbct", OTHER_FRAME))
)


def create_rigid_matrix(rng):
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([Rotation.random(rng=rng).as_matrix(), rng.uniform(-99, 99, 3)])
    return matrix


def create_registration_item(*matrices, **attributes):
    matrix_items = [
        create_dataset(FrameOfReferenceTransformationMatrix=format_decimal_strings(matrix)) for matrix in matrices
    ]
    return create_dataset(MatrixRegistrationSequence=[create_dataset(MatrixSequence=matrix_items)], **attributes)


def write_registration(path, frame_uid, *items):
    return write_dataset(
        path, uid.SpatialRegistrationStorage, FrameOfReferenceUID=frame_uid, RegistrationSequence=list(items)
    )


@given(st.integers(0, 99), st.permutations(range(3)))
def test_read_registration_third_frame_in_any_order_composes_matrices(tmp_path, seed, order):
    planning_matrix, first_cbct_matrix, second_cbct_matrix, unrelated_matrix = (
        create_rigid_matrix(rng) for rng in np.random.default_rng(seed).spawn(4)
    )
    items = [
        create_registration_item(planning_matrix, FrameOfReferenceUID=FRAME),
        create_registration_item(
            first_cbct_matrix,
            second_cbct_matrix,
            ReferencedImageSequence=[create_dataset(ReferencedSOPInstanceUID=f"{OTHER_FRAME}.1")],
        ),
        create_registration_item(unrelated_matrix, FrameOfReferenceUID="1.2.3.8"),
    ]
    matrix = read_registration(
        write_registration(tmp_path / "reg", "1.2.3.7", *(items[index] for index in order)), CBCT, PCT
    )
    point = np.array([5, -7, 11, 1])
    np.testing.assert_allclose(
        second_cbct_matrix @ first_cbct_matrix @ matrix @ point, planning_matrix @ point, atol=1e-4
    )  # equation C.20.2-2


def test_read_registration_shared_frame_uses_referenced_images(tmp_path):
    shift_matrix = np.eye(4) + 5 * np.eye(4, k=3)
    images = [create_dataset(ReferencedSOPInstanceUID=f"{OTHER_FRAME}.1")]
    items = (
        create_registration_item(np.eye(4), FrameOfReferenceUID=FRAME),
        create_registration_item(shift_matrix, FrameOfReferenceUID=FRAME, ReferencedImageSequence=images),
    )
    matrix = read_registration(write_registration(tmp_path / "reg", FRAME, *items), replace(CBCT, tags=PCT.tags), PCT)
    np.testing.assert_allclose(matrix @ shift_matrix, np.eye(4))


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([create_registration_item(np.eye(4), FrameOfReferenceUID="1.2.3.8")], "one transform each"),
        (
            [
                create_registration_item(
                    np.eye(4),
                    FrameOfReferenceUID=OTHER_FRAME,
                    ReferencedImageSequence=[create_dataset(ReferencedSOPInstanceUID="1.9")],
                )
            ],
            "another day",
        ),
        (
            [
                create_registration_item(np.eye(4) + index * np.eye(4, k=3), FrameOfReferenceUID=OTHER_FRAME)
                for index in (1, 2)
            ],
            "one transform each",
        ),
        ([create_registration_item(np.eye(4) + np.eye(4, k=-3), FrameOfReferenceUID=OTHER_FRAME)], "not in rows"),
    ],
)
def test_read_registration_without_unique_cbct_matrix_raises(tmp_path, items, message):
    with pytest.raises(InputError, match=message):
        read_registration(write_registration(tmp_path / "reg", FRAME, *items), CBCT, PCT)
