"""Simulating a treatment day from one real CT: a CBCT, the true CT of that day, and an earlier planning CT."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.imaging.arrays import AIR_HU, find_bounding_box
from opentps_stfrue.imaging.grid import create_image_like, crop_image, get_array_view, get_spacing_zyx, resample_image
from opentps_stfrue.imaging.registration.deformable import warp_ct, warp_mask
from opentps_stfrue.imaging.sidecar import ScanSidecar
from opentps_stfrue.simulation.cbct import remove_faint_detail, simulate_cbct
from opentps_stfrue.simulation.deformation import AnatomicalVariation
from opentps_stfrue.simulation.random_fields import generate_smooth_noise
from opentps_stfrue.simulation.scanner import CbctScanner
from opentps_stfrue.simulation.tissue_changes import TissueChanges, simulate_immobilisation_mask
from opentps_stfrue.synthesis.segmentation import segment_body

SIMULATED_SCANNER_NAME = "stfrue cone-beam simulator"

CBCT_LENGTH_MM = 180.0

_CT_OVERHANG_MM = 15.0
"""The CTs extend this far beyond each end of the CBCT."""

_STORED_SETTING_KEYS = {
    "surface_loss_mm": "lost_mm",
    "tumour_shrinkage_mm": "shrunk_mm",
    "organ_motion_mm": "organs_mm",
    "fov_diameter_mm": "field_mm",
    "view_count": "views",
    "spectrum_softness": "softness",
    "beam_hardening": "hardening",
    "scatter_to_primary_ratio": "scatter",
    "scatter_sigma_mm": "scatter_mm",
    "bowtie_error": "bowtie",
    "detector_lag": "lag",
    "detector_gain_sigma": "rings",
    "extrapolation_mm": "extension_mm",
    "resampling_blur_voxels": "regridding",
    "shading_sigma": "shading",
}
"""The key in scan.toml of each field of `AnatomicalVariation` and `CbctScanner` that is not stored under its name."""


@dataclass(frozen=True)
class TreatmentDay:
    """A simulated treatment day. All images share one grid.

    Attributes:
        images: The CBCT as "cbct", the true CT of the day as "ct", and the planning CT as "pct".
        description: The parameters of the simulation.
        structures: The masks of the structures at their positions in the planning CT, by name.
    """

    images: dict[str, sitk.Image]
    description: ScanSidecar
    structures: dict[str, sitk.Image]


def simulate_day(
    ct: sitk.Image,
    rng: np.random.Generator,
    augment: bool = False,
    structures: Mapping[str, sitk.Image] | None = None,
    fov_diameter_mm: float | None = None,
) -> TreatmentDay:
    """Simulate a treatment day, with a random part of `ct` as the patient.

    Args:
        ct: A real CT.
        rng: The source of all random choices.
        augment: Widen the ranges for training: from no anatomical change to a large one, and from clean scans to very
            poor ones.
        structures: Masks of structures of `ct`, by name. Those outside the selected part are omitted from the result.
        fov_diameter_mm: The diameter of the CBCT's field of view. By default it is random.
    """
    patient_ct, central_slice = select_scanned_region(ct, rng)
    if augment:
        patient_ct, central_slice = _augment_region(patient_ct, central_slice, rng)
    variation, severity = _sample_variation_and_severity(rng, augment)
    spacing_mm = get_spacing_zyx(patient_ct)
    field_mm = variation.create_displacement_field(patient_ct, rng)
    daily = TissueChanges(get_array_view(patient_ct), spacing_mm)
    planning = TissueChanges(get_array_view(warp_ct(patient_ct, field_mm)), spacing_mm)
    masks = {name: warp_mask(resample_image(mask, patient_ct), field_mm) for name, mask in (structures or {}).items()}

    daily_hu = _apply_tissue_changes(daily, rng, augment)
    planning_hu = _apply_tissue_changes(planning, rng, augment)
    if rng.random() < 0.3:  # Shading correction removes this change, so the bounds must be calibrated to hold it.
        daily_hu = daily_hu + daily.simulate_regional_density_change(float(rng.choice([-20, 20])), rng)
    if rng.random() < 0.3:
        planning_hu = planning_hu + planning.simulate_contrast_agent(rng)
    if rng.random() < 0.3:
        shell_hu = simulate_immobilisation_mask(planning.body, spacing_mm, rng.uniform(0, 5), rng)
        daily_hu = np.maximum(daily_hu, shell_hu * ~daily.body + AIR_HU * daily.body)
        planning_hu = np.maximum(planning_hu, shell_hu)

    fov_diameter_mm = fov_diameter_mm or _sample_fov_diameter_mm(daily, rng)
    scanner = CbctScanner.sample_randomly(rng, severity, fov_diameter_mm, CBCT_LENGTH_MM)
    off_centre_mm = 20 if augment else 6
    daily_ct = create_image_like(daily_hu, patient_ct)
    cbct_hu = get_array_view(simulate_cbct(daily_ct, scanner, rng, off_centre_mm, central_slice))
    volumes_hu = {"cbct": cbct_hu, "ct": add_ct_noise(daily_hu, rng), "pct": add_ct_noise(planning_hu, rng)}
    return TreatmentDay(
        {name: create_image_like(hu, patient_ct) for name, hu in volumes_hu.items()},
        _create_sidecar(variation, scanner, augment),
        {name: mask for name, mask in masks.items() if get_array_view(mask).any()},
    )


def select_scanned_region(ct: sitk.Image, rng: np.random.Generator) -> tuple[sitk.Image, float]:
    """Crop `ct` to a random section of the body and denoise it. Also return the slice index of its centre."""
    spacing_mm = get_spacing_zyx(ct)
    body_range = find_bounding_box(segment_body(get_array_view(ct), spacing_mm))[0]
    in_plane_box = find_bounding_box(get_array_view(ct) > -500, 30 / spacing_mm)[1:]
    cbct_slice_count = round(CBCT_LENGTH_MM / spacing_mm[0])
    overhang_slice_count = round(_CT_OVERHANG_MM / spacing_mm[0])
    max_offset = max(body_range.stop - body_range.start - cbct_slice_count, 0)
    cbct_start = body_range.start + int(rng.integers(max_offset + 1))
    cbct_stop = cbct_start + cbct_slice_count
    ct_start = max(cbct_start - overhang_slice_count, body_range.start)
    ct_stop = min(cbct_stop + overhang_slice_count, body_range.stop)
    cropped_ct = crop_image(ct, (slice(ct_start, ct_stop), *in_plane_box))
    return remove_ct_noise(cropped_ct), (cbct_start + min(cbct_stop, ct_stop) - 1) / 2 - ct_start


def _augment_region(ct: sitk.Image, central_slice: float, rng: np.random.Generator) -> tuple[sitk.Image, float]:
    """Sometimes add metal to `ct`, and move a `ct` that is shorter than the CBCT to any position in the cone."""
    spacing_mm = get_spacing_zyx(ct)
    if rng.random() < 0.25:
        hu = get_array_view(ct)
        ct = create_image_like(hu + TissueChanges(hu, spacing_mm).simulate_metal(rng), ct)
    free_slice_count = max(0.9 * CBCT_LENGTH_MM / spacing_mm[0] - ct.GetDepth(), 0)
    return ct, central_slice + free_slice_count * rng.uniform(-0.5, 0.5)


def _sample_fov_diameter_mm(anatomy: TissueChanges, rng: np.random.Generator) -> float:
    """Return the field of a full-fan or a half-fan scan. Clinics scan most chests with a half fan."""
    return rng.uniform(220, 280) if rng.random() < (0.3 if anatomy.is_chest else 0.6) else 460.0


def remove_ct_noise(ct: sitk.Image) -> sitk.Image:
    """Remove fine detail of less than about 30 HU, and keep edges."""
    return create_image_like(remove_faint_detail(get_array_view(ct).clip(AIR_HU), 0.8, 30), ct)


def add_ct_noise(hu: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add white noise outside air. Each CT gets independent noise, so a network cannot copy it from another CT."""
    return np.rint(hu + (hu > AIR_HU + 50) * rng.uniform(5, 12) * rng.standard_normal(hu.shape, "f4")).clip(AIR_HU)


