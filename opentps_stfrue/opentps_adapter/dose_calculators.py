"""The plugin's engines as OpenTPS dose calculators, for use in any OpenTPS script."""

import warnings
from dataclasses import replace
from typing import ClassVar

from opentps.core.data.CTCalibrations import AbstractCTCalibration
from opentps.core.data.CTCalibrations.MCsquareCalibration import MCsquareCTCalibration
from opentps.core.data.images import CTImage, DoseImage
from opentps.core.data.MCsquare import BDL
from opentps.core.data.plan import ProtonPlan
from opentps.core.processing.doseCalculation.abstractDoseCalculator import AbstractDoseCalculator

from opentps_stfrue.dose.engines.base import EngineOptions, create_scenarios
from opentps_stfrue.dose.engines.registry import create_engine, get_engine_spec
from opentps_stfrue.dose.engines.validation import require_applicable
from opentps_stfrue.dose.grid import crop_to_beams, downsample_ct
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import get_geometry
from opentps_stfrue.imaging.scan import require_hounsfield
from opentps_stfrue.opentps_adapter.images import to_dose_image, to_scan
from opentps_stfrue.opentps_adapter.machine_conversion import from_bdl, from_mcsquare_calibration
from opentps_stfrue.opentps_adapter.machine_reader import create_machine
from opentps_stfrue.opentps_adapter.material_reader import WATER_MATERIAL_NUMBER, load_material
from opentps_stfrue.opentps_adapter.plans import from_proton_plan
from opentps_stfrue.runtime.progress import ignore_progress
from opentps_stfrue.settings.options import DoseOptions
from opentps_stfrue.treatment.beam_model import BeamModel
from opentps_stfrue.treatment.machine import Machine
from opentps_stfrue.treatment.plan import RBE, Plan

_MACHINE_SOURCE = "of the calculator"
"""Follows the words "the beam model" in messages."""


class _EngineDoseCalculator(AbstractDoseCalculator):
    """A dose calculator that is used like OpenTPS's `MCsquareDoseCalculator`.

    Like that calculator's, its dose is physical and for all fractions: multiply it by `RBE` for Gy(RBE).

    Attributes:
        beamModel: The beam model, such as the result of OpenTPS's `readBDL`. It has no default.
        ctCalibration: The scanner tables, such as the result of OpenTPS's `readScanner`. It has no default.
    """

    beamModel: BDL | None = None
    ctCalibration: AbstractCTCalibration | None = None
    _engine_name: ClassVar[str]

    def computeDose(self, ct: CTImage, plan: ProtonPlan) -> DoseImage:
        """Calculate the dose on one CT.

        Args:
            ct: The CT, in Hounsfield units.
            plan: The plan, with the MU of one fraction.

        Returns:
            The physical dose in Gy over all fractions, on the grid of `ct`.

        Raises:
            InputError: The machine is not set or does not match the plan, or a beam exceeds the engine's limits.
        """
        return self.computeDoses([ct], plan)[0]

    def computeDoses(self, cts: list[CTImage], plan: ProtonPlan) -> list[DoseImage]:
        """Calculate the doses on several CTs, which is faster than one call for each.

        Args:
            cts: One or more CTs that share a grid.
            plan: The plan, with the MU of one fraction.

        Returns:
            For each CT, the physical dose in Gy over all fractions, on the shared grid.

        Raises:
            InputError: The grids differ, or for a reason that `computeDose` lists.
        """
        unresolved_plan = from_proton_plan(plan)
        machine = self._create_machine(unresolved_plan)
        images = [require_hounsfield(to_scan(ct)).image for ct in cts]
        if len({get_geometry(image) for image in images}) != 1:
            raise InputError("computeDoses takes one or more CTs on one grid. Call computeDose for each.")
        resolved_plan = machine.resolve_plan(unresolved_plan)
        coarse_cts = [downsample_ct(image, machine.get_hu_table()) for image in images]
        coarse_cts = crop_to_beams(coarse_cts, resolved_plan, machine.source_axis_distances_mm)
        spec = get_engine_spec(self._engine_name)
        engine = create_engine(spec.name, machine, self._create_engine_options())
        engine_warnings = require_applicable(
            engine,
            coarse_cts,
            resolved_plan,
            machine,
            engine_phrase=spec.prose_name,
            remedy="Use MonteCarloDoseCalculator.",
        )
        for message in (*resolved_plan.metadata.warnings, *engine_warnings):
            warnings.warn(message, stacklevel=2)
        doses = engine.calculate_doses(create_scenarios(coarse_cts, resolved_plan), ignore_progress)
        return [to_dose_image(dose.resample_to_grid(images[0]) / RBE, f"{spec.label} dose, Gy") for dose in doses]

    def _create_engine_options(self) -> EngineOptions:
        return EngineOptions()

    def _create_machine(self, plan: Plan) -> Machine:
        calibration = self.ctCalibration
        if self.beamModel is None or calibration is None:
            raise InputError("The calculator has no default machine. Set its beamModel and its ctCalibration.")
        if not isinstance(calibration, MCsquareCTCalibration):
            calibration = MCsquareCTCalibration.fromCTCalibration(calibration)
        machine_names = plan.metadata.machine_names
        if len({name.casefold() for name in machine_names}) > 1:
            raise InputError(
                f"{plan.source}: its beams are on the machines {' and '.join(sorted(machine_names))}, and the "
                "calculator has one beamModel. Use calculate_dose with [beam_models] in the site file."
            )
        return create_machine(
            _restore_shifter_ids(from_bdl(self.beamModel), plan),
            from_mcsquare_calibration(calibration, load_material(WATER_MATERIAL_NUMBER)),
            _MACHINE_SOURCE,
            _MACHINE_SOURCE,
        )


