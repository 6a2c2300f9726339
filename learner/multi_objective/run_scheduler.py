"""Division of a method's budget into runs, with Lagrange multiplier updates between them."""

from dataclasses import replace

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ..optimization.trainer import Trainer
from ..policies import Constant, Policy, Signature
from ..training.multipliers import LagrangeMultipliers
from .candidate_pool import CandidatePool, compute_score_scales

_MIN_EPISODES_PER_RUN = 40
_MIN_EPISODES_PER_REFINEMENT = 500  # per run, when there are more runs than the default count
_PILOT_FRACTION = 0.02
_MIN_PILOT_EPISODES = 4
_MAX_PILOT_EPISODES = 300
_PENALTY_WIDTH_FRACTION = 0.25  # of a constrained outcome's standard deviation over episodes
_INITIAL_MULTIPLIER = 2.0  # in normalized units; high, because relaxing a feasible policy is easier than the reverse
_MAX_LOG_STEP = 1.4  # the maximum change in a log multiplier per run


class RunScheduler:
    """Runs a trainer and adds each resulting policy to `pool`.

    Attributes:
        screening_episode_count: The number of validation episodes on which each trained policy is evaluated.
        verification_episode_count: The number of episodes on which a policy's feasibility will be verified.
        cumulative_episode_counts: The training episode count of each policy, including that of its initial policy.
    """

    def __init__(
        self, trainer: Trainer, pool: CandidatePool, screening_episode_count: int, verification_episode_count: int
    ) -> None:
        self.pool = pool
        self.screening_episode_count = max(screening_episode_count, 1)
        self.verification_episode_count = verification_episode_count
        self.cumulative_episode_counts: dict[Policy | None, int] = {}
        self._trainer = trainer
        pilot_scores = self._sample_pilot_scores() if len(pool.lower_bounds) else np.empty((len(pool.criteria), 0))
        self.constraint_multipliers = ConstraintMultipliers(pool, pilot_scores)

    def _sample_pilot_scores(self) -> Float64Array:
        """Run random constant policies, and return their scores indexed [criterion, episode]."""
        arena = self.pool.arena
        episode_count = int(np.clip(_PILOT_FRACTION * arena.remaining, _MIN_PILOT_EPISODES, _MAX_PILOT_EPISODES))
        episode_count = min(episode_count, arena.remaining // 2)
        signature = Signature(arena.signature.outputs)
        if not episode_count:
            return np.empty((len(self.pool.criteria), 0))
        population = Constant(signature, signature.at(arena.rng.random((episode_count, len(signature.outputs)))))
        outcomes = arena.play(population, episode_count, np.arange(episode_count)).outcomes
        return np.array([criterion.compute_scores(outcomes) for criterion in self.pool.criteria])

    def train_candidate(
        self, episode_budget: int, multipliers: LagrangeMultipliers | None, initial_policy: Policy | None = None
    ) -> int:
        """Train with `multipliers` from `initial_policy` or else `arena.start`, and return the candidate index."""
        pool = self.pool
        trainer = self._trainer
        objective = pool.arena.objective._replace(constraints=(), tradeoff=(), multipliers=multipliers)
        arena = pool.arena.limit_budget(episode_budget, objective=objective)
        if not arena.remaining:
            policy = initial_policy or Constant(Signature(arena.signature.outputs), arena.signature.defaults)
        elif initial_policy is None:
            policy = trainer.train_policy(arena)
        else:
            policy = (trainer.refine_policy or trainer.train_policy)(replace(arena, start=initial_policy))
        candidate_index = pool.add_candidate(policy, self.screening_episode_count)
        previous_episodes = self.cumulative_episode_counts.get(initial_policy, 0)
        self.cumulative_episode_counts[pool.policies[candidate_index]] = episode_budget + previous_episodes
        if multipliers is not None:
            self.constraint_multipliers.update_weights(candidate_index, self.verification_episode_count)
        return candidate_index


def compute_run_count(trainer: Trainer, episode_budget: int, default_count: int, max_count: int) -> int:
    """Return the number of runs for `episode_budget`. It exceeds `default_count` only if `trainer` can refine."""
    refinement_count = min(episode_budget // _MIN_EPISODES_PER_REFINEMENT, max_count) if trainer.refine_policy else 0
    return max(min(episode_budget // _MIN_EPISODES_PER_RUN, default_count), refinement_count)


class ConstraintMultipliers:
    """The constraints' Lagrange multipliers, which increase after an infeasible run and decrease after one with slack.

    `criterion_scales` holds the scale of each criterion, estimated from `pilot_scores`, indexed [criterion, episode].
    """

    def __init__(self, pool: CandidatePool, pilot_scores: Float64Array) -> None:
        self._pool = pool
        objective_count = len(pool.objectives)
        self.criterion_scales = compute_score_scales(pilot_scores)
        # an outcome with low variance can still be far from its bound
        if pilot_scores.size:
            self.criterion_scales[objective_count:] = np.maximum(
                self.criterion_scales[objective_count:],
                (pool.lower_bounds - pilot_scores[objective_count:].mean(axis=1)) / 2,
            )
        self._weights = _INITIAL_MULTIPLIER / self.criterion_scales[objective_count:]
        self._widths = _PENALTY_WIDTH_FRACTION * self.criterion_scales[objective_count:]
        self._targets = pool.lower_bounds

    def update_weights(self, candidate_index: int, verification_episode_count: int) -> None:
        """Update the multipliers from the constraint slack and confidence margins of candidate `candidate_index`."""
        margins = self._pool.compute_confidence_margins(verification_episode_count)[candidate_index]
        log_steps = (margins - self._pool.constraint_slack[candidate_index]) / self._widths
        self._weights = self._weights * np.exp(log_steps.clip(-_MAX_LOG_STEP, _MAX_LOG_STEP))
        self._targets = self._pool.lower_bounds + margins

    def build_multipliers(
        self, weights: Float64Array, targets: Float64Array | None = None, widths: Float64Array | None = None
    ) -> LagrangeMultipliers:
        """Return multipliers for the objectives, by default a weighted sum, followed by those of the constraints."""
        targets = np.zeros(len(weights)) if targets is None else targets
        widths = np.full(len(weights), np.inf) if widths is None else widths
        return self.extend_objective_multipliers(LagrangeMultipliers(self._pool.objectives, weights, targets, widths))

    def extend_objective_multipliers(self, objective_multipliers: LagrangeMultipliers) -> LagrangeMultipliers:
        """Return `objective_multipliers` extended with the constraints' multipliers."""
        pairs = zip(objective_multipliers[1:], (self._weights, self._targets, self._widths), strict=True)
        return LagrangeMultipliers(
            objective_multipliers.criteria + self._pool.criteria[len(self._pool.objectives) :],
            *map(np.concatenate, pairs),
        )
