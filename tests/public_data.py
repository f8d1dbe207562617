"""The public test data. Each archive is unpacked on first use into the git-ignored `build/data`."""

import csv
import os
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[1]
ARCHIVES = Path(os.environ.get("STFRUE_TEST_DATA", ROOT.parent / "shared" / "data")).resolve()
BEAM_MODEL = ARCHIVES / "dcpt-beam-model.txt"


def unpack_dataset(name: str) -> Path:
    """Return the directory of the data set `name`, after unpacking its archive if necessary."""
    directory = ROOT / "build" / "data" / name
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
                with tarfile.open(ARCHIVES / f"{name}.tar.xz") as archive:
                    archive.extractall(temporary_directory, filter="data")
                (Path(temporary_directory) / name).rename(directory)
    return directory


def list_cts(name: str, split: str) -> dict[str, Path]:
    """Return the CT of each patient of the data set `name` in `split`, which is `train`, `calibration` or `test`.

    `neck` comes without calibration patients, so every third of its training patients is one.
    """
    directory = unpack_dataset(name)
    with (directory / "split.csv").open() as file:
        splits = {row["patient"]: row["split"] for row in csv.DictReader(file)}
    if name == "neck":
        splits |= dict.fromkeys([patient for patient in splits if splits[patient] == "train"][1::3], "calibration")
    patients = [patient for patient in splits if splits[patient] == split]
    return {f"{name}/{patient}": next((directory / patient).glob("ct.nii*")) for patient in patients}


def list_trunk_cts() -> dict[str, Path]:
    """Return the CT of each `trunk` patient."""
    return {f"trunk/{ct.parent.name}": ct for ct in sorted(unpack_dataset("trunk").glob("*/ct.nii.gz"))}
