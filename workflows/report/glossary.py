"""Lookup of the meaning, unit and range of each name in the report."""

import re
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.description import Description, Parameter
from ...bridge.protocol.field_documentation import FieldDocumentation
from ...common import plugins
from ...learner.policies.base import PREVIOUS_PREFIX
from ...learner.policies.composite import DEFAULT_VALUE_PREFIX, EPISODE_DRAW_INPUT
from ...learner.policies.input_encoding import EncodedInput
from ...simulator.grid.scenario import GridScenario
from ...simulator.mixture import SCENARIO_FACTOR
from ..config.study import Study
from .descriptions import evasion, grid, views
from .number_format import compute_min_spacing, format_number

if TYPE_CHECKING:
    from ..analysis.study_results import StudyResults

_MAX_LISTED_CHOICES = 12
_QUALIFIERS_BY_PREFIX = {
    PREVIOUS_PREFIX: "as it was at the last decision",
    DEFAULT_VALUE_PREFIX: "as the simulator itself sets it",
}


class Glossary:
    """The documentation of a study's fields, merged from the simulator, the views and the built-in descriptions.

    An undocumented name gets an empty `FieldDocumentation`.

    Args:
        study: The study, whose scenarios determine which built-in descriptions apply.
        description: The simulator's description, whose `meanings` override the built-in ones.
        factor_names: The settings that vary as factors. They are cited by name, not by their value in the scenario.

    Attributes:
        game: The name of the built-in simulator, or None for an external simulator.
        simulator_summary: A paragraph that describes the simulator.
    """

    def __init__(self, study: Study, description: Description, factor_names: Collection[str] = ()) -> None:
        self._scenarios = study.scenario or {}
        self._description = description
        self._factor_names = factor_names
        self.game = next((settings.get("game", "grid") for settings in self._scenarios.values()), None)
        docs_module = {"grid": grid, "evasion": evasion}.get(self.game or "")
        self.simulator_summary: str = docs_module.SUMMARY if docs_module else self._description.about
        built_in_entries = docs_module.VARIABLE_DOCS if docs_module else {}
        self._entries: dict[str, FieldDocumentation] = built_in_entries | self._description.meanings

    @classmethod
    def from_results(cls, results: StudyResults) -> Self:
        return cls(results.study, results.description, results.test_schedules[1].factors)

    @cached_property
    def grid_scenarios(self) -> dict[str, GridScenario]:
        """The study's scenarios by name, or {} if the simulator is not the built-in grid world."""
        scenarios = self._scenarios if self.game == "grid" else {}
        return {name: GridScenario.model_validate(settings) for name, settings in scenarios.items()}

    def _get_entry(self, group: str, name: str) -> FieldDocumentation:
        """Return the entry for `group.name`, falling back to the one for `name`."""
        return self._entries.get(f"{group}.{name}") or self._entries.get(name) or FieldDocumentation()

    def describe_parameter(self, name: str) -> FieldDocumentation:
        return self._get_entry("parameters", name)

    def describe_factor(self, name: str) -> FieldDocumentation:
        if self.game and name == SCENARIO_FACTOR:
            return FieldDocumentation("which scenario is played")
        return (grid.describe_factor(name) if self.grid_scenarios else None) or self._get_entry("factors", name)

    def describe_outcome(self, name: str) -> FieldDocumentation:
        """Document an outcome. On the grid, `success` is described by the scenarios' success criteria."""
        if name == "success" and self.grid_scenarios:
            criteria = {
                scenario: grid.describe_success_criterion(settings, self._factor_names)
                for scenario, settings in self.grid_scenarios.items()
            }
            if len(set(criteria.values())) == 1:
                return FieldDocumentation(next(iter(criteria.values())))
            return FieldDocumentation("; ".join(f"in {scenario}, {text}" for scenario, text in criteria.items()))
        if name in self._description.outcomes:
            return self._get_entry("outcomes", name)
        return FieldDocumentation("computed from each episode's outcomes")

    def describe_input(self, name: str, view: str | None) -> FieldDocumentation:
        """Document an input of a policy that uses `view`. An input of the view shadows a column of the same name."""
        if view_entry := _get_view_input_docs(view).get(name):
            if name in self._description.meanings and name not in self._description.columns:
                return self._description.meanings[name]
            distance_unit = self._entries.get("x", FieldDocumentation()).unit
            if view_entry.unit == views.DISTANCE_UNIT and distance_unit:
                return view_entry._replace(unit=distance_unit)
            return view_entry
        if name in self._entries and (name in self._description.columns or not name.startswith(PREVIOUS_PREFIX)):
            return self._entries[name]
        return self._describe_component(name) or self._describe_derived_input(name, view)

    def _describe_component(self, name: str) -> FieldDocumentation | None:
        """Document one component of a vector or categorical column, or return None if `name` is not one."""
        description = self._description
        for column in (*description.vectors, *description.categories):
            if name in (components := description.expand_column(column)) and name != column:
                column_entry = self._entries.get(column, FieldDocumentation())
                index = components.index(name)
                parenthetical = f" ({column_entry.meaning})" if column_entry.meaning else ""
                if column in description.vectors:
                    return column_entry._replace(meaning=f"number {index} of {column}{parenthetical}, counting from 0")
                category = description.categories[column][index]
                return FieldDocumentation(f"1 if {column}{parenthetical} is {category}, else 0", "", 0, 1)
        return None

    def _describe_derived_input(self, name: str, view: str | None) -> FieldDocumentation:
        """Document an input that turnlink can add to any view, such as a previous value or an indicator."""
        if name in self._description.columns:
            return FieldDocumentation()
        if name == EPISODE_DRAW_INPUT:
            meaning = "a random number, drawn once an episode, by which a mixture picks its policy"
            return FieldDocumentation(meaning, "", 0, 1)
        source_name, encoding, fill_value = EncodedInput.from_name(name)
        if encoding == "missing":
            return FieldDocumentation(f"1 if {source_name} is missing, else 0", "", 0, 1)
        if encoding == "infinite":
            return FieldDocumentation(f"the sign of {source_name} if it is infinite, else 0", "", -1, 1)
        if encoding == "filled":
            entry = self.describe_input(source_name, view)
            meaning = f"{source_name}, or {fill_value:g} if it is missing or infinite"
            return entry._replace(meaning=f"{meaning}: {entry.meaning}" if entry.meaning else meaning)
        for prefix, qualifier in _QUALIFIERS_BY_PREFIX.items():
            if not name.startswith(prefix):
                continue
            base_name = name.removeprefix(prefix)
            if parameter := self._description.parameters.get(base_name):
                unit = self.describe_parameter(base_name).unit
                return FieldDocumentation(f"the parameter {base_name} {qualifier}", unit, parameter.low, parameter.high)
            base_entry = self.describe_input(base_name, view)
            suffix = f": {base_entry.meaning}" if base_entry.meaning else ""
            return base_entry._replace(meaning=f"{base_name} {qualifier}{suffix}")
        if indicator_match := re.fullmatch(r"(.+?)_is_(.+)", name):
            column, value = indicator_match.groups()
            return FieldDocumentation(f"1 if the agent's {column} is {value}, else 0", "", 0, 1)
        return FieldDocumentation()


