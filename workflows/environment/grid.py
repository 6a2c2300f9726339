"""A grid world scenario as a PettingZoo parallel environment, without a study. Requires the `pettingzoo` extra."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...bridge import InProcess, TurnlinkError
from ...bridge.errors import format_suggestion
from ...learner.policies import Signature
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.training.objective import Objective
from ...learner.trajectories.schedule import CaseTable
from ...learner.views import create_view
from ...simulator import load_scenario
from ...simulator.grid.scenario import GridScenario
from .parallel import SimulatorParallelEnvironment
from .session import EnvironmentSession


class GridEnvironment(SimulatorParallelEnvironment):
    """A grid world scenario as a PettingZoo parallel environment, whose agents are named after their squads.

    An observation holds the `inputs` of the `agent` view. An action holds each adapted parameter as a fraction of its
    range. The only reward is the episode's score, given on the last step and negated for red agents.

    Args:
        scenario: The path of a scenario file, or the name of a built-in scenario.
        adapt: The names of the parameters that actions set.
        overrides: Values that replace scenario settings, keyed by dotted path.
    """

    metadata = {"name": "turnlink_grid_v1", "render_modes": []}  # noqa: RUF012

    def __init__(
        self,
        scenario: str | Path = "assault",
        adapt: Sequence[str] = ("r", "alpha", "tau"),
        overrides: Mapping[str, Any] = {},
    ) -> None:
        settings = load_scenario(scenario, overrides)
        if not isinstance(settings, GridScenario):
            raise TurnlinkError(f"scenario: expected a grid world scenario, but {scenario} defines a different game")
        description = settings.build_description()
        for name in set(adapt) - description.parameters.keys():
            raise TurnlinkError(f"adapt: unknown parameter {name!r}; {format_suggestion(name, description.parameters)}")
        self._reward_signs = {
            f"{name}_{index}": 1 if squad.team == "blue" else -1
            for name, squad in settings.squads.items()
            if squad.is_controlled
            for index in range(squad.count)
        }
        outputs = {name: description.parameters[name] for name in adapt}
        signature = Signature(outputs, "agent", create_view("agent", description).inputs)
        runner = EpisodeRunner(InProcess(settings.create_simulator(1)))
        rng = np.random.default_rng()
        session = EnvironmentSession(runner, signature, CaseTable(), Objective(), rng, len(self._reward_signs))
        super().__init__(session, list(self._reward_signs), uses_fractions=True)

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Start an episode. `options={"factors": {path: value}}` sets factors for it, except for squad sizes."""
        for path in (options or {}).get("factors", {}):
            if path.endswith(".count"):
                raise TurnlinkError(
                    f"{path} cannot change on reset, because `possible_agents` is constant; set it in `overrides`"
                )
        return super().reset(seed, options)

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        observations, rewards, *other_results = super().step(actions)
        signed_rewards = {name: self._reward_signs[name] * reward for name, reward in rewards.items()}
        return observations, signed_rewards, *other_results

    def close(self) -> None:
        """Do nothing, because the simulator runs in this process. The environment remains usable."""


parallel_env = GridEnvironment
