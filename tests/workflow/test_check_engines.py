"""A check with the default engine, and with the fast engine, alone and anchored."""

import numpy as np
import pytest
import SimpleITK as sitk

import opentps_stfrue as stfrue
from opentps_stfrue.imaging.grid import create_image_like
from tests.builders.engine_doses import calculate_dose_image, find_distal_r80_mm
from tests.builders.plans import create_spot_plan
from tests.command_outputs import INPUTS


def get_target(result):
    return next(structure for structure in result.comparison.structures if structure.name == "CTV")


def get_target_mean(result):
    return get_target(result).metrics["Dmean"]


def test_check_fast_engine_has_no_noise_and_names_dose_of_record(check_result, check_directory):
    dose = check_result.record["dose"]
    assert (dose["engine"], dose["anchored"], dose["primaries"]) == ("fast", False, 0)
    structures = check_result.comparison.structures
    assert {metric.noise for structure in structures for metric in structure.metrics.values()} == {0}
    assert "The Monte Carlo engine gives the dose of record" in (check_directory / "report.html").read_text(
        encoding="utf-8"
    )


def test_check_anchor_noise_cancels_in_change(run_quick_check, check_result):
    result = run_quick_check(engine="fast", anchor=True, aligned=True, primaries=12_000)
    assert result.record["dose"]["anchored"]
    assert result.record["dose"]["noise_percent"]["planning"] > 5
    assert get_target_mean(result).change == pytest.approx(get_target_mean(check_result).change, abs=0.3)
    mcsquare_noise_gy = get_target_mean(run_quick_check(engine="mcsquare", aligned=True, primaries=12_000)).noise
    assert get_target_mean(result).noise < mcsquare_noise_gy / 10**0.5  # MCsquare's with ten times the primaries.


def test_check_default_engine_gives_precise_worst_cases_that_agree_with_fast_engine(run_quick_check, check_result):
    result = run_quick_check(primaries=None, aligned=True, goals=INPUTS / "goals.txt")
    assert result.record["dose"]["engine"] == "mc"
    assert result.record["dose"]["noise_percent"]["planning"] < 1.1
    monte_carlo, fast = get_target(result).metrics, get_target(check_result).metrics
    assert 0 < monte_carlo["Dmean"].noise < 0.003 * 60
    assert 0 < monte_carlo["D95"].noise < 0.0075 * 60  # So few voxels decide it that the planning dose's noise remains.
    (worst_case_name,) = (name for name in fast if name.startswith("D98 "))
    for name in ("Dmean", "D95", worst_case_name):
        assert monte_carlo[name].change == pytest.approx(fast[name].change, abs=0.02 * 60)
    assert monte_carlo[worst_case_name].sct < monte_carlo["D98"].sct - 1


def test_check_worst_case_goal_behind_metal_needs_monte_carlo_engine(run_quick_check, small_patient, tmp_path):
    ct = sitk.ReadImage(small_patient["pct"])
    hu = sitk.GetArrayFromImage(ct)
    target = sitk.GetArrayFromImage(sitk.ReadImage(small_patient["structures"] / "CTV.nii.gz")) > 0
    hu[tuple(slice(index - 1, index + 1) for index in np.argwhere(target).mean(axis=0).astype(int))] = 3071
    sitk.WriteImage(create_image_like(hu, ct), tmp_path / "metal.nii.gz")
    arguments = {"pct": tmp_path / "metal.nii.gz", "aligned": True, "goals": INPUTS / "goals.txt"}
    with pytest.raises(stfrue.InputError, match=r"metal.*engine=mc\b"):
        run_quick_check(**arguments)
    result = run_quick_check(**arguments, primaries=12_000)
    assert any("crosses metal" in warning for warning in result.record["warnings"])
    metrics = get_target(result).metrics
    assert all(0 < metric.planning < metrics["D98"].planning for name, metric in metrics.items() if "lowest" in name)


def test_check_upper_ct_shortens_range_and_lower_ct_lengthens_it(check_result):
    synthesis = check_result.synthesis
    plan = create_spot_plan(isocentre=(35, 0, -20))
    upper_mm, sct_mm, lower_mm = (
        find_distal_r80_mm(calculate_dose_image(ct, plan, engine="fast"))
        for ct in (synthesis.upper, synthesis.sct, synthesis.lower)
    )
    assert upper_mm + 1 < sct_mm < lower_mm - 1
