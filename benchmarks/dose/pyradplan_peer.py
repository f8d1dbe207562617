"""Time pyRadPlan's pencil beam on a CT and spots. It runs in an environment of its own, and imports nothing of ours.

pyRadPlan has only its generic machine, so each layer gets the nearest of that machine's energies.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from pyRadPlan import IonPlan, StructureSet, calc_dose_forward, validate_ct, validate_stf
from pyRadPlan.cst import create_voi
from pyRadPlan.geometry.lps import get_beam_rotation_matrix
from pyRadPlan.machines import load_from_name, validate_machine


def create_steering_beam(beam: dict, energies_mev: np.ndarray, source_distance_mm: float) -> dict:
    """Convert a beam of `beams.json` to pyRadPlan's steering information. `bev` is the beam's eye view."""
    rotation = get_beam_rotation_matrix(beam["gantry"], beam["couch"])
    source_mm = np.array([0, -source_distance_mm, 0])
    rays = {}
    for energy_mev, x_mm, y_mm, mu in beam["spots"]:
        position_mm = np.array([x_mm, 0, y_mm])
        target_mm = 2 * position_mm - source_mm
        ray = {"ray_pos_bev": position_mm, "ray_pos": rotation @ position_mm, "beamlets": []}
        ray |= {"target_point_bev": target_mm, "target_point": rotation @ target_mm}
        nearest_mev = energies_mev[np.abs(energies_mev - energy_mev).argmin()]
        rays.setdefault((x_mm, y_mm), ray)["beamlets"].append({"energy": nearest_mev, "weight": mu})
    return {
        "gantry_angle": beam["gantry"],
        "couch_angle": beam["couch"],
        "iso_center": np.array(beam["isocentre"]),
        "sad": source_distance_mm,
        "source_point_bev": source_mm,
        "source_point": rotation @ source_mm,
        "rays": list(rays.values()),
    }


def main(directory: Path) -> None:
    machine = validate_machine(load_from_name("protons", "Generic"))
    ct = validate_ct(cube_hu=sitk.ReadImage(directory / "ct.mha"))
    body = create_voi(name="body", voi_type="OAR", ct_image=ct, mask=sitk.ReadImage(directory / "body.mha"))
    structures = StructureSet(vois=[body], ct_image=ct)
    beams = json.loads((directory / "beams.json").read_text())
    steering = validate_stf([create_steering_beam(beam, np.array(machine.energies), machine.sad) for beam in beams])
    plan = IonPlan(radiation_mode="protons", machine="Generic", prop_dose_calc={"dose_grid": ct.grid})
    durations_s = []
    for _ in range(2):
        start = time.perf_counter()
        result = calc_dose_forward(ct, structures, steering, plan)
        durations_s.append(time.perf_counter() - start)
    sitk.WriteImage(result["physical_dose"].values, directory / "pyradplan.mha")
    (directory / "pyradplan.json").write_text(json.dumps(min(durations_s)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
