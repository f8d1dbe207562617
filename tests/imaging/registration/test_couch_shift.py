"""Parsing a couch shift, and its directions in the patient."""

import numpy as np
import pytest

from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.registration.transforms import CouchShift


@pytest.mark.parametrize(
    ("position", "expected_shift_mm"),
    [("HFS", (1, -3, 2)), ("FFS", (-1, -3, -2)), ("HFP", (-1, 3, 2)), ("FFP", (1, 3, -2))],
)
def test_couch_shift_translation_moves_patient_right_in_and_up(position, expected_shift_mm):
    """As seen from the foot of the couch: up is anterior for a supine patient, and in is superior if head-first."""
    to_planning = np.linalg.inv(CouchShift.parse("1,2,3").compute_matrix(position, (9, 9, 9)))
    np.testing.assert_allclose(to_planning @ (0, 0, 0, 1), (*expected_shift_mm, 1), atol=1e-9)


@pytest.mark.parametrize(
    ("rotation_deg", "start_mm", "end_mm"),
    [
        ((90, 0, 0), (0, 0, 1), (-1, 0, 0)),  # anticlockwise from above: the head swings to the patient's right
        ((0, 90, 0), (0, 0, 1), (0, -1, 0)),  # the head rises
        ((0, 0, 90), (0, -1, 0), (1, 0, 0)),  # clockwise from the foot: the nose turns to the patient's left
    ],
)
def test_couch_shift_rotation_about_isocentre_follows_iec_61217(rotation_deg, start_mm, end_mm):
    isocentre = np.array([10, 20, 30])
    to_cbct = CouchShift((0, 0, 0), rotation_deg).compute_matrix("HFS", isocentre)
    np.testing.assert_allclose(to_cbct @ (*isocentre + end_mm, 1), (*isocentre + start_mm, 1), atol=1e-9)


@pytest.mark.parametrize(
    "value", ["2,-3.5,0", " 2, −3.5, +0 mm", "2;-3,5;0", "(0,2 -0,35 0) CM", "2 -3.5 0 0", [2, -3.5, 0]]
)
def test_couch_shift_parse_any_notation_gives_same_shift(value):
    assert CouchShift.parse(value) == CouchShift((2, -3.5, 0), (0, 0, 0))


@pytest.mark.parametrize("value", ["", "1,2", "1,2,3,4,5", "up 3", "nan,0,0", "0,2,-0,35,0,1"])
def test_couch_shift_parse_ambiguous_text_raises(value):
    with pytest.raises(InputError, match=r"couch[-_]shift"):
        CouchShift.parse(value)
