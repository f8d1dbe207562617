"""Removing a patient's name and birth date from paths."""

import pytest

from opentps_stfrue.dicom.redaction import redact_identifiers
from tests.builders.dicom_export import (
    PATIENT_ATTRIBUTES,
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/data/MUELLER_J/ct", "/data/[withheld]/ct"),
        (r"D:\export\muller2026\RP.JoM.dcm", r"D:\export\[withheld]\[withheld]"),
        ("a/19601231/b/31.12.1960/c/12-31-60", "a/[withheld]/b/[withheld]/c/[withheld]"),
        ("/3112601234/RP.196012311234.dcm/31Dec1960", "/[withheld]/[withheld]/[withheld]"),
        ("/major/job/1.2.840.1960123177712345.dcm", "/major/job/1.2.840.1960123177712345.dcm"),
    ],
)
def test_redact_identifiers_replaces_identifying_path_components(text, expected):
    assert redact_identifiers(text, [PATIENT_ATTRIBUTES]) == expected
