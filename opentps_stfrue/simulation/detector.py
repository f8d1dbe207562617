"""The errors with which a CBCT scanner measures line integrals, such as beam hardening, scatter and truncation.

Sinograms are [view, bin, row]. A line integral is either a thickness of water in mm, or an optical depth: the negative
logarithm of the transmitted fraction of the beam.
"""

import numpy as np
from scipy import ndimage, signal

from opentps_stfrue.imaging.arrays import compute_block_means
from opentps_stfrue.simulation.random_fields import generate_smooth_noise
from opentps_stfrue.simulation.scanner import CbctScanner

WATER_ATTENUATION_PER_MM = 0.02

ATTENUATION_BY_ENERGY = ((0.0268, 2.15), (0.0206, 1.12), (0.0171, 0.62))
"""At 40, 60 and 100 keV: water's attenuation per mm, and bone's excess over water relative to that at a CT's 65 keV.

Both follow from NIST's mass attenuation coefficients (Hubbell and Seltzer), for cortical bone of 1.92 g/cm³.
"""

# The weights of those three energies at about 140 kVp and at about 80 kVp.
_HARD_SPECTRUM = np.array([0.15, 0.45, 0.4])
_SOFT_SPECTRUM = np.array([0.5, 0.45, 0.05])

_HALF_FAN_OVERLAP_MM = 25.0
"""The shifted detector of a half-fan scan extends this far beyond the axis of rotation."""


