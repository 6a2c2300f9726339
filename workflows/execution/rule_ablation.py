"""Rule ablation: the loss in the test measure when one rule is removed from a list."""

from typing import Any

import numpy as np

from ...learner.policies import Rule, RuleList
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.trajectories.schedule import Schedule
from ..config.study import Study
from .rule_comparison import RuleComparison

_MIN_EPISODES_PER_RULE = 2  # the minimum for a confidence interval


def ablate_rule(rules: RuleList, rule_index: int) -> tuple[Rule, ...]:
    """Return `rules` without the rule at `rule_index`. A removed last rule is replaced by the default values."""
    remaining_rules = rules.rules[:rule_index] + rules.rules[rule_index + 1 :]
    if rule_index < len(remaining_rules):
        return remaining_rules
    return (*remaining_rules, Rule((), tuple(rules.signature.defaults.tolist())))


def compute_ablation_losses(
    study: Study, runner: EpisodeRunner, rules: RuleList, test_schedule: Schedule, outcomes: dict[str, Any]
) -> list[dict[str, Any]]:
    """Estimate the ablation loss of each rule, on one sample of the test episodes that all rules share.

    `outcomes` are those of the complete rule list on `test_schedule`.

    Returns:
        For each rule, its `loss`, which is positive if the rule improves the measure, the confidence limits `low` and
        `high`, and the number of `episodes`. If the budget is too small, no episode is run and the estimates are None.
    """
    rule_count = len(rules.rules)
    test_episode_count = len(test_schedule.seeds)
    sample_size = min(study.get_ablation_budget(test_episode_count) // rule_count, test_episode_count)
    if sample_size < _MIN_EPISODES_PER_RULE:
        return [{"loss": None, "low": None, "high": None, "episodes": 0} for _ in range(rule_count)]
    # Sample at random, because the rows of a design may be sorted.
    sample_indices = np.sort(np.random.default_rng(0).choice(test_episode_count, sample_size, replace=False))
    ablated_population = RuleList(rules.signature, [ablate_rule(rules, rule_index) for rule_index in range(rule_count)])
    schedule = test_schedule.select_rows(np.tile(sample_indices, rule_count))._replace(
        member_indices=np.repeat(np.arange(rule_count, dtype=np.int32), sample_size)
    )
    comparison = RuleComparison(study, runner.coupling.description, test_schedule)
    measure = comparison.objective.measure
    ablated_values = np.full((rule_count, test_episode_count), np.nan)
    ablated_outcomes = runner.run_episodes(ablated_population, schedule).outcomes
    ablated_values[:, sample_indices] = ablated_outcomes[measure].reshape(rule_count, sample_size)
    sample_mask = np.isin(np.arange(test_episode_count), sample_indices)[None]
    losses = (comparison.estimate_loss({measure: values}, outcomes, mask=sample_mask) for values in ablated_values)
    return [
        {"loss": loss + 0.0, "low": ci_low + 0.0, "high": ci_high + 0.0, "episodes": sample_size}
        for loss, ci_low, ci_high in losses
    ]
