"""Rigid transforms, as SimpleITK objects and as 4 × 4 matrices that act on (x, y, z) points in mm.

A transform maps points of the planning CT to points of the CBCT, which is the direction that resampling needs.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.errors import InputError, translate_read_errors
from opentps_stfrue.imaging.image_io import suppress_itk_output
from opentps_stfrue.treatment.plan import Point, get_couch_axes

_MAX_SMALL_OFFSET_MM = 3
_MAX_SMALL_OFFSET_DEG = 2
_MAX_COUCH_SHIFT_MM = 1000
_MAX_COUCH_ROTATION_DEG = 15


@dataclass(frozen=True)
class SetupOffset:
    """How far the patient in the CBCT is from the planning position, along and about the patient's x, y and z."""

    shift_mm: tuple[float, ...]
    rotation_deg: tuple[float, ...]

    @classmethod
    def from_transforms(cls, start: sitk.Transform, end: sitk.Transform, centre_mm: np.ndarray) -> Self:
        """Return the motion that `end` adds to `start` at the planning point `centre_mm`, rounded to two decimals."""
        matrix = np.linalg.inv(transform_to_matrix(start)) @ transform_to_matrix(end)
        transform = create_rigid_transform(matrix)
        rotation_deg = np.degrees([transform.GetAngleX(), transform.GetAngleY(), transform.GetAngleZ()])
        shift_mm = transform_points(matrix, centre_mm) - centre_mm
        # Adding 0 converts −0.0 to 0.0.
        return cls(tuple((shift_mm.round(2) + 0).tolist()), tuple((rotation_deg.round(2) + 0).tolist()))

    @property
    def distance_mm(self) -> float:
        """The length of the shift."""
        return float(np.linalg.norm(self.shift_mm))

    @property
    def angle_deg(self) -> float:
        """The root sum of squares of the three angles."""
        return float(np.linalg.norm(self.rotation_deg))

    @property
    def is_small(self) -> bool:
        """Whether the offset is within 3 mm and 2°."""
        return self.distance_mm <= _MAX_SMALL_OFFSET_MM and self.angle_deg <= _MAX_SMALL_OFFSET_DEG

    def __str__(self) -> str:
        return f"{self.distance_mm:.1f} mm and {self.angle_deg:.1f}°"


def transform_to_matrix(transform: sitk.Transform) -> np.ndarray:
    """Return the 4 × 4 matrix of a linear `transform`."""
    origin = np.array(transform.TransformPoint((0.0, 0.0, 0.0)))
    unit_points = np.array([transform.TransformPoint(point) for point in np.eye(3).tolist()])
    return np.vstack([np.column_stack([*(unit_points - origin), origin]), [0, 0, 0, 1]])


def transform_points(matrix: np.ndarray, points_mm: np.ndarray) -> np.ndarray:
    """Apply a 4 × 4 matrix to (x, y, z) points along the last axis."""
    return points_mm @ matrix[:3, :3].T + matrix[:3, 3]


def create_motion_matrix(rotation: np.ndarray, shift_mm: np.ndarray, centre_mm: np.ndarray | Point) -> np.ndarray:
    """Return the 4 × 4 matrix of the 3 × 3 `rotation` about `centre_mm`, followed by `shift_mm`."""
    matrix = np.eye(4)
    matrix[:3, :3] = rotation
    matrix[:3, 3] = centre_mm + shift_mm - matrix[:3, :3] @ centre_mm
    return matrix


def create_rigid_transform(matrix: np.ndarray, source: object = "registration") -> sitk.Euler3DTransform:
    """Return the rigid transform nearest to the 4 × 4 `matrix`.

    Raises:
        InputError: `matrix` differs from a rigid one by more than rounding. The message names `source`.
    """
    left_vectors, singular_values, right_vectors = np.linalg.svd(matrix[:3, :3])
    if np.abs(singular_values - 1).max() > 1e-3 or np.linalg.det(matrix[:3, :3]) < 0:
        raise InputError(
            f"{source}: the transform scales, shears or mirrors the patient. Specify a rigid registration."
        )
    transform = sitk.Euler3DTransform()
    transform.SetMatrix((left_vectors @ right_vectors).ravel().tolist(), 1e-6)
    transform.SetTranslation(matrix[:3, 3].tolist())
    return transform


