"""Write the CTs and doses of a result as DICOM series, labelled as synthetic and not for treatment.

Each description starts with the words that distinguish it, because the lists in planning systems truncate it.
"""

from pathlib import Path

import SimpleITK as sitk

from opentps_stfrue.dicom.writers.ct_series import CtSeriesLabel, write_ct_series
from opentps_stfrue.dicom.writers.image_plane import SeriesLabel
from opentps_stfrue.dicom.writers.rt_dose import write_rt_dose
from opentps_stfrue.dicom.writers.study_context import DicomStudyContext
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.treatment.plan import RBE

CT_LABELS = {  # The title, the fourth value of ImageType, and the derivation.
    CtRole.SCT: ("SYNTHETIC CT", "SYNTHETIC", "Estimated from a CBCT."),
    CtRole.LOWER: ("LOWER BOUND, not an estimate: synthetic", "LOWER_BOUND", "Every voxel at its lowest plausible HU."),
    CtRole.UPPER: (
        "UPPER BOUND, not an estimate: synthetic",
        "UPPER_BOUND",
        "Every voxel at its highest plausible HU.",
    ),
}
DOSE_LABELS = {
    CtRole.PLANNING: "PLANNING CT: research recalculation",
    CtRole.SCT: "SYNTHETIC CT: research dose",
    CtRole.LOWER: "LOWER BOUND synthetic CT: dose scenario",
    CtRole.UPPER: "UPPER BOUND synthetic CT: dose scenario",
}

_FIRST_CT_SERIES_NUMBER = 9001
_FIRST_DOSE_SERIES_NUMBER = 9011
_DESCRIPTION_TEMPLATE = "{}. NOT FOR TREATMENT"
_COMMENT_TEMPLATE = "{}. Made by research software. NOT FOR TREATMENT."


def write_result_ct(role: CtRole, image: sitk.Image, context: DicomStudyContext, directory: Path) -> None:
    """Write the synthetic CT or one of its bounds into the new `directory`."""
    title, image_type, derivation = CT_LABELS[role]
    label = CtSeriesLabel(
        series_number=_FIRST_CT_SERIES_NUMBER + list(CT_LABELS).index(role),
        series_description=_DESCRIPTION_TEMPLATE.format(title),
        image_comments=_COMMENT_TEMPLATE.format(title),
        image_type=image_type,
        derivation_description=f"{derivation} Outside the CBCT's field of view it is the planning CT.",
    )
    write_ct_series(image, directory, f"CT.{role}", context, label)


def write_result_dose(role: CtRole, image: sitk.Image, context: DicomStudyContext, path: Path, engine: str) -> None:
    """Write the dose in Gy(RBE) that the engine named `engine` calculated on the CT in `role`."""
    title = DOSE_LABELS[role]
    label = SeriesLabel(
        series_number=_FIRST_DOSE_SERIES_NUMBER + list(DOSE_LABELS).index(role),
        series_description=_DESCRIPTION_TEMPLATE.format(title),
        image_comments=(
            f"{_COMMENT_TEMPLATE.format(title)} RBE {RBE}, dose to water: the whole course on one day's anatomy. "
            f"Engine: {engine}."
        ),
    )
    write_rt_dose(image, path, context, label)
