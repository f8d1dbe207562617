"""Parsing the nuclear cross sections of ICRU Report 63, as the tables of MCsquare's materials hold them."""

import re
from dataclasses import dataclass
from functools import cache

import numpy as np

EMISSION_ANGLES_DEG = np.array([0, 10, 20, 30, 40, 50, 60, 70, 90, 110, 130, 150, 180])
"""The laboratory angles at which the tables give each double differential cross section."""

_ENERGY_LINE = re.compile(r"^Energy[ \t]+(\S+)", re.MULTILINE)
_MULTIPLICITY_LINE = re.compile(r"^Multiplicity[ \t]+(\w+)[ \t]+(\S+)", re.MULTILINE)
_NUMBER_LINE = re.compile(r"^[ \t]*\d.*$", re.MULTILINE)


@dataclass(frozen=True, eq=False)
class ElasticRecord:
    """Elastic scattering at one energy, with its differential cross section by centre-of-mass angle."""

    energy_mev: float
    cross_section_barn: float
    angles_deg: np.ndarray
    barn_per_sr: np.ndarray


@dataclass(frozen=True, eq=False)
class EmissionSpectrum:
    """The particles of one kind that an inelastic collision emits.

    Attributes:
        multiplicity: Their mean number per collision.
        barn_per_mev: The cross section at each of `energies_mev`, integrated over all angles.
        barn_per_mev_sr: [energy, angle of `EMISSION_ANGLES_DEG`].
    """

    multiplicity: float
    energies_mev: np.ndarray
    barn_per_mev: np.ndarray
    barn_per_mev_sr: np.ndarray


@dataclass(frozen=True, eq=False)
class InelasticRecord:
    """Inelastic collisions at one energy. `spectra` has any of the keys proton, deuteron and alpha."""

    energy_mev: float
    cross_section_barn: float
    recoil_energy_fraction: float
    spectra: dict[str, EmissionSpectrum]


@cache
def parse_elastic_table(text: str) -> list[ElasticRecord]:
    """Return the records of an `ICRU_Nuclear_elastic.dat`, by ascending energy."""
    return [
        ElasticRecord(energy_mev, _parse_value(block, "Cross_section"), *_parse_rows(block).T)
        for energy_mev, block in _split_by_energy(text)
    ]


@cache
def parse_inelastic_table(text: str) -> list[InelasticRecord]:
    """Return the records of an `ICRU_Nuclear_inelastic.dat`, by ascending energy."""
    records = []
    for energy_mev, block in _split_by_energy(text):
        _, *parts = _MULTIPLICITY_LINE.split(block)
        spectra = {}
        for particle, multiplicity, section in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            rows = _parse_rows(section)
            if float(multiplicity) > 0 and len(rows) > 1 and rows[:, 1].any():
                spectra[particle] = EmissionSpectrum(float(multiplicity), rows[:, 0], rows[:, 1], rows[:, 2:])
        recoil_fraction = _parse_value(block, "Energy_fraction_recoils")
        records.append(InelasticRecord(energy_mev, _parse_value(block, "Cross_section"), recoil_fraction, spectra))
    return records


def _split_by_energy(text: str) -> list[tuple[float, str]]:
    _, *parts = _ENERGY_LINE.split(text)
    return list(zip(map(float, parts[::2]), parts[1::2], strict=True))


def _parse_value(block: str, keyword: str) -> float:
    match = re.search(rf"^{keyword}[ \t]+(\S+)", block, re.MULTILINE)
    if match is None:
        raise ValueError(f"A record of the nuclear table has no line {keyword}.")
    return float(match[1])


def _parse_rows(section: str) -> np.ndarray:
    return np.array([line.split() for line in _NUMBER_LINE.findall(section)], float)
