"""Courses of a neck phantom in 4 mm voxels. Its "CBCTs" are the CTs of the treatment days, with noise."""

import json
import re
import shlex
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import psutil
import pytest
import SimpleITK as sitk

import opentps_stfrue as stfrue
from opentps_stfrue.dicom.writers.rt_ion_plan import write_plan
from opentps_stfrue.runtime import hashing
from opentps_stfrue.simulation.phantom import create_neck_phantom
from tests.builders.dicom_export import GENERIC_SOURCE_AXIS_DISTANCES_MM, SPOT_POSITIONS_MM
from tests.builders.images import create_painted_image, get_voxel_coordinates
from tests.builders.plans import create_spot_plan
from tests.manual import read_snippets
from tests.programs import format_cli_options, run_cli

SETTINGS = {"beam_model": "generic", "scanner": "generic", "engine": "fast"}


@cache
def get_phantom(weight_loss_mm=0):
    return create_neck_phantom(4.0, weight_loss_mm)


def write_scan(path, weight_loss_mm=0, shift_z_mm=0):
    cbct = sitk.AdditiveGaussianNoise(get_phantom(weight_loss_mm)[0], 8, 20, 1)
    cbct.SetOrigin(np.add(cbct.GetOrigin(), (0, 0, shift_z_mm)).tolist())
    sitk.WriteImage(cbct, path)


def write_patient(directory, **weight_loss_mm_by_scan):
    ct, structures = get_phantom()
    (directory / "structures").mkdir(parents=True)
    sitk.WriteImage(ct, directory / "pct.nii.gz")
    sitk.WriteImage(structures["SpinalCord"], directory / "structures" / "Cord.nii.gz")
    plan = create_spot_plan(90, 90, spots=SPOT_POSITIONS_MM, isocentre=(0, 24, 0))
    write_plan(plan, directory / "plan.dcm", {}, "", GENERIC_SOURCE_AXIS_DISTANCES_MM, 400)
    for name, weight_loss_mm in weight_loss_mm_by_scan.items():
        write_scan(directory / f"{name}.nii.gz", weight_loss_mm)
    return directory


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """The exports of the patients "a", who is unchanged, and "b", who has lost 8 mm."""
    directory = tmp_path_factory.mktemp("cohort")
    write_patient(directory / "a", cbct_20270301=0)
    write_patient(directory / "b", cbct_20270301=8)
    return directory


@pytest.fixture(scope="module")
def serial_output(cohort, tmp_path_factory):
    """The output directory of the course of `cohort`, run in this process."""
    directory = tmp_path_factory.mktemp("serial") / "trend"
    stfrue.course(cohort, out=directory, workers=0, aligned=True, **SETTINGS)
    return directory


@pytest.fixture
def checked_requests(serial_output, monkeypatch):
    """Replace a test's first check by the result of "a" and the others by that of "b", and list the requests."""
    requests = []

    def copy_stored_result(request, output_directory, progress, cancel):
        (check_directory,) = (serial_output / "patients" / ("b" if requests else "a") / "scans").iterdir()
        shutil.copytree(check_directory, output_directory)
        requests.append(request)

    monkeypatch.setattr("opentps_stfrue.workflow.check.run_check", copy_stored_result)
    return requests


def test_course_checks_only_the_new_scan_and_lists_the_refused_one(tmp_path, monkeypatch, checked_requests):
    export = write_patient(tmp_path / "export", cbct_20270301=0, cbct_undated=0)
    output_directory = tmp_path / "trend"
    site = tmp_path / "site.toml"
    site.write_text("beam_model = 'generic'\nscanner = 'generic'\n")
    goals = tmp_path / "goals.txt"
    goals.write_text("Cord, Dmean < 900 Gy")
    (patient,) = stfrue.course(
        export, out=output_directory, aligned=True, site=site, goals=goals, engine="fast"
    ).patients
    assert [scan.status for scan in patient.scans] == ["stable", "refused"]
    assert patient.status == "not assessable"
    first_record_path = output_directory / patient.scans[0].directory / "result.json"
    first_record_bytes = first_record_path.read_bytes()

    write_scan(export / "CBCT 2027-03-15.nii.gz", weight_loss_mm=8)
    monkeypatch.chdir(tmp_path)
    _, *manual_arguments = shlex.split(read_snippets("docs/course.md", "sh")[0])
    process = run_cli(*manual_arguments, "--aligned")
    assert process.returncode == 2
    assert "cbct_undated.nii.gz: the scan has no date" in process.stderr
    record = json.loads((output_directory / "result.json").read_text())
    assert (record["checked_now"], record["patients"][0]["first_flagged"]) == (1, "2027-03-15")
    assert [scan["status"] for scan in record["patients"][0]["scans"]] == ["stable", "drifts", "refused"]
    assert first_record_path.read_bytes() == first_record_bytes
    assert "first drifts on 2027-03-15" in (output_directory / "report.html").read_text()
    request = checked_requests[-1]
    assert (request.inputs.goals, request.machine.beam_model, request.dose.engine) == (goals, "generic", "fast")
    assert request.inputs.patient_export.cbct.name == "CBCT 2027-03-15.nii.gz"

    other_export = write_patient(tmp_path / "other", cbct_20270301=2)
    with pytest.raises(stfrue.InputError, match="none of these scans"):
        stfrue.course(other_export, out=output_directory, aligned=True, **SETTINGS)


