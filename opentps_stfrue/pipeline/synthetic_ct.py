"""From a loaded case to its synthetic CT (sCT) and the sCT's lower and upper bounds, for `synthesize` and `check`.

A *case* is one patient's planning CT and daily cone-beam CT (CBCT). A *bundle* is a trained network with the conformal
calibration of its bounds. The *priors* are the planning CT's body and bone masks, which the network receives.
"""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.analysis.anatomical_change import AnatomicalChanges, find_anatomical_changes
from opentps_stfrue.dicom.writers.study_context import DicomStudyContext
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.ct_role import DAILY_CT_ROLES, CtRole
from opentps_stfrue.imaging.doubtful_region import DoubtfulRegion
from opentps_stfrue.imaging.field_of_view import convert_to_hounsfield
from opentps_stfrue.imaging.grid import cast_to_int16_if_lossless, create_image_like, get_array_view, get_mask_array
from opentps_stfrue.imaging.registration.transforms import transform_to_matrix
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.imaging.sidecar import ACQUISITION_KEYWORDS
from opentps_stfrue.imaging.structures.rigid_propagation import DailyAnatomy
from opentps_stfrue.pipeline.alignment import Alignment, create_no_overlap_error
from opentps_stfrue.pipeline.inputs.case import PatientCase
from opentps_stfrue.pipeline.resampling import ReferenceCt, align_and_resample
from opentps_stfrue.runtime.progress import RunContext, Step
from opentps_stfrue.settings.choices import SegmentationMethod
from opentps_stfrue.synthesis.body_site import detect_body_site
from opentps_stfrue.synthesis.bundle.model_card import ModelCard
from opentps_stfrue.synthesis.bundle.storage import ModelBundle
from opentps_stfrue.synthesis.network_input import NoCommonTissueError
from opentps_stfrue.synthesis.prediction import SctEstimate, predict_synthetic_ct
from opentps_stfrue.synthesis.preprocessing import build_network_input
from opentps_stfrue.synthesis.priors import SegmentationPriors
from opentps_stfrue.synthesis.quality_control.image_quality import (
    QUALITY_METRIC_LABELS,
    UNUSABLE_LIMITS_HU,
    QualityMetrics,
)
from opentps_stfrue.synthesis.quality_control.self_check import SoftTissueAgreement

_MAX_SOFT_TISSUE_ERROR_HU = 30.0
_MAX_UNCALIBRATED_BODY_FRACTION = 0.05
_SCAN_REMEDY = "Check the alignment and the reconstruction, or take a new scan."


@dataclass(frozen=True)
class SynthesisOutput:
    """The sCT with all that was measured in making it. Every image but `native_cbct` is on the planning CT's grid."""

    planning_ct: Scan
    cbct: sitk.Image
    """The aligned CBCT as 16-bit integers, for figures."""
    priors: SegmentationPriors
    """The body and bone masks of the planning CT."""
    fov: sitk.Image
    """The mask of the CBCT's field of view."""
    body: sitk.Image
    """The body mask of the sCT."""
    cts: dict[str, sitk.Image]
    """The sCT and its voxel-wise bounds, by `CtRole`."""
    range_cts: dict[str, sitk.Image]
    """The bounds of the proton range, "range_lower" and "range_upper", if the bundle has that calibration."""
    native_cbct: sitk.Image
    """The CBCT in HU on its own grid."""
    alignment: Alignment
    soft_tissue_agreement: SoftTissueAgreement
    """How well the sCT and the CBCT agree with the planning CT."""
    quality_metrics: QualityMetrics
    anatomical_changes: AnatomicalChanges
    model_card: ModelCard
    """The bundle's description and calibration."""
    out_of_domain_reasons: list[str]
    """How the case differs from those on which the bounds were calibrated."""
    study_context: DicomStudyContext
    """The patient and study to which the results belong when they are written as DICOM."""
    reference: ReferenceCt
    """The planning CT and its priors as the network received them: moved to the patient after a large set-up error."""
    doubtful_regions: tuple[DoubtfulRegion, ...]
    """The regions whose HU the CBCT does not determine, each with its other plausible values."""
    region_beside_fov: DoubtfulRegion | None
    """The voxels outside the field of view that have calibrated range bounds, with those bounds."""
    matter_change_cc: dict[str, float]
    """The volumes of matter outside the patient that were "added" and "removed" since the planning CT."""

    @property
    def anatomy(self) -> DailyAnatomy:
        """The images with which structures and overrides are propagated."""
        return DailyAnatomy(
            planning=self.planning_ct.image,
            planning_body=self.priors.body,
            reference=self.reference.ct,
            reference_motion=self.reference.matrix,
            sct=self.cts[CtRole.SCT],
            body=self.body,
            fov=self.fov,
            cbct=(self.native_cbct, transform_to_matrix(self.alignment.transform)),
        )

    @property
    def images(self) -> dict[str, sitk.Image]:
        """The images of the output directory, by file stem."""
        return self.cts | self.range_cts | {"fov": self.fov}


