"""`sb3`: the PPO, SAC, TD3 and DQN of Stable-Baselines3. Requires the `sb3` extra."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.description import Description
from ...common.extras import require_extra
from ..optimization.final_selection import compute_selection_budget, count_candidates, select_final_policy
from ..policies import Policy, Signature
from ..training.arena import Arena
from .base import Method

_SNAPSHOT_INTERVAL_FRACTION = 0.125  # of the training episodes, between the candidates for the final selection

type _Algorithm = Annotated[Literal["PPO", "SAC", "TD3", "DQN"], BeforeValidator(lambda name: str(name).upper())]


@dataclass
class _TrainingRun:
    """The trainer of a library model and the number of its episodes, which a further phase of the budget continues."""

    trainer: Any
    episode_count: int = 0


@dataclass
class Sb3Method(Method):
    """Trains one Stable-Baselines3 model for all agents, and converts it to a deep network.

    Attributes:
        algorithm: The name of the library's class.
        options: Keyword arguments for that class.
        normalize: Whether to normalize observations and rewards by their running statistics.
    """

    algorithm: _Algorithm = "PPO"
    options: dict[str, Any] = field(default_factory=dict)
    normalize: bool = True

    def __post_init__(self) -> None:
        require_extra("stable_baselines3", "sb3", "the method sb3")

    def validate_signature(self, signature: Signature, description: Description) -> None:
        self._validate_outputs(signature)
        if not signature.inputs:
            raise TurnlinkError(f"{self.algorithm} requires at least one input, but the {signature.view} view has none")
        from ..stable_baselines.models import create_model

        create_model(self.algorithm, self.options, signature, seed=None)

    def _validate_outputs(self, signature: Signature) -> None:
        choice_names = [name for name, output in signature.outputs.items() if output.choices]
        range_names = [name for name in signature.outputs if name not in choice_names]
        if not choice_names:
            algorithms, kind = ["PPO", "SAC", "TD3"], f"ranges ({', '.join(range_names)})"
        elif not range_names:
            algorithms = ["PPO", "DQN"] if len(choice_names) == 1 else ["PPO"]
            kind = f"{'choices' if len(choice_names) == 1 else 'several choices at once'} ({', '.join(choice_names)})"
        else:
            raise TurnlinkError(
                f"Stable-Baselines3 cannot set both choices ({', '.join(choice_names)}) and ranges "
                f"({', '.join(range_names)}); list only one kind in `adapt`, or use the method auto"
            )
        if self.algorithm not in algorithms:
            raise TurnlinkError(f"algorithm: {self.algorithm} cannot set {kind}; expected {' or '.join(algorithms)}")

    def train(self, arena: Arena) -> Policy:
        import torch

        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)  # the order of a threaded sum depends on the number of cores
        try:
            return select_final_policy(arena, self._train_candidates(arena))
        finally:
            torch.set_num_threads(thread_count)

    def _train_candidates(self, arena: Arena) -> list[Policy]:
        """Train a model, and return as many of its latest snapshots as the remaining episodes can compare."""
        from ..stable_baselines.models import create_model
        from ..stable_baselines.trainers import create_trainer

        self._validate_outputs(arena.signature)  # those of a role may differ from the study's
        if not (episode_count := arena.remaining - compute_selection_budget(arena)):
            return []
        if not (run := arena.take_earlier_search(_TrainingRun)):
            model = create_model(self.algorithm, self.options, arena.signature, int(arena.rng.integers(2**31)))
            run = _TrainingRun(create_trainer(model, arena.signature, self.normalize))
        arena.save_search(run)
        run.episode_count += episode_count
        trainer = run.trainer
        snapshot_interval = max(int(_SNAPSHOT_INTERVAL_FRACTION * episode_count), 1)
        snapshots: list[Policy] = []
        for remaining_count in range(episode_count, 0, -1):
            if remaining_count % snapshot_interval == 0 and remaining_count <= episode_count // 2:
                snapshots.append(trainer.build_policy())
            trainer.train_on_episode(arena, remaining_count / run.episode_count)
        trainer.finish_training()
        arena.note("sb3", algorithm=self.algorithm, episodes=run.episode_count, transitions=trainer.model.num_timesteps)
        return [trainer.build_policy(), *reversed(snapshots)][: count_candidates(arena)]
