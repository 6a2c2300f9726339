"""Heuristics that detect likely mistakes in messages that are valid on the wire."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import numpy as np

from ..errors import ProtocolError, format_suggestion
from ..protocol.codec import BINARY_FLOAT64
from ..protocol.column_codec import get_wire_dtype
from ..protocol.description import TABLE_NAMES, Description, Factor, Parameter
from ..protocol.field_documentation import iter_meanings_warnings
from ..protocol.serialization import Message


def iter_unknown_key_warnings(description: dict[str, Any]) -> Iterator[str]:
    """Yield a warning for each key of a valid `description` that the learner ignores, since it may be misspelled."""
    sections: list[tuple[str, dict[str, Any], Any]] = [("description", description, Description)]
    for group, schema in (("parameters", Parameter), ("factors", Factor)):
        sections += [
            (f"description.{group}.{name}", entries, schema)
            for name, entries in (description.get(group) or {}).items()
            if entries
        ]
    for field_path, section, schema in sections:
        known_keys = [field.name for field in fields(schema)]
        yield from (
            f"{field_path}.{key} is ignored; {format_suggestion(key, known_keys)}"
            for key in section
            if key not in known_keys
        )
    yield from (f"description.meanings.{warning}" for warning in iter_meanings_warnings(description))


def check_byte_order(message: Message, description: Description) -> None:
    """Raise `ProtocolError` if a binary column of `message` has plausible values only when read as big-endian."""
    for key in ("running", "ended"):
        if isinstance(section := message.get(key), dict):
            for name, data, declared_type in _iter_typed_columns(section, description):
                dtype = get_wire_dtype(declared_type, section.get("binary") == BINARY_FLOAT64)
                if type(data) is bytes and len(data) % dtype.itemsize == 0 and dtype.itemsize > 1:
                    _check_column_byte_order(f"{key}.{name}", np.frombuffer(data, dtype))


def _iter_typed_columns(section: Message, description: Description) -> Iterator[tuple[str, Any, str]]:
    """Yield the name, data and declared type of each column in `section`, except `id`, which may have any value."""
    types_by_table = {table_name: getattr(description, table_name) for table_name in TABLE_NAMES}
    types_by_table["outcomes"] = dict.fromkeys(description.outcomes, "float64")
    yield from ((name, section.get(name), "int32") for name in ("agent_count", "squad_count"))
    for table_name, column_types in types_by_table.items():
        if isinstance(data := section.get(table_name), dict):
            yield from (
                (f"{table_name}.{name}", data.get(name), declared_type)
                for name, declared_type in column_types.items()
                if name != "id"
            )
        elif len(set(column_types.values())) == 1:
            yield table_name, data, next(iter(column_types.values()))


def _compute_implausible_mask(values: Any) -> Any:
    """Return which of the nonzero `values` have an extreme magnitude for their dtype."""
    with np.errstate(invalid="ignore"):
        magnitudes = np.abs(values[values != 0].astype(float))
        if values.dtype.kind != "f":
            return magnitudes >= 16**values.itemsize
        limit = 1e20 if values.itemsize == 4 else 1e40
        return ~((magnitudes > 1 / limit) & (magnitudes < limit))


def _check_column_byte_order(column_name: str, values: Any) -> None:
    implausible_mask = _compute_implausible_mask(values)
    swapped_implausible_mask = _compute_implausible_mask(values.byteswap())
    # A single int16 value of 256 is plausible, but several distinct multiples of 256 are not.
    has_enough_evidence = values.itemsize > 2 or len(set(values.tolist())) > 3
    if (
        len(implausible_mask)
        and implausible_mask.mean() > 0.5
        and not swapped_implausible_mask.any()
        and has_enough_evidence
    ):
        sample = values[values != 0][:1]
        message = f"{column_name} contains {sample[0]:g}, which is {sample.byteswap()[0]:g} if read as big-endian"
        raise ProtocolError(message, "byte order")
