"""Offer this package's body and bone segmentation in OpenTPS, and OpenTPS's own segmentation in this package.

The two masks are the priors of the synthesis: they tell the network where the patient and the bones are.
"""

import SimpleITK as sitk
from opentps.core.data.images import ROIMask
from opentps.core.processing.segmentation.segmentationCT import SegmentationCT

from opentps_stfrue.imaging.grid import create_image_like, get_array_view, get_spacing_zyx, resample_image
from opentps_stfrue.opentps_adapter.images import to_ct_image, to_roi_mask, to_sitk_image
from opentps_stfrue.synthesis.priors import SegmentationPriors
from opentps_stfrue.synthesis.segmentation import segment_body, segment_bone


class PriorSegmentationCT(SegmentationCT):
    """A replacement for OpenTPS's `SegmentationCT` in any script, which adds nothing to the CT's patient.

    Args:
        ct: The CT or CBCT to segment, as an OpenTPS image in HU.
    """

    def segmentBody(self) -> ROIMask:
        """Segment the patient's body.

        Returns:
            The mask, named "body", on the grid of the CT.
        """
        ct = to_sitk_image(self.ct)
        body_mask = segment_body(get_array_view(ct), get_spacing_zyx(ct))
        return to_roi_mask(create_image_like(body_mask, ct), "body")

    def segmentBones(self, body: ROIMask | None = None) -> ROIMask:
        """Segment the bones.

        Args:
            body: The region to search, on any grid. The default is the result of `segmentBody`.

        Returns:
            The mask, named "bone", on the grid of the CT.
        """
        ct = to_sitk_image(self.ct)
        body_image = _resample_mask(self.segmentBody() if body is None else body, ct)
        bone_mask = segment_bone(get_array_view(ct), get_spacing_zyx(ct), get_array_view(body_image) > 0)
        return to_roi_mask(create_image_like(bone_mask, ct), "bone")


def compute_stock_priors(ct: sitk.Image) -> SegmentationPriors:
    """Segment the body and the bones with OpenTPS's own `SegmentationCT`, on the grid of `ct`."""
    segmentation = SegmentationCT(to_ct_image(ct, "CT"))
    body = segmentation.segmentBody()
    bone = segmentation.segmentBones()
    return SegmentationPriors(_resample_mask(body, ct), _resample_mask(bone, ct))


def _resample_mask(mask: ROIMask, grid: sitk.Image) -> sitk.Image:
    return resample_image(to_sitk_image(mask) > 0, grid)
