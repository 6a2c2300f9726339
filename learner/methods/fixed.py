"""`fixed`: the baseline, which is the best constant policy that the budget can find.

Every gain is measured against this baseline. It evaluates a space-filling design, fits a Gaussian process to the
scores, and continues by Thompson sampling. The final selection, on validation cases, includes previously found
constants.
"""

import math
from dataclasses import dataclass

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ..optimization.bayesian_optimizer import BayesianOptimizer, drop_duplicate_rows
from ..optimization.constant_space import ConstantSearchSpace
from ..optimization.failures import FailureHistory
from ..optimization.selection import (
    compute_min_batch_size,
    rank_by_successive_halving,
    select_by_successive_elimination,
)
from ..policies import Constant, Policy, Signature
from ..training.arena import Arena
from .base import Method

_SELECTION_BUDGET_FRACTION = 0.1
_MIN_EPISODES_PER_CANDIDATE = 8  # in the final selection
_INCUMBENT_MARGIN = 1.5  # standard errors by which a candidate must beat the optimizer's best constant
_ITERATION_COUNT = 8  # after the initial design; more would gain little, and each waits for its slowest episode
_INITIAL_DESIGN_BATCHES = 3  # the size of the initial design, in batches
_BATCH_COUNT = _INITIAL_DESIGN_BATCHES + _ITERATION_COUNT
_MIN_BATCH_COUNT = 2  # with `parallel_episodes`
_MAX_BATCH_SIZE = 32  # constants; the cost of the Gaussian process is cubic in the number of evaluations
_MAX_CORNER_FRACTION = 1 / 3  # of the initial design
# All constants are enumerated if there are at most _ENUMERATION_LIMIT, or if each can play this many episodes.
_EPISODES_PER_ENUMERATED_CONSTANT = 40
_ENUMERATION_LIMIT = 16
_MIN_SCREENING_BUDGET = 5000  # above this, successive halving screens more constants than the surrogate can fit
_SCREENING_BUDGET_FRACTION = 0.2
_EPISODES_PER_SCREENED_CONSTANT = 10
_MAX_SCREENED_CONSTANTS = 2000
_SCREENING_SURVIVOR_COUNT = 8
_MAX_STALLED_ITERATIONS = 3  # a noiseless search stops if this many iterations improve less than the minimum
_SAFE_SEARCH_FRACTION = 0.25  # of the episodes that remain for a final selection
_MIN_RELATIVE_IMPROVEMENT = 1e-5  # relative to the difference between the best score and the initial median


def _collect_known_constants(arena: Arena, signature: Signature) -> Float64Array:
    """Return the values of previously found constant policies, latest first, followed by `signature.defaults`.

    The result is indexed [policy, output]. Outputs that a policy does not set have their default values.
    """
    rows = []
    for policy in (arena.start, *reversed(arena.history.constants)):
        if isinstance(policy, Constant) and policy.signature.outputs.keys() <= signature.outputs.keys():
            values_by_name = dict(zip(policy.signature.outputs, policy.values.T, strict=True))
            columns = [
                values_by_name.get(name, [output.default] * len(policy)) for name, output in signature.outputs.items()
            ]
            rows.append(np.column_stack(columns))
    return drop_duplicate_rows(np.vstack([*rows, signature.defaults]))


