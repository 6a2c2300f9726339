"""Conversion between the tables of a message and arrays indexed [column, row]."""

from __future__ import annotations  # NumPy 1.21 types are not subscriptable at run time

import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..compatibility import Self
from ..errors import ProtocolError, format_suggestion
from .agent_ids import convert_id_array_to_keys
from .column_codec import ColumnCodec, get_wire_dtype, is_representable
from .description import TABLE_NAMES, Description
from .validation import MAX_MAGNITUDE

_FAST_CHECK_MAX_BYTES = 1 << 13
# The last byte of a little-endian float holds the sign and the high bits of the exponent. For each item size, these
# values of that byte guarantee a finite number within the range of float32.
_VALID_HIGH_BYTES = {
    size: bytes(byte for byte in range(256) if byte & 0x7F < limit) for size, limit in ((4, 0x7F), (8, 0x47))
}


class TableCodec:
    """Encodes and decodes one table.

    The wire format is a map of columns or, if all columns are scalar and have the same dtype, their concatenated bytes.
    A missing value is decoded as NaN. Unless `is_outcome_table`, a value beyond the range of float32 becomes infinite.
    """

    def __init__(
        self, columns: dict[str, ColumnCodec], storage_dtype: type[np.floating[Any]], is_outcome_table: bool = False
    ) -> None:
        self.columns = columns
        self._component_names = [component for column in columns.values() for component in column.component_names]
        self._storage_dtype = np.dtype(storage_dtype)
        self._limits_magnitude = not is_outcome_table and self._storage_dtype.itemsize == 8
        is_required = [column.is_required for column in columns.values() for _ in column.component_names]
        self._required_indices = np.flatnonzero(is_required)
        self._error_rule = "outcomes" if is_outcome_table else "shapes"
        dtypes = {column.dtype for column in columns.values()}
        is_homogeneous = len(dtypes) == 1 and all(column.is_scalar for column in columns.values())
        self.common_dtype = dtypes.pop() if is_homogeneous else None
        self.row_bytes = sum(column.dtype.itemsize for column in columns.values())
        self._is_wire_dtype_native = self.common_dtype is not None and self.common_dtype == self._storage_dtype
        self._empty_table = np.empty((0, 1), storage_dtype)

    @classmethod
    def create_state_codecs(cls, description: Description, use_float64: bool) -> list[Self]:
        """Return a codec for each of `TABLE_NAMES`. Untyped binary columns are float32 unless `use_float64`."""
        return [
            cls(
                {
                    name: ColumnCodec.from_description(description, name, get_wire_dtype(declared_type, use_float64))
                    for name, declared_type in getattr(description, table_name).items()
                },
                description.precision,
            )
            for table_name in TABLE_NAMES
        ]

    @classmethod
    def create_outcome_codec(cls, description: Description) -> Self:
        columns = {name: ColumnCodec(get_wire_dtype("float64"), (name,)) for name in description.outcomes}
        return cls(columns, np.float64, is_outcome_table=True)

    def encode_table(self, table: NDArray[Any]) -> memoryview | dict[str, Any]:
        """Encode `table`, indexed [component, row]."""
        if self.common_dtype is not None and is_representable(table, self.common_dtype):
            return np.ascontiguousarray(table, self.common_dtype).data
        encoded, offset = {}, 0
        for name, column in self.columns.items():
            encoded[name] = column.encode_values(table[offset : offset + len(column.component_names)])
            offset += len(column.component_names)
        return encoded

    def decode_table(self, data: Any, row_count: int, field_path: str) -> NDArray[Any]:
        """Decode and validate `data`, and return a writable array indexed [component, row]."""
        if not self.columns:
            return self._empty_table if row_count == 1 else np.empty((0, row_count), self._storage_dtype)
        if type(data) is dict and (joined_data := self._join_columns(data, row_count)) is not None:
            return self._read_native_table(joined_data, row_count, field_path)
        if type(data) is not bytes or self.common_dtype is None:
            return self._validate_values(self._decode_column_dict(data, row_count, field_path), field_path)
        if len(data) != row_count * self.row_bytes:
            expected = f"{len(self.columns)} columns of {row_count} values of {self.common_dtype.name}"
            raise ProtocolError(f"{field_path} has {len(data)} bytes; expected {expected}", "shapes")
        if self._is_wire_dtype_native:
            return self._read_native_table(data, row_count, field_path)
        wire_table = np.ndarray((len(self.columns), row_count), self.common_dtype, data)
        if self.common_dtype.kind == "f":
            return self._validate_values(self._to_storage_dtype(wire_table), field_path)
        table: NDArray[Any] = wire_table.astype(self._storage_dtype)
        if self.common_dtype.itemsize == 8 and "id" in self.columns:
            table[self._component_names.index("id")] = convert_id_array_to_keys(
                wire_table[self._component_names.index("id")]
            )
        return table

    def _read_native_table(self, data: bytes, row_count: int, field_path: str) -> NDArray[Any]:
        """Decode `data`, which holds the consecutive components in the storage dtype."""
        item_size = self._storage_dtype.itemsize
        shape = len(self._component_names), row_count
        table: NDArray[Any] = np.ndarray(shape, self._storage_dtype, bytearray(data))
        is_small = len(data) < _FAST_CHECK_MAX_BYTES
        if is_small and not data[item_size - 1 :: item_size].translate(None, _VALID_HIGH_BYTES[item_size]):
            return table
        return self._validate_values(table, field_path)

    def _join_columns(self, data: dict[str, Any], row_count: int) -> bytes | None:
        """Return the data for `_read_native_table`, or None unless every column is valid and needs no conversion."""
        if self._storage_dtype.itemsize != 8:
            return None
        parts = [column.read_float64_bytes(data.get(name), row_count) for name, column in self.columns.items()]
        return None if None in parts else b"".join(parts)  # type: ignore[arg-type]

    def _decode_column_dict(self, data: Any, row_count: int, field_path: str) -> NDArray[Any]:
        if type(data) is not dict:
            raise ProtocolError(f"{field_path} must be a map of columns, not {reprlib.repr(data)}", self._error_rule)
        components: list[NDArray[Any]] = []
        for name, column in self.columns.items():
            if name not in data:
                unknown_names = [key for key in data if key not in self.columns]
                hint = ""
                if unknown_names:
                    hint = f"; found {reprlib.repr(unknown_names)}, {format_suggestion(unknown_names[0], [name])}"
                raise ProtocolError(f"{field_path}.{name} is declared but missing{hint}", self._error_rule)
            components += column.decode_values(data[name], row_count, f"{field_path}.{name}")
        return self._to_storage_dtype(components)

    def _to_storage_dtype(self, columns: Any) -> NDArray[Any]:
        if self._storage_dtype.itemsize == 8 and type(columns) is list:
            return np.array(columns, self._storage_dtype)
        with np.errstate(all="ignore"):  # an overflow gives infinity
            return np.array(columns, self._storage_dtype)

    def _validate_values(self, table: NDArray[Any], field_path: str) -> NDArray[Any]:
        """Return `table` with values beyond the range of float32 made infinite. Required columns must be finite."""
        if self._limits_magnitude and np.count_nonzero(is_too_large := np.abs(table) > MAX_MAGNITUDE):
            table[is_too_large] *= np.inf
        if not len(self._required_indices):
            return table
        is_finite = np.isfinite(table.take(self._required_indices, axis=0))
        if np.count_nonzero(is_finite) != is_finite.size:
            required_index, row_index = np.argwhere(~is_finite)[0]
            column_index = self._required_indices[required_index]
            raise ProtocolError(
                f"{field_path}.{self._component_names[column_index]} is {table[column_index, row_index]} in row "
                f"{row_index}; an id, a team, a squad, `controlled` and an action mask must be finite and not missing",
                "finite",
            )
        return table
