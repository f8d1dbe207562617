"""Windows' restrictions on files and streams, imposed with mocks."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from opentps_stfrue.errors import InputError
from opentps_stfrue.results.directory import create_result_directory
from opentps_stfrue.results.work_directory import open_work_directory
from opentps_stfrue.runtime import temporary_directory
from opentps_stfrue.runtime.cache import DiskCache


@pytest.fixture(autouse=True)
def impose_windows_file_rules(monkeypatch):
    real_utime, real_replace, real_rmtree = os.utime, os.replace, shutil.rmtree

    def utime(path, *arguments, **options):
        if isinstance(path, int):
            raise TypeError("utime: path should be string, bytes or os.PathLike, not int")
        real_utime(path, *arguments, **options)

    def replace(source, target):
        if Path(target).is_dir():
            raise PermissionError(errno.EACCES, "Access is denied")
        real_replace(source, target)

    def rmtree(path, ignore_errors=False, **options):
        if not any(Path(file.path).is_relative_to(path) for file in psutil.Process().open_files()):
            real_rmtree(path, ignore_errors, **options)
        elif not ignore_errors:
            raise PermissionError(errno.EACCES, "The file is being used by another process")

    monkeypatch.setattr(os, "utime", utime)
    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(shutil, "rmtree", rmtree)


def test_cache_hit_returns_entry_and_updates_modification_time(tmp_path):
    cache = DiskCache(tmp_path / "cache", 1e6)
    cache.get_or_compute("key", lambda: {"values": np.ones(3)})
    os.utime(cache.directory / "key.npz", (0, 0))
    assert cache.get_or_compute("key", dict)["values"].sum() == 3
    assert (cache.directory / "key.npz").stat().st_mtime > 0


def test_result_directory_replaces_empty_output_directory(tmp_path):
    (tmp_path / "out").mkdir()
    with create_result_directory(tmp_path / "out", {}):
        pass
    assert (tmp_path / "out" / "result.json").is_file()


def test_temporary_directory_of_killed_run_is_deleted(tmp_path):
    (tmp_path / ".stfrue-killed").mkdir()
    (tmp_path / ".stfrue-killed" / temporary_directory._HOST_MARKER_NAME).touch()
    with temporary_directory.create_temporary_directory(sibling_path=tmp_path / "out"):
        pass
    assert list(tmp_path.iterdir()) == []


def test_work_directory_is_deleted_after_early_input_error(tmp_path):
    with pytest.raises(InputError), open_work_directory(tmp_path / "out", {}):
        raise InputError("Invalid input.")
    assert list(tmp_path.iterdir()) == []


def test_help_code_page_without_greek_letters_prints_escapes():
    command = [sys.executable, "-m", "opentps_stfrue", "train", "--help"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert "N × N" in output.decode("cp1252") and rb"\u03b1" in output
