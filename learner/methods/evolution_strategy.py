"""`strategy`: an evolution strategy with antithetic sampling on the weights of a network.

Each perturbation and its negation are evaluated on one episode with the same case and seed. The best noise scale
(sigma) depends on the problem, so a large budget starts one search with a large sigma and one with a small sigma, and
continues the better. If wins are rare, the method spends more episodes on finding a good constant, and searches close
to it.
"""

from dataclasses import dataclass, field

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ..optimization.generation_evaluator import GenerationEvaluator
from ..optimization.network_space import NetworkSearchSpace, WeightOffsetSpace, WhitenedNetworkSpace
from ..optimization.pilot import compute_pilot_budget, pilot
from ..optimization.selection import best_of, select_by_successive_halving, select_first_near_best
from ..optimization.trainer import Trainer
from ..policies import Network, Policy, Signature
from ..policies.network import count_output_units
from ..training.arena import Arena
from .base import Method
from .fixed import find_best_constant, find_safe_constants
from .option_types import HiddenUnitCount

# Each sigma is a standard deviation of the perturbations, in units of preactivation.
_WIDE_SIGMA = 4.5
_DEFAULT_SIGMA = 2.0
_NARROW_SIGMA = 1.15
_FINE_SIGMA = 0.5
_REFINEMENT_SIGMA = 1.15  # for refinement after the Lagrange multipliers change
_REFINEMENT_STEP_SIZES = (4.0, 2.0)  # initial and final
_REFINEMENT_PAIR_FACTOR = 2.5  # pairs per generation, divided by the square root of the budget
_RARE_WIN_THRESHOLD = 0.08  # fraction of episodes
_RARE_LOSS_THRESHOLD = 0.11
_MIN_MULTISTART_BUDGET = 20_000
_MIN_GENERATION_COUNT = 10  # with `parallel_episodes`
_MAX_WEIGHT_COUNT = 96
_GENERATIONS_PER_CHUNK = 64  # bounds the memory used by perturbations and outcomes
_L1_SHRINKAGE = 0.1  # soft threshold, as a fraction of a typical step; keeps weights that only drift near 0


@dataclass
class _SearchState:
    """The search distribution, and an exponential moving average of its mean that reduces gradient noise."""

    mean: Float64Array
    sigma: float
    moving_average: Float64Array = field(init=False)

    def __post_init__(self) -> None:
        self.moving_average = self.mean.copy()

    def apply_gradient(self, gradient: Float64Array, step_size: float) -> None:
        """Move the mean by `step_size * sigma` in the direction of `gradient`, then apply L1 shrinkage."""
        step_length = step_size * self.sigma
        updated_mean = self.mean + step_length * gradient / (np.linalg.norm(gradient) or 1)
        threshold = _L1_SHRINKAGE * step_length / len(updated_mean) ** 0.5
        self.mean = np.sign(updated_mean) * np.maximum(np.abs(updated_mean) - threshold, 0)
        self.moving_average += 0.25 * (self.mean - self.moving_average)


