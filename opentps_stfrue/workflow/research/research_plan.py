"""A three-beam plan for a dataset's patient who has structures but no plan, for validating doses on synthetic CTs."""

from functools import partial

import SimpleITK as sitk

from opentps_stfrue.analysis.beam_paths import trace_beam
from opentps_stfrue.dose.engines.registry import get_engine_spec
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.imaging.structures.model import Structure, StructureSet
from opentps_stfrue.imaging.structures.rasterisation import ContourSet, RoiContours
from opentps_stfrue.pipeline.inputs.loading import load_structures
from opentps_stfrue.pipeline.plan_design import Prescription, design_plan
from opentps_stfrue.planning.beam_arrangement import (
    RESEARCH_DOSE_GY,
    choose_gantry_angles,
    choose_target,
    remove_shadowed_voxels,
)
from opentps_stfrue.runtime.progress import RunContext
from opentps_stfrue.treatment.machine import Machine
from opentps_stfrue.treatment.plan import Plan

_ENGINE_NAME = "fast"
_MAX_UNVERIFIED_MU_FRACTION = 0.05


def make_research_plan(
    ct: Scan,
    structure_set: StructureSet,
    planning_body: sitk.Image,
    daily_body: sitk.Image,
    fov: sitk.Image,
    machine: Machine,
    run: RunContext,
) -> tuple[Plan, Structure] | None:
    """Make a plan with the fast engine, and return it with its target, or None if no target remains.

    The target is the last one in alphabetical order (PTV70 of PTV56 and PTV70), cropped to the CBCT's field of view.
    If over 5% of a beam crosses tissue that a scan does not show, the voxels downstream of the tissue outside the
    field of view are removed from the target, and the plan is made again.

    Args:
        planning_body: The body mask of the planning CT `ct`.
        daily_body: The body mask of the synthetic CT, on the same grid.
        fov: The mask of the CBCT's field of view, on the same grid.
        run: Can cancel the planning. It receives neither its progress nor its warnings.
    """
    target = choose_target(structure_set, planning_body, fov)
    if target is None:
        return None
    plan_for_target = partial(_design_for_target, ct, choose_gantry_angles(target, planning_body), machine, run)
    plan = plan_for_target(target)
    if not _crosses_unverified_tissue(plan, ct, daily_body, fov, machine):
        return plan, target
    target = remove_shadowed_voxels(target, plan, daily_body, fov)
    return (plan_for_target(target), target) if target else None


def _design_for_target(ct: Scan, gantry_deg: list[float], machine: Machine, run: RunContext, target: Structure) -> Plan:
    """Make the plan, with the beam model's first range shifter if it has any."""
    structure_set = load_structures(ContourSet("the target", [RoiContours(target.name, target.to_image(ct.image))]), ct)
    range_shifter = next((shifter.name for shifter in machine.beam_model.range_shifters), None)
    prescription = Prescription(target.name, gantry_deg, RESEARCH_DOSE_GY, range_shifter=range_shifter)
    silent_run = RunContext(cancel=run.cancel)
    return design_plan(ct, structure_set, [], prescription, machine, get_engine_spec(_ENGINE_NAME), silent_run).plan


def _crosses_unverified_tissue(plan: Plan, ct: Scan, body: sitk.Image, fov: sitk.Image, machine: Machine) -> bool:
    """Return whether too much of a beam crosses tissue outside `fov`, or beyond the edge of `ct`."""
    for beam in machine.resolve_plan(plan).beams:
        path = trace_beam(beam, machine.source_axis_distances_mm, machine.get_hu_table(), ct.image, ct.image, body, fov)
        if max(path.outside_fov_mu_fraction, path.unscanned_mu_fraction) > _MAX_UNVERIFIED_MU_FRACTION:
            return True
    return False
