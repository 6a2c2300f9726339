"""Selection of agents by labels such as `squad_is_scouts`, `team_is_1` and `kind_is_medic`."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ...bridge.errors import TurnlinkError, format_suggestion
from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import BoolArray, State
from ..trajectories.squads import get_agent_squad_indices, has_squads

_LABEL_SEPARATOR = "_is_"


def format_label(column_name: str, value: object) -> str:
    """Return the label `<column_name>_is_<value>`, with whitespace in `value` replaced by underscores."""
    return column_name + _LABEL_SEPARATOR + re.sub(r"\s", "_", str(value))


def _get_category_names(description: Description, column_name: str) -> tuple[str, ...]:
    """Return the names of the values of `column_name`, or an empty tuple if it has no named values."""
    return description.categories.get(column_name) or (description.squad_names if column_name == "squad" else ())


def _list_label_columns(description: Description) -> list[str]:
    return [*description.columns, *(["squad"] if has_squads(description) else [])]


def parse_label(description: Description, label: str) -> tuple[str, float] | None:
    """Return the (column, value) pair that `label` denotes, or None if it is not a label of this simulator."""
    if label in description.columns:  # a one-hot column of a category
        return (label, 1) if _LABEL_SEPARATOR in label else None
    for column in _list_label_columns(description):
        if not label.startswith(column + _LABEL_SEPARATOR):
            continue
        category_labels = [format_label(column, name) for name in _get_category_names(description, column)]
        if label in category_labels:
            return column, category_labels.index(label)
        value_text = label.removeprefix(column + _LABEL_SEPARATOR)
        if re.fullmatch(r"-?\d+", value_text):
            value = int(value_text)
            return (column, value) if not category_labels or 0 <= value < len(category_labels) else None
    return None


def compute_label_mask(description: Description, state: State, column_name: str, value: float) -> BoolArray:
    """Return a mask of the agents of `state` whose column `column_name` equals `value`."""
    values = (
        get_agent_squad_indices(description, state)
        if column_name == "squad"
        else state.get_column(description, column_name)
    )
    return np.asarray(values == value)


class AgentGroup(NamedTuple):
    """The agents that have any of `labels` or, if `is_negated`, none of them."""

    labels: tuple[str, ...]
    is_negated: bool = False

    @classmethod
    def from_column_values(cls, description: Description, column_name: str, values: Iterable[object]) -> AgentGroup:
        """Create the group of agents with any of `values` in `column_name`. Raise TurnlinkError if one is unknown."""
        valid_columns = {*_list_label_columns(description), *description.categories}
        if column_name not in valid_columns:
            raise TurnlinkError(
                f"{description.name} has no column {column_name!r}; {format_suggestion(column_name, valid_columns)}"
            )
        labels = {format_label(column_name, value): str(value) for value in values}
        for label, value in labels.items():
            if parse_label(description, label) is None:
                category_names = _get_category_names(description, column_name)
                hint = (
                    format_suggestion(value, category_names)
                    if category_names
                    else f"expected an integer, because {description.name} declares no {column_name} names"
                )
                raise TurnlinkError(f"unknown {column_name} {value!r}; {hint}")
        return cls(tuple(labels))

    @property
    def complement(self) -> AgentGroup:
        return self._replace(is_negated=not self.is_negated)

    def parse_labels(self, description: Description) -> list[tuple[str, float]]:
        """Return the (column, value) pair of each label. Raise TurnlinkError if a label is unknown."""
        parsed_labels = [parse_label(description, label) for label in self.labels]
        if None in parsed_labels:
            unknown_label = self.labels[parsed_labels.index(None)]
            raise TurnlinkError(f"unknown label {unknown_label!r} for {description.name}; expected COLUMN_is_VALUE")
        return [parsed_label for parsed_label in parsed_labels if parsed_label]
