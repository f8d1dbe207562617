"""How the number of calibration patients limits the miscoverage rate α and the precision of the coverage."""

import math
from fractions import Fraction

from opentps_stfrue.errors import InputError

RECOMMENDED_PATIENT_COUNT = 30
"""With fewer calibration patients, the coverage varies enough that results state its range."""


def parse_alpha(alpha: float) -> Fraction:
    """Validate `alpha`, and return the exact value of its decimal form: rounding errors would shift a rank by one."""
    if not 0 < alpha < 1:
        raise InputError(
            f"`alpha` is {alpha}. Expected the fraction of voxels that may be missed, between 0 and 1, such as 0.1.",
            "alpha",
        )
    return Fraction(str(alpha))


def compute_min_patient_count(alpha: float) -> int:
    """Return the smallest n with 1 / (n + 1) ≤ `alpha`. With fewer patients, no finite interval is valid."""
    return math.ceil(1 / parse_alpha(alpha)) - 1


def require_patient_count(patient_count: int, alpha: float, source: object = "calibration") -> None:
    """Raise an `InputError` that names `source` if `patient_count` is too small for `alpha`."""
    min_patient_count = compute_min_patient_count(alpha)
    if patient_count < min_patient_count:
        raise InputError(
            f"{source}: α = {alpha} needs at least {min_patient_count} calibration patients, and there are "
            f"{patient_count}. Add patients, or raise `alpha`."
        )


def compute_coverage_percentiles(patient_count: int, alpha: float) -> tuple[float, float]:
    """Return the 5th and 95th percentiles of the coverage over calibration sets of `patient_count` patients.

    This assumes the worst case, in which the errors of a patient's voxels are fully correlated. Each patient then has
    one score, the threshold is an order statistic, and its coverage has a beta distribution.
    """
    from scipy.special import betaincinv

    missed_count = math.floor((patient_count + 1) * parse_alpha(alpha))
    lower, upper = betaincinv(patient_count + 1 - missed_count, missed_count, [0.05, 0.95])
    return round(float(lower), 3), round(float(upper), 3)
