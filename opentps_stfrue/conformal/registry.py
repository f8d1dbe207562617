"""The conformal methods for HU intervals, by the names that the `method` option accepts.

"adaptive" and "patient-weighted-margin" treat each patient as one sample. The "pw-" methods are the paper's pixel-wise
split conformal prediction (SCP) and conformal risk control (CRC), which treat each slice as one sample. Their "-adj"
variants are adjusted for the correlation between the slices of one patient.

"The paper" is STF-RUE, the publication that this package implements (see docs/paper.md).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from opentps_stfrue.conformal.intervals import Calibrator
from opentps_stfrue.conformal.risk_control import PatientRiskCalibrator, SliceRiskCalibrator
from opentps_stfrue.conformal.split_conformal import PixelQuantileCalibrator


@dataclass(frozen=True)
class ConformalMethod:
    """How to calibrate with a method, and what its guarantee assumes.

    Attributes:
        create_calibrator: Returns a calibrator without any scans.
        is_per_pixel: Each pixel position has its own margin.
        counts_patients: The guarantee holds for a new patient, and does not assume that slices are independent.
        needs_equal_slice_counts: The guarantee assumes that all patients have the same number of slices.
        uses_whole_scans: The method is calibrated on all anatomy, because a check uses whole scans. Otherwise it is
            calibrated on the model's crop, as in the paper.
    """

    create_calibrator: Callable[[], Calibrator]
    is_per_pixel: bool = False
    counts_patients: bool = True
    needs_equal_slice_counts: bool = False
    uses_whole_scans: bool = False


CONFORMAL_METHODS = {
    "adaptive": ConformalMethod(partial(PatientRiskCalibrator, adaptive=True), uses_whole_scans=True),
    "patient-weighted-margin": ConformalMethod(partial(PatientRiskCalibrator, adaptive=False), uses_whole_scans=True),
    "pw-scp": ConformalMethod(
        partial(PixelQuantileCalibrator, adjusted=False), is_per_pixel=True, counts_patients=False
    ),
    "pw-scp-adj": ConformalMethod(
        partial(PixelQuantileCalibrator, adjusted=True), is_per_pixel=True, needs_equal_slice_counts=True
    ),
    "pw-crc": ConformalMethod(partial(SliceRiskCalibrator, adjusted=False), counts_patients=False),
    "pw-crc-adj": ConformalMethod(partial(SliceRiskCalibrator, adjusted=True), needs_equal_slice_counts=True),
}
