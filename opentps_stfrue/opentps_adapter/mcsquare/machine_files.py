"""Writing a machine's files for MCsquare, so that it interprets them as the other engines do."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from opentps.core.data.MCsquare import BDL
from opentps.core.io import mcsquareIO

from opentps_stfrue.opentps_adapter.machine_conversion import (
    create_beam_model,
    get_bdl_columns,
    to_bdl,
    to_mcsquare_calibration,
)
from opentps_stfrue.opentps_adapter.scanner_reader import MATERIAL_TABLE_NAME
from opentps_stfrue.treatment.beam_model import BeamModel
from opentps_stfrue.treatment.ct_calibration import CtCalibration
from opentps_stfrue.treatment.machine import Machine

BEAM_MODEL_FILE_NAME = "bdl.txt"
MATERIAL_DIRECTORY_NAME = "Materials"

_MIN_CORRELATION = 1e-3
_MAX_CORRELATION = 0.9999


def write_machine_files(machine: Machine, energies_mev: Iterable[float], directory: Path) -> BDL:
    """Write the beam model, the scanner tables and the materials, for plans that use `energies_mev`.

    Returns:
        The beam model as it was written. The ID of each range shifter is that of `get_shifter_alias`.
    """
    material_directory = directory / MATERIAL_DIRECTORY_NAME
    material_directory.mkdir()
    calibration = to_mcsquare_calibration(_adjust_table_boundaries(machine.ct_calibration))
    range_shifters = tuple(
        replace(shifter, name=get_shifter_alias(machine, shifter.name))
        for shifter in machine.beam_model.binary_range_shifters
    )
    bdl = to_bdl(replace(_regularise_optics(machine.beam_model, energies_mev), range_shifters=range_shifters))
    mcsquareIO.writeCTCalibrationAndBDL(
        calibration, str(directory), str(material_directory), bdl, str(directory / BEAM_MODEL_FILE_NAME)
    )
    # OpenTPS writes only the scanner table's materials, and would leave a range shifter's as shipped.
    material_names = [material.name for material in calibration.materialsOrderedForPrinting()]
    for shifter in bdl.rangeShifters:
        shifter.material.write(str(material_directory), material_names)
    return bdl


def get_shifter_alias(machine: Machine, name: str) -> str:
    """Return an ID for the range shifter `name` that MCsquare can parse. MCsquare splits an ID at `=` and `#`."""
    return f"RS{machine.beam_model.range_shifters.index(machine.get_range_shifter(name))}"


def unlist_unused_materials(directory: Path) -> None:
    """Shorten the list of materials that `write_machine_files` wrote to `directory`.

    MCsquare reads the nuclear data of every listed material at each start, which can take longer than the batch. The
    list keeps the materials of the scanner table and the range shifters, air, water, and the components of all those.
    """
    list_path = directory / MATERIAL_DIRECTORY_NAME / "list.dat"
    names = dict(re.findall(r"(?m)^(\d+)\s+(\S+)", list_path.read_text()))
    pending_numbers = [
        *re.findall(r"(?m)^[^#\s]+\s+(\d+)", (directory / MATERIAL_TABLE_NAME).read_text()),
        *re.findall(r"RS_material\s*=\s*(\d+)", (directory / BEAM_MODEL_FILE_NAME).read_text()),
        *(number for number, name in names.items() if name.lower() in ("air", "water")),
    ]
    used_numbers = set()
    while pending_numbers:
        number = pending_numbers.pop()
        if number not in used_numbers:
            used_numbers.add(number)
            properties = (list_path.parent / names[number] / "Material_Properties.dat").read_text()
            pending_numbers += re.findall(r"(?m)^\s*Mixture_Component\s+(\d+)", properties)
    list_path.write_text("".join(f"{number} {name}\n" for number, name in names.items() if number in used_numbers))


def _regularise_optics(model: BeamModel, energies_mev: Iterable[float]) -> BeamModel:
    """Return a copy whose phase space covariance MCsquare can diagonalise at each of `energies_mev`.

    MCsquare divides by zero at a correlation, size or divergence of 0, and then drops those protons. A correlation
    that changes sign can also interpolate to 0, so such energies get rows of their own.
    """
    nominal_mev = model.nominal_energies_mev
    plan_mev = np.unique(np.round(list(energies_mev), 3))
    plan_correlations = [np.interp(plan_mev, nominal_mev, values) for values in np.concatenate(model.correlations)]
    is_uncorrelated = (np.abs(plan_correlations) < _MIN_CORRELATION).any(axis=0)
    is_new = np.abs(plan_mev[:, None] - nominal_mev).min(axis=1) > 1e-3
    row_mev = np.union1d(nominal_mev, plan_mev[is_uncorrelated & is_new])
    columns = {name: np.interp(row_mev, nominal_mev, values) for name, values in get_bdl_columns(model).items()}
    model = create_beam_model(columns, model.nozzle_distance_mm, model.source_axis_distances_mm, model.range_shifters)

    sizes_mm = np.maximum(model.spot_sizes_mm, 0.01)
    divergences = np.maximum(model.divergences_rad, 5e-7 * sizes_mm)
    # The divisor, (correlation × divergence)², must exceed the rounding error of size².
    min_magnitudes = np.maximum(_MIN_CORRELATION, 5e-8 * sizes_mm / divergences)
    magnitudes = np.abs(model.correlations).clip(min_magnitudes, _MAX_CORRELATION)
    correlations = np.copysign(magnitudes, model.correlations)
    return replace(model, spot_sizes_mm=sizes_mm, divergences_rad=divergences, correlations=correlations)


def _adjust_table_boundaries(calibration: CtCalibration) -> CtCalibration:
    """Make MCsquare match `HuTable`, in which a material includes its first HU, and every HU has a density.

    MCsquare excludes a material's first HU, and reads past its array for an HU above the last density row.
    """
    density_hu, densities = calibration.compute_extended_density_table()
    material_start_hu = np.ceil(calibration.material_start_hu) - 0.5
    return replace(calibration, density_hu=density_hu, densities_g_cc=densities, material_start_hu=material_start_hu)
