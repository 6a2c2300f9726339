"""Parsing of a user's design table from a CSV or xlsx file."""

import math
import re
from collections.abc import Callable
from itertools import dropwhile, zip_longest
from pathlib import Path
from typing import Any

from ...bridge.errors import TurnlinkError
from ...bridge.tables.table_file import (
    NUMBER_PATTERN,
    NumberedRow,
    get_summary_label,
    is_number,
    normalize_number,
    parse_column,
    read_table_file,
)
from . import MAX_CASES

_CELL_ERROR_PATTERN = re.compile(r"#(N/A|[A-Z][A-Z/0_]+[!?])|Err:\d{3}")


def read_design(path: Path) -> dict[str, list[Any]]:
    """Read the design table at `path`, and return its columns by header name.

    A column contains either numbers or strings.

    Raises:
        TurnlinkError: If the file is too large or malformed, or a cell is empty, ambiguous or of the wrong type.
    """
    return _parse_columns(*read_table_file(path, "design"))


def split_text_column(columns: dict[str, list[Any]], is_factor: Callable[[str], bool]) -> dict[str, list[Any]]:
    """Split a single column at spaces if `is_factor` holds for each word of its header. Otherwise return `columns`.

    `read_design` cannot distinguish a space-separated table without numbers from one column of phrases.
    """
    names = next(iter(columns)).split() if len(columns) == 1 else []
    if not len(set(names)) == len(names) > 1 or not all(map(is_factor, names)):
        return columns
    rows = [str(value).split() for value in next(iter(columns.values()))]
    if any(len(row) != len(names) for row in rows):
        return columns
    return {name: [row[column_index] for row in rows] for column_index, name in enumerate(names)}


def _is_summary_row(rows: list[NumberedRow], error_prefix: str) -> bool:
    """Return whether the last of `rows`, which exclude the header, is a labelled total or mean of the others.

    Raises:
        TurnlinkError: If it is such a summary, but could also be a case.
    """
    row_number, cells = rows[-1]
    if not (label := get_summary_label(cells)):
        return False
    other_rows = [row for _, row in rows if not get_summary_label(row)]
    columns = list(zip_longest(cells, *other_rows, fillvalue=""))
    if not other_rows:
        return False
    if all(not cell or is_number(cell) for cell in columns[cells.index(label)][1:]):
        return True  # the label cannot be a value of its column
    numeric_columns = [column for column in columns if all(map(is_number, column))]
    is_mean = label.lower().startswith(("average", "mean"))
    if not numeric_columns or not all(_is_aggregate(cell, others, is_mean) for cell, *others in numeric_columns):
        return False
    if any(not cell and any(others) for cell, *others in columns):
        return True  # a case has no empty cell
    if is_mean and all(len(set(column)) == 1 for column in numeric_columns):
        return False  # a constant equals its mean
    raise TurnlinkError(
        f"{error_prefix} {row_number}: the row {label!r} summarizes the rows above it; "
        "delete it, or move it to the top if it is a case"
    )


def _is_aggregate(cell: str, column: list[str], is_mean: bool) -> bool:
    """Return whether `cell` is the sum of `column`, or its mean if `is_mean`, up to the rounding of `cell`."""
    actual, *values = (float(normalize_number(text)) for text in (cell, *column))
    expected = sum(values) / (len(values) if is_mean else 1)
    decimal_count = len(normalize_number(cell).partition(".")[2])
    return math.isclose(actual, expected, abs_tol=0.5 * 10.0**-decimal_count)


def _parse_columns(rows: list[NumberedRow], decimal_separator: str, error_prefix: str) -> dict[str, list[Any]]:
    """Convert `rows` to columns by header name.

    `decimal_separator` is assumed where the cells do not determine it. `error_prefix` precedes the row number in error
    messages.
    """
    for row_number, row in rows:
        if error := next(filter(_CELL_ERROR_PATTERN.fullmatch, row), None):
            raise TurnlinkError(f"{error_prefix} {row_number}: a cell contains the error {error}")
    rows = _drop_title_rows(list(dropwhile(lambda row: row[1][0].startswith("#"), rows)))
    while len(rows) > 1 and _is_summary_row(rows[1:], error_prefix):
        rows.pop()
    if not 1 < len(rows) <= MAX_CASES + 1:
        location = f"{error_prefix} {rows[-1][0] if rows else 1}"
        raise TurnlinkError(f"{location}: expected a row of factor names and 1 to {MAX_CASES:,} rows of cases")
    (header_row_number, header), *body = rows
    if any(map(NUMBER_PATTERN.fullmatch, header)):
        raise TurnlinkError(
            f"{error_prefix} {header_row_number}: expected a row of factor names, not {', '.join(header)}"
        )
    columns: dict[str, list[Any]] = {}
    for column_index in sorted({column_index for _, row in rows for column_index, cell in enumerate(row) if cell}):
        name = header[column_index] if column_index < len(header) else ""
        cells = [(row_number, row[column_index] if column_index < len(row) else "") for row_number, row in body]
        if not name:
            row_number, cell = next(numbered_cell for numbered_cell in cells if numbered_cell[1])
            raise TurnlinkError(
                f"{error_prefix} {row_number}: {cell!r} is in column {column_index + 1}, which has no header"
            )
        if name.lower() in map(str.lower, columns):
            raise TurnlinkError(f"{error_prefix} {header_row_number}: duplicate column {name!r}")
        columns[name] = parse_column(name, cells, decimal_separator, error_prefix)
    return columns


def _drop_title_rows(rows: list[NumberedRow]) -> list[NumberedRow]:
    """Drop the rows above the header: single cells above a wider table, or extra text above a numeric column."""
    cell_counts = [sum(map(bool, cells)) for _, cells in rows]
    last_case = next((cells for _, cells in reversed(rows) if not get_summary_label(cells)), [])
    if sum(map(bool, last_case)) > 1:
        return rows[next(index for index, cell_count in enumerate(cell_counts) if cell_count > 1) :]
    for index, (_, cells) in enumerate(rows):
        if is_number("".join(cells)):
            header_index = max(index - 1, 0)
            return rows[header_index:] if cell_counts[header_index] == cell_counts[0] == 1 else rows
    return rows