def _get_view_input_docs(view: str | None) -> dict[str, FieldDocumentation]:
    """Return the documentation of the inputs of `view`. A plugin may provide it in a class attribute `meanings`."""
    if view is None or view in views.INPUT_DOCS:
        return views.INPUT_DOCS.get(view or "", {})
    try:
        declared_docs = getattr(plugins.load_plugin("view", view), "meanings", {})
    except TurnlinkError:  # The plugin has been uninstalled since the study ran.
        return {}
    return {
        name: FieldDocumentation.from_dict(entry, f"the view {view}: meanings.{name}")
        for name, entry in declared_docs.items()
    }


def format_label_with_unit(name: str, documentation: FieldDocumentation) -> str:
    return f"{name} ({documentation.unit})" if documentation.unit not in ("", name) else name


def format_range(low: float | None, high: float | None) -> str:
    """Format the range from `low` to `high`, either of which is None if it is unbounded."""
    if low is None:
        return "" if high is None else f"up to {format_number(high)}"
    if high is None:
        return f"{format_number(low)} or more"
    if low < high:
        return f"{format_number(low, high - low, 3)} to {format_number(high, high - low, 3)}"
    return format_number(low)


def format_choices(choices: Iterable[Any]) -> str:
    """Format `choices` as "a, b or c", or as their count and endpoints if there are many."""
    values = list(choices)
    resolution = compute_min_spacing(value for value in values if not isinstance(value, str))
    labels = [str(value) if isinstance(value, str | bool) else format_number(value, resolution) for value in values]
    if len(labels) > _MAX_LISTED_CHOICES:
        return f"{len(labels):,} values, from {labels[0]} to {labels[-1]}"
    return " or ".join(filter(None, [", ".join(labels[:-1]), labels[-1]]))


def format_parameter_range(parameter: Parameter) -> str:
    """Format the choices of `parameter`, or its range and scale."""
    if 0 < len(parameter.labels) <= _MAX_LISTED_CHOICES:
        return format_choices(f"{choice:g} ({parameter.get_label(choice)})" for choice in parameter.choices)
    if parameter.choices:
        return format_choices(parameter.choices)
    suffix = ", integer" if parameter.whole else ", on a log scale" if parameter.scale == "log" else ""
    return format_range(parameter.low, parameter.high) + suffix
