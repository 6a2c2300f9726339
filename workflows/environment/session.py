"""The state that all kinds of environment share: a connected simulator, its cases, and the running episodes."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import NDArray

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.step_data import BoolArray, Float64Array
from ...learner.policies import Signature
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.rollout.step_arrays import StepArrays
from ...learner.rollout.stepper import Stepper
from ...learner.training.objective import Objective
from ...learner.trajectories.schedule import CaseTable, Schedule, sample_seeds
from ..config.cases import parse_factor_column

_MAX_PROBE_EPISODES = 8


class EnvironmentSession:
    """Draws training episodes and steps them.

    Args:
        runner: The source of the coupling and of the settings.
        signature: The inputs that are observed, and the parameters that actions set.
        cases: The cases from which episodes are drawn.
        objective: The source of the final reward, if `runner` has no reward.
        rng: The source of randomness for an environment that is reset without a seed.
        agent_count: The maximum number of controlled agents in an episode. If None, probe episodes measure it.
        drains_on_close: Whether `close` first finishes the running episodes, so that the simulator exits cleanly.

    Attributes:
        resources: What `close` releases. That also happens on garbage collection, and when the interpreter exits.
    """

    def __init__(
        self,
        runner: EpisodeRunner,
        signature: Signature,
        cases: CaseTable,
        objective: Objective,
        rng: np.random.Generator,
        agent_count: int | None = None,
        drains_on_close: bool = False,
    ) -> None:
        self.signature = signature
        self.rng = rng
        self.resources = ExitStack()
        self._release_resources = weakref.finalize(self, self.resources.close)
        self._runner = runner
        self._cases = self._current_cases = cases
        self._objective = objective
        self._has_reward = runner.reward_expression is not None
        self._drains_on_close = drains_on_close
        self._stepper: Stepper | None = None
        self._unreported_ends: BoolArray | None = None
        self._has_failed = False
        self.agent_count = agent_count or self._measure_agent_count()

    def _measure_agent_count(self) -> int:
        """Return the largest agent count under default values, over the cases at the extremes of each factor."""
        case_indices = [int(index) for column in self._cases.factors.values() for index in np.argsort(column)[[-1, 0]]]
        cases = self._cases.select_rows(np.array([*dict.fromkeys(case_indices or [0])][:_MAX_PROBE_EPISODES]))
        schedule = Schedule(sample_seeds(np.random.default_rng(0), cases.size, "train"), cases.factors)
        defaults = self.signature.defaults
        agent_count = 0
        for row in range(cases.size):
            stepper = Stepper(self._runner, self.signature, schedule.select_rows([row]), computes_rewards=False)
            step = stepper.advance_episodes()
            while not step.ended[0]:
                step = stepper.advance_episodes(np.broadcast_to(defaults, (*step.active.shape, len(defaults))))
            agent_count = max(agent_count, int(stepper.agent_counts[0]))
        if not agent_count:
            raise TurnlinkError(
                f"{self._runner.description.name} reported no controlled agent in {cases.size} probe episode(s); "
                "if only some episodes have one, pass `agent_count`"
            )
        return agent_count

    @property
    def is_team_reward(self) -> bool:
        return self._stepper is None or self._stepper.is_team_reward

    def build_observation_space(self, *batch_shape: int) -> Box:
        shape = *batch_shape, len(self.signature.inputs)
        return Box(-np.inf, np.inf, shape, self._runner.description.precision)

    def start_episodes(self, rngs: Sequence[np.random.Generator], options: Mapping[str, Any] | None) -> StepArrays:
        """Finish any running episodes, start one episode for each of `rngs`, and return their first step.

        `options["factors"]` maps factor names to values, which replace those of every case until the next call.
        """
        self._require_usable()
        description = self._runner.coupling.description
        factors = dict(self._cases.factors)
        for name, value in (options or {}).get("factors", {}).items():
            name, column = parse_factor_column(description, name, [value], "factors")
            factors[name] = column.repeat(self._cases.size)
        self._current_cases = CaseTable(self._cases.size, factors)
        if self._stepper:
            self._stepper.drain_episodes()
        self._stepper = Stepper(self._runner, self.signature, self._draw_schedule(rngs), self.agent_count)
        step = self._advance_stepper(self._stepper, None)
        # A reset cannot report the end of an episode that has no decision, so the next step does.
        self._unreported_ends = step.ended if step.ended.any() else None
        return step

    def restart_episodes(self, episode_indices: NDArray[np.intp], rngs: Sequence[np.random.Generator]) -> None:
        """Start a new episode in the next step at each of `episode_indices`, drawn from its element of `rngs`."""
        assert self._stepper
        schedule = self._draw_schedule([rngs[index] for index in episode_indices])
        self._stepper.restart_episodes(episode_indices.astype(np.int32), schedule)

    def advance_episodes(self, values: Float64Array) -> StepArrays:
        """Apply `values`, indexed [episode, agent, output], and return the next step."""
        self._require_usable()
        if self._stepper is None:
            raise TurnlinkError("`step` was called before `reset`")
        step = self._advance_stepper(self._stepper, values)
        if self._unreported_ends is not None:
            step.ended[self._unreported_ends] = True
            self._unreported_ends = None
        return step

    def finish_episodes(
        self, step: StepArrays, episode_indices: NDArray[np.intp]
    ) -> tuple[dict[str, Float64Array], BoolArray]:
        """Return the outcomes of the ended `episode_indices`, and which were truncated.

        If the simulator and the study define no reward, this adds the scores to `step.rewards`.
        """
        assert self._stepper
        outcomes, truncated_mask = self._stepper.collect_outcomes(episode_indices)
        if not self._has_reward:
            step.rewards[episode_indices] += self._objective.compute_scores(outcomes)[:, None]
        return outcomes, truncated_mask

    def close(self) -> None:
        try:
            if self._drains_on_close and self._stepper and self._release_resources.alive and not self._has_failed:
                self._stepper.drain_episodes()
        finally:
            self._release_resources()

    def _advance_stepper(self, stepper: Stepper, values: Float64Array | None) -> StepArrays:
        self._has_failed = True  # an exception leaves some episodes in the middle of a turn
        step = stepper.advance_episodes(values)
        self._has_failed = False
        return step

    def _require_usable(self) -> None:
        if self._has_failed or not self._release_resources.alive:
            cause = "an earlier step failed or was interrupted" if self._has_failed else "it is closed"
            raise TurnlinkError(f"the environment cannot be used because {cause}; create a new one")

    def _draw_schedule(self, rngs: Sequence[np.random.Generator]) -> Schedule:
        cases = self._current_cases
        case_indices = np.array([rng.integers(cases.size) for rng in rngs], np.int32)
        seeds = np.concatenate([sample_seeds(rng, 1, "train") for rng in rngs])
        return Schedule(seeds, cases.select_rows(case_indices).factors)
