"""Anchoring an approximate engine's dose changes to a reference engine's planning dose."""

from dataclasses import dataclass

import numpy as np

from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.engines.anchored import AnchoredEngine, compute_anchored_dose
from opentps_stfrue.dose.engines.base import create_scenarios
from opentps_stfrue.runtime.progress import ignore_progress
from tests.builders.images import create_centred_image
from tests.builders.plans import create_spot_plan

WATER = create_centred_image(np.zeros((1, 1, 3)))


def create_dose(batches_gy, ct=WATER, primaries=0):
    return DoseDistribution(np.array(batches_gy, "f4").reshape(-1, 1, 1, 3), ct, primaries)


@dataclass
class ConstantEngine:
    doses: list

    def calculate_doses(self, scenarios, report_progress):
        assert len(scenarios) == len(self.doses)
        return self.doses


def test_anchored_engine_adds_rise_to_each_batch_and_scales_fall():
    anchor = create_dose([[11, 11, 11], [13, 13, 13]], primaries=1000)
    approximate_doses = [create_dose([10, 10, 10]), create_dose([10, 14, 5])]
    engine = AnchoredEngine(ConstantEngine(approximate_doses), ConstantEngine([anchor]))
    planning, daily = engine.calculate_doses(create_scenarios([WATER] * 2, create_spot_plan()), ignore_progress)
    assert planning is anchor
    np.testing.assert_allclose(daily.batches.squeeze(), [[11, 15, 5.5], [13, 17, 6.5]])
    assert daily.is_anchored
    assert daily.primaries == 1000


def test_compute_anchored_dose_gas_replaced_by_tissue_ignores_anchor():
    ct_with_gas = create_centred_image([[[-1000, 0, 0]]])
    dose = compute_anchored_dose(
        create_dose([50, 12, 12], ct_with_gas), create_dose([10] * 3, ct_with_gas), create_dose([10] * 3)
    )
    np.testing.assert_allclose(dose.batches.squeeze(), [10, 12, 12])
