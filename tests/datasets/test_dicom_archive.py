"""Pairing the CBCTs of a clinic's DICOM exports with their repeat CTs. No voxels are read."""

import numpy as np
import pytest

from opentps_stfrue.datasets.dataset import open_dataset
from opentps_stfrue.datasets.pairing import PairingOutcome
from opentps_stfrue.errors import InputError
from tests.builders.dicom_archive import CBCT_ATTRIBUTES, write_planning, write_scan
from tests.builders.images import create_centred_image

IMAGE = create_centred_image(np.zeros((3, 4, 4)))


def write_patient(directory, cbct_dates, repeat_dates):
    write_planning(directory, IMAGE, "20270104")
    for date in cbct_dates:
        write_scan(IMAGE, directory / f"scan {date}", date, **CBCT_ATTRIBUTES)
    for date in repeat_dates:
        write_scan(IMAGE, directory / f"repeat {date}", date)
    return directory


def get_directory_names(entry):
    return {role: path.parent.name for role, path in entry.files.items()}


def test_open_dataset_pairs_each_cbct_with_the_nearest_repeat_ct_within_three_days(tmp_path):
    write_patient(tmp_path / "A", ["20270105", "20270129", "20270202", "20270210"], ["20270201", "20270204"])
    dataset = open_dataset(tmp_path)
    assert dataset.deform
    assert [(pairing.outcome, pairing.days_apart) for pairing in dataset.pairings] == [
        (PairingOutcome.NO_REPEAT_CT, None),  # The planning CT is a day older, but is no reference.
        (PairingOutcome.PAIRED, 3),
        (PairingOutcome.PAIRED, -1),
        (PairingOutcome.NO_REPEAT_CT, None),
    ]
    first_entry = dataset.entries[0]
    assert get_directory_names(first_entry) == {"cbct": "scan 20270129", "ct": "repeat 20270201", "pct": "planning"}
    assert [path.name for path in first_entry.planning_files.values()] == ["planning.rp", "planning.rs"]


def test_open_dataset_replan_on_the_repeat_ct_is_not_its_own_planning_ct(tmp_path):
    patient = write_patient(tmp_path / "A", ["20270202", "20270301"], ["20270301"])
    write_planning(patient, IMAGE, "20270201", "replan")
    before, after = map(get_directory_names, open_dataset(tmp_path).entries)
    assert (before["ct"], before["pct"]) == ("replan", "planning")
    assert (after["ct"], after["pct"]) == ("repeat 20270301", "replan")


def test_open_dataset_several_cts_on_one_day_need_an_average(tmp_path):
    for name, descriptions in {"A": ["Phase 0%", "Ave-IP"], "B": ["Native", "Venous"]}.items():
        patient = write_patient(tmp_path / name, ["20270201"], [])
        for description in descriptions:
            write_scan(IMAGE, patient / description, "20270201", SeriesDescription=description)
    dataset = open_dataset(tmp_path)
    assert [get_directory_names(entry)["ct"] for entry in dataset.entries] == ["Ave-IP"]
    assert dataset.pairings[1].outcome == PairingOutcome.SEVERAL_REPEAT_CTS


def test_open_dataset_planning_ct_in_a_directory_named_ct_is_not_the_reference(tmp_path):
    write_planning(tmp_path / "A", IMAGE, "20270104", "CT")
    write_scan(IMAGE, tmp_path / "A" / "CBCT", "20270201", **CBCT_ATTRIBUTES)
    write_scan(IMAGE, tmp_path / "A" / "Repeat", "20270201")
    assert get_directory_names(open_dataset(tmp_path).entries[0]) == {"cbct": "CBCT", "ct": "Repeat", "pct": "CT"}


def test_open_dataset_incomplete_export_is_left_out_with_its_cause(tmp_path):
    write_patient(tmp_path / "A", ["20270201"], ["20270201"])
    (write_patient(tmp_path / "B", ["20270201"], ["20270201"]) / "planning.rs").unlink()
    dataset = open_dataset(tmp_path)
    assert dataset.patients == ["A"]
    assert dataset.pairings[1].outcome == PairingOutcome.INCOMPLETE_EXPORT
    assert "structure set" in dataset.pairings[1].detail


def test_open_dataset_archive_without_any_pair_raises_with_the_causes(tmp_path):
    write_patient(tmp_path / "A", ["20270201"], [])
    with pytest.raises(InputError, match=r"(?s)no CBCT of the archive.*A/cbct-1 was left out, because no repeat CT"):
        open_dataset(tmp_path)
