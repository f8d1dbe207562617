"""A second simulator, which the starter model never learns from: a plain change of weight, and drawn artefacts."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from opentps_stfrue.imaging.arrays import AIR_HU
from opentps_stfrue.imaging.grid import create_image_like, get_array_view, get_spacing_zyx
from opentps_stfrue.simulation.deformation import AnatomicalVariation
from opentps_stfrue.simulation.random_fields import generate_smooth_noise


def change_weight(ct: sitk.Image, loss_mm: float, rng: np.random.Generator, deform_mm: float = 0.0) -> sitk.Image:
    """Move the skin in by about `loss_mm` (out, if negative), and deform the rest smoothly by about `deform_mm`."""
    return AnatomicalVariation(-loss_mm, deformation_mm=deform_mm).create_planning_ct(ct, rng)


def simulate_image_space_cbct(
    ct: sitk.Image, rng: np.random.Generator, severity: float = 1.0, field_mm: float | None = None
) -> sitk.Image:
    """On the CT's grid, and blank outside a cylinder `field_mm` across. At severity 0 only that cut is left."""
    spacing = get_spacing_zyx(ct)
    mu = (1 - get_array_view(ct) / AIR_HU).clip(0)  # attenuation relative to water
    shape, tissue = mu.shape, mu > 0.5
    centre = np.array(ndimage.center_of_mass(tissue.sum(axis=0))) + rng.normal(0, 6, 2) / spacing[1:]
    y, x = ((np.arange(n, dtype="f4") - c) * s for n, c, s in zip(shape[1:], centre, spacing[1:], strict=True))
    y, x = y[:, None].astype("f4"), x[None].astype("f4")
    radius_mm = np.hypot(y, x)

    def amount(low: float, high: float) -> float:
        return severity * rng.uniform(low, high)

    def smooth(scale_mm: float) -> np.ndarray:
        return generate_smooth_noise(shape, scale_mm / spacing, rng)

    def blur(array: np.ndarray, sigma_mm: float) -> np.ndarray:
        return ndimage.gaussian_filter(array, (0, *(sigma_mm / spacing[1:])), truncate=3)

    mu -= amount(-0.1, 0.3) * (mu - 1.1).clip(0)  # beam hardening
    mu = blur(mu, amount(0, 0.55) * spacing[1])
    mu += amount(0.02, 0.22) * (1 + 0.3 * smooth(40)) * (blur(mu, rng.uniform(8, 25)) - mu)  # scatter
    mu *= 1 - amount(0, 0.2) * blur(tissue.astype("f4"), 30) ** 2  # cupping
    mu *= np.exp(amount(-0.2, 0.05) + amount(0.02, 0.14) * smooth(90) + amount(0, 0.025) * smooth(25))

    for _ in range(6):  # streaks
        angle = rng.uniform(0, np.pi)
        across_mm = y * np.cos(angle) + x * np.sin(angle) + radius_mm.max()
        lines = generate_smooth_noise(
            (shape[0], int(across_mm.max()) + 2), np.array([10 / spacing[0], rng.uniform(2, 9)]), rng
        )
        mu += amount(0, 0.014) * lines[:, across_mm.astype(int)] * smooth(70)
    rings = generate_smooth_noise((shape[0], int(radius_mm.max()) + 2), np.array([10 / spacing[0], 3]), rng)
    mu += amount(0, 0.01) * rings[:, radius_mm.astype(int)]
    noise = blur(rng.standard_normal(shape, "f4"), rng.uniform(0.2, 0.8) * spacing[1])
    mu += amount(0.005, 0.04) * noise / noise.std()

    if field_mm is not None:
        to_edge_mm = field_mm / 2 - radius_mm
        mu *= 1 + (amount(-0.1, 0.3) + amount(0, 0.2) * smooth(120)) * np.exp(-to_edge_mm.clip(0) / rng.uniform(4, 12))
        mu *= to_edge_mm > 0
    return create_image_like(np.rint(AIR_HU * (1 - mu.clip(0))), ct)
