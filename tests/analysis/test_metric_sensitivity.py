"""Intervals and verdicts in an analytic dose, with anatomy scenarios whose effect is known."""

from dataclasses import replace

import numpy as np
import pytest

from opentps_stfrue.analysis.dvh import MEAN_DOSE_METRIC
from opentps_stfrue.analysis.goals.model import Goal
from opentps_stfrue.imaging.structures.model import Structure
from tests.builders.dose_comparison import (
    CORD,
    CORD_GOAL,
    DOSE_GY,
    FULL_BOX,
    GRID,
    TARGET,
    TARGET_GOAL,
    X,
    Z,
    assess_goals,
    create_sensitivity_doses,
)


def get_goal_verdicts(assessment):
    return [goal.verdict for goal in assessment.goals]


def test_sensitivity_part_outside_fov_without_dose_keeps_goals_assessable():
    elective_target = Structure("PTV56", FULL_BOX, Z > 30)
    assessment = assess_goals([TARGET_GOAL, CORD_GOAL], structures=(TARGET, CORD, elective_target), fov=np.abs(Z) < 32)
    assert assessment.verdict == "met"
    assert get_goal_verdicts(assessment) == ["met", "met"]


def test_sensitivity_part_beyond_ct_makes_only_mean_dose_unassessable():
    cord = replace(CORD, extends_beyond_image=True, outside_voxel_count=CORD.voxel_count)
    mean_dose_goal = Goal("Cord", MEAN_DOSE_METRIC, "<=", 45, "")
    assessment = assess_goals([CORD_GOAL, mean_dose_goal], structures=(TARGET, cord))
    assert get_goal_verdicts(assessment) == ["met", "not assessable"]


def test_sensitivity_large_guessed_change_removes_only_affected_intervals():
    streaks = create_sensitivity_doses("streaks in slices 3 to 5", DOSE_GY * (X > 0))
    assessment = assess_goals([TARGET_GOAL, CORD_GOAL], sensitivity_doses=[streaks])
    assert get_goal_verdicts(assessment) == ["not assessable", "met"]
    assert assessment.unassessable_reasons == ("CTV D95 depends on streaks in slices 3 to 5",)
    assert np.isnan(assessment.goals[0].metric.interval_low)
    assert assessment.goals[0].metric.sct == 60


def test_sensitivity_large_measured_change_widens_interval():
    cushion = create_sensitivity_doses("a cushion", DOSE_GY * 0.75, is_measured=True)
    assessment = assess_goals([TARGET_GOAL], sensitivity_doses=[cushion])
    assert assessment.verdict == "uncertain"
    assert assessment.goals[0].metric.interval_low < 45


def test_sensitivity_small_decrease_widens_only_lower_end():
    rim = create_sensitivity_doses("a rim", DOSE_GY - 1)
    baseline = assess_goals([TARGET_GOAL]).goals[0].metric
    widened = assess_goals([TARGET_GOAL], sensitivity_doses=[rim]).goals[0].metric
    assert widened.interval_low == pytest.approx(baseline.interval_low - 1)
    assert widened.interval_high == pytest.approx(baseline.interval_high)


def test_sensitivity_candidate_position_is_inside_interval():
    """The candidate is 6 mm nearer to the target. The dose rises from 33 Gy by 3 Gy per mm in that direction."""
    cord = replace(CORD, candidates=(CORD.copy_with_indices(CORD.get_indices() - (0, 0, 3), GRID),))
    assessment = assess_goals([CORD_GOAL], daily_structures={"Cord": cord})
    assert assessment.verdict == "uncertain"
    assert assessment.goals[0].metric.interval_high > 33 + 6 * 3
