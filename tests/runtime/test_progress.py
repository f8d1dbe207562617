from threading import Event

import pytest

from opentps_stfrue.errors import Cancelled
from opentps_stfrue.runtime.progress import RunContext, Step, scale_progress


def test_track_step_reports_scaled_progress_and_timing_under_plain_string():
    reports = []
    run = RunContext(lambda *report: reports.append(report))
    with run.track_step(Step.DOSE) as report_progress:
        scale_progress(report_progress, 0.5, 1.0)(0.5)
    assert reports == [("dose", 0.0), ("dose", 0.75), ("dose", 1.0)]
    assert list(run.timings_s) == ["dose"]
    assert {type(name) for name in (reports[0][0], *run.timings_s)} == {str}


def test_track_step_cancel_event_set_raises_at_next_report():
    cancel = Event()
    with pytest.raises(Cancelled, match="'read'"), RunContext(cancel=cancel).track_step(Step.READ) as report_progress:
        cancel.set()
        report_progress(0.5)
        pytest.fail("The step continued after the cancellation.")