class FastDoseCalculator(_EngineDoseCalculator):
    """The pencil-beam engine, which is used like OpenTPS's `MCsquareDoseCalculator`.

    Set `beamModel` and `ctCalibration`, which have no defaults. The dose is physical and for all fractions: multiply it
    by `RBE` for Gy(RBE).
    """

    _engine_name = "fast"


class MonteCarloDoseCalculator(_EngineDoseCalculator):
    """The Monte Carlo engine, which is used like OpenTPS's `MCsquareDoseCalculator`.

    Set `beamModel` and `ctCalibration`, which have no defaults. The dose is physical and for all fractions: multiply it
    by `RBE` for Gy(RBE). The doses of `computeDoses` are correlated, so their differences have little noise.

    Attributes:
        nbPrimaries: The number of simulated protons for each dose. None selects enough for 1% noise in the first dose.
        seed: The seed of the random numbers.
    """

    nbPrimaries: float | None = None
    seed: int = 0
    _engine_name = "mc"

    def _create_engine_options(self) -> EngineOptions:
        options = DoseOptions(primaries=self.nbPrimaries, seed=self.seed)
        return EngineOptions(None if options.primaries is None else int(options.primaries), options.seed)


def _restore_shifter_ids(beam_model: BeamModel, plan: Plan) -> BeamModel:
    """Restore each ID that OpenTPS's `readBDL` truncated at `=`, where the plan's WET confirms the range shifter."""
    plan_shifters = {
        ("".join(beam.range_shifter.split()), layer.shifter.wet_mm or 0)
        for beam in plan.beams
        for layer in beam.layers
        if beam.range_shifter and layer.shifter
    }
    restored_shifters = []
    for shifter in beam_model.range_shifters:
        full_names = (
            name
            for name, wet_mm in sorted(plan_shifters)
            if name.startswith(f"{shifter.name}=") and abs(wet_mm - shifter.wet_mm) < 1
        )
        restored_shifters.append(replace(shifter, name=next(full_names, shifter.name)))
    return replace(beam_model, range_shifters=tuple(restored_shifters))
