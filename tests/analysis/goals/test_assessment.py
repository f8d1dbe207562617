from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from opentps_stfrue.analysis.dvh import MEAN_DOSE_METRIC
from opentps_stfrue.analysis.goals.assessment import assess_goal
from opentps_stfrue.analysis.goals.model import Goal
from tests.builders.dose_comparison import (
    CORD_GOAL,
    DOSE_GY,
    TARGET_GOAL,
    UNIT_FACTORS,
    X,
    assess_goals,
    create_sensitivity_doses,
)


@given(st.sampled_from(["<", "<=", ">", ">="]), st.lists(st.integers(0, 4), min_size=3, max_size=3).map(sorted))
def test_assess_goal_true_value_in_interval_is_never_contradicted(relation, sorted_values):
    goal = Goal("a", MEAN_DOSE_METRIC, relation, 2, "")
    low, true_value, high = sorted_values
    verdict = assess_goal(goal, low, high)
    assert verdict != ("not met" if goal.is_satisfied_by(true_value) else "met")
    assert verdict != "uncertain" or low <= goal.limit <= high


def test_assess_plan_pooled_factors_leave_only_organ_uncalibrated():
    pooled_factors = {kind.removeprefix("each "): levels for kind, levels in UNIT_FACTORS.items()}
    assessment = assess_goals([TARGET_GOAL, CORD_GOAL], factors=pooled_factors)
    assert [goal.verdict for goal in assessment.goals] == ["met", "uncalibrated"]
    assert "average over several structures" in assessment.uncalibrated_reasons[0]


@given(st.floats(20, 70), st.floats(20, 70), st.booleans())
def test_assess_plan_with_goals_gives_worst_goal_verdict(target_limit_gy, cord_limit_gy, has_streaks):
    goals = [replace(TARGET_GOAL, limit=target_limit_gy), replace(CORD_GOAL, limit=cord_limit_gy)]
    sensitivity_doses = [create_sensitivity_doses("streaks", DOSE_GY * (X > 0))] if has_streaks else []
    assessment = assess_goals(goals, sensitivity_doses=sensitivity_doses)
    goal_verdicts = {goal.verdict for goal in assessment.goals}
    assert assessment.verdict in goal_verdicts
    assert (assessment.verdict == "met") == (goal_verdicts == {"met"})
    assert (assessment.verdict == "not met") == ("not met" in goal_verdicts)
