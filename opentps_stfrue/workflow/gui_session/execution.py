"""Running one of the GUI's tasks as a `CheckJob` in a worker process."""

from pathlib import Path
from threading import Event

from opentps_stfrue.runtime.progress import ProgressListener, Step
from opentps_stfrue.workflow.gui_session.results import TaskOutput
from opentps_stfrue.workflow.gui_session.selection import FormSelection, GuiTask
from opentps_stfrue.workflow.jobs.check_job import CheckJob
from opentps_stfrue.workflow.jobs.process_executor import SubprocessExecutor

_TASK_MODULE = "opentps_stfrue.workflow.gui_session.tasks"
_FUNCTION_NAMES = {
    GuiTask.DEMO: "create_demo_patient",
    GuiTask.PREVIEW: "preview_alignment",
    GuiTask.GENERATE: "generate_sct",
    GuiTask.CHECK: "check_dose",
}


def create_task_job(task: GuiTask, selection: FormSelection, output_directory: Path) -> CheckJob:
    return CheckJob(selection.build_request(task), output_directory, f"{_TASK_MODULE}:{_FUNCTION_NAMES[task]}")


def run_task_in_subprocess(
    task: GuiTask, selection: FormSelection, work_directory: Path, progress: ProgressListener, cancel: Event
) -> TaskOutput:
    """Run `task` and wait for its output. All files go under `work_directory`, and no process outlives the call."""
    progress(Step.START.value, 0.0)
    with SubprocessExecutor(work_directory, _TASK_MODULE, cancel) as executor:
        job = create_task_job(task, selection, work_directory / "result")  # The worker imports in the meantime.
        return executor.submit(job.run, progress=progress).result()
