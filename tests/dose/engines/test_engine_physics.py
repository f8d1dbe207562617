"""What every engine must get right: the range in water, and the geometry of IEC 61217."""

from dataclasses import replace

import numpy as np
import pytest

from opentps_stfrue.dose.engines.validation import require_shifters_outside
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import get_array_view
from tests.builders.engine_doses import (
    calculate_dose_image,
    create_tank,
    find_distal_r80_mm,
    simulate_mcsquare_doses,
)
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates
from tests.builders.plans import create_spot_plan


@pytest.fixture(params=["mc", "mcsquare", "fast"])
def calculate_array(request, generic):
    """A function that returns one engine's dose on the grid of a CT. Our engines run through the public API."""

    def calculate(ct, plan):
        if request.param == "mcsquare":
            return simulate_mcsquare_doses(generic, [(ct, plan)], 10_000)[0]
        return get_array_view(calculate_dose_image(ct, plan, engine=request.param, primaries=24_000))

    return calculate


def test_engine_10_mm_of_added_water_shortens_range_by_10_mm(calculate_array):
    tanks = [create_tank(surface_mm) for surface_mm in (-70, -80)]
    range_mm, shortened_mm = (find_distal_r80_mm(calculate_array(tank, create_spot_plan()), tank) for tank in tanks)
    assert range_mm - shortened_mm == pytest.approx(10, abs=1)


def test_nozzle_inside_the_patient_is_refused(generic):
    machine = replace(generic, beam_model=replace(generic.beam_model, nozzle_distance_mm=42))
    with pytest.raises(InputError, match=r"nozzle of beam B1 lies inside .* behind 2[789] mm .* beam model generic"):
        require_shifters_outside([create_tank(-70)], create_spot_plan(), machine)


@pytest.mark.parametrize(
    ("position", "gantry_deg", "couch_deg", "direction", "spot_offset_mm"),
    [
        ("HFS", 0, 0, (0, 1, 0), (20, 0, 10)),
        ("HFS", 90, 0, (-1, 0, 0), (0, 20, 10)),
        ("HFS", 90, 270, (0, 0, -1), (-10, 20, 0)),  # The vertex beam.
        ("HFS", 90, 30, (-0.866, 0, 0.5), (5, 20, 8.66)),
        ("HFS", 0, 90, (0, 1, 0), (10, 0, -20)),
        ("FFS", 90, 30, (0.866, 0, -0.5), (-5, 20, -8.66)),  # From the patient's right.
        ("HFP", 90, 30, (0.866, 0, 0.5), (-5, -20, 8.66)),
        ("FFP", 0, 90, (0, -1, 0), (10, 0, 20)),  # From the back.
    ],
)
def test_engine_gantry_and_couch_rotate_beam_as_in_iec_61217(
    calculate_array, position, gantry_deg, couch_deg, direction, spot_offset_mm
):
    grid = create_centred_image(np.zeros((70, 74, 78)))
    points_mm = np.stack(get_voxel_coordinates(grid), axis=-1)
    isocentre_mm = np.array([6.0, -4, 2])
    ball = create_painted_image(grid, (np.linalg.norm(points_mm - isocentre_mm, axis=-1) < 60, 0))
    plan = create_spot_plan(
        110, gantry_deg, couch_deg, spots=[(20, 10)], isocentre=tuple(isocentre_mm), position=position
    )
    dose = calculate_array(ball, plan)
    peak_mm = np.average(points_mm[dose > 0.7 * dose.max()], axis=0) - isocentre_mm
    peak_depth_mm = peak_mm @ direction
    assert 20 < peak_depth_mm < 40  # The range is 91 mm, from 56 mm before the isocentre.
    np.testing.assert_allclose(peak_mm - peak_depth_mm * np.array(direction), spot_offset_mm, atol=1.5)
    spot_points_mm, _ = plan.beams[0].compute_spot_axes((1e9, 1e9))
    np.testing.assert_allclose(spot_points_mm[0] - isocentre_mm, spot_offset_mm, atol=0.01)
