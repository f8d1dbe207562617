"""Smoke runs of the benchmarks that compare doses and DVHs with independent references. No time is asserted."""

import pytest

from benchmarks.dose import fast, fast_speed, structures, vendors, water
from benchmarks.monte_carlo import agreement, efficiency, noise, spots
from opentps_stfrue.analysis.dvh import DEFAULT_METRIC_NAMES

pytestmark = pytest.mark.usefixtures("shared_data")


def test_water_plan03_agrees_with_raystation(tmp_path):
    figures = water.measure_plan03(tmp_path, small=True)
    assert figures["ours_over_raystation"] == pytest.approx(1, abs=0.03)
    assert figures["gamma_3_3_percent"] >= 95


def test_vendors_eclipse_dose_labelled_physical_passes_cross_check(tmp_path):
    assert abs(vendors.measure_eclipse(tmp_path, small=True)["fast"]["deviation_percent"]) < 2


def test_vendors_raystation_physical_dose_passes_cross_check_with_each_engine(tmp_path):
    figures = vendors.measure_raystation("PHYSICAL", tmp_path, small=True)
    assert abs(figures["fast"]["deviation_percent"]) < 2
    assert abs(figures["mc"]["deviation_percent"]) < 2
    assert abs(figures["mcsquare"]["deviation_percent"]) < 3


def test_structures_volumes_and_metrics_agree_with_analytic_shapes(tmp_path):
    figures = structures.measure_analytic_shapes(tmp_path, small=True)
    assert figures["worst_volume_percent"] < 1
    assert figures["worst_metric_percent"] < 0.5


def test_structures_plan03_metrics_agree_with_dicompyler(tmp_path):
    for figures in structures.measure_dicompyler(tmp_path, small=True).values():
        expected = {name: figures["dicompyler"][name] for name in DEFAULT_METRIC_NAMES}
        assert figures["ours"]["Dmean"] == pytest.approx(expected["Dmean"], rel=0.01)
        assert figures["ours_on_planes"] == pytest.approx(expected, rel=0.01)
        assert figures["ours"]["volume_cc"] == pytest.approx(figures["polygon_cc"], rel=0.01)


def test_monte_carlo_spots_in_water_agree_with_mcsquare(tmp_path):
    for figures in spots.measure_spots(tmp_path, small=True).values():
        assert figures["r80_mm"]["worst"] < 0.3
        assert figures["output_percent"]["worst"] < 1
        assert figures["sigma_percent"]["worst"] < 3
        assert figures["field_output_percent"]["worst"] < 1.5


def test_monte_carlo_ranges_agree_with_nist(tmp_path):
    assert max(map(abs, spots.measure_nist_ranges(tmp_path, small=True).values())) < 1


def test_monte_carlo_dose_in_patient_and_behind_titanium_agrees_with_mcsquare(tmp_path):
    patient_figures = agreement.measure_patient("pt_288", tmp_path, small=True)
    for figures in (patient_figures, *agreement.measure_inserts(tmp_path, small=True).values()):
        assert abs(figures["target_mean_percent"]) < 2


def test_monte_carlo_stated_voxel_noise_matches_spread_over_seeds(tmp_path):
    figures = noise.measure_noise(tmp_path, small=True)["10 seeds"]
    for name in ("planning voxel", "daily voxel"):
        assert figures[name]["stated_over_spread"] == pytest.approx(1, abs=0.2)


def test_monte_carlo_has_no_more_noise_than_mcsquare_for_equal_primaries(tmp_path):
    figures = efficiency.measure_efficiency(tmp_path, small=True)["pt_288"]
    assert figures["mc"]["noise_percent"] < 1.1 * figures["mcsquare"]["noise_percent"]


def test_fast_range_and_output_in_water_agree_with_mcsquare(tmp_path):
    for figures in fast.measure_energies(tmp_path, small=True).values():
        assert figures["r80_mm"] < 0.5
        assert figures["output_percent"] < 1


def test_fast_dose_in_patient_agrees_with_mcsquare(tmp_path):
    figures = fast.measure_agreement("pt_288", tmp_path, small=True)
    for anatomy in ("planning", "weight loss", "shift"):
        assert abs(figures[anatomy]["fast"]["high_dose_percent"]) < 2
        assert figures[anatomy]["fast"]["rms_percent"] < 2


def test_fast_speed_gamma_agrees_with_pymedphys(tmp_path):
    figures = fast_speed.measure_evaluation(tmp_path, small=True)
    assert figures["ours"]["pass_percent"] == pytest.approx(figures["pymedphys"]["pass_percent"], abs=0.2)
    assert figures["pymedphys"]["pass_percent"] < 99


def test_fast_speed_50000_spots_need_under_4_gb(tmp_path):
    assert fast_speed.measure_spot_counts(tmp_path, small=True)["runs"][0]["peak_gb"] < 4
