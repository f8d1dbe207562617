"""The installed product, outside the checkout, in a new environment that it may not change."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.programs import format_cli_options, require_program
from tests.public_data import ROOT

UV = Path(sys.executable).parent / "uv"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run([UV, "build", "-q", "--python", sys.executable, "--out-dir", directory, ROOT], check=True)
    (path,) = directory.glob("*.whl")
    return path


def install_wheel(wheel, venv):
    subprocess.run([UV, "venv", "-q", "--python", sys.executable, venv], check=True)
    subprocess.run([UV, "pip", "install", "-q", "--python", venv, "-c", ROOT / "constraints.txt", wheel], check=True)


def reuse_library_bytecode(venv):
    """Copy the bytecode of this environment's libraries into `venv`. Python ignores any that does not match."""
    source_directory = Path(sysconfig.get_path("purelib"))
    (target_directory,) = venv.glob("lib/*/site-packages")
    for cache_directory in source_directory.rglob("__pycache__"):
        target = target_directory / cache_directory.relative_to(source_directory)
        if target.parent.exists() and not target.exists():
            shutil.copytree(cache_directory, target)


def read_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def set_directory_modes(directory, mode):
    for path in (directory, *directory.rglob("*/")):
        path.chmod(mode)


@pytest.mark.usefixtures("check_result")
def test_wheel_installed_read_only_runs_doctor_and_check_for_a_new_user(wheel, small_patient, tmp_path):
    venv = tmp_path / "venv"
    install_wheel(wheel, venv)
    reuse_library_bytecode(venv)
    home = tmp_path / "home"
    home.mkdir()
    environment = {"PATH": os.defpath, "HOME": str(home), "PYTHONDONTWRITEBYTECODE": "1", "OMP_NUM_THREADS": "1"}
    check_arguments = ["check", *format_cli_options(small_patient), "--aligned", "--primaries=2000", "--out=result"]
    set_directory_modes(venv / "lib", 0o555)
    modification_times = read_modification_times(venv / "lib")  # The modes do not stop root from writing.
    try:
        for arguments in (["doctor"], check_arguments):
            subprocess.run([venv / "bin" / "stfrue", *arguments], cwd=home, env=environment, check=True)
    finally:
        set_directory_modes(venv / "lib", 0o755)
    assert read_modification_times(venv / "lib") == modification_times
    assert json.loads((home / "result" / "result.json").read_bytes())["settings"]["engine"] == "mc"
    assert "Answer: " in (home / "result" / "report.html").read_text(encoding="utf-8")


def test_wheel_holds_exactly_the_package_files_that_git_tracks(wheel):
    """An installation from a Git URL therefore has the same files."""
    command = [require_program("git"), "ls-files", "opentps_stfrue"]
    tracked_files = set(subprocess.check_output(command, cwd=ROOT, text=True).splitlines())
    with zipfile.ZipFile(wheel) as archive:
        packaged_files = {name for name in archive.namelist() if name.startswith("opentps_stfrue/")}
    assert packaged_files == tracked_files | {"opentps_stfrue/plugin_manifest.yaml"}
