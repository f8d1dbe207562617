"""Reading and validating an MCsquare beam data library (BDL), the text file that holds a beam model.

OpenTPS's reader depends on the locale's encoding, truncates a range shifter's ID at `=`, and validates nothing.
"""

import re
from pathlib import Path

import numpy as np
from opentps.core.data.plan import RangeShifter

from opentps_stfrue.errors import InputError, translate_read_errors
from opentps_stfrue.opentps_adapter.machine_conversion import (
    BDL_COLUMNS,
    create_beam_model,
    get_bdl_columns,
    to_range_shifter,
)
from opentps_stfrue.opentps_adapter.material_reader import load_material
from opentps_stfrue.runtime.text_files import read_text
from opentps_stfrue.treatment.beam_model import BINARY_RANGE_SHIFTER, BeamModel, RangeShifterSpec

_FORMAT_TITLES = ("upenn beam model (double gaussian)", "lookup table bdl format")
_SHIFTER_KEYS = ("RS_ID", "RS_type", "RS_material", "RS_density", "RS_WET")
_PMMA_MATERIAL_NUMBER = 64

type _NumberedLines = list[tuple[int, str]]
"""The line number and text of each line that is not blank or a comment."""


def create_range_shifter(name: str) -> RangeShifter:
    """Create OpenTPS's default range shifter with the ID `name`, for a plan that is converted without a beam model."""
    material = load_material(_PMMA_MATERIAL_NUMBER)
    return to_range_shifter(RangeShifterSpec("".join(name.split()), material, density_g_cc=1.0, wet_mm=40.0))


def read_beam_model(path: Path) -> BeamModel:
    """Parse the file at `path`. `validate_beam_model` checks its values."""
    text = read_text(path).replace("−", "-")
    remedy = "Specify a beam data library (BDL) in MCsquare's text format."
    with translate_read_errors(path, "an MCsquare beam model", remedy):
        if not any(title in " ".join(text.lower().split()) for title in _FORMAT_TITLES):
            raise ValueError('format not supported: there is no line "--UPenn beam model (double gaussian)--"')
        stripped_lines = map(_strip_line, text.splitlines())
        lines = [(number, line) for number, line in enumerate(stripped_lines, start=1) if line]
        nozzle_distance_mm = _parse_distance(lines, "Nozzle exit")
        source_axis_distances_mm = (_parse_distance(lines, "SMX"), _parse_distance(lines, "SMY"))
        return create_beam_model(
            _parse_table(lines), nozzle_distance_mm, source_axis_distances_mm, _parse_range_shifters(lines)
        )


def validate_beam_model(model: BeamModel, source: str) -> None:
    """Raise an `InputError` that names `source` for a value that no proton beam can have."""
    _validate_columns(get_bdl_columns(model), source)
    x_distance_mm, y_distance_mm = model.source_axis_distances_mm
    if not 10 <= model.nozzle_distance_mm < min(x_distance_mm, y_distance_mm) < np.inf:
        raise InputError(
            f"{source}: the nozzle distance is {model.nozzle_distance_mm:g} and the magnet distances are "
            f"{x_distance_mm:g} and {y_distance_mm:g}. Expected distances in mm, with the magnets upstream of the "
            "nozzle. Correct the beam model."
        )
    names = [shifter.name for shifter in model.range_shifters]
    for shifter in model.binary_range_shifters:
        if names.count(shifter.name) > 1:
            raise InputError(f'{source}: two range shifters have the ID "{shifter.name}". Make each RS_ID unique.')
        if not (0 < shifter.density_g_cc < 25 and 0 <= shifter.wet_mm < 1000):
            raise InputError(
                f'{source}: range shifter "{shifter.name}" has RS_density {shifter.density_g_cc:g} and RS_WET '
                f"{shifter.wet_mm:g}. Expected values in g/cm³ and mm. Correct the beam model."
            )


def _validate_columns(columns: dict[str, np.ndarray], source: str) -> None:
    energies_mev = columns["nominalEnergy"]
    if len(energies_mev) < 2:
        raise InputError(f"{source}: the beam model has {len(energies_mev)} energies. List two or more.")
    correlation_names = [name for name in columns if name.startswith("correlation")]
    rules = [
        *((name, np.isfinite(values), "a finite number") for name, values in columns.items()),
        ("nominalEnergy", np.diff(energies_mev, prepend=0) > 0, "higher than in the previous row"),
        ("meanEnergy", np.abs(columns["meanEnergy"] - energies_mev) < 0.5 * energies_mev, "near the nominal energy"),
        ("protonsMU", columns["protonsMU"] > 0, "positive"),
        ("weight1", columns["weight1"] + columns["weight2"] > 0, "positive if Weight2 is 0"),
        *((name, values >= 0, "0 or more") for name, values in columns.items() if name not in correlation_names),
        *((name, np.abs(columns[name]) <= 1, "from -1 to 1") for name in correlation_names),
    ]
    for name, is_valid, expected in rules:
        if not is_valid.all():
            row = is_valid.argmin()
            raise InputError(
                f"{source}: {name[0].upper()}{name[1:]} is {columns[name][row]:g} in the row of "
                f"{energies_mev[row]:g} MeV, and must be {expected}. Correct the beam model."
            )


