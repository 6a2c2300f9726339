"""Action repeat: reusing each agent's outputs on the turns between its decisions."""

import numpy as np

from ...bridge.protocol.step_data import BoolArray, FloatArray, IntArray
from ..policies import Signature
from ..policies.action_masks import apply_action_mask
from ..views import ObservationBatch
from .agent_memory import AgentMemory


class ActionRepeatBuffer(AgentMemory):
    """Per-agent storage for action repeat.

    Column 0 of an agent's row counts its turns until its next decision, from `decision_interval` down to 1, and is 0
    for a new agent. The other columns hold its current outputs.

    Set `is_synchronized` if the simulator declares `holds`, and so implements action repeat. Decisions are then due on
    the turns on which the simulator would request parameters, so that recording every turn does not change episodes.
    """

    def __init__(
        self, episode_count: int, signature: Signature, dtype: type, decision_interval: int, is_synchronized: bool
    ) -> None:
        super().__init__(episode_count, 1 + len(signature.outputs), dtype)
        self._signature = signature
        self._decision_interval = decision_interval
        self._is_synchronized = is_synchronized

    def compute_due_mask(
        self,
        agent_rows: FloatArray,
        observations: ObservationBatch,
        turn_indices: IntArray,
        action_mask: BoolArray | None,
    ) -> BoolArray:
        """Return a mask of the `agent_rows` that require a new decision on this turn.

        Without synchronization, a decision is due if the agent is new, its countdown has expired, or one of its current
        outputs is masked. With synchronization, this also initializes the outputs of new agents to the defaults.
        """
        if self._is_synchronized:
            agent_rows[agent_rows[:, 0] == 0, 1:] = self._signature.defaults
            return np.repeat(turn_indices % self._decision_interval == 0, np.diff(observations.episode_offsets))
        is_due = agent_rows[:, 0] <= 1
        if action_mask is not None:
            is_due |= (apply_action_mask(self._signature, agent_rows[:, 1:].T, action_mask) != agent_rows[:, 1:].T).any(
                axis=0
            )
        return is_due

    def advance_countdown(self, agent_rows: FloatArray, due_mask: BoolArray) -> None:
        """Advance the countdowns in `agent_rows` by one turn, restarting them where `due_mask` is true."""
        agent_rows[:, 0] = (
            1 if self._is_synchronized else np.where(due_mask, self._decision_interval, agent_rows[:, 0] - 1)
        )
