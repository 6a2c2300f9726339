"""A learning agent of the evolutionary multi-agent system (Froelich and others, sections 3 and 4)."""

from typing import Any

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ..policies.classifier_system import RuleBase

PRUNING_PERIOD = 100  # episodes
MIN_RULE_WEIGHT = 30
MIN_RULE_USES = 5
MAX_RULES = 400
_WEIGHT, _USE_COUNT = -2, -1  # the last columns of `EmasAgent._rules`


class EmasAgent:
    """An agent with inherited genes and a rule base that it learns.

    Attributes:
        genes: The sensitivity (row 0) and importance (row 1) of each input.
        energy: The accumulated reward minus costs. The agent reproduces above a threshold and is removed at 0.
        age: The number of episodes played.
        history: The age, fraction of episodes rewarded and rule count after each update.
    """

    def __init__(self, genes: Float64Array, energy: float, output_count: int) -> None:
        self.genes = genes
        self.energy = energy
        self.age = 0
        self._input_count = genes.shape[1]
        # Columns: the input pattern, the output values, the weight and the use count.
        self._rules = np.empty((0, self._input_count + output_count + 2))
        self.history: list[tuple[int, float, int]] = []

    @property
    def exploration_rate(self) -> float:
        return 0.3 / (1 + self.age / 100)

    def build_rule_base(self, input_scales: Float64Array, apply_pruning: bool = False) -> RuleBase:
        """Return the rule base, with sensitivities scaled by `input_scales`.

        If `apply_pruning`, keep only the rules that pruning retains or, if none, those with at least the median weight.
        """
        rules = self._rules
        if apply_pruning and len(rules):
            retention_mask = self._compute_retention_mask()
            weights = rules[:, _WEIGHT]
            rules = rules[retention_mask if retention_mask.any() else weights >= np.median(weights)]
            rules = rules[np.argsort(-rules[:, _WEIGHT], kind="stable")]
        return RuleBase(
            self.genes[0] * input_scales,
            self.genes[1],
            rules[:, : self._input_count],
            rules[:, self._input_count : _WEIGHT],
            rules[:, _WEIGHT],
        )

    def load_rule_base(self, rule_base: RuleBase, input_scales: Float64Array) -> None:
        """Set the genes and rules from `rule_base`, the result of an earlier stage."""
        self.genes = np.array([rule_base.half_widths / input_scales, rule_base.input_importances])
        self._rules = np.column_stack(
            [rule_base.patterns, rule_base.output_values, rule_base.selection_weights, rule_base.selection_weights]
        )

    def update_rules(
        self, rewarded_mask: Any, episode_indices: Any, rule_indices: Any, explored_rows: Float64Array
    ) -> None:
        """Credit the rules that fired in a batch of episodes, add new rules, and prune periodically.

        Args:
            rewarded_mask: Whether each episode was rewarded.
            episode_indices: The episode of each decision.
            rule_indices: The rule that fired in each decision, or -1 if the agent explored.
            explored_rows: The inputs and outputs of each exploratory decision, which become new rules.
        """
        rule_count = len(self._rules)
        has_rule = rule_indices >= 0
        self._rules[:, _USE_COUNT] += np.bincount(rule_indices[has_rule], minlength=rule_count)
        fired_mask = np.zeros((len(rewarded_mask), rule_count), bool)
        fired_mask[episode_indices[has_rule], rule_indices[has_rule]] = True
        self._rules[:, _WEIGHT] += fired_mask[rewarded_mask].sum(axis=0)  # at most 1 per episode
        new_rule_indices = {row.tobytes(): index for index, row in enumerate(explored_rows)}
        for row in self._rules[:, :_WEIGHT] if new_rule_indices else ():
            new_rule_indices.pop(row.tobytes(), None)
        new_indices = list(new_rule_indices.values())[: MAX_RULES - rule_count]
        weights = 1.0 + rewarded_mask[episode_indices[~has_rule][new_indices]]
        self._rules = np.vstack(
            [self._rules, np.column_stack([explored_rows[new_indices], weights, np.ones(len(new_indices))])]
        )
        previous_age = self.age
        self.age = self.age + len(rewarded_mask)
        self.history.append((self.age, float(rewarded_mask.mean()), len(self._rules)))
        if self.age // PRUNING_PERIOD > previous_age // PRUNING_PERIOD:
            self._rules = self._rules[self._compute_retention_mask()]

    def _compute_retention_mask(self) -> Any:
        return (self._rules[:, _WEIGHT] >= MIN_RULE_WEIGHT) & (self._rules[:, _USE_COUNT] >= MIN_RULE_USES)
