"""Keeping the patient's name and birth date out of a record. `tests/report` tests this on a whole check."""

import pytest

from opentps_stfrue.results.record import create_record
from opentps_stfrue.results.redaction import make_aliases, redact_message, redact_record
from opentps_stfrue.runtime.progress import RunContext

PATIENT = {"PatientName": "Müller^Jo", "PatientID": "7", "PatientBirthDate": "19500102"}


def create_identifying_record(run):
    return create_record(
        "dose",
        run,
        inputs={"ct": "/data/Mueller/ct", "site": None},
        settings={"match_on": "/data/1950-01-02/mask.nii", "target": "PTV_Mueller", "engine": "fast"},
        dose={"cross_check": {"source": "/data/Mueller/plan.dcm", "stated_gy": 60.0}},
    )


@pytest.mark.parametrize(
    ("labels", "patient", "expected"),
    [
        (["PTV_Mueller", "Cord", "Joint"], PATIENT, {"PTV_Mueller": "PTV_[withheld]"}),
        (["Müller", "02.01.1950"], PATIENT, {"Müller": "[withheld]", "02.01.1950": "[withheld] (2)"}),
        (["Pancreas"], {"PatientName": "Pancreas-001", "PatientID": "Pancreas-001"}, {}),
    ],
    ids=["name", "distinct aliases", "pseudonym"],
)
def test_make_aliases_replaces_only_identifying_words(labels, patient, expected):
    assert make_aliases(labels, [patient]) == expected


def test_redact_record_removes_identifiers_from_paths_labels_and_warnings():
    run = RunContext(warnings=['"PTV_Mueller" is empty.'])
    record = redact_record(create_identifying_record(run), False, PATIENT, labels=["PTV_Mueller"])
    assert record["inputs"] == {"ct": "/data/[withheld]/ct", "site": None}
    assert record["settings"] == {"match_on": "/data/[withheld]/mask.nii", "target": "PTV_[withheld]", "engine": "fast"}
    assert record["dose"]["cross_check"] == {"source": "/data/[withheld]/plan.dcm", "stated_gy": 60.0}
    assert record["warnings"] == ['"PTV_[withheld]" is empty.']
    assert "patient" not in record


def test_redact_record_still_includes_later_warnings_and_timings():
    run = RunContext()
    record = redact_record(create_identifying_record(run), False, PATIENT, labels=["PTV_Mueller"])
    with run.track_step("write"):
        run.warnings.append("A later warning.")
    assert record["warnings"] == ["A later warning."]
    assert "write" in record["timings_s"]


def test_redact_record_with_show_patient_adds_first_stated_identity():
    original = create_identifying_record(RunContext())
    record = redact_record(original, True, {"PatientName": "", "PatientID": "8"}, PATIENT)
    assert record == original | {"patient": {"name": "Müller^Jo", "id": "8", "birth_date": "19500102"}}


def test_redact_message_keeps_the_cause():
    message = "/data/Mueller scan/cbct: the Patient ID is not that of /data/Mueller/ct."
    expected = "/data/[withheld]/cbct: the Patient ID is not that of /data/[withheld]/ct."
    assert redact_message(message, [PATIENT]) == expected
