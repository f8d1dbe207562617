"""Loading the user's beam model and CT scanner tables (HU to density and to material) as a validated `Machine`."""

from dataclasses import replace
from pathlib import Path

from opentps_stfrue.opentps_adapter.beam_model_reader import read_beam_model, validate_beam_model
from opentps_stfrue.opentps_adapter.material_reader import correct_material
from opentps_stfrue.opentps_adapter.mcsquare.executable import SHIPPED_MCSQUARE_DIRECTORY
from opentps_stfrue.opentps_adapter.scanner_reader import read_scanner, validate_densities
from opentps_stfrue.treatment.beam_model import BeamModel
from opentps_stfrue.treatment.ct_calibration import CtCalibration
from opentps_stfrue.treatment.machine import Machine

_GENERIC = "generic"
_GENERIC_BEAM_MODEL = SHIPPED_MCSQUARE_DIRECTORY / "BDL" / "BDL_default_DN_RangeShifter.txt"
_GENERIC_SCANNER = SHIPPED_MCSQUARE_DIRECTORY / "Scanners" / "UCL_Toshiba"


def load_machine(beam_model: str | Path, scanner: str | Path) -> Machine:
    """Read a beam model file and a scanner directory. The word `generic` selects the example that OpenTPS ships."""
    return create_machine(
        read_beam_model(_GENERIC_BEAM_MODEL if beam_model == _GENERIC else Path(beam_model)),
        read_scanner(_GENERIC_SCANNER if scanner == _GENERIC else Path(scanner)),
        str(beam_model),
        str(scanner),
    )


def create_machine(
    beam_model: BeamModel, calibration: CtCalibration, beam_model_source: str, scanner_source: str
) -> Machine:
    """Validate both parts, and correct their materials. The two sources name the parts in messages."""
    validate_beam_model(beam_model, beam_model_source)
    validate_densities(calibration.density_hu, calibration.densities_g_cc, scanner_source)
    range_shifters = tuple(
        replace(shifter, material=correct_material(shifter.material, beam_model_source))
        for shifter in beam_model.range_shifters
    )
    materials = tuple(correct_material(material, scanner_source) for material in calibration.materials)
    sources = {"beam model": beam_model_source, "scanner table": scanner_source}
    return Machine(
        replace(beam_model, range_shifters=range_shifters),
        replace(calibration, materials=materials),
        beam_model_source,
        scanner_source,
        generic_parts=tuple(part for part, source in sources.items() if _is_generic(source)),
    )


def _is_generic(source: str) -> bool:
    return source == _GENERIC or Path(source).resolve().is_relative_to(SHIPPED_MCSQUARE_DIRECTORY)
