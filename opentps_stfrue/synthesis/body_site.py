"""Recognition of the scanned body site, for a CBCT whose DICOM attributes do not state it."""

from enum import StrEnum

import numpy as np

_MAX_NECK_AREA_MM2 = 28_000.0
"""A head or a neck has a smaller cross-section than this, and an adult's trunk a larger one."""

MIN_THORAX_LUNG_FRACTION = 0.12
_MAX_LUNG_HU = -400
_PIXEL_STRIDE = 2


class BodySite(StrEnum):
    """The values are the names in a calibration's domain."""

    HEAD_AND_NECK = "head and neck"
    THORAX = "thorax"
    ABDOMEN_AND_PELVIS = "abdomen and pelvis"


def detect_body_site(planning_hu: np.ndarray, body: np.ndarray, fov: np.ndarray, spacing_mm: np.ndarray) -> BodySite:
    """Classify the slices of a planning CT in which the mask `fov` shows some of the mask `body`."""
    subsample = np.s_[:, ::_PIXEL_STRIDE, ::_PIXEL_STRIDE]
    is_scanned = (body & fov).any(axis=(1, 2))
    scanned_body = body[subsample][is_scanned]
    areas_mm2 = scanned_body.sum(axis=(1, 2)) * spacing_mm[1:].prod() * _PIXEL_STRIDE**2
    if np.percentile(areas_mm2, 20) < _MAX_NECK_AREA_MM2:
        return BodySite.HEAD_AND_NECK
    lung_fraction = (planning_hu[subsample][is_scanned][scanned_body] < _MAX_LUNG_HU).mean()
    return BodySite.THORAX if lung_fraction > MIN_THORAX_LUNG_FRACTION else BodySite.ABDOMEN_AND_PELVIS
