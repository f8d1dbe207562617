import pytest

from opentps_stfrue.synthesis.bundle.calibration import DoseCalibration, PlanTraits


@pytest.mark.parametrize(
    ("research_plans", "heterogeneous_plans", "plan_traits", "expected_phrases"),
    [
        (25, 0, PlanTraits(True, ""), []),
        (25, 0, PlanTraits(False, ""), ["planning system"]),
        (25, 0, PlanTraits(True, "beam 1 crosses 50 mm of lung"), ["50 mm of lung"]),
        (0, 9, PlanTraits(False, "beam 1 crosses 50 mm of lung"), []),
    ],
)
def test_dose_calibration_plan_unlike_calibration_plans_is_out_of_domain(
    research_plans, heterogeneous_plans, plan_traits, expected_phrases
):
    calibration = DoseCalibration(
        factors={}, engine="fast", patients=25, research_plans=research_plans, heterogeneous_plans=heterogeneous_plans
    )
    reasons = calibration.get_out_of_domain_reasons(plan_traits, 0.1)
    for phrase, reason in zip(expected_phrases, reasons, strict=True):
        assert phrase in reason
