"""Conversion of a row of a goal table to a statement, such as "CTV; D95; >=; 57 Gy", which `goals.syntax` parses.

The heading of each column determines the column's role. A cell that could change the meaning of a goal is never
ignored: if its role is unknown, the row is refused.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import lru_cache
from itertools import chain, pairwise, repeat

from opentps_stfrue.analysis.goals.model import create_goal_syntax_error
from opentps_stfrue.analysis.goals.syntax import (
    GOAL_REGEX,
    NON_TITLE_REGEX,
    NUMBER_PATTERN,
    UNIT_PATTERN,
    WORST_CASE_PATTERN,
    normalize_text,
)
from opentps_stfrue.errors import InputError
from opentps_stfrue.runtime.table_reader import TableRow

MAX_ROW_LENGTH = 1000


class _ColumnRole(IntEnum):
    """What a column contains. The roles up to `UNKNOWN` are in the order of the parts of a statement."""

    STRUCTURE = auto()
    METRIC = auto()
    OPERATOR = auto()
    LIMIT = auto()
    UNIT = auto()
    PRESCRIPTION = auto()
    UNKNOWN = auto()
    COMMENT = auto()
    IGNORED = auto()


_HEADING_PATTERNS = (
    (_ColumnRole.IGNORED, r"#|n[or°º]\.?|number|index|row|id|unnamed: \d+|% outside grid|(?:achieved|actual)(?: \w+)?"),
    (_ColumnRole.IGNORED, r"(?:plan|planned|current|result) value"),
    (_ColumnRole.STRUCTURE, r"(?:\w+ )?(?:structure|roi(?:/poi)?|organ|name)s?(?: ?(?:name|id))?"),
    (_ColumnRole.METRIC, r"(?:\w+ )?(?:goal|metric|constraint|objective|criterion)s?(?: name)?"),
    (_ColumnRole.OPERATOR, r"(?:\w+ )?(?:operator|relation|comparison)s?"),
    (_ColumnRole.LIMIT, r"(?:\w+ )?(?:limit|value|threshold)s?"),
    (_ColumnRole.UNIT, r"(?:\w+ )?units?"),
    (_ColumnRole.PRESCRIPTION, r"(?:\w+ )?prescriptions?(?: dose)?|prescribed dose|rx"),
    (_ColumnRole.COMMENT, r"(?:\w+ )?(?:comment|note|remark|source)s?(?: name)?"),
    (_ColumnRole.IGNORED, r"(?:\w+ )?priority|result"),
)
_HEADING_WITH_UNIT_REGEX = re.compile(
    rf"(?P<name>.+?)(?: ?[\[(/] ?| in |,? )(?:in )?(?P<unit>{UNIT_PATTERN}) ?[\])]?", re.IGNORECASE
)
_SPREADSHEET_ERROR_REGEX = re.compile(r"#(?:N/[A-Z]\b|NV\b|[^\s\d#a-z][^\s,;a-z]+[!?])")
"""Excel translates these, as in #REF!, #BEZUG! and #¡REF!."""
_QUALIFIER_REGEX = re.compile(rf"{WORST_CASE_PATTERN}|eqd|bed|fraction|fx|daily|physical")
"""Matches the start of a heading that changes the meaning of the goals below it."""
_MAX_STORED_PERCENTAGE = 2.0
"""A cell that displays 95% stores 0.95. No limit exceeds 200%."""


@dataclass(frozen=True)
class _Column:
    """A column's heading in lower case, its role, and the unit that the heading states."""

    heading: str
    role: _ColumnRole
    unit: str = ""


def is_header(cells: Sequence[str]) -> bool:
    """Return whether `cells` are the headings of a structure column and a goal column, among any others."""
    if not cells or re.match("#.", cells[0]):
        return False
    return {_ColumnRole.STRUCTURE, _ColumnRole.METRIC} <= {_parse_heading(cell).role for cell in cells}


