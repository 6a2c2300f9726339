"""Reading of the rows of a CSV or xlsx file, and parsing of their cells."""

import codecs
import csv
import math
import re
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import TurnlinkError

MAX_BYTES = 64 << 20

NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_THOUSANDS_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# A number whose thousands separator cannot be a decimal separator. The one group that matches is that separator.
_GROUPED_NUMBER_PATTERN = re.compile(
    r"[+-]?[1-9]\d{0,2}(?:"
    r"(?:(,)\d{3})+(?:\.\d+|,\d{3})"  # 2,500.5 or 1,000,000
    r"|(?:(\.)\d{3})+,\d+"  # 2.500,5
    r"|(?:([\xa0\u202f])\d{3})+(?:[.,]\d+)?)"  # with no-break spaces
)
_INTEGER_PATTERN = re.compile(r"[+-]?\d{1,18}")  # exact as int64, but not always as float64
_COMMENT_PATTERN = re.compile(r"#+ |#$")
_SUMMARY_LABEL_PATTERN = re.compile(r"((grand |sub-?)?totals?|sum|average|mean) ?:?", re.IGNORECASE)

NumberedRow = tuple[int, list[str]]


class TableFile(NamedTuple):
    """The text of a table's cells.

    Attributes:
        rows: The row number and cells of each non-empty row, including any above the header.
        decimal_separator: The separator to assume where the cells do not determine it.
        error_prefix: The text that precedes a row number in error messages.
    """

    rows: list[NumberedRow]
    decimal_separator: str
    error_prefix: str


def read_table_file(path: Path, sheet_name: str) -> TableFile:
    """Read the CSV or xlsx file at `path`. `sheet_name` selects the sheet if several contain data."""
    if path.stat().st_size > MAX_BYTES:
        raise TurnlinkError(f"{path}: the file is too large; a table may have at most {MAX_BYTES >> 20} MB")
    if path.suffix.lower() in (".xls", ".xlsb", ".ods", ".numbers"):
        raise TurnlinkError(
            f"{path}: the format {path.suffix} is not supported; save this file as xlsx or as 'CSV UTF-8'"
        )
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        from .workbook import read_rows

        return TableFile(read_rows(path, MAX_BYTES, sheet_name), ".", f"{path}, row")
    try:
        with path.open("rb") as file:
            is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        lines = path.read_text(encoding="utf-16" if is_utf16 else "utf-8-sig").split("\n")
        lines = ["" if _COMMENT_PATTERN.match(line) else line for line in lines]
        delimiter = _detect_delimiter(lines)
        rows = _split_lines(lines, delimiter)
        is_single_column = all(len(cells) == 1 for _, cells in rows)
        if is_single_column and (space_separated_rows := _find_space_separated_table(lines)):
            rows, delimiter = space_separated_rows, " "
    except (UnicodeError, csv.Error) as error:
        raise TurnlinkError(f"{path}: cannot be parsed; save this file as 'CSV UTF-8' ({error})") from None
    return TableFile(rows, "," if delimiter == ";" else ".", f"{path}, line")


def _split_lines(lines: list[str], delimiter: str) -> list[NumberedRow]:
    """Return the line number and cells of each non-empty row."""
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    return [row for row in rows if any(row[1])]


def _detect_delimiter(lines: list[str]) -> str:
    """Return the delimiter of the last line. A comma may be a decimal separator, so the header must have one."""
    non_empty_lines = [line for line in lines if line.strip(" \t,;|\r")] or [""]
    for delimiter in "\t;|":
        if delimiter in non_empty_lines[-1]:
            return delimiter
    text_lines = [line for line in non_empty_lines if re.search(r"[^\W\d_eE]", line)] or non_empty_lines
    return "," if "," in text_lines[-1] else ";"


def _find_space_separated_table(lines: list[str]) -> list[NumberedRow] | None:
    """Return the rows from the header on, or None if `lines` are not space-separated.

    The header is the first row without numbers that is as wide as the last row, and precedes a row with a number.
    """
    rows = _split_lines([re.sub(r"\s", " ", line).strip() for line in lines], " ")
    for row_index, ((_, header), (_, cells)) in enumerate(pairwise(rows)):
        if len(header) == len(rows[-1][1]) > 1 and not any(map(is_number, header)) and any(map(is_number, cells)):
            return rows[row_index:]
    return None


def _normalize_sign_and_grouping(cell: str) -> str:
    """Return `cell` with an ASCII minus sign, and without unambiguous thousands separators."""
    text = cell.replace("\N{MINUS SIGN}", "-")
    match = _GROUPED_NUMBER_PATTERN.fullmatch(text)
    return text.replace("".join(match.groups("")), "") if match else text


def normalize_number(cell: str) -> str:
    return _normalize_sign_and_grouping(cell).replace(",", ".")


def is_number(cell: str) -> bool:
    return bool(NUMBER_PATTERN.fullmatch(cell) or NUMBER_PATTERN.fullmatch(normalize_number(cell)))


def get_summary_label(cells: list[str]) -> str | None:
    """Return the first non-empty cell if it is a label such as "Total"."""
    label = next(filter(None, cells))
    return label if _SUMMARY_LABEL_PATTERN.fullmatch(label) else None


def parse_column(name: str, cells: list[tuple[int, str]], decimal_separator: str, error_prefix: str) -> list[Any]:
    """Parse `cells`, given as (row number, text), as all integers, all floats or all strings."""

    def build_error(row_number: int, reason: str) -> TurnlinkError:
        return TurnlinkError(f"{error_prefix} {row_number}, column {name}: {reason}")

    for row_number, cell in cells:
        if not cell:
            raise build_error(row_number, "the cell is empty, or is merged with another")
    texts = [cell for _, cell in cells]
    if not all(map(NUMBER_PATTERN.fullmatch, texts)):
        if not any(is_numeric := list(map(is_number, texts))):
            return texts
        if not all(is_numeric):
            row_number, cell = cells[is_numeric.index(False)]
            raise build_error(row_number, f"{cell!r} is not a number, but other cells of the column are")
        texts = list(map(_normalize_sign_and_grouping, texts))
    if all(map(_INTEGER_PATTERN.fullmatch, texts)):
        return list(map(int, texts))
    # In 1,500 or 1.500 the separator may group thousands, unless another cell shows that it is decimal.
    decimal_separators = {
        separator
        for separator in ".,"
        if any(separator in text and not _THOUSANDS_PATTERN.fullmatch(text) for text in texts)
    } or {decimal_separator}
    values = [float(text.replace(",", ".")) for text in texts]
    for (row_number, cell), text, value in zip(cells, texts, values, strict=True):
        if _THOUSANDS_PATTERN.fullmatch(text) and decimal_separators != {text[-4]}:
            raise build_error(
                row_number,
                f"{cell} is ambiguous; expected {text[:-4] + text[-3:]} for an integer, or {cell}0 for a decimal",
            )
        if not math.isfinite(value):
            raise build_error(row_number, f"{cell} is too large for a 64-bit float")
    return values
