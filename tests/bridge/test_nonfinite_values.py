"""Missing and infinite values in messages, from the clients' encoders to the decoded arrays."""

import json

import numpy as np
import pytest

from turnlink.bridge import Description, ProtocolError, StepResponse
from turnlink.bridge.client.encoding import encode_table
from turnlink.bridge.protocol.codec import Codec
from turnlink.bridge.protocol.serialization import pack_message, unpack_message
from turnlink.bridge.server.pipe_proxy import _json_line_to_msgpack

NAN, INF = np.nan, np.inf
PARAMETERS = {"gear": {"choices": [0, 1]}}


def create_codec(**description):
    return Codec(Description.from_dict({"parameters": PARAMETERS, "outcomes": ["score"]} | description))


def decode_agents(codec, agents, agent_count):
    running = {"episode": [0], "agent_count": [agent_count], "agents": agents} | codec.precision_fields
    return codec.decode_response(unpack_message(pack_message({"type": "turn", "running": running}))).running


@pytest.mark.parametrize(
    ("description", "value", "expected"),
    [
        ({"agents": ["a"]}, [1, None, NAN, -INF, 1e300], [[1, NAN, NAN, -INF, INF]]),
        ({"agents": {"a": "float32"}}, [1, None, -1e300], [[1, NAN, -INF]]),
        ({"agents": {"a": "int16"}}, [1, None, INF], [[1, NAN, INF]]),
        ({"agents": {"a": "int64"}}, [2, NAN], [[2, NAN]]),
        ({"vectors": {"a": 2}}, [None, [1, None], [2, 3]], [[NAN, 1, 2], [NAN, NAN, 3]]),
        ({"categories": {"a": ["on", "off"]}}, ["off", None, NAN], [[0, NAN, NAN], [1, NAN, NAN]]),
    ],
)
def test_nonfinite_reading_survives_every_encoder(description, value, expected):
    codec = create_codec(**description)
    state = decode_agents(codec, {"a": value}, len(value))
    np.testing.assert_array_equal(state.agents, expected)
    client_state = decode_agents(codec, *encode_table(codec.agent_codec, {"a": value}, None))
    np.testing.assert_array_equal(client_state.agents, expected)
    batch_message = unpack_message(pack_message(codec.encode_response(StepResponse(state))))
    np.testing.assert_array_equal(codec.decode_response(batch_message).running.agents, expected)


def test_single_none_is_broadcast_to_every_agent_and_component():
    codec = create_codec(agents={"a": "int16", "b": "int16"}, vectors={"c": 2})
    state = decode_agents(codec, *encode_table(codec.agent_codec, {"a": [1, 2, 3], "b": None, "c": None}, None))
    np.testing.assert_array_equal(state.agents, [[1, 2, 3], *[[NAN] * 3] * 3])


@pytest.mark.parametrize("value", [None, NAN, INF])
@pytest.mark.parametrize("column_name", ["id", "controlled", "team", "squad", "allowed"])
def test_identifying_column_must_be_finite(column_name, value):
    codec = create_codec(agents=["id", "controlled", "team", "squad"], masks={"gear": "allowed"})
    agents = {"id": [1], "controlled": [1], "team": [0], "squad": [0], "allowed": [1, 1]}
    agents[column_name][0] = value
    with pytest.raises(ProtocolError, match=rf"running\.agents\.{column_name}.* must be finite"):
        decode_agents(codec, agents, 1)


def test_outcomes_keep_infinite_and_large_values():
    ended = {"episode": [0, 1, 2, 3], "outcomes": {"score": [INF, -INF, 1e300, None]}}
    outcomes = create_codec().decode_response({"type": "turn", "ended": ended}).ended.outcomes
    np.testing.assert_array_equal(outcomes, [[INF, -INF, 1e300, NAN]])


def test_pipe_accepts_the_common_spellings_of_nonfinite_values():
    line = b'{"type": "turn", "nan": ["inf", null, NaN, nan, -nan(ind), NA, inf, -Inf, -Infinity]}'
    values = unpack_message(_json_line_to_msgpack(line, ""))["nan"]
    assert json.dumps(values) == '["inf", null, NaN, NaN, NaN, NaN, Infinity, -Infinity, -Infinity]'
