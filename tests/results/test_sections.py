"""The sections that are computed from arrays, rather than copied from an object's attributes."""

import numpy as np
import pytest

from opentps_stfrue.analysis.anatomical_change import AnatomicalChanges
from opentps_stfrue.results.sections import _create_anatomy_section


def create_changes(skin_displacement_mm):
    """Create changes in cells of 0.5 cm³: 1 cell of new gas, 2 of filled gas, 3 denser ones and 4 lighter ones."""
    shape = (1, 1, 10)
    return AnatomicalChanges(
        box=tuple(slice(0, size) for size in shape),
        spacing_mm=np.array([5.0, 10.0, 10.0]),
        daily_body=np.ones(shape, bool),
        skin_displacement_mm=np.array([skin_displacement_mm]),
        gas_change=np.reshape([1, -1, -1] + [0] * 7, shape),
        density_change_hu=np.reshape([0.0] * 3 + [50.0] * 3 + [-60.0] * 4, shape),
    )


def test_anatomy_section_has_volumes_and_percentiles_of_the_visible_skin():
    section = _create_anatomy_section(create_changes([np.nan, *np.linspace(-10, 0, 101)]))
    assert section.to_dict() == {
        "skin_mm": pytest.approx({"p5": -9.5, "median": -5.0, "p95": -0.5}),
        "new_gas_cc": 0.5,
        "filled_gas_cc": 1.0,
        "denser_cc": 1.5,
        "lighter_cc": 2.0,
    }


def test_anatomy_section_without_visible_skin_has_no_percentiles():
    section = _create_anatomy_section(create_changes([np.nan, np.nan]))
    assert section.to_dict()["skin_mm"] == {"p5": None, "median": None, "p95": None}
