"""A simulator as a PettingZoo parallel environment. Requires the `pettingzoo` extra."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from pettingzoo import ParallelEnv

from ...bridge.errors import TurnlinkError
from ...learner.rollout.action_codec import ActionCodec
from ...learner.rollout.step_arrays import StepArrays
from .session import EnvironmentSession


class SimulatorParallelEnvironment(ParallelEnv):  # type: ignore[misc]
    """The result of `make_parallel_env`.

    Every possible agent is in `agents` for the whole episode, so that it receives a late reward. While an agent is
    absent or not due to decide, it observes zeros, its action is ignored, and `alive` is false in its info.

    Args:
        session: The simulator.
        agent_names: The agents' names in the order of their first decisions. The default is `agent_0` and so on.
        uses_fractions: As in `ActionCodec`.

    Attributes:
        inputs: The name of each element of an observation.
        outputs: The name of the parameter that each element of an action sets.
    """

    metadata = {"name": "turnlink_v1", "render_modes": []}  # noqa: RUF012
    render_mode = None

    def __init__(
        self, session: EnvironmentSession, agent_names: Sequence[str] = (), uses_fractions: bool = False
    ) -> None:
        self._session = session
        self._codec = ActionCodec(session.signature, uses_fractions)
        self._rng = session.rng
        self._active_indices: list[int] = []
        self.possible_agents = list(agent_names) or [f"agent_{index}" for index in range(session.agent_count)]
        self.agents = list[str]()
        self.inputs = session.signature.inputs
        self.outputs = tuple(session.signature.outputs)
        self.observation_spaces = {name: session.build_observation_space() for name in self.possible_agents}
        self.action_spaces = {name: self._codec.build_space() for name in self.possible_agents}

    def observation_space(self, agent: str) -> Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Space[Any]:
        return self.action_spaces[agent]

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Start an episode. `options={"factors": {name: value}}` sets factors for it."""
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        step = self._session.start_episodes([self._rng], options)
        self.agents = list(self.possible_agents)
        return self._convert_observations(step, {})

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        """Run to the next decision, and return the observations, rewards, terminations, truncations and infos."""
        if not (agents := self.agents):
            raise TurnlinkError("`step` requires a running episode; call `reset` first")
        active_agents = [agents[index] for index in self._active_indices]
        if missing_agents := [name for name in active_agents if name not in actions]:
            raise TurnlinkError(f"`actions` has no action for {missing_agents[0]}, which is due to decide")
        values = np.empty((1, len(agents), len(self.outputs)))
        values[0, self._active_indices] = self._codec.decode_actions(
            [actions[name] for name in active_agents], (len(active_agents),)
        )
        step = self._session.advance_episodes(values)
        outcomes = {}
        is_truncated = False
        if is_ended := bool(step.ended[0]):
            outcome_columns, truncated_mask = self._session.finish_episodes(step, np.zeros(1, np.intp))
            outcomes = {name: column.item() for name, column in outcome_columns.items()}
            is_truncated = bool(truncated_mask[0])
            self.agents = []
        observations, infos = self._convert_observations(step, outcomes)
        rewards = dict(zip(agents, step.rewards[0].tolist(), strict=True))
        # An agent that is already absent has terminated, so its value must not be bootstrapped.
        truncations = {name: is_truncated and infos[name]["alive"] for name in agents}
        terminations = {name: is_ended and not truncations[name] for name in agents}
        return observations, rewards, terminations, truncations, infos

    def close(self) -> None:
        self._session.close()

    def _convert_observations(
        self, step: StepArrays, outcomes: dict[str, float]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        names = self.possible_agents
        self._active_indices = np.flatnonzero(step.active[0]).tolist()
        infos: dict[str, dict[str, Any]] = {
            name: outcomes | {"alive": is_active}
            for name, is_active in zip(names, step.active[0].tolist(), strict=True)
        }
        if step.action_mask is not None:
            for name, action_mask in zip(names, step.action_mask[0].astype(np.int8), strict=True):
                infos[name]["action_mask"] = action_mask
        return dict(zip(names, step.observations[0].copy(), strict=True)), infos
