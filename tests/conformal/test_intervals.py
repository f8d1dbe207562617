import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from opentps_stfrue.conformal.intervals import IntervalRule, classify_tissue


@given(st.integers(-1000, 1500), st.integers(0, 300), st.lists(st.floats(1, 5), min_size=4, max_size=4))
def test_compute_bounds_tissue_multipliers_gives_hull_of_class_intervals(estimate_hu, heuristic_hu, multipliers):
    rule = IntervalRule(1.2, 9.6, tuple(multipliers))
    heuristic_radii_hu = np.array([heuristic_hu])
    class_radii_hu = np.array([rule.compute_radius_hu(heuristic_radii_hu, multiplier)[0] for multiplier in multipliers])
    all_hu = np.arange(-4000, 5000)
    included_hu = all_hu[np.abs(all_hu - estimate_hu) <= class_radii_hu[classify_tissue(all_hu)]]
    bounds_hu = rule.compute_bounds_hu(np.array([estimate_hu]), heuristic_radii_hu, heuristic_radii_hu)
    assert np.ravel(bounds_hu).tolist() == [included_hu.min(), included_hu.max()]
