"""A quick test of whether a Monte Carlo engine runs on this computer, and stops protons at the right depth."""

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.dose.engines.base import DoseScenario, EngineOptions
from opentps_stfrue.dose.engines.registry import create_engine
from opentps_stfrue.dose.physics.range_energy import compute_water_range_mm
from opentps_stfrue.errors import EngineError
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.opentps_adapter.machine_reader import load_machine
from opentps_stfrue.runtime.progress import ignore_progress
from opentps_stfrue.treatment.plan import Beam, Layer, Plan

_ENERGY_MEV = 100
_VOXEL_MM = 2
_PRIMARIES = 12_000
_TOLERANCE_MM = 5


def check_range_in_water(engine_name: str) -> str:
    """Simulate one spot in water, and return a clause that states the depth of its peak.

    Raises:
        EngineError: The engine failed, or the depth is wrong.
    """
    water = sitk.Image([20, 50, 20], sitk.sitkFloat32)
    water.SetSpacing([float(_VOXEL_MM)] * 3)
    layer = Layer(_ENERGY_MEV, spots_mm=np.zeros((1, 2)), mu=np.ones(1))
    beam = Beam("test", gantry_deg=0, couch_deg=0, isocentre_mm=(19, 50, 19), layers=(layer,))
    plan = Plan("test", (beam,), fraction_count=1)
    engine = create_engine(engine_name, load_machine("generic", "generic"), EngineOptions(_PRIMARIES))
    (dose,) = engine.calculate_doses([DoseScenario(water, plan)], ignore_progress)
    peak_mm = _VOXEL_MM * (get_array_view(dose.mean).sum(axis=(0, 2)).argmax() + 0.5)
    expected_mm = compute_water_range_mm(_ENERGY_MEV)
    if abs(peak_mm - expected_mm) > _TOLERANCE_MM:
        raise EngineError(f"{_ENERGY_MEV} MeV protons stop at {peak_mm:g} mm in water, not at {expected_mm:.0f} mm")
    return f"{_ENERGY_MEV} MeV protons peak at {peak_mm:g} mm in water"
