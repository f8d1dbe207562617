"""The target of a research plan, on the coarse grid on which the plan is optimised.

A research plan is one that `stfrue plan` generates to validate doses. It is not for treatment.
"""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from opentps_stfrue.dose.distribution import MIN_TISSUE_HU
from opentps_stfrue.dose.grid import find_matter_box
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import (
    crop_image,
    downsample_image,
    get_array_view,
    get_mask_array,
    get_spacing_zyx,
    indices_to_points,
    resample_image,
)
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.imaging.structures.model import Structure
from opentps_stfrue.treatment.plan import Point

PLANNING_VOXEL_MM = 3.5

_MIN_TARGET_VOLUME_FRACTION = 0.3


def crop_to_matter(ct: sitk.Image) -> sitk.Image:
    """Return `ct` without the air around the patient and the couch."""
    return crop_image(ct, find_matter_box([ct]))


def resample_target(coarse_ct: sitk.Image, target: Structure, ct: Scan, source: str) -> sitk.Image:
    """Return the mask of `target`, which is defined on `ct`, on the grid of `coarse_ct`.

    Raises:
        InputError: The target extends beyond the CT, or holds only gas. `source` names its structure set.
    """
    volume_fractions = resample_image(downsample_image(target.to_image(ct.image), PLANNING_VOXEL_MM), coarse_ct)
    mask = volume_fractions > _MIN_TARGET_VOLUME_FRACTION
    if target.extends_beyond_image or not _select_tissue(mask, coarse_ct).any():
        raise InputError(
            f'{source}: "{target.name}" leaves the CT or holds no tissue. Choose another `target`.', "target"
        )
    return mask


def find_reference_point_mm(target: sitk.Image, ct: sitk.Image) -> Point:
    """Return the point of the mask `target` that is farthest from its surface and from gas: its dose is flattest."""
    distances_mm = ndimage.distance_transform_edt(np.pad(_select_tissue(target, ct), 1), get_spacing_zyx(ct))
    padded_index = np.array(np.unravel_index(distances_mm.argmax(), distances_mm.shape))
    x, y, z = indices_to_points(ct, padded_index - 1).tolist()
    return x, y, z


def _select_tissue(mask: sitk.Image, ct: sitk.Image) -> np.ndarray:
    return get_mask_array(mask) & (get_array_view(ct) > MIN_TISSUE_HU)
