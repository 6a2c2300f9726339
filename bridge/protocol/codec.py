"""Conversion between protocol messages and the arrays of `step_data`. docs/protocol.md specifies the messages."""

from __future__ import annotations  # NumPy 1.21 types are not subscriptable at run time

import os
import reprlib
import socket
from typing import Any, NamedTuple

import numpy as np

from ..compatibility import Self
from ..errors import ProtocolError
from .column_codec import decode_counts
from .description import Description
from .serialization import MAX_ROWS, PROTOCOL_VERSION, Message
from .step_data import EndedEpisodes, EpisodeStarts, IntArray, State, StepRequest, StepResponse
from .table_codec import TableCodec

_SINGLE_SQUAD_COUNT = np.ones(1, np.int32)
_FLOAT32 = np.dtype("<f4")
_FLOAT64 = np.dtype("<f8")

BINARY_FLOAT64 = "float64"
"""The value of the key `binary` that marks parameters and untyped columns as float64 instead of float32."""

MAX_CAPACITY = 1 << 16
MAX_VALUES = 1 << 24
"""The maximum of agent count times column count in one message, counting the columns of all three tables."""

_HELLO_DEFAULTS: dict[str, Any] = {"capacity": 1, "binary": False, "process": "", "deadline": None}


class HelloMessage(NamedTuple):
    """The first message of a connection, as specified in docs/protocol.md.

    Attributes:
        description: The simulator's description.
        capacity: The maximum number of concurrent episodes on this connection.
        binary: The encoding of parameter values: False for lists, True for float32 bytes, or "float64".
        process: A label that identifies the simulator's process.
        deadline: The simulator's timeout for each reply, in seconds, or None if it has no timeout.
    """

    description: Description
    capacity: int = 1
    binary: bool | str = False
    process: str = ""
    deadline: float | None = None

    @classmethod
    def from_current_process(cls, description: Description, capacity: int, timeout_seconds: float) -> Self:
        binary = True if description.precision is np.float32 else BINARY_FLOAT64
        return cls(description, capacity, binary, f"process {os.getpid()} on {socket.gethostname()}", timeout_seconds)

    def to_message(self) -> Message:
        return {
            "type": "hello",
            "version": PROTOCOL_VERSION,
            "token": os.environ.get("TURNLINK_TOKEN"),
            "description": self.description.to_wire_dict(),
            "capacity": self.capacity,
            "binary": self.binary,
            "process": self.process,
            "deadline": self.deadline,
        }

    @classmethod
    def from_message(cls, message: Message) -> Self:
        """Parse and validate an unpacked hello `message`."""
        if (version := message.get("version")) != PROTOCOL_VERSION:
            raise ProtocolError(
                f"version is {reprlib.repr(version)}, but this learner supports version {PROTOCOL_VERSION}", "version"
            )
        entries = _HELLO_DEFAULTS | {key: value for key, value in message.items() if value is not None}
        capacity, binary, process, deadline = (entries[key] for key in _HELLO_DEFAULTS)
        is_process_valid = type(process) is str and len(process) <= 200 and process.isprintable()
        for key, is_valid, expected in [
            ("capacity", type(capacity) is int and 1 <= capacity <= MAX_CAPACITY, f"from 1 to {MAX_CAPACITY}"),
            ("binary", type(binary) is bool or binary == BINARY_FLOAT64, f"true, false or {BINARY_FLOAT64!r}"),
            ("process", is_process_valid, "a string of at most 200 printable characters"),
            ("deadline", deadline is None or (type(deadline) in (int, float) and deadline > 0), "a positive number"),
        ]:
            if not is_valid:
                raise ProtocolError(f"{key} must be {expected}, not {reprlib.repr(entries[key])}")
        return cls(Description.from_dict(message.get("description")), capacity, binary, process, deadline)