@dataclass
class EvolutionStrategyMethod(Method):
    """Trains a network from episode scores with an evolution strategy.

    Attributes:
        hidden_units: The hidden layer size. By default up to 4, depending on the input count and the budget.
    """

    hidden_units: HiddenUnitCount | None = None

    def train(self, arena: Arena) -> Policy:
        budget = arena.remaining
        signature = arena.signature
        constant = find_best_constant(arena.limit_budget(budget // 20))
        sample_inputs = pilot(arena, signature, constant).turns.inputs
        start_network = get_start_network(arena)
        hidden_units = start_network.hidden_unit_count if start_network else self._count_hidden_units(signature, budget)
        space = WhitenedNetworkSpace(signature, sample_inputs, hidden_units)
        initial_means = [
            space.encode_network(start_network)
            if start_network
            else space.sample_initial_point(initial_constant, arena.rng)
            for initial_constant in (constant, None)
        ]
        sigmas = [_WIDE_SIGMA, _NARROW_SIGMA] if budget >= _MIN_MULTISTART_BUDGET else [_DEFAULT_SIGMA]
        pair_count = _compute_pair_count(arena, int((len(sigmas) * budget) ** 0.5))
        selection_budget = budget // 20
        if _is_success_rare(arena, space, initial_means[0], pair_count):
            constant = find_best_constant(arena.limit_budget(min(budget * 9 // 20, 4000), start=constant))
            selection_budget = max(selection_budget, min(budget // 8, 400))
            if not start_network:
                initial_means[0] = space.sample_initial_point(constant, arena.rng, margin_fraction=0.04)
            if _is_success_rare(arena, space, initial_means[0], pair_count):
                sigmas[0] = _FINE_SIGMA
        states = list(map(_SearchState, initial_means[: len(sigmas)], sigmas, strict=True))
        search_arena = arena.limit_budget(arena.remaining - selection_budget)
        state = _run_multistart_search(search_arena, space, states, pair_count)
        candidates = space.decode_networks(
            np.array([state.moving_average, state.mean, 0.6 * state.moving_average, 1.6 * state.moving_average])
        )
        safe_constants = find_safe_constants(arena, candidates.select([0]))
        best_network = candidates.select([select_by_successive_halving(arena, candidates, arena.remaining * 3 // 4)])
        return best_of(arena, [best_network, constant, *arena.kept, *safe_constants], arena.remaining)

    def create_trainer(self, arena: Arena) -> Trainer:
        """Return a trainer whose networks all have the same shape, so that they can be interpolated."""
        train = EvolutionStrategyMethod(self._count_hidden_units(arena.signature, arena.remaining)).train
        return Trainer(train, lambda run_arena: refine_initial_network(run_arena) or train(run_arena))

    def _count_hidden_units(self, signature: Signature, budget: int) -> int:
        return compute_hidden_unit_count(signature, budget) if self.hidden_units is None else self.hidden_units


def compute_hidden_unit_count(signature: Signature, budget: int) -> int:
    """Return a hidden unit count from 0 to 4, so that the weight count is trainable within `budget` episodes."""
    available_weight_count = min(_MAX_WEIGHT_COUNT, budget // 40) - Network.weight_count(signature, 0)
    return min(max(available_weight_count // (len(signature.inputs) + 1 + count_output_units(signature)), 0), 4)


def get_start_network(arena: Arena) -> Network | None:
    """Return `arena.start` if it is a network with `arena.signature`, and otherwise None."""
    return arena.start if isinstance(arena.start, Network) and arena.start.signature == arena.signature else None


def refine_initial_network(arena: Arena) -> Network | None:
    """Refine `arena.start` with the evolution strategy. Return None unless it is a network with `arena.signature`."""
    if not (network := get_start_network(arena)):
        return None
    space = WeightOffsetSpace(network, arena.play(network, compute_pilot_budget(arena), record=True).turns.inputs)
    pair_count = _compute_pair_count(arena, int(_REFINEMENT_PAIR_FACTOR * arena.remaining**0.5))
    state = _SearchState(np.zeros(space.dimension_count), _REFINEMENT_SIGMA)
    _run_step_size_schedule(arena, space, [state], pair_count, *_REFINEMENT_STEP_SIZES)
    return space.decode_networks((state.moving_average + state.mean) / 2)


def _compute_pair_count(arena: Arena, default_count: int) -> int:
    """Return the number of antithetic pairs in a generation, which `parallel_episodes` may raise."""
    return max(arena.compute_batch_size(2 * default_count, _MIN_GENERATION_COUNT) // 2, 1)


def _compute_fraction_above_midrange(scores: Float64Array) -> float:
    """Return the fraction of `scores` that are closer to the maximum than to the minimum."""
    return float(np.mean(scores > (scores.min() + scores.max()) / 2))


def _is_success_rare(arena: Arena, space: WhitenedNetworkSpace, mean: Float64Array, sample_count: int) -> bool:
    """Return whether the success rate of `sample_count` perturbations of `mean` is below `_RARE_WIN_THRESHOLD`."""
    if not (sample_count := min(sample_count, arena.remaining)):
        return False
    points = mean + _DEFAULT_SIGMA * arena.rng.standard_normal((sample_count, space.dimension_count))
    results = arena.play(space.decode_networks(points), sample_count, np.arange(sample_count))
    objective = arena.objective
    success_rate = (
        objective.compute_win_mask(results.outcomes).mean()
        if objective.is_success_measure
        else _compute_fraction_above_midrange(results.score)
    )
    return bool(success_rate < _RARE_WIN_THRESHOLD)


def _run_multistart_search(
    arena: Arena, space: NetworkSearchSpace, states: list[_SearchState], pair_count: int
) -> _SearchState:
    """Run each of `states` briefly, continue the highest-scoring one for the remaining budget, and return it."""
    step_size = float(np.clip(pair_count**0.5 / 3.5, 3, 5.2))  # more pairs give a more accurate gradient
    budget = arena.remaining
    best_index = 0
    if len(states) > 1:
        _run_step_size_schedule(
            arena.limit_budget(budget * 3 // 8), space, states, pair_count * 3 // 4, step_size, step_size
        )
        averages = space.decode_networks(np.array([state.moving_average for state in states]))
        best_index = select_first_near_best(arena, averages, budget // 35)
    _run_step_size_schedule(arena, space, [states[best_index]], pair_count, step_size, step_size / 3)
    return states[best_index]


def _shape_fitness(scores: Float64Array) -> Float64Array:
    """Add a rank-based term to `scores` if failures are rare, so that the gradient reflects the rank of successes."""
    if _compute_fraction_above_midrange(scores) < 1 - _RARE_LOSS_THRESHOLD:
        return scores
    return np.asarray(scores + 5 * scores.std() * np.searchsorted(np.sort(scores), scores) / len(scores))


def _run_step_size_schedule(
    arena: Arena,
    space: NetworkSearchSpace,
    states: list[_SearchState],
    pair_count: int,
    initial_step_size: float,
    final_step_size: float,
) -> None:
    """Update all `states` until the budget of `arena` is exhausted, with a geometrically decaying step size."""
    step_sizes = np.geomspace(initial_step_size, final_step_size, arena.remaining // (2 * pair_count * len(states)))
    for chunk in np.split(step_sizes, range(_GENERATIONS_PER_CHUNK, len(step_sizes), _GENERATIONS_PER_CHUNK)):
        if len(chunk):
            _run_generations(arena, space, states, pair_count, chunk)


def _run_generations(
    arena: Arena, space: NetworkSearchSpace, states: list[_SearchState], pair_count: int, step_sizes: Float64Array
) -> None:
    """Run one generation for each of `step_sizes`, updating `states` in place.

    An antithetic pair contributes to the gradient of the generation in which its later episode is reported.
    """
    shape = len(step_sizes), len(states), 2, pair_count  # [generation, search, sign, pair]
    episode_indices = np.broadcast_to(np.arange(len(step_sizes) * pair_count).reshape(-1, 1, 1, pair_count), shape)
    template = space.decode_networks(np.zeros((episode_indices[0].size, space.dimension_count)))
    evaluator = GenerationEvaluator(
        arena, arena.draw(len(step_sizes) * pair_count).take(episode_indices.ravel()), template
    )
    scores = np.full(shape, np.nan)  # NaN until an episode is reported, and again once its pair is used
    perturbations = np.empty((len(step_sizes), pair_count, space.dimension_count))
    for step_size, noise in zip(step_sizes, perturbations, strict=True):
        noise[:] = arena.rng.standard_normal(noise.shape)
        # with enough pairs, orthogonalize the noise to cover all directions equally
        if pair_count > space.dimension_count:
            noise[:] = np.linalg.qr(noise)[0] * pair_count**0.5
        points = np.vstack([state.mean + sign * state.sigma * noise for state in states for sign in (1, -1)])
        arena.recommend_policy(space.decode_networks(states[0].moving_average[None]))
        completed_indices, completed_scores = evaluator.evaluate_generation(space.decode_networks(points))
        scores.flat[completed_indices] = completed_scores
        for state, pair_scores in zip(states, scores.transpose(1, 2, 0, 3), strict=True):
            if (is_pair_complete := ~np.isnan(pair_scores).any(axis=0)).any():
                positive_scores, negative_scores = np.split(_shape_fitness(pair_scores[:, is_pair_complete].ravel()), 2)
                state.apply_gradient((positive_scores - negative_scores) @ perturbations[is_pair_complete], step_size)
                pair_scores[:, is_pair_complete] = np.nan
