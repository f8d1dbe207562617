"""Read a rigid Spatial Registration (DICOM PS3.3, C.20.2), such as the match made at the treatment machine."""

from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydicom import Dataset
from pydicom.uid import SpatialRegistrationStorage

from opentps_stfrue.dicom.dataset import get_text, open_dataset
from opentps_stfrue.dicom.references import read_referenced_uids
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.scan import Scan


class ScanUids(NamedTuple):
    """The UIDs by which a registration can reference a scan."""

    frame_of_reference_uid: str
    instance_uids: Set[str]


@dataclass(frozen=True)
class RegistrationItem:
    """An item of the Registration Sequence, which references a frame of reference, some images or both."""

    frame_of_reference_uid: str
    image_uids: Set[str]
    matrix: np.ndarray
    """The 4 × 4 transform from the referenced coordinates to the registration's own frame of reference."""


def read_registration(path: Path, cbct: Scan, planning_ct: Scan) -> np.ndarray:
    """Read the 4 × 4 matrix from planning CT to CBCT coordinates, whichever scan the file takes as fixed."""
    cbct_uids = ScanUids(cbct.frame_uid, cbct.instance_uids)
    planning_uids = ScanUids(planning_ct.frame_uid, planning_ct.instance_uids)
    with open_dataset(path, SpatialRegistrationStorage, "a rigid registration (REG, or ITK's .tfm)") as dataset:
        matrix = find_registration_matrix(dataset, cbct_uids, planning_uids)
    if not (cbct.frame_uid and planning_ct.frame_uid) or (cbct.frame_uid == planning_ct.frame_uid and matrix is None):
        raise InputError(
            f"{path}: a REG file links two frames of reference, and {cbct.source} and {planning_ct.source} "
            "do not have one each. Specify both scans as the original DICOM, or the match as an ITK .tfm file."
        )
    if matrix is None:
        raise InputError(
            f"{path}: the registration does not have one transform each for {cbct.source} and {planning_ct.source}, "
            "or references another day's images. Export the match of this CBCT."
        )
    return matrix


def find_registration_matrix(dataset: Dataset, cbct: ScanUids, planning_ct: ScanUids) -> np.ndarray | None:
    """Return the matrix from planning CT to CBCT coordinates, or None if `dataset` does not register these scans."""
    items = [_parse_item(item) for item in dataset.RegistrationSequence]
    identity_item = RegistrationItem(get_text(dataset, "FrameOfReferenceUID"), frozenset(), np.eye(4))
    cbct_item = _find_item(cbct, planning_ct, items, identity_item)
    planning_item = _find_item(planning_ct, cbct, items, identity_item)
    if cbct_item is None or planning_item is None or cbct_item is planning_item:
        return None
    # A treatment machine can give every day's scan the same frame of reference, so the images must match too.
    if cbct_item.image_uids and cbct.instance_uids and cbct_item.image_uids.isdisjoint(cbct.instance_uids):
        return None
    return np.linalg.inv(cbct_item.matrix) @ planning_item.matrix


def _find_item(
    scan: ScanUids, other_scan: ScanUids, items: list[RegistrationItem], identity_item: RegistrationItem
) -> RegistrationItem | None:
    """Return the item that references the images of `scan`, or else its frame of reference.

    `identity_item` stands for the registration's own frame of reference, which needs no item. Return None if no item
    matches, or if several with different matrices do.
    """
    matches = [item for item in items if item.image_uids & scan.instance_uids]
    frame_uid = scan.frame_of_reference_uid
    if not matches and frame_uid:
        matches = [
            item
            for item in items
            if item.frame_of_reference_uid == frame_uid and not item.image_uids & other_scan.instance_uids
        ]
        if not matches and frame_uid == identity_item.frame_of_reference_uid:
            matches = [identity_item]
    return matches[0] if matches and all(np.allclose(item.matrix, matches[0].matrix) for item in matches) else None


def _parse_item(item: Dataset) -> RegistrationItem:
    matrix = np.eye(4)
    for matrix_item in item.MatrixRegistrationSequence[0].MatrixSequence:  # The first applies first (C.20.2.1.1).
        matrix = np.array(matrix_item.FrameOfReferenceTransformationMatrix, float).reshape(4, 4) @ matrix
    if not np.isfinite(matrix).all() or not np.allclose(matrix[3], (0, 0, 0, 1), atol=1e-4):
        raise ValueError("a matrix is not in rows that end with 0, 0, 0, 1")
    image_uids = read_referenced_uids(item, "ReferencedImageSequence")
    return RegistrationItem(get_text(item, "FrameOfReferenceUID"), image_uids, matrix)
