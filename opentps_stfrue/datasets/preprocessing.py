"""Converting the image files of one scan to a training sample, on the grid of one of its CTs.

The reference CT shows the anatomy of the CBCT's day, and is what a model should predict. The planning CT, if there is
one, is from an earlier day. It supplies the stale priors: the body and bone masks that a check would have.
"""

import zlib
from dataclasses import replace

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.datasets.entry import DatasetEntry
from opentps_stfrue.datasets.sample import MaskName, SampleMetadata, TrainingSample, VolumeName
from opentps_stfrue.dicom.patient_id import has_conflicting_patient_ids, is_distinctive_patient_id
from opentps_stfrue.dicom.readers.ct_series import read_scan
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.arrays import AIR_HU, Box, find_bounding_box, find_centre_yx
from opentps_stfrue.imaging.field_of_view import compute_signal_hull, convert_to_hounsfield, find_field_of_view
from opentps_stfrue.imaging.grid import (
    create_image_like,
    get_array_view,
    get_mask_array,
    get_spacing_zyx,
    indices_to_points,
    resample_image,
)
from opentps_stfrue.imaging.morphology import dilate
from opentps_stfrue.imaging.registration.deformable import deform_ct_to_cbct
from opentps_stfrue.imaging.registration.rigid import NoOverlapError, RigidRegistration, compute_anatomy_correlation
from opentps_stfrue.imaging.scan import Scan, require_hounsfield
from opentps_stfrue.imaging.sidecar import ACQUISITION_KEYWORDS, ScanSidecar
from opentps_stfrue.runtime.serialization import compute_short_hash
from opentps_stfrue.simulation.deformation import AnatomicalVariation
from opentps_stfrue.synthesis.network_input import BODY_SEARCH_MARGIN_MM, NoCommonTissueError
from opentps_stfrue.synthesis.preprocessing import build_network_input
from opentps_stfrue.synthesis.priors import SegmentationPriors, segment_priors
from opentps_stfrue.synthesis.segmentation import require_body

# The anatomy of two people's necks correlates by up to 0.47, and that of one abdomen on two days by as little as 0.2.
_MIN_SAME_DAY_CORRELATION = 0.5
_MIN_DIFFERENT_DAY_CORRELATION = 0.1


def preprocess_entry(entry: DatasetEntry, deform: bool, with_guide: bool) -> TrainingSample:
    """Read, align and segment the images of `entry`.

    Args:
        deform: Deform the reference CT to the CBCT, for a pair that was scanned on different days.
        with_guide: Also compute the planning CT deformed to the CBCT, which a guided network needs.
    """
    scans = {role: read_scan(path) for role, path in entry.files.items()}
    if has_conflicting_patient_ids(*(scan.patient_id for scan in scans.values())):
        raise InputError(f"{entry}: the images have different Patient IDs. Use the scans of one patient.")
    is_copy = "pct" in scans and np.array_equal(get_array_view(scans["pct"].image), get_array_view(scans["ct"].image))
    if is_copy and not entry.description.simulated:
        raise InputError(
            f"{scans['pct'].source}: the planning CT is the same image as the true CT, which would leak into the "
            "model's inputs. Remove the file, so that the priors come from the CT after a simulated change."
        )
    try:
        return _create_sample(entry, scans, deform, with_guide)
    except (NoOverlapError, NoCommonTissueError):
        raise InputError(
            f"{entry}: the images do not overlap in the patient's soft tissue. Check that they are one patient's, "
            "or move the scan out of the dataset."
        ) from None


def compute_patient_fingerprints(ct: Scan) -> set[str]:
    """Return the hashes of the CT's voxels and of its Patient ID, which identify the patient under another name."""
    return {compute_short_hash(get_array_view(ct.image).data)} | _hash_patient_id(ct)


def _hash_patient_id(scan: Scan) -> set[str]:
    return {compute_short_hash(scan.patient_id)} if is_distinctive_patient_id(scan.patient_id) else set()


