"""Decoding and validation of single columns, which arrive as typed bytes or as lists."""

from __future__ import annotations  # NumPy 1.21 types are not subscriptable at run time

import reprlib
import struct
from collections.abc import Mapping
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..compatibility import Self
from ..errors import ProtocolError
from .agent_ids import convert_id_array_to_keys, convert_id_list_to_keys, has_exact_ids
from .description import DEFAULT_COLUMN_TYPE, LABEL_COLUMNS, TABLE_NAMES, Description
from .step_data import IntArray

_INT32 = np.dtype("<i4")
_FLOAT64 = np.dtype("<f8")
_NUMBER_TYPES = frozenset[type]({int, float, bool})
_VALUE_TYPES = _NUMBER_TYPES | {type(None)}
_ID_TYPES = _NUMBER_TYPES | {str}
_MAX_CACHED_BYTES = 64
_DECLARATION_HINTS: dict[type, str] = {
    str: "; declare a column of strings in `categories`",
    list: "; declare a column of lists in `vectors`",
}


def get_wire_dtype(declared_type: str, use_float64: bool = False) -> np.dtype[Any]:
    """Return the little-endian dtype of `declared_type`. An untyped column is float32 unless `use_float64`."""
    default_type = "float64" if use_float64 else "float32"
    type_name = default_type if declared_type == DEFAULT_COLUMN_TYPE else declared_type
    dtype: np.dtype[Any] = np.dtype(type_name).newbyteorder("<")
    return dtype


