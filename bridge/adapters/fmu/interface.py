"""The mapping of an FMU's variables to parameters, columns, factors and outcomes, as the options select it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import TurnlinkError, prefix_errors
from ...expressions import Expression
from ...protocol.validation import MAX_NAME_COUNT
from .series import InputSeries
from .variables import RESERVED_NAMES, Variable, match_variables

_BASE_MEANINGS = {
    "time": {"meaning": "simulation time", "unit": "s"},
    "start_time": {"meaning": "simulation time at the start of the episode", "unit": "s"},
    "end_time": {"meaning": "simulation time at the end of the episode", "unit": "s"},
    "terminated": {"meaning": "1 if the FMU or the condition of --until ended the episode, else 0"},
    "truncated": {"meaning": "1 if the stop time ended the episode, else 0"},
}
_MAX_TEXT_LENGTH = 2000


@dataclass(frozen=True)
class FmuOptions:
    """The options of `turnlink fmu`, which docs/fmu.md describes. Values and expressions are unparsed text."""

    path: Path
    step_size: float | None = None
    start_time: float | None = None
    stop_time: float | None = None
    tolerance: float | None = None
    input_patterns: Sequence[str] = ()
    output_patterns: Sequence[str] = ()
    factor_patterns: Sequence[str] = ()
    ranges: Mapping[str, str] = field(default_factory=dict)
    start_values: Mapping[str, str] = field(default_factory=dict)
    series_path: Path | None = None
    cost: str | None = None
    final_cost: str | None = None
    integrals: Mapping[str, str] = field(default_factory=dict)
    until: str | None = None
    seed_parameter: str | None = None
    is_isolated: bool = False


class FmuInterface:
    """The validated `options` for an FMU with the given `model_description` and `variables`.

    Attributes:
        variables: All variables by name, with the ranges of `--range`.
        start_values: The values of `--set`, by variable name.
        inputs: The variables that learners set.
        outputs: The variables that learners observe, and whose final values are outcomes.
        factors: The variables that a study may vary.
        integrands: The expression whose time integral is each outcome, including `total_cost` if there is a `--cost`.
        description: The keyword arguments of `episodes`.
    """

    def __init__(self, options: FmuOptions, model_description: Any, variables: Mapping[str, Variable]) -> None:
        self.options = options
        self.variables = dict(variables)
        self._resolve_experiment(model_description.defaultExperiment)
        self._apply_ranges_and_start_values()
        self.series = InputSeries(options.series_path, self.variables) if options.series_path else None
        self.series_names = self.series.names if self.series else []
        self._validate_series()
        self._select_variables()
        self._parse_expressions()
        self.description = self._build_description(model_description)

    def _resolve_experiment(self, default_experiment: Any) -> None:
        def resolve_number(flag: str, value: float | None, attribute: str, default: float | None = None) -> float:
            candidates = (value, getattr(default_experiment, attribute, None), default)
            number = next((float(candidate) for candidate in candidates if candidate is not None), None)
            if number is None:
                raise TurnlinkError(f"the FMU has no default {attribute}; expected {flag} SECONDS")
            if not math.isfinite(number):
                raise TurnlinkError(f"{flag} must be finite, not {number}")
            return number

        options = self.options
        self.start_time = resolve_number("--start", options.start_time, "startTime", 0)
        self.stop_time = resolve_number("--stop", options.stop_time, "stopTime")
        self.step_size = resolve_number("--step", options.step_size, "stepSize")
        self.tolerance = options.tolerance or float(getattr(default_experiment, "tolerance", None) or 0) or None
        duration = self.stop_time - self.start_time
        self.step_count = round(duration / self.step_size) if self.step_size > 0 else 0
        if self.step_count < 1 or not math.isclose(self.step_count * self.step_size, duration):
            raise TurnlinkError(
                f"the time from --start {self.start_time:.15g} to --stop {self.stop_time:.15g} "
                f"must be a positive multiple of --step {self.step_size:.15g}"
            )

    def _match_variables(
        self, flag: str, patterns: Sequence[str], is_candidate: Callable[[Variable], bool], expected: str
    ) -> dict[str, Variable]:
        with prefix_errors(flag):
            return {
                variable.name: variable
                for pattern in patterns
                for variable in match_variables(pattern, filter(is_candidate, self.variables.values()), expected)
            }

    def _apply_ranges_and_start_values(self) -> None:
        declared_variables = dict(self.variables)
        self.start_values: dict[str, Any] = {}
        for pattern, text in self.options.start_values.items():
            for name in self._match_variables("--set", [pattern], lambda item: item.is_settable, "settable variable"):
                with prefix_errors(f"--set {name}"):
                    self.start_values[name] = declared_variables[name].parse_value(text)
        for pattern, text in self.options.ranges.items():
            for name in self._match_variables("--range", [pattern], lambda item: item.is_numeric, "numeric variable"):
                with prefix_errors(f"--range {name}"):
                    self.variables[name] = declared_variables[name].narrow_range(text)

    def _validate_series(self) -> None:
        series, path = self.series, self.options.series_path
        if series and not series.covers_interval(self.start_time, self.stop_time):
            raise TurnlinkError(
                f"{path}: the times span {series.first_time:.15g} to {series.last_time:.15g} s; expected them to cover "
                f"--start {self.start_time:.15g} to --stop {self.stop_time:.15g}. For another unit, write `time [h]`"
            )
        for name in self.start_values.keys() & self.series_names:
            raise TurnlinkError(f"--set {name}: {path} also sets this variable")

    def _select_variables(self) -> None:
        options = self.options

        def select_variables(
            flag: str, patterns: Sequence[str], is_candidate: Callable[[Variable], bool], expected: str, causality: str
        ) -> dict[str, Variable]:
            """Return the candidates that match `patterns`, or without any, those of `causality`."""
            if patterns:
                return self._match_variables(flag, patterns, is_candidate, expected)
            candidates = filter(is_candidate, self.variables.values())
            return {variable.name: variable for variable in candidates if variable.causality == causality}

        assigned_names = {*self.series_names}

        def is_unassigned(variable: Variable) -> bool:
            return variable.is_numeric and variable.is_settable and variable.name not in assigned_names

        seed_patterns = [options.seed_parameter] if options.seed_parameter else []
        self.seed_variables = self._match_variables("--seed-parameter", seed_patterns, is_unassigned, "parameter")
        assigned_names |= self.seed_variables.keys()
        constant_names = {} if options.input_patterns else self.start_values
        self.inputs = select_variables(
            "--input",
            options.input_patterns,
            lambda item: item.is_controllable and is_unassigned(item) and item.name not in constant_names,
            "free input or tunable parameter",
            "input",
        )
        assigned_names |= self.inputs.keys()
        self.factors = select_variables(
            "--factor", options.factor_patterns, is_unassigned, "free settable variable", "parameter"
        )
        self.outputs = select_variables(
            "--output",
            options.output_patterns,
            lambda item: item.is_numeric and item.name not in self.series_names,
            "numeric variable",
            "output",
        )

    def _parse_expressions(self) -> None:
        known_names = [*(name for name, item in self.variables.items() if item.is_numeric), "time", "terminated"]
        self.sampled_names = list(self.outputs)

        def parse_expression(flag: str, text: str) -> Expression:
            with prefix_errors(flag):
                expression = Expression(text)
                expression.validate_names(known_names, "variable")
            self.sampled_names += [name for name in expression.names if name in self.variables]
            return expression

        options = self.options
        self.integrands = {} if options.cost is None else {"total_cost": parse_expression("--cost", options.cost)}
        for name, text in options.integrals.items():
            if name in (*RESERVED_NAMES, *self.variables):
                raise TurnlinkError(f"--integral {name}: the name is reserved or is that of a variable")
            self.integrands[name] = parse_expression(f"--integral {name}", text)
        self.final_cost = None if options.final_cost is None else parse_expression("--final-cost", options.final_cost)
        self.until = None if options.until is None else parse_expression("--until", options.until)
        self.has_cost = options.cost is not None or options.final_cost is not None

    def _build_description(self, model_description: Any) -> dict[str, Any]:
        columns = self.outputs | {name: self.variables[name] for name in self.series_names}
        meanings = {name: item.build_documentation() for name, item in (self.factors | self.inputs | columns).items()}
        integral_meanings = {name: f"the time integral of {integrand}" for name, integrand in self.integrands.items()}
        if self.final_cost is not None:
            terms = (integral_meanings.get("total_cost"), f"the final value of {self.final_cost}")
            integral_meanings["total_cost"] = ", plus ".join(filter(None, terms))
        meanings |= {name: {"meaning": text} for name, text in integral_meanings.items()} | _BASE_MEANINGS
        for name in self.outputs:
            meanings[f"outcomes.{name}"] = meanings[name] | {
                "meaning": f"{meanings[name]['meaning'] or name}, at the end"
            }
        meanings = {name: entry | {"meaning": entry["meaning"][:_MAX_TEXT_LENGTH]} for name, entry in meanings.items()}
        if len(meanings) > MAX_NAME_COUNT:
            raise TurnlinkError(
                f"the FMU has {len(self.factors):,} parameters and {len(self.outputs):,} outputs, which exceeds the "
                f"limit of {MAX_NAME_COUNT:,} names; select some with --factor and --output"
            )
        start_time_spec = {}
        if self.series:
            latest_start_time = max(self.series.last_time - (self.stop_time - self.start_time), self.series.first_time)
            start_time_spec = {"low": self.series.first_time, "high": latest_start_time}
        return {
            "name": model_description.modelName or self.options.path.stem,
            "about": (model_description.description or "")[:_MAX_TEXT_LENGTH],
            "agents": ["time", *columns, *(["reward"] if self.has_cost else [])],
            "reward": "reward" if self.has_cost else None,
            "categories": {name: list(variable.items) for name, variable in columns.items() if variable.items},
            "parameters": {
                name: variable.build_parameter_spec(self.start_values.get(name))
                for name, variable in self.inputs.items()
            },
            "factors": {name: variable.build_factor_spec() for name, variable in self.factors.items()}
            | {"start_time": start_time_spec},
            "outcomes": [*integral_meanings, *self.outputs, "end_time", "terminated", "truncated"],
            "uses_seed": bool(self.seed_variables),
            "meanings": meanings,
        }
