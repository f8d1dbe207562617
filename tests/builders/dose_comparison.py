"""A dose comparison in an analytic dose, with a target in its plateau and a cord in its penumbra."""

import numpy as np

from opentps_stfrue.analysis.comparison import compare_doses
from opentps_stfrue.analysis.dvh import DvhMetric, DvhMetricKind
from opentps_stfrue.analysis.dvh_intervals import add_dvh_intervals
from opentps_stfrue.analysis.dvh_metrics import DoseOnCt
from opentps_stfrue.analysis.goals.assessment import assess_plan
from opentps_stfrue.analysis.goals.model import Goal, group_metrics_by_structure
from opentps_stfrue.analysis.metric_sensitivity import SensitivityDoses
from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.imaging.grid import create_image_like
from opentps_stfrue.imaging.structures.model import Structure
from tests.builders.images import create_centred_image, get_voxel_coordinates

GRID = create_centred_image(np.zeros((50, 12, 20)))
X, Y, Z = get_voxel_coordinates(GRID)
DOSE_GY = (np.interp(np.abs(Z), (16, 24), (60, 0)) * np.interp(X, (0, 20), (1, 0))).astype("f4")
"""60 Gy at x < 0 and |z| < 16 mm. It falls by 3 Gy per mm along x."""

FULL_BOX = tuple(slice(0, size) for size in X.shape)
FULL_FOV = np.ones(X.shape, bool)
TARGET = Structure("CTV", FULL_BOX, (np.abs(Z) < 10) & (X < 0))
CORD = Structure("Cord", FULL_BOX, (np.abs(X - 10) < 2) & (np.abs(Y) < 4))
TARGET_GOAL = Goal("CTV", DvhMetric(DvhMetricKind.DOSE_AT_VOLUME_PERCENT, 95), ">=", 50, "")
CORD_GOAL = Goal("Cord", DvhMetric(DvhMetricKind.DOSE_AT_VOLUME_CC, 0.03), "<=", 45, "")
UNIT_FACTORS = {
    f"each {role} {kind}": ((0, 1.0), (100, 1.0)) for role in ("target", "organ") for kind in ("Dmean", "D%", "Dcc")
}


def create_comparison(structures=(TARGET, CORD), fov=FULL_FOV, daily_dose_gy=DOSE_GY, **options):
    """Compare `DOSE_GY` with `daily_dose_gy`, which all three daily CTs have. `options` go to `compare_doses`."""
    doses = {}
    for role in CtRole:
        dose_gy = DOSE_GY if role == CtRole.PLANNING else daily_dose_gy
        dose = DoseDistribution(dose_gy[None], GRID, 0)
        doses[role] = DoseOnCt(dose, dose.mean, GRID == 0)
    return compare_doses(doses, structures, create_image_like(fov, GRID), **options)


def assess_goals(goals, factors=UNIT_FACTORS, **options):
    """Assess `goals` in `create_comparison(**options)`, with a calibration whose domain includes the case."""
    comparison = create_comparison(extra_metrics=group_metrics_by_structure(goals), **options)
    return assess_plan(add_dvh_intervals(comparison, factors), (), (), None, goals)


def create_sensitivity_doses(cause, alternative_gy, **flags):
    """Create a cause whose only alternative to `DOSE_GY` is `alternative_gy`."""
    return SensitivityDoses(
        cause, (create_image_like(DOSE_GY, GRID),), ((create_image_like(alternative_gy, GRID),),), **flags
    )
