import pytest

from opentps_stfrue.errors import Cancelled, InputError
from opentps_stfrue.settings.options import CheckRequest
from opentps_stfrue.workflow.jobs.check_job import CheckJob, JobFailure, run_batch_job


@pytest.fixture
def create_failing_job(tmp_path, monkeypatch):
    def create_job(error):
        def raise_error(*_):
            raise error

        monkeypatch.setattr("opentps_stfrue.errors.raise_error", raise_error, raising=False)
        return CheckJob(CheckRequest(), tmp_path / "result", "opentps_stfrue.errors:raise_error")

    return create_job


def test_run_batch_job_returns_input_error_as_failure(create_failing_job):
    assert run_batch_job(create_failing_job(InputError("No overlap."))) == JobFailure("No overlap.")


def test_run_batch_job_marks_other_error_as_internal(create_failing_job):
    failure = run_batch_job(create_failing_job(KeyError("sct")))
    assert failure.is_internal_error
    assert "KeyError('sct')" in failure.message


def test_run_batch_job_raises_cancelled(create_failing_job):
    with pytest.raises(Cancelled):
        run_batch_job(create_failing_job(Cancelled()))


def test_run_batch_job_skips_existing_output_directory(create_failing_job):
    job = create_failing_job(AssertionError())
    job.output_directory.mkdir()
    assert run_batch_job(job) is None
