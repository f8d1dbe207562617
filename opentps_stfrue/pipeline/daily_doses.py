"""Calculating the doses of one treatment day: on the planning CT, the synthetic CT (sCT) and the sCT's two bounds.

A *doubtful region* is a part of the synthetic CT whose HU the CBCT does not determine, with its other plausible values.
An *error scenario* is the plan with one set-up error and one proton range error.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import SimpleITK as sitk

from opentps_stfrue.analysis.dvh import DvhMetric
from opentps_stfrue.analysis.dvh_metrics import DoseOnCt
from opentps_stfrue.dose.density_overrides.model import DensityOverride
from opentps_stfrue.dose.distribution import mask_external_air
from opentps_stfrue.dose.engines.base import MonitoredRegion
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.imaging.doubtful_region import DoubtfulRegion
from opentps_stfrue.imaging.grid import create_image_like
from opentps_stfrue.imaging.structures.model import Structure
from opentps_stfrue.imaging.structures.rigid_propagation import DailyAnatomy
from opentps_stfrue.pipeline.daily_overrides import find_contradicted_overrides, move_overrides
from opentps_stfrue.pipeline.density_overrides import OverriddenCts, apply_overrides
from opentps_stfrue.pipeline.dose_recalculation import DoseCalculationSetup, Recalculation, recalculate_doses
from opentps_stfrue.pipeline.robustness import calculate_scenario_doses, require_scenario_engine
from opentps_stfrue.pipeline.synthetic_ct import SynthesisOutput
from opentps_stfrue.runtime.progress import RunContext, Step

COMPARED_ROLES = (CtRole.PLANNING, CtRole.SCT)
"""The two CTs whose doses a check compares."""


@dataclass(frozen=True)
class DailyImages:
    """The images of one treatment day, on the planning CT's grid and without density overrides."""

    cts: Mapping[str, sitk.Image]
    """The CTs by role, starting with the planning CT and the sCT."""
    bodies: Mapping[str, sitk.Image]
    """The body mask of each CT."""
    anatomy: DailyAnatomy
    doubtful_regions: Sequence[DoubtfulRegion]
    """The regions of the sCT that could have other densities."""
    range_cts: Sequence[sitk.Image] = ()
    """The sCT and its lower and upper bounds on the proton range, or nothing if the model has no such bounds."""
    region_beside_fov: DoubtfulRegion | None = None
    """The voxels outside the field of view that have calibrated range bounds, with those bounds."""

    def compute_calibrated_mask(self) -> sitk.Image:
        """Return the mask in which the bounds are calibrated: the field of view and `region_beside_fov`."""
        fov = self.anatomy.fov
        return fov | create_image_like(self.region_beside_fov.mask, fov) if self.region_beside_fov else fov


@dataclass(frozen=True)
class DailyDoses:
    """The doses of one treatment day, with what they were calculated from."""

    images: DailyImages
    setup: DoseCalculationSetup
    overridden_cts: OverriddenCts
    recalculation: Recalculation
    """The doses on the engine's grid, and their cross-check against the planned dose."""
    doses: dict[str, DoseOnCt]
    """The doses on the planning CT's grid, by role."""
    override_regions: list[DoubtfulRegion]
    """The regions in which a density override contradicts the CBCT."""


def collect_daily_images(synthesis: SynthesisOutput) -> DailyImages:
    """Return the images of `synthesis` that the dose steps use."""
    planning_role = CtRole.PLANNING.value
    return DailyImages(
        cts={planning_role: synthesis.planning_ct.image, **synthesis.cts},
        bodies={planning_role: synthesis.priors.body} | dict.fromkeys(synthesis.cts, synthesis.body),
        anatomy=synthesis.anatomy,
        doubtful_regions=synthesis.doubtful_regions,
        range_cts=[synthesis.cts[CtRole.SCT], *synthesis.range_cts.values()] if synthesis.range_cts else [],
        region_beside_fov=synthesis.region_beside_fov,
    )


def calculate_daily_doses(
    images: DailyImages,
    setup: DoseCalculationSetup,
    overrides: Sequence[DensityOverride],
    metrics: Iterable[DvhMetric],
    run: RunContext,
    perturbed_roles: Sequence[str] = COMPARED_ROLES,
    *,
    structures: Sequence[Structure] = (),
) -> DailyDoses:
    """Apply `overrides`, and calculate the dose of the plan in `setup` on each CT of `images`.

    The CTs of `perturbed_roles` also get the set-up and range error scenarios that the worst-case `metrics` need. A
    stochastic engine continues until the changes in the planning `structures` are precise.
    """
    regions = [
        MonitoredRegion(structure.to_cropped_image(images.cts[CtRole.PLANNING]), structure.is_target)
        for structure in structures
        if setup.engine_spec.is_stochastic and structure.mask.any()
    ]
    setup = replace(setup, monitored_regions=regions)
    anatomy = images.anatomy
    robustness_settings = {metric.worst_case.robustness for metric in metrics if metric.worst_case}
    with run.track_step(Step.DOSE):
        daily_overrides = move_overrides(overrides, anatomy)
        cts = apply_overrides(
            images.cts, images.bodies, overrides, setup.machine, run, anatomy.fov, daily=daily_overrides
        )
        if robustness_settings:
            require_scenario_engine([cts.coarse[role] for role in COMPARED_ROLES], setup)
    recalculation = recalculate_doses(cts.coarse, setup, run)
    nominal_doses = {role: recalculation.doses[role] for role in perturbed_roles}
    scenario_doses = calculate_scenario_doses(nominal_doses, robustness_settings, setup, run)
    with run.track_step(Step.DOSE):
        doses = {
            role: DoseOnCt(
                dose, dose.resample_to_grid(images.cts[role]), images.bodies[role], scenario_doses.get(role, {})
            )
            for role, dose in recalculation.doses.items()
        }
    override_regions = find_contradicted_overrides(overrides, anatomy, cts.full_resolution[CtRole.SCT])
    return DailyDoses(images, setup, cts, recalculation, doses, override_regions)


def pop_dose_images(daily_doses: DailyDoses) -> dict[str, sitk.Image]:
    """Return each dose as an image that is zero in the air around the patient.

    This empties `daily_doses.doses`, so that only one full-resolution dose exists twice at a time.
    """
    bodies = daily_doses.images.bodies
    return {
        role: mask_external_air(daily_doses.doses.pop(role).image, ct, bodies[role])
        for role, ct in daily_doses.overridden_cts.full_resolution.items()
    }