def is_comment(row: TableRow) -> bool:
    """Return whether `row` starts with `#` and is not data, such as the priority `#1` or the error `#REF!`."""
    text = _join_cells(row.cells)
    if not text.startswith("#") or _SPREADSHEET_ERROR_REGEX.match(text):
        return False
    if row.header:
        return not re.search(r"^#\d|[<>]|;.*\d", text)
    return not re.match(r"#\d.*[<>]", text)


def convert_row(row: TableRow) -> str:
    """Return the statement in `row`, or an empty string if the row contains none."""
    if sum(map(len, row.cells)) > MAX_ROW_LENGTH:
        raise create_goal_syntax_error(row.location, " ".join(row.cells), f"is longer than {MAX_ROW_LENGTH} characters")
    statement = _convert_table_row(row) if row.header else _join_cells(row.cells)
    if error := _SPREADSHEET_ERROR_REGEX.search(statement):
        raise InputError(
            f"{row.location}: a cell contains the spreadsheet error {error[0]}. Correct the cell, or delete the row."
        )
    _require_unambiguous_percentage(row, statement)
    return statement if statement.strip(" \t;|:=_`-") else ""


def _convert_table_row(row: TableRow) -> str:
    """Join the cells of a row under a header, in the order of their roles, without comments and ignored cells."""
    _require_plain_headings(row)
    columns = chain(_parse_header(row.header), repeat(_Column("", _ColumnRole.UNKNOWN)))
    cells = list(zip(columns, map(normalize_text, row.cells), strict=False))
    if not row.header[0] and row.cells[0].isdecimal():  # pandas and R write their row index without a heading.
        cells[0] = (_Column("", _ColumnRole.IGNORED), row.cells[0])
    _require_unsplit_decimals(row, cells)
    parts = sorted(
        ((_get_cell_role(column, cell), _format_cell(column, cell)) for column, cell in cells if cell),
        key=lambda part: part[0],
    )
    roles = {role for role, _ in parts}
    if roles.isdisjoint({_ColumnRole.METRIC, _ColumnRole.OPERATOR, _ColumnRole.LIMIT}):
        # The row is no goal, but it can state a prescription or a fraction count in any column.
        text = _join_cells(row.cells)
        is_blank = roles <= {_ColumnRole.COMMENT, _ColumnRole.IGNORED} and not re.search("(?i)fractions|fx", text)
        return "" if is_blank and not NON_TITLE_REGEX.search(text) else text
    statement = _join_cells(text for role, text in parts if role <= _ColumnRole.UNKNOWN)
    if _ColumnRole.STRUCTURE not in roles and re.search("[<>]", statement) and not GOAL_REGEX.fullmatch(statement):
        raise InputError(
            f'{row.location}: the structure cell of "{statement}" is empty. Name the structure in each row.'
        )
    known_columns_statement = _join_cells(text for role, text in parts if role < _ColumnRole.UNKNOWN)
    if not GOAL_REGEX.fullmatch(statement) and GOAL_REGEX.fullmatch(known_columns_statement):
        index = next(
            index
            for index, (column, cell) in enumerate(cells)
            if cell and _get_cell_role(column, cell) == _ColumnRole.UNKNOWN
        )
        raise InputError(
            f'{row.location}: column {index + 1} is unknown, and its value "{cells[index][1]}" could change the goal. '
            "Rename the column to Comment, or delete the column."
        )
    return statement


def _join_cells(cells: Iterable[str]) -> str:
    return normalize_text("; ".join(filter(None, cells)))


@lru_cache
def _parse_header(header: tuple[str, ...]) -> tuple[_Column, ...]:
    columns = [_parse_heading(heading) for heading in header]
    headings = {column.heading for column in columns}
    for index, column in enumerate(columns):
        if column.heading == "value" and "result" in headings:  # In an evaluated table, this is the achieved value.
            columns[index] = _Column(column.heading, _ColumnRole.IGNORED)
        elif column.heading in ("value", "dose", "volume") and "limit" in headings:
            # The cell must not be read as the limit of a row whose limit is blank.
            columns[index] = _Column(column.heading, _ColumnRole.UNKNOWN)
    return tuple(columns)


