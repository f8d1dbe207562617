"""The segmentation priors of a CT as images: the body and bone masks that a network sees beside the CBCT.

The segmentation itself is in `segmentation`, which works on arrays so that it can be imported without SimpleITK.
"""

from dataclasses import dataclass

import SimpleITK as sitk

from opentps_stfrue.imaging.grid import create_image_like, get_array_view, get_spacing_zyx
from opentps_stfrue.synthesis.contrast_agent import remove_contrast_agent
from opentps_stfrue.synthesis.segmentation import segment_body, segment_bone


@dataclass(frozen=True)
class SegmentationPriors:
    """The body and bone masks of a CT, on its grid."""

    body: sitk.Image
    bone: sitk.Image


def segment_priors(ct: sitk.Image) -> SegmentationPriors:
    """Segment the body and the bones of `ct`, which must be in HU and have axial slices."""
    hu = get_array_view(ct)
    spacing_mm = get_spacing_zyx(ct)
    body = segment_body(hu, spacing_mm)
    bone = segment_bone(hu, spacing_mm, body)
    bone &= remove_contrast_agent(hu, body, bone, spacing_mm) == hu
    return SegmentationPriors(create_image_like(body, ct), create_image_like(bone, ct))