def test_course_checks_again_only_after_an_edit_to_calculating_code(tmp_path, monkeypatch, checked_requests):
    export = write_patient(tmp_path / "export", cbct_20270301=0)
    package = shutil.copytree(
        hashing.PACKAGE_DIRECTORY, tmp_path / "package", ignore=shutil.ignore_patterns("__pycache__", "*.safetensors")
    )
    monkeypatch.setattr(hashing, "get_cache_directory", lambda: tmp_path)

    def count_checks_after_edit(additions):
        for name, text in additions.items():
            (package / name).write_bytes((package / name).read_bytes() + text.encode())
        monkeypatch.setattr(hashing, "_IMPORTED_SOURCES", hashing.SourceSnapshot.read(package))
        return stfrue.course(export, out=tmp_path / "trend", aligned=True, **SETTINGS).record["checked_now"]

    assert count_checks_after_edit({}) == 1
    text_edits = {
        "report/check_report.py": "FIGURE_WIDTH = 2\n",
        "report/templates/check.html.jinja": "<p>A new paragraph.</p>\n",
        "dose/grid.py": '\n\n# A new comment.\n"""A new docstring."""\n',
    }
    assert count_checks_after_edit(text_edits) == 0
    assert count_checks_after_edit({"dose/grid.py": "VOXEL_MM = 2\n"}) == 1
    assert len(checked_requests) == len(list((tmp_path / "trend" / "scans").iterdir())) == 2


def test_course_after_cancel_resumes_from_the_finished_checks(tmp_path, checked_requests):
    export = write_patient(tmp_path / "export", cbct_20270301=0, cbct_20270308=8)

    def cancel_after_first_check(step, fraction_done):
        if checked_requests:
            raise stfrue.Cancelled

    options = SETTINGS | {"out": tmp_path / "trend", "aligned": True}
    with pytest.raises(stfrue.Cancelled):
        stfrue.course(export, progress=cancel_after_first_check, **options)
    assert len(checked_requests) == 1
    assert not (tmp_path / "trend").exists()
    assert len(stfrue.course(export, **options).patients[0].scans) == len(checked_requests) == 2


def test_course_with_setup_error_fails_and_shows_the_cause(tmp_path):
    """The spots span 12 mm along z, so a shift of 14 mm takes a target of 8 mm into their penumbra."""
    export = write_patient(tmp_path / "export")
    grid = get_phantom()[0]
    x, y, z = get_voxel_coordinates(grid)
    target = create_painted_image(grid, ((np.abs(x - 48) < 8) & (np.abs(y - 24) < 4) & (np.abs(z) < 4), 1)) > 0
    sitk.WriteImage(target, export / "structures" / "CTV.nii.gz")
    write_scan(export / "cbct_20270301.nii.gz")
    write_scan(export / "cbct_20270308.nii.gz", shift_z_mm=14)
    planning_dose = stfrue.calculate_dose(export / "pct.nii.gz", export / "plan.dcm", **SETTINGS).dose
    target_mask = stfrue.read_structures(export / "structures", export / "pct.nii.gz")["CTV"].imageArray
    limit_gy = 0.8 * planning_dose.imageArray[target_mask].mean()
    goals = tmp_path / "goals.txt"
    goals.write_text(f"CTV, Dmean > {limit_gy:.6f} Gy\nCTV, Dmax < {limit_gy:.6f} Gy")
    output_directory = tmp_path / "trend"

    process = run_cli(
        "course", export, *format_cli_options(SETTINGS | {"goals": goals, "out": output_directory}), "--aligned"
    )

    (patient,) = json.loads((output_directory / "result.json").read_text())["patients"]
    assert [scan["status"] for scan in patient["scans"]] == ["failed at planning", "fails"]
    assert (patient["status"], patient["first_failure"]) == ("fails", "2027-03-08")
    for text in (process.stdout, (output_directory / "report.html").read_text()):
        assert re.search(r"The patient lies 1[34]\.\d mm", text)


def test_course_on_dask_with_killed_worker_gives_the_serial_results(cohort, serial_output, tmp_path, monkeypatch):
    monkeypatch.setattr("opentps_stfrue.workflow.jobs.dask_executor.CORE_COUNT", 1)  # Other tests use the other cores.
    previous_children = set(psutil.Process().children())
    killed_workers = []

    def kill_first_busy_worker(step, fraction_done):
        """A worker loads torch only when it has started a check. Dask starts another worker in its place."""
        for child in set(psutil.Process().children()) - previous_children:
            with suppress(OSError):
                if not killed_workers and "libtorch" in Path(f"/proc/{child.pid}/maps").read_text():
                    child.kill()
                    killed_workers.append(child)

    options = SETTINGS | {"aligned": True}
    result = stfrue.course(cohort, out=tmp_path / "dask", workers=1, progress=kill_first_busy_worker, **options)

    assert killed_workers
    assert [patient.status for patient in result.patients] == ["stable", "drifts"]
    for name in ("a", "b"):
        trend_path = Path("patients", name, "trend.csv")
        assert (tmp_path / "dask" / trend_path).read_text() == (serial_output / trend_path).read_text()
