"""Prediction of a synthetic CT (sCT) and its bounds. A check, calibration and evaluation all use these functions.

For each voxel the network predicts a value and two heuristic radii: how far below and above that value it expects the
true one. A calibrated `IntervalRule` converts the radii to bounds. Arrays are [z, y, x].

"The paper" is STF-RUE, the publication that this package implements (see docs/paper.md).
"""

from dataclasses import dataclass, field, replace

import numpy as np

from opentps_stfrue.conformal.intervals import MAX_RADIUS_HU, IntervalRule
from opentps_stfrue.conformal.risk_control import RADIUS_OFFSET_HU
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.arrays import AIR_HU, Box
from opentps_stfrue.imaging.doubtful_region import DoubtfulRegion
from opentps_stfrue.runtime.parallel import map_in_threads
from opentps_stfrue.runtime.progress import ProgressCallback, ignore_progress
from opentps_stfrue.synthesis.bundle.calibration import BoundsCalibration
from opentps_stfrue.synthesis.bundle.margin_map import PixelGrid
from opentps_stfrue.synthesis.bundle.storage import ModelBundle
from opentps_stfrue.synthesis.compositing import composite_with_planning_ct
from opentps_stfrue.synthesis.contrast_agent import remove_contrast_agent
from opentps_stfrue.synthesis.external_objects.attached_objects import update_attached_matter
from opentps_stfrue.synthesis.external_objects.update import update_matter
from opentps_stfrue.synthesis.network_input import NetworkInput
from opentps_stfrue.synthesis.networks.inference import predict_volume
from opentps_stfrue.synthesis.outside_fov import add_outside_fov_radii
from opentps_stfrue.synthesis.quality_control.artefacts import find_false_bone, find_streaks
from opentps_stfrue.synthesis.quality_control.image_quality import QualityMetrics, compute_quality_metrics
from opentps_stfrue.synthesis.quality_control.self_check import SoftTissueAgreement, measure_soft_tissue_agreement
from opentps_stfrue.synthesis.voxel_update import VoxelUpdate

_MAX_OUTPUT_HU = 30_000
"""The network's output is clipped here, so that it fits in 16 bits."""

_UNCALIBRATED_OUTSIDE_FACTOR = 1.0
"""Without a calibration outside the field of view, the bounds there span the heuristic radii in full."""

_BESIDE_FOV_CAUSE = "tissue beside the field of view"


