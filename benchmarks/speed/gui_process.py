"""Time the GUI in a process of its own. The arguments are `PATIENT_JSON FIGURES_PATH TASK...`."""

import json
import sys
import time
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
from opentps.core.data import Patient
from opentps.core.io.dicomIO import readDicomStruct

import opentps_stfrue as stfrue
from tests.gui.window import WindowDriver, process_events


def load_patient(window: WindowDriver, arguments: Mapping[str, Any]) -> None:
    """Load the files in `arguments`, the fields of a `PatientFiles`, and set up a check with the fast engine."""
    data_by_keyword = {keyword: stfrue.read_ct(arguments[keyword]) for keyword in ("pct", "cbct")}
    data_by_keyword["plan"] = stfrue.read_plan(arguments["plan"])
    is_dicom = Path(arguments["structures"]).is_file()
    masks = [] if is_dicom else stfrue.read_structures(arguments["structures"], data_by_keyword["pct"]).values()
    patient = Patient()
    patient.appendPatientDataList([*data_by_keyword.values(), *masks])
    window.controller.patientList.append(patient)
    window.controller.currentPatient = patient
    if is_dicom:
        patient.appendPatientData(readDicomStruct(arguments["structures"]))
    process_events()
    for keyword, data in data_by_keyword.items():
        window.select_data(keyword, data)
    for keyword in ("beam_model", "scanner"):
        window.type_text(keyword, arguments[keyword])
    window.form.alignment_box.setCurrentText("Already aligned" if arguments["aligned"] else "Automatic")
    window.form.engine_box.setCurrentText("Fast")


def time_tasks(arguments: Mapping[str, Any], figures_path: Path, tasks: Sequence[str]) -> None:
    """Write the seconds that it takes to open the window, to load the patient, and to run each of `tasks`."""
    timestamps = {"start": psutil.Process().create_time()}
    window = WindowDriver()
    timestamps["open"] = time.time()
    load_patient(window, arguments)
    timestamps["load"] = time.time()
    for task in tasks:
        window.run_task(task)
        timestamps[task] = time.time()
    durations_s = {name: round(timestamps[name] - timestamps[previous], 1) for previous, name in pairwise(timestamps)}
    figures_path.write_text(json.dumps(durations_s))
    window.main_window.close()


if __name__ == "__main__":
    time_tasks(json.loads(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
