import numpy as np
import pytest

from opentps_stfrue.analysis.beam_paths import trace_beam
from opentps_stfrue.analysis.wet_maps import is_wet_change_significant
from opentps_stfrue.imaging.grid import create_image_like
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates
from tests.builders.plans import create_spot_plan

GRID = create_centred_image(np.zeros((30, 120, 40)))
X, Y, Z = get_voxel_coordinates(GRID)
FULL_FOV = np.ones(X.shape, bool)
PARALLEL_BEAM_DISTANCES_MM = (1e6, 1e6)


def trace_slab(machine, fov=FULL_FOV, daily_surface_mm=-100, gantry_deg=0):
    """Trace four spots of 100 MeV into a water slab, which extends from y = −100 to 100 mm on the planning CT."""
    planning_ct = create_painted_image(GRID, ((Y > -100) & (Y < 100), 0))
    sct = create_painted_image(GRID, ((daily_surface_mm < Y) & (Y < 100), 0))
    beam = create_spot_plan(100, gantry_deg, spots=[(-20, 0), (0, 10), (0, -10), (20, 0)]).beams[0]
    hu_table = machine.get_hu_table()
    return trace_beam(
        beam, PARALLEL_BEAM_DISTANCES_MM, hu_table, planning_ct, sct, sct > -500, create_image_like(fov, GRID)
    )


def test_trace_beam_tissue_outside_fov_counts_only_before_spot_stops(generic):
    path = trace_slab(generic, fov=~((X > 10) & (Y < -80)) & (Y < 0))  # 100 MeV stops at y = −23 mm.
    assert path.outside_fov_mu_fraction == 0.25
    assert path.outside_fov_path_mm == pytest.approx(20 / 4, abs=0.3)


def test_trace_beam_tissue_loss_reduces_wet(generic):
    assert trace_slab(generic, daily_surface_mm=-90).wet_change_mm == pytest.approx(-10, abs=0.5)


def test_trace_beam_entry_through_truncated_body_is_unscanned(generic):
    assert trace_slab(generic).unscanned_mu_fraction == 0
    assert trace_slab(generic, gantry_deg=90).unscanned_mu_fraction == 1


@pytest.mark.parametrize(
    ("body", "expected_mu_fraction"),
    [(np.hypot(X, Y) < 22, 1), (X**2 + Y**2 + Z**2 < 22**2, 0)],
    ids=["truncated cylinder", "sphere"],
)
def test_trace_beam_constant_end_slices_are_unscanned_only_for_truncated_body(generic, body, expected_mu_fraction):
    ct = create_painted_image(GRID, (body & (Z < 22), 0))
    vertex_beam = create_spot_plan(100, 90, 270).beams[0]
    path = trace_beam(vertex_beam, PARALLEL_BEAM_DISTANCES_MM, generic.get_hu_table(), ct, ct, ct > -500, ct > -2000)
    assert path.unscanned_mu_fraction == expected_mu_fraction


def test_trace_beam_wet_map_marks_only_change_with_interval_beyond_3_mm(generic):
    """The front of the patient's left side has gained 6 mm at the head end and 4 mm at the foot end, ± 2 mm."""
    grid = create_centred_image(np.zeros((30, 60, 30)))
    x, y, z = get_voxel_coordinates(grid)
    gain_mm = (x > 0) * np.where(z > 0, 6, 4)
    planning_ct = create_painted_image(grid, (y > -40, 0))
    range_cts = [create_painted_image(grid, (y > -40 - gain_mm - offset_mm, 0)) for offset_mm in (0, -2, 2)]
    sct = range_cts[0]
    beam = create_spot_plan(80, spots=[(-15, -15), (-15, 15), (15, -15), (15, 15)]).beams[0]

    path = trace_beam(
        beam,
        generic.source_axis_distances_mm,
        generic.get_hu_table(),
        planning_ct,
        sct,
        sct > -500,
        grid == 0,
        range_cts,
    )

    spot_pixels = np.ix_([2, -3], [2, -3])
    assert path.wet_map.change_mm[spot_pixels] == pytest.approx(np.array([[0, 4], [0, 6]]), abs=0.3)
    is_significant = is_wet_change_significant(path.wet_map.low_mm, path.wet_map.high_mm)
    assert is_significant[spot_pixels].tolist() == [[False, False], [False, True]]
    assert path.significant_change_mu_fraction == 0.25
