"""The client for simulators that run batches of episodes."""

from collections.abc import Sequence
from pathlib import Path

import zmq

from ..protocol.codec import Codec, HelloMessage, decode_request
from ..protocol.serialization import pack_message
from ..protocol.sockets import POLL_INTERVAL_MS
from ..protocol.step_data import Simulator
from .connection import ClientConnection


def run_batch_client(
    simulators: Sequence[Simulator],
    endpoint: str | None = None,
    deadline: float | None = None,
    keys_directory: Path | None = None,
) -> None:
    """Serve a learner's step requests until the learner sends `stop`.

    Args:
        simulators: Each has its own connection. With two, the learner computes parameters for one batch while the
            other batch is simulated.
        endpoint: The learner's endpoint. Defaults to TURNLINK_ENDPOINT.
        deadline: The timeout for each reply, in seconds. Defaults to TURNLINK_DEADLINE, or else 600.
        keys_directory: This simulator's CURVE keys. Defaults to TURNLINK_KEYS.

    Raises:
        PeerError: If the learner disconnects, times out or reports an error.
    """
    sessions: dict[object, tuple[ClientConnection, Simulator, Codec]] = {}
    failure = None
    try:
        for simulator in simulators:
            connection = ClientConnection.from_environment(endpoint, deadline, keys_directory)
            sessions[connection.socket] = connection, simulator, Codec(simulator.description)
            hello = HelloMessage.from_current_process(
                simulator.description, simulator.capacity, connection.timeout_seconds
            )
            connection.send_message(pack_message(hello.to_message()))
        sockets = [(connection.socket, int(zmq.POLLIN)) for connection, _, _ in sessions.values()]
        while True:
            ready_sockets = zmq.zmq_poll(sockets, POLL_INTERVAL_MS)
            for socket, _ in ready_sockets:
                connection, simulator, codec = sessions[socket]
                if (data := connection.poll_reply()) is None:  # the socket discarded a stray reply
                    continue
                if (reply := connection.parse_reply(data)) is None:
                    return
                response = simulator.step(decode_request(reply))
                connection.send_message(pack_message(codec.encode_response(response)))
            if not ready_sockets:
                for connection, _, _ in sessions.values():
                    connection.check_learner_alive()
    except Exception as error:
        failure = error
        raise
    finally:
        for connection, _, _ in sessions.values():
            connection.close(failure)
