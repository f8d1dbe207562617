"""Adding a task's output to its patient, and showing it in the viewers.

A handler is a generator that runs in the GUI thread, and yields wherever Qt may process its events.
"""

from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from opentps_stfrue.gui import viewers
from opentps_stfrue.gui.dvh_window import DvhWindow
from opentps_stfrue.gui.panel_layout import ResultAction
from opentps_stfrue.gui.viewers import ViewerState
from opentps_stfrue.results.loading import load_check
from opentps_stfrue.results.stored import StoredCheck
from opentps_stfrue.workflow.gui_session import patient_data
from opentps_stfrue.workflow.gui_session.results import (
    CheckOutput,
    GenerateOutput,
    PreviewOutput,
    TaskOutput,
    describe_alignment,
    describe_goals,
    describe_key_findings,
)
from opentps_stfrue.workflow.gui_session.selection import FormSelection, GuiTask

_BODY_COLOUR = (0, 200, 255)
_BONE_COLOUR = (255, 220, 0)
_PREVIEW_RANGE_HU = (-900, 600)
_STOCK_DOSE_NOTE = (
    "The Dose computation panel can use these CTs, and the plans' couch rotations are restored for it. "
    "Its dose is physical: multiply by 1.1."
)


class DicomSource(NamedTuple):
    """A result directory, and the `DicomStudyContext` with which to export it."""

    directory: Path
    study_context: Any


@dataclass
class PatientState:
    """What the panel stores for one patient."""

    settings: dict[str, Any] = field(default_factory=dict)
    """Options, by keyword, that apply to this patient alone."""
    notes: dict[str, list[str]] = field(default_factory=dict)
    """The lines under each button."""
    dvh_window: DvhWindow | None = None
    """The window of the last check, which holds that check's stored result."""
    check_cleanup: ExitStack = field(default_factory=ExitStack)
    """Deletes the files of the last check when it is closed."""
    sct_cleanup: ExitStack = field(default_factory=ExitStack)
    """Deletes the files of an sCT that was generated after that check."""
    dicom_source: DicomSource | None = None
    """The newer of those two results."""

    def discard_sct(self) -> None:
        self.sct_cleanup.close()
        self.dicom_source = None

    def discard_results(self) -> None:
        """Delete the files of the last check and of a later sCT. The images stay with the patient."""
        self.discard_sct()
        self.notes.pop(ResultAction.SAVE, None)
        if self.dvh_window is not None:
            self.dvh_window.close()
            self.dvh_window.deleteLater()
            self.dvh_window = None
        self.check_cleanup.close()


def prepare_output(output: TaskOutput, selection: FormSelection) -> StoredCheck | None:
    """Do the part of handling `output` that can run outside the GUI thread. For a check, return its stored result."""
    match output:
        case PreviewOutput():
            viewers.create_viewer_copies([selection.inputs.pct, output.cbct], [output.body, output.bone])
        case GenerateOutput():
            patient_data.enable_stock_mcsquare()
            viewers.create_viewer_copies([output.images["sct"]])
        case CheckOutput():
            result = load_check(output.synthesis.result_directory)
            _ = result.metrics, result.dvhs  # The result caches these tables.
            prepare_output(output.synthesis, selection)
            viewers.create_viewer_copies([output.doses["difference"]])
            return result
    return None


def handle_preview(
    controller: Any, selection: FormSelection, state: PatientState, output: PreviewOutput
) -> Iterator[None]:
    """Replace the patient's last preview, and show the aligned CBCT over the planning CT."""
    patient = selection.patient
    previous_preview = patient_data.get_preview_data(patient)
    yield from hide_preview_contours(patient)
    for data in previous_preview:
        patient.removePatientData(data)
        yield
    viewers.release_viewer_copies(previous_preview)
    output.body.color = _BODY_COLOUR
    output.bone.color = _BONE_COLOUR
    yield from _append_data(patient, patient_data.tag_preview(output))
    state.notes[GuiTask.PREVIEW] = [
        f"{selection.inputs.cbct.name}: {output.alignment.source}",
        *describe_alignment(output.alignment),
        *output.warnings,
    ]
    viewer_state = ViewerState(
        selection.inputs.pct,
        overlay=output.cbct,
        overlay_range=_PREVIEW_RANGE_HU,
        contour_masks=[output.body, output.bone],
        centre_mm=output.centre_mm,
    )
    yield from viewers.show_viewer_state(controller, patient, viewer_state)


def handle_sct(
    controller: Any, selection: FormSelection, state: PatientState, output: GenerateOutput
) -> Iterator[None]:
    """Add the sCT, its bounds and its uncertainty to the patient, and show the sCT."""
    _, sct = yield from _append_images(selection, output)
    state.dicom_source = DicomSource(output.result_directory, output.study_context)
    state.notes[GuiTask.GENERATE] = [
        f"Added {sct.name}, its bounds and uncertainty.",
        *output.warnings,
        _STOCK_DOSE_NOTE,
    ]
    yield from viewers.show_viewer_state(controller, selection.patient, ViewerState(sct, centre_mm=output.centre_mm))


def handle_check(
    controller: Any, selection: FormSelection, state: PatientState, output: CheckOutput, result: StoredCheck
) -> Iterator[None]:
    """Add the images and doses to the patient, show the dose difference, and open the DVH window."""
    patient = selection.patient
    plan_name = selection.inputs.plan.name
    sct_number, sct = yield from _append_images(selection, output.synthesis)
    yield from _append_data(patient, patient_data.tag_doses(output, sct_number, patient, plan_name))
    state.dicom_source = DicomSource(result.directory, output.synthesis.study_context)
    subject = f"{plan_name} on {sct.name}"
    state.notes[GuiTask.CHECK] = [
        f"Answer: {result.summary.verdict}",
        *describe_goals(result.summary),
        *describe_key_findings(result.summary),
        f"{subject}.",
        *result.summary.warnings,
    ]
    viewer_state = ViewerState(
        sct,
        overlay=output.doses["difference"],
        overlay_range=(-output.difference_scale_gy, output.difference_scale_gy),
        is_difference=True,
        centre_mm=output.centre_mm,
    )
    yield from viewers.show_viewer_state(controller, patient, viewer_state)
    state.dvh_window = DvhWindow(controller.mainWindow, f"{patient.name}, {subject}", result)
    yield from state.dvh_window.add_structures()
    if controller.currentPatient is patient:
        state.dvh_window.show()


def hide_preview_contours(patient: Any) -> Iterator[None]:
    return viewers.hide_contours(patient_data.get_preview_masks(patient))


def _append_images(selection: FormSelection, output: GenerateOutput) -> Generator[None, None, tuple[int, Any]]:
    """Add the images that the patient lacks, and return the number and the image of the sCT."""
    patient = selection.patient
    sct_number, images = patient_data.tag_images(output, patient, selection.inputs.cbct.name)
    viewers.release_viewer_copies([image for kind, image in output.images.items() if image is not images[kind]])
    yield from hide_preview_contours(patient)
    yield from _append_data(patient, images.values())
    patient_data.restore_couch_angles(patient)
    return sct_number, images["sct"]


def _append_data(patient: Any, data_items: Iterable[Any]) -> Iterator[None]:
    for data in data_items:
        patient.appendPatientData(data)
        yield
