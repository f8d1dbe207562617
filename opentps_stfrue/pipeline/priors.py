"""The pipeline step that segments the priors: the planning CT's body and bone masks, which the network receives."""

import SimpleITK as sitk

from opentps_stfrue.imaging.grid import get_mask_array
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.pipeline.inputs.caching import get_cached_priors
from opentps_stfrue.runtime.progress import RunContext, Step
from opentps_stfrue.settings.choices import SegmentationMethod
from opentps_stfrue.synthesis.priors import SegmentationPriors, segment_priors
from opentps_stfrue.synthesis.segmentation import require_body


def compute_priors(ct: Scan, segmentation: SegmentationMethod, run: RunContext) -> SegmentationPriors:
    """Segment `ct`, or read its priors from the cache. Raise an `InputError` if it shows no body."""
    segment = _segment_with_opentps if segmentation == SegmentationMethod.STOCK else segment_priors
    with run.track_step(Step.PRIORS):
        priors = get_cached_priors(ct.image, segment)
    require_body(get_mask_array(priors.body), ct.source)
    return priors


def _segment_with_opentps(ct: sitk.Image) -> SegmentationPriors:
    """Import OpenTPS, which takes seconds, only if the priors are not in the cache."""
    from opentps_stfrue.opentps_adapter.segmentation import compute_stock_priors

    return compute_stock_priors(ct)
