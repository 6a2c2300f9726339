"""`actor-critic`: off-policy reinforcement learning, for simulators whose episodes are expensive."""

from dataclasses import dataclass

from ..optimization.final_selection import compute_selection_budget, count_candidates, select_final_policy
from ..optimization.trainer import Trainer
from ..policies import Constant, Policy
from ..reinforcement.actor_critic_trainer import ActorCriticTrainer
from ..training.arena import Arena
from .base import Method
from .option_types import HiddenUnitCount, Horizon

_MULTI_OBJECTIVE_TRAINING_FRACTION = 0.75  # of the budget; the rest evaluates the candidates


@dataclass
class ActorCriticMethod(Method):
    """Trains a network with a soft actor-critic algorithm and a replay buffer.

    Attributes:
        hidden_units: The size of the policy's only hidden layer. By default it has two layers, sized from the data.
        horizon: The effective horizon in decisions, which sets the discount to `1 - 1 / horizon`. By default it is
            derived from the episode lengths.
    """

    accepts_data = True

    hidden_units: HiddenUnitCount | None = None
    horizon: Horizon | None = None

    def train(self, arena: Arena) -> Policy:
        training_arena = arena.limit_budget(arena.remaining - compute_selection_budget(arena))
        if not training_arena.remaining:
            return select_final_policy(arena, [])
        trainer = self._start_trainer(training_arena, training_arena.remaining)
        trainer.train_policy(training_arena)
        return select_final_policy(arena, trainer.select_top_policies(count_candidates(arena)))

    def create_trainer(self, arena: Arena) -> Trainer | None:
        """Return a trainer whose runs continue one another, so that each learns from the episodes of all."""
        if not arena.rewarded or not (arena.objective.constraints or arena.objective.tradeoff):
            return None
        episode_budget = max(int(_MULTI_OBJECTIVE_TRAINING_FRACTION * arena.remaining), 1)
        trainer: ActorCriticTrainer | None = None

        def continue_training(run_arena: Arena) -> Policy:
            nonlocal trainer
            trainer = trainer or self._start_trainer(run_arena, episode_budget)
            trainer.train_policy(run_arena, trainer.submitted_count + run_arena.remaining)
            return trainer.policy or Constant(arena.signature)

        return Trainer(continue_training, continue_training)

    def _start_trainer(self, arena: Arena, episode_budget: int) -> ActorCriticTrainer:
        trainer = ActorCriticTrainer.resume_or_create(arena, episode_budget, self.hidden_units, self.horizon)
        arena.save_search(trainer)
        return trainer
