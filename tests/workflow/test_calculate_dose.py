"""`calculate_dose` from files and OpenTPS objects: density overrides, image geometry and refusals."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

import opentps_stfrue as stfrue
from opentps_stfrue.imaging.grid import get_array_view, resample_image
from opentps_stfrue.treatment.plan import PlanMetadata, RangeShifterSetting
from tests.builders.dicom_files import create_override_attributes, create_rectangle, write_rtstruct
from tests.builders.engine_doses import (
    X_MM,
    Y_MM,
    calculate_dose_image,
    create_tank,
    create_water_block,
    find_distal_r80_mm,
)
from tests.builders.images import create_centred_image
from tests.builders.machines import write_scanner
from tests.builders.plans import create_spot_plan

TANK = create_tank(-70)


def test_calculate_dose_bolus_implant_and_couch_beyond_scan_shorten_range_by_their_wet(tmp_path):
    y_ranges_mm = {"Bolus": (-75.3, -70), "Plate": (-60, -55), "Frame": (-130, -110)}
    observations = {
        "Bolus": create_override_attributes("BOLUS", REL_ELEC_DENSITY=1),
        "Plate": create_override_attributes(REL_STOP_RATIO=3.2),
        "Frame": create_override_attributes("FIXATION", REL_MASS_DENSITY=0.3),
    }
    contours = {name: [create_rectangle((-29, 29), y, z) for z in range(-29, 30, 2)] for name, y in y_ranges_mm.items()}
    structures = write_rtstruct(tmp_path / "rs.dcm", contours, observed=observations)
    plan = replace(create_spot_plan(), metadata=PlanMetadata(bolus_roi_numbers=frozenset({1})))
    open_range_mm = find_distal_r80_mm(calculate_dose_image(TANK, create_spot_plan(), primaries=6000))
    range_mm = find_distal_r80_mm(calculate_dose_image(TANK, plan, structures=structures, primaries=6000))
    assert open_range_mm - range_mm == pytest.approx(5.3 + 5 * (3.2 - 1) + 20 * 0.3, abs=0.7)
    with pytest.raises(stfrue.InputError, match="uses a bolus"):
        calculate_dose_image(TANK, plan)


def test_calculate_dose_stored_orientation_and_repetition_change_no_dose(tmp_path):
    ct = create_water_block(((X_MM > 3) & (Y_MM < -40), 500))
    plan = create_spot_plan(80, 10)
    options = {"primaries": 1200, "scanner": write_scanner(tmp_path / "scanner")}
    sitk.WriteImage(sitk.DICOMOrient(ct, "RAI"), tmp_path / "ct.nrrd")
    flipped_dose = calculate_dose_image(tmp_path / "ct.nrrd", plan, out=tmp_path / "out", **options)
    np.testing.assert_array_equal(
        get_array_view(flipped_dose), get_array_view(calculate_dose_image(ct, plan, **options))
    )
    assert sitk.ReadImage(tmp_path / "out" / "dose.nii.gz").IsSameImageGeometryAs(sitk.ReadImage(tmp_path / "ct.nrrd"))


def test_calculate_dose_oblique_ct_gives_same_range(tmp_path):
    oblique_grid = create_centred_image(np.zeros((50, 220, 130)), (1, 1, 2))
    rotation = sitk.Euler3DTransform((0, 0, 0), 0.1, 0, 0.2)
    oblique_grid.SetOrigin(rotation.TransformPoint(oblique_grid.GetOrigin()))
    oblique_grid.SetDirection(rotation.GetMatrix())
    sitk.WriteImage(resample_image(TANK, oblique_grid, -1000), tmp_path / "ct.mha")
    expected_mm, range_mm = (
        find_distal_r80_mm(calculate_dose_image(ct, create_spot_plan(), engine="fast"))
        for ct in (TANK, tmp_path / "ct.mha")
    )
    assert range_mm == pytest.approx(expected_mm, abs=0.7)


@pytest.mark.parametrize("engine", ["mc", "mcsquare", "fast"])
@pytest.mark.parametrize(("distance_mm", "message"), [(40, "inside the patient"), (-61.5, "-61.5 mm from")])
def test_calculate_dose_misplaced_range_shifter_raises(engine, distance_mm, message):
    plan = create_spot_plan(150, shifter=RangeShifterSetting(distance_mm, 40))
    with pytest.raises(stfrue.InputError, match=message):
        calculate_dose_image(TANK, plan, engine=engine)


@pytest.mark.parametrize(
    ("insert", "message"),
    [
        ((np.abs(Y_MM + 30) < 20, -750), "40 mm of lung"),
        (((np.abs(X_MM) < 3) & (np.abs(Y_MM + 40) < 3), 7000), "crosses metal"),
        (((X_MM > 1) & (Y_MM < 0), -1000), "along an edge"),
    ],
)
def test_calculate_dose_fast_engine_beyond_limits_raises_and_suggests_monte_carlo(insert, message, tmp_path):
    with pytest.raises(stfrue.InputError, match=f"{message}.*`engine=mc`"):
        calculate_dose_image(create_water_block(insert), create_spot_plan(90), engine="fast", out=tmp_path / "out")
    assert not list(tmp_path.iterdir())
