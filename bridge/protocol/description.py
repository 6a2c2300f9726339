"""A simulator's description of its state, parameters, factors and outcomes: all that a learner knows about it."""

from __future__ import annotations  # NumPy 1.21 types are not subscriptable at run time

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..compatibility import Self
from ..errors import TurnlinkError, format_suggestion
from .factor import Factor
from .field_documentation import FieldDocumentation, parse_text
from .parameter import Parameter
from .validation import (
    MAX_NAME_COUNT,
    parse_dict,
    parse_flag,
    parse_list,
    parse_named_dict,
    parse_names,
    parse_number,
    require_valid_field,
    to_builtin,
)

__all__ = ["COLUMN_TYPES", "DEFAULT_COLUMN_TYPE", "LABEL_COLUMNS", "TABLE_NAMES", "Description", "Factor", "Parameter"]

DEFAULT_COLUMN_TYPE = "number"
"""The type of a column declared without one. Its lists are read as float64, and its bytes as float32 by default."""
_FLOAT32_SAFE_TYPES = ("float32", "int8", "int16", "uint8", "uint16")  # float32 represents these exactly
COLUMN_TYPES = (DEFAULT_COLUMN_TYPE, "float64", "int32", "int64", "uint32", "uint64", *_FLOAT32_SAFE_TYPES)
TABLE_NAMES = ("world", "squads", "agents")
LABEL_COLUMNS = ("team", "squad")
"""Columns that only identify groups. Their categories are stored as indices instead of being one-hot encoded."""


