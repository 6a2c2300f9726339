"""Recordings of episodes: their file format, and playback to a policy without a simulator."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import Float64Array, State
from ...bridge.server.coupling import InProcess
from ...common.storage import build_format_header, open_atomic_writer, validate_format_header
from ..policies import Policy, Signature
from ..policies.serialization import deserialize_signature, serialize_signature
from ..trajectories.recorder import RecordingMode
from ..trajectories.schedule import Schedule
from ..trajectories.squads import compute_trained_agent_mask, replace_controlled_mask
from ..trajectories.turns import StateFrames, Turns, deserialize_state, serialize_state
from .episode_runner import EpisodeRunner
from .playback_simulator import PlaybackSimulator


class Recording(NamedTuple):
    """The states, decisions and outcomes of some episodes.

    Attributes:
        description: The simulator's description.
        signature: The signature of the recorded policy.
        decide_every: The number of turns between decisions.
        schedule: The seed and factor values of each episode.
        outcomes: The value of each outcome per episode, by name.
        turns: The table of recorded decisions.
        frames: The recorded state of each episode and turn.
    """

    description: Description
    signature: Signature
    decide_every: int
    schedule: Schedule
    outcomes: dict[str, Float64Array]
    turns: Turns
    frames: StateFrames

    @classmethod
    def from_rollout(
        cls, runner: EpisodeRunner, policy: Policy, schedule: Schedule, mode: RecordingMode = "everything"
    ) -> Self:
        """Run `schedule` with `policy` and record it. `mode` must be one that records states."""
        outcomes, turns, frames = runner.run_episodes(policy, schedule, mode)
        assert turns is not None
        assert frames is not None
        return cls(runner.description, policy.signature, runner.decide_every, schedule, outcomes, turns, frames)

    def concatenate_episodes(self, other: Self) -> Self:
        """Return a recording with the episodes of `self` followed by those of `other`."""

        episode_offset = len(self.schedule.seeds)
        frames = self.frames
        other_frames = other.frames
        states = State.concatenate_states(
            [frames.states, other_frames.states._replace(episode=other_frames.states.episode + episode_offset)]
        )
        return self._replace(
            schedule=Schedule.concatenate_rows([self.schedule, other.schedule]),
            outcomes={name: np.concatenate([column, other.outcomes[name]]) for name, column in self.outcomes.items()},
            turns=Turns.concatenate_rows(
                [self.turns, other.turns._replace(episode=other.turns.episode + episode_offset)]
            ),
            frames=StateFrames(
                states,
                np.concatenate([frames.final_mask, other_frames.final_mask]),
                np.hstack([frames.outputs, other_frames.outputs]),
            ),
        )

    def take_first_episodes(self, episode_count: int) -> Self:
        """Return a recording of the first `episode_count` episodes."""
        states, is_final, outputs = self.frames
        state_mask = states.episode < episode_count
        return self._replace(
            schedule=self.schedule.select_rows(slice(episode_count)),
            outcomes={name: column[:episode_count] for name, column in self.outcomes.items()},
            turns=self.turns.select_rows(self.turns.episode < episode_count),
            frames=StateFrames(
                states.filter_episodes(state_mask),
                is_final[state_mask],
                outputs[:, states.broadcast_to_agents(state_mask)],
            ),
        )

    def save(self, path: Path | str) -> None:
        """Write the recording atomically to `path`, as a compressed NumPy `.npz` archive."""
        header = build_format_header("recording") | {
            "description": self.description.to_dict(),
            "signature": serialize_signature(self.signature),
            "decide_every": self.decide_every,
            "factors": {name: column.tolist() for name, column in self.schedule.factors.items()},
        }
        if derived_outcomes := [name for name in self.outcomes if name not in self.description.outcomes]:
            header["derived"] = derived_outcomes
        arrays = {"header": json.dumps(header), "seeds": self.schedule.seeds, "final": self.frames.final_mask}
        arrays["values"] = self.frames.outputs
        arrays["outcomes"] = np.array([self.outcomes[name] for name in (*self.description.outcomes, *derived_outcomes)])
        arrays |= self.turns.to_arrays() | serialize_state(self.frames.states)
        with open_atomic_writer(Path(path)) as file:
            np.savez_compressed(file, **arrays)  # type: ignore[arg-type]

    @classmethod
    def load(cls, path: Path | str) -> Self:
        """Read a recording from `path`. Raise TurnlinkError if the file is truncated or is not a recording."""
        try:
            with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                validate_format_header(header := json.loads(str(arrays["header"])), "recording", Path(path))
                description = Description.from_dict(header["description"])
                states = deserialize_state(arrays)
                return cls(
                    description,
                    deserialize_signature(header["signature"]),
                    header["decide_every"],
                    Schedule(arrays["seeds"], {name: np.array(column) for name, column in header["factors"].items()}),
                    dict(zip((*description.outcomes, *header.get("derived", ())), arrays["outcomes"], strict=True)),
                    Turns.from_arrays(arrays),
                    StateFrames(states, arrays["final"], arrays["values"]),
                )
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise TurnlinkError(f"{path} is not a complete turnlink recording: {error}") from None

    def replay_states_to_policy(self, policy: Policy, decide_every: int | None = None) -> Self:
        """Evaluate `policy` open-loop on the recorded states, and return a recording of its decisions.

        Args:
            policy: The policy. In a simulator with named squads, it controls the squads that it was trained for.
            decide_every: The number of turns between decisions. If None, use the value of `policy`, or else of `self`.
        """
        description = self.description
        states = self.frames.states.filter_episodes(~self.frames.final_mask)
        trained_agent_mask = compute_trained_agent_mask(policy.signature, description, states)
        if trained_agent_mask is not None and trained_agent_mask.any() and description.squad_names:
            states = replace_controlled_mask(description, states, trained_agent_mask)
        decision_interval = decide_every or policy.signature.decide_every or self.decide_every
        simulator = PlaybackSimulator(description, states, len(self.schedule.seeds), self.outcomes)
        runner = EpisodeRunner(InProcess(simulator), decision_interval)
        return self.from_rollout(runner, policy, self.schedule)
