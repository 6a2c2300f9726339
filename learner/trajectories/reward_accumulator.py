"""Attribution of rewards to decisions, and bounded sampling of each episode's decisions."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import BoolArray, Float64Array, IntArray
from ...compiled.jit import Record, compile_inline, compile_kernel, to_int64
from ...compiled.random import draw_bits, to_uniform

SEGMENT_LENGTH = 256
"""The number of an agent's consecutive decisions that are sampled together, so that most retain their successor."""

# One record per retained decision. `episode`, `turn`, `reward`, `wait` and `left` become the fields of `Turns`.
ENTRY_DTYPE = np.dtype(
    [
        ("reward", "f8"),  # until a team reward is final, the episode's `total_reward` at the decision
        ("sampling_key", "f8"),  # each episode retains the entries with the lowest keys
        ("episode", "i4"),
        ("attempt", "i4"),
        ("turn", "i4"),
        ("wait", "i4"),
        ("left", "i4"),  # -1 until the entry is finalized
        ("decision_state", "i4"),  # the episode's `state_count` at the decision
        ("last_reward_state", "i4"),  # the episode's `state_count` at the agent's latest reward
        ("nonfinite_reward_count", "i4"),  # the episode's count at the decision
    ]
)
_EPISODE_DTYPE = np.dtype(
    [
        ("total_reward", "f8"),  # the sum of the finite team rewards
        ("last_reward", "f8"),  # the latest finite team reward
        ("last_nonfinite_reward", "f8"),  # the latest team reward that was NaN or infinite
        ("sampling_threshold", "f8"),  # an entry is retained if its `sampling_key` is below this
        ("attempt", "i4"),
        ("state_count", "i4"),
        ("agent_count", "i4"),
        ("last_decision_turn", "i4"),
        ("nonfinite_reward_count", "i4"),  # the number of team rewards that were NaN or infinite
        ("has_final_state", "i4"),
        ("is_ended", "i4"),
    ],
    align=True,
)
_AGENT_RECORD_DTYPE = np.dtype(
    [
        ("agent_id", "f8"),
        ("episode", "i4"),
        ("attempt", "i4"),  # 0 marks an empty slot of the hash table
        ("agent_index", "i4"),  # in order of first decision in the episode
        ("decision_count", "i4"),
        ("entry_index", "i4"),  # the entry of the latest decision, or `_NO_ENTRY`
    ]
)
_NO_ENTRY = -1


class StateRows(NamedTuple):
    """Rows that belong to consecutive states: the number of rows of each state, and the agent of each row."""

    row_counts: IntArray
    agent_ids: Float64Array


