"""The self-check: a comparison of the synthetic CT (sCT) with the planning CT in soft tissue.

Soft tissue keeps its HU between days, so a difference there is an error of the sCT, or a sign of another patient's
scan. Arrays are [z, y, x] on one grid. They are averaged over cells of about 4.5 mm, which removes the noise.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from opentps_stfrue.imaging.arrays import AIR_HU, compute_block_means, compute_block_shape
from opentps_stfrue.synthesis.network_input import NoCommonTissueError
from opentps_stfrue.synthesis.quality_control.bone_match import correlate_inner_detail, measure_bone_match

SOFT_TISSUE_CELL_MM = 4.5
_REGION_MM = 40.0
_MIN_CELL_COUNT = 50
_MIN_SHARED_FRACTION = 0.6
_MIN_CORRELATION = 0.4
_MIN_BONE_MATCH = 0.58
_MIN_JOINT_MATCH = 1.65
"""A lower bone match, as in coarse or noisy scans, passes if 2 × its value + the detail correlation exceeds this."""


@dataclass(frozen=True)
class SoftTissueAgreement:
    """The agreement of an sCT with the planning CT, where both show soft tissue.

    Attributes:
        bias_hu: The median of the sCT minus the planning CT.
        regional_hu: The median, over 40 mm regions, of the absolute regional bias. It measures residual shading.
        shared_fraction: The fraction of the planning CT's soft tissue in the field of view where the two images differ
            by less than 400 HU.
        correlation: The concordance of the planning CT with the corrected CBCT over the field of view, or 1 if the
            planning CT is uniform. The sCT is not used, because the network can copy the planning CT's body and bone
            masks into it.
        bone_match: The correlation of small blocks of the planning CT's bone with the CBCT, each at its best shift.
        detail_correlation: The correlation of the CBCT's detail with the deformed planning CT's inside the patient, or
            1 if the model uses no deformed planning CT.
    """

    bias_hu: float
    regional_hu: float
    shared_fraction: float
    correlation: float
    bone_match: float = 1.0
    detail_correlation: float = 1.0

    @property
    def is_same_anatomy(self) -> bool:
        """Whether both scans show one patient. Shading correction fits any soft tissue, so bone must match too."""
        is_same_skeleton = (
            self.bone_match > _MIN_BONE_MATCH or 2 * self.bone_match + self.detail_correlation > _MIN_JOINT_MATCH
        )
        return self.shared_fraction > _MIN_SHARED_FRACTION and self.correlation > _MIN_CORRELATION and is_same_skeleton


def measure_soft_tissue_agreement(
    sct_hu: np.ndarray,
    cbct_hu: np.ndarray,
    planning_hu: np.ndarray,
    body: np.ndarray,
    fov: np.ndarray,
    spacing_mm: np.ndarray,
    guide_hu: np.ndarray | None = None,
) -> SoftTissueAgreement:
    """Compare the sCT and the CBCT with the planning CT inside `body` and `fov`. `guide_hu` is its deformed version.

    Raises:
        NoCommonTissueError: The scans share too little soft tissue.
    """
    cell_shape = compute_block_shape(fov.shape, spacing_mm, SOFT_TISSUE_CELL_MM)
    sct_cells, planning_cells, soft_tissue = average_soft_tissue_cells(sct_hu, planning_hu, body & fov, spacing_mm)
    difference_hu = sct_cells - planning_cells
    shared_tissue = soft_tissue & (np.abs(difference_hu) < 400)
    if not shared_tissue.any():
        raise NoCommonTissueError
    region_indices = (np.argwhere(shared_tissue) * cell_shape * spacing_mm // _REGION_MM).astype(int)
    _, region_labels, cell_counts = np.unique(region_indices, axis=0, return_inverse=True, return_counts=True)
    region_biases_hu = np.abs(ndimage.median(difference_hu[shared_tissue], region_labels, np.arange(len(cell_counts))))
    return SoftTissueAgreement(
        float(np.median(difference_hu[shared_tissue])),
        float(np.quantile(region_biases_hu, 0.5, weights=cell_counts, method="inverted_cdf")),
        float(shared_tissue.sum() / soft_tissue.sum()),
        _compute_concordance(cbct_hu, planning_hu, fov, cell_shape),
        measure_bone_match(cbct_hu, planning_hu, body, fov, spacing_mm),
        1.0 if guide_hu is None else correlate_inner_detail(cbct_hu, guide_hu, body & fov, spacing_mm),
    )


def average_soft_tissue_cells(
    daily_hu: np.ndarray, planning_hu: np.ndarray, mask: np.ndarray, spacing_mm: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Average both images in each cell, over the voxels of `mask` that are soft tissue in the planning CT.

    Returns:
        The cell means of `daily_hu`, those of `planning_hu`, and the mask of the cells that are mostly such voxels.

    Raises:
        NoCommonTissueError: That mask has too few cells.
    """
    soft_tissue = (np.abs(planning_hu) < 200) & mask
    cell_shape = compute_block_shape(mask.shape, spacing_mm, SOFT_TISSUE_CELL_MM)
    soft_tissue_fraction = compute_block_means(soft_tissue, cell_shape)
    if (soft_tissue_fraction > 0.5).sum() < _MIN_CELL_COUNT:
        raise NoCommonTissueError
    daily_cells, planning_cells = (
        compute_block_means(hu * soft_tissue, cell_shape) / soft_tissue_fraction.clip(1e-3)
        for hu in (daily_hu, planning_hu)
    )
    return daily_cells, planning_cells, soft_tissue_fraction > 0.5


def _compute_concordance(
    cbct_hu: np.ndarray, planning_hu: np.ndarray, fov: np.ndarray, cell_shape: np.ndarray
) -> float:
    """Return Lin's concordance without its mean term. Unlike Pearson's r, it is low if one image has faint contrast."""
    fov_cells = compute_block_means(fov, cell_shape) > 0.99
    cbct_cells, planning_cells = (
        compute_block_means(hu, cell_shape)[fov_cells].clip(AIR_HU, 1000) for hu in (cbct_hu, planning_hu)
    )
    if not fov_cells.any() or planning_cells.std() < 50:
        return 1.0
    return float(2 * np.cov(cbct_cells, planning_cells)[0, 1] / (cbct_cells.var() + planning_cells.var()))
