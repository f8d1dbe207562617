"""`stfrue segment`: segmenting the body and the bones of a CT, which are the priors that the network receives."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from threading import Event
from typing import TYPE_CHECKING

from opentps_stfrue.errors import parse_choice
from opentps_stfrue.pipeline.inputs.input_types import ImageInput
from opentps_stfrue.pipeline.inputs.loading import format_scan_warnings, load_ct
from opentps_stfrue.pipeline.priors import compute_priors
from opentps_stfrue.results.directory import create_result_directory
from opentps_stfrue.results.images import write_images
from opentps_stfrue.results.record import Record, create_record
from opentps_stfrue.results.redaction import redact_record
from opentps_stfrue.runtime.progress import ProgressListener, RunContext, Step
from opentps_stfrue.settings.choices import SegmentationMethod
from opentps_stfrue.settings.paths import PathLike, validate_output_directory
from opentps_stfrue.synthesis.priors import SegmentationPriors

if TYPE_CHECKING:
    from opentps.core.data.images import ROIMask


@dataclass(frozen=True)
class SegmentResult:
    """The result of `segment`. OpenTPS is imported only when a mask is accessed.

    Attributes:
        record: The content of result.json.
    """

    record: Record
    _priors: SegmentationPriors = field(repr=False)

    @cached_property
    def body(self) -> ROIMask:
        """The body mask, on the CT's grid."""
        from opentps_stfrue.opentps_adapter.images import to_roi_mask

        return to_roi_mask(self._priors.body, "body")

    @cached_property
    def bone(self) -> ROIMask:
        """The bone mask, on the CT's grid."""
        from opentps_stfrue.opentps_adapter.images import to_roi_mask

        return to_roi_mask(self._priors.bone, "bone")


def segment(
    image: ImageInput,
    *,
    segmentation: str = "stfrue",
    out: PathLike | None = None,
    progress: ProgressListener | None = None,
    cancel: Event | None = None,
) -> SegmentResult:
    """Segment the body and the bones of a CT.

    Args:
        image: The CT: a path or a `CTImage`.
        segmentation: "stfrue" for this package's segmentation, or "stock" for OpenTPS's.
        out: A new or empty output directory. By default nothing is written.
        progress: Called with the name of a step and its completed fraction, from 0 to 1.
        cancel: An event that stops the call when it is set.

    Returns:
        The body and bone masks.

    Raises:
        InputError: `image` is not a CT in HU that shows a body, or an option is invalid.
        Cancelled: `cancel` was set.
    """
    run = RunContext(progress, cancel)
    method = parse_choice("segmentation", segmentation, SegmentationMethod)
    validate_output_directory(out)
    with run.track_step(Step.READ):
        ct = load_ct(image)
    run.warnings += format_scan_warnings(CT=ct)
    priors = compute_priors(ct, method, run)
    record = create_record("segment", run, inputs={"image": ct.source}, settings={"segmentation": method.value})
    record = redact_record(record, False, ct.tags)
    if out is not None:
        with create_result_directory(out, record) as directory, run.track_step(Step.WRITE):
            write_images(directory, ct, {"body": priors.body, "bone": priors.bone})
    return SegmentResult(record, priors)
