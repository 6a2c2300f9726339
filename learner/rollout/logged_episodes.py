"""States and decisions that were logged outside a training run, and their conversion to recorded turns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import BoolArray, Columns, Float64Array, FloatArray, IntArray, State
from ...bridge.server.coupling import InProcess
from ..policies import Decision, Policy, PolicyInput, Signature
from ..policies.transient import TransientPolicy
from ..trajectories.reward_function import get_agent_ids
from ..trajectories.schedule import Schedule
from ..trajectories.turns import Turns
from .episode_runner import EpisodeRunner
from .input_builder import FACTOR_PREFIX
from .playback_simulator import PlaybackSimulator
from .policy_assignment import PolicyAssignment


@dataclass(frozen=True)
class LoggedEpisodes:
    """Episodes of a logged table or a recording.

    They are played back through an `EpisodeRunner`, so inputs, rewards and masks are defined as in any other episode.

    Attributes:
        source: The name of the file, for error messages.
        description: The description of `states`.
        states: One state per episode and turn, sorted by both. Ids number the agents in order of first appearance.
        final_mask: Whether each state is its episode's final state, which has no decisions.
        gap_mask: Whether the turn after each state is missing from `states`.
        decisions: For each logged parameter, the value that each agent of `states` received, or NaN.
        factors: The value of each known factor per episode.
        outcomes: The value of each known outcome per episode.
        decide_every: The number of states from one decision to the next.
    """

    source: str
    description: Description
    states: State
    final_mask: BoolArray
    gap_mask: BoolArray
    decisions: dict[str, FloatArray]
    factors: Columns
    outcomes: dict[str, Float64Array]
    decide_every: int = 1

    @property
    def episode_count(self) -> int:
        return int(self.states.episode[-1]) + 1

    def record_policy(
        self, policy: Policy, decide_every: int, reward: str | None = None, assignment: PolicyAssignment = ()
    ) -> Turns:
        """Return the decisions that `policy` makes on the logged states. The arguments are as in `EpisodeRunner`."""
        states, final_states = (self.states.filter_episodes(mask) for mask in (~self.final_mask, self.final_mask))
        simulator = PlaybackSimulator(self.description, states, self.episode_count, self.outcomes, final_states)
        runner = EpisodeRunner(InProcess(simulator), decide_every, assignment=assignment, reward=reward)
        # A factor that no input reads may be outside the simulator's range.
        factors = {
            name: values
            for name, values in self.factors.items()
            if any(FACTOR_PREFIX + name in input_name for input_name in policy.signature.inputs)
        }
        schedule = Schedule(np.arange(self.episode_count, dtype=np.int32), factors)
        turns = runner.run_episodes(policy, schedule, "everything").turns
        assert turns is not None
        return turns

    def record_decisions(
        self, signature: Signature, reward: str | None = None, assignment: PolicyAssignment = ()
    ) -> Turns:
        """Return the logged decisions with the inputs and outputs of `signature`.

        A decision with a missing input or output, or a masked choice, is omitted. One that precedes a missing turn
        has a NaN reward, and no successor.

        Raises:
            TurnlinkError: If no decision is complete.
        """
        outputs = np.array([self.decisions[name] for name in signature.outputs])
        turns = self.record_policy(_LoggedPolicy(self, signature, outputs), self.decide_every, reward, assignment)
        agent_rows = self.find_agent_rows(turns.episode, turns.turn, turns.agent)
        is_complete = np.isfinite(turns.inputs).all(axis=0) & np.isclose(turns.outputs, outputs[:, agent_rows]).all(
            axis=0
        )
        if not is_complete.any():
            missing_fractions = [*np.mean(~np.isfinite(turns.inputs), axis=1), *np.isnan(outputs).mean(axis=1)]
            name = (*signature.inputs, *signature.outputs)[np.argmax(missing_fractions)]
            raise TurnlinkError(f"{self.source}: no decision is complete; {name} has the most missing values")
        precedes_gap = self.states.broadcast_to_agents(self.gap_mask)[agent_rows] & (turns.wait > 0)
        turns = turns._replace(reward=np.where(precedes_gap, np.nan, turns.reward), wait=turns.wait + precedes_gap)
        return turns.select_rows(is_complete)

    def find_agent_rows(self, episodes: IntArray, turns: IntArray, agent_ids: NDArray[Any]) -> NDArray[np.intp]:
        """Return the agent of `states` for each decision. For a team's decision, it is the first controlled agent."""
        keys, rows = self._controlled_agent_index
        state_indices = np.searchsorted(self.states.episode, episodes) + turns
        return np.asarray(rows[np.searchsorted(keys, state_indices << 32 | agent_ids.astype(np.int64))])

    @cached_property
    def _controlled_agent_index(self) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
        """The sorted (state, id) keys of the controlled agents, and their rows."""
        state_indices = self.states.broadcast_to_agents(np.arange(len(self.states.episode)))
        # Without an `id` column, an agent's id is its index in its own state.
        separate_states = self.states._replace(episode=np.arange(len(self.states.episode), dtype=np.int32))
        ids = get_agent_ids(self.description, separate_states)
        keys = state_indices << 32 | ids.astype(np.int64)
        rows = np.flatnonzero(self.states.get_controlled_mask(self.description))
        rows = rows[np.argsort(keys[rows])]
        return keys[rows], rows


class _LoggedPolicy(TransientPolicy):
    """Repeats `outputs`, indexed [output, agent of `episodes.states`], with the default for a missing value."""

    kind = "logged"

    def __init__(self, episodes: LoggedEpisodes, signature: Signature, outputs: FloatArray) -> None:
        self.signature = signature
        self._episodes = episodes
        self._outputs = np.where(np.isnan(outputs), signature.defaults[:, None], outputs)

    def __len__(self) -> int:
        return 1

    def select(self, member_indices: Any) -> Self:
        return self

    def compute_decisions(self, policy_input: PolicyInput) -> Decision:
        # An episode's seed is its index.
        episodes, turns = policy_input.broadcast_to_rows(np.array([policy_input.seeds, policy_input.turn_indices]))
        rows = self._episodes.find_agent_rows(episodes, turns, policy_input.agent_ids)
        return Decision(policy_input.to_output_array(self._outputs.T[rows]))

    def compute_fingerprint(self) -> bytes:
        return self._outputs.tobytes()
