"""The behaviour of `stfrue` as a process: concurrent first use, signals, imports and tracebacks."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.builders.images import read_uncompressed_bytes
from tests.programs import STFRUE, format_cli_options, restore_sigint


def start_dose_process(patient, output_directory, primaries, engine="mcsquare", **environment):
    options = {name: patient[name] for name in ("plan", "structures", "beam_model", "scanner")}
    options |= {"ct": patient["pct"], "out": output_directory, "primaries": primaries, "engine": engine}
    return subprocess.Popen(
        [STFRUE, "dose", *format_cli_options(options)],
        env=os.environ | environment,
        start_new_session=True,
        preexec_fn=restore_sigint,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_python(script, *arguments):
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=False)


def test_concurrent_first_runs_in_new_home_give_same_dose(small_patient, tmp_path):
    """Both processes create OpenTPS's settings, the copy of MCsquare and the cache of compiled kernels."""
    home = tmp_path / "new home é"
    home.mkdir()
    environment = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"), str(home))
    processes = [start_dose_process(small_patient, tmp_path / name, 12_000, **environment) for name in "ab"]
    for process in processes:
        assert process.wait() == 0, process.stderr.read()
    first_dose, second_dose = (read_uncompressed_bytes(tmp_path / name / "dose.nii.gz") for name in "ab")
    assert first_dose == second_dose


@pytest.mark.parametrize(
    ("send_signal", "signal_number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)], ids=["ctrl-c", "kill"]
)
def test_interrupt_leaves_no_process_and_no_files(small_patient, tmp_path, send_signal, signal_number):
    temporary_directory = tmp_path / "tmp"
    temporary_directory.mkdir()
    process = start_dose_process(small_patient, tmp_path / "out", 2_000_000, TMPDIR=str(temporary_directory))
    while not (list(temporary_directory.glob("stfrue-*/dose0-0.log")) and psutil.Process(process.pid).children()):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.1)
    send_signal(process.pid, signal_number)
    assert process.wait(10) == 130
    assert "Traceback" not in process.stderr.read()
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
    assert list(tmp_path.iterdir()) == [temporary_directory]
    assert not list(temporary_directory.glob("stfrue-*"))


def test_ctrl_c_during_monte_carlo_leaves_no_files(small_patient, tmp_path):
    process = start_dose_process(small_patient, tmp_path / "out", 2_000_000_000, engine="mc")
    while sum(psutil.Process(process.pid).cpu_times()[:2]) < 8:  # The simulation would take an hour.
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.1)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(30) == 130
    assert "Traceback" not in process.stderr.read()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments", [["--help"], ["check", "--help"], ["check", "--cbct", "absent", "--out", "absent"]], ids=" ".join
)
def test_help_and_missing_file_import_no_numerical_library(arguments):
    script = """
import sys
from opentps_stfrue.cli import main

try:
    main()
finally:
    print("Imported:", sorted({"numpy", "torch", "SimpleITK", "opentps"} & sys.modules.keys()))
"""
    assert run_python(script, *arguments).stdout.endswith("Imported: []\n")


def test_unexpected_eof_error_prints_traceback():
    script = """
from opentps_stfrue.cli import app, main

@app.command()
def fail():
    raise EOFError("Ran out of input")

main()
"""
    process = run_python(script, "fail")
    assert process.returncode == 1
    assert "EOFError: Ran out of input" in process.stderr
    assert "Aborted" not in process.stderr