def _screen_constants(arena: Arena, signature: Signature, space: ConstantSearchSpace) -> Float64Array:
    """Sample many constant policies from `space`, and return the values of the best by successive halving."""
    screening_budget = int(_SCREENING_BUDGET_FRACTION * arena.remaining)
    candidate_count = min(screening_budget // _EPISODES_PER_SCREENED_CONSTANT, _MAX_SCREENED_CONSTANTS)
    corners = space.sample_corners(int(_MAX_CORNER_FRACTION * candidate_count))
    samples = space.sample_latin_hypercube(candidate_count)
    candidates = drop_duplicate_rows(np.vstack([corners, samples]))[:candidate_count]
    population = Constant(signature, candidates)
    ranking = rank_by_successive_halving(arena, population, screening_budget, _SCREENING_SURVIVOR_COUNT)
    return candidates[ranking[:_SCREENING_SURVIVOR_COUNT]]


def _compute_repeat_count(optimizer: BayesianOptimizer, evaluation_count: int) -> int:
    """Return the number of episodes for each of `evaluation_count` evaluations that share the remaining budget."""
    return 1 if optimizer.is_noiseless else max(optimizer.arena.remaining // evaluation_count, 1)


def _evaluate_initial_design(
    arena: Arena, signature: Signature, space: ConstantSearchSpace, known_constants: Float64Array, batch_size: int
) -> BayesianOptimizer:
    """Return a new optimizer that has evaluated `known_constants` and a space-filling design."""
    optimizer = BayesianOptimizer(arena, signature, space)
    budget = arena.remaining
    design_size = min(_INITIAL_DESIGN_BATCHES * batch_size, math.ceil(budget / 2))
    corners = space.sample_corners(int(_MAX_CORNER_FRACTION * design_size))
    anchor_points = drop_duplicate_rows(np.vstack([known_constants, corners]))[:design_size]
    samples = space.sample_latin_hypercube(max(design_size - len(anchor_points), 1))
    initial_design = drop_duplicate_rows(np.vstack([anchor_points, samples]))
    if budget >= 2 * _ITERATION_COUNT * batch_size:
        # This budget would repeat each constant, which is wasteful without noise, so test for noise first.
        optimizer.evaluate_constants(np.resize(anchor_points, (batch_size, anchor_points.shape[1])), 2)
    if budget >= _MIN_SCREENING_BUDGET and not optimizer.is_noiseless:
        initial_design = drop_duplicate_rows(np.vstack([initial_design, _screen_constants(arena, signature, space)]))
    optimizer.evaluate_constants(initial_design, _compute_repeat_count(optimizer, _BATCH_COUNT * batch_size))
    return optimizer


def _run_bayesian_optimization(
    arena: Arena, signature: Signature, space: ConstantSearchSpace, known_constants: Float64Array
) -> BayesianOptimizer:
    """Optimize a constant policy until the budget of `arena` is exhausted or the search converges."""
    parallel_count = arena.compute_batch_size(0, _MIN_BATCH_COUNT)
    min_batch_size = max(compute_min_batch_size(arena.remaining), parallel_count, 2)
    batch_size = int(np.clip(arena.remaining // _BATCH_COUNT, min_batch_size, _MAX_BATCH_SIZE))
    is_resumable = arena.objective.multipliers is None  # other multipliers would change the earlier scores
    optimizer = arena.take_earlier_search(BayesianOptimizer) if is_resumable else None
    optimizer = optimizer or _evaluate_initial_design(arena, signature, space, known_constants, batch_size)
    optimizer.arena = arena
    if is_resumable:
        arena.save_search(optimizer)
    median_score = np.median(optimizer.scores)
    best_scores = [optimizer.scores.max()]
    while arena.remaining > batch_size // 2 and len(best_scores) <= 2 * _ITERATION_COUNT:
        suggestions = optimizer.suggest_constants(batch_size)
        optimizer.replay_failure(suggestions)
        arena.recommend_policy(Constant(signature, suggestions[:1]))
        batch_count = max(_ITERATION_COUNT + 1 - len(best_scores), 1)
        if parallel_count:
            batch_count = min(batch_count, max(arena.remaining // parallel_count, 1))
        optimizer.evaluate_constants(suggestions, _compute_repeat_count(optimizer, batch_count * batch_size))
        best_scores.append(optimizer.scores.max())
        improvement = (
            best_scores[-1] - best_scores[-1 - _MAX_STALLED_ITERATIONS]
            if len(best_scores) > _MAX_STALLED_ITERATIONS
            else math.inf
        )
        if optimizer.is_noiseless and improvement <= _MIN_RELATIVE_IMPROVEMENT * (best_scores[-1] - median_score):
            optimizer.retest_failed_constant()
            if optimizer.is_noiseless:
                break
    return optimizer


def _compute_selection_budget(budget: int, known_constant_count: int) -> int:
    """Return the number of episodes of `budget` to reserve for the final selection.

    Returns 0 if there would be too few episodes per candidate, unless `known_constant_count` is greater than 1.
    """
    proportional_budget = int(_SELECTION_BUDGET_FRACTION * budget)
    min_budget = _MIN_EPISODES_PER_CANDIDATE * (known_constant_count + 2)
    if known_constant_count > 1:
        return max(proportional_budget, min(min_budget, budget // 2))
    return proportional_budget if proportional_budget >= min_budget else 0


def find_best_constant(arena: Arena) -> Constant:
    """Return the best constant policy found in the budget of `arena`, and append it to `arena.history.constants`."""
    signature = Signature(arena.signature.outputs)
    budget = arena.remaining
    known_constants = _collect_known_constants(arena, signature)
    space = ConstantSearchSpace(signature, arena.rng)
    max_enumerated_count = max(min(_ENUMERATION_LIMIT, budget // 2), budget // _EPISODES_PER_ENUMERATED_CONSTANT)
    all_constants = space.enumerate_constants(max_enumerated_count)
    optimizer = None
    if all_constants is not None:
        candidates = np.vstack([known_constants, all_constants])
        selection_budget = budget
        incumbent_margin = 0.0
    else:
        selection_budget = _compute_selection_budget(budget, len(known_constants))
        incumbent_margin = _INCUMBENT_MARGIN
        candidates = known_constants
        if (search_arena := arena.limit_budget(budget - selection_budget)).remaining > 1:
            optimizer = _run_bayesian_optimization(search_arena, signature, space, known_constants)
            best_predicted = optimizer.select_elites()[0]
            best_observed = optimizer.rank_constants_by_observed_score(use_z_scores=True)[0]
            candidates = np.vstack([best_predicted, known_constants[:-1], best_observed, known_constants[-1]])
    population = Constant(signature, drop_duplicate_rows(candidates))
    expected_losses = optimizer.predict_failure_losses(population.values) if optimizer else 0
    best_index = select_by_successive_elimination(
        arena, population, selection_budget, incumbent_margin, expected_losses
    )
    best_constant = population.select([best_index])
    arena.history.constants.append(best_constant)
    return best_constant


def find_safe_constants(arena: Arena, policy: Policy) -> list[Constant]:
    """If `policy` fails in one of the latest failed episodes, return the best sampled constant that does not.

    Finalists that were optimized for their typical score can all share a rare failure. The result is an alternative to
    them, in a list that is empty if there is none.
    """
    failures = FailureHistory.from_arena(arena)
    arena = arena.limit_budget(min(int(_SAFE_SEARCH_FRACTION * arena.remaining), _MAX_BATCH_SIZE))
    for episode in failures.episodes[: arena.remaining // 2]:
        if failures.compute_losses(arena.play(policy, episode).score).any():
            break
    else:
        return []
    signature = Signature(arena.signature.outputs)
    samples = ConstantSearchSpace(signature, arena.rng).sample_latin_hypercube(arena.remaining)
    population = Constant(signature, drop_duplicate_rows(samples))
    scores = arena.evaluate_population(population, episode)[:, 0]
    return [] if failures.compute_losses(scores).all() else [population.select([int(scores.argmax())])]


@dataclass
class FixedMethod(Method):
    """Finds the best constant policy by Bayesian optimization."""

    def train(self, arena: Arena) -> Constant:
        return find_best_constant(arena)