@dataclass(frozen=True)
class SctEstimate:
    """An sCT with its heuristic radii, all rounded to whole HU.

    Attributes:
        hu: The sCT.
        lower_radius_hu: The heuristic radius below `hu`.
        upper_radius_hu: The heuristic radius above `hu`.
        bounds_mask: The voxels inside the field of view that get bounds.
        spacing_mm: The voxel size.
        centre_yx: The index of the centre of the body that the CBCT shows.
        quality_metrics: The scan's image quality. It is empty without a planning CT.
        doubtful_regions: The regions whose error the calibrated bounds do not cover.
        matter_change_cc: The volume of matter outside the patient that was "added" and "removed" since planning. An
            object that moved counts in both.
        outside_distance_mm: For each voxel outside the field of view that gets bounds, its distance from that field,
            and 0 for any other voxel. It is None without a planning CT.
    """

    hu: np.ndarray
    lower_radius_hu: np.ndarray
    upper_radius_hu: np.ndarray
    bounds_mask: np.ndarray
    spacing_mm: np.ndarray
    centre_yx: tuple[int, int]
    quality_metrics: QualityMetrics = field(default_factory=dict)
    doubtful_regions: tuple[DoubtfulRegion, ...] = ()
    matter_change_cc: dict[str, float] = field(default_factory=lambda: {"added": 0.0, "removed": 0.0})
    outside_distance_mm: np.ndarray | None = None

    def get_pixel_grid(self, calibration: BoundsCalibration | None = None) -> PixelGrid:
        """Return the pixel positions of a slice, relative to the margin map of `calibration`.

        At a pixel size that was calibrated, one pixel is one map pixel, as in the paper. Any other size is scaled.
        """
        size_range = calibration.domain.pixel_size_range if calibration else None
        zoom = size_range.compute_zoom(self.spacing_mm) if size_range else (1.0, 1.0)
        return PixelGrid(self.hu.shape[1:], self.centre_yx, zoom)

    def compute_bounds_hu(self, bundle: ModelBundle) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper CT of a calibrated `bundle`, widened to each doubtful region's alternatives."""
        calibration = bundle.card.calibration
        assert calibration is not None
        margin_hu = (
            bundle.margin_map.resample_margins(self.get_pixel_grid(calibration))
            if bundle.margin_map
            else calibration.margin_hu or 0.0
        )
        rule = IntervalRule(calibration.factor, margin_hu, calibration.tissue_multipliers)
        outside_factor = calibration.outside_fov.factor if calibration.outside_fov else _UNCALIBRATED_OUTSIDE_FACTOR
        lower_hu, upper_hu = self.apply_rule(rule, outside_factor)
        for region in self.doubtful_regions:
            lower_hu[region.mask] = np.minimum.reduce([lower_hu[region.mask], *region.alternatives_hu])
            upper_hu[region.mask] = np.maximum.reduce([upper_hu[region.mask], *region.alternatives_hu])
        return lower_hu, upper_hu

    def compute_range_bounds_hu(self, calibration: BoundsCalibration) -> tuple[np.ndarray, np.ndarray]:
        """Return the two CTs that bound the proton range. `calibration` must have a range factor."""
        assert calibration.range_factor is not None
        outside = calibration.outside_fov
        outside_factor = outside.range_factor if outside else _UNCALIBRATED_OUTSIDE_FACTOR
        return self.apply_rule(create_range_rule(calibration.range_factor), outside_factor)

    def get_region_beside_fov(self, calibration: BoundsCalibration | None) -> DoubtfulRegion | None:
        """Return the voxels outside the field of view that `calibration` supports, with their range bounds, if any."""
        if calibration is None or calibration.outside_fov is None or self.outside_distance_mm is None:
            return None
        mask = (self.outside_distance_mm > 0) & (self.outside_distance_mm <= calibration.outside_fov.max_distance_mm)
        if not mask.any():
            return None
        lower_hu, upper_hu = create_range_rule(calibration.outside_fov.range_factor).compute_bounds_hu(
            self.hu[mask], self.lower_radius_hu[mask], self.upper_radius_hu[mask]
        )
        return DoubtfulRegion(_BESIDE_FOV_CAUSE, mask, (lower_hu.clip(AIR_HU), upper_hu), is_measured=True)

    def apply_rule(self, rule: IntervalRule, outside_factor: float | np.ndarray = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and the upper CT: by `rule` inside the field of view, and by `outside_factor` outside it.

        No voxel is lowered below air.
        """
        lower_hu = self.hu.astype("f4")
        upper_hu = self.hu.astype("f4")
        regions = [(rule, self.bounds_mask)]
        if self.outside_distance_mm is not None and np.any(outside_factor):
            regions.append((create_range_rule(outside_factor), self.outside_distance_mm > 0))

        def apply_to_slice(z: int) -> None:
            slice_hu = self.hu[z]
            for region_rule, mask in regions:
                if mask[z].any():
                    slice_lower_hu, slice_upper_hu = region_rule.compute_bounds_hu(
                        slice_hu, self.lower_radius_hu[z], self.upper_radius_hu[z]
                    )
                    np.copyto(lower_hu[z], np.maximum(slice_lower_hu, np.minimum(slice_hu, AIR_HU)), where=mask[z])
                    np.copyto(upper_hu[z], slice_upper_hu, where=mask[z])

        map_in_threads(apply_to_slice, range(len(self.hu)))
        return lower_hu, upper_hu


def create_range_rule(factor: float | np.ndarray) -> IntervalRule:
    """Create the rule of the range bounds: that of the adaptive voxel bounds, with a `factor` calibrated on rays."""
    return IntervalRule(factor, factor * RADIUS_OFFSET_HU)


def predict_network_only(
    bundle: ModelBundle, network_input: NetworkInput, report_progress: ProgressCallback = ignore_progress
) -> SctEstimate:
    """Return the network's output as it is. As in the paper, the planning CT contributes only the priors."""
    hu, lower_radius_hu, upper_radius_hu = (
        _pad_to_grid(output_hu, network_input, fill_value)
        for output_hu, fill_value in zip(
            _run_network(bundle, network_input, report_progress), (AIR_HU, 0, 0), strict=True
        )
    )
    return SctEstimate(
        hu, lower_radius_hu, upper_radius_hu, np.ones(hu.shape, bool), network_input.spacing_mm, network_input.centre_yx
    )


def predict_synthetic_ct(
    bundle: ModelBundle,
    network_input: NetworkInput,
    planning_hu: np.ndarray,
    report_progress: ProgressCallback = ignore_progress,
) -> tuple[SctEstimate, np.ndarray, SoftTissueAgreement]:
    """Predict the sCT of a check: run the network, complete its output with `planning_hu`, and correct known faults.

    Returns:
        The sCT, the daily body mask, and the agreement of the network's output with the planning CT.

    Raises:
        NoCommonTissueError: The scans share too little soft tissue.
    """
    box = network_input.box
    spacing_mm = network_input.spacing_mm
    is_corrected = bundle.card.input_config.uses_shading_correction
    predicted_hu, lower_radius_hu, upper_radius_hu = _run_network(bundle, network_input, report_progress)
    agreement = measure_soft_tissue_agreement(
        predicted_hu,
        network_input.cbct_hu,
        remove_contrast_agent(planning_hu, network_input.body, network_input.bone, spacing_mm)[box],
        network_input.body[box],
        network_input.fov[box],
        spacing_mm,
        network_input.guide_hu,
    )
    reference_hu = planning_hu[box] if network_input.guide_hu is None else network_input.guide_hu
    quality_metrics = compute_quality_metrics(
        network_input, reference_hu, (predicted_hu, lower_radius_hu, upper_radius_hu), is_corrected
    )
    if is_corrected:
        predicted_hu = _remove_bias(predicted_hu, agreement.bias_hu)

    network_hu = planning_hu.copy()
    network_hu[box] = predicted_hu
    del predicted_hu
    has_network = np.zeros_like(network_input.fov)
    has_network[box] = network_input.fov[box]
    composite = composite_with_planning_ct(
        network_hu, planning_hu, network_input.body, has_network, spacing_mm, network_input.deformed_planning_hu
    )
    lower_radius_hu = _pad_to_grid(lower_radius_hu, network_input, 0)
    upper_radius_hu = _pad_to_grid(upper_radius_hu, network_input, 0)
    estimate = SctEstimate(
        composite.hu,
        lower_radius_hu,
        upper_radius_hu,
        composite.bounds_mask,
        spacing_mm,
        network_input.centre_yx,
        quality_metrics,
    )

    streaked_slices = np.zeros(len(network_hu), bool)
    if is_corrected:  # Otherwise the CBCT's values are not comparable with a CT's.
        estimate, streaked_slices = _update_body(estimate, network_input, planning_hu[box], composite.body[box])
    estimate = _update_surroundings(estimate, network_input, network_hu, has_network, composite.body, streaked_slices)
    radii_hu = (estimate.lower_radius_hu, estimate.upper_radius_hu)
    distance_mm = add_outside_fov_radii(estimate.hu, composite.body, network_input.fov, spacing_mm, radii_hu)
    return replace(estimate, outside_distance_mm=distance_mm), composite.body, agreement


def _run_network(bundle: ModelBundle, network_input: NetworkInput, report_progress: ProgressCallback) -> np.ndarray:
    """Return the sCT and both radii as int16 [3, z, y, x], predicted at a pixel size of the training scans."""
    input_config = bundle.card.input_config
    size_range = input_config.pixel_size_range
    zoom = size_range.compute_zoom(network_input.spacing_mm) if size_range else (1.0, 1.0)
    outputs_hu = predict_volume(bundle.network, network_input.get_channels(input_config.guided), zoom, report_progress)
    if not np.isfinite(outputs_hu).all():
        raise InputError(
            f"{bundle.card.name}: the model predicts values that are NaN or infinite. Train the model again."
        )
    return np.rint(outputs_hu, out=outputs_hu).clip(AIR_HU, _MAX_OUTPUT_HU, out=outputs_hu).astype("i2")


def _remove_bias(hu: np.ndarray, bias_hu: float) -> np.ndarray:
    """Subtract the soft-tissue `bias_hu`, scaled down to 0 in air. Even a few HU of bias add up along a ray."""
    return np.rint(hu - bias_hu * (1 - hu / np.float32(AIR_HU)).clip(0, 1)).clip(AIR_HU)


def _update_body(
    estimate: SctEstimate, network_input: NetworkInput, planning_hu: np.ndarray, daily_body: np.ndarray
) -> tuple[SctEstimate, np.ndarray]:
    """Update `estimate` for objects on the skin, streaks and false bone. The arrays are cropped to the input's box.

    Returns:
        The updated estimate, and a flag for each slice of the whole grid that is set if the slice has streaks.
    """
    box = network_input.box
    sct_hu = estimate.hu[box]  # This view shows each update as it is applied.
    attached_update = update_attached_matter(
        network_input.cbct_hu,
        sct_hu,
        daily_body,
        network_input.body[box],
        network_input.fov[box],
        network_input.spacing_mm,
    )
    estimate = _apply_update(estimate, attached_update, box)
    streak_update = find_streaks(network_input, sct_hu, planning_hu, daily_body)
    false_bone_update = find_false_bone(network_input, sct_hu, planning_hu, daily_body)
    estimate = _apply_update(estimate, streak_update, box)
    estimate = _apply_update(estimate, false_bone_update, box)
    streaked_slices = np.zeros(len(estimate.hu), bool)
    if streak_update is not None:
        streaked_slices[box[0]][streak_update.indices[0]] = True
    return estimate, streaked_slices


def _update_surroundings(
    estimate: SctEstimate,
    network_input: NetworkInput,
    network_hu: np.ndarray,
    has_network: np.ndarray,
    daily_body: np.ndarray,
    streaked_slices: np.ndarray,
) -> SctEstimate:
    """Update `estimate` with the matter that changed outside `daily_body`. The arrays cover the whole grid."""
    cbct_hu = network_input.uncropped_raw_hu
    fov = network_input.fov
    if cbct_hu is None:
        cbct_hu = _pad_to_grid(network_input.raw_hu, network_input, AIR_HU)
        fov = has_network
    update = update_matter(
        cbct_hu,
        estimate.hu,
        network_hu,
        body=daily_body,
        fov=fov,
        has_network=has_network,
        spacing_mm=network_input.spacing_mm,
        streaked_slices=streaked_slices,
    )
    return _apply_update(estimate, update)


def _apply_update(estimate: SctEstimate, update: VoxelUpdate | None, box: Box = (slice(None),) * 3) -> SctEstimate:
    """Write `update`, whose indices are relative to `box`, into the arrays of `estimate`.

    Returns:
        A copy of `estimate` that shares its arrays, and includes the doubtful region and the volumes of `update`.
    """
    if update is None:
        return estimate
    estimate.hu[box][update.indices] = update.hu
    estimate.bounds_mask[box][update.indices] = True
    for radius_hu in (estimate.lower_radius_hu[box], estimate.upper_radius_hu[box]):
        radius_hu[update.indices] = np.maximum(radius_hu[update.indices], update.error_hu.clip(max=MAX_RADIUS_HU))
    new_regions = () if update.doubtful_region is None else (update.doubtful_region,)
    change_cc = {
        name: round(float(volume_cc + update.change_cc.get(name, 0)), 1)
        for name, volume_cc in estimate.matter_change_cc.items()
    }
    return replace(estimate, doubtful_regions=estimate.doubtful_regions + new_regions, matter_change_cc=change_cc)


def _pad_to_grid(cropped: np.ndarray, network_input: NetworkInput, fill_value: float) -> np.ndarray:
    """Return `cropped`, which covers `network_input.box`, as an int16 array on the whole grid."""
    padded = np.full(network_input.fov.shape, fill_value, "i2")
    padded[network_input.box] = cropped
    return padded