def synthesize_cts(
    case: PatientCase, bundle: ModelBundle, segmentation: SegmentationMethod, run: RunContext
) -> SynthesisOutput:
    """Align the CBCT, predict the sCT and its bounds, and measure the anatomical changes.

    Raises:
        InputError: The scans do not overlap, or the CBCT or its sCT fails quality control.
    """
    cbct = case.cbct
    planning_image = case.planning_ct.image
    aligned = align_and_resample(cbct, case.planning_ct, case.alignment_source, segmentation, run)
    reference = aligned.reference
    config = bundle.card.input_config
    try:
        with run.track_step(Step.HARMONISE):
            network_input = build_network_input(
                aligned.cbct, reference.ct, reference.priors, aligned.fov, config.uses_shading_correction, config.guided
            )
        with run.track_step(Step.NETWORK) as report_progress:
            reference_hu = get_array_view(reference.ct)
            estimate, body, agreement = predict_synthetic_ct(bundle, network_input, reference_hu, report_progress)
    except NoCommonTissueError:
        raise create_no_overlap_error(cbct, case.planning_ct) from None
    site = detect_body_site(reference_hu, network_input.body, network_input.fov, network_input.spacing_mm)
    stated_site = cbct.tags.get(ACQUISITION_KEYWORDS["site"])
    bundle = bundle.select_site(stated_site, site)
    _require_agreement(agreement, cbct)
    _require_image_quality(estimate.quality_metrics, cbct)
    with run.track_step(Step.BOUNDS):
        _require_calibrated_pixels(estimate, body, bundle, cbct)
        cts = _create_daily_cts(estimate, bundle, planning_image)
        range_cts = _create_range_cts(estimate, bundle.card, planning_image, run)
    with run.track_step(Step.ANATOMY):
        changes = find_anatomical_changes(
            estimate.hu,
            get_array_view(planning_image),
            body,
            get_mask_array(aligned.priors.body),
            network_input.fov,
            network_input.spacing_mm,
        )
    out_of_domain_reasons = _get_out_of_domain_reasons(case, stated_site or site, bundle.card, estimate, segmentation)
    run.warnings += [f"The bounds are only indicative: {reason}." for reason in out_of_domain_reasons]
    return SynthesisOutput(
        planning_ct=case.planning_ct,
        cbct=sitk.Cast(aligned.cbct, sitk.sitkInt16),
        priors=aligned.priors,
        fov=aligned.fov,
        body=create_image_like(body, planning_image),
        cts=cts,
        range_cts=range_cts,
        native_cbct=convert_to_hounsfield(cbct.image),
        alignment=aligned.alignment,
        soft_tissue_agreement=agreement,
        quality_metrics=estimate.quality_metrics,
        anatomical_changes=changes,
        model_card=bundle.card,
        out_of_domain_reasons=out_of_domain_reasons,
        study_context=DicomStudyContext.from_planning_ct(case.planning_ct, case.plan),
        reference=reference,
        doubtful_regions=estimate.doubtful_regions,
        region_beside_fov=estimate.get_region_beside_fov(bundle.card.calibration),
        matter_change_cc=estimate.matter_change_cc,
    )