def is_representable(values: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    """Return whether `values` can be sent as bytes of `dtype`. An integer type has no NaN and no infinity."""
    return dtype.kind == "f" or bool(np.isfinite(values).all())


def pack_float64_values(values: list[Any]) -> bytes | None:
    """Return `values` as little-endian float64 bytes, or None unless all are numbers."""
    try:
        return struct.pack(f"<{len(values)}d", *values)
    except struct.error:
        return None


def decode_column(data: object, dtype: np.dtype[Any], row_count: int | None, field_path: str) -> NDArray[Any]:
    """Decode and validate one column.

    Args:
        data: Bytes, which are read as `dtype`, or a list of numbers, which is read as float64 with NaN for None.
        dtype: The wire dtype.
        row_count: The expected length, or None to accept any length.
        field_path: The name of the column in error messages.
    """
    if type(data) is bytes:
        if len(data) % dtype.itemsize or (row_count is not None and len(data) != row_count * dtype.itemsize):
            raise _build_byte_count_error(len(data), dtype, row_count, field_path)
        return np.frombuffer(data, dtype)
    if type(data) is not list:
        raise ProtocolError(f"{field_path} must be a list of numbers or typed bytes, not {reprlib.repr(data)}", "types")
    if row_count is not None and len(data) != row_count:
        raise ProtocolError(f"{field_path} has {len(data)} values; expected {row_count}", "shapes")
    if not _VALUE_TYPES.issuperset(map(type, data)):
        invalid_value = next(value for value in data if type(value) not in _VALUE_TYPES)
        is_state_column = any(f".{table_name}." in field_path for table_name in TABLE_NAMES)
        hint = _DECLARATION_HINTS.get(type(invalid_value), "") if is_state_column else ""
        raise ProtocolError(f"{field_path} must contain only numbers, not {reprlib.repr(invalid_value)}{hint}", "types")
    return np.array(data, np.float64)


def _build_byte_count_error(
    byte_count: int, dtype: np.dtype[Any], row_count: int | None, field_path: str
) -> ProtocolError:
    """Build the error for a column of the wrong size. If another dtype would fit, the violated rule is `types`."""
    expected = "an integer number of values" if row_count is None else f"{row_count} values"
    fits_other_dtype = row_count and byte_count % row_count == 0 and byte_count // row_count in (1, 2, 4, 8)
    return ProtocolError(
        f"{field_path} has {byte_count} bytes; expected {expected} of {dtype.name} ({dtype.itemsize} bytes each)",
        "types" if fits_other_dtype else "shapes",
    )


def decode_counts(data: Any, row_count: int | None, field_path: str) -> tuple[IntArray, int]:
    """Decode integers from 0 to 2**31 - 1, and return them with their sum. The array is cached: do not modify it."""
    if (
        type(data) is list
        and len(data) == 1
        and row_count in (1, None)
        and type(data[0]) is int
        and 0 <= data[0] < 2**31
    ):
        data = data[0].to_bytes(4, "little")
    if type(data) is bytes and len(data) <= _MAX_CACHED_BYTES:
        # Episode ids and agent counts rarely change between turns.
        return _decode_counts_cached(data, row_count, field_path)
    return _decode_counts_uncached(data, row_count, field_path)


def _decode_counts_uncached(data: object, row_count: int | None, field_path: str) -> tuple[IntArray, int]:
    column = decode_column(data, _INT32, row_count, field_path)
    if type(data) is not bytes or not data[3::4].isascii():  # the last byte of each int32 holds its sign
        for value in data if type(data) is list else [column.min()]:
            if value is None or not (0 <= value < 2**31 and value % 1 == 0):
                raise ProtocolError(f"{field_path} must contain integers from 0 to 2**31 - 1, not {value}", "types")
    # NumPy 2.5's stubs lack this overload when mypy targets Python 3.10.
    total = int(np.add.reduce(column))  # type: ignore[call-overload, unused-ignore]
    return column.astype(np.int32), total


_decode_counts_cached = lru_cache(64)(_decode_counts_uncached)


class ColumnCodec(NamedTuple):
    """Encodes and decodes one declared column.

    Attributes:
        dtype: The wire dtype.
        component_names: The names of the numeric columns that the declared column expands to.
        is_scalar: Whether each row is one number.
        category_indices: The index of each category. Empty unless the column is categorical.
        is_id: Whether the column contains agent ids, which may be strings or too large for float64.
        is_float64: Whether the column is scalar and `dtype` is float64.
        is_required: Whether the column identifies agents or is an action mask, so that its values must be finite.
    """

    dtype: np.dtype[Any]
    component_names: tuple[str, ...]
    is_scalar: bool = True
    category_indices: Mapping[str, int] = {}
    is_id: bool = False
    is_float64: bool = False
    is_required: bool = False

    @classmethod
    def from_description(cls, description: Description, column_name: str, dtype: np.dtype[Any]) -> Self:
        components = description.expand_column(column_name)
        category_indices = {
            category: index for index, category in enumerate(description.categories.get(column_name, ()))
        }
        is_id = column_name == "id" and description.precision is np.float64
        is_scalar = components == (column_name,) and not category_indices
        is_float64 = is_scalar and dtype == np.float64
        is_required = column_name in ("id", "controlled", *LABEL_COLUMNS, *description.masks.values())
        return cls(dtype, components, is_scalar, category_indices, is_id, is_float64, is_required)

    def read_float64_bytes(self, data: Any, row_count: int) -> bytes | None:
        """Return the result of `decode_values` as float64 bytes in the common cases, faster. Otherwise return None."""
        value_count = row_count * len(self.component_names)
        if self.category_indices or not (self.is_scalar or row_count == 1):
            return None
        if type(data) is list and len(data) == value_count:
            encoded = pack_float64_values(data)
        elif type(data) is bytes and len(data) == 8 * value_count and self.dtype == _FLOAT64:
            encoded = data
        else:
            return None
        return None if encoded and self.is_id and not has_exact_ids(encoded) else encoded

    def decode_values(self, data: Any, row_count: int, field_path: str) -> list[NDArray[Any]]:
        """Decode `data` into one array of length `row_count` per component."""
        if self.category_indices:
            return self._decode_categories(data, row_count, field_path)
        if not self.is_scalar:
            return self._decode_vectors(data, row_count, field_path)
        if not self.is_id:
            return [decode_column(data, self.dtype, row_count, field_path)]
        if type(data) is list and len(data) == row_count and _ID_TYPES.issuperset(map(type, data)):
            return [convert_id_list_to_keys(data)]
        return [convert_id_array_to_keys(decode_column(data, self.dtype, row_count, field_path))]

    def _decode_vectors(self, data: Any, row_count: int, field_path: str) -> list[NDArray[Any]]:
        width = len(self.component_names)
        if type(data) is list and len(data) == row_count and all(row is None or type(row) is list for row in data):
            data = [[None] * width if row is None else row for row in data]
        if type(data) is list and data and type(data[0]) is list:
            if not all(type(row) is list and len(row) == width for row in data):
                raise ProtocolError(f"{field_path} has an invalid row; expected {width} numbers in each row", "shapes")
            data = list(chain.from_iterable(data))
        return list(decode_column(data, self.dtype, row_count * width, field_path).reshape(row_count, width).T)

    def _decode_categories(self, data: Any, row_count: int, field_path: str) -> list[NDArray[Any]]:
        encoded = data
        if type(data) is list:
            encoded = [self.category_indices.get(value, -1) if type(value) is str else value for value in data]
        indices = decode_column(encoded, self.dtype, row_count, field_path)
        one_hot = indices == np.arange(len(self.category_indices))[:, None]
        is_missing = np.isnan(indices)
        if not (is_valid := one_hot.any(axis=0) | is_missing).all():
            invalid_value = (data if type(data) is list else indices.tolist())[is_valid.argmin()]
            categories_text = reprlib.repr(list(self.category_indices))
            raise ProtocolError(
                f"{field_path} is {reprlib.repr(invalid_value)}; expected one of the categories {categories_text}",
                "types",
            )
        return (
            list(np.where(is_missing, np.nan, one_hot)) if self.component_names[0] not in LABEL_COLUMNS else [indices]
        )

    def encode_values(self, components: NDArray[Any]) -> bytes | list[float]:
        """Encode `components`, indexed [component, row], as bytes of `dtype`, or as a list if it cannot hold them."""
        values = components.T
        if self.category_indices and self.component_names[0] not in LABEL_COLUMNS:
            values = np.where(np.isnan(components[0]), np.nan, components.argmax(axis=0))
        if not is_representable(values, self.dtype):
            return list(values.ravel().tolist())
        return bytes(values.astype(self.dtype).tobytes())
