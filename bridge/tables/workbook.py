"""Reading of cell values from an xlsx workbook."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from zipfile import ZipFile

from openpyxl import load_workbook

from ..errors import TurnlinkError, prefix_errors

_MAX_ROWS = 1 << 20  # Excel's limit per sheet
_SIGNIFICANT_DIGITS = 15  # Excel's precision; further digits of a formula's result are rounding error
_AGGREGATE_PATTERN = re.compile(
    r"=(?:SUM|AVERAGE|MEDIAN|MIN|MAX|COUNTA?|STDEV[.A-Z]*|SUBTOTAL)\((?:\d+,)?"
    r"(?:(?P<column>[A-Z]+)(?P<first_row>\d+):(?P=column)(?P<last_row>\d+)|\w*\[(?P<table_column>[^]\[@]+)\])\)"
)


def read_rows(path: Path, max_bytes: int, preferred_sheet_name: str) -> list[tuple[int, list[str]]]:
    """Return the row number and cell texts of each non-empty row, including hidden rows but not hidden sheets.

    Rows that aggregate the rows above them, such as totals, are omitted. `max_bytes` limits the uncompressed
    size of the workbook. `preferred_sheet_name` selects the sheet if several contain data.
    """
    try:
        # openpyxl warns about styles and other features that do not affect cell values.
        with warnings.catch_warnings(), prefix_errors(str(path)):
            warnings.simplefilter("ignore")
            return _read_workbook(path, max_bytes, preferred_sheet_name)
    except TurnlinkError:
        raise
    except Exception as error:  # openpyxl raises many exception types for a corrupt file
        raise TurnlinkError(f"{path}: cannot be read as a workbook; save it again as xlsx ({error})") from None


def _read_workbook(path: Path, max_bytes: int, preferred_sheet_name: str) -> list[tuple[int, list[str]]]:
    with ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > max_bytes:
            raise TurnlinkError(f"the uncompressed workbook exceeds {max_bytes >> 20} MB; save it as CSV")
        needs_recalculation = _needs_recalculation(archive.read("xl/workbook.xml"))
    with (
        closing(load_workbook(path, read_only=True, data_only=True)) as value_workbook,
        closing(load_workbook(path, read_only=True)) as formula_workbook,
    ):
        sheet_name = _select_sheet_name(formula_workbook, preferred_sheet_name)
        row_pairs = zip(_iter_rows(value_workbook[sheet_name]), _iter_rows(formula_workbook[sheet_name]), strict=True)
        rows = []
        for row_number, row_pair in enumerate(row_pairs, 1):
            if _is_aggregate_row(row_pair[1]):
                continue
            cells = [
                _format_cell(row_number, cell, formula_cell, needs_recalculation)
                for cell, formula_cell in zip(*row_pair, strict=True)
            ]
            if any(cells):
                rows.append((row_number, cells))
    return rows


def _needs_recalculation(workbook_xml: bytes) -> bool:
    """Return whether the stored results of formulas are unreliable.

    Programs that write formulas without evaluating them store 0 or nothing, and set `fullCalcOnLoad`. openpyxl reports
    that flag as true when it is absent.
    """
    return any(
        properties.get("fullCalcOnLoad") in ("1", "true") or properties.get("calcCompleted") in ("0", "false")
        for properties in ElementTree.fromstring(workbook_xml).iterfind("{*}calcPr")
    )


def _is_aggregate_row(cells: Any) -> bool:
    """Return whether `cells` has a column aggregate, and no numeric constant, which would indicate a case."""
    has_constant = any(cell.data_type == "n" and cell.value is not None for cell in cells)
    return not has_constant and any(map(_is_column_aggregate, cells))


def _is_column_aggregate(cell: Any) -> bool:
    """Return whether `cell` is a formula that only aggregates several cells above it, such as =SUM(B2:B9) in B10."""
    match = cell.data_type == "f" and _AGGREGATE_PATTERN.fullmatch(re.sub(r"[$\s]", "", str(cell.value)).upper())
    if not match:
        return False
    if match["table_column"]:  # the totals row of an Excel table
        return match[0].startswith("=SUBTOTAL")
    return match["column"] == cell.column_letter and int(match["first_row"]) < int(match["last_row"]) < cell.row


def _iter_rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs store dimensions that are too small, which would truncate rows
    for row_number, row in enumerate(sheet.iter_rows(), 1):
        if row_number > _MAX_ROWS:
            raise TurnlinkError(f"the sheet exceeds the maximum of {_MAX_ROWS:,} rows")
        yield row


def _select_sheet_name(workbook: Any, preferred_name: str) -> str:
    """Return the name of the visible sheet named `preferred_name`, or else of the only visible sheet with data."""
    visible_sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    matching_sheets = [sheet for sheet in visible_sheets if sheet.title.strip().lower() == preferred_name]
    candidate_sheets = matching_sheets or [
        sheet for sheet in visible_sheets if any(cell.value is not None for row in _iter_rows(sheet) for cell in row)
    ]
    if len(candidate_sheets) > 1:
        sheet_names = ", ".join(repr(sheet.title) for sheet in candidate_sheets)
        raise TurnlinkError(f"the sheets {sheet_names} all contain data; rename the one to read to {preferred_name!r}")
    return str((candidate_sheets or visible_sheets)[0].title)


def _format_cell(row_number: int, cell: Any, formula_cell: Any, needs_recalculation: bool) -> str:
    is_formula = formula_cell.data_type == "f"
    if is_formula and (needs_recalculation or (cell.value is None and cell.data_type != "str")):
        reason = "contains an unevaluated formula; open the file in a spreadsheet and save it"
    elif cell.value is None:
        return ""
    elif cell.data_type == "e":
        reason = f"contains the error {cell.value}"
    elif cell.data_type == "d":
        return str(cell.value).removesuffix(" 00:00:00")  # as text, so that a date is not parsed as a serial number
    elif is_formula and isinstance(cell.value, float):
        return f"{cell.value:.{_SIGNIFICANT_DIGITS}g}"
    else:
        return str(cell.value).strip()
    raise TurnlinkError(f"row {row_number}: the cell {formula_cell.coordinate} {reason}")