def _sample_variation_and_severity(rng: np.random.Generator, augment: bool) -> tuple[AnatomicalVariation, float]:
    """Return the size of the anatomical change, and the severity of the scanner's imperfections."""
    variation = AnatomicalVariation.sample_randomly(rng)
    severity = rng.uniform(0.7, 1.3)
    if augment:
        severity = rng.uniform(0, 0.2) if rng.random() < 0.1 else rng.uniform(0.3, 1.5)
        variation = replace(variation, organ_motion_mm=rng.uniform(0, 9), shift_mm=float(rng.choice([1, 2, 4])))
        if rng.random() < 0.2:
            variation = replace(variation, surface_loss_mm=rng.uniform(-2, 2))
        if rng.random() < 0.05:
            variation = AnatomicalVariation(surface_loss_mm=0)
    return variation, severity


def _apply_tissue_changes(changes: TissueChanges, rng: np.random.Generator, augment: bool) -> np.ndarray:
    """Return `changes.hu` with a random selection of tissue changes. Where two overlap, the larger one applies.

    With `augment`, the density of the lungs varies more on some days and less on others.
    """
    hu = changes.hu
    for probability, simulate_change in (
        (0.3, lambda: changes.simulate_gas_pockets(rng)),
        (0.4, lambda: changes.simulate_filled_cavities(rng)),
        (0.4 if augment else 0.0, lambda: changes.simulate_soft_tissue_exchange(rng)),
        (0.2, lambda: changes.simulate_effusion(rng.uniform(10, 45))),
        (0.2, lambda: changes.simulate_atelectasis(rng)),
    ):
        if rng.random() < probability:
            change_hu = simulate_change()
            hu = np.where(np.abs(change_hu) > np.abs(hu - changes.hu), changes.hu + change_hu, hu)
    aeration = (hu / AIR_HU * 2).clip(0, 1)  # It is 0 where the lung is now filled with fluid.
    unevenness = generate_smooth_noise(changes.hu.shape, 70 / changes.spacing_mm, rng)
    lung_change_hu = (rng.uniform(-40, 60) + 15 * unevenness) * (rng.choice([0.3, 1, 3]) if augment else 1)
    return (hu + aeration * changes.simulate_lung_density_change(lung_change_hu)).clip(AIR_HU)


def _create_sidecar(variation: AnatomicalVariation, scanner: CbctScanner, augment: bool) -> ScanSidecar:
    parameters = vars(variation) | vars(scanner)
    return ScanSidecar(
        scanner=SIMULATED_SCANNER_NAME,
        protocol="augmented" if augment else "standard",
        simulated=True,
        settings={_STORED_SETTING_KEYS.get(name, name): round(value, 3) for name, value in parameters.items()},
    )
