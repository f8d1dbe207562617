"""The output of every command on the smallest inputs, and the keys that it stores."""

import csv
import json
import shutil
from pathlib import Path

import SimpleITK as sitk

import opentps_stfrue as stfrue

STORED = Path(__file__).with_name("stored")
INPUTS = STORED / "inputs"
FAST_ENGINE = {"beam_model": "generic", "scanner": "generic", "engine": "fast"}


def list_key_paths(value, prefix=""):
    """Return the dotted path of every key in a JSON value. The items of a list share one path."""
    if isinstance(value, list):
        return set().union(*(list_key_paths(item, prefix) for item in value))
    if isinstance(value, dict):
        return set().union(*({prefix + key} | list_key_paths(item, f"{prefix}{key}.") for key, item in value.items()))
    return set()


def list_stored_keys(directory):
    """Return the JSON key paths and CSV columns under `directory`, by command and file name."""
    keys = {}
    for path in sorted(directory.rglob("*")):
        command, *parents = path.relative_to(directory).parts
        if path.suffix == ".json":
            file_keys = list_key_paths(json.loads(path.read_bytes()))
        elif path.suffix == ".csv":
            file_keys = set(next(csv.reader(path.read_text(encoding="utf-8").splitlines())))
        else:
            continue
        if "scans" not in parents:  # The scans of a course are checks.
            name = "SCAN.json" if path.with_suffix(".npy").exists() else path.name
            keys.setdefault(f"{command}/{name}", set()).update(file_keys)
    return keys


def write_clinical_outputs(directory):
    """Run each clinical command into the subdirectory of its name. The course continues the stored one."""
    export = shutil.copytree(INPUTS / "export", directory.with_name("export"))
    cbct = shutil.copy(INPUTS / "cbct-2027-03-15.nii.gz", export)
    planning_ct = export / "pct.nii.gz"
    plan = export / "plan.dcm"
    structures = export / "structures"
    options = FAST_ENGINE | {"anchor": False, "aligned": True, "goals": INPUTS / "goals.txt"}
    stfrue.segment(planning_ct, out=directory / "segment")
    stfrue.synthesize(cbct, planning_ct, out=directory / "synthesize")
    stfrue.calculate_dose(planning_ct, plan, structures=structures, **FAST_ENGINE, out=directory / "dose")
    stfrue.make_plan(
        planning_ct, structures, target="CTV", gantry_deg=[90], dose_gy=2, **FAST_ENGINE, out=directory / "plan"
    )
    stfrue.check(cbct, planning_ct, plan, structures, **options, contours="deformed", out=directory / "check")
    stfrue.course(export, **options, out=shutil.copytree(STORED / "course-1", directory / "course"))


def write_research_outputs(directory):
    """Run each research command into the subdirectory of its name."""
    planning_ct = sitk.ReadImage(INPUTS / "export" / "pct.nii.gz")
    cts = [directory.with_name(f"p{index}.nii.gz") for index in range(3)]
    for index, path in enumerate(cts):
        sitk.WriteImage(planning_ct[:, :, index:], path)
    dataset = stfrue.simulate(cts, site="neck", out=directory / "simulate").folder
    (dataset / "split.csv").write_text("patient,split\np0,train\np1,calibration\np2,test\n")
    prepared = stfrue.prepare(dataset, out=directory / "prepare").folder
    trained = stfrue.train(prepared, steps=2, batch=2, crop=16, out=directory / "train").folder
    calibrated = stfrue.calibrate(trained, prepared, alpha=0.5, out=directory / "calibrate").folder
    stfrue.evaluate(calibrated, prepared, out=directory / "evaluate")
