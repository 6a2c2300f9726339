"""Removal of the rules that contribute nothing to a list's performance on validation episodes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..bridge.protocol.step_data import Float64Array
from ..learner.policies import Condition, Rule, RuleList
from ..learner.policies.composite import EPISODE_DRAW_INPUT
from ..learner.training.arena import Arena
from ..learner.training.criterion import Criterion

_MIN_EPISODES = 30  # on which a removal is judged
_MIN_FIRING_EPISODES = 8  # of those, in which the rule fired
# A rule that fires in none of this many episodes fires in under 1% of all episodes, with 99% confidence.
_MAX_EPISODES = 500
_REFERENCE_BUDGET_FRACTION = 0.4  # for the complete list, with which each removal is compared
_REPRODUCIBILITY_EPISODES = 4
# The limit on a removal's upper confidence bound, as a fraction of the list's gain over its most frequent action.
_MAX_LOSS_FRACTION = 0.05
_MAX_GAIN_EPISODES = 64  # on which that gain is estimated
_CRITICAL_Z_SCORE = 2.0


def prune_rules(rules: RuleList, arena: Arena) -> RuleList:
    """Remove the redundant rules of `rules`, least frequent first, within the budget of `arena`.

    A rule is redundant if an earlier rule shadows it, or if validation episodes show that its removal loses nothing in
    any objective or constraint. It stays if they are inconclusive, because a rare rule can be important.
    """
    retained_rules = list(rules.rules)
    if not arena.description.masks:  # a masked rule is skipped, and then shadows nothing
        retained_rules = [rule for index, rule in enumerate(rules.rules) if not _is_shadowed(rules.rules, index)]
    episode_count = min(int(_REFERENCE_BUDGET_FRACTION * arena.remaining), _MAX_EPISODES)
    # The components of an equilibrium mixture score equally, but an opponent could exploit the removal of one.
    is_mixture = EPISODE_DRAW_INPUT in rules.signature.inputs
    if len(retained_rules) > 1 and episode_count >= _MIN_EPISODES and not is_mixture:
        retained_rules = _BackwardElimination(
            _replace_rules(rules, retained_rules), arena, episode_count
        ).eliminate_rules()
    return _replace_rules(rules, retained_rules).drop_unused_inputs()


def _replace_rules(rule_list: RuleList, rules: Sequence[Rule]) -> RuleList:
    """Return a copy of `rule_list` with `rules`, the last of which loses its conditions."""
    return RuleList(rule_list.signature, [[*rules[:-1], Rule((), rules[-1].values)]], rule_list.requires_float64)


def _is_shadowed(rules: Sequence[Rule], rule_index: int) -> bool:
    """Return whether the conditions of the rule at `rule_index` imply all those of an earlier rule."""
    premises = rules[rule_index].conditions
    return any(
        all(any(_is_implied_by(condition, premise) for premise in premises) for condition in earlier_rule.conditions)
        for earlier_rule in rules[:rule_index]
    )


def _is_implied_by(condition: Any, premise: Any) -> bool:
    """Return whether `premise` equals `condition`, or is a tighter bound on the same weighted sum."""
    if not (isinstance(premise, Condition) and isinstance(condition, Condition) and premise.terms == condition.terms):
        return bool(premise == condition)
    direction = "<" if premise.threshold < condition.threshold else ">"
    is_tighter = premise.threshold != condition.threshold and premise.operator[0] in (direction, "=")
    return premise == condition or (is_tighter and condition.operator[0] == direction)


class _Rollout(NamedTuple):
    """The `scores` of a list, indexed [criterion, episode], and its `firing_counts`, indexed [rule, episode]."""

    scores: Float64Array
    firing_counts: Any
    inputs: Any


class _BackwardElimination:
    """Greedy elimination of the rules of `rule_list`, on `episode_count` validation episodes that all tests share."""

    def __init__(self, rule_list: RuleList, arena: Arena, episode_count: int) -> None:
        objective = arena.objective
        measure_criterion = Criterion(objective.measure, objective.is_maximized)
        objective_criteria = {objective.criterion, measure_criterion, *objective.tradeoff}
        self._criteria = [*sorted(objective_criteria), *(constraint.criterion for constraint in objective.constraints)]
        self._rule_list = rule_list
        self._arena = arena
        self._episodes = arena.draw(episode_count, validation=True)
        self._retained_indices = list(range(len(rule_list.rules)))
        self._scores, self._firing_counts, _ = self._play_rules(self._retained_indices, np.arange(episode_count))
        first, second = (
            self._play_rules(self._retained_indices, np.arange(_REPRODUCIBILITY_EPISODES)) for _ in range(2)
        )
        self._is_reproducible = all(np.array_equal(*pair, equal_nan=True) for pair in zip(first, second, strict=True))
        gain_episodes = np.arange(min(episode_count // 3, _MAX_GAIN_EPISODES))
        single_rule = self._play_rules([int(self._firing_counts.sum(axis=1).argmax())], gain_episodes)
        gains = _subtract_scores(self._scores[:, gain_episodes], single_rule.scores)
        self._max_losses = _MAX_LOSS_FRACTION * np.where(np.isfinite(gains), gains, 0).mean(axis=1).clip(0)
        self._max_losses[len(objective_criteria) :] = 0  # a constraint may have no slack

    def eliminate_rules(self) -> list[Rule]:
        """Test the removal of each rule, and return the rules that remain."""
        for rule_index in np.argsort(self._firing_counts.sum(axis=1), kind="stable"):
            if len(self._retained_indices) > 1:
                self._try_remove_rule(int(rule_index))
        return [self._rule_list.rules[index] for index in self._retained_indices]

    def _try_remove_rule(self, rule_index: int) -> None:
        """Replay the list without the rule at `rule_index` in growing batches, and adopt it if it loses nothing."""
        remaining_indices = [index for index in self._retained_indices if index != rule_index]
        has_fired = self._firing_counts[rule_index] > 0
        if not has_fired.any() and len(has_fired) == _MAX_EPISODES:
            self._retained_indices = remaining_indices
            return
        # If episodes are reproducible, one in which the rule did not fire is the same without it.
        replay_indices = np.flatnonzero(has_fired | (not self._is_reproducible))
        if has_fired.sum() < _MIN_FIRING_EPISODES or len(replay_indices) > self._arena.remaining:
            return
        scores, firing_counts = self._scores.copy(), self._firing_counts.copy()
        batch_ends = _MIN_FIRING_EPISODES * 4 ** np.arange(3)
        for batch in filter(len, np.split(replay_indices, batch_ends)):
            scores[:, batch], firing_counts[:, batch], _ = self._play_rules(remaining_indices, batch)
            losses = _subtract_scores(self._scores, scores)[:, : batch[-1] + 1]
            mean_losses, standard_errors = _estimate_means(losses)
            if not (mean_losses <= _CRITICAL_Z_SCORE * standard_errors).all():
                return
        mean_losses, standard_errors = _estimate_means(_subtract_scores(self._scores, scores))
        upper_bounds = mean_losses + _CRITICAL_Z_SCORE * standard_errors
        if ((mean_losses <= standard_errors) & (upper_bounds <= self._max_losses)).all():
            self._retained_indices, self._scores, self._firing_counts = remaining_indices, scores, firing_counts

    def _play_rules(self, rule_indices: list[int], episode_indices: Any) -> _Rollout:
        """Play the list of the rules at `rule_indices`. The firing counts have a row for every original rule."""
        all_rules = self._rule_list.rules
        policy = _replace_rules(self._rule_list, [all_rules[index] for index in rule_indices])
        _, outcomes, turns = self._arena.play(policy, self._episodes.take(episode_indices), record=True)
        shape = len(all_rules), len(episode_indices)
        cells = np.take(rule_indices, turns.rule) * shape[1] + turns.episode
        firing_counts = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)
        scores = np.array([criterion.compute_scores(outcomes) for criterion in self._criteria], np.float64)
        return _Rollout(scores, firing_counts, turns.inputs)


def _subtract_scores(scores: Float64Array, other_scores: Float64Array) -> Float64Array:
    """Return `scores - other_scores`, in which equal infinite scores differ by 0."""
    return np.subtract(scores, other_scores, out=np.zeros_like(scores), where=scores != other_scores)


def _estimate_means(losses: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return the mean of each row of `losses` and its standard error, which is NaN if any loss is not finite."""
    with np.errstate(invalid="ignore"):
        return losses.mean(axis=1), losses.std(axis=1, ddof=1) / losses.shape[1] ** 0.5