def _parse_heading(cell: str) -> _Column:
    heading = " ".join(normalize_text(cell).replace("_", " ").rstrip(":*").split())
    match = _HEADING_WITH_UNIT_REGEX.fullmatch(heading)
    name = (match["name"] if match else heading).lower()
    unit = match["unit"] if match else ""
    if unit and name in ("dose", "volume"):
        return _Column(name, _ColumnRole.LIMIT, unit)
    role = next((role for role, pattern in _HEADING_PATTERNS if re.fullmatch(pattern, name)), _ColumnRole.UNKNOWN)
    return _Column(name, role, unit)


def _get_cell_role(column: _Column, cell: str) -> _ColumnRole:
    """Return the role of `column`, unless the text of `cell` overrides it, as "worst case" in a comment does."""
    if column.role > _ColumnRole.UNKNOWN and re.search(WORST_CASE_PATTERN, cell, re.IGNORECASE):
        return _ColumnRole.UNKNOWN
    if column.heading == "dose" and cell.lower().startswith("plan dose"):  # RayStation names the evaluated dose.
        return _ColumnRole.IGNORED
    return column.role


def _format_cell(column: _Column, cell: str) -> str:
    """Add the heading's unit to a limit or prescription that has none, and the keyword to a prescription."""
    if column.unit and re.fullmatch(rf"(?:.*[<>]=? ?)?{NUMBER_PATTERN}(?:e[+-]\d\d?)?", cell, re.IGNORECASE):
        cell = f"{cell} {column.unit}"
    return f"of {cell}" if column.role == _ColumnRole.PRESCRIPTION else cell


def _require_plain_headings(row: TableRow) -> None:
    """Refuse a value under a heading such as "Robust limit", which would be read as a nominal goal in total dose."""
    for column, cell in zip(_parse_header(row.header), row.cells, strict=False):
        if cell and column.role in (_ColumnRole.METRIC, _ColumnRole.LIMIT) and _QUALIFIER_REGEX.match(column.heading):
            raise InputError(
                f'{row.location}: the heading "{column.heading}" changes the meaning of its goals. Rename the column, '
                'state each dose in Gy(RBE) over all fractions, and add "worst-case" to each robust goal.'
            )


def _require_unsplit_decimals(row: TableRow, cells: Sequence[tuple[_Column, str]]) -> None:
    """Refuse a limit such as 57,5 in a comma-separated row, whose decimals would be ignored as the next cell."""
    for (column, cell), (next_column, next_cell) in pairwise(cells):
        is_limit = column.role in (_ColumnRole.METRIC, _ColumnRole.LIMIT) and re.search(r"(?:^|[<>= ])\d+$", cell)
        is_surplus = len(row.cells) > len(row.header) or next_column.role == _ColumnRole.COMMENT
        if row.delimiter == "," and is_limit and next_cell.isdecimal() and is_surplus:
            raise InputError(
                f'{row.location}: "{cell},{next_cell}" could be one number or two cells. Use a decimal point.'
            )


def _require_unambiguous_percentage(row: TableRow, statement: str) -> None:
    """Refuse a limit in % that a workbook stores as a small number, since its display format is unknown."""
    columns = _parse_header(row.header) if row.header else None
    has_numeric_limit = any(not columns or columns[index].role == _ColumnRole.LIMIT for index in row.numeric_indices)
    match = GOAL_REGEX.fullmatch(statement)
    if not has_numeric_limit or not match or "%" not in (match["unit"], match["metric_unit"]):
        return
    limit = float(match["limit"].replace(",", "."))
    if 0 < limit <= _MAX_STORED_PERCENTAGE:
        raise InputError(
            f"{row.location}: the limit {limit:g} could be {limit:g}% or, in a cell that is formatted as a percentage, "
            f"{100 * limit:g}%. Enter the limit as text, or save the sheet as CSV."
        )
