"""CSV and JSON serialization of column tables, with protection against spreadsheet formula injection."""

import csv
import io
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CHUNK_ROWS = 4096  # limits how many rows exist as Python objects at once


def _escape_formula(value: str) -> str:
    """Prefix `value` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return "'" + value if value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r")) else value


def _normalize_column(column: Iterable[Any]) -> NDArray[Any]:
    """Convert `column` to an array, with float32 as shortest decimals and all-integer floats as int64."""
    values = np.asarray(column) if not isinstance(column, list) else np.array(column, object)
    if values.dtype == np.float32:
        # Write 0.1, not 0.10000000149. The conversion is slow, so it is applied once per unique value.
        unique_values, inverse = np.unique(values, return_inverse=True)
        return _normalize_column(unique_values.astype(str).astype(np.float64))[inverse]
    if values.dtype.kind == "f" and (np.abs(values) < 2**53).all() and (values == values.round()).all():
        return values.astype(np.int64)
    return values


def _convert_to_csv_cells(values: NDArray[Any]) -> list[Any]:
    """Convert `values` to CSV cell values, escaping formulas and replacing NaN with None."""
    if values.dtype.kind in "iu" or (values.dtype.kind == "f" and not np.isnan(values).any()):
        return list(values.tolist())
    return [
        _escape_formula(value) if isinstance(value, str) else None if value != value else value
        for value in values.tolist()
    ]


def to_csv(columns: Mapping[str, Iterable[Any]]) -> str:
    """Format `columns` as CSV. Floats keep full precision, integers have no decimal point, and NaN is empty."""
    return to_csv_bytes(columns).decode()


def to_csv_bytes(columns: Mapping[str, Iterable[Any]]) -> bytes:
    """Return the UTF-8 encoding of `to_csv(columns)`, with only one copy of the text in memory."""
    with io.TextIOWrapper(buffer := io.BytesIO(), encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(map(_escape_formula, columns))
        normalized_columns = list(map(_normalize_column, columns.values()))
        for start in range(0, max(map(len, normalized_columns), default=0), _CHUNK_ROWS):
            cell_columns = (_convert_to_csv_cells(column[start : start + _CHUNK_ROWS]) for column in normalized_columns)
            writer.writerows(zip(*cell_columns, strict=True))
        stream.flush()
        return buffer.getvalue()


def merge_episode_columns(
    key_columns: Mapping[str, Any], factor_values: Mapping[str, Any], outcome_values: Mapping[str, Any]
) -> dict[str, Any]:
    """Merge the columns of an episode table. Duplicate names get the prefix `factor.` or `outcome.`."""
    outcome_columns = {
        f"outcome.{name}" if name in key_columns else name: column for name, column in outcome_values.items()
    }
    used_names = key_columns.keys() | outcome_columns.keys()
    return {
        **key_columns,
        **{f"factor.{factor}" if factor in used_names else factor: column for factor, column in factor_values.items()},
        **outcome_columns,
    }


def convert_columns_to_lists(columns: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Convert `columns` to JSON-serializable lists, with None in place of NaN."""
    return {name: [None if value != value else value for value in column.tolist()] for name, column in columns.items()}


def convert_columns_to_arrays(columns: Mapping[str, list[Any]]) -> dict[str, Any]:
    return {name: np.array(column) for name, column in columns.items()}