@dataclass(frozen=True)
class Description:
    """A simulator's state columns, parameters, factors and outcomes. docs/protocol.md documents each field.

    `world`, `squads` and `agents` map each declared column to its wire type. A column listed in `vectors`, `categories`
    or `masks` expands to several numeric components (see `expand_column`). `columns` lists the expanded columns.

    Attributes:
        outcomes: The names of the values reported at the end of an episode.
        periods: The period of each periodic column, such as an angle.
        seeded: Whether an episode is deterministic given its seed and parameter values.
        own_defaults: Whether the simulator applies its own default to each parameter that a request omits.
        holds: Whether the simulator repeats parameter values for `StepRequest.decide_every` turns.
        reward: The name of the column that contains each agent's reward, if any.
        vectors: The length of each vector column.
        categories: The category names of each categorical column.
        masks: The name of the action mask column of each masked parameter.
        births: Whether agents can be added during an episode.
        reuses_ids: Whether an id that was absent for a turn identifies a new agent.
        squad_names: The name of each squad, by squad index.
        squad_defaults: The default values of each parameter, by squad index.
        uses_seed: Whether the seed affects an episode. It is false for a model without randomness.
        about: A summary of the simulator, for the report.
        meanings: The documentation of each column, parameter, factor and outcome, for the report.
    """

    name: str
    agents: dict[str, str]
    parameters: dict[str, Parameter]
    outcomes: tuple[str, ...]
    world: dict[str, str] = field(default_factory=dict)
    squads: dict[str, str] = field(default_factory=dict)
    factors: dict[str, Factor] = field(default_factory=dict)
    periods: dict[str, float] = field(default_factory=dict)
    seeded: bool = True
    own_defaults: bool = False
    holds: bool = False
    reward: str | None = None
    vectors: dict[str, int] = field(default_factory=dict)
    categories: dict[str, tuple[str, ...]] = field(default_factory=dict)
    masks: dict[str, str] = field(default_factory=dict)
    births: bool = True
    reuses_ids: bool = False
    squad_names: tuple[str, ...] = ()
    squad_defaults: dict[str, list[float]] = field(default_factory=dict)
    uses_seed: bool = True
    about: str = field(default="", compare=False)
    meanings: dict[str, FieldDocumentation] = field(default_factory=dict, compare=False)

    @classmethod
    def from_dict(cls, data: object) -> Self:
        """Parse and validate `data`, the `description` entry of a hello message."""
        entries = parse_dict(data, "description")
        parameters, factors, periods, vectors, categories, masks = (
            parse_named_dict(entries.get(key) or {}, f"description.{key}")
            for key in ("parameters", "factors", "periods", "vectors", "categories", "masks")
        )
        meanings = parse_named_dict(entries.get("meanings") or {}, "description.meanings")
        tables = {table: _parse_column_types(entries.get(table) or {}, f"description.{table}") for table in TABLE_NAMES}
        column_names = [column for table in tables.values() for column in table]
        declared_columns = parse_names(column_names, "description's columns")
        for column in (*vectors, *categories, *parse_names(list(masks.values()), "description.masks")):
            if column not in declared_columns:
                tables["agents"][column] = DEFAULT_COLUMN_TYPE
        flag_keys = ("seeded", "own_defaults", "holds", "births", "reuses_ids", "uses_seed")
        field_values: dict[str, Any] = {
            key: parse_flag(entries, key, getattr(cls, key), "description") for key in flag_keys
        }
        field_values |= tables
        squad_names = entries.get("squad_names")
        description = cls(
            name=parse_names([entries.get("name", "simulator")], "description.name")[0],
            parameters={k: Parameter.from_dict(v, f"description.parameters.{k}") for k, v in parameters.items()},
            factors={k: Factor.from_dict(v, f"description.factors.{k}") for k, v in factors.items()},
            outcomes=_parse_name_list(entries.get("outcomes"), "description.outcomes"),
            periods=periods,
            reward=entries.get("reward"),
            vectors=vectors,
            categories={k: _parse_name_list(v, f"description.categories.{k}") for k, v in categories.items()},
            masks=masks,
            squad_names=_parse_name_list(squad_names, "description.squad_names") if squad_names else (),
            squad_defaults=_parse_squad_defaults(entries.get("squad_defaults") or {}, "description.squad_defaults"),
            about=parse_text(entries.get("about", ""), "description.about"),
            meanings={k: FieldDocumentation.from_dict(v, f"description.meanings.{k}") for k, v in meanings.items()},
            **field_values,
        )
        description._validate_composite_columns()
        description._validate_special_columns()
        return description

    def _validate_composite_columns(self) -> None:
        for column, length in self.vectors.items():
            is_valid = type(length) is int and 0 < length <= MAX_NAME_COUNT
            require_valid_field(
                is_valid, f"description.vectors.{column}", f"a length from 1 to {MAX_NAME_COUNT}", length
            )
        for name in self.masks:
            is_valid = name in self.parameters and bool(self.parameters[name].choices)
            require_valid_field(
                is_valid, "description.masks", "a map from parameters that have choices to columns", name
            )
        composite_path = "description's vectors, categories and masks"
        for column in parse_names([*self.vectors, *self.categories, *self.masks.values()], composite_path):
            is_valid = column not in ("id", "controlled") and (column not in LABEL_COLUMNS or column in self.categories)
            require_valid_field(is_valid, composite_path, "columns whose names are not reserved", column)
        total_length = sum(self.vectors.values())
        expected = f"of total length at most {MAX_NAME_COUNT}"
        require_valid_field(total_length <= MAX_NAME_COUNT, "description.vectors", expected, total_length)
        parse_names([name for table in self.expanded_columns for name in table], "description's expanded columns")

    def _validate_special_columns(self) -> None:
        columns = tuple(self.columns)
        expected = "declared with a 'controlled' column (1 for agents that take parameters) if 'team' is declared"
        require_valid_field("team" not in columns or "controlled" in columns, "description.agents", expected, columns)
        for column, period in self.periods.items():
            field_path = f"description.periods.{column}"
            is_valid = (column in columns or column in self.vectors) and parse_number(period, field_path) > 0
            require_valid_field(is_valid, field_path, "the positive period of a declared column", period)
        is_valid = self.reward is None or self.reward in columns
        require_valid_field(is_valid, "description.reward", "the name of a declared column", self.reward)

    def to_dict(self) -> dict[str, Any]:
        """Return the wire format, without `about` and `meanings`. Rarely used keys are omitted at their defaults."""
        entries = {key: getattr(self, key) for key in self.__dataclass_fields__} | {
            "parameters": {name: parameter.to_dict() for name, parameter in self.parameters.items()},
            "factors": {name: factor.to_dict() for name, factor in self.factors.items()},
            "outcomes": list(self.outcomes),
            "categories": {name: list(labels) for name, labels in self.categories.items()},
            "squad_names": list(self.squad_names),
        }
        optional_keys = ("reward", "vectors", "categories", "masks", "reuses_ids", "squad_names", "squad_defaults")
        omitted_keys = [key for key in optional_keys if not entries[key]]
        omitted_keys += [key for key in ("births", "uses_seed") if entries[key]]
        return {key: value for key, value in entries.items() if key not in (*omitted_keys, "about", "meanings")}

    def to_wire_dict(self) -> dict[str, Any]:
        """Return the description as a hello message carries it, with its documentation."""
        return self.to_dict() | self.get_documentation()

    def get_documentation(self) -> dict[str, Any]:
        """Return `about` and `meanings`. They are separate from `to_dict`, so editing them invalidates no result."""
        entries = {
            "about": self.about,
            "meanings": {name: documentation.to_dict() for name, documentation in self.meanings.items()},
        }
        return {key: value for key, value in entries.items() if value}

    def expand_column(self, column: str) -> tuple[str, ...]:
        """Return the names of the numeric components of the declared `column`."""
        if column in self.categories and column not in LABEL_COLUMNS:
            return tuple(f"{column}_is_" + re.sub(r"\s", "_", category) for category in self.categories[column])
        mask_lengths = [
            len(self.parameters[name].choices) for name, mask_column in self.masks.items() if mask_column == column
        ]
        if length := mask_lengths[0] if mask_lengths else self.vectors.get(column):
            return tuple(f"{column}_{index}" for index in range(length))
        return (column,)

    @cached_property
    def expanded_columns(self) -> tuple[tuple[str, ...], ...]:
        """For each of `TABLE_NAMES`, the names along the first axis of that table's array in a `State`."""
        return tuple(
            tuple(component for name in getattr(self, table) for component in self.expand_column(name))
            for table in TABLE_NAMES
        )

    @cached_property
    def columns(self) -> dict[str, tuple[int, int]]:
        """For each expanded column, the index of its table in `TABLE_NAMES` and its index within that table."""
        return {
            name: (table_index, row_index)
            for table_index, table in enumerate(self.expanded_columns)
            for row_index, name in enumerate(table)
        }

    @cached_property
    def observable_columns(self) -> frozenset[str]:
        """The columns that a view may use as inputs: all except the reward, the masks, `id` and `controlled`."""
        mask_columns = (component for column in self.masks.values() for component in self.expand_column(column))
        return frozenset(self.columns.keys() - {"id", "controlled", self.reward, *mask_columns})

    @cached_property
    def column_periods(self) -> dict[str, float]:
        """`periods`, keyed by expanded column."""
        return {
            component: period for column, period in self.periods.items() for component in self.expand_column(column)
        }

    @cached_property
    def precision(self) -> type[np.floating[Any]]:
        """The dtype of states and parameters: float32 if that is precise enough for both, and otherwise float64."""
        column_types = (column_type for table in TABLE_NAMES for column_type in getattr(self, table).values())
        is_float32_safe = all(column_type in _FLOAT32_SAFE_TYPES for column_type in column_types)
        if is_float32_safe and all(parameter.fits_float32 for parameter in self.parameters.values()):
            return np.float32
        return np.float64

    def find_differing_keys(self, other: Self) -> list[str]:
        """Return the keys whose values differ in `other`.

        The order of columns and outcomes is significant, because binary tables identify them by position.
        """
        self_dict, other_dict = self.to_dict(), other.to_dict()
        return [
            key
            for key in self_dict | other_dict
            if self_dict.get(key) != other_dict.get(key)
            or (key in TABLE_NAMES and list(self_dict[key]) != list(other_dict[key]))
        ]

    def validate_factors(self, factors: Mapping[str, NDArray[Any]]) -> None:
        """Raise `TurnlinkError` if `factors` contains an undeclared factor or an invalid value."""
        for name, values in factors.items():
            if name not in self.factors:
                raise TurnlinkError(
                    f"factors.{name}: {self.name} declares no such factor; {format_suggestion(name, self.factors)}"
                )
            self.factors[name].validate_values(name, values)


