import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from opentps_stfrue.training.metrics.aggregation import average_by_patient, summarise_patients


@given(st.lists(st.lists(st.floats(500, 600), min_size=1, max_size=4), min_size=6, max_size=12))
def test_summarise_patients_unequal_scan_counts_gives_t_interval_over_patients(errors_by_patient):
    scored_scans = [
        ("sCT", str(index), {"mae_hu": mae_hu}) for index, errors in enumerate(errors_by_patient) for mae_hu in errors
    ]
    (row,) = summarise_patients(average_by_patient(scored_scans, 0.1), 0.1)
    patient_means = [np.mean(errors) for errors in errors_by_patient]
    half_width = stats.t.ppf(0.975, len(patient_means) - 1) * stats.sem(patient_means)
    expected = np.mean(patient_means) + half_width * np.arange(-1, 2)
    assert row["patients"] == len(errors_by_patient)
    assert [row["ci_low"], row["mean"], row["ci_high"]] == pytest.approx(expected)
