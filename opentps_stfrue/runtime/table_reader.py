"""Reading the rows of a table that a user saved as delimited text or as an Excel workbook."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opentps_stfrue.errors import translate_read_errors
from opentps_stfrue.runtime.text_files import read_text

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls")
_DELIMITERS = "\t;|,"

type HeaderPredicate = Callable[[Sequence[str]], bool]
"""Returns whether the cells of a row are column names. A table may have several header rows, or none."""


@dataclass(frozen=True)
class TableRow:
    """A nonempty row of a table that is not a header."""

    location: str
    """The file and the line or row number, for error messages."""
    cells: tuple[str, ...]
    """Without surrounding whitespace. A line of text that has no header above it is one cell."""
    header: tuple[str, ...] = ()
    """The cells of the nearest header above this row, if there is one."""
    delimiter: str | None = None
    """The character that separates the cells, or None if the line was not split."""
    numeric_indices: frozenset[int] = frozenset()
    """The cells that a workbook stores as numbers. Their display format, such as a percentage, is unknown."""


def read_sheets(path: Path, is_header: HeaderPredicate) -> dict[str, list[TableRow]]:
    """Return the nonempty rows other than headers, by the name of each visible sheet. A text file is one sheet."""
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        return _read_workbook(path, is_header)
    return {"": read_text_rows(path, is_header)}


def read_text_rows(path: Path, is_header: HeaderPredicate) -> list[TableRow]:
    """Return the nonempty rows other than headers. Each header determines the delimiter of the rows below it."""
    lines = read_text(path).split("\n")
    rows = []
    header: tuple[str, ...] = ()
    delimiter = None
    index = 0
    while index < len(lines):
        location = f"{path}, line {index + 1}"
        with translate_read_errors(location, "CSV", "Close each quotation mark at the end of its cell."):
            header_delimiter = _detect_header(lines, index, is_header)
            delimiter = header_delimiter or delimiter
            if delimiter:
                cells, line_count = _split_record(lines, index, delimiter)
                if line_count > 1:  # A stray quotation mark must not make the next rows part of one cell.
                    next(csv.reader(lines[index:], delimiter=delimiter, skipinitialspace=True, strict=True))
            else:
                cells = (lines[index].strip(),)
                line_count = 1
        if header_delimiter:
            header = cells
        elif any(cells):
            rows.append(TableRow(location, cells, header, delimiter))
        index += line_count
    return rows


def _detect_header(lines: Sequence[str], index: int, is_header: HeaderPredicate) -> str | None:
    """Return the delimiter with which `lines[index]` starts a header, or None."""
    return next((delimiter for delimiter in _DELIMITERS if is_header(_split_record(lines, index, delimiter)[0])), None)


def _split_record(lines: Sequence[str], index: int, delimiter: str) -> tuple[tuple[str, ...], int]:
    """Return the cells of the record at `lines[index]` and its line count: a quoted cell can hold line breaks."""
    remaining_lines = (f"{lines[line_index]}\n" for line_index in range(index, len(lines)))
    reader = csv.reader(remaining_lines, delimiter=delimiter, skipinitialspace=True)
    return tuple(cell.strip() for cell in next(reader)), reader.line_num


def _read_workbook(path: Path, is_header: HeaderPredicate) -> dict[str, list[TableRow]]:
    import python_calamine as calamine  # A training server reads only text tables.

    sheets = {}
    with (
        translate_read_errors(path, "an Excel workbook", "Save it again without a password, or save it as CSV."),
        calamine.CalamineWorkbook.from_path(path) as workbook,
    ):
        for metadata in workbook.sheets_metadata:
            is_worksheet = metadata.typ == calamine.SheetTypeEnum.WorkSheet
            if not is_worksheet or metadata.visible != calamine.SheetVisibleEnum.Visible:
                continue
            sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=True)
            values: list[list[object]] = [
                [cell.value if isinstance(cell, calamine.CellError) else cell for cell in row]
                for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)
            ]
            for (top, left), (bottom, _) in sheet.merged_cell_ranges:  # A merged cell applies to all of its rows.
                for row in values[top + 1 : bottom + 1]:
                    row[left : left + 1] = values[top][left : left + 1]
            sheets[metadata.name] = list(_convert_rows(values, f'{path}, sheet "{metadata.name}"', is_header))
    return sheets


def _convert_rows(values: Iterable[Sequence[object]], source: str, is_header: HeaderPredicate) -> Iterator[TableRow]:
    header: tuple[str, ...] = ()
    for row_number, row in enumerate(values, start=1):
        numeric_indices = frozenset(index for index, value in enumerate(row) if type(value) in (int, float))
        cells = tuple(
            f"{value:.15g}" if index in numeric_indices else str(value).strip() for index, value in enumerate(row)
        )
        if is_header(cells):
            header = cells
        elif any(cells):
            yield TableRow(f"{source}, row {row_number}", cells, header, numeric_indices=numeric_indices)
