"""The client for Python simulators that run one episode at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import PeerError, ProtocolError, TurnlinkError, format_suggestion
from ..protocol.codec import Codec, HelloMessage, get_parameter_dtype
from ..protocol.description import Description
from ..protocol.serialization import Message
from ..protocol.validation import parse_names
from .connection import ClientConnection
from .encoding import encode_outcome, encode_table


class Episode:
    """An episode that the learner has requested.

    Attributes:
        seed: The seed for all of the episode's random number generators.
        factors: The value of each factor that the learner sets.
        decide_every: The number of turns to run between calls of `decide`, if the description declares `holds`.
        final_message: The message that reports the outcomes, or None until `finish` is called.
    """

    def __init__(self, connection: ClientConnection, codec: Codec, message: Message) -> None:
        start = message["start"]
        self.seed: int = start["seed"][0]
        self.factors: dict[str, Any] = {name: column[0] for name, column in start["factors"].items()}
        self.decide_every: int = message.get("decide_every", 1)
        self.final_message: Message | None = None
        self._declared_columns = codec.declared_columns
        self._connection = connection
        self._codec = codec
        self._encoded_id = start["episode"][0].to_bytes(4, "little")

    def decide(self, /, **columns: Any) -> dict[str, NDArray[Any]]:
        """Send the current state to the learner, and return the parameters to apply.

        Args:
            **columns: Every declared column. A `world` column is one value. An `agents` column has one value per
                agent, or a single value for all agents. None and NaN denote a missing reading.

        Returns:
            An array for each parameter, with one value per controlled agent in the order of `columns`.
        """
        reply = self._connection.send_and_receive({"type": "turn", "running": self._encode_state(columns)})
        if reply is None:
            raise PeerError(f"the learner at {self._connection.endpoint} sent 'stop' during an episode")
        dtype = get_parameter_dtype(reply)
        parameters = {name: np.frombuffer(bytearray(data), dtype) for name, data in reply["parameters"].items()}
        for name in self._codec.integer_parameter_names:
            if name in parameters:
                parameters[name] = parameters[name].astype(np.int64)
        return parameters

    def finish(self, last_state: dict[str, ArrayLike] | None = None, /, **outcomes: ArrayLike | None) -> None:
        """End the episode.

        Args:
            last_state: The final state, with the same columns as for `decide`. It is used in replays, and carries the
                rewards of the last decisions.
            **outcomes: Every declared outcome. None and NaN denote a missing outcome.
        """
        state = {"episode": self._encoded_id} if last_state is None else self._encode_state(last_state)
        columns = {name: encode_outcome(name, value) for name, value in outcomes.items()}
        self.final_message = {"type": "turn", "ended": state | {"outcomes": columns}}

    def _encode_state(self, columns: dict[str, ArrayLike]) -> Message:
        codec = self._codec
        if columns.keys() != self._declared_columns:
            column_name = min(columns.keys() ^ self._declared_columns)
            problem = "is declared but was not passed"
            if column_name in columns:
                problem = f"is not declared; {format_suggestion(column_name, self._declared_columns)}"
            raise ProtocolError(f"the column {column_name!r} {problem}", "shapes")
        agents, agent_count = encode_table(codec.agent_codec, columns, None)
        state = {
            "episode": self._encoded_id,
            "agent_count": agent_count.to_bytes(4, "little"),
            "agents": agents,
            **codec.precision_fields,
        }
        if codec.world_codec.columns:
            state["world"] = encode_table(codec.world_codec, columns, 1)[0]
        return state


def episodes(
    endpoint: str | None = None, *, deadline: float | None = None, keys: Path | None = None, **description: Any
) -> Iterator[Episode]:
    """Connect to the learner, and yield each episode that it requests until it sends `stop`.

    Args:
        endpoint: The learner's endpoint. Defaults to TURNLINK_ENDPOINT.
        deadline: The timeout for each reply, in seconds. Defaults to TURNLINK_DEADLINE, or else 600.
        keys: The directory of this simulator's CURVE keys. Defaults to TURNLINK_KEYS.
        **description: The simulator's description, as in docs/protocol.md: `agents`, `parameters`, `outcomes` and any
            optional key except `squads`. `factors` may be a list of names, which declares unbounded numbers. A
            simulator that is only used in sweeps needs just `factors` and `outcomes`, and never calls `decide`.

    Raises:
        PeerError: If the learner disconnects, times out or reports an error.
        TurnlinkError: If the description is invalid, or `finish` is not called on an episode.
    """
    known_keys = [key for key in Description.__dataclass_fields__ if key != "squads"]
    for key in description.keys() - known_keys:
        raise TurnlinkError(f"episodes(): unknown keyword {key!r}; {format_suggestion(key, known_keys)}")
    if isinstance(description.get("factors"), list | tuple):
        description["factors"] = {name: {} for name in parse_names(description["factors"], "description.factors")}
    codec = Codec(Description.from_dict(description))
    connection = ClientConnection.from_environment(endpoint, deadline, keys)
    episode = failure = None
    try:
        message = HelloMessage.from_current_process(codec.description, 1, connection.timeout_seconds).to_message()
        while not connection.is_forked_copy and (reply := connection.send_and_receive(message)) is not None:
            message = {"type": "turn"}
            if "start" in reply:
                episode = Episode(connection, codec, reply)
                yield episode
                if episode.final_message is None:
                    raise TurnlinkError("finish() was not called; expected a call before the next episode starts")
                message = episode.final_message
    except GeneratorExit:  # the caller left its loop, for example to exit after one episode
        if episode is not None and episode.final_message is not None and not connection.is_forked_copy:
            connection.send_and_receive(episode.final_message)
    except TurnlinkError as error:
        failure = error
        raise
    finally:
        connection.close(failure)
