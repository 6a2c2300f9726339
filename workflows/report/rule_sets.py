"""Formatting of rule sets for the report, and the glossary of the names that they use."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...bridge.protocol.description import Parameter
from ...bridge.protocol.field_documentation import FieldDocumentation
from ...learner.policies import Policy, RuleList
from ...learner.policies.serialization import deserialize_policy
from ...learner.rollout.recording import Recording
from ..analysis.study_results import StudyResults
from ..statistics import GainEstimate
from .formatting import format_gain, format_percentage
from .glossary import Glossary, format_parameter_range, format_range
from .rule_movement import describe_movement_by_rule

MAX_DISPLAYED_RULES = 60
_MAX_GLOSSARY_ROWS = 100
_MISSING_DESCRIPTION = "not described by the simulator"


class FormattedRule(NamedTuple):
    """The display texts of one rule, each of which is empty if it is unknown, and the numbers that rank it.

    Attributes:
        condition: The IF clause, which is empty for a default rule.
        action: The parameter assignments.
        firing_rate: The percentage of turns on which the rule fired.
        ablation_loss: The loss in the measure when only this rule is removed.
        ablation_interval: The confidence interval of `ablation_loss`.
        movement_description: A sentence on the mean movement of grid agents when the rule fired.
        firing_fraction: `firing_rate` as a number, or 0 if it is unknown.
        importance: `ablation_loss` as a number, or 0 if it is unknown.
        is_important: Whether the confidence interval of the loss is above 0.
    """

    condition: str
    action: str
    firing_rate: str
    ablation_loss: str
    ablation_interval: str
    movement_description: str
    firing_fraction: float
    importance: float
    is_important: bool


class FormattedRuleSet(NamedTuple):
    """A rule list formatted for display.

    Attributes:
        policy: The complete rule list.
        rules: The first `MAX_DISPLAYED_RULES` rules.
        notes: The first `MAX_DISPLAYED_RULES` diagnostic messages of the extractor.
        warnings: A sentence for each policy that is significantly better than the rules.
        recording: The recorded test episodes of `policy`, if any.
        ablation_episode_count: The minimum number of episodes in any rule's ablation, or 0 if none was run.
        edit_rows: For edited rules, the description of each edit, and its gain with the confidence interval.
    """

    policy: RuleList
    rules: list[FormattedRule]
    notes: list[str]
    warnings: list[str]
    recording: Recording | None
    ablation_episode_count: int
    edit_rows: list[list[Any]]


def format_rule_set(
    results: StudyResults, extraction: Mapping[str, Any], recording: Recording | None = None
) -> FormattedRuleSet:
    """Format `extraction`, the result of the `extract` step, with movement descriptions if `recording` is given."""
    policy = deserialize_policy(extraction["policy"])
    assert isinstance(policy, RuleList)
    firing_rates = dict(enumerate(extraction.get("shares", ())))
    ablations = dict(enumerate(extraction.get("worth", ())))
    movements = {}
    if recording and Glossary.from_results(results).grid_scenarios:
        movements = describe_movement_by_rule(recording)
    rules = []
    for index, line in enumerate(policy.lines()[:MAX_DISPLAYED_RULES]):
        condition, action = _split_rule_line(line)
        firing_rate = format_percentage(firing_rates.get(index, math.nan))
        loss = _get_ablation_loss(ablations.get(index))
        loss_text, interval = format_gain(results, loss) if loss else ("", "")
        texts = condition, action, firing_rate, loss_text, interval, movements.get(index, "")
        is_important = bool(loss and loss.ci_low > 0)
        rules.append(FormattedRule(*texts, firing_rates.get(index, 0), loss.gain if loss else 0, is_important))
    notes = list(extraction.get("notes", ()))[:MAX_DISPLAYED_RULES]
    ablation_episode_count = min((ablation["episodes"] for ablation in ablations.values()), default=0)
    edit_rows = [
        [edit["edit"], format_gain(results, GainEstimate(edit["gain"], edit["low"], edit["high"]))]
        for edit in extraction.get("edits", ())
    ]
    return FormattedRuleSet(
        policy, rules, notes, list(extraction.get("warnings", ())), recording, ablation_episode_count, edit_rows
    )


def _split_rule_line(line: str) -> tuple[str, str]:
    """Split the text of a rule into its condition, which is empty for a default rule, and its action."""
    if line.startswith("IF "):
        condition, separator, action = line.rpartition(" THEN ")
        return condition, separator.lstrip() + action
    return "", line


def _get_ablation_loss(ablation: Mapping[str, Any] | None) -> GainEstimate | None:
    """Return the loss and confidence interval of a rule's `ablation`, or None if it was not measured."""
    if not ablation or ablation["loss"] is None:
        return None
    return GainEstimate(ablation["loss"], ablation["low"], ablation["high"])


