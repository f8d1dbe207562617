"""`stfrue prepare`: converting a dataset of image files to arrays that training reads without SimpleITK."""

from pathlib import Path
from threading import Event

from opentps_stfrue.datasets.pairing import write_pairings
from opentps_stfrue.datasets.prepared import write_index
from opentps_stfrue.datasets.split import Split
from opentps_stfrue.errors import InputError
from opentps_stfrue.results.directory import Written, create_result_directory
from opentps_stfrue.results.record import create_record
from opentps_stfrue.results.work_directory import open_work_directory
from opentps_stfrue.runtime.csv_writer import write_csv
from opentps_stfrue.runtime.progress import ProgressListener, RunContext
from opentps_stfrue.settings.paths import PathLike
from opentps_stfrue.workflow.research.dataset_loading import cache_scans, load_dataset


def prepare(
    dataset: PathLike,
    *,
    out: PathLike,
    deform: bool = False,
    progress: ProgressListener | None = None,
    cancel: Event | None = None,
) -> Written:
    """Align each scan of a dataset, and store it as arrays. After an interruption, the same call continues.

    Args:
        dataset: A directory of patients or of their DICOM exports, SynthRAD, or Pancreatic-CT-CBCT-SEG.
        out: A new or empty output directory.
        deform: Whether each CT is deformed to its CBCT, for pairs that were scanned on different days.
        progress: Called with the name of a step and its completed fraction, from 0 to 1.
        cancel: An event that stops the call when it is set.

    Returns:
        The directory of the prepared dataset, and its record.

    Raises:
        InputError: An input or an option cannot be used.
        Cancelled: `cancel` was set.
    """
    run = RunContext(progress, cancel)
    scans = load_dataset(dataset, deform, out, run)
    if scans.is_prepared:
        raise InputError(
            f"{dataset}: the dataset is prepared already. Pass it directly to train, calibrate or evaluate."
        )
    with open_work_directory(out, {"command": "prepare"}) as work_directory:
        scans = cache_scans(scans, work_directory, run)
        record = create_record(
            "prepare",
            run,
            inputs={"dataset": str(dataset)},
            settings={"deform": scans.deform},
            patients=len(scans.patients),
            scans=len(scans.entries),
        )
        with create_result_directory(out, record) as directory:
            write_pairings(scans.pairings, directory)
            for entry in scans.entries:
                array_path = entry.files["arrays"]
                for path in (array_path, array_path.with_suffix(".json")):
                    path.replace(directory / path.name)
            write_index(scans.entries, directory)
            if scans.split:
                write_split(scans.split, directory / "split.csv")
    return Written(Path(out), record)


def write_split(split: Split, path: Path) -> None:
    write_csv(path, "patient,split", split.items())
