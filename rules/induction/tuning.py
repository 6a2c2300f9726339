"""Tuning of rules' values and thresholds on episode scores, with an evolution strategy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ...compiled.simd import LANE_COUNT
from ...learner.imitation.dataset import ImitationDataset
from ...learner.imitation.rounding import compute_weighted_sum
from ...learner.imitation.targets import compute_agreement_mask
from ...learner.policies import PolicyInput, Rule, RuleList
from ...learner.training.arena import Arena
from .population import RuleListPopulation

# The initial step of a value, as a fraction of its range, and of a threshold, as a fraction of the turns.
_VALUE_STEP = 0.06
_RANK_STEP = 0.04
_GENERATION_COUNT = 10
_MIN_PAIRS = 8
# The update, in steps, for each unit of z-score.
_LEARNING_RATE = 0.6
# The z-score below which there is no update.
_SOFT_THRESHOLD = 0.5
# The largest update, in steps. Points further away have not been evaluated.
_MAX_UPDATE = 1.0
# The probability that a pair perturbs a parameter. The unperturbed pairs measure the cost of the perturbation itself.
_PERTURBATION_PROBABILITY = 0.7
_SIGNIFICANT_Z_SCORE = 2.0
# The largest contribution of fidelity to the gradient, as a z-score.
_FIDELITY_WEIGHT = 0.9
# The number of turns on which each member's fidelity is measured.
_FIDELITY_SAMPLE_SIZE = 32
# The growth, in each generation, of the step sizes that are not halved.
_STEP_GROWTH_FACTOR = 1.1


class RuleParameterization:
    """The thresholds and continuous values of `rules` as a vector, in units of the initial step sizes.

    A value is represented as a fraction of its range, and a threshold as its rank among the turns that reach its rule.
    """

    def __init__(self, rules: Sequence[Rule], dataset: ImitationDataset) -> None:
        self._rules = rules
        self._dataset = dataset
        self._values = np.array([rule.values for rule in rules], np.float64)
        self._range_mask = np.array([not output.choices for output in dataset.target_signature.outputs.values()])
        self._rank_tables: list[Any] = []
        turns = dataset.turns
        threshold_ranks = list[float]()
        fired_rule_indices: Any = turns.query_policy(RuleList(dataset.signature, [rules])).rule_indices
        for rule_index, rule in enumerate(rules):
            for condition in rule.linear_conditions:
                sums = compute_weighted_sum(condition.terms, dataset.signature.inputs, turns.inputs)
                reachable_sums = sums[fired_rule_indices >= rule_index]
                values, counts = np.unique(np.append(reachable_sums, condition.threshold), return_counts=True)
                # Average the ranks by turn and by distinct value, so that a frequent value does not hide its neighbors.
                ranks = (np.cumsum(counts) / counts.sum() + np.linspace(0, 1, len(values))) / 2
                self._rank_tables.append((ranks, values))
                threshold_ranks.append(float(np.interp(condition.threshold, values, ranks)))
        value_fractions = dataset.target_signature.to_fractions(self._values)[:, self._range_mask].ravel()
        self._initial_parameters = np.concatenate([threshold_ranks, value_fractions])
        self._step_sizes = np.repeat([_RANK_STEP, _VALUE_STEP], [len(threshold_ranks), len(value_fractions)])
        self.dimension_count = len(self._initial_parameters)

    def build_population(self, points: Float64Array) -> RuleList:
        """Return one member for each of `points`, indexed [member, parameter]. The origin gives the original rules."""
        parameters = self._initial_parameters + points * self._step_sizes
        threshold_count = len(self._rank_tables)
        thresholds = np.empty((len(points), threshold_count))
        for index, rank_table in enumerate(self._rank_tables):
            thresholds[:, index] = np.interp(parameters[:, index], *rank_table)
        value_fractions = np.tile(self._dataset.target_signature.to_fractions(self._values), (len(points), 1, 1))
        value_parameters = parameters[:, threshold_count:]
        value_fractions[:, :, self._range_mask] = value_parameters.reshape(len(points), len(self._rules), -1)
        values = self._dataset.target_signature.at(value_fractions)
        return RuleListPopulation(self._dataset.signature, self._rules, thresholds, values)


def _compute_z_scores(perturbations: Float64Array, scores: Float64Array) -> Float64Array:
    """Return the z-score of the correlation between `scores` and each column of `perturbations`."""
    products = perturbations * scores[:, None]
    standard_errors = np.sqrt((products**2).sum(axis=0))
    return np.asarray(products.sum(axis=0) / np.where(standard_errors > 0, standard_errors, 1))


def _compute_fidelities(population: RuleList, dataset: ImitationDataset) -> Float64Array:
    """Estimate each member's fidelity on sampled turns. Both members of an antithetic pair use the same sample."""
    member_count = len(population)
    row_indices = dataset.arena.rng.integers(dataset.turns.row_count, size=member_count // 2 * _FIDELITY_SAMPLE_SIZE)
    turns = dataset.turns.select_rows(np.tile(row_indices, 2))
    member_indices = np.arange(member_count, dtype=np.int32)
    empty_memory = np.zeros((turns.row_count, 0), turns.inputs.dtype)
    row_offsets = np.arange(member_count + 1, dtype=np.int32) * _FIDELITY_SAMPLE_SIZE
    action_mask = turns.allowed if turns.allowed.size else None
    inputs = np.ascontiguousarray(np.pad(turns.inputs, ((0, 0), (0, LANE_COUNT))))
    agent_ids = turns.agent.astype(empty_memory.dtype)
    policy_input = PolicyInput(
        inputs, row_offsets, member_indices, member_indices, member_indices, agent_ids, empty_memory, action_mask
    )
    agreement_mask = compute_agreement_mask(
        dataset.signature, population.compute_decisions(policy_input).outputs, turns.outputs
    )
    return np.asarray(agreement_mask.all(axis=0).reshape(member_count, -1).mean(axis=1))


def tune_rules(rules: Sequence[Rule], dataset: ImitationDataset, arena: Arena) -> list[Rule]:
    """Tune `rules` with an evolution strategy that uses mirrored sampling, within the budget of `arena`.

    Each update is proportional to its soft-thresholded z-score, and a parameter that does not affect the score drifts
    towards agreement with the teacher of `dataset`. If perturbing a parameter lowers the score in both directions, it
    is on a narrow peak, and its step size is halved.
    """
    parameterization = RuleParameterization(rules, dataset)
    rng = arena.rng
    point = np.zeros(parameterization.dimension_count)
    moving_average = np.zeros(parameterization.dimension_count)
    step_sizes = np.ones(parameterization.dimension_count)
    pair_count = max(arena.remaining // (2 * _GENERATION_COUNT), _MIN_PAIRS)
    while parameterization.dimension_count and arena.remaining >= 2 * pair_count:
        shape = pair_count, parameterization.dimension_count
        signs = rng.choice(np.array([-1.0, 1.0]), shape) * (rng.random(shape) < _PERTURBATION_PROBABILITY)
        points = np.vstack([point + step_sizes * signs, point - step_sizes * signs])
        population = parameterization.build_population(points)
        episodes = arena.draw(pair_count).take(np.arange(2 * pair_count) % pair_count)
        scores = arena.play(population, episodes, np.arange(2 * pair_count)).score
        positive_scores, negative_scores = np.split(scores - scores.mean(), 2)
        positive_fidelities, negative_fidelities = np.split(_compute_fidelities(population, dataset), 2)
        fidelity_z_scores = _compute_z_scores(signs, positive_fidelities - negative_fidelities)
        fidelity_gradient = _FIDELITY_WEIGHT * np.tanh(fidelity_z_scores / _SIGNIFICANT_Z_SCORE)
        gradient = _compute_z_scores(signs, positive_scores - negative_scores) + fidelity_gradient
        update_magnitudes = (_LEARNING_RATE * (np.abs(gradient) - _SOFT_THRESHOLD)).clip(0, _MAX_UPDATE)
        point += step_sizes * np.sign(gradient) * update_magnitudes
        centered_indicators = np.abs(signs) - _PERTURBATION_PROBABILITY
        curvature_z_scores = _compute_z_scores(centered_indicators, positive_scores + negative_scores)
        step_sizes *= np.where(curvature_z_scores < -_SIGNIFICANT_Z_SCORE, 0.5, _STEP_GROWTH_FACTOR)
        moving_average += 0.5 * (point - moving_average)
    return list(parameterization.build_population(moving_average[None]).rules)
