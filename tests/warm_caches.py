"""Commission the fast engine and compile the numba kernels once, so that the test processes need not each do it."""

import tempfile
from pathlib import Path

import opentps_stfrue as stfrue
from opentps_stfrue.settings.site_file import Site
from tests.builders.machines import write_generic_beam_model
from tests.command_outputs import FAST_ENGINE, INPUTS


def warm_caches(directory):
    planning_ct = INPUTS / "export" / "pct.nii.gz"
    structures = INPUTS / "export" / "structures"
    plan = INPUTS / "export" / "plan.dcm"
    stfrue.check(
        INPUTS / "cbct-2027-03-15.nii.gz", planning_ct, plan, structures, site=Site(), **FAST_ENGINE, anchor=False
    )
    stfrue.calculate_dose(planning_ct, plan, site=Site(), **FAST_ENGINE | {"engine": "mc"}, primaries=12_000)
    machine = FAST_ENGINE | {"beam_model": write_generic_beam_model(directory / "beam.txt")}
    prescription = {"target": "CTV", "gantry_deg": [90], "dose_gy": 2, "range_shifter": "RS_Block"}
    stfrue.make_plan(planning_ct, structures, **prescription, site=Site(), **machine)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        warm_caches(Path(temporary_directory))
