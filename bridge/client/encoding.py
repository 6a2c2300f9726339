"""Conversion of a Python simulator's values to the columns of a message."""

import reprlib
from enum import Enum
from typing import Any
from uuid import UUID

import numpy as np

from ..errors import ProtocolError
from ..protocol.agent_ids import convert_id_list_to_keys, has_exact_ids
from ..protocol.column_codec import ColumnCodec, is_representable, pack_float64_values
from ..protocol.table_codec import TableCodec
from ..protocol.validation import to_builtin

_FLOAT64 = np.dtype("<f8")
_SCALAR_TYPES = frozenset[type]({float, int, bool, np.float64, np.float32, np.int64})


def encode_table(table_codec: TableCodec, columns: dict[str, Any], row_count: int | None) -> tuple[Any, int]:
    """Encode the entries of `columns` that belong to `table_codec`. A single value is broadcast to all rows.

    Returns:
        The wire format of the table, and its row count, which is inferred if `row_count` is None.
    """
    encoded_columns: list[Any] = []
    broadcast_indices = []
    has_lists = False
    for name, column in table_codec.columns.items():
        value = columns[name]
        fast_result = _try_encode_quickly(value, column)
        encoded, value_count = fast_result or _encode_column(name, column, value)
        if value_count is None:
            broadcast_indices.append(len(encoded_columns))
        elif value_count != row_count:
            if row_count is not None:
                raise ProtocolError(
                    f"{name} has {value_count} values; expected {row_count} or a single value", "shapes"
                )
            row_count = value_count
        encoded_columns.append(encoded)
        has_lists |= type(encoded) is list
    if row_count is None:
        row_count = 1
    for index in broadcast_indices:
        encoded_columns[index] *= row_count
    if has_lists or table_codec.common_dtype is None:
        return dict(zip(table_codec.columns, encoded_columns, strict=True)), row_count
    return b"".join(encoded_columns), row_count


def _try_encode_quickly(value: Any, column_codec: ColumnCodec) -> tuple[bytes, int | None] | None:
    """Encode the common types of `value` like `_encode_column`, but faster. Return None for other values."""
    value_type = type(value)
    if value_type is np.ndarray:
        dtype = column_codec.dtype
        is_safe_cast = value.dtype == dtype or (dtype == _FLOAT64 and value.dtype.kind in "fiub")
        row_shape = () if column_codec.is_scalar else (len(column_codec.component_names),)
        if not (is_safe_cast and value.ndim and value.shape[1:] == row_shape) or column_codec.category_indices:
            return None
        data, value_count = value.astype(dtype, copy=False).tobytes(), len(value)
    elif not column_codec.is_float64:
        return None
    elif value_type is list:
        data, value_count = pack_float64_values(value), len(value)
    else:
        data, value_count = pack_float64_values([value]) if value_type in _SCALAR_TYPES else None, None
    if data is None or (column_codec.is_id and column_codec.is_float64 and not has_exact_ids(data)):
        return None
    return data, value_count


def _encode_column(column_name: str, column_codec: ColumnCodec, value: Any) -> tuple[Any, int | None]:
    """Return the wire format of `value` and its row count, which is None for a single value to broadcast."""
    if column_codec.category_indices:
        categories = np.asarray(value, object)
        category_names = [_to_category_name(category, column_codec) for category in categories.ravel().tolist()]
        return category_names, len(categories) if categories.ndim else None
    try:
        if column_codec.is_id and column_codec.is_float64:
            return _encode_ids(value)
        if value is None or (type(value) is list and any(row is None for row in value)):
            value = _expand_missing_rows(value, column_codec)
        array = np.asarray(value, np.float64)
        is_binary = is_representable(array, column_codec.dtype)
        with np.errstate(over="ignore"):  # an overflow of float32 gives infinity
            encoded = np.asarray(value, column_codec.dtype).tobytes() if is_binary else array.ravel().tolist()
    except (ValueError, TypeError, OverflowError) as error:
        hint = _format_conversion_hint(column_name, value, error)
        raise ProtocolError(f"{column_name} is {reprlib.repr(value)}, {hint}", "types") from None
    if column_codec.is_scalar and array.ndim < 2:
        return encoded, len(array) if array.ndim else None
    width = len(column_codec.component_names)
    if array.ndim and array.size == len(array) * width and (array.ndim > 1 or width == 1 or not array.size):
        return encoded, len(array)
    if array.size == width:
        return encoded, None
    expected = f"{width} numbers for each row"
    if column_codec.is_scalar:
        expected = (
            f"one number for each row. If it is a vector, declare it: vectors={{{column_name!r}: {array[0:1].size}}}"
        )
    raise ProtocolError(f"{column_name} has the shape {array.shape}; expected {expected}", "shapes")


def _expand_missing_rows(value: list[Any] | None, column_codec: ColumnCodec) -> Any:
    """Replace each None in `value` that stands for a whole vector by a vector of NaN."""
    missing_row = np.nan if column_codec.is_scalar else [np.nan] * len(column_codec.component_names)
    if value is None:
        return missing_row
    is_single_vector = len(value) == len(column_codec.component_names) and not any(map(np.ndim, value))
    return value if is_single_vector else [missing_row if row is None else row for row in value]


def _to_category_name(value: Any, column_codec: ColumnCodec) -> Any:
    return value.name if isinstance(value, Enum) and value.name in column_codec.category_indices else value


def _encode_ids(value: Any) -> tuple[bytes, int | None]:
    ids = np.asarray(value, object)
    if ids.ndim > 1:
        raise ValueError(f"each id must be one number or string, but the ids have the shape {ids.shape}")
    builtin_ids = [
        agent_id.int if isinstance(agent_id, UUID) else to_builtin(agent_id) for agent_id in ids.ravel().tolist()
    ]
    return convert_id_list_to_keys(builtin_ids).tobytes(), len(ids) if ids.ndim else None


def _format_conversion_hint(column_name: str, value: Any, error: Exception) -> str:
    values = value if isinstance(value, list | tuple) else np.asarray(value, object).ravel().tolist()
    if strings := list(dict.fromkeys(str(item) for item in values if isinstance(item, str))):
        declaration = f"categories={{{column_name!r}: {strings[:8]}}}"
        return f"which contains strings. Declare all its possible values, as in {declaration}"
    return f"which is not a number or an array of numbers: {error}"


def encode_outcome(outcome_name: str, value: Any) -> list[Any]:
    """Return the outcome `value` as a one-row column. None and NaN denote a missing outcome."""
    if value is None or type(value) is float:
        return [value]
    try:
        return [np.asarray(value, np.float64).item()]
    except (ValueError, TypeError, OverflowError):
        raise ProtocolError(
            f"the outcome {outcome_name} must be one number, not {reprlib.repr(value)}", "outcomes"
        ) from None
