"""Reading and validating an MCsquare scanner directory: one table from HU to density, and one from HU to material.

OpenTPS's reader finds no rows unless a comment holds the word "density", and validates nothing.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from opentps_stfrue.errors import InputError, translate_read_errors
from opentps_stfrue.opentps_adapter.material_reader import WATER_MATERIAL_NUMBER, load_material
from opentps_stfrue.runtime.text_files import read_text
from opentps_stfrue.treatment.ct_calibration import CtCalibration

DENSITY_TABLE_NAME = "HU_Density_Conversion.txt"
MATERIAL_TABLE_NAME = "HU_Material_Conversion.txt"

_MAX_DENSITY_DROP = 0.05
"""Schneider's conversion, which many clinics use, drops by 4% between soft tissue and bone."""

_MAX_AIR_HU = -900
_MAX_TISSUE_HU = 1600
_SPREADSHEET_ERROR = re.compile(r'\s*"?#(N/A|[A-Z]+(/0)?[!?])')
_LABEL_CELL = re.compile(r"(?<=\d)\s*[\t;,|][\s;,|]*(?!nan|inf|about)[^\W\d].*", re.IGNORECASE)
"""The text cells that follow a row's numbers, such as a tissue's name."""

_HU_LAST_HEADER = re.compile(r"(?!.*\bHU\b.*\bHU\b)[^\W\d].*[\t;,|]\s*HU", re.IGNORECASE)
"""A header whose last column is HU."""

_ROW_START = re.compile(r"\W?\d[\d.,]*\W?(\s*[,;\t]|\s+\S+$|\s+\W?\d|$)|(about|ca\.?|n/?a)\W+\d", re.IGNORECASE)
"""The start of a line that is a malformed row, and must not be skipped as a heading."""


def read_scanner(directory: Path) -> CtCalibration:
    """Read both tables in `directory`. The materials are as shipped, without corrections."""
    density_path = directory / DENSITY_TABLE_NAME
    density_hu, densities, line_numbers = _read_table(density_path)
    validate_densities(density_hu, densities, density_path, line_numbers)
    material_path = directory / MATERIAL_TABLE_NAME
    material_hu, material_numbers, _ = _read_table(material_path)
    remedy = "Use the numbers in MCsquare's Materials/list.dat."
    with translate_read_errors(material_path, "a table of materials", remedy):
        if (material_numbers % 1).any():
            raise ValueError("a material number is not whole")
        if material_hu[0] > _MAX_AIR_HU:
            raise ValueError(f"its first column must be HU from air up, and starts at {material_hu[0]:g}")
        materials = tuple(load_material(int(number)) for number in material_numbers)
    return CtCalibration(density_hu, densities, material_hu, materials, load_material(WATER_MATERIAL_NUMBER))


def validate_densities(hu: np.ndarray, density: np.ndarray, source: object, line_numbers: Sequence[int] = ()) -> None:
    """Raise an `InputError` that names `source` for a density table, sorted by HU, that no CT scanner can have."""

    def describe_row(index: int) -> str:
        line = f" on line {line_numbers[index]}" if line_numbers else ""
        return f"{density[index]:g} g/cm³ at {hu[index]:g} HU{line}"

    remedy = "Write HU in the first column and g/cm³ in the second."
    if hu[0] > _MAX_AIR_HU:
        raise InputError(f"{source}: the table must run from air, near −1000 HU, and starts at {hu[0]:g}. {remedy}")
    # Soft tissue lies near 1 + HU/1000 g/cm³, and bone between that and about a third of the slope.
    min_density = np.where(hu < 0, 0.75 + hu / 1000, 0.75 + hu.clip(max=_MAX_TISSUE_HU) / 4000).clip(0)
    max_density = np.where(hu <= _MAX_TISSUE_HU, 1.25 + hu.clip(-1000) / 1000, np.inf)
    is_impossible = (density < min_density) | (density > max_density)
    if is_impossible.any():
        raise InputError(
            f"{source}: {describe_row(int(is_impossible.argmax()))} is impossible. Correct that row. {remedy}"
        )
    water_density = np.interp(0, hu, density)
    if not 0.8 < water_density < 1.2:
        raise InputError(f"{source}: the density at 0 HU is {water_density:.3g} g/cm³, and must be near 1. {remedy}")
    is_decreasing = density < (1 - _MAX_DENSITY_DROP) * np.maximum.accumulate(density) - 0.002
    is_decreasing[-1] |= density[-1] < density[-2]  # The last slope is extrapolated.
    if is_decreasing.any():
        index = int(is_decreasing.argmax())
        peak_index = int(density[:index].argmax())
        raise InputError(
            f"{source}: the density falls from {describe_row(peak_index)} to {describe_row(index)}. "
            "Correct one of these rows, so that density rises with HU."
        )


def _read_table(path: Path) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Read two columns of numbers under any heading. Return the HU, the values and the line numbers, sorted by HU."""
    if not path.is_file():
        raise InputError(
            f"{path}: there is no such file. "
            f"Specify an MCsquare scanner directory, with {DENSITY_TABLE_NAME} and {MATERIAL_TABLE_NAME}."
        )
    line_numbers: dict[tuple[float, float], int] = {}
    hu_texts = []
    is_hu_last = False
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        location = f"{path}: line {number}"
        if _SPREADSHEET_ERROR.match(line):
            raise InputError(f"{location} starts with a spreadsheet error: {line.strip()!r}. Correct that line.")
        text = line.partition("#")[0].replace('"', "").replace("−", "-").strip("\t ,;|\xa0")
        is_hu_last |= not line_numbers and bool(_HU_LAST_HEADER.fullmatch(text))
        fields = _split_fields(text)
        try:
            hu_text, value_text = fields[::-1] if is_hu_last else fields
            row = (float(re.sub(r",(?!\d{3}$)", ".", hu_text)), float(value_text.replace(",", ".")))
        except ValueError:
            if text and (line_numbers or _ROW_START.match(text)):
                raise InputError(f"{location} is not an HU and one value: {text!r}. Correct that line.") from None
            continue
        if not np.isfinite(row).all():
            raise InputError(f"{location} holds a number that is not finite: {text!r}. Correct that line.")
        line_numbers[row] = number
        hu_texts.append(hu_text)
    _require_no_thousands_point(hu_texts, path)
    rows = sorted(line_numbers)
    table = np.array(rows).reshape(-1, 2)
    if len(table) < 2 or (np.diff(table[:, 0]) == 0).any():
        raise InputError(
            f"{path}: the table needs two or more rows of two numbers, each with its own HU. Correct the table."
        )
    return table[:, 0], table[:, 1], [line_numbers[row] for row in rows]


def _split_fields(text: str) -> list[str]:
    """Split a row into its numbers. A comma is a separator only in a row that has no other."""
    numbers = _LABEL_CELL.sub("", text)
    fields = re.split(r"[\s;|]+", numbers.replace(", ", " "))
    return re.split(",+", numbers) if len(fields) == 1 else fields


def _require_no_thousands_point(hu_texts: Sequence[str], path: Path) -> None:
    """Refuse an HU such as 1.200 in a column that also has whole numbers."""
    ambiguous_texts = [text for text in hu_texts if re.fullmatch(r"-?[1-9]\d?\.\d{3}", text)]
    if ambiguous_texts and any("." not in text for text in hu_texts):
        raise InputError(f"{path}: the HU {ambiguous_texts[0]} may have a point for its thousands. Remove the point.")
