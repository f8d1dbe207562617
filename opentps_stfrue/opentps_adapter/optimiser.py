"""OpenTPS's spot placement and spot-weight optimiser, for research plans.

A research plan is one that `stfrue plan` generates to validate doses. It is not for treatment.
"""

import contextlib
import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import SimpleITK as sitk
from opentps.core.data.plan import ProtonPlanDesign
from opentps.core.processing.planOptimization.objectives.doseFidelity import DoseFidelity
from opentps.core.processing.planOptimization.objectives.dosimetricObjectives import DMax, DUniform
from opentps.core.processing.planOptimization.planOptimization import IntensityModulationOptimizer
from scipy import sparse

from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import (
    create_image_like,
    get_array_view,
    get_mask_array,
    get_spacing_zyx,
    get_voxel_volume_cc,
)
from opentps_stfrue.imaging.morphology import dilate
from opentps_stfrue.opentps_adapter.images import to_ct_image, to_roi_mask, to_sitk_image, to_sparse_beamlets
from opentps_stfrue.opentps_adapter.machine_conversion import to_mcsquare_calibration, to_range_shifter
from opentps_stfrue.opentps_adapter.plans import from_proton_plan, to_proton_plan
from opentps_stfrue.planning.objectives import PlanObjectives
from opentps_stfrue.treatment.machine import Machine
from opentps_stfrue.treatment.plan import PATIENT_POSITION_SIGNS, Plan

_NOMINAL_SPOT_COUNT = 4000
"""The spot spacing grows with the target's volume, within its limits, to keep a plan at about this many spots."""

_MIN_SPOT_SPACING_MM = 6
_MAX_SPOT_SPACING_MM = 9
_HEXAGON_AREA_FACTOR = 0.87
"""The area per spot of a hexagonal grid, divided by the square of the spacing."""

_TARGET_MARGIN_MM = 6.0
_LAYER_SPACING_MM = 5.0
_MAX_ITERATION_COUNT = 60


@dataclass(frozen=True)
class OptimisedPlan:
    """The result of one optimisation."""

    plan: Plan
    target_dose_gy: np.ndarray
    """The dose in each voxel of the target, according to the dose influence matrix."""


class _FastDoseFidelity(DoseFidelity):
    """OpenTPS's gradient copies the beamlet matrix four times. By the chain rule, the same one is a single product."""

    def _grad(self, x: np.ndarray, **_: object) -> np.ndarray:
        return 2 * x * (self.beamlets.T @ self.function.grad(x, dose=self.dose, return_dfdD=True))


class _FastOptimiser(IntensityModulationOptimizer):
    """OpenTPS's optimiser, with `_FastDoseFidelity` as its cost function."""

    def initializeFidObjectiveFunction(self) -> None:
        super().initializeFidObjectiveFunction()
        stock_fidelity = self.functions.pop()
        fidelity = _FastDoseFidelity(beamlets=stock_fidelity.beamlets, xSquared=True)
        fidelity.function = stock_fidelity.function
        self.functions.append(fidelity)


