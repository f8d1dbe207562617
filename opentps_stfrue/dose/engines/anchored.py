"""Anchoring: an accurate engine calculates the planning dose, and an approximate engine only how that dose changes.

The approximate engine makes much the same error on similar CTs, so its changes are more accurate than its doses. The
accurate planning dose is called the anchor. A scenario is a plan on a CT, and the first scenario is that of the
planning dose.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opentps_stfrue.dose.distribution import MAX_GAS_HU, DoseDistribution
from opentps_stfrue.dose.engines.base import DoseCalculator, DoseScenario
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.runtime.progress import ProgressCallback, scale_progress


@dataclass(frozen=True)
class AnchoredEngine:
    """Calculates the anchor with the accurate `reference_engine`, and changes with the approximate `change_engine`."""

    change_engine: DoseCalculator
    reference_engine: DoseCalculator

    def calculate_doses(
        self, scenarios: Sequence[DoseScenario], report_progress: ProgressCallback
    ) -> list[DoseDistribution]:
        """Return the anchor, followed by the anchored dose of each other scenario."""
        baseline, *doses = self.change_engine.calculate_doses(scenarios, scale_progress(report_progress, 0, 0.5))
        (anchor,) = self.reference_engine.calculate_doses(scenarios[:1], scale_progress(report_progress, 0.5, 1))
        return [anchor, *(compute_anchored_dose(anchor, baseline, dose) for dose in doses)]


def compute_anchored_dose(
    anchor: DoseDistribution, baseline: DoseDistribution, dose: DoseDistribution
) -> DoseDistribution:
    """Correct an approximate engine's `dose` by that engine's error in the planning scenario.

    In each voxel, the result is `weight × anchor + max(dose − weight × baseline, 0)`. The weight is
    `min(dose / baseline, 1)`, or 0 where tissue has replaced gas. So where the dose has risen, the increase is added to
    the anchor, and where it has fallen, the anchor is scaled down.

    The formula is applied to each of `anchor.batches`: the independent Monte Carlo estimates of the whole dose, as
    [batch, z, y, x]. The result thus has the anchor's noise, which cancels in the difference between the two.

    Args:
        anchor: The accurate engine's dose in the planning scenario.
        baseline: The approximate engine's dose in the planning scenario.
        dose: The approximate engine's dose in another scenario. All three doses share one grid.
    """
    baseline_gy = get_array_view(baseline.mean)
    dose_gy = get_array_view(dose.mean)
    # Where the dose has fallen, the error has fallen in proportion.
    anchor_weights = np.divide(dose_gy, baseline_gy, out=np.ones_like(dose_gy), where=dose_gy < baseline_gy)
    # The anchor's dose in gas does not apply to tissue that has replaced the gas.
    anchor_weights[(get_array_view(baseline.ct) < MAX_GAS_HU) & (get_array_view(dose.ct) >= MAX_GAS_HU)] = 0
    batches = anchor.batches * anchor_weights
    batches += np.maximum(dose_gy - anchor_weights * baseline_gy, 0)
    return DoseDistribution(batches, dose.ct, anchor.primaries, is_anchored=True, is_correlated=True)
