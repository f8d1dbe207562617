"""`stfrue synthesize`: making a synthetic CT (sCT) and its bounds from a CBCT and the planning CT.

OpenTPS takes seconds to import, so it is imported only when one of the result's images is accessed.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from threading import Event
from typing import TYPE_CHECKING

import SimpleITK as sitk

from opentps_stfrue.dicom.writers.study_context import DicomStudyContext
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.pipeline.alignment import Alignment
from opentps_stfrue.pipeline.inputs.case import read_case
from opentps_stfrue.pipeline.inputs.discovery import SYNTHESIS_ROLES, Inputs
from opentps_stfrue.pipeline.inputs.input_types import CouchShiftInput, ImageInput, PlanInput, StructuresInput
from opentps_stfrue.pipeline.inputs.model import load_model
from opentps_stfrue.pipeline.synthesis_record import create_synthesis_record
from opentps_stfrue.pipeline.synthetic_ct import SynthesisOutput, synthesize_cts
from opentps_stfrue.results.dicom_export import write_dicom_directory
from opentps_stfrue.results.directory import create_result_directory
from opentps_stfrue.results.images import write_images
from opentps_stfrue.results.record import Record
from opentps_stfrue.runtime.progress import ProgressListener, RunContext, Step
from opentps_stfrue.settings.options import CheckRequest
from opentps_stfrue.settings.paths import PathLike, validate_output_directory
from opentps_stfrue.settings.request import build_synthesis_request
from opentps_stfrue.settings.site_file import SiteInput

if TYPE_CHECKING:
    from opentps.core.data.images import CTImage, Image3D, ROIMask


@dataclass(frozen=True)
class SynthesisResult:
    """The result of `synthesize`. Its images are on the planning CT's grid, and belong to no OpenTPS patient.

    Attributes:
        record: The content of result.json.
    """

    record: Record
    _synthesis: SynthesisOutput = field(repr=False)

    @cached_property
    def sct(self) -> CTImage:
        """The synthetic CT."""
        return self._create_ct_image(CtRole.SCT, "sCT")

    @cached_property
    def lower(self) -> CTImage:
        """The lower bound of each voxel's HU."""
        return self._create_ct_image(CtRole.LOWER, "Lower bound CT")

    @cached_property
    def upper(self) -> CTImage:
        """The upper bound of each voxel's HU."""
        return self._create_ct_image(CtRole.UPPER, "Upper bound CT")

    @cached_property
    def range_lower(self) -> CTImage | None:
        """The lower bound of the water-equivalent path along a ray, or None without a range calibration."""
        return self._create_ct_image("range_lower", "Lower range bound CT") if self._synthesis.range_cts else None

    @cached_property
    def range_upper(self) -> CTImage | None:
        """The upper bound of the water-equivalent path along a ray, or None without a range calibration."""
        return self._create_ct_image("range_upper", "Upper range bound CT") if self._synthesis.range_cts else None

    @cached_property
    def uncertainty(self) -> Image3D:
        """`upper` minus `lower`, in HU. It is not a `CTImage`, so that no dose can be calculated on it."""
        from opentps_stfrue.opentps_adapter.images import to_image_3d

        cts = self._synthesis.cts
        return to_image_3d(cts[CtRole.UPPER] - cts[CtRole.LOWER], "Uncertainty in HU", 0)

    @cached_property
    def fov(self) -> ROIMask:
        """The CBCT's field of view."""
        return _create_roi_mask(self._synthesis.fov, "CBCT field of view")

    @cached_property
    def body(self) -> ROIMask:
        """The body in the synthetic CT."""
        return _create_roi_mask(self._synthesis.body, "Today's body")

    @property
    def alignment(self) -> Alignment:
        """The transform that was applied to the CBCT, its origin, and the residual set-up error."""
        return self._synthesis.alignment

    @property
    def study_context(self) -> DicomStudyContext:
        """The patient and study to which the images belong when they are written as DICOM."""
        return self._synthesis.study_context

    def _create_ct_image(self, image_key: str, name: str) -> CTImage:
        from opentps_stfrue.opentps_adapter.images import to_ct_image

        image = sitk.Cast(self._synthesis.images[image_key], sitk.sitkFloat32)
        return to_ct_image(image, name, self._synthesis.planning_ct.frame_uid)


