"""Valid protocol messages, and helpers that modify and decode them."""

import numpy as np

from turnlink.bridge import Description
from turnlink.bridge.protocol.codec import Codec, HelloMessage
from turnlink.bridge.protocol.serialization import unpack_message
from turnlink.bridge.protocol.validation import MAX_MAGNITUDE

DESCRIPTION = {
    "world": ["turn"],
    "squads": {"side": "uint8"},
    "agents": {"x": "float64", "y": "int16"},
    "parameters": {"a": {"default": 0, "low": 0, "high": 0.3}, "b": {"choices": [0.1, 2]}},
    "factors": {"n": {"low": 0, "high": 9, "whole": True}, "kind": {"choices": ["x"]}},
    "periods": {"x": 360},
    "outcomes": ["score"],
}
HELLO = {"type": "hello", "version": 1, "capacity": 2, "deadline": 5, "process": "p", "description": DESCRIPTION}
STATE = {"squad_count": [2], "agent_count": [1, 2], "world": {"turn": [0]}, "squads": {"side": b"\0\1"}}
STATE["agents"] = {"x": [0.5, 1, True], "y": np.array([1, -2, 3], "<i2").tobytes()}
TURN = {
    "type": "turn",
    "running": STATE | {"episode": [4]},
    "ended": STATE | {"episode": [5], "outcomes": {"score": [1]}},
}
CODEC = Codec(Description.from_dict(DESCRIPTION))


def iter_field_paths(message, prefix=()):
    """Yield the sequence of keys and indices that leads to each value nested in `message`."""
    for key, value in message.items() if isinstance(message, dict) else enumerate(message):
        yield (*prefix, key)
        if isinstance(value, dict | list):
            yield from iter_field_paths(value, (*prefix, key))


def replace_field(message, path, value):
    """Return a copy of `message` with `value` at `path`."""
    if not path:
        return value
    copy = message.copy()
    copy[path[0]] = replace_field(message[path[0]], path[1:], value)
    return copy


def decode_and_validate(data):
    """Decode `data`, which may raise `ProtocolError`, and assert the invariants that compiled kernels rely on."""
    message = unpack_message(data)
    if message["type"] == "hello":
        description = HelloMessage.from_message(message).description
        assert Description.from_dict(description.to_dict()) == description
        return
    running, ended = CODEC.decode_response(message)
    for state in filter(None, (running, ended and ended.state)):
        assert state.world.shape[1] == len(state.episode)
        assert len(state.squad_count) == len(state.episode)
        assert state.squads.shape[1] == state.squad_count.sum()
        assert len(state.agent_count) == state.squad_count.sum()
        assert state.agents.shape[1] == state.agent_count.sum()
        assert not any((np.isfinite(array) & (np.abs(array) > MAX_MAGNITUDE)).any() for array in state)
        assert all((array >= 0).all() for array in (state.episode, state.squad_count, state.agent_count))
