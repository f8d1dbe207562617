"""The conditions that a plan and its CTs must meet before any engine calculates a dose."""

from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.dose.engines.base import DoseEngine
from opentps_stfrue.dose.spot_rays import create_spot_rays
from opentps_stfrue.errors import EngineNotApplicableError, InputError
from opentps_stfrue.imaging.grid import get_array_view, get_shape_zyx, indices_to_points
from opentps_stfrue.treatment.machine import Machine
from opentps_stfrue.treatment.plan import Beam, Plan

_MAX_UPSTREAM_WET_MM = 1.0
_MAX_AIR_G_CC = 0.02


def require_applicable(
    engine: DoseEngine, cts: Sequence[sitk.Image], plan: Plan, machine: Machine, *, engine_phrase: str, remedy: str
) -> list[str]:
    """Return the warnings about `engine`'s dose of `plan` on `cts`.

    Raises:
        InputError: A range shifter or the nozzle lies inside the patient.
        EngineNotApplicableError: A beam exceeds a limit of the engine. The message calls the engine `engine_phrase`,
            and ends with `remedy`.
    """
    require_shifters_outside(cts, plan, machine)
    issues = engine.check_applicability(cts, plan)
    for issue in issues:
        if issue.exceeds_limit:
            raise EngineNotApplicableError(
                f"{plan.source}: {issue.description}, and there {engine_phrase}'s dose would be wrong. {remedy}"
            )
    return [issue.description for issue in issues]


def require_shifters_outside(cts: Sequence[sitk.Image], plan: Plan, machine: Machine) -> None:
    """Raise an `InputError` for matter upstream of a range shifter or the nozzle, where no engine has protons."""
    nozzle_mm = machine.beam_model.nozzle_distance_mm
    corners_mm = indices_to_points(cts[0], np.argwhere(np.ones((2, 2, 2))) * get_shape_zyx(cts[0]))
    for beam in plan.beams:
        has_shifter = any(layer.shifter for layer in beam.layers)
        if not has_shifter and ((corners_mm - beam.isocentre_mm) @ beam.compute_axes()[2]).max() < nozzle_mm:
            continue
        upstream_wet_mm = max(_measure_upstream_wet_mm(ct, beam, machine) for ct in cts)
        if upstream_wet_mm > _MAX_UPSTREAM_WET_MM:
            device = "range shifter" if has_shifter else "nozzle"
            location = "" if has_shifter else f" in the beam model {machine.beam_model_source}"
            raise InputError(
                f"{plan.source}: the {device} of beam {beam.name} lies inside the patient or the couch, behind "
                f"{upstream_wet_mm:.0f} mm of water-equivalent path. Correct its distance from the isocentre{location}."
            )


def _measure_upstream_wet_mm(ct: sitk.Image, beam: Beam, machine: Machine) -> float:
    """Return the water-equivalent thickness before the shifter or nozzle, as the MU-weighted RMS over the spots."""
    table = machine.get_hu_table()
    rays = create_spot_rays(beam, machine.source_axis_distances_mm, ct)
    shifter_distances_mm = [
        layer.shifter.distance_mm if layer.shifter else machine.beam_model.nozzle_distance_mm
        for layer in beam.layers
        for _ in layer.mu
    ]
    entry_distances_mm = (indices_to_points(ct, rays.first_positions) - beam.isocentre_mm) @ beam.compute_axes()[2]
    # The rays advance by 1 mm a step.
    upstream_rays = rays.truncate((entry_distances_mm - shifter_distances_mm).clip(0).astype(int))
    wet_mm = upstream_rays.compute_sums(get_array_view(ct), table.rsp * (table.density > _MAX_AIR_G_CC), table.hu[0])
    return float(np.sqrt(np.average(wet_mm**2, weights=beam.mu)))
