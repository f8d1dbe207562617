"""Reading clinical goals from typed lines, a CSV table or an Excel workbook.

Each row becomes one statement: a goal, a prescription or a fraction count. A row that is none of these is refused,
except for comments and for titles above the first goal, because a skipped goal would go unnoticed.
"""

from collections.abc import Iterator
from pathlib import Path

from opentps_stfrue.analysis.goals.model import DEFAULT_PRESCRIPTION_KEY, GoalFile, ParsedGoal, create_goal_syntax_error
from opentps_stfrue.analysis.goals.syntax import (
    FRACTION_COUNT_REGEX,
    GOAL_REGEX,
    NON_TITLE_REGEX,
    PRESCRIPTION_REGEX,
    normalize_text,
    parse_goal,
    parse_prescription_gy,
)
from opentps_stfrue.analysis.goals.table import MAX_ROW_LENGTH, convert_row, is_comment, is_header
from opentps_stfrue.errors import InputError, translate_read_errors
from opentps_stfrue.runtime.table_reader import TableRow, read_sheets

_MAX_FILE_BYTES = 1_000_000


def read_goals(path: Path) -> GoalFile:
    """Parse a goal file. `GoalFile.resolve_goals` resolves its structure names and percentages for one plan."""
    goals: list[ParsedGoal] = []
    prescriptions: dict[str, tuple[float, str]] = {}
    titles: dict[str, str] = {}
    course_fraction_counts: dict[int, str] = {}
    prescription_fraction_counts: dict[int, str] = {}
    for row, statement in _read_statements(path):
        location = row.location
        if match := GOAL_REGEX.fullmatch(statement):
            goals.append(parse_goal(match, location))
        elif match := PRESCRIPTION_REGEX.fullmatch(statement):
            dose_gy = parse_prescription_gy(match, location)
            structure_key = (match["name"] or DEFAULT_PRESCRIPTION_KEY).casefold()
            first_dose_gy, _ = prescriptions.setdefault(structure_key, (dose_gy, location))
            if first_dose_gy != dose_gy:
                raise InputError(
                    f"{location}: the prescription is {dose_gy:g} Gy, but an earlier line states {first_dose_gy:g} Gy. "
                    "Name the structure of each prescription."
                )
            if match["count"]:
                prescription_fraction_counts[int(match["count"])] = location
        elif match := FRACTION_COUNT_REGEX.fullmatch(statement):
            course_fraction_counts[int(match[1] or match[2])] = location
        elif not goals and _can_be_title(row, statement):
            titles[location] = statement
        else:
            raise create_goal_syntax_error(location, statement)
    if not goals:
        if titles:
            raise create_goal_syntax_error(*titles.popitem())
        raise create_goal_syntax_error(str(path), path.name, "contains no goal")
    fraction_count = _get_single_fraction_count(course_fraction_counts or prescription_fraction_counts)
    return GoalFile(str(path), tuple(goals), prescriptions, titles, fraction_count)


def _can_be_title(row: TableRow, statement: str) -> bool:
    is_table_data = row.header and sum(map(bool, row.cells)) > 1
    return not (is_table_data or NON_TITLE_REGEX.search(statement))


def _get_single_fraction_count(locations_by_count: dict[int, str]) -> int | None:
    """Return the fraction count that the file states, or None. Several different counts are an error."""
    counts = list(locations_by_count)
    if len(counts) > 1:
        raise InputError(
            f"{locations_by_count[counts[-1]]}: the fraction count is {counts[-1]}, but an earlier line states "
            f'{counts[0]}. State the count of the whole course once, as in "Fractions, 35".'
        )
    return counts[0] if counts else None


def _read_statements(path: Path) -> Iterator[tuple[TableRow, str]]:
    with translate_read_errors(path, "goals", "Specify a text, CSV or Excel file."):
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path}: the file is over {_MAX_FILE_BYTES:,} bytes. Specify one plan's goals.")
    for row in _select_sheet(read_sheets(path, is_header), path):
        if not is_comment(row) and (statement := convert_row(row)):
            yield row, statement


def _select_sheet(sheets: dict[str, list[TableRow]], path: Path) -> list[TableRow]:
    """Return the rows of the only sheet that has statements. Sheets of notes are skipped."""
    names = [name for name, rows in sheets.items() if any(map(_resembles_statement, rows))]
    if len(names) > 1:
        raise InputError(
            f'{path}: the sheets "{names[0]}" and "{names[1]}" both contain goals, prescriptions or fraction counts. '
            "Put the plan's goals in one sheet, and hide or delete the other sheets."
        )
    return sheets[names[0]] if names else next(iter(sheets.values()), [])


def _resembles_statement(row: TableRow) -> bool:
    text = normalize_text(" ".join(row.cells))[:MAX_ROW_LENGTH]
    return bool(
        row.header
        or {"<", ">"} & set(text)
        or PRESCRIPTION_REGEX.fullmatch(text)
        or FRACTION_COUNT_REGEX.fullmatch(text)
    )
