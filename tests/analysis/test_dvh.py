import numpy as np
import pytest

from opentps_stfrue.analysis.dvh import (
    DvhMetric,
    DvhMetricKind,
    compute_cumulative_dvh,
    compute_default_metrics_gy,
    compute_dvh_metrics,
)


def test_dvh_linear_ramp_beyond_100_gy_matches_analytic_values():
    dose_gy = np.linspace(0, 200, 100_001)
    np.testing.assert_allclose(compute_default_metrics_gy(dose_gy), [100, 4, 10, 100, 196], atol=1e-6)
    dvh_percent = compute_cumulative_dvh(dose_gy, np.array([0, 50, 150, 201]))
    np.testing.assert_allclose(dvh_percent, [100, 75, 25, 0], atol=0.01)


@pytest.mark.parametrize(
    ("kind", "level", "expected"), [("Dcc", 2, 45), ("D%", 0, 50), ("Dcc", 30, 0), ("V%", 20, 60), ("Vcc", 40, 4)]
)
def test_compute_dvh_metrics_linear_ramp_matches_geometry(kind, level, expected):
    """The dose rises from 0 to 50 Gy along a bar of 20 cm³."""
    (value,) = compute_dvh_metrics(np.linspace(0, 50, 5001), [DvhMetric(DvhMetricKind(kind), level)], 20)
    assert value == pytest.approx(expected, abs=0.02)
