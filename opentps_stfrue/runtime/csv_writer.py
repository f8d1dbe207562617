"""Writing CSV files whose text cells a spreadsheet program cannot mistake for formulas."""

import csv
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def write_csv_records(path: Path, records: Sequence[Mapping[str, object]]) -> None:
    """Write one row per record and one column per key. The cell of a key that a record lacks is empty."""
    column_names = list(dict.fromkeys(key for record in records for key in record))
    rows = ([record.get(name, "") for name in column_names] for record in records)
    write_csv(path, ",".join(column_names), rows)


def write_csv(path: Path, header: str, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows` as UTF-8 below `header`, which holds the column names separated by commas.

    A float has five decimals, and NaN is an empty cell. Any other value that starts like a formula is prefixed with an
    apostrophe.
    """
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(header.split(","))
        writer.writerows(map(_format_cell, row) for row in rows)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.5f}"
    text = str(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text
