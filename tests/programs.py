"""Running the `stfrue` command and system programs from tests."""

import contextlib
import io
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

STFRUE = Path(sys.executable).parent / "stfrue"
_DEBIAN_PACKAGES = {"dciodvfy": "dicom3tools", "xvfb-run": "xvfb", "chromium": "chromium", "git": "git"}


def require_program(name):
    """Return the path of a system program, or skip the test and name the Debian package that has it."""
    path = shutil.which(name)
    if path is None:
        package = "dcmtk" if name.startswith("dcm") else _DEBIAN_PACKAGES[name]
        pytest.skip(f"{name} is not installed. On Debian or Ubuntu, run: apt-get install {package}")
    return path


def run_cli(*arguments):
    """Run `stfrue` in this process, which saves its imports, and return the outcome as a `CompletedProcess`."""
    from opentps_stfrue.cli import main

    argv = ["stfrue", *map(str, arguments)]
    with (
        mock.patch("sys.argv", argv),
        mock.patch("signal.signal"),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    return subprocess.CompletedProcess(argv, exit_info.value.code or 0, stdout.getvalue(), stderr.getvalue())


def run_cli_process(*arguments, **options):
    """Run `stfrue` in a new process. `options` are those of `subprocess.run`."""
    return subprocess.run([STFRUE, *map(str, arguments)], capture_output=True, text=True, check=False, **options)


def format_cli_options(arguments):
    """Convert keyword arguments to command-line options, leaving out those that are None."""
    options = []
    for keyword, value in arguments.items():
        if value is not None:
            options += [f"--{keyword.replace('_', '-')}", str(value)]
    return options


def restore_sigint():
    """Restore SIGINT in a child process, as `preexec_fn`. A test run in the background inherits it as ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def run_dciodvfy(path):
    """Return the output of dicom3tools' validator for a DICOM file, and the lines of it that are errors."""
    command = [require_program("dciodvfy"), path]
    output = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False).stderr
    return output, [line for line in output.splitlines() if "Error" in line]
