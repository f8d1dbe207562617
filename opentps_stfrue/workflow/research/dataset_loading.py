"""Opening a dataset, and the model that is calibrated or evaluated on it, for a research command."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opentps_stfrue.datasets.dataset import ScanDataset, open_dataset
from opentps_stfrue.datasets.pairing import PairingOutcome, summarise_omissions
from opentps_stfrue.datasets.prepared import read_sample
from opentps_stfrue.datasets.split import SplitRole
from opentps_stfrue.errors import InputError
from opentps_stfrue.results.work_directory import ARRAY_CACHE_NAME, open_work_directory
from opentps_stfrue.runtime.progress import RunContext, Step
from opentps_stfrue.runtime.temporary_directory import create_temporary_directory
from opentps_stfrue.settings.paths import PathLike, require_readable_path, validate_output_directory
from opentps_stfrue.synthesis.bundle.storage import ModelBundle, load_bundle
from opentps_stfrue.training.prediction import select_held_out_patients

_LOGGER = logging.getLogger(__name__)
_CBCT_ORIGINS = {True: "simulated", False: "real", None: "taken as real"}


def load_dataset(path: PathLike, deform: bool, output_directory: PathLike | None, run: RunContext) -> ScanDataset:
    """Validate the command's `output_directory`, and open the dataset at `path`."""
    validate_output_directory(output_directory)
    if output_directory is not None and Path(output_directory).resolve().is_relative_to(os.path.realpath(path)):
        raise InputError(
            f"{output_directory}: the output directory lies inside the dataset, where it would be read as a patient. "
            "Choose another `out`.",
            "out",
        )
    with run.track_step(Step.READ):
        dataset = open_dataset(require_readable_path(path), deform)
    entry = next((entry for entry in dataset.entries if entry.description.different_days), None)
    if entry and not deform and not (dataset.is_prepared and read_sample(entry.files["arrays"]).metadata.deformed):
        run.warnings.append(
            "The CBCT and the CT are of different days, so anatomical change counts as error. `deform` reduces that."
        )
    return dataset


def load_held_out_patients(
    model: PathLike, path: PathLike, role: SplitRole, deform: bool, output_directory: PathLike | None, run: RunContext
) -> tuple[ScanDataset, ModelBundle]:
    """Return the patients of the dataset at `path` who have `role` for `model`, and that model's bundle."""
    dataset = load_dataset(path, deform, output_directory, run)
    with run.track_step(Step.READ):
        bundle = load_bundle(model)
    dataset, unassigned_patients = select_held_out_patients(dataset, bundle, role)
    if unassigned_patients:
        run.warnings.append(
            f"The model's split lacks {len(unassigned_patients)} of these patients, who were not used. "
            "List them in a split.csv."
        )
    if bundle.card.input_config.uses_shading_correction and not dataset.has_planning:
        run.warnings.append(f"{dataset.missing_planning_message}, so the model runs without its shading correction.")
    return dataset, bundle


@contextmanager
def preprocess_archive(
    dataset: ScanDataset, command: str, output_directory: PathLike | None, run: RunContext
) -> Iterator[ScanDataset]:
    """Yield a clinic's DICOM archive with its usable scans stored as arrays, or any other dataset unchanged.

    With an `output_directory`, an interrupted run keeps the arrays beside it.
    """
    if not dataset.pairings:
        yield dataset
        return
    work_context = (
        open_work_directory(output_directory, {"command": command})
        if output_directory
        else create_temporary_directory()
    )
    with work_context as work_directory:
        yield cache_scans(dataset, work_directory, run)


def cache_scans(dataset: ScanDataset, work_directory: Path, run: RunContext, with_guide: bool = True) -> ScanDataset:
    """Store the scans of `dataset` as arrays, and report what became of each CBCT if it is an archive."""
    with run.track_step(Step.PREPARE) as report_progress:
        dataset = dataset.cache_samples(work_directory / ARRAY_CACHE_NAME, report_progress, with_guide)
    for pairing in dataset.pairings:
        _LOGGER.log(logging.INFO if pairing.outcome == PairingOutcome.PAIRED else logging.WARNING, "%s", pairing)
    run.warnings += summarise_omissions(dataset.pairings)
    return dataset


def require_test_patients(test_dataset: ScanDataset) -> None:
    if not test_dataset.entries:
        raise InputError(f"{test_dataset.directory}: the split has no test patients. Mark some as test in split.csv.")


def describe_cbct_origin(dataset: ScanDataset) -> str:
    """Return whether the dataset's CBCTs are real, simulated or both, for the caption of its figures."""
    return " and ".join(sorted({_CBCT_ORIGINS[entry.description.simulated] for entry in dataset.entries}))
