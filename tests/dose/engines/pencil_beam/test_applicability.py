"""What counts as lung and as metal for the limits of the fast engine."""

import numpy as np
import pytest

from opentps_stfrue.dose.engines.base import EngineOptions
from opentps_stfrue.dose.engines.pencil_beam.applicability import measure_heterogeneity
from opentps_stfrue.dose.engines.registry import create_engine
from opentps_stfrue.dose.grid import downsample_ct
from opentps_stfrue.opentps_adapter.machine_reader import load_machine
from tests.builders.engine_doses import GRID, Y_MM
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates
from tests.builders.machines import write_scanner
from tests.builders.plans import create_spot_plan


@pytest.mark.parametrize("extra_densities", ["", "2000 2.0\n4000 2.0\n", "2999 2.6\n3000 4.54\n4000 4.54\n"])
def test_measure_heterogeneity_saturated_ball_is_metal_with_any_table(tmp_path, extra_densities):
    machine = load_machine("generic", write_scanner(tmp_path, extra_densities))
    table = machine.get_hu_table()
    grid = create_centred_image(np.zeros((30, 60, 30)), (1, 1, 1))
    ct = create_painted_image(grid, (np.linalg.norm(get_voxel_coordinates(grid), axis=0) < 5, 3071), background=0)
    plan = create_spot_plan(100, spots=[(0, 0), (12, 0)])
    (beam,) = measure_heterogeneity([downsample_ct(ct, table)], plan, machine.source_axis_distances_mm, table)
    assert beam.metal_mu_fraction == 0.5


def test_check_applicability_couch_foam_is_not_lung(generic):
    shell = (np.abs(Y_MM + 50) < 24, 200)
    foam = (np.abs(Y_MM + 50) < 22, -800)
    ct = create_painted_image(GRID, shell, foam, (Y_MM > -20, 0))
    assert create_engine("fast", generic, EngineOptions()).check_applicability([ct], create_spot_plan(90)) == []
