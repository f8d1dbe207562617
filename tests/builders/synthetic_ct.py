"""The image stages of a check, for a CBCT that is already aligned with its planning CT."""

from functools import cache
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.imaging.field_of_view import find_field_of_view
from opentps_stfrue.imaging.grid import get_array_view, get_mask_array, resample_image
from opentps_stfrue.synthesis.bundle.storage import load_bundle
from opentps_stfrue.synthesis.prediction import SctEstimate, predict_synthetic_ct
from opentps_stfrue.synthesis.preprocessing import build_network_input
from opentps_stfrue.synthesis.priors import segment_priors
from opentps_stfrue.synthesis.quality_control.self_check import SoftTissueAgreement


class SynthesisArrays(NamedTuple):
    estimate: SctEstimate
    daily_body: np.ndarray
    agreement: SoftTissueAgreement
    fov: np.ndarray


@cache
def load_starter():
    return load_bundle("starter")


def synthesize_arrays(cbct, planning_ct, bundle=None) -> SynthesisArrays:
    """Predict the synthetic CT with `bundle`, by default the starter."""
    bundle = bundle or load_starter()
    input_config = bundle.card.input_config
    priors = segment_priors(planning_ct)
    fov = find_field_of_view(cbct, planning_ct, priors.body, sitk.Euler3DTransform())
    cbct = resample_image(cbct, planning_ct, -1000)
    network_input = build_network_input(
        cbct, planning_ct, priors, fov, input_config.uses_shading_correction, input_config.guided
    )
    estimate, daily_body, agreement = predict_synthetic_ct(bundle, network_input, get_array_view(planning_ct))
    return SynthesisArrays(estimate, daily_body, agreement, get_mask_array(fov))
