"""`auto`: the default method, which divides its budget among the other algorithms.

`actor-critic` learns in tens of episodes, but needs a reward for each decision and optimizes that reward. The searches
need hundreds or thousands of episodes, but optimize the objective itself. Validation cases select among their results.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from ..optimization.final_selection import compute_selection_budget, count_candidates, select_final_policy
from ..optimization.network_space import WhitenedNetworkSpace
from ..optimization.pilot import pilot
from ..optimization.selection import select_by_successive_elimination
from ..optimization.trainer import Trainer
from ..policies import Constant, Network, Policy
from ..reinforcement.actor_critic_trainer import ActorCriticTrainer
from ..reinforcement.parameter_perturbation import train_network_by_perturbation
from ..training.arena import Arena
from .actor_critic import ActorCriticMethod
from .base import Method
from .evolution_strategy import EvolutionStrategyMethod, get_start_network, refine_initial_network
from .fixed import find_best_constant, find_safe_constants
from .option_types import HiddenUnitCount

# All budgets are in episodes.
_MIN_SEARCH_ONLY_BUDGET = 20_000  # above this, without a declared reward, actor-critic only adds CPU time
_MIN_STRATEGY_BUDGET = 1200  # the evolution strategy makes little progress with less
_MIN_MULTI_OBJECTIVE_STRATEGY_BUDGET = 2500  # half of a multi-objective budget goes to the initial runs
_MAX_ACTOR_CRITIC_BUDGET = 2000  # if the rest is enough for the evolution strategy
_MIN_REWARD_CHECK_BUDGET = 120
_REWARD_CHECK_FRACTION = 0.04  # of the budget, to find a constant; as much again may compare it with the actor
_REWARD_CHECK_MARGIN = 1.5  # standard errors by which that constant must outscore the actor
_MAX_CHECK_OVERLAP_FRACTION = 0.4  # of the remaining budget, which the searches lose if the constant wins
_CONSTANT_BASE_BUDGET = 50  # without a reward, enough to find a constant that sometimes wins
_CONSTANT_BUDGET_FRACTION = 0.04
_MIN_PERTURBATION_BUDGET = 40  # with less, improving the constant gains more
_MIN_REFINEMENT_BUDGET = 60  # refining a network makes no progress with less
_IMITATION_HIDDEN_UNITS = 32  # enough to represent sharp thresholds on several inputs
_SATURATION_MARGIN = 0.1  # fraction of each range between the initial outputs and the bounds, where sigmoids saturate


@dataclass
class AutoMethod(Method):
    """Chooses among actor-critic, a search for a constant, parameter perturbation and an evolution strategy.

    Attributes:
        hidden_units: The size of every network's only hidden layer. By default each algorithm sizes its own network.
    """

    accepts_data = True

    hidden_units: HiddenUnitCount | None = None

    def train(self, arena: Arena) -> Policy:
        # Any other kind of initial policy must first be imitated.
        can_search_from_start = isinstance(arena.start, Network | Constant | None)
        if arena.remaining >= _MIN_SEARCH_ONLY_BUDGET and not (arena.rewarded or arena.data) and can_search_from_start:
            return self._run_strategy(arena)
        budget = arena.remaining
        training_arena = arena.limit_budget(budget - compute_selection_budget(arena))
        if not training_arena.remaining:
            return select_final_policy(arena, [])
        can_run_both = training_arena.remaining >= _MAX_ACTOR_CRITIC_BUDGET + _MIN_STRATEGY_BUDGET
        actor_critic_arena = training_arena.limit_budget(_MAX_ACTOR_CRITIC_BUDGET) if can_run_both else training_arena
        trainer, is_reward_useful = self._run_actor_critic(actor_critic_arena)
        if is_reward_useful:
            search_results = [self._run_strategy(training_arena)] if can_run_both else []
            candidates = [*trainer.select_top_policies(count_candidates(arena)), *search_results]
        elif budget >= _MIN_STRATEGY_BUDGET and not arena.start and not trainer.policy:
            return self._run_strategy(arena)
        else:
            candidates = [*self._search_by_score(training_arena, trainer, budget), *trainer.select_top_policies(1)]
        with _record_algorithm(arena, "selection"):
            if candidates:
                candidates += find_safe_constants(arena, candidates[0])
            return select_final_policy(arena, candidates)

    def create_trainer(self, arena: Arena) -> Trainer:
        """Return the trainer of `actor-critic` or `strategy`, by reward and budget, or one that repeats `train`."""
        is_large_budget = arena.remaining >= _MIN_MULTI_OBJECTIVE_STRATEGY_BUDGET
        if not (arena.rewarded or arena.start or arena.data) and is_large_budget:
            return _record_trainer(EvolutionStrategyMethod(self.hidden_units).create_trainer(arena), "strategy")
        if arena.remaining < _MIN_SEARCH_ONLY_BUDGET and (
            trainer := ActorCriticMethod(self.hidden_units).create_trainer(arena)
        ):
            return _record_trainer(trainer, "actor-critic")

        def continue_training(run_arena: Arena) -> Policy:
            can_refine = not run_arena.rewarded and run_arena.remaining >= _MIN_REFINEMENT_BUDGET
            with _record_algorithm(run_arena, "strategy"):
                network = refine_initial_network(run_arena) if can_refine else None
            return network or self.train(run_arena)

        return Trainer(self.train, continue_training)

    def _run_actor_critic(self, arena: Arena) -> tuple[ActorCriticTrainer, bool]:
        """Run actor-critic, and return whether it finished.

        It stops if there is no reward, or if halfway a constant policy is significantly better than the actor.
        """
        budget = arena.remaining
        check_budget = int(_REWARD_CHECK_FRACTION * budget) if budget >= _MIN_REWARD_CHECK_BUDGET else 0
        with _record_algorithm(arena, "actor-critic"):
            trainer = ActorCriticTrainer.resume_or_create(arena, budget - 2 * check_budget, self.hidden_units)
            first_half_count = arena.remaining - (budget + 1) // 2
            is_concurrent = bool(check_budget and trainer.window_size)
            if (arena.rewarded or trainer.has_reward) and not is_concurrent:
                trainer.train_policy(arena.limit_budget(first_half_count))
        if not (arena.rewarded or trainer.has_reward):
            arena.history.finish_pending_batches()
            return trainer, False
        if is_concurrent:
            if not _check_reward_concurrently(arena, trainer, first_half_count, check_budget):
                with _record_algorithm(arena, "actor-critic"):
                    trainer.train_policy(arena.limit_budget(0))
                return trainer, False
        elif check_budget and trainer.policy:
            with _record_algorithm(arena, "fixed"):
                candidates = [trainer.policy, find_best_constant(arena.limit_budget(check_budget))]
                if select_by_successive_elimination(arena, candidates, check_budget, _REWARD_CHECK_MARGIN):
                    return trainer, False
        with _record_algorithm(arena, "actor-critic"):
            trainer.train_policy(arena)
        arena.save_search(trainer)
        return trainer, True

    def _run_strategy(self, arena: Arena) -> Policy:
        with _record_algorithm(arena, "strategy"):
            return EvolutionStrategyMethod(self.hidden_units).train(arena)

    def _search_by_score(self, arena: Arena, trainer: ActorCriticTrainer, total_budget: int) -> list[Policy]:
        """Return candidates that are found from episode scores alone."""
        if total_budget >= _MIN_STRATEGY_BUDGET:
            return [self._run_strategy(arena)]
        start_policy = arena.start
        if not isinstance(start_policy, Constant | None) and not get_start_network(arena):
            hidden_unit_count = _IMITATION_HIDDEN_UNITS if self.hidden_units is None else self.hidden_units
            start_policy = trainer.imitate_guide(arena, hidden_unit_count)
        with _record_algorithm(arena, "fixed"):
            constant_budget = int(_CONSTANT_BASE_BUDGET + _CONSTANT_BUDGET_FRACTION * total_budget)
            is_only_search = arena.remaining < constant_budget + _MIN_PERTURBATION_BUDGET
            constant = find_best_constant(arena if is_only_search else arena.limit_budget(constant_budget))
        if is_only_search:
            return [constant]
        with _record_algorithm(arena, "perturbation"):
            signature = start_policy.signature if isinstance(start_policy, Network) else arena.signature
            sample_turns = pilot(arena, signature, constant).turns
            if not isinstance(start_policy, Network):
                space = WhitenedNetworkSpace(signature, sample_turns.inputs, self.hidden_units or 0)
                start_policy = space.decode_networks(
                    space.sample_initial_point(constant, arena.rng, _SATURATION_MARGIN)
                )
            return [train_network_by_perturbation(arena, start_policy, sample_turns), constant]


def _check_reward_concurrently(
    arena: Arena, trainer: ActorCriticTrainer, first_half_count: int, check_budget: int
) -> bool:
    """Train on `first_half_count` or more episodes. Return False if the reward is lost or a constant beats the actor.

    The search for that constant and the comparison are interleaved with training, which keeps its window in flight.
    """

    def train_one_window() -> None:
        with arena.history.progress.label_algorithm("actor-critic"):
            trainer.train_one_window(arena)

    def count_overlap_episodes() -> int:
        return min(trainer.window_size, int(_MAX_CHECK_OVERLAP_FRACTION * arena.remaining))

    check_arena = replace(arena, concurrent_task=train_one_window)
    with _record_algorithm(arena, "actor-critic"):
        arena.reserve_episodes(max(first_half_count, count_overlap_episodes()))
    with _record_algorithm(arena, "fixed"):
        constant = find_best_constant(check_arena.limit_budget(check_budget))
    with _record_algorithm(arena, "actor-critic"):
        trainer.submit_reserved_episodes(arena)
        if not (arena.rewarded or trainer.has_reward):
            return False
        arena.reserve_episodes(count_overlap_episodes())
    if not trainer.policy:
        return True
    with _record_algorithm(arena, "fixed"):
        candidates = [trainer.policy, constant]
        return not select_by_successive_elimination(check_arena, candidates, check_budget, _REWARD_CHECK_MARGIN)


def _record_trainer(trainer: Trainer, algorithm: str) -> Trainer:
    """Return a trainer that records the episodes of each run of `trainer` under `algorithm`."""

    def run_and_record(train_policy: Callable[[Arena], Policy], arena: Arena) -> Policy:
        with _record_algorithm(arena, algorithm):
            return train_policy(arena)

    refine_policy = partial(run_and_record, trainer.refine_policy) if trainer.refine_policy else None
    return Trainer(partial(run_and_record, trainer.train_policy), refine_policy)


@contextmanager
def _record_algorithm(arena: Arena, algorithm: str) -> Iterator[None]:
    """Add a row to the table `algorithms` with the number of episodes that the block plays or reserves, if any."""
    initial_count = arena.history.committed_episode_count
    with arena.history.progress.label_algorithm(algorithm):
        yield
    if episode_count := arena.history.committed_episode_count - initial_count:
        arena.note("algorithms", algorithm=algorithm, episodes=episode_count)
