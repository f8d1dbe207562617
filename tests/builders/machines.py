"""Scanner tables and beam models for tests, and NIST's stopping powers as a reference."""

import numpy as np

from opentps_stfrue.opentps_adapter.mcsquare.executable import SHIPPED_MCSQUARE_DIRECTORY

GENERIC_BEAM_MODEL = SHIPPED_MCSQUARE_DIRECTORY / "BDL" / "BDL_default_DN_RangeShifter.txt"
TISSUE_DENSITIES = "-1000 0.001\n0 1.0\n1500 1.85\n"
TISSUE_MATERIALS = "-1050 13\n-900 17\n300 62\n"


def read_pstar(material, energy_mev):
    """Return the mass stopping power from the PSTAR table that OpenTPS ships. No engine reads those tables."""
    return np.interp(
        energy_mev, *np.loadtxt(SHIPPED_MCSQUARE_DIRECTORY / "Materials" / material / "PSTAR_Stop_Pow.dat").T
    )


def write_scanner(directory, extra_densities="", extra_materials=""):
    directory.mkdir(exist_ok=True)
    (directory / "HU_Density_Conversion.txt").write_text(TISSUE_DENSITIES + extra_densities)
    (directory / "HU_Material_Conversion.txt").write_text(TISSUE_MATERIALS + extra_materials)
    return directory


def format_beam_model(correlations=(0.3, 0.3), divergence=0.003, protons_per_mu=1e8, shifter_id="RS_Block"):
    """Return a single-Gaussian model from 70 to 230 MeV, with one correlation at each end."""
    optics = [f"4 {divergence} {correlation} " * 2 for correlation in correlations]
    header = "NominalEnergy MeanEnergy EnergySpread ProtonsMU " + " ".join(
        f"Weight{n} " + " ".join(f"SpotSize{n}{axis} Divergence{n}{axis} Correlation{n}{axis}" for axis in "xy")
        for n in (1, 2)
    )
    return (
        "--UPenn beam model (double gaussian)--\n\nNozzle exit to Isocenter distance\n450.0\n\n"
        "SMX to Isocenter distance\n2000.0\n\nSMY to Isocenter distance\n2500.0\n\n"
        f"Range Shifter parameters\nRS_ID = {shifter_id}\nRS_type = binary\nRS_material = 64\nRS_density = 1.19\n"
        f"RS_WET = 40.0\n\nBeam parameters\n2 energies\n\n{header}\n"
        f"70 70 0.5 {protons_per_mu} 1 {optics[0]}0 0 0 0 0 0 0\n"
        f"230 230 0.5 {2 * protons_per_mu} 1 {optics[1]}0 0 0 0 0 0 0\n"
    )


def write_generic_beam_model(path):
    """Write the generic beam model with the range shifter of the public one, so that both share their kernels."""
    text = GENERIC_BEAM_MODEL.read_text()
    path.write_text(text.replace("RS_material = 64", "RS_material = 66").replace("RS_WET = 74.1", "RS_WET = 57.0"))
    return path


def write_beam_model(path, **parameters):
    path.write_text(format_beam_model(**parameters))
    return path
