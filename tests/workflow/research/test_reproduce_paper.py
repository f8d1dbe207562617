"""`stfrue paper`."""

import csv
import shutil
from threading import Event

import pytest

import opentps_stfrue as stfrue
from tests.builders.cohort import PATIENTS, write_split_table


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.mark.usefixtures("skip_figures")
def test_reproduce_paper_announces_runtime_and_resumes_after_cancellation(
    prepared_cohort, shrink_diffusion_preset, tmp_path
):
    shrink_diffusion_preset(channels=(8,))
    dataset = shutil.copytree(prepared_cohort, tmp_path / "dataset")
    write_split_table(dataset, train=PATIENTS[:1], calibration=PATIENTS[1:3], test=PATIENTS[3:4], valid=PATIENTS[4:])
    output_directory = tmp_path / "paper"
    options = {"priors": "truth", "steps": 2, "batch": 2, "crop": 32, "slices": 2, "samples": 2, "alpha": 0.4}
    events = []
    cancel = Event()

    def cancel_at_diffusion(step, _):
        events.append(step)
        if step.startswith("train fast-ddpm"):
            cancel.set()

    with pytest.raises(stfrue.Cancelled):
        stfrue.reproduce_paper(
            dataset,
            out=output_directory,
            **options,
            announce=events.append,
            progress=cancel_at_diffusion,
            cancel=cancel,
        )
    announced_s = events[events.index("prepare") - 1]
    assert announced_s > 0

    resumed_steps = []
    stfrue.reproduce_paper(
        dataset, out=output_directory, **options, progress=lambda step, _: resumed_steps.append(step)
    )
    assert not any("unetpp" in step for step in resumed_steps)
    networks = [row["network"] for row in read_rows(output_directory / "table1.csv")]
    assert networks[3:] == ["unetpp"] * 3 + ["fast-ddpm"] * 3
    mae_hu = {
        (row["inputs"], int(row["level"])): float(row["mean"])
        for row in read_rows(output_directory / "figure4.csv")
        if row["metric"] == "mae_hu"
    }
    assert mae_hu["cbct", 0] == mae_hu["cbct", 4]
    assert mae_hu["seg", 0] < mae_hu["seg", 4]
