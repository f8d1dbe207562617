"""`stfrue find`: selecting the inputs of a check in a patient's DICOM export, without reading any voxels."""

from threading import Event

from opentps_stfrue.pipeline.inputs.discovery import Inputs, gather_inputs
from opentps_stfrue.pipeline.inputs.input_types import ImageInput, PlanInput, StructuresInput
from opentps_stfrue.runtime.progress import ProgressListener, RunContext, Step
from opentps_stfrue.settings.choices import InputRole
from opentps_stfrue.settings.paths import PathLike


def find_inputs(
    folder: PathLike,
    *,
    cbct: ImageInput | None = None,
    pct: ImageInput | None = None,
    plan: PlanInput | None = None,
    structures: StructuresInput | None = None,
    reg: PathLike | None = None,
    planned_dose: PathLike | None = None,
    progress: ProgressListener | None = None,
    cancel: Event | None = None,
) -> Inputs:
    """Select the inputs that a check would take from a patient's export.

    Each input that is None is found by following the DICOM references. The others are paths, UIDs in `folder`, or
    OpenTPS objects, and select among several candidates.

    Args:
        folder: The directory of the patient's DICOM export.
        cbct: The CBCT of the treatment day.
        pct: The planning CT.
        plan: The RT Ion Plan.
        structures: The planning structures.
        reg: The treatment match, or "none" to use none.
        planned_dose: The planning system's RT Dose, or "none" to use none.
        progress: Called with the name of a step and its completed fraction, from 0 to 1.
        cancel: An event that stops the call when it is set.

    Returns:
        The selection, which `check` and `synthesize` accept as their `folder`.

    Raises:
        InputError: An input is missing, or several objects could be that input. The message lists them.
        Cancelled: `cancel` was set.
    """
    specified = {
        InputRole.PCT: pct,
        InputRole.STRUCTURES: structures,
        InputRole.PLAN: plan,
        InputRole.PLANNED_DOSE: planned_dose,
        InputRole.CBCT: cbct,
        InputRole.REG: reg,
    }
    with RunContext(progress, cancel).track_step(Step.FIND) as report_progress:
        return gather_inputs(folder, specified, list(InputRole), report_progress)
