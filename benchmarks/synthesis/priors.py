"""The bone mask of the priors beside OpenTPS's."""

from pathlib import Path

import numpy as np
from opentps.core.processing.segmentation.segmentationCT import SegmentationCT

import opentps_stfrue as stfrue
from benchmarks.measure import Figures, run_benchmarks
from tests import public_data

_SEGMENTATIONS = {"ours": stfrue.PriorSegmentationCT, "stock": SegmentationCT}


def measure_bone_dice(work_directory: Path, small: bool) -> Figures:
    """Return the Dice coefficient of each segmentation against the model-labelled bones of `trunk/abdomen`."""
    directory = public_data.unpack_dataset("trunk") / "abdomen"
    ct = stfrue.read_ct(directory / "ct.nii.gz")
    reference = stfrue.read_ct(directory / "bones.nii.gz").imageArray > 0
    masks = {name: segmentation(ct).segmentBones().imageArray for name, segmentation in _SEGMENTATIONS.items()}
    return {name: float(2 * np.sum(mask & reference) / (mask.sum() + reference.sum())) for name, mask in masks.items()}


if __name__ == "__main__":
    run_benchmarks(__doc__, {"bone-dice": measure_bone_dice})
