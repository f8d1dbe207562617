"""Conversion of beam models, CT calibrations and materials between plain data and OpenTPS's objects."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache

import numpy as np
from opentps.core.data.CTCalibrations.MCsquareCalibration import MCsquareCTCalibration
from opentps.core.data.CTCalibrations.MCsquareCalibration._G4StopPow import SP, G4StopPow
from opentps.core.data.CTCalibrations.MCsquareCalibration._mcsquareElement import MCsquareElement
from opentps.core.data.CTCalibrations.MCsquareCalibration._mcsquareMaterial import MCsquareMaterial
from opentps.core.data.CTCalibrations.MCsquareCalibration._mcsquareMolecule import MCsquareMolecule
from opentps.core.data.MCsquare import BDL
from opentps.core.data.plan import RangeShifter

from opentps_stfrue.treatment.beam_model import BeamModel, RangeShifterSpec
from opentps_stfrue.treatment.ct_calibration import CtCalibration
from opentps_stfrue.treatment.materials import Material, NuclearData, StoppingPowerTable

BDL_COLUMNS = (
    *("nominalEnergy", "meanEnergy", "energySpread", "protonsMU"),
    *("weight1", "spotSize1x", "divergence1x", "correlation1x", "spotSize1y", "divergence1y", "correlation1y"),
    *("weight2", "spotSize2x", "divergence2x", "correlation2x", "spotSize2y", "divergence2y", "correlation2y"),
)
"""The columns of a beam data library (BDL) in their standard order, named as the attributes of OpenTPS's `BDL`."""

_DEFAULT_MATERIAL_DIRECTORY = "default"


def create_beam_model(
    columns: Mapping[str, np.ndarray],
    nozzle_distance_mm: float,
    source_axis_distances_mm: tuple[float, float],
    range_shifters: Iterable[RangeShifterSpec],
) -> BeamModel:
    """Create a beam model from one array for each of `BDL_COLUMNS`."""

    def stack_optics(prefix: str) -> np.ndarray:
        return np.array([[columns[f"{prefix}{gaussian}{axis}"] for axis in "xy"] for gaussian in "12"], float)

    return BeamModel(
        nominal_energies_mev=np.array(columns["nominalEnergy"], float),
        mean_energies_mev=np.array(columns["meanEnergy"], float),
        energy_spreads_percent=np.array(columns["energySpread"], float),
        protons_per_mu=np.array(columns["protonsMU"], float),
        gaussian_weights=np.array([columns["weight1"], columns["weight2"]], float),
        spot_sizes_mm=stack_optics("spotSize"),
        divergences_rad=stack_optics("divergence"),
        correlations=stack_optics("correlation"),
        nozzle_distance_mm=nozzle_distance_mm,
        source_axis_distances_mm=source_axis_distances_mm,
        range_shifters=tuple(range_shifters),
    )


def get_bdl_columns(model: BeamModel) -> dict[str, np.ndarray]:
    """Return the arrays of `model` by the names of `BDL_COLUMNS`, in that order."""
    columns = [model.nominal_energies_mev, model.mean_energies_mev, model.energy_spreads_percent, model.protons_per_mu]
    for gaussian in range(2):
        columns.append(model.gaussian_weights[gaussian])
        for axis in range(2):
            optics = (model.spot_sizes_mm, model.divergences_rad, model.correlations)
            columns += [values[gaussian, axis] for values in optics]
    return dict(zip(BDL_COLUMNS, columns, strict=True))


def from_bdl(bdl: BDL) -> BeamModel:
    """Copy OpenTPS's beam model into plain data, without validating it."""
    range_shifters = (
        RangeShifterSpec(
            shifter.ID, from_mcsquare_material(shifter.material), shifter.density, shifter.WET, shifter.type
        )
        for shifter in bdl.rangeShifters
    )
    columns = {name: getattr(bdl, name) for name in BDL_COLUMNS}
    return create_beam_model(columns, bdl.nozzle_isocenter, (bdl.smx, bdl.smy), range_shifters)


def to_bdl(model: BeamModel) -> BDL:
    """Return a copy of `model` as OpenTPS's beam model."""
    bdl = BDL()
    for name, values in get_bdl_columns(model).items():
        setattr(bdl, name, values.copy())
    bdl.nozzle_isocenter = model.nozzle_distance_mm
    bdl.smx, bdl.smy = model.source_axis_distances_mm
    bdl.rangeShifters = list(map(to_range_shifter, model.range_shifters))
    bdl.isLoaded = 1
    return bdl


