"""Preparation of a network's input from a CBCT that is aligned with its planning CT.

The priors are the body and bone masks that the network receives. The guide is the planning CT, deformed to the CBCT.
"""

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.imaging.arrays import AIR_HU, find_centre_yx
from opentps_stfrue.imaging.grid import create_image_like, crop_image, get_array_view, get_mask_array, get_spacing_zyx
from opentps_stfrue.imaging.registration.deformable import deform_ct_to_cbct
from opentps_stfrue.synthesis.contrast_agent import remove_contrast_agent
from opentps_stfrue.synthesis.network_input import NetworkInput, find_patient_box
from opentps_stfrue.synthesis.priors import SegmentationPriors
from opentps_stfrue.synthesis.shading_correction import correct_shading


def build_network_input(
    cbct: sitk.Image,
    planning_ct: sitk.Image,
    priors: SegmentationPriors,
    fov: sitk.Image,
    use_shading_correction: bool,
    guided: bool = False,
) -> NetworkInput:
    """Crop `cbct` to the patient, and prepare it as the network expects. All images must be on one grid.

    Args:
        cbct: The uncorrected CBCT.
        planning_ct: The planning CT.
        priors: The body and bone masks of `planning_ct`.
        fov: The mask of the CBCT's field of view.
        use_shading_correction: Correct the CBCT's shading, and complete it with `planning_ct` outside `fov`.
        guided: Also deform `planning_ct` to the corrected CBCT. This needs `use_shading_correction`.
    """
    body = get_mask_array(priors.body)
    fov_mask = get_mask_array(fov)
    spacing_mm = get_spacing_zyx(planning_ct)
    box = find_patient_box(body, fov_mask, spacing_mm)
    raw_hu = get_array_view(cbct)[box]
    bone = get_mask_array(priors.bone)
    deformed_hu = None
    if use_shading_correction:
        planning_hu = remove_contrast_agent(get_array_view(planning_ct), body, bone, spacing_mm)
        planning_ct = create_image_like(planning_hu, planning_ct)
        corrected_cbct = correct_shading(*(crop_image(image, box) for image in (cbct, planning_ct, priors.body, fov)))
        # The planning CT continues the anatomy outside the field of view, whose edge the network would take for skin.
        cbct_hu = np.rint(np.where(fov_mask[box], get_array_view(corrected_cbct), planning_hu[box])).clip(AIR_HU)
        if guided:
            deformed_hu = deform_ct_to_cbct(planning_ct, cbct_hu, fov_mask, box)
    else:
        cbct_hu = np.rint(raw_hu).clip(AIR_HU)
    return NetworkInput(
        box=box,
        raw_hu=raw_hu,
        cbct_hu=cbct_hu,
        body=body,
        bone=bone,
        fov=fov_mask,
        spacing_mm=spacing_mm,
        centre_yx=find_centre_yx(body & fov_mask),
        deformed_planning_hu=deformed_hu,
        uncropped_raw_hu=get_array_view(cbct),
    )