def synthesize(
    cbct: ImageInput | None = None,
    pct: ImageInput | None = None,
    *,
    folder: PathLike | Inputs | None = None,
    site: SiteInput = None,
    model: PathLike | None = None,
    reg: PathLike | None = None,
    aligned: bool = False,
    couch_shift: CouchShiftInput | None = None,
    match_on: PathLike | None = None,
    plan: PlanInput | None = None,
    structures: StructuresInput | None = None,
    segmentation: str | None = None,
    dicom: bool | None = None,
    show_patient: bool | None = None,
    out: PathLike | None = None,
    progress: ProgressListener | None = None,
    cancel: Event | None = None,
) -> SynthesisResult:
    """Make a synthetic CT and its bounds from a CBCT and the planning CT.

    An input that is None is searched for in `folder`, and an option that is None comes from the site file. At most one
    of `reg`, `aligned`, `couch_shift` and `match_on` may be set.

    Args:
        cbct: The CBCT of the treatment day: a path or a `CTImage`.
        pct: The planning CT: a path or a `CTImage`.
        folder: A patient's DICOM export, or the result of `find_inputs`. An input can then also be a UID in it.
        site: The site file. The default is the file in STFRUE_SITE, or else the user's own.
        model: The directory of a calibrated model bundle. The default is "starter", the one in the package.
        reg: The treatment match, as a DICOM REG or ITK .tfm file. "none" ignores the one in `folder`.
        aligned: Whether the CBCT already shows the treatment position.
        couch_shift: The couch movement after the scan, as in `check`.
        match_on: The name of a structure, or the path of a mask image, on which to register.
        plan: The plan, which supplies the isocentre and the patient position of `couch_shift`.
        structures: The planning structures, which supply the structure of `match_on`.
        segmentation: "stfrue" (the default) or "stock" for OpenTPS's body and bone masks.
        dicom: Whether `out` also receives the CTs as DICOM.
        show_patient: Whether the record identifies the patient.
        out: A new or empty output directory. By default nothing is written.
        progress: Called with the name of a step and its completed fraction, from 0 to 1.
        cancel: An event that stops the call when it is set.

    Returns:
        The synthetic CT, its bounds, and the alignment.

    Raises:
        InputError: An input or an option cannot be used, or the CBCT fails quality control.
        Cancelled: `cancel` was set.
    """
    request = build_synthesis_request(
        site,
        cbct=cbct,
        pct=pct,
        folder=folder,
        model=model,
        reg=reg,
        aligned=aligned,
        couch_shift=couch_shift,
        match_on=match_on,
        plan=plan,
        structures=structures,
        segmentation=segmentation,
        dicom=dicom,
        show_patient=show_patient,
    )
    return run_synthesis(request, out, progress, cancel)


def run_synthesis(
    request: CheckRequest,
    output_directory: PathLike | None = None,
    progress: ProgressListener | None = None,
    cancel: Event | None = None,
) -> SynthesisResult:
    """Make the synthetic CT of `request`, and write it to `output_directory` unless that is None."""
    run = RunContext(progress, cancel)
    validate_output_directory(output_directory)
    with run.track_step(Step.READ) as report_progress:
        case = read_case(request, SYNTHESIS_ROLES, run, report_progress)
        bundle = load_model(request.synthesis.model)
    synthesis = synthesize_cts(case, bundle, request.synthesis.segmentation, run)
    record = create_synthesis_record("synthesize", request, case, synthesis, run)
    if output_directory is not None:
        with create_result_directory(output_directory, record) as directory, run.track_step(Step.WRITE) as report:
            write_images(directory, case.planning_ct, synthesis.images)
            if request.output.dicom:
                write_dicom_directory(directory, synthesis.cts.__getitem__, synthesis.study_context, report)
    return SynthesisResult(record, synthesis)


def _create_roi_mask(mask: sitk.Image, name: str) -> ROIMask:
    from opentps_stfrue.opentps_adapter.images import to_roi_mask

    return to_roi_mask(mask, name)