def simulate_measurement(
    water_mm: np.ndarray,
    bone_mm: np.ndarray,
    bin_positions_mm: np.ndarray,
    slice_mm: float,
    scanner: CbctScanner,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the sinogram that `scanner` measures, in mm of water.

    Args:
        water_mm: The true sinogram.
        bone_mm: The part of `water_mm` that is bone's attenuation in excess of soft tissue's.
        bin_positions_mm: The signed distance of each bin from the axis of rotation.
        slice_mm: The distance between slices.
        scanner: The size of each error.
        rng: The source of the noise and of the shapes of the errors.
    """
    bin_mm = float(bin_positions_mm[1] - bin_positions_mm[0])
    view_count = len(water_mm)
    optical_depth = WATER_ATTENUATION_PER_MM * _apply_beam_hardening(water_mm, bone_mm, scanner)
    depths_in_fov = optical_depth[:, np.abs(bin_positions_mm) < scanner.fov_radius_mm][::4]
    # The optical depth of the thick part of the patient, at which the scatter and the noise are specified.
    reference_depth = float(np.percentile(depths_in_fov[depths_in_fov >= min(0.5, depths_in_fov.max())], 70))
    bowtie_transmission = np.exp(-rng.uniform(0, 2) * np.tanh((bin_positions_mm[:, None] / 130) ** 2))
    primary = bowtie_transmission * np.exp(-optical_depth)

    scatter_sigma = scanner.scatter_sigma_mm / np.array([np.inf, bin_mm, slice_mm])
    is_irradiated = compute_redundancy_weights(bin_positions_mm, scanner)[:, None] > 0
    scatter = _apply_wide_gaussian(primary * optical_depth * is_irradiated, scatter_sigma)
    is_reference = is_irradiated & (optical_depth > 0.95 * reference_depth) & (optical_depth <= 1.05 * reference_depth)
    scatter *= scanner.scatter_to_primary_ratio / float(np.median(scatter[is_reference] / primary[is_reference]))
    intensity = primary + np.maximum(scatter, -0.3 * primary)
    intensity += scanner.detector_lag * (_compute_afterglow(intensity) - intensity)

    # Poisson noise, at the dose that gives about `noise_hu` after the ramp filter.
    noise_sigma = scanner.noise_hu / 1000 * WATER_ATTENUATION_PER_MM * bin_mm
    noise_sigma *= (scanner.view_count * 12) ** 0.5 / (0.7 * np.pi)
    optical_depth = -np.log(intensity / bowtie_transmission)
    if scanner.saturation_mm:
        saturation_depth = WATER_ATTENUATION_PER_MM * scanner.saturation_mm
        optical_depth -= saturation_depth * np.tanh(optical_depth / saturation_depth)
    relative_noise = np.exp((optical_depth - reference_depth).clip(max=3) / 2)
    optical_depth += rng.standard_normal(optical_depth.shape, "f4") * noise_sigma * relative_noise

    detector_shape = optical_depth.shape[1:]
    gantry_phase = np.linspace(0, rng.uniform(1, 2) * np.pi, view_count, dtype="f4") + rng.uniform(0, 7)
    bowtie_pattern = generate_smooth_noise(detector_shape, np.array([60 / bin_mm, 300 / slice_mm]), rng)
    optical_depth += scanner.bowtie_error * np.cos(gantry_phase)[:, None, None] * bowtie_pattern
    gain_pattern = generate_smooth_noise(detector_shape, np.array([1, 8 / slice_mm]), rng)
    optical_depth += scanner.detector_gain_sigma * gain_pattern
    return _truncate_views(optical_depth, bin_positions_mm, scanner, rng) / WATER_ATTENUATION_PER_MM


def compute_redundancy_weights(bin_positions_mm: np.ndarray, scanner: CbctScanner) -> np.ndarray:
    """Return each bin's weight in the reconstruction. The weights of two opposite rays have a mean of 1."""
    relative_positions = (bin_positions_mm / _HALF_FAN_OVERLAP_MM).clip(-1, 1)
    return 1 + scanner.is_half_fan * np.sin(np.float32(np.pi / 2) * relative_positions)


def _apply_beam_hardening(water_mm: np.ndarray, bone_mm: np.ndarray, scanner: CbctScanner) -> np.ndarray:
    """Apply Beer's law over the scanner's spectrum, calibrated so that 200 mm of water is measured correctly."""
    spectrum = (_HARD_SPECTRUM + scanner.spectrum_softness * (_SOFT_SPECTRUM - _HARD_SPECTRUM)).tolist()

    def compute_optical_depth(water_mm: np.ndarray, bone_mm: np.ndarray) -> np.ndarray:
        transmissions = (
            weight * np.exp(-(water_attenuation * (water_mm + (bone_excess - 1) * bone_mm)).clip(max=30))
            for weight, (water_attenuation, bone_excess) in zip(spectrum, ATTENUATION_BY_ENERGY, strict=True)
        )
        return -np.log(sum(transmissions))

    mm_per_optical_depth = float(200 / compute_optical_depth(np.array(200.0), np.array(0.0)))
    uncorrected_mm = compute_optical_depth(water_mm, bone_mm) * mm_per_optical_depth
    return water_mm + scanner.beam_hardening * (uncorrected_mm - water_mm)


def _compute_afterglow(intensity: np.ndarray) -> np.ndarray:
    """Return the exponential moving average of `intensity` over the views, starting in a steady state."""
    numerator = np.array([0.2], "f4")
    denominator = np.array([1, -0.8], "f4")
    return signal.lfilter(numerator, denominator, intensity - intensity[0], axis=0) + intensity[0]


def _apply_wide_gaussian(sinogram: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """Apply a Gaussian filter of `sigma` elements along each axis. For speed, it runs on 4 × 4 bins and slices."""
    block_shape = np.array([1, 4, 4])
    coarse = compute_block_means(sinogram, block_shape)
    coarse = ndimage.gaussian_filter(coarse, sigma / block_shape, mode="nearest", truncate=3)
    expanded = coarse.repeat(4, axis=1).repeat(4, axis=2)[:, : sinogram.shape[1], : sinogram.shape[2]]
    return ndimage.uniform_filter(expanded, (1, 5, 5), mode="nearest")


def _truncate_views(
    optical_depth: np.ndarray, bin_positions_mm: np.ndarray, scanner: CbctScanner, rng: np.random.Generator
) -> np.ndarray:
    """Replace the bins beyond the detector by the last measured value, decaying to 0 over about `extrapolation_mm`.

    The distance varies slowly around the patient, so that one image can have both a bright and a dark rim.
    """
    measured_bins = np.flatnonzero(np.abs(bin_positions_mm) <= scanner.fov_radius_mm)
    nearest_bins = np.arange(len(bin_positions_mm)).clip(measured_bins[0], measured_bins[-1])
    distances_mm = np.abs(bin_positions_mm - bin_positions_mm[nearest_bins])
    view_angles = np.arange(len(optical_depth), dtype="f4")[:, None] * np.pi / scanner.view_count
    variation = rng.uniform(0, 1.2) * np.cos(view_angles + rng.uniform(0, 7)) * np.sign(bin_positions_mm)
    relative_distances = (distances_mm / scanner.extrapolation_mm * np.exp(variation)).clip(max=1)
    return optical_depth[:, nearest_bins] * np.cos(np.pi / 2 * relative_distances)[..., None] ** 2
