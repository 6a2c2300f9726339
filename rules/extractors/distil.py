"""The `distil` extractor, which selects short rule lists by episode score, since fidelity predicts score poorly."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ...learner.imitation.dataset import ImitationDataset
from ...learner.optimization.selection import rank_by_successive_halving, select_by_successive_elimination
from ...learner.policies import RuleList
from ..base import ExtractorOutput
from ..induction.conversion import RuleConverter
from ..induction.fitting import RuleListFitter, StandardizedRuleList
from ..induction.loss import ImitationLoss
from ..induction.loss_config import LossConfig, LossConfigSampler
from ..induction.model_tree import fit_model_tree
from ..induction.tuning import tune_rules

MAX_TERMS = 3
# With a smaller budget, noise would dominate successive halving and tuning.
_LARGE_BUDGET_EPISODES = 500
_SMALL_BUDGET_ROUNDS = 8
_SMALL_BUDGET_ROWS = 4000
# With fewer turns in the dataset and the shared episodes, half of a small budget only collects the teacher's turns.
_MIN_DISTINCT_ROWS = 300
# The number of decisions from which the score of a single episode is treated as free of noise.
_MIN_SINGLE_EPISODE_DECISIONS = 500
_LARGE_BUDGET_ROUNDS = 4
_LARGE_BUDGET_ROWS = 2000
# The number of rule lists that survive from one round to the next.
_ELITE_COUNT = 2
# The fractions of the budget for each round and for the final selection. Tuning gets the remainder.
_ROUND_BUDGET_FRACTION = 0.09
_SELECTION_BUDGET_FRACTION = 0.08
# Tuning improves score and fidelity, so the untuned list must be better by this many standard errors to be kept.
_TUNED_LIST_MARGIN = 1.5
# Computed values are harder to read, so they must reduce the squared imitation error to this fraction.
_MAX_MODEL_TREE_ERROR_RATIO = 0.25


class _RuleListCandidate(NamedTuple):
    """A fitted rule list, and the loss configuration that it was fitted with."""

    loss_config: LossConfig
    standardized_rules: StandardizedRuleList


class DistilExtractor:
    """An extractor that fits rule lists with several loss configurations, and keeps the one that scores best."""

    def extract(self, dataset: ImitationDataset) -> ExtractorOutput:
        if isinstance(dataset.teacher, RuleList):
            return ExtractorOutput(dataset.teacher)
        self._dataset = dataset
        self._converter = RuleConverter(dataset)
        self._loss_sampler = LossConfigSampler(dataset)
        is_small_budget = dataset.arena.remaining < _LARGE_BUDGET_EPISODES
        rules = self._extract_with_small_budget() if is_small_budget else self._extract_with_large_budget()
        return ExtractorOutput(rules, alternatives=self._fit_computed_values(rules))

    def _fit_computed_values(self, rules: RuleList) -> tuple[RuleList, ...]:
        """Return a list with computed values if it imitates the teacher far better than `rules`, or else nothing."""
        dataset = self._dataset
        if all(output.choices for output in dataset.signature.outputs.values()):
            return ()
        model_tree = fit_model_tree(dataset, rules.rules)
        is_far_better = dataset.compute_error(model_tree) < _MAX_MODEL_TREE_ERROR_RATIO * dataset.compute_error(rules)
        return (model_tree,) if is_far_better else ()

    def _extract_with_small_budget(self) -> RuleList:
        """Fit one rule list per round, evaluate each on the same episodes, and add its turns to the dataset."""
        dataset = self._dataset
        arena = dataset.arena
        shared_row_count = dataset.turns_per_episode * arena.remaining / _SMALL_BUDGET_ROUNDS
        if (
            dataset.turns.row_count + shared_row_count < _MIN_DISTINCT_ROWS
            and arena.remaining >= 2 * _SMALL_BUDGET_ROUNDS
        ):
            dataset.collect_turns(dataset.teacher, episodes=arena.draw(arena.remaining // 2))
        shared_episodes = arena.draw(min(max(arena.remaining // _SMALL_BUDGET_ROUNDS, 1), arena.remaining))
        incumbent: _RuleListCandidate | None = None
        incumbent_scores = np.empty(0)
        for round_index in range(min(arena.remaining, _SMALL_BUDGET_ROUNDS)):
            loss_config = incumbent.loss_config if incumbent else self._loss_sampler.default_config
            if round_index % 2:
                loss_config = self._loss_sampler.mutate_config(loss_config, is_elite=True)
            warm_starts = [(), incumbent.standardized_rules] if incumbent else [()]
            candidate = self._fit_candidate(loss_config, warm_starts, _SMALL_BUDGET_ROWS)
            student = self._converter.build_rule_list([candidate.standardized_rules])
            scores = dataset.collect_turns(student, episodes=shared_episodes)
            if not incumbent or self._is_improvement(scores - incumbent_scores, loss_config, incumbent.loss_config):
                incumbent = candidate
                incumbent_scores = scores
        incumbent = incumbent or self._fit_candidate(self._loss_sampler.default_config)
        return self._converter.build_rule_list([incumbent.standardized_rules])

    def _is_improvement(
        self, score_differences: Float64Array, loss_config: LossConfig, incumbent_config: LossConfig
    ) -> bool:
        """Return whether a candidate with paired `score_differences` from the incumbent should replace it.

        The mean difference must exceed one standard error. The threshold is instead minus one standard error if
        `loss_config` is `incumbent_config`, or if it newly sets `ignores_no_op_continuous_outputs` and the standard
        error is finite.
        """
        if len(score_differences) > 1:
            standard_error = score_differences.std(ddof=1) / len(score_differences) ** 0.5
        else:
            standard_error = 0 if self._dataset.latest_turns.row_count >= _MIN_SINGLE_EPISODE_DECISIONS else np.inf
        is_preferred = loss_config is incumbent_config or (
            loss_config.ignores_no_op_continuous_outputs
            and not incumbent_config.ignores_no_op_continuous_outputs
            and standard_error < np.inf
        )
        mean_difference = score_differences.mean()
        return bool(mean_difference >= -standard_error if is_preferred else mean_difference > standard_error)

    def _extract_with_large_budget(self) -> RuleList:
        """Run rounds of successive halving among fitted rule lists, and then tune the best one."""
        dataset = self._dataset
        arena = dataset.arena
        budget = arena.remaining
        elites = list[_RuleListCandidate]()
        new_candidate_count = int(np.clip(budget**0.5 / 25, 2, 6))
        for _ in range(_LARGE_BUDGET_ROUNDS):
            loss_config = elites[0].loss_config if elites else self._loss_sampler.default_config
            new_candidates = [
                self._fit_candidate(
                    self._loss_sampler.mutate_config(loss_config, bool(elites)) if index else loss_config
                )
                for index in range(new_candidate_count)
            ]
            candidates = [
                *(self._fit_candidate(candidate.loss_config, [candidate.standardized_rules]) for candidate in elites),
                *elites[:1],
                *new_candidates,
            ]
            population = self._converter.build_rule_list([candidate.standardized_rules for candidate in candidates])
            ranking = rank_by_successive_halving(arena, population, int(_ROUND_BUDGET_FRACTION * budget), _ELITE_COUNT)
            elites = [candidates[index] for index in ranking[:_ELITE_COUNT]]
            best_policy = population.select(ranking[:1])
            dataset.collect_turns(best_policy)
        tuning_arena = arena.limit_budget(arena.remaining - int(_SELECTION_BUDGET_FRACTION * budget))
        tuned_rules = self._converter.round_rules(tune_rules(best_policy.rules, dataset, tuning_arena))
        final_candidates = RuleList(dataset.signature, [tuned_rules, best_policy.rules])
        best_index = select_by_successive_elimination(arena, final_candidates, arena.remaining, _TUNED_LIST_MARGIN)
        return final_candidates.select([best_index])

    def _fit_candidate(
        self,
        loss_config: LossConfig,
        warm_starts: Sequence[StandardizedRuleList] = ((),),
        row_count: int = _LARGE_BUDGET_ROWS,
    ) -> _RuleListCandidate:
        """Fit from each of `warm_starts` on `row_count` sampled turns, and return the fit with the lowest cost.

        An empty warm start fits from scratch.
        """
        dataset = self._dataset
        rng = dataset.arena.rng
        turns = dataset.turns.sample_rows(row_count, rng)
        standardized_inputs = dataset.standardize_inputs(turns)
        loss = ImitationLoss(dataset, turns, loss_config)
        fitters = [
            RuleListFitter(standardized_inputs, dataset.categorical_input_mask, loss, MAX_TERMS, rng, warm_start)
            for warm_start in warm_starts
        ]
        return _RuleListCandidate(loss_config, min(fitters, key=lambda fitter: fitter.total_cost).standardized_rules)