def _create_sample(entry: DatasetEntry, scans: dict[str, Scan], deform: bool, with_guide: bool) -> TrainingSample:
    reference = require_hounsfield(scans["ct"])
    reference_extent = None
    if deform and "pct" in scans and "mask" not in scans:
        reference, reference_extent = _move_to_planning_grid(reference, require_hounsfield(scans["pct"]))
    true_ct = reference.image
    true_priors = segment_priors(true_ct)
    require_body(get_mask_array(true_priors.body), reference.source)
    scoring_mask = _read_scoring_mask(scans["mask"], reference) if "mask" in scans else None

    cbct_scan = replace(scans["cbct"], image=convert_to_hounsfield(scans["cbct"].image))
    to_cbct = _align_to_reference(cbct_scan, reference, true_priors)
    native_cbct = _remove_hu_offset(cbct_scan.image, to_cbct, true_ct, scoring_mask)
    cbct = resample_image(native_cbct, true_ct, AIR_HU, to_cbct)

    volumes: dict[VolumeName, np.ndarray] = {}
    to_planning = sitk.Transform()
    if "pct" in scans:
        to_planning = _align_to_reference(require_hounsfield(scans["pct"]), reference, true_priors)
        planning_ct, planning_extent = _resample_with_extent(scans["pct"].image, true_ct, to_planning)
        stale_priors = segment_priors(planning_ct)
        fov = find_field_of_view(native_cbct, planning_ct, stale_priors.body, to_cbct) & planning_extent
        _require_same_anatomy(scans["pct"], planning_ct, reference, true_priors, fov, _MIN_DIFFERENT_DAY_CORRELATION)
        volumes = _compute_planning_volumes(cbct, planning_ct, stale_priors, fov, with_guide)
    else:
        fov = find_field_of_view(native_cbct, true_ct, true_priors.body, to_cbct)
        if scoring_mask is not None:
            fov = fov | create_image_like(scoring_mask, true_ct)
    is_different_day = deform or entry.description.different_days
    min_correlation = _MIN_DIFFERENT_DAY_CORRELATION if is_different_day else _MIN_SAME_DAY_CORRELATION
    _require_same_anatomy(scans["cbct"], cbct, reference, true_priors, fov, min_correlation)

    fov_mask = get_mask_array(fov)
    is_reliable = np.ones_like(fov_mask)
    if deform:
        true_ct, is_reliable = _deform_reference(true_ct, true_priors, cbct, fov)
        true_priors = segment_priors(true_ct)
    if reference_extent is not None:
        is_reliable &= reference_extent
    if "pct" not in scans:
        rng = np.random.default_rng(zlib.crc32(str(entry).encode()))
        stale_priors = segment_priors(AnatomicalVariation.sample_randomly(rng).create_planning_ct(true_ct, rng))

    in_loss = fov_mask & is_reliable
    if scoring_mask is None:
        scoring_mask = get_mask_array(true_priors.body) & fov_mask
    else:
        in_loss &= scoring_mask | (get_array_view(true_ct) < -900)
    masks: dict[MaskName, np.ndarray] = {
        "stale_body": get_mask_array(stale_priors.body),
        "stale_bone": get_mask_array(stale_priors.bone),
        "true_body": get_mask_array(true_priors.body),
        "true_bone": get_mask_array(true_priors.bone),
        "fov": fov_mask,
        "in_loss": in_loss,
        "scored": scoring_mask & is_reliable,
    }
    if not (masks["scored"] & fov_mask).any() or not (masks["stale_body"] & fov_mask).any():
        raise NoCommonTissueError
    volumes |= {"truth": get_array_view(true_ct), "cbct": get_array_view(cbct)}
    return _crop_to_sample(entry, scans, true_ct, deform, volumes, masks, to_planning)


def _move_to_planning_grid(reference: Scan, planning: Scan) -> tuple[Scan, np.ndarray]:
    """Return `reference` aligned to and completed with the planning CT, and the mask of the voxels that it covers.

    The reference of another day is interpolated anyway. On this grid, the network's inputs are resampled as in a check.
    """
    to_reference = _align_to_reference(reference, planning, segment_priors(planning.image))
    image, extent = _resample_with_extent(reference.image, planning.image, to_reference)
    is_covered = get_mask_array(extent)
    hu = np.where(is_covered, get_array_view(image), get_array_view(planning.image))
    return Scan(create_image_like(hu, planning.image), reference.source), is_covered


