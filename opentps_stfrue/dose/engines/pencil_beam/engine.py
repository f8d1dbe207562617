"""The fast engine as a `DoseEngine`. Every use of pencil beams goes through this class."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import SimpleITK as sitk
from scipy import sparse

from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.engines.base import ApplicabilityIssue, DoseScenario
from opentps_stfrue.dose.engines.pencil_beam.applicability import find_applicability_issues, measure_heterogeneity
from opentps_stfrue.dose.engines.pencil_beam.calculation import calculate_pencil_beam_doses
from opentps_stfrue.dose.engines.pencil_beam.commissioning import ReferenceEngine, commission_model, list_shifter_keys
from opentps_stfrue.dose.engines.pencil_beam.dose_influence import calculate_influence_matrix
from opentps_stfrue.dose.engines.pencil_beam.model import PencilBeamModel, ShifterKey
from opentps_stfrue.errors import InputError
from opentps_stfrue.runtime.progress import ProgressCallback, ignore_progress, scale_progress
from opentps_stfrue.treatment.machine import Machine
from opentps_stfrue.treatment.plan import Plan

_MAX_ENERGY_MEV = 250.0


class PencilBeamEngine:
    """A deterministic engine for `machine`. It runs `reference_engine` only to fit kernels that are not cached."""

    def __init__(self, machine: Machine, reference_engine: ReferenceEngine) -> None:
        self._machine = machine
        self._reference_engine = reference_engine
        self._models: dict[tuple[ShifterKey, ...], PencilBeamModel] = {}

    def commission(self, plan: Plan, report_progress: ProgressCallback) -> None:
        """Load or fit the kernels of the open beam, and of each range shifter that `plan` uses."""
        self._get_model(plan, report_progress)

    def calculate_doses(
        self, scenarios: Sequence[DoseScenario], report_progress: ProgressCallback
    ) -> list[DoseDistribution]:
        """Return each scenario's dose. Adjacent scenarios with the same plan object share their depth-dose curves."""
        doses: list[DoseDistribution] = []
        for _, group in groupby(scenarios, key=lambda scenario: id(scenario.plan)):
            cts = [scenario.ct for scenario in group]
            plan = scenarios[len(doses)].plan
            start = len(doses) / len(scenarios)
            report_group_progress = scale_progress(report_progress, start, start + len(cts) / len(scenarios))
            doses += calculate_pencil_beam_doses(cts, plan, self._get_model(plan), report_group_progress)
        return doses

    def calculate_dose_influence(
        self, ct: sitk.Image, plan: Plan, region: np.ndarray, report_progress: ProgressCallback
    ) -> sparse.csc_array:
        """Return Gy(RBE) per MU as [voxel of `region`, spot]. The matrix is accurate only near the MU of `plan`."""
        return calculate_influence_matrix(ct, plan, self._get_model(plan), region, report_progress)

    def check_applicability(self, cts: Sequence[sitk.Image], plan: Plan) -> list[ApplicabilityIssue]:
        """Return an issue for each beam that crosses too much lung or metal, or runs along an edge."""
        machine = self._machine
        return find_applicability_issues(
            measure_heterogeneity(cts, plan, machine.source_axis_distances_mm, machine.get_hu_table())
        )

    def _get_model(self, plan: Plan, report_progress: ProgressCallback = ignore_progress) -> PencilBeamModel:
        max_energy_mev = max(layer.energy_mev for layer in plan.layers)
        if max_energy_mev > _MAX_ENERGY_MEV:
            raise InputError(
                f"{plan.source}: the plan uses {max_energy_mev:g} MeV, and the fast engine goes up to "
                f"{_MAX_ENERGY_MEV:g} MeV. Use a plan with lower energies."
            )
        shifter_keys = list_shifter_keys(plan)
        if shifter_keys not in self._models:
            self._models[shifter_keys] = commission_model(
                self._machine, shifter_keys, self._reference_engine, report_progress
            )
        return self._models[shifter_keys]
