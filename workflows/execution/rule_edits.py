"""The rules that the extractor `edit` starts from, and the measurement of its edits on the test episodes."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.description import Description
from ...learner.loading.controllers import Controller
from ...learner.loading.rule_text import RuleTextParser, format_policy, get_source_text
from ...learner.policies import RuleList
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.training.criterion import evaluate_outcome
from ...learner.trajectories.schedule import Schedule
from ...rules.editing.search import EditedRules
from ...rules.measurement import ExtractionResult, MeasuredEdit, format_gain_interval
from ..config.study import Study
from .rule_comparison import Outcomes, RuleComparison


def find_typed_baseline(study: Study) -> str | None:
    """Return the path of the first of the study's `baselines` that is a file of typed rules, or None."""
    return next((reference for reference in study.baselines.values() if reference.lower().endswith(".txt")), None)


def load_start_rules(reference: str, description: Description) -> RuleList:
    """Load the rules at `reference` with their `source_text`. Raise TurnlinkError for any other kind of controller."""
    controller = Controller(reference)
    if isinstance(source := controller.source, RuleTextParser):
        text = source.text
    elif isinstance(source, RuleList):
        text = get_source_text(source) or format_policy(source)
    else:
        raise TurnlinkError(
            f"cannot start from {reference}, because only rules can be edited; expected typed rules (.txt) or a rule "
            f"list's policy file. `turnlink extract STUDY {reference} --out rules.txt` converts it to rules"
        )
    rules = controller.build_policy_for_simulator(description)
    assert isinstance(rules, RuleList)
    rules.source_text = text
    return rules


def measure_edits(
    study: Study, runner: EpisodeRunner, edited_rules: EditedRules, test_schedule: Schedule, result: ExtractionResult
) -> ExtractionResult:
    """Play `test_schedule` with each version of `edited_rules`, and add the edits and their gains to `result`.

    Each gain is over the rules with all earlier edits, so the gains add up to the total.
    """
    if not edited_rules.descriptions:
        note = "No edit improved your rules significantly on validation episodes. More `rule_episodes` may find one."
        return result._replace(edits=(), notes=(note,))
    comparison = RuleComparison(study, runner.coupling.description, test_schedule)
    objective = comparison.objective
    outcomes = [runner.run_episodes(rules, test_schedule).outcomes for rules in edited_rules.versions]
    edits = [
        MeasuredEdit(description, *(value + 0.0 for value in comparison.estimate_loss(before, after)))
        for description, (before, after) in zip(edited_rules.descriptions, pairwise(outcomes), strict=True)
    ]
    total_gain = format_gain_interval(*comparison.estimate_loss(outcomes[0], outcomes[-1]))
    notes = [
        f"Together: gain {total_gain}; {_format_mean_change(objective.measure, outcomes)}.",
        *(
            f"For {constraint.text}: {_format_mean_change(constraint.criterion.outcome, outcomes)}."
            for constraint in objective.constraints
        ),
        *(
            f"Edit {number} has no significant gain on the test episodes."
            for number, edit in enumerate(edits, 1)
            if not edit.ci_low > 0
        ),
        f"A gain is the {'increase' if objective.is_maximized else 'decrease'} in {objective.measure} after the edits "
        f"above it, on {len(test_schedule.seeds):,} test episodes that selected no edit.",
    ]
    criteria = list(dict.fromkeys((comparison.measure, *objective.tradeoff)))
    warnings = comparison.describe_losses(outcomes[-1], outcomes[0], "the rules before the edits", criteria)
    warnings += [
        f"These rules violate {constraint.text} on the test, and the rules before the edits do not."
        for constraint in comparison.find_violations(outcomes[-1])
        if constraint not in comparison.find_violations(outcomes[0])
    ]
    return result._replace(edits=tuple(edits), notes=tuple(notes), warnings=(*result.warnings, *warnings))


def _format_mean_change(outcome_name: str, outcomes: Sequence[Outcomes]) -> str:
    first_mean, last_mean = (np.nanmean(evaluate_outcome(outcomes[index], outcome_name)) for index in (0, -1))
    return f"the mean of {outcome_name} went from {first_mean:z.5g} to {last_mean:z.5g}"