def _create_daily_cts(estimate: SctEstimate, bundle: ModelBundle, grid: sitk.Image) -> dict[str, sitk.Image]:
    arrays_hu = (estimate.hu, *estimate.compute_bounds_hu(bundle))
    return {role.value: create_image_like(hu, grid) for role, hu in zip(DAILY_CT_ROLES, arrays_hu, strict=True)}


def _create_range_cts(
    estimate: SctEstimate, card: ModelCard, grid: sitk.Image, run: RunContext
) -> dict[str, sitk.Image]:
    if card.calibration is None or card.calibration.range_factor is None:
        run.warnings.append("The model has no range bounds. Run stfrue calibrate on it again.")
        return {}
    lower_hu, upper_hu = estimate.compute_range_bounds_hu(card.calibration)
    return {
        "range_lower": cast_to_int16_if_lossless(create_image_like(lower_hu, grid)),
        "range_upper": cast_to_int16_if_lossless(create_image_like(upper_hu, grid)),
    }


def _get_out_of_domain_reasons(
    case: PatientCase, site: str, card: ModelCard, estimate: SctEstimate, segmentation: SegmentationMethod
) -> list[str]:
    pixel_mm = case.planning_ct.image.GetSpacing()[0]
    tags = case.cbct.tags | {ACQUISITION_KEYWORDS["site"]: site}
    reasons = card.get_out_of_domain_reasons(tags, pixel_mm, estimate.quality_metrics)
    if segmentation != SegmentationMethod.STFRUE:
        reasons.append("the bounds were calibrated with our priors, not OpenTPS's")
    return reasons


def _require_calibrated_pixels(estimate: SctEstimate, body: np.ndarray, bundle: ModelBundle, cbct: Scan) -> None:
    """Raise an `InputError` if the bundle's bounds are per pixel position, and do not cover `body`."""
    pixel_grid = estimate.get_pixel_grid(bundle.card.calibration)
    if not bundle.margin_map:
        return
    uncalibrated_fraction = bundle.margin_map.compute_uncalibrated_fraction(body & estimate.bounds_mask, pixel_grid)
    if uncalibrated_fraction > _MAX_UNCALIBRATED_BODY_FRACTION:
        raise InputError(
            f"{cbct.source}: the bounds of {bundle.card.name} are fixed to pixel positions, and "
            f"{uncalibrated_fraction:.0%} of the body lies where no calibration patient had any tissue. Calibrate on "
            "patients of the same size and body site, or with `method=adaptive`."
        )


def _require_agreement(agreement: SoftTissueAgreement, cbct: Scan) -> None:
    """Raise an `InputError` unless the sCT's soft tissue and bone agree with the planning CT's."""
    remedy = f"Check that both scans are of the same patient. {_SCAN_REMEDY}"
    error_hu = max(abs(agreement.bias_hu), agreement.regional_hu)
    if error_hu > _MAX_SOFT_TISSUE_ERROR_HU:
        raise InputError(
            f"{cbct.source}: even after shading correction, the sCT's soft tissue is {error_hu:.0f} HU off the "
            f"planning CT's, and the limit is {_MAX_SOFT_TISSUE_ERROR_HU:g} HU. {remedy}"
        )
    if not agreement.is_same_anatomy:
        raise InputError(
            f"{cbct.source}: the CBCT does not show the planning CT's anatomy where the two overlap (the correlation "
            f"of their bone is {agreement.bone_match:.2f}). {remedy}"
        )


def _require_image_quality(quality_metrics: QualityMetrics, cbct: Scan) -> None:
    """Raise an `InputError` for severe artefacts in the CBCT itself, which the network could hide in the sCT."""
    for name, limit_hu in UNUSABLE_LIMITS_HU.items():
        if quality_metrics[name] > limit_hu:
            raise InputError(
                f"{cbct.source}: the CBCT has {quality_metrics[name]:.0f} HU of {QUALITY_METRIC_LABELS[name]}, and the "
                f"limit is {limit_hu:g} HU. {_SCAN_REMEDY}"
            )