def read_itk_transform(path: Path) -> np.ndarray:
    """Read a linear ITK transform file as a 4 × 4 matrix."""
    with translate_read_errors(path, "an ITK transform", "Save the rigid registration again."), suppress_itk_output():
        transform = sitk.ReadTransform(str(path))
        if not transform.IsLinear():
            raise InputError(f"{path}: the transform deforms the patient. Specify a rigid registration.")
        return transform_to_matrix(transform)


@dataclass(frozen=True)
class CouchShift:
    """How the couch was moved after the scan, in the table top coordinates of IEC 61217.

    Attributes:
        shift_mm: The lateral, longitudinal and vertical shift.
        rotation_deg: The rotation, pitch and roll, about the isocentre.
    """

    shift_mm: tuple[float, ...]
    rotation_deg: tuple[float, ...]

    @classmethod
    def parse(cls, value: str | Sequence[float]) -> Self:
        """Parse the option `couch_shift`: three shifts, optionally followed by the rotation or by all three angles.

        A string may end in "mm" or "cm". It may have decimal commas if spaces or semicolons separate its numbers.
        """
        numbers, unit = _split_numbers(value if isinstance(value, str) else " ".join(map(str, value)))
        shift_mm = tuple(number * (10 if unit == "cm" else 1) for number in numbers[:3])
        rotation_deg = (*numbers[3:], 0, 0, 0)[:3]
        if not (
            len(numbers) in (3, 4, 6)
            and all(abs(distance_mm) <= _MAX_COUCH_SHIFT_MM for distance_mm in shift_mm)
            and all(abs(angle_deg) <= _MAX_COUCH_ROTATION_DEG for angle_deg in rotation_deg)
        ):
            raise InputError(
                f'`couch_shift` is "{value}". Expected LAT,LONG,VERT in mm, such as 2,-3.5,0, followed by ROT or '
                "ROT,PITCH,ROLL in degrees if the couch was rotated. "
                f"The limits are {_MAX_COUCH_SHIFT_MM} mm and {_MAX_COUCH_ROTATION_DEG}°.",
                "couch_shift",
            )
        return cls(shift_mm, rotation_deg)

    def compute_matrix(self, position: str, isocentre_mm: Point) -> np.ndarray:
        """Return the 4 × 4 matrix from a planning point to the CBCT point that the couch moves there.

        `position` is the DICOM Patient Position, such as "HFS".
        """
        couch_axes = get_couch_axes(position)
        rotation_rad, pitch_rad, roll_rad = np.radians(self.rotation_deg).tolist()
        euler_transform = sitk.Euler3DTransform()
        euler_transform.SetRotation(pitch_rad, roll_rad, rotation_rad)  # The couch rotates about z, then x, then y.
        rotation = couch_axes.T @ np.reshape(euler_transform.GetMatrix(), (3, 3)) @ couch_axes
        return np.linalg.inv(create_motion_matrix(rotation, self.shift_mm @ couch_axes, isocentre_mm))


def _split_numbers(text: str) -> tuple[list[float], str | None]:
    """Return the numbers in `text`, which may be in brackets, and its unit. The list is empty if any is malformed."""
    match = re.fullmatch(r"(?s)[\s(\[]*(.*?)[\s)\]]*(mm|cm)?\s*", text.lower().replace("−", "-"))
    assert match is not None  # The pattern matches every string.
    numbers_text, unit = match.groups()
    fields = re.split(r"\s*;\s*|\s*,?\s+", numbers_text)
    if len(fields) == 1:
        fields = numbers_text.split(",")
    try:
        return [float(field.replace(",", ".")) for field in fields], unit
    except ValueError:
        return [], unit