class RewardAccumulator:
    """Sums the reward of each decision, and retains at most `max_entries_per_episode` decisions per episode.

    `entries[:entry_count]` holds the retained decisions in insertion order. They are chosen by bottom-k sampling of
    segments. The sampling keys derive from the order in which an episode's agents first decide, so the sample depends
    neither on agent ids nor on how episodes are batched.
    """

    def __init__(self, episode_count: int, max_entries_per_episode: int) -> None:
        self.entries = np.zeros(0, ENTRY_DTYPE)
        self.entry_count = 0
        self.is_team_reward = False
        """Whether rewards belong to the team, and therefore also accrue to an agent while it is absent."""
        self._max_entries_per_episode = max_entries_per_episode
        self._episodes = np.zeros(episode_count, _EPISODE_DTYPE)
        self._episodes["attempt"] = 1
        self._episodes["sampling_threshold"] = 1
        self._agent_table = np.zeros(1, _AGENT_RECORD_DTYPE)
        self._agent_count = 0

    def start_episodes(self, episode_indices: IntArray) -> None:
        """Begin a new attempt at `episode_indices`, which invalidates the entries of their earlier attempts."""
        records = np.zeros(len(episode_indices), _EPISODE_DTYPE)
        records["attempt"] = self._episodes["attempt"][episode_indices] + 1
        records["sampling_threshold"] = 1
        self._episodes[episode_indices] = records

    def end_episodes(self, episode_indices: IntArray) -> None:
        self._episodes["is_ended"][episode_indices] = True

    def add_states(
        self,
        episode_indices: IntArray,
        is_final: BoolArray,
        rewards: Float64Array,
        reward_rows: StateRows | None,
        turn_indices: IntArray,
        decision_rows: StateRows,
    ) -> NDArray[np.intp]:
        """Credit the rewards of each state to earlier decisions, and then add the decisions that were made on it.

        Args:
            episode_indices: The episode of each state. The states of an episode are in chronological order.
            is_final: Whether each state is the last of its episode.
            rewards: One for each state if `is_team_reward`, and otherwise one for each of `reward_rows`.
            reward_rows: The agents of the states, or None if there is no per-agent reward.
            turn_indices: The turn of each state that has decisions.
            decision_rows: The agents that decided.

        Returns:
            The indices of the `decision_rows` that are retained so far.
        """
        row_count = len(decision_rows.agent_ids)
        if 2 * (self._agent_count + row_count) > len(self._agent_table):
            self._grow_agent_table(row_count)
        self._ensure_capacity(row_count)
        retained_rows = np.empty(row_count, np.intp)
        retained_count, new_agent_count = _record_states(
            self._episodes,
            self._agent_table,
            self.entries,
            self.entry_count,
            self.is_team_reward,
            episode_indices,
            is_final,
            rewards,
            *(reward_rows or StateRows(np.zeros_like(episode_indices), np.empty(0))),
            turn_indices,
            *decision_rows,
            retained_rows,
        )
        self.entry_count += retained_count
        self._agent_count += new_agent_count
        return retained_rows[:retained_count]

    def restore_entries(
        self,
        episode_indices: IntArray,
        turn_indices: IntArray,
        rewards: Float64Array,
        turns_to_next_decision: IntArray,
        remaining_turn_counts: IntArray,
    ) -> None:
        """Append the finalized decisions of episodes that were restored from a checkpoint."""
        self._ensure_capacity(len(episode_indices))
        new_entries = self.entries[self.entry_count : self.entry_count + len(episode_indices)]
        new_entries["episode"] = episode_indices
        new_entries["attempt"] = self._episodes["attempt"][episode_indices]
        new_entries["sampling_key"] = 0
        new_entries["turn"] = turn_indices
        new_entries["reward"] = rewards
        new_entries["wait"] = turns_to_next_decision
        new_entries["left"] = remaining_turn_counts
        self.entry_count += len(episode_indices)

    def compact_entries(self) -> NDArray[np.intp]:
        """Finalize the entries of ended episodes, and drop those that are over quota or from failed attempts.

        Return the previous indices of the remaining entries.
        """
        entries = self.entries[: self.entry_count]
        episodes = self._episodes
        _finalize_entries(episodes, entries, self.is_team_reward)
        episode_indices = entries["episode"]
        is_current_attempt = entries["attempt"] == episodes["attempt"][episode_indices]
        entry_counts = np.bincount(episode_indices[is_current_attempt], minlength=len(episodes))
        max_entries = self._max_entries_per_episode
        if len(overfull_episodes := np.flatnonzero(entry_counts > max_entries)):
            order = np.argsort(episode_indices[is_current_attempt], kind="stable")
            sampling_keys = np.split(entries["sampling_key"][is_current_attempt][order], np.cumsum(entry_counts))
            episodes["sampling_threshold"][overfull_episodes] = [
                np.partition(sampling_keys[episode], max_entries)[max_entries] for episode in overfull_episodes
            ]
        is_sampled = entries["sampling_key"] < episodes["sampling_threshold"][episode_indices]
        retained_indices = np.flatnonzero(is_current_attempt & is_sampled)
        if len(retained_indices) < self.entry_count:
            # The extra last element maps `_NO_ENTRY` (index -1) to itself.
            new_indices = np.full(self.entry_count + 1, _NO_ENTRY, np.int32)
            new_indices[retained_indices] = np.arange(len(retained_indices))
            self._agent_table["entry_index"] = new_indices[self._agent_table["entry_index"]]
            self.entries[: len(retained_indices)] = entries[retained_indices]
            self.entry_count = len(retained_indices)
        return retained_indices

    def _ensure_capacity(self, extra_count: int) -> None:
        if self.entry_count + extra_count > len(self.entries):
            self.entries = np.concatenate(
                [self.entries[: self.entry_count], np.zeros(self.entry_count // 2 + extra_count, ENTRY_DTYPE)]
            )

    def _grow_agent_table(self, extra_count: int) -> None:
        """Rebuild the hash table without inactive agents, with capacity for `extra_count` more."""
        episodes = self._episodes[self._agent_table["episode"]]
        is_active = (self._agent_table["attempt"] == episodes["attempt"]) & (episodes["is_ended"] == 0)
        active_records = self._agent_table[is_active]
        self._agent_table = np.zeros(1 << (3 * (len(active_records) + extra_count)).bit_length(), _AGENT_RECORD_DTYPE)
        self._agent_count = len(active_records)
        _rehash_agent_table(active_records, self._agent_table)


@compile_inline
def _find_slot(agent_table: NDArray[Any], episode_index: int, attempt_number: int, agent_id: float) -> int:
    """Return the slot that holds the agent, or the empty slot for it, by linear probing."""
    integer_part = np.floor(agent_id)
    slot_mask = len(agent_table) - 1
    fraction_bits = to_int64((agent_id - integer_part) * 2.0**52)
    slot = to_int64(draw_bits(draw_bits(episode_index, to_int64(integer_part)), fraction_bits)) & slot_mask
    while agent_table[slot].attempt and not (
        agent_table[slot].agent_id == agent_id
        and agent_table[slot].episode == episode_index
        and agent_table[slot].attempt == attempt_number
    ):
        slot = (slot + 1) & slot_mask
    return slot


@compile_kernel
def _rehash_agent_table(agent_records: NDArray[Any], agent_table: NDArray[Any]) -> None:
    for index in range(len(agent_records)):
        agent_record = agent_records[index]
        slot = _find_slot(agent_table, agent_record.episode, agent_record.attempt, agent_record.agent_id)
        agent_table[slot] = agent_record


@compile_inline
def _add_team_reward(episode_record: Record, reward: float) -> None:
    if np.isfinite(reward):
        episode_record.total_reward += reward
        episode_record.last_reward = reward
    else:
        episode_record.nonfinite_reward_count += 1
        episode_record.last_nonfinite_reward = reward


@compile_inline
def _compute_team_reward(entry: Record, episode_record: Record) -> Any:
    """Return the team reward since the decision `entry`, or the last term of it that was not finite."""
    if entry.nonfinite_reward_count != episode_record.nonfinite_reward_count:
        return episode_record.last_nonfinite_reward
    if episode_record.state_count == entry.decision_state + 1:
        return episode_record.last_reward
    return episode_record.total_reward - entry.reward


@compile_inline
def _complete_entry(entry: Record, episode_record: Record, is_team_reward: bool) -> None:
    """Set the wait and the reward of the decision `entry`, whose agent is deciding again."""
    entry.wait = episode_record.last_decision_turn - entry.turn
    if is_team_reward:
        entry.reward = _compute_team_reward(entry, episode_record)
    elif entry.last_reward_state == entry.decision_state:
        entry.reward = np.nan


@compile_inline
def _begin_entry(entry: Record, episode_record: Record, episode_index: int, sampling_key: float) -> None:
    entry.episode = episode_index
    entry.attempt = episode_record.attempt
    entry.turn = episode_record.last_decision_turn
    entry.sampling_key = sampling_key
    entry.reward = episode_record.total_reward
    entry.nonfinite_reward_count = episode_record.nonfinite_reward_count
    entry.decision_state = entry.last_reward_state = episode_record.state_count
    entry.wait = 0
    entry.left = -1


@compile_kernel
def _record_states(
    episode_records: NDArray[Any],
    agent_table: NDArray[Any],
    entries: NDArray[Any],
    entry_offset: int,
    is_team_reward: bool,
    episode_indices: IntArray,
    is_final: BoolArray,
    rewards: Float64Array,
    reward_counts: IntArray,
    rewarded_agent_ids: Float64Array,
    turn_indices: IntArray,
    decision_counts: IntArray,
    deciding_agent_ids: Float64Array,
    retained_row_indices: NDArray[np.intp],
) -> tuple[int, int]:
    """Implement `RewardAccumulator.add_states`, appending the sampled decisions to `entries` at `entry_offset`.

    Write the sampled row indices to `retained_row_indices`. Return their count and the number of new agents.
    """
    retained_count = new_agent_count = reward_offset = decision_offset = 0
    for state, episode_index in enumerate(episode_indices):
        episode = episode_records[episode_index]
        episode.state_count += 1
        episode.has_final_state = is_final[state]
        if is_team_reward:
            _add_team_reward(episode, rewards[state])
        for row in range(reward_offset, reward_offset + reward_counts[state]):
            agent = agent_table[_find_slot(agent_table, episode_index, episode.attempt, rewarded_agent_ids[row])]
            if agent.attempt and agent.entry_index != _NO_ENTRY:
                entries[agent.entry_index].reward += rewards[row]  # a missing reward makes the sum NaN
                entries[agent.entry_index].last_reward_state = episode.state_count
        for row in range(decision_offset, decision_offset + decision_counts[state]):
            episode.last_decision_turn = turn_indices[state]
            agent = agent_table[_find_slot(agent_table, episode_index, episode.attempt, deciding_agent_ids[row])]
            if not agent.attempt:
                agent.episode = episode_index
                agent.attempt = episode.attempt
                agent.agent_id = deciding_agent_ids[row]
                agent.agent_index = episode.agent_count
                episode.agent_count += 1
                new_agent_count += 1
            elif agent.entry_index != _NO_ENTRY:
                _complete_entry(entries[agent.entry_index], episode, is_team_reward)
            segment_index = agent.decision_count // SEGMENT_LENGTH
            sampling_key = to_uniform(draw_bits(draw_bits(episode_index, agent.agent_index), segment_index))
            agent.decision_count += 1
            agent.entry_index = _NO_ENTRY
            if sampling_key < episode.sampling_threshold:
                agent.entry_index = entry_offset + retained_count
                _begin_entry(entries[agent.entry_index], episode, episode_index, sampling_key)
                retained_row_indices[retained_count] = row
                retained_count += 1
        reward_offset += reward_counts[state]
        decision_offset += decision_counts[state]
    return retained_count, new_agent_count


@compile_kernel
def _finalize_entries(episode_records: NDArray[Any], entries: NDArray[Any], is_team_reward: bool) -> None:
    """Set the remaining turn count in the entries of ended episodes, and the reward of each agent's last decision.

    That reward is NaN if the agent was in no later state, or if it was present at the end and no final state was sent.
    """
    for index in range(len(entries)):
        entry = entries[index]
        episode = episode_records[entry.episode]
        if entry.left >= 0 or not episode.is_ended:
            continue
        entry.left = episode.last_decision_turn - entry.turn
        if entry.wait:
            continue
        if is_team_reward:
            entry.reward = _compute_team_reward(entry, episode) if episode.has_final_state or entry.left else np.nan
        elif entry.last_reward_state == entry.decision_state or (
            entry.last_reward_state == episode.state_count and not episode.has_final_state
        ):
            entry.reward = np.nan
