"""Temporary patient data is private, and neither a full disk nor a kill leaves anything that looks like a result."""

import resource
import stat
import subprocess
import sys
from contextlib import contextmanager

import pytest

from opentps_stfrue.dicom.writers.study_context import DicomStudyContext
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.imaging.image_io import write_image
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.results.dicom_series import write_result_dose
from opentps_stfrue.results.directory import create_result_directory
from opentps_stfrue.results.work_directory import open_work_directory

BLOCKED_WRITER_SCRIPT = """
import sys
from opentps_stfrue.results.directory import create_result_directory
with create_result_directory(sys.argv[1], {}) as directory:
    (directory / "partial").touch()
    print(flush=True)
    input()
"""


def is_private(directory):
    return stat.S_IMODE(directory.stat().st_mode) == 0o700


@contextmanager
def limit_file_size(max_bytes):
    """Make the kernel fail each longer write part of the way through, as on a full disk."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def test_result_directory_of_other_process_is_deleted_only_after_it_is_killed(tmp_path):
    def write_empty_result(name):
        with create_result_directory(tmp_path / name, {}):
            pass

    command = [sys.executable, "-c", BLOCKED_WRITER_SCRIPT, tmp_path / "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        write_empty_result("first")
        (writer_directory,) = tmp_path.glob(".stfrue-*")
        assert is_private(writer_directory)
        assert (writer_directory / "result" / "partial").exists()
        writer.kill()
    write_empty_result("second")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "second"]


@pytest.mark.parametrize("file_format", ["NIfTI", "DICOM"])
def test_result_directory_full_disk_raises_and_leaves_nothing(neck, tmp_path, file_format):
    with (
        pytest.raises(InputError, match="Make room"),
        limit_file_size(500_000),
        create_result_directory(tmp_path / "out", {}) as directory,
    ):
        if file_format == "NIfTI":
            write_image(neck, directory / "ct.nii.gz")
        else:
            context = DicomStudyContext.from_planning_ct(Scan(neck, "ct"))
            write_result_dose(CtRole.SCT, neck + 1024, context, directory / "dose.dcm", engine="fast")
    assert list(tmp_path.iterdir()) == []


def test_work_directory_is_private(tmp_path):
    with open_work_directory(tmp_path / "out", {}) as directory:
        assert is_private(directory)
