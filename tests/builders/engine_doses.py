"""Small phantoms for the dose engines, and their doses without the pipeline around them."""

from dataclasses import replace

import numpy as np
import SimpleITK as sitk

import opentps_stfrue as stfrue
from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.engines.base import DoseScenario, EngineOptions
from opentps_stfrue.dose.engines.registry import create_engine
from opentps_stfrue.opentps_adapter.images import to_ct_image, to_sitk_image
from opentps_stfrue.opentps_adapter.mcsquare.runner import simulate_scenarios
from opentps_stfrue.opentps_adapter.plans import to_proton_plan
from opentps_stfrue.runtime.progress import ignore_progress
from opentps_stfrue.treatment.plan import RangeShifterSetting
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates
from tests.builders.plans import create_spot_plan

TANK_GRID = create_centred_image(np.zeros((30, 200, 60)), (1, 1, 2))

GRID = create_centred_image(np.zeros((41, 80, 41)))
X_MM, Y_MM, Z_MM = get_voxel_coordinates(GRID)


def create_tank(surface_mm):
    """Create water that starts at y = `surface_mm`, in voxels of 1 mm along the beam of gantry angle 0."""
    return create_painted_image(TANK_GRID, (get_voxel_coordinates(TANK_GRID)[1] > surface_mm, 0))


def create_water_block(*inserts):
    """Create 152 mm of water on `GRID`, with pairs of a mask and its HU in it."""
    return create_painted_image(GRID, (np.abs(Y_MM) < 76, 0), *inserts)


def create_shifted_plan(energy_mev, shifter_name, distance_mm, wet_mm):
    plan = create_spot_plan(energy_mev, shifter=RangeShifterSetting(distance_mm, wet_mm))
    return replace(plan, beams=(replace(plan.beams[0], range_shifter=shifter_name),))


def simulate_mcsquare_doses(machine, scenarios, primaries):
    """Return MCsquare's dose array of each (CT, plan) pair. One batch saves the start-up of eleven processes."""
    scenarios = [DoseScenario(ct, machine.resolve_plan(plan)) for ct, plan in scenarios]
    doses = simulate_scenarios(scenarios, machine, primaries, np.random.default_rng(0), ignore_progress)
    return [
        DoseDistribution.from_batches(dose[None], scenario.ct, primaries).batches[0]
        for dose, scenario in zip(doses, scenarios, strict=True)
    ]


def calculate_fast_doses(machine, scenarios):
    """Return the fast engine's dose array of each (CT, plan) pair."""
    engine = create_engine("fast", machine, EngineOptions())
    doses = engine.calculate_doses([DoseScenario(*scenario) for scenario in scenarios], ignore_progress)
    return [dose.batches[0] for dose in doses]


def calculate_monte_carlo_doses(machine, scenarios, **options):
    """Return the Monte Carlo engine's `DoseDistribution` of each (CT, plan) pair."""
    scenarios = [DoseScenario(ct, machine.resolve_plan(plan)) for ct, plan in scenarios]
    return create_engine("mc", machine, EngineOptions(**options)).calculate_doses(scenarios, ignore_progress)


def calculate_dose_image(ct, plan, **options):
    """Call the public `calculate_dose` with the generic machine, and return the dose as a SimpleITK image."""
    ct = to_ct_image(ct, "ct") if isinstance(ct, sitk.Image) else ct
    options = {"beam_model": "generic", "scanner": "generic"} | options
    return to_sitk_image(stfrue.calculate_dose(ct, to_proton_plan(plan), **options).dose)


def find_distal_r80_mm(dose, grid=None):
    """Return the y at which the depth dose falls to 80% beyond its peak. `dose` is an image, or an array on `grid`."""
    if grid is None:
        grid = dose
        dose = sitk.GetArrayFromImage(dose)
    profile = dose.sum(axis=(0, 2))
    y_mm = get_voxel_coordinates(grid)[1][0, :, 0]
    index = profile.argmax() + np.argmax(profile[profile.argmax() :] < 0.8 * profile.max())
    return np.interp(0.8 * profile.max(), profile[[index, index - 1]], y_mm[[index, index - 1]])
