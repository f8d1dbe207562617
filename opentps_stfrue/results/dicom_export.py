"""Exporting the CTs and doses of a result as DICOM, for a planning system."""

from collections.abc import Callable
from pathlib import Path
from threading import Event

import SimpleITK as sitk

from opentps_stfrue.dicom.writers.study_context import DicomStudyContext
from opentps_stfrue.results.dicom_series import CT_LABELS, DOSE_LABELS, write_result_ct, write_result_dose
from opentps_stfrue.results.directory import copy_result_directory
from opentps_stfrue.results.loading import load_result
from opentps_stfrue.results.stored import DOSE_PREFIX, StoredCheck
from opentps_stfrue.runtime.progress import ProgressCallback, ProgressListener, RunContext, Step, ignore_progress
from opentps_stfrue.settings.paths import PathLike

_DICOM_DIRECTORY_NAME = "dicom"


def write_dicom_directory(
    result_directory: Path,
    get_image: Callable[[str], sitk.Image],
    study_context: DicomStudyContext,
    report_progress: ProgressCallback = ignore_progress,
    engine: str | None = None,
) -> None:
    """Write the subdirectory `dicom`, with the synthetic CT, its bounds and any doses.

    Args:
        get_image: Returns an image of the result by its file name without the suffix.
        study_context: The patient, study and frame of reference that the objects join.
        engine: The name of the engine that calculated the doses of a check. With None, no doses are written.
    """
    directory = result_directory / _DICOM_DIRECTORY_NAME
    for index, role in enumerate(CT_LABELS):
        report_progress(index / (len(CT_LABELS) + 1))
        write_result_ct(role, get_image(role), study_context, directory / role)
    if engine is not None:
        for role in DOSE_LABELS:
            name = DOSE_PREFIX + role
            write_result_dose(role, get_image(name), study_context, directory / f"{name}.dcm", engine=engine)


def save_result(
    result_directory: Path,
    output_directory: PathLike,
    study_context: DicomStudyContext | None,
    progress: ProgressListener,
    cancel: Event,
) -> None:
    """Copy the result of a check or a synthesis. With a `study_context`, add its DICOM objects if it has none."""
    with (
        copy_result_directory(result_directory, output_directory) as directory,
        RunContext(progress, cancel).track_step(Step.WRITE) as report_progress,
    ):
        if study_context is not None and not (directory / _DICOM_DIRECTORY_NAME).exists():
            result = load_result(directory)
            engine = result.summary.dose.engine if isinstance(result, StoredCheck) else None
            write_dicom_directory(directory, result.images.__getitem__, study_context, report_progress, engine)