def _parse_name_list(data: object, field_path: str) -> tuple[str, ...]:
    return parse_names(parse_list(data, field_path), field_path)


def _parse_squad_defaults(data: object, field_path: str) -> dict[str, list[float]]:
    """Parse a map from parameter name to a list of default values, indexed by squad number."""
    items = parse_named_dict(data, field_path).items()
    return {
        name: [parse_number(value, f"{field_path}.{name}") for value in parse_list(values, field_path)]
        for name, values in items
    }


def _parse_column_types(data: object, field_path: str) -> dict[str, str]:
    """Parse a table's declaration, which is a list of column names or a map from column name to type."""
    if isinstance(data, list | tuple):
        return dict.fromkeys(parse_names(list(map(to_builtin, data)), field_path), DEFAULT_COLUMN_TYPE)
    columns = {
        name: _normalize_type_name(column_type) for name, column_type in parse_named_dict(data, field_path).items()
    }
    for name, column_type in columns.items():
        expected = f"one of {', '.join(COLUMN_TYPES)} (strings are declared in `categories`, and arrays in `vectors`)"
        require_valid_field(column_type in COLUMN_TYPES, f"{field_path}.{name}", expected, column_type)
    return columns


def _normalize_type_name(column_type: Any) -> Any:
    """Convert a Python or NumPy type to its name in `COLUMN_TYPES`. Other values are returned unchanged."""
    name = np.dtype(column_type).name if isinstance(column_type, type | np.dtype) else column_type
    return "uint8" if name == "bool" else name
