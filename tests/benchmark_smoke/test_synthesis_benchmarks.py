"""Smoke runs of the benchmarks of the sCT, held to the targets of the full runs. No time is asserted."""

import numpy as np
import pytest

from benchmarks.synthesis import (
    alignment,
    changes,
    paper,
    priors,
    real_cbct,
    real_references,
    resplits,
    scale,
    starter,
    train_starter,
)
from opentps_stfrue.datasets.dataset import open_dataset
from opentps_stfrue.synthesis.bundle.storage import load_bundle

pytestmark = pytest.mark.usefixtures("shared_data")


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    """The directory in which the tests share four simulated test patients."""
    return tmp_path_factory.mktemp("starter")


def test_priors_bone_dice_exceeds_opentps(tmp_path):
    figures = priors.measure_bone_dice(tmp_path, small=True)
    assert figures["ours"] >= 0.85 > 0.3 > figures["stock"]


def test_alignment_recovers_setup_error_despite_weight_loss(tmp_path):
    figures = alignment.measure_simulated_match(tmp_path, small=True)
    assert figures["max_mm"] < 1
    assert figures["max_deg"] < 1


def test_alignment_of_real_cbct_is_independent_of_shading(tmp_path):
    figures = alignment.measure_real_match(tmp_path, small=True)
    assert max(map(abs, figures["rotation_deg"])) < 5  # The spine has the same direction in both scans.
    assert figures["spread"]["max_mm"] < 5  # The next vertebra is 30 mm away.


def test_starter_on_test_patients_beats_every_baseline(work_directory):
    baselines = starter.measure_test_patients(work_directory, small=True)
    sct = baselines.pop("sCT")
    assert baselines["raw CBCT"]["mae_hu"] >= 150
    assert baselines["planning CT"]["wet_error_mm"] >= 4
    assert sct["wet_error_mm"] <= 1.5
    assert len(baselines) == 3
    assert sct["mae_hu"] < min(baseline["mae_hu"] for baseline in baselines.values())
    assert sct["coverage"] >= 0.9
    corrected_cbct_errors_hu = [
        np.abs(sample.get_hu("harmonised") - sample.get_hu("truth"))[sample.get_mask("scored")].mean()
        for _, sample in open_dataset(work_directory / "head-neck-test").iterate_samples()
    ]
    assert sct["mae_hu"] < np.mean(corrected_cbct_errors_hu)


def test_resplits_adaptive_bounds_cover_each_tissue(work_directory):
    figures = resplits.measure_resplits("adaptive", 0.4, work_directory, small=True)
    for name in ("coverage", "coverage_air", "coverage_soft", "coverage_bone"):
        assert figures[name]["mean"] >= 0.6  # α is 0.4 for three calibration patients.


def test_starter_follows_anatomical_changes(work_directory):
    assert starter.measure_large_changes(work_directory, small=True)["nearer_to_daily"] >= 0.95
    figures = changes.measure_changes("projected", work_directory, small=True)
    assert figures["skin -8 mm"]["recovered"] >= 0.9
    assert figures["skin +8 mm"]["recovered"] >= 0.85  # The target of 0.9 is for the mean of all 12 patients.


def test_starter_on_real_cbct_agrees_and_recovers_an_inserted_change(tmp_path):
    figures = real_cbct.measure_agreement(tmp_path, small=True)
    assert figures["unenhanced_soft_tissue"]["median_abs_hu"] <= 35
    assert abs(figures["unenhanced_soft_tissue"]["mean_hu"]) <= 10
    assert figures["enhanced_tissue_median_hu"]["sCT"] < 70  # Organs without contrast agent are under 70 HU.
    assert figures["edge_correlation"]["CBCT"] > figures["edge_correlation"]["planning CT"]
    assert figures["daily_gas_is_gas"] > 0.95
    (change,) = real_cbct.measure_inserted_changes(tmp_path, small=True).values()
    assert change["recovered"] == pytest.approx(1, abs=0.1)


def test_starter_on_real_thorax_keeps_the_lung_level(tmp_path):
    figures = real_references.measure_reference("real-thorax", tmp_path, small=True)
    assert abs(figures["lung_error_hu"]) <= 25
    assert figures["mae_hu"] < figures["raw_mae_hu"] / 2


def test_train_starter_writes_a_calibrated_bundle(tmp_path):
    train_starter.main(["--small", "--steps=3", f"--work={tmp_path}", f"--out={tmp_path / 'bundle'}"])
    assert len(load_bundle(tmp_path / "bundle").card.calibration.patient_hashes) == 3


def test_scale_loading_measures_a_fraction_of_the_step(tmp_path):
    assert 0 < scale.measure_loading(tmp_path, small=True)["unetpp"]["loading_share"] < 1


def test_paper_table_has_every_row_and_both_figures(tmp_path):
    table = paper.measure_table(tmp_path, small=True)["table"]
    assert len(table) == 3 + 2 * 5
    assert np.isfinite([float(cell) for row in table[3:] for cell in list(row.values())[3:]]).all()
    body_dice = {
        row["priors"]: float(row["dice_body"]) for row in table if (row["network"], row["inputs"]) == ("unetpp", "seg")
    }
    assert body_dice["truth"] > body_dice["stale"]
    assert all((tmp_path / "paper" / f"figure{number}.png").exists() for number in (3, 4))
