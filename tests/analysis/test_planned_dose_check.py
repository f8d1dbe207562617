import pytest

from opentps_stfrue.analysis.planned_dose_check import PlannedDoseCheck
from opentps_stfrue.errors import InputError


def create_check(recalculated_gy, standard_error_gy):
    return PlannedDoseCheck("plan.dcm", "at its reference point", 60, recalculated_gy, standard_error_gy)


@pytest.mark.parametrize("recalculated_gy", [53, 67])
def test_require_agreement_deviation_over_limit_names_both_doses(recalculated_gy):
    with pytest.raises(InputError, match=rf"plan\.dcm.* 60 Gy.* {recalculated_gy} Gy.*over 10% off.*model\.txt"):
        create_check(recalculated_gy, 0.4).require_agreement(0.1, "model.txt")


def test_require_agreement_excess_within_two_standard_errors_passes():
    create_check(67, 0.6).require_agreement(0.1, "model.txt")