def to_range_shifter(spec: RangeShifterSpec) -> RangeShifter:
    """Return OpenTPS's range shifter, without its constructor, which needs write access to OpenTPS's installation."""
    shifter = RangeShifter.__new__(RangeShifter)
    shifter.ID = spec.name
    shifter.type = spec.shifter_type
    shifter.material = to_mcsquare_material(spec.material)
    shifter.density = spec.density_g_cc
    shifter.WET = spec.wet_mm
    return shifter


def from_mcsquare_calibration(calibration: MCsquareCTCalibration, water: Material) -> CtCalibration:
    """Copy OpenTPS's CT calibration into plain data, without validating it."""
    density_hu, densities = calibration.getPiecewiseHU2MassDensityConversion()
    material_start_hu, materials = calibration.getHU2MaterialConversion()
    has_default_materials = calibration.materialsPath == _DEFAULT_MATERIAL_DIRECTORY
    return CtCalibration(
        density_hu=np.array(density_hu, float),
        densities_g_cc=np.array(densities, float),
        material_start_hu=np.array(material_start_hu, float),
        materials=tuple(map(from_mcsquare_material, materials)),
        water=water,
        material_directory=None if has_default_materials else calibration.materialsPath,
    )


def to_mcsquare_calibration(calibration: CtCalibration) -> MCsquareCTCalibration:
    """Return a copy of `calibration` as OpenTPS's CT calibration."""
    convert_component = cache(to_mcsquare_material)  # The tissues share a few elements.
    materials = [to_mcsquare_material(material, convert_component) for material in calibration.materials]
    converted = MCsquareCTCalibration(
        (calibration.density_hu.tolist(), calibration.densities_g_cc.tolist()),
        (calibration.material_start_hu.tolist(), materials),
    )
    converted.materialsPath = calibration.material_directory or _DEFAULT_MATERIAL_DIRECTORY
    return converted


def from_mcsquare_material(material: MCsquareMaterial) -> Material:
    """Copy OpenTPS's element or mixture into plain data."""
    is_element = isinstance(material, MCsquareElement)
    return Material(
        name=material.name,
        number=material.number,
        density_g_cc=material.density,
        electrons_per_cc=material.electronDensity,
        radiation_length_g_cm2=material.radiationLength,
        stopping_power=_from_stopping_power(material.sp),
        pstar_stopping_power=material.pstarSP and _from_stopping_power(material.pstarSP),
        components=() if is_element else tuple(map(from_mcsquare_material, material.MCsquareElements or ())),
        mass_percentages=() if is_element else tuple(material.weights or ()),
        nuclear_data=_get_nuclear_data(material) if is_element else None,
    )


def to_mcsquare_material(
    material: Material, convert_component: Callable[[Material], MCsquareMaterial] | None = None
) -> MCsquareMaterial:
    """Return OpenTPS's element or mixture. `convert_component` replaces this function for its components."""
    if material.nuclear_data:
        converted = MCsquareElement(atomicWeight=material.nuclear_data.atomic_weight)
        converted._nuclear_data = material.nuclear_data.model
        converted._nuclearElasticData = material.nuclear_data.elastic_table
        converted._nuclearInelasticData = material.nuclear_data.inelastic_table
        converted._promptGamma = material.nuclear_data.prompt_gamma_table
    else:
        converted = MCsquareMolecule()
    converted.name = material.name
    converted.number = material.number
    converted.density = material.density_g_cc
    converted.electronDensity = material.electrons_per_cc
    converted.radiationLength = material.radiation_length_g_cm2
    converted.sp = _to_stopping_power(material.stopping_power)
    converted.pstarSP = material.pstar_stopping_power and _to_stopping_power(material.pstar_stopping_power)
    converted.MCsquareElements = list(map(convert_component or to_mcsquare_material, material.components))
    converted.weights = list(material.mass_percentages)
    return converted


def _get_nuclear_data(element: MCsquareElement) -> NuclearData:
    return NuclearData(
        atomic_weight=element.atomicWeight,
        model=element._nuclear_data,
        elastic_table=element._nuclearElasticData,
        inelastic_table=element._nuclearInelasticData,
        prompt_gamma_table=element._promptGamma,
    )


def _from_stopping_power(table: G4StopPow) -> StoppingPowerTable:
    return StoppingPowerTable(*np.array(table.toList(), float))


def _to_stopping_power(table: StoppingPowerTable) -> G4StopPow:
    return G4StopPow(list(map(SP, table.energies_mev.tolist(), table.mev_cm2_per_g.tolist())))