def build_glossary_rows(
    results: StudyResults, policies: Iterable[Policy], recordings: Iterable[Recording | None]
) -> list[list[Any]]:
    """Build a row (name, meaning, unit, range) for each input and output of `policies`.

    `recordings` supply the observed range of each input, which is shown if it differs from the declared range. They
    hold few episodes, so the range is extended to the thresholds of the rules.
    """
    glossary = Glossary.from_results(results)
    observed_ranges = _compute_input_ranges([recording for recording in recordings if recording])
    inputs: dict[str, FieldDocumentation] = {}
    outputs: dict[str, Parameter] = {}
    thresholds: dict[str, list[float]] = {}
    for policy in policies:
        signature = policy.drop_unused_inputs().signature if isinstance(policy, RuleList) else policy.signature
        inputs |= {name: glossary.describe_input(name, signature.view) for name in signature.inputs}
        outputs |= signature.outputs
        for name, threshold in _iter_thresholds(policy):
            thresholds.setdefault(name, []).append(threshold)
    rows: list[list[Any]] = []
    for name, documentation in sorted(inputs.items())[:_MAX_GLOSSARY_ROWS]:
        declared_range = format_range(documentation.low, documentation.high)
        observed_range = format_range(*observed_ranges[name]) if name in observed_ranges else ""
        observed_text = f"{observed_range} observed" if observed_range not in ("", declared_range) else ""
        if observed_text:
            values = [*observed_ranges[name], *thresholds.get(name, ())]
            if (extended_range := format_range(min(values), max(values))) != observed_range:
                observed_text = f"{extended_range} with the rules' thresholds; {observed_text}"
        range_cell = (declared_range, observed_text) if declared_range else observed_text
        rows.append([name, documentation.meaning or _MISSING_DESCRIPTION, documentation.unit, range_cell])
    for name, parameter in list(outputs.items())[:_MAX_GLOSSARY_ROWS]:
        documentation = glossary.describe_parameter(name)
        meaning = documentation.meaning or _MISSING_DESCRIPTION
        rows.append([(name, "set by the rules"), meaning, documentation.unit, format_parameter_range(parameter)])
    return rows


def _iter_thresholds(policy: Policy) -> Iterator[tuple[str, float]]:
    """Yield the input name and threshold of each condition on a single input, if `policy` is a rule list."""
    for rule in policy.rules if isinstance(policy, RuleList) else ():
        for terms, _, threshold in rule.linear_conditions:
            if len(terms) == 1 and terms[0][1]:
                yield terms[0][0], threshold / terms[0][1]


def _compute_input_ranges(recordings: list[Recording]) -> dict[str, tuple[float, float]]:
    """Compute the minimum and maximum of each input's finite values in `recordings`."""
    ranges: dict[str, tuple[float, float]] = {}
    for recording in recordings:
        for name, column in zip(recording.signature.inputs, recording.turns.inputs, strict=True):
            if len(values := column[np.isfinite(column)]):
                low, high = ranges.get(name, (np.inf, -np.inf))
                ranges[name] = min(low, float(values.min())), max(high, float(values.max()))
    return ranges
