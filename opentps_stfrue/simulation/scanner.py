"""The settings and imperfections of a simulated CBCT scanner, sampled from intervals that cover real scanners."""

from dataclasses import dataclass
from typing import Self

import numpy as np

_MAX_FULL_FAN_DIAMETER_MM = 300.0
_SOURCE_DISTANCE_MM = 1000.0


@dataclass(frozen=True)
class CbctScanner:
    """The parameters of one simulated scan.

    Attributes:
        fov_diameter_mm: The diameter of the field of view that the detector covers. None covers any patient.
        length_mm: The length of the field of view on the axis of rotation. None covers any patient.
        source_distance_mm: The distance from the source to the axis, which sets the cone angle.
        view_count: The number of projections in half a turn.
        missing_view_fraction: The fraction of the views that is not used, which causes undersampling streaks.
        spectrum_softness: From 0 for a spectrum of about 140 kVp to 1 for about 80 kVp.
        beam_hardening: The fraction of the beam hardening error that the scanner leaves uncorrected.
        scatter_to_primary_ratio: The uncorrected scatter behind the thick part of the patient. A negative value is an
            over-correction.
        scatter_sigma_mm: The width of the Gaussian scatter kernel on the detector.
        bowtie_error: The error in the logarithm of the signal from a bow-tie filter that shifts with the gantry angle.
        detector_lag: The fraction of each view's signal that the detector releases in later views.
        detector_gain_sigma: The standard deviation of the detector elements' gains, which causes ring artefacts.
        saturation_mm: The thickness of water under which the detector saturates, which darkens the skin.
        metal_excess: How much more than its saturated value in the CT a metal attenuates, as a multiple of that value.
        noise_hu: The standard deviation of the noise in the reconstructed image.
        extrapolation_mm: How far a truncated view is extrapolated. Too short a distance causes a bright rim, and too
            long a distance a dark one.
        motion_mm: The amplitude of the patient's motion during the scan.
        breathing_mm: The standard deviation of the lungs' position along z during the scan.
        blur_mm: The standard deviation of the scanner's point spread function.
        resampling_blur_voxels: The additional blur from resampling to the CT's grid.
        denoising_hu: The contrast under which an iterative reconstruction removes fine detail, or 0.
        max_hu: The value at which the exported image saturates.
        gain: The factor on all attenuation values.
        offset_hu: The offset of all values.
        shading_sigma: The standard deviation of a smooth logarithmic gain. It represents the effects that are not
            modelled: the heel effect, glare, the couch and the arms.
    """

    fov_diameter_mm: float | None
    length_mm: float | None
    source_distance_mm: float
    view_count: int
    missing_view_fraction: float
    spectrum_softness: float
    beam_hardening: float
    scatter_to_primary_ratio: float
    scatter_sigma_mm: float
    bowtie_error: float
    detector_lag: float
    detector_gain_sigma: float
    saturation_mm: float
    metal_excess: float
    noise_hu: float
    extrapolation_mm: float
    motion_mm: float
    breathing_mm: float
    blur_mm: float
    resampling_blur_voxels: float
    denoising_hu: float
    max_hu: float
    gain: float
    offset_hu: float
    shading_sigma: float

    @classmethod
    def sample_randomly(
        cls,
        rng: np.random.Generator,
        severity: float = 1.0,
        fov_diameter_mm: float | None = None,
        length_mm: float | None = None,
    ) -> Self:
        """Return a random scanner. `severity` scales every imperfection, so 0 gives an ideal scanner."""

        def sample_error(low: float, high: float, probability: float = 1.0) -> float:
            return severity * rng.uniform(low, high) * (rng.random() < probability)

        corrects_scatter = rng.random() < 0.5
        is_uncalibrated = rng.random() < 0.15
        return cls(
            fov_diameter_mm=fov_diameter_mm,
            length_mm=length_mm,
            source_distance_mm=_SOURCE_DISTANCE_MM if severity else np.inf,
            view_count=int(rng.integers(100, 160)),
            missing_view_fraction=min(sample_error(0.1, 0.55, probability=0.25), 0.7),
            spectrum_softness=rng.uniform(0, 1),
            beam_hardening=min(sample_error(0.2, 1), 1),
            scatter_to_primary_ratio=sample_error(-0.2, 0.25) if corrects_scatter else sample_error(0.1, 1),
            scatter_sigma_mm=rng.uniform(40, 120),
            bowtie_error=sample_error(0, 0.12),
            detector_lag=sample_error(0, 0.015),
            detector_gain_sigma=sample_error(0, 0.004),
            saturation_mm=sample_error(2, 20, probability=0.25),
            metal_excess=sample_error(0, 2),
            noise_hu=sample_error(8, 40) + sample_error(0, 50, probability=0.15),
            extrapolation_mm=float(np.exp(rng.uniform(np.log(10), np.log(250)))),
            motion_mm=sample_error(0, 3),
            breathing_mm=sample_error(1, 4, probability=0.5),
            blur_mm=sample_error(0.3, 0.9),
            resampling_blur_voxels=sample_error(0, 0.45),
            denoising_hu=sample_error(30, 90, probability=0.25),
            max_hu=rng.uniform(1500, 3071) if severity and rng.random() < 0.2 else 7000.0,
            gain=float(np.exp(sample_error(-0.4, 0.2) if is_uncalibrated else sample_error(-0.2, 0.04))),
            offset_hu=sample_error(-80, 120) if is_uncalibrated else sample_error(-40, 40),
            shading_sigma=sample_error(0.01, 0.08),
        )

    @property
    def fov_radius_mm(self) -> float:
        """The radius of the field of view, which is infinite if the detector covers any patient."""
        return (self.fov_diameter_mm or np.inf) / 2

    @property
    def is_half_fan(self) -> bool:
        """Whether the detector is shifted to one side for a large field of view, which takes a whole turn."""
        return (self.fov_diameter_mm or 0) > _MAX_FULL_FAN_DIAMETER_MM

    def compute_fov_mask(self, z_mm: np.ndarray, y_mm: np.ndarray, x_mm: np.ndarray) -> np.ndarray:
        """Return the voxels that stay inside the cone throughout the orbit. The field narrows in its end slices."""
        radii_mm = np.hypot(y_mm[:, None], x_mm)
        half_lengths_mm = (self.length_mm or np.inf) / 2 * (1 - radii_mm / self.source_distance_mm)
        return (radii_mm < self.fov_radius_mm) & (np.abs(z_mm)[:, None, None] < half_lengths_mm)
