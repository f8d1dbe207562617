"""A digital neck phantom, for the demo and for tests."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from opentps_stfrue.imaging.arrays import AIR_HU
from opentps_stfrue.imaging.grid import create_image_like

_HALF_EXTENTS_XYZ_MM = (112, 104, 56)


def create_neck_phantom(spacing_mm: float = 2.0, fat_loss_mm: float = 0.0) -> tuple[sitk.Image, dict[str, sitk.Image]]:
    """Return a CT of a neck, and the masks of its structures by name.

    The target lies on the patient's left, so that a beam from that side stops just before the spinal cord.

    Args:
        spacing_mm: The edge length of the voxels.
        fat_loss_mm: The thickness of the fat that is removed all around the neck, at most 10.
    """
    x, y, z = (np.arange(-half_mm + spacing_mm / 2, half_mm, spacing_mm) for half_mm in _HALF_EXTENTS_XYZ_MM)
    grid = sitk.Image([len(x), len(y), len(z)], sitk.sitkUInt8)
    grid.SetOrigin((x[0], y[0], z[0]))
    grid.SetSpacing([spacing_mm] * 3)
    z, y, x = np.meshgrid(z, y, x, indexing="ij")

    def create_ellipsoid(centre_mm: tuple[float, float, float], radii_mm: tuple[float, float, float]) -> np.ndarray:
        return np.linalg.norm((np.stack([x, y, z], axis=-1) - centre_mm) / radii_mm, axis=-1) <= 1

    def create_cylinder(centre_xy_mm: tuple[float, float], radii_xy_mm: tuple[float, float]) -> np.ndarray:
        return create_ellipsoid((*centre_xy_mm, 0), (*radii_xy_mm, np.inf))

    structures = {
        "CTV": create_ellipsoid((33, 18, 0), (16, 17, 18)),
        "SpinalCord": create_cylinder((0, 24), (5, 5)) & (np.abs(z) < 44),
        "RightParotid": create_ellipsoid((-54, -6, 8), (11, 15, 20)),
    }
    couch = (np.abs(y - 86) < 3) & (np.abs(x) < 104)
    fat = create_ellipsoid((0, 0, -20), (84 - fat_loss_mm, 78 - fat_loss_mm, 260))
    muscle = create_ellipsoid((0, 4, -20), (67, 64, 260))
    jaw = create_ellipsoid((0, -12, 34), (50, 50, 400)) & ~create_cylinder((0, -8), (43, 46)) & (y < -22) & (z > 14)
    airway = create_cylinder((0, -28), (11, 8))
    spine = create_cylinder((0, 3), (15, 12)) | create_cylinder((0, 24), (13, 13)) | create_cylinder((0, 42), (4, 12))
    marrow = create_cylinder((0, 3), (11, 8))
    is_vertebra_level = z % 22 < 17
    spinal_canal = create_cylinder((0, 24), (9, 9))

    hu = np.full(x.shape, AIR_HU)
    for mask, value_hu in (
        (couch, 150),
        (fat, -95),
        (muscle, 45),
        (structures["RightParotid"], -15),
        (structures["CTV"], 65),
        (jaw, 950),
        (airway, AIR_HU),
        (spine & is_vertebra_level, 700),
        (marrow & is_vertebra_level, 260),
        (spinal_canal, 25),
    ):
        hu[mask] = value_hu
    ct = create_image_like(np.rint(ndimage.gaussian_filter(hu, 0.5)), grid)
    return ct, {name: create_image_like(mask, grid) for name, mask in structures.items()}