def place_spots(
    ct: sitk.Image,
    target: sitk.Image,
    gantry_deg: Sequence[float],
    position: str,
    range_shifter: str | None,
    machine: Machine,
) -> Plan:
    """Return a plan whose spots have 1 MU each and cover the mask `target`, as far as the beam model's energies reach.

    OpenTPS places spots only for a head-first supine patient. It is given the beams that come from the same directions
    as `gantry_deg` do in `position`, and the spots are converted back.
    """
    _, y_sign, z_sign = PATIENT_POSITION_SIGNS[position]
    design = ProtonPlanDesign()
    design.ct = to_ct_image(ct, "CT")
    design.calibration = to_mcsquare_calibration(machine.ct_calibration)
    design.targetMask = to_roi_mask(target, "target")
    design.targetMargin = _TARGET_MARGIN_MM
    design.gantryAngles = [(z_sign * (angle + 180 * (y_sign < 0))) % 360 for angle in gantry_deg]
    design.couchAngles = [0.0] * len(gantry_deg)
    design.beamNames = [f"G{angle % 360:g}" for angle in gantry_deg]
    design.layerSpacing = _LAYER_SPACING_MM
    design.proximalLayers = 0
    design.distalLayers = 1
    design.spotSpacing = _choose_spot_spacing_mm(target, len(gantry_deg))
    if range_shifter:
        shifter = machine.get_range_shifter(range_shifter, "`range_shifter`")
        design.rangeShifters = [to_range_shifter(shifter)] * len(gantry_deg)
    with warnings.catch_warnings(action="ignore"):
        proton_plan = design.buildPlan()

    min_mev, max_mev = machine.energy_range_mev
    for beam, angle in zip(proton_plan.beams, gantry_deg, strict=True):
        beam.removeLayer([layer for layer in beam.layers if not min_mev <= layer.nominalEnergy <= max_mev])
        if not beam.layers:
            raise InputError(
                f"{machine.beam_model_source}: none of its energies ({min_mev:g} to {max_mev:g} MeV) stops in the "
                f"target from gantry {angle:g}°. Use another angle, or `range_shifter` for a shallow target."
            )

    supine_plan = from_proton_plan(proton_plan)
    beams = []
    for beam, angle in zip(supine_plan.beams, gantry_deg, strict=True):
        layers = tuple(replace(layer, spots_mm=z_sign * layer.spots_mm) for layer in beam.layers)
        beams.append(replace(beam, gantry_deg=angle, position=position, layers=layers))
    return replace(supine_plan, beams=tuple(beams))


def _choose_spot_spacing_mm(target: sitk.Image, beam_count: int) -> float:
    covered_mask = dilate(get_mask_array(target), _TARGET_MARGIN_MM, get_spacing_zyx(target))
    volume_per_spot_mm3 = 1000 * get_voxel_volume_cc(target) * covered_mask.sum() * beam_count / _NOMINAL_SPOT_COUNT
    spacing_mm = np.sqrt(volume_per_spot_mm3 / _LAYER_SPACING_MM / _HEXAGON_AREA_FACTOR)
    return float(np.clip(spacing_mm, _MIN_SPOT_SPACING_MM, _MAX_SPOT_SPACING_MM))


def optimise_spot_weights(
    plan: Plan, ct: sitk.Image, objectives: PlanObjectives, dose_influence: sparse.csc_array
) -> OptimisedPlan:
    """Optimise the MU of `plan`, and then scale them so that the target's mean dose is that of its objective.

    Args:
        dose_influence: Gy(RBE) per MU, as [voxel of `objectives.region`, spot].
    """
    target = objectives.uniform_dose
    target_roi = to_roi_mask(create_image_like(target.mask, ct), target.name)
    design = ProtonPlanDesign()
    design.ct = to_ct_image(ct, "CT")
    design.beamlets = to_sparse_beamlets(dose_influence, objectives.region, ct)
    del dose_influence  # The beamlets have their own row indices.
    design.objectives.setTarget(target.name, target_roi, target.dose_gy)
    design.objectives.addObjective(DUniform(target_roi, target.dose_gy, weight=target.weight))
    for objective in objectives.maximum_doses:
        roi = to_roi_mask(create_image_like(objective.mask, ct), objective.name)
        design.objectives.addObjective(DMax(roi, objective.dose_gy, weight=objective.weight))
    proton_plan = to_proton_plan(plan)
    proton_plan.planDesign = design
    with contextlib.redirect_stdout(io.StringIO()):
        dose, _ = _FastOptimiser("Scipy_L-BFGS-B", proton_plan, maxiter=_MAX_ITERATION_COUNT).optimize()

    target_dose_gy = get_array_view(to_sitk_image(dose))[target.mask]
    scale = target.dose_gy / target_dose_gy.mean()
    proton_plan.spotMUs = proton_plan.spotMUs * scale
    return OptimisedPlan(replace(from_proton_plan(proton_plan), source=plan.source), target_dose_gy * scale)
