"""Density overrides, and a plan without a stated dose, in a check of the neck phantom in 4 mm voxels."""

import numpy as np
import pytest
import SimpleITK as sitk

from opentps_stfrue.opentps_adapter.images import to_ct_image
from opentps_stfrue.opentps_adapter.plans import to_proton_plan
from opentps_stfrue.simulation.phantom import create_neck_phantom
from tests.builders.dicom_files import create_circle, create_override_attributes, create_rectangle, write_rtstruct
from tests.builders.plans import create_spot_plan

PLANNING_CT = create_neck_phantom(4.0)[0]
SLICE_POSITIONS_MM = range(-18, 20, 4)
SPOT_POSITIONS_MM = [(x, y) for x in (-8, 0, 8) for y in (-8, 0, 8)]


@pytest.fixture
def check_with_structure(run_quick_check, tmp_path):
    """A function that checks a beam from the left that stops in the target, with one further structure."""

    def run_check(name, polygons, observation, cbct=PLANNING_CT, **options):
        contours = {"CTV": [create_circle(8, z, (30, 18)) for z in (-6, -2, 2, 6)], name: polygons}
        return run_quick_check(
            cbct=to_ct_image(cbct, "cbct"),
            pct=to_ct_image(PLANNING_CT, "pct"),
            plan=to_proton_plan(create_spot_plan(95, 90, spots=SPOT_POSITIONS_MM, isocentre=(30, 18, 0))),
            structures=write_rtstruct(tmp_path / "structures.dcm", contours, observed={name: observation}),
            aligned=True,
            **options,
        )

    return run_check


def test_check_implant_override_moves_with_patient(check_with_structure):
    """The implant lies beside the beam in the planning CT, and in the beam on the treatment day."""
    cbct = sitk.Image(PLANNING_CT)
    cbct.SetOrigin(np.add(PLANNING_CT.GetOrigin(), (0, 0, 28)).tolist())
    polygons = [create_rectangle((48, 60), (2, 34), z) for z in range(-42, -12, 4)]
    observation = create_override_attributes(REL_STOP_RATIO=1.6)
    with_override = check_with_structure("Implant", polygons, observation, cbct).beams[0]
    without_override = check_with_structure(
        "Implant", polygons, observation, cbct, overrides={"Implant": "none"}
    ).beams[0]
    assert with_override.wet_change_mm - without_override.wet_change_mm == pytest.approx(12 * 0.55, abs=1.5)


def test_check_plan_without_stated_dose_is_uncalibrated(check_with_structure):
    polygons = [create_circle(4, z, (0, 24)) for z in SLICE_POSITIONS_MM]
    answer = check_with_structure("Cord", polygons, create_override_attributes("ORGAN")).answer
    assert "neither the plan nor a planned dose confirms the beam model" in answer.uncalibrated_reasons


@pytest.mark.parametrize(("overrides", "expected"), [(None, "not assessable"), ({"Block": "all"}, "uncalibrated")])
def test_check_drawn_device_absent_from_cbct_needs_confirmation(check_with_structure, overrides, expected):
    polygons = [create_rectangle((90, 106), (-10, 46), z) for z in SLICE_POSITIONS_MM]
    observation = create_override_attributes("FIXATION", REL_STOP_RATIO=1.0)
    answer = check_with_structure("Block", polygons, observation, overrides=overrides).answer
    assert answer.structure_verdicts["CTV"] == expected
    assert ('"Block"' in answer.unassessable_structures.get("CTV", "")) == (overrides is None)
