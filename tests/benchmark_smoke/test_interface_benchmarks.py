"""Smoke runs of the DICOM and GUI benchmarks. No time is asserted."""

import json
import subprocess
import sys

import pytest

from benchmarks import dicom
from tests.programs import require_program
from tests.public_data import ROOT

# torch crashes beside OpenTPS's window, so the window needs a process of its own.
GUI_SCRIPT = """
import json, pathlib, sys
from benchmarks.gui import pictures, responsiveness
from benchmarks.speed.gui_process import load_patient
from tests.gui.window import WindowDriver

directory, patient = json.loads(sys.argv[1])
directory = pathlib.Path(directory)
window = WindowDriver()
load_patient(window, patient)
figures = responsiveness.measure_tasks(window, directory, {"check": ()}, cancel_fractions=[0.1])
pictures.save_task_screenshots(window, directory, ["preview"])
(directory / "figures.json").write_text(json.dumps(figures))
window.main_window.close()
"""


@pytest.mark.usefixtures("shared_data")
def test_dicom_large_export_is_sorted(tmp_path):
    assert dicom.measure_sorting(tmp_path, small=True)["files"] == 500


@pytest.mark.usefixtures("shared_data")
def test_dicom_read_memory_grows_at_most_linearly(tmp_path):
    figures = dicom.measure_growth(tmp_path, small=True)
    assert figures["ten_times"]["read_gb"] < 12 * figures["baseline"]["read_gb"]


@pytest.mark.usefixtures("shared_data")
def test_dicom_oversized_headers_are_refused_under_a_memory_limit(tmp_path):
    for figures in dicom.measure_oversized_headers(tmp_path, small=True).values():
        assert figures["status"] == 2, figures
        assert "over the limit" in figures["output"] or "cut off" in figures["output"], figures


def test_gui_benchmarks_write_screenshots_and_timings(small_patient, tmp_path):
    xvfb = (require_program("xvfb-run"), "--auto-servernum", "--server-args=-screen 0 1400x1000x24")
    arguments = json.dumps([tmp_path, small_patient | {"aligned": True}], default=str)
    subprocess.run([*xvfb, sys.executable, "-c", GUI_SCRIPT, arguments], cwd=ROOT, check=True)

    assert {path.stem for path in tmp_path.glob("*.png")} == {"choose", "preview", "dvhs"}
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures.keys() == {"check", "cancel_s"}
    assert figures["check"].keys() == {"gui_s", "longest_stall_ms", "longest_stall_ours_ms"}
