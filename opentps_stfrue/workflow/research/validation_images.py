"""The images of a dataset's scan on its planning CT's grid, as the dose steps of a check need them."""

from dataclasses import dataclass, replace

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.conformal.scale_factors import ScaleFactors
from opentps_stfrue.datasets.entry import DatasetEntry
from opentps_stfrue.datasets.sample import TrainingSample
from opentps_stfrue.imaging.ct_role import DAILY_CT_ROLES, CtRole
from opentps_stfrue.imaging.doubtful_region import DoubtfulRegion
from opentps_stfrue.imaging.grid import get_array_view, get_mask_array, resample_image
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.imaging.structures.model import StructureSet
from opentps_stfrue.imaging.structures.rigid_propagation import DailyAnatomy
from opentps_stfrue.pipeline.daily_doses import DailyImages
from opentps_stfrue.pipeline.density_overrides import segment_body_image
from opentps_stfrue.pipeline.inputs.loading import load_ct, load_structures
from opentps_stfrue.synthesis.bundle.storage import ModelBundle
from opentps_stfrue.synthesis.prediction import SctEstimate
from opentps_stfrue.training.prediction import predict_with_planning_ct, select_sample_site

TRUE_CT = "truth"
"""The role of the reference CT, beside the four roles of a check's CTs."""


@dataclass(frozen=True)
class ValidationScan:
    """One scan of a dataset, with its synthetic CT, the bounds and the true CT in `images`."""

    entry: DatasetEntry
    images: DailyImages
    planning_ct: Scan
    structure_set: StructureSet
    estimate: SctEstimate
    """The prediction on the sample's own grid."""
    dose_factors: ScaleFactors
    """The model's factors of the DVH intervals for this scan's body site."""


def synthesize_validation_scan(bundle: ModelBundle, entry: DatasetEntry, sample: TrainingSample) -> ValidationScan:
    """Run the model on `sample`. Beyond the sample, each image is continued with the planning CT."""
    planning_scan = load_ct(entry.files["pct"])
    planning_ct = planning_scan.image
    bundle = select_sample_site(bundle, sample)
    estimate, daily_body = predict_with_planning_ct(bundle, sample)
    planning_body = segment_body_image(planning_scan)
    fov = _resample_array(sample.get_mask("fov"), sample, planning_ct)
    sample_extent = _resample_array(np.ones_like(daily_body), sample, planning_ct)

    def composite_array(array: np.ndarray, background: sitk.Image) -> sitk.Image:
        resampled = _resample_array(array, sample, planning_ct)
        return sitk.Mask(resampled, sample_extent) + sitk.MaskNegated(background, sample_extent)

    cts: dict[str, sitk.Image] = {CtRole.PLANNING: planning_ct}
    for role, hu in zip(DAILY_CT_ROLES, (estimate.hu, *estimate.compute_bounds_hu(bundle)), strict=True):
        cts[role] = composite_array(hu, planning_ct)
    cts[TRUE_CT] = composite_array(sample.get_hu("truth"), planning_ct)
    bodies: dict[str, sitk.Image] = {CtRole.PLANNING: planning_body}
    bodies.update(dict.fromkeys(DAILY_CT_ROLES, composite_array(daily_body, planning_body)))
    bodies[TRUE_CT] = composite_array(sample.get_mask("true_body"), planning_body)

    # A dataset's scans are aligned, so the planning CT needs no set-up correction.
    anatomy = DailyAnatomy(planning_ct, planning_body, planning_ct, np.eye(4), cts[CtRole.SCT], bodies[CtRole.SCT], fov)
    regions = [_resample_region(region, sample, planning_ct) for region in estimate.doubtful_regions]
    structure_set = load_structures(entry.planning_files["structures"], planning_scan)
    beside_fov = estimate.get_region_beside_fov(bundle.card.calibration)
    beside_fov = beside_fov and _resample_region(beside_fov, sample, planning_ct)
    images = DailyImages(cts, bodies, anatomy, regions, region_beside_fov=beside_fov)
    return ValidationScan(entry, images, planning_scan, structure_set, estimate, bundle.card.dose_factors)


def _resample_region(region: DoubtfulRegion, sample: TrainingSample, grid: sitk.Image) -> DoubtfulRegion:
    """Move `region` to `grid`. Its values are interpolated from the voxels inside the region alone."""
    mask = get_mask_array(_resample_array(region.mask, sample, grid))
    weights = get_array_view(_resample_array(region.mask.astype("f4"), sample, grid))[mask]
    alternatives_hu = []
    for alternative_hu in region.alternatives_hu:
        hu = np.zeros(region.mask.shape, "f4")
        hu[region.mask] = alternative_hu
        alternatives_hu.append(get_array_view(_resample_array(hu, sample, grid))[mask] / weights)
    return replace(region, mask=mask, alternatives_hu=tuple(alternatives_hu))


def _resample_array(array: np.ndarray, sample: TrainingSample, grid: sitk.Image) -> sitk.Image:
    """Resample an array that has the shape of `sample` onto the planning CT's `grid`."""
    index_to_planning = np.array(sample.metadata.index_to_planning)
    axes_mm = index_to_planning[:, :3]
    spacing_mm = np.linalg.norm(axes_mm, axis=0)
    image = sitk.GetImageFromArray(array.astype("u1" if array.dtype == bool else "f4"))
    image.SetSpacing(spacing_mm.tolist())
    image.SetDirection((axes_mm / spacing_mm).ravel().tolist())
    image.SetOrigin(index_to_planning[:, 3].tolist())
    return resample_image(image, grid)
