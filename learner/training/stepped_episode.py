"""A training episode whose decisions a method makes one step at a time."""

import time
from typing import Any, NamedTuple, Self

import numpy as np

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.step_data import BoolArray, Float64Array, FloatArray, IntArray
from ...bridge.server.retry_policy import EpisodeLoss
from ..policies.base import validate_output_values
from ..rollout.checkpointed_queue import MAX_CHECKPOINT_BYTES_PER_SECOND
from ..rollout.stepper import Stepper
from ..trajectories.checkpoint import NamedArrays, StaleCheckpointError
from .arena import Arena

_EPISODE_INDICES = np.zeros(1, np.int32)
_CHECKPOINT_ALLOWANCE_SECONDS = 0.01  # added to an episode's duration, so that a small episode is always saved


class _LoggedStep(NamedTuple):
    """The values that were sent in a step, and what the simulator returned. Fields are as in `SteppedEpisode`."""

    values: Float64Array
    agents: IntArray
    observations: FloatArray
    allowed: BoolArray
    rewards: Float64Array

    def is_identical(self, other: _LoggedStep) -> bool:
        return all(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in zip(self, other, strict=True))


class SteppedEpisode:
    """A context manager that draws a training episode, deducts it from the budget, and runs it to its first decision.

    The episode is logged in the study's checkpoint. When a job resumes, its steps are read from the log for as long as
    the method sends the same values. An episode that is lost with its simulator is run again with the values so far.
    If the `with` block is left early, the episode is finished with default values, and its outcomes are discarded.

    Attributes:
        agents: The agents that are due to decide or, after the end, that have a final observation. They are numbered
            from 0, in the order of their first decisions.
        observations: The inputs of `agents`, indexed [row, input]. A missing or infinite one that is not encoded is 0.
        allowed: The action mask of `agents`, indexed [row, choice] as in `Signature.choices`.
        rewards: The reward in the last step of every agent so far, indexed [agent]. Unless `arena.rewarded`, it is the
            score in the episode's last step and otherwise 0.
        is_ended: Whether the episode has ended.
        is_truncated: Whether it ended with the outcome `truncated` equal to 1.
        outcomes: The outcomes by name, once it has ended.
        score: The score, where higher is better, once it has ended.
    """

    agents: IntArray
    observations: FloatArray
    allowed: BoolArray
    rewards: Float64Array

    def __init__(self, arena: Arena) -> None:
        self.is_ended = self.is_truncated = False
        self.outcomes: dict[str, float] = {}
        self.score = np.nan
        self._arena = arena
        self._episodes, self._schedule = arena.schedule_episodes(1)
        self._start_time = time.monotonic()
        self._losses: list[EpisodeLoss] = []
        self._steps: list[_LoggedStep] = []
        self._create_stepper()
        self._checkpoint_key = b""
        self._checkpoint_entry: NamedArrays = {}
        if checkpoint := arena.runner.checkpoint:
            settings_key = arena.runner.build_settings_key(("steps", arena.rewarded, arena.runner.reward_expression))
            settings = (settings_key, arena.description.outcomes, arena.signature)
            self._checkpoint_key = checkpoint.create_schedule_key(self._schedule, settings)
            self._checkpoint_entry = next(iter(checkpoint.pop_entries(self._checkpoint_key)), {})
        self._stored_steps = _split_steps(self._checkpoint_entry)

    def __enter__(self) -> Self:
        self._take_step(np.empty((0, len(self._arena.signature.outputs))))
        return self

    def __exit__(self, error_type: type[BaseException] | None, error: BaseException | None, traceback: object) -> None:
        if error is None and not self.is_ended:
            self._stepper.drain_episodes()
            self._arena.runner.on_progress(1, False)
            self.is_ended = True

    def step(self, values: Any) -> None:
        """Send `values`, indexed [row of `agents`, output], and run the episode to its next decision or its end.

        A masked choice is replaced by the nearest allowed one.
        """
        if self.is_ended or not self._steps:
            raise TurnlinkError("`step` requires a running episode; call it inside the `with` block until `is_ended`")
        signature = self._arena.signature
        values = np.array(values, np.float64)
        if values.shape != (expected_shape := (len(self.agents), len(signature.outputs))):
            raise TurnlinkError(
                f"`step` expected values of shape {expected_shape}, [agent, output]; got {values.shape}"
            )
        validate_output_values(signature, values)
        self._take_step(values)

    def _create_stepper(self) -> None:
        arena = self._arena
        self._stepper = Stepper(arena.runner, arena.signature, self._schedule, computes_rewards=arena.rewarded)
        self._stepper.queue.retry_losses = self._losses
        self._simulated_step_count = 0

    def _take_step(self, values: Float64Array) -> None:
        step_index = len(self._steps)
        if self._stored_steps and self._stored_steps[step_index].values.tobytes() != values.tobytes():
            assert self._arena.runner.checkpoint
            self._arena.runner.checkpoint.add_entry(self._checkpoint_key, {})
            self._stored_steps = []
        if self._stored_steps:
            step = self._stored_steps[step_index]
            self.is_ended = step_index == len(self._stored_steps) - 1
        else:
            step = self._replay_and_simulate_step(values)
            self.is_ended = not self._stepper.queue.active_count
        self._steps.append(step)
        self.agents = step.agents.copy()
        self.observations = np.where(np.isfinite(step.observations), step.observations, 0)
        self.allowed = step.allowed.copy()
        infinity_replacer = self._arena.history.infinity_replacer
        self.rewards = infinity_replacer.replace_in_step_rewards(step.rewards.copy(), step_index + 1)
        if self.is_ended:
            self._record_results()

    def _replay_and_simulate_step(self, values: Float64Array) -> _LoggedStep:
        """Repeat the earlier steps that the simulator's current attempt has not run, and then send `values`."""
        while True:
            index = self._simulated_step_count
            is_replay = index < len(self._steps)
            step = self._simulate_step(self._steps[index].values if is_replay else values)
            queue = self._stepper.queue
            if queue.needs_retry:
                self._create_stepper()
            elif not is_replay:
                return step
            elif not (queue.active_count and step.is_identical(self._steps[index])):
                if not self._losses:
                    raise StaleCheckpointError(f"stale checkpoint: {queue.describe_episode(0)} ran differently again")
                if not queue.failed_mask[0]:
                    cause = self._losses[-1].cause
                    self._stepper.drain_episodes()
                    queue.abandon_episode(0, f"was lost, and ran differently with the same seed and values: {cause}")
                last_step = self._steps[-1]
                return last_step._replace(values=values, rewards=np.zeros_like(last_step.rewards))

    def _simulate_step(self, values: Float64Array) -> _LoggedStep:
        stepper = self._stepper
        agent_values = np.empty((1, stepper.agent_counts[0], values.shape[1]))
        if self._simulated_step_count:
            agent_values[0, self._steps[self._simulated_step_count - 1].agents] = values
        self._simulated_step_count += 1
        arrays = stepper.advance_episodes(agent_values)
        agents = np.flatnonzero(arrays.active[0]).astype(np.int32)
        allowed = np.ones((len(agents), len(self._arena.signature.choices)), bool)
        if arrays.action_mask is not None:
            allowed = arrays.action_mask[0, agents]
        rewards = arrays.rewards[0, : stepper.agent_counts[0]]
        return _LoggedStep(values, agents, arrays.observations[0, agents], allowed, rewards)

    def _record_results(self) -> None:
        """Add the ended episode to the checkpoint and to the arena's history, and set the attributes of its end."""
        arena = self._arena
        queue = self._stepper.queue
        if self._stored_steps:
            queue.restore_results(_EPISODE_INDICES, self._checkpoint_entry)
        else:
            queue.retried_mask[0] = bool(self._losses)
            self._save_checkpoint_entry()
        arena.runner.on_progress(1, bool(self._stored_steps))
        arena.runner.add_control_flags(queue.control_flags, np.ones(1, bool))
        outcomes, truncated_mask = self._stepper.collect_outcomes(_EPISODE_INDICES)
        scores = arena.record_outcomes(outcomes, _EPISODE_INDICES)
        arena.record_scores(self._episodes, scores)
        self.is_truncated = bool(truncated_mask[0])
        self.outcomes = {name: column.item() for name, column in outcomes.items()}
        self.score = scores.item()
        if not arena.rewarded:
            self.rewards += self.score

    def _save_checkpoint_entry(self) -> None:
        if not (checkpoint := self._arena.runner.checkpoint):
            return
        arrays = _concatenate_steps(self._steps)
        duration = time.monotonic() - self._start_time + _CHECKPOINT_ALLOWANCE_SECONDS
        if sum(array.nbytes for array in arrays.values()) <= MAX_CHECKPOINT_BYTES_PER_SECOND * duration:
            results = self._stepper.queue.export_results()
            checkpoint.add_entry(self._checkpoint_key, {"episodes": _EPISODE_INDICES} | results | arrays)
        if checkpoint.is_flush_due:
            checkpoint.flush()


# The checkpoint key of each field of `_LoggedStep`.
_STEP_KEYS = ("steps.values", "steps.agents", "steps.observations", "steps.allowed", "steps.rewards")


def _concatenate_steps(steps: list[_LoggedStep]) -> NamedArrays:
    arrays = dict(zip(_STEP_KEYS, map(np.concatenate, zip(*steps, strict=True)), strict=True))
    return arrays | {"steps.lengths": np.array([[len(array) for array in step] for step in steps], np.int32)}


def _split_steps(entry: NamedArrays) -> list[_LoggedStep]:
    """Invert `_concatenate_steps`. An empty `entry` has no steps."""
    if not entry:
        return []
    offsets = np.cumsum(entry["steps.lengths"], axis=0)[:-1].T
    fields = [np.split(entry[key], key_offsets) for key, key_offsets in zip(_STEP_KEYS, offsets, strict=True)]
    return list(map(_LoggedStep._make, zip(*fields, strict=True)))
