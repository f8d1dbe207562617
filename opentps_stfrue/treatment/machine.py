"""All that a dose engine must know about a clinic, as plain data: a beam model and a CT calibration."""

from dataclasses import dataclass, replace

import numpy as np

from opentps_stfrue.errors import InputError
from opentps_stfrue.treatment.beam_model import BeamModel, RangeShifterSpec
from opentps_stfrue.treatment.ct_calibration import CtCalibration, HuTable
from opentps_stfrue.treatment.materials import Medium
from opentps_stfrue.treatment.plan import Beam, Layer, Plan

_ENERGY_TOLERANCE_MEV = 0.05

_SOURCE_DISTANCE_RELATIVE_TOLERANCE = 0.05
"""At 2 m, this moves a spot that is 100 mm off axis by 0.4 mm at 150 mm from the isocentre plane."""


@dataclass(frozen=True)
class Machine:
    """A treatment machine with the calibration of the planning CT scanner."""

    beam_model: BeamModel
    ct_calibration: CtCalibration
    beam_model_source: str
    """The path of the beam model, or `generic`, for messages and results."""
    scanner_source: str
    generic_parts: tuple[str, ...] = ()
    """Which of "beam model" and "scanner table" are the examples that OpenTPS ships, and not a clinic's."""

    @property
    def source_axis_distances_mm(self) -> tuple[float, float]:
        """From the isocentre to the scanning magnets for x and for y."""
        return self.beam_model.source_axis_distances_mm

    @property
    def energy_range_mev(self) -> tuple[float, float]:
        """The lowest and the highest nominal energy of the beam model."""
        energies_mev = self.beam_model.nominal_energies_mev
        return float(energies_mev[0]), float(energies_mev[-1])

    @property
    def max_table_hu(self) -> float:
        """The HU of the last row of the scanner's density table."""
        return float(self.ct_calibration.density_hu[-1])

    def get_hu_table(self) -> HuTable:
        """Return the properties of each whole HU. The table is shared, so callers must not modify it."""
        return self.ct_calibration.hu_table

    def get_cache_key(self) -> tuple[object, ...]:
        """Return all that determines a dose, without the file names. A material is identified by its name."""
        calibration = self.ct_calibration
        return (
            replace(self.beam_model, range_shifters=()),
            [
                (shifter.name, shifter.shifter_type, shifter.material.name, shifter.density_g_cc, shifter.wet_mm)
                for shifter in self.beam_model.range_shifters
            ],
            calibration.density_hu,
            calibration.densities_g_cc,
            calibration.material_start_hu,
            [material.name for material in calibration.materials],
        )

    def get_range_shifter(self, name: str, referrer: str = "the plan") -> RangeShifterSpec:
        """Return the binary range shifter `name`. White space in the name is ignored.

        Raises:
            InputError: The beam model has no such range shifter. The message says that `referrer` uses it.
        """
        shifters = {shifter.name: shifter for shifter in self.beam_model.binary_range_shifters}
        shifter = shifters.get("".join(name.split()))
        if shifter is None:
            available = "only " + ", ".join(f'"{other_name}"' for other_name in shifters) if shifters else "none"
            raise InputError(
                f'{referrer} uses range shifter "{name}", but the beam model {self.beam_model_source} has {available}. '
                "Add it to the beam model, as a binary range shifter."
            )
        return shifter

    def compute_shifter_medium(self, name: str) -> Medium:
        """Return the relative stopping power and scattering power of the range shifter `name`."""
        shifter = self.get_range_shifter(name)
        properties = shifter.material.compute_relative_properties(self.ct_calibration.water)
        return Medium(
            float(shifter.density_g_cc * properties.stopping_power),
            float(shifter.density_g_cc * properties.scattering_power),
        )

    def resolve_plan(self, plan: Plan) -> Plan:
        """Return the plan as an engine needs it: in MU, and with every range shifter's water-equivalent thickness.

        Raises:
            InputError: The plan's energies, range shifters or source distances do not match the beam model.
        """
        self._require_matching_source_distances(plan)
        beams = []
        for number, beam in enumerate(plan.beams, start=1):
            label = f"{plan.source}: beam {number}"
            layers = (self._resolve_layer(layer, beam, plan.metadata.counts_protons, label) for layer in beam.layers)
            beams.append(replace(beam, layers=tuple(layers)))
        return replace(plan, beams=tuple(beams), metadata=replace(plan.metadata, counts_protons=False))

    def _require_matching_source_distances(self, plan: Plan) -> None:
        x_distance_mm, y_distance_mm = self.source_axis_distances_mm
        for distances_mm in plan.metadata.source_axis_distances_mm:
            deviation = np.abs(np.divide(distances_mm, self.source_axis_distances_mm) - 1).max()
            if deviation > _SOURCE_DISTANCE_RELATIVE_TOLERANCE:
                raise InputError(
                    f"{plan.source}: VirtualSourceAxisDistances is {distances_mm[0]:g} and {distances_mm[1]:g} mm, but "
                    f"the beam model ({self.beam_model_source}) has SMX {x_distance_mm:g} and SMY {y_distance_mm:g} "
                    "mm. Use the beam model of this plan's machine, or correct its magnet distances."
                )

    def _resolve_layer(self, layer: Layer, beam: Beam, counts_protons: bool, label: str) -> Layer:
        min_mev, max_mev = self.energy_range_mev
        if not min_mev - _ENERGY_TOLERANCE_MEV <= layer.energy_mev <= max_mev + _ENERGY_TOLERANCE_MEV:
            raise InputError(
                f"{label} uses an energy of {layer.energy_mev:g} MeV, but the beam model {self.beam_model_source} "
                f"covers {min_mev:g} to {max_mev:g} MeV. Use the beam model of this plan's machine."
            )
        if counts_protons:
            layer = replace(layer, mu=layer.mu / self.beam_model.compute_protons_per_mu(layer.energy_mev))
        if not (layer.shifter and beam.range_shifter):
            return layer
        shifter = self.get_range_shifter(beam.range_shifter, label)
        wet_mm = layer.shifter.wet_mm or shifter.wet_mm
        distance_mm = layer.shifter.distance_mm
        if not (0 <= distance_mm < min(self.source_axis_distances_mm) and 0 < wet_mm < 1000):
            raise InputError(
                f"{label} has its range shifter {distance_mm:g} mm from the isocentre, with a WET of {wet_mm:g} mm. "
                "Expected a positive WET, and a position between the isocentre and the magnets. Correct the plan."
            )
        return replace(layer, shifter=replace(layer.shifter, wet_mm=wet_mm))