def _compute_planning_volumes(
    cbct: sitk.Image, planning_ct: sitk.Image, priors: SegmentationPriors, fov: sitk.Image, with_guide: bool
) -> dict[VolumeName, np.ndarray]:
    """Return the volumes that depend on the planning CT."""
    network_input = build_network_input(cbct, planning_ct, priors, fov, use_shading_correction=True, guided=with_guide)
    volumes: dict[VolumeName, np.ndarray] = {
        "harmonised": _paste_block(network_input.cbct_hu, network_input.box, planning_ct),
        "planning": get_array_view(planning_ct),
    }
    if network_input.deformed_planning_hu is not None:
        volumes["deformed"] = network_input.deformed_planning_hu
    return volumes


def _deform_reference(
    ct: sitk.Image, priors: SegmentationPriors, cbct: sitk.Image, fov: sitk.Image
) -> tuple[sitk.Image, np.ndarray]:
    """Return `ct` deformed to the CBCT, and the mask of its reliable voxels.

    A deformation cannot move gas. So a voxel is unreliable within 2 mm of gas in one scan and tissue in the other.
    """
    network_input = build_network_input(cbct, ct, priors, fov, use_shading_correction=True)
    ct_hu = deform_ct_to_cbct(ct, network_input.cbct_hu, network_input.fov, network_input.box)
    cbct_hu = _paste_block(network_input.cbct_hu, network_input.box, ct)
    mismatched_gas = (np.minimum(cbct_hu, ct_hu) < -600) & (np.maximum(cbct_hu, ct_hu) > -200)
    return create_image_like(ct_hu, ct), ~dilate(mismatched_gas, 2.0, get_spacing_zyx(ct))


def _crop_to_sample(
    entry: DatasetEntry,
    scans: dict[str, Scan],
    reference_ct: sitk.Image,
    deform: bool,
    volumes: dict[VolumeName, np.ndarray],
    masks: dict[MaskName, np.ndarray],
    to_planning: sitk.Transform,
) -> TrainingSample:
    """Crop the volumes and masks to the slices that the CBCT shows, and to the width of the body in those slices."""
    spacing_mm = get_spacing_zyx(reference_ct)
    visible_body = masks["stale_body"] & masks["fov"]
    slice_range = find_bounding_box(masks["scored"] | visible_body if entry.has_planning else masks["scored"])[0]
    any_body = (masks["stale_body"] | masks["true_body"] | masks["scored"])[slice_range]
    box = (slice_range, *find_bounding_box(any_body, BODY_SEARCH_MARGIN_MM / spacing_mm)[1:])
    centre_y, centre_x = find_centre_yx(visible_body)

    fingerprints = set(entry.description.fingerprints or ()) | _hash_patient_id(scans["cbct"])
    for role in scans.keys() & {"ct", "pct"}:
        fingerprints |= compute_patient_fingerprints(scans[role])
    acquisition = {name: scans["cbct"].tags.get(keyword) for name, keyword in ACQUISITION_KEYWORDS.items()}
    metadata = SampleMetadata(
        patient=entry.patient,
        scan=entry.scan,
        description=entry.description.merge_with_defaults(ScanSidecar.parse(acquisition)),
        has_planning=entry.has_planning,
        deformed=deform,
        fingerprints=tuple(sorted(fingerprints)),
        spacing_mm=tuple(spacing_mm),
        middle_yx=(centre_y - box[1].start, centre_x - box[2].start),
        index_to_planning=_compute_index_matrix(reference_ct, box, to_planning).tolist(),
    )
    sample = TrainingSample.from_arrays(
        metadata, {name: hu[box] for name, hu in volumes.items()}, {name: mask[box] for name, mask in masks.items()}
    )
    description = metadata.description.merge_with_defaults(ScanSidecar(site=sample.detect_body_site().value))
    return replace(sample, metadata=metadata.copy_with_changes(description=description))


