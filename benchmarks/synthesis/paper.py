"""The paper's Table 1 and Figures 3 and 4 on simulated `head-neck` scans, with true and with stale priors."""

import csv
import shutil
from pathlib import Path

import opentps_stfrue as stfrue
from benchmarks.measure import Figures, run_benchmarks
from benchmarks.synthesis import starter_data
from tests import public_data

_SMALL_PATIENT_COUNTS = {"train": 1, "calibration": 2, "test": 1}


def _prepare_dataset(work_directory: Path, small: bool) -> Path:
    """Prepare one simulated day of each patient, in the data set's own split."""
    directory = work_directory / "prepared"
    cts = {
        source: ct_path
        for split, count in _SMALL_PATIENT_COUNTS.items()
        for source, ct_path in list(public_data.list_cts("head-neck", split).items())[: count if small else None]
    }
    starter_data.prepare_first_days(directory, cts)
    shutil.copyfile(public_data.unpack_dataset("head-neck") / "split.csv", directory / "split.csv")
    return directory


def measure_table(work_directory: Path, small: bool) -> Figures:
    """Return the table. It and both figures are also written to `paper` in the work directory."""
    output_directory = work_directory / "paper"
    if not output_directory.exists():
        sizes = {"crop": 64, "steps": 1000, "slices": 8, "samples": 8}
        if small:
            sizes = {"crop": 32, "steps": 2, "batch": 2, "slices": 1, "samples": 2, "alpha": 0.4}
        stfrue.reproduce_paper(_prepare_dataset(work_directory, small), out=output_directory, **sizes)
    with (output_directory / "table1.csv").open(encoding="utf-8") as file:
        return {"table": list(csv.DictReader(file))}


if __name__ == "__main__":
    run_benchmarks(__doc__, {"table": measure_table})