def _strip_line(line: str) -> str:
    """Remove the comment, and the quotes and empty cells that a spreadsheet adds. An ID can contain `#`."""
    line = line.replace('"', "").strip()
    comment_pattern = r"\s#.*" if line.lower().startswith("rs_id") else "#.*"
    return re.sub(r"^[\s,;]+|[\s,;]+$", "", re.sub(comment_pattern, "", line))


def _parse_number(text: str, line_number: int) -> float:
    """Parse a number with a decimal point or an unambiguous decimal comma."""
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"line {line_number}: the comma in {text} can be a decimal or a thousands separator")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"line {line_number}: {text!r} is not a number") from None


def _parse_distance(lines: _NumberedLines, label: str) -> float:
    """Return the number on the line after the heading "`label` to Isocenter distance"."""
    heading_pattern = re.compile(rf"{label}\s+to\s+isocent", re.IGNORECASE)
    value_lines = [lines[index + 1] for index, (_, line) in enumerate(lines[:-1]) if heading_pattern.match(line)]
    if len(value_lines) != 1:
        raise ValueError(f'"{label} to Isocenter distance" occurs {len(value_lines)} times, not once')
    number, line = value_lines[0]
    return _parse_number(line.removesuffix("mm").strip(), number)


def _parse_table(lines: _NumberedLines) -> dict[str, np.ndarray]:
    """Return each of `BDL_COLUMNS`. They are identified by name if all names are standard, or else by position."""
    header_index = next((index for index, (_, line) in enumerate(lines) if "nominalenergy" in line.lower()), None)
    if header_index is None:
        raise ValueError("there is no table header with NominalEnergy")
    header = lines[header_index][1].lower()
    separator = r"[\s,]+" if "," in header else r"[\s;]+"
    rows = [_parse_row(line, number, separator) for number, line in lines[header_index + 1 :]]
    count_matches = (re.fullmatch(r"(\d+)[\s,;]+energies", line.lower()) for _, line in lines)
    announced_count = next((int(match[1]) for match in count_matches if match), 0)
    if announced_count > len(rows):
        raise ValueError(f"the file announces {announced_count} energies and lists {len(rows)}")
    table = np.array(rows).reshape(-1, len(BDL_COLUMNS))
    header_names = re.split(separator, header)
    standard_names = [name.lower() for name in BDL_COLUMNS]
    if sorted(header_names) == sorted(standard_names):
        table = table[:, [header_names.index(name) for name in standard_names]]
    return dict(zip(BDL_COLUMNS, table.T, strict=True))


def _parse_row(line: str, line_number: int, separator: str) -> list[float]:
    fields = re.split(separator, line)
    if len(fields) != len(BDL_COLUMNS):
        raise ValueError(f"line {line_number} has {len(fields)} values, not {len(BDL_COLUMNS)}")
    has_decimal_comma = any(re.search(r",(?!\d{3}$)|^-?0,", field) for field in fields)
    if has_decimal_comma:  # One unambiguous field decides it for the whole row.
        fields = [field.replace(",", ".") for field in fields]
    return [_parse_number(field, line_number) for field in fields]


def _parse_range_shifters(lines: _NumberedLines) -> list[RangeShifterSpec]:
    keys = {key.lower(): key for key in _SHIFTER_KEYS}
    blocks: list[dict[str, tuple[str, int]]] = []
    for number, line in lines:
        name, _, value = line.partition("=")
        key = keys.get(name.strip().lower())
        if line.lower().startswith("range shifter parameters"):
            blocks.append({})
        elif key:
            if not blocks or key in blocks[-1]:
                raise ValueError(f'line {number}: {key} needs its own "Range Shifter parameters" heading')
            blocks[-1][key] = (value.strip(), number)
    return [_parse_range_shifter(block) for block in blocks if block]


def _parse_range_shifter(block: dict[str, tuple[str, int]]) -> RangeShifterSpec:
    """Parse one block, which holds the text and the line number of each of `_SHIFTER_KEYS`. RS_type is optional."""
    for key in _SHIFTER_KEYS:
        if key not in block and key != "RS_type":
            raise ValueError(f"a range shifter has no {key}")
    material_number, density_g_cc, wet_mm = (_parse_number(*block[key]) for key in _SHIFTER_KEYS[2:])
    return RangeShifterSpec(
        name="".join(block["RS_ID"][0].split()),
        material=load_material(material_number),
        density_g_cc=density_g_cc,
        wet_mm=wet_mm,
        shifter_type=block["RS_type"][0].lower() if "RS_type" in block else BINARY_RANGE_SHIFTER,
    )
