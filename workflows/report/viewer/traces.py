"""The variables that the viewer charts over time: decisions, the rule that fired, and inputs."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ....bridge.protocol.description import Description, Parameter
from ....learner.loading.clause_parser import LABEL_PATTERN
from ....learner.policies import Policy
from ....learner.policies.base import find_lagged_output
from ....learner.rollout.recording import Recording
from ...config.study import Study
from ..glossary import Glossary
from .episode_replay import EpisodeReplay
from .rounding import round_for_json, round_parameter_values
from .scene import has_positions

_MAX_TRACES_PER_KIND = 16  # for parameters and columns; the inputs that rules use are not limited


class Trace(NamedTuple):
    """A charted variable. Its `kind` is "parameter", "rule", "input" (of the policy) or "column" (of the state)."""

    kind: str
    name: str


class TraceBuilder:
    """The selection of each policy's traces, and the computation of their values.

    Every policy shows its parameters. A rule-based policy also shows the rule that fired and the inputs that its rules
    use. If the agents have no positions, every policy also shows the state's columns.

    Args:
        study: The study, which supplies the documentation of the variables.
        runs: Each policy and its recording, by display label.

    Attributes:
        traces_by_policy: The traces of each policy, by display label.
        truncation_note: The text to display if `_MAX_TRACES_PER_KIND` excluded any trace, and otherwise "".
    """

    def __init__(self, study: Study, runs: Mapping[str, tuple[Policy, Recording]]) -> None:
        recordings = {label: recording for label, (_, recording) in runs.items()}
        self._description = description = next(iter(recordings.values())).description
        self._glossary = Glossary(study, description)
        self._views = {label: recording.signature.view for label, recording in recordings.items()}
        rule_inputs = {label: _find_rule_inputs(policy, recording) for label, (policy, recording) in runs.items()}
        column_names = _select_state_columns(description, {name for names in rule_inputs.values() for name in names})
        parameter_names = list(
            dict.fromkeys(name for recording in recordings.values() for name in recording.signature.outputs)
        ) or list(description.parameters)
        self.traces_by_policy: dict[str, list[Trace]] = {}
        self.truncation_note = ""
        if max(len(parameter_names), len(column_names)) > _MAX_TRACES_PER_KIND:
            self.truncation_note = (
                f"At most {_MAX_TRACES_PER_KIND} parameters are drawn, and {_MAX_TRACES_PER_KIND} inputs "
                "besides those that the rules use."
            )
        column_names = column_names[:_MAX_TRACES_PER_KIND]
        for label, recording in recordings.items():
            names_by_kind = {
                # With `own_defaults`, the value of a parameter that the policy does not set is unknown.
                "parameter": [
                    name
                    for name in parameter_names
                    if name in recording.signature.outputs or not description.own_defaults
                ][:_MAX_TRACES_PER_KIND],
                "rule": ["rule"] if has_fired_rules(recording) else [],
                "column": column_names,
                "input": [name for name in rule_inputs[label] if name not in column_names],
            }
            self.traces_by_policy[label] = [
                Trace(kind, name) for kind, names in names_by_kind.items() for name in names
            ]

    def describe_traces(self, policy_label: str) -> list[dict[str, Any]]:
        """Return the kind, name and documentation of each trace of a policy, and the scale of each parameter."""
        return [self._describe_trace(policy_label, trace) for trace in self.traces_by_policy[policy_label]]

    def compute_values(self, policy_label: str, replay: EpisodeReplay) -> list[list[float | None]]:
        """Return the rounded values of a policy's traces, indexed [trace][row of `replay`], with None if missing."""
        return [self._compute_trace_values(trace, replay) for trace in self.traces_by_policy[policy_label]]

    def _describe_trace(self, policy_label: str, trace: Trace) -> dict[str, Any]:
        metadata: dict[str, Any] = trace._asdict()
        if trace.kind == "rule":
            return metadata | {"meaning": "the number of the rule that fired"}
        if trace.kind == "parameter":
            parameter = self._description.parameters[trace.name]
            documentation = self._glossary.describe_parameter(trace.name)
            metadata |= {"range": [float(parameter.low), float(parameter.high)], "isLogScale": parameter.scale == "log"}
            metadata |= _describe_labels(parameter)
        else:
            view = self._views[policy_label] if trace.kind == "input" else None
            documentation = self._glossary.describe_input(trace.name, view)
            if trace.kind == "input":
                metadata |= _describe_labels(find_lagged_output(trace.name, self._description.parameters))
        return metadata | {"meaning": documentation.meaning, "unit": documentation.unit}

    def _compute_trace_values(self, trace: Trace, replay: EpisodeReplay) -> list[float | None]:
        signature = replay.recording.signature
        if trace.kind == "rule":
            rule_numbers = np.where(replay.decisions.rule < 0, np.nan, replay.decisions.rule + 1)
            return round_for_json(replay.forward_fill(rule_numbers))
        if trace.kind == "input":
            return round_for_json(replay.forward_fill(replay.decisions.inputs[signature.inputs.index(trace.name)]))
        if trace.kind == "column":
            return round_for_json(np.where(replay.controlled_mask, replay.get_column(trace.name), np.nan))
        parameter = self._description.parameters[trace.name]
        if trace.name in signature.outputs:
            return round_parameter_values(parameter, replay.outputs[list(signature.outputs).index(trace.name)])
        return round_parameter_values(parameter, np.where(replay.decision_mask, parameter.default, np.nan))


def _describe_labels(parameter: Parameter | None) -> dict[str, Any]:
    """Return the entry `labels` of a trace, a list of [choice, label], or {} if `parameter` has no labels."""
    if not parameter or not parameter.labels:
        return {}
    return {"labels": sorted(zip(map(float, parameter.choices), parameter.labels, strict=True))}


def has_fired_rules(recording: Recording) -> bool:
    """Return whether a rule made any decision in `recording`."""
    return bool(np.any(recording.turns.rule >= 0))


def _find_rule_inputs(policy: Policy, recording: Recording) -> list[str]:
    """Return the inputs that the rules of `policy` mention, or [] if no rule fired in `recording`."""
    if not has_fired_rules(recording):
        return []
    text = "\n".join(re.sub(LABEL_PATTERN, "", line) for line in policy.lines())
    return [name for name in recording.signature.inputs if re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", text)]


def _select_state_columns(description: Description, rule_inputs: set[str]) -> list[str]:
    """Return the columns to chart if there is no map: the reward and `rule_inputs` first, then the observable ones."""
    if has_positions(description):
        return []
    priority_names = {description.reward, *rule_inputs}
    column_names = [
        name
        for name in description.columns
        if (name in description.observable_columns or name in priority_names) and name not in ("id", "controlled")
    ]
    return sorted(column_names, key=lambda name: name not in priority_names)