def _compute_index_matrix(ct: sitk.Image, box: Box, transform: sitk.Transform) -> np.ndarray:
    """Return the 3 × 4 matrix that maps an index (x, y, z) within `box` of `ct` through the rigid `transform`."""
    indices = np.vstack([np.eye(3)[::-1], np.zeros(3)]) + [side.start for side in box]
    *axis_points, origin = (
        np.array(transform.TransformPoint(point)) for point in indices_to_points(ct, indices).tolist()
    )
    return np.column_stack([*(axis_points - origin), origin])


def _align_to_reference(scan: Scan, reference: Scan, priors: SegmentationPriors) -> sitk.Transform:
    """Return the transform from `reference` to `scan`: the identity for one frame, or without frames one grid."""
    has_frames = scan.frame_uid and reference.frame_uid
    if (
        scan.frame_uid == reference.frame_uid
        if has_frames
        else scan.image.IsSameImageGeometryAs(reference.image, 1e-3, 1e-3)
    ):
        return sitk.Euler3DTransform()
    return RigidRegistration(
        scan.image, compute_signal_hull(scan.image), reference.image, priors.body
    ).search_globally()


def _resample_with_extent(
    image: sitk.Image, grid: sitk.Image, transform: sitk.Transform
) -> tuple[sitk.Image, sitk.Image]:
    """Return `image` on `grid`, and the mask of the part of `grid` that `image` covers."""
    extent = create_image_like(np.ones(get_array_view(image).shape, bool), image)
    return resample_image(image, grid, AIR_HU, transform), resample_image(extent, grid, 0, transform)


def _remove_hu_offset(
    cbct: sitk.Image, to_cbct: sitk.Transform, ct: sitk.Image, scoring_mask: np.ndarray | None
) -> sitk.Image:
    """Subtract 1000 from a CBCT that stores HU + 1000, as one SynthRAD centre does.

    Its blank voxels are at −1000, so the offset shows only in a comparison with the CT's soft tissue.
    """
    cbct_hu = get_array_view(resample_image(cbct, ct, AIR_HU, to_cbct))
    soft_tissue = (np.abs(get_array_view(ct)) < 100) & (cbct_hu > AIR_HU)
    if scoring_mask is not None:
        soft_tissue &= scoring_mask
    has_offset = soft_tissue.any() and np.median(cbct_hu[soft_tissue]) > 550
    return sitk.Clamp(cbct - 1000.0, lowerBound=AIR_HU) if has_offset else cbct


def _read_scoring_mask(mask: Scan, reference: Scan) -> np.ndarray:
    if not mask.image.IsSameImageGeometryAs(reference.image, 1e-3, 1e-3):
        raise InputError(
            f"{mask.source}: the mask's grid is not that of {reference.source}. Save the mask on the CT's grid."
        )
    scoring_mask = get_array_view(mask.image) > 0
    if not scoring_mask.any():
        raise InputError(f"{mask.source}: the mask is empty. Mark the voxels to score, or remove the file.")
    return scoring_mask


def _require_same_anatomy(
    scan: Scan,
    resampled_image: sitk.Image,
    reference: Scan,
    priors: SegmentationPriors,
    fov: sitk.Image,
    min_correlation: float,
) -> None:
    correlation = compute_anatomy_correlation(resampled_image, reference.image, priors.body, fov)
    if correlation < min_correlation:
        could_be_another_day = correlation >= _MIN_DIFFERENT_DAY_CORRELATION
        raise InputError(
            f"{scan.source}: the image does not show the anatomy of {reference.source} (their detail correlates by "
            f"{correlation:.2f}; expected at least {min_correlation}). Check that they are one patient's, and aligned."
            + (" If they are of different days, set `deform`." if could_be_another_day else "")
        )


def _paste_block(block_hu: np.ndarray, box: Box, ct: sitk.Image) -> np.ndarray:
    """Return a copy of the voxels of `ct`, with `block_hu` in `box`."""
    hu = get_array_view(ct).copy()
    hu[box] = block_hu
    return hu