class Codec:
    """Encodes and decodes the step messages of a simulator with the given `description`."""

    def __init__(self, description: Description) -> None:
        self.description = description
        self._float64_codecs = TableCodec.create_state_codecs(description, use_float64=True)
        self.world_codec, self.squad_codec, self.agent_codec = self._float64_codecs
        self._float32_codecs = TableCodec.create_state_codecs(description, use_float64=False)
        self.precision_fields: Message = {} if description.precision is np.float32 else {"binary": BINARY_FLOAT64}
        """The extra keys of a state that is encoded with `world_codec`, `squad_codec` and `agent_codec`."""
        self.declared_columns = {name for table in self._float64_codecs for name in table.columns}
        self.integer_parameter_names = [name for name, parameter in description.parameters.items() if parameter.whole]
        self.outcome_codec = TableCodec.create_outcome_codec(description)
        self._max_agents = min(MAX_ROWS, MAX_VALUES // max(len(description.columns), 1))

    def encode_response(self, response: StepResponse) -> Message:
        """Return `response` as a `turn` message."""
        message: Message = {"type": "turn"}
        if response.running is not None:
            message["running"] = self._encode_state(response.running)
        if (ended := response.ended) is not None:
            last_state = {} if ended.state is None else self._encode_state(ended.state)
            message["ended"] = last_state | {
                "episode": _encode_int32(ended.episode),
                "outcomes": self.outcome_codec.encode_table(ended.outcomes),
            }
        return message

    def _encode_state(self, state: State) -> Message:
        return self.precision_fields | {
            "episode": _encode_int32(state.episode),
            "squad_count": _encode_int32(state.squad_count),
            "agent_count": _encode_int32(state.agent_count),
            "world": self.world_codec.encode_table(state.world),
            "squads": self.squad_codec.encode_table(state.squads),
            "agents": self.agent_codec.encode_table(state.agents),
        }

    def decode_response(self, message: Message) -> StepResponse:
        """Decode a `turn` message, raising `ProtocolError` if it does not match the description."""
        running = ended = None
        if (section := message.get("running")) is not None and len(episodes := _decode_episode_ids(section, "running")):
            running = self._decode_state(section, episodes, "running")
        if (section := message.get("ended")) is not None and len(episodes := _decode_episode_ids(section, "ended")):
            outcomes = self.outcome_codec.decode_table(section.get("outcomes"), len(episodes), "ended.outcomes")
            last_state = self._decode_state(section, episodes, "ended") if "agent_count" in section else None
            ended = EndedEpisodes(episodes, outcomes, last_state)
        return StepResponse(running, ended)

    def _decode_state(self, section: Message, episode_ids: IntArray, field_path: str) -> State:
        episode_count = total_squad_count = len(episode_ids)
        if self.description.squads:
            squad_count, total_squad_count = decode_counts(
                section.get("squad_count"), episode_count, field_path + ".squad_count"
            )
        else:
            squad_count = _SINGLE_SQUAD_COUNT if episode_count == 1 else np.ones(episode_count, np.int32)
        agent_count, total_agent_count = decode_counts(
            section.get("agent_count"), total_squad_count, field_path + ".agent_count"
        )
        if max(episode_count, total_squad_count, total_agent_count) > self._max_agents:
            raise ProtocolError(
                f"{field_path} has {total_agent_count:,} agents, over the limit of {self._max_agents:,}", "size"
            )
        world_codec, squad_codec, agent_codec = (
            self._float64_codecs if section.get("binary") == BINARY_FLOAT64 else self._float32_codecs
        )
        return State(
            episode_ids,
            squad_count,
            agent_count,
            world_codec.decode_table(section.get("world"), episode_count, field_path + ".world"),
            squad_codec.decode_table(section.get("squads"), total_squad_count, field_path + ".squads"),
            agent_codec.decode_table(section.get("agents"), total_agent_count, field_path + ".agents"),
        )

    def encode_request(self, request: StepRequest, binary_format: bool | str) -> Message:
        """Return `request` as an `orders` message, in the format that `HelloMessage.binary` selects."""
        declared_parameters = self.description.parameters
        values = request.values
        parameters: dict[str, Any]
        if binary_format:
            values = values.astype(_FLOAT32 if binary_format is True else _FLOAT64, copy=False)
            data = values.tobytes()
            column_bytes = values.itemsize * values.shape[1]
            parameters = {}
            for index, name in enumerate(request.parameters):
                parameters[name] = data[index * column_bytes : (index + 1) * column_bytes]
        else:
            parameters = {
                name: declared_parameters[name].to_builtin_values(row)
                for name, row in zip(request.parameters, values, strict=True)
            }
        message: Message = {"type": "orders", "parameters": parameters}
        if binary_format == BINARY_FLOAT64:
            message["binary"] = BINARY_FLOAT64
        if (start := request.start) is not None:
            factors = {
                name: self.description.factors[name].to_builtin_values(column) for name, column in start.factors.items()
            }
            message["start"] = {"episode": start.episode.tolist(), "seed": start.seed.tolist(), "factors": factors}
        if request.decide_every > 1:
            message["decide_every"] = request.decide_every
        if request.last_state:
            message["last_state"] = True
        return message


def get_parameter_dtype(message: Message) -> np.dtype[Any]:
    """Return the dtype of the binary parameters in an `orders` message."""
    return _FLOAT64 if "binary" in message else _FLOAT32


def decode_request(message: Message) -> StepRequest:
    """Decode an `orders` message whose parameters are binary."""
    parameters = message["parameters"]
    start = message.get("start")
    data = bytearray().join(parameters.values())
    dtype = get_parameter_dtype(message)
    values = np.ndarray((len(parameters), len(data) // (dtype.itemsize * len(parameters) or 1)), dtype, data)
    if start is not None:
        factors = {name: np.array(column) for name, column in start["factors"].items()}
        start = EpisodeStarts(np.array(start["episode"], np.int32), np.array(start["seed"], np.int32), factors)
    return StepRequest(
        tuple(parameters), values, start, message.get("decide_every", 1), message.get("last_state", False)
    )


def _encode_int32(column: IntArray) -> bytes:
    return column.astype("<i4", copy=False).tobytes()


def _decode_episode_ids(section: Any, field_path: str) -> IntArray:
    if type(section) is not dict:
        raise ProtocolError(f"{field_path} must be a map, not {reprlib.repr(section)}")
    return decode_counts(section.get("episode"), None, field_path + ".episode")[0]
