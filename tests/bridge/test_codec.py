"""Tests of message encoding and decoding, with valid and invalid messages."""

import contextlib
import subprocess
import sys
import tracemalloc

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.codec_messages import CODEC, HELLO, TURN, decode_and_validate, iter_field_paths, replace_field
from turnlink.bridge import EndedEpisodes, ProtocolError, State, StepRequest, StepResponse
from turnlink.bridge.protocol.serialization import pack_message, unpack_message

scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=4)
    | st.binary(max_size=24)
)
msgpack_values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)


def test_message_may_mix_list_and_binary_columns():
    running, ended = CODEC.decode_response(unpack_message(pack_message(TURN)))
    assert running.agents.tolist() == [[0.5, 1, 1], [1, -2, 3]]
    assert running.get_column(CODEC.description, "side").tolist() == [0, 1, 1]
    assert ended.outcomes.tolist() == [[1]]


@given(st.lists(st.lists(st.integers(0, 50), max_size=3), min_size=1, max_size=40))
def test_response_round_trips_through_serialization(squad_sizes):
    rng = np.random.default_rng(0)
    episode_count = len(squad_sizes)
    squad_counts = np.array([len(sizes) for sizes in squad_sizes], np.int32)
    agent_counts = np.array([size for sizes in squad_sizes for size in sizes], np.int32)
    table_shapes = (episode_count, 1), (len(agent_counts), 1), (agent_counts.sum(), 2)
    tables = (rng.integers(100, size=shape).T.astype(np.float32) for shape in table_shapes)
    state = State(np.arange(episode_count, dtype=np.int32), squad_counts, agent_counts, *tables)
    outcomes = state.world / 3.0
    data = pack_message(CODEC.encode_response(StepResponse(state, EndedEpisodes(state.episode, outcomes, state))))
    running, ended = CODEC.decode_response(unpack_message(data))
    np.testing.assert_equal(running, state)
    np.testing.assert_equal(ended.state, state)
    np.testing.assert_array_equal(ended.outcomes, outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("message", [HELLO, TURN], ids=["hello", "turn"])
@given(data=st.data())
def test_arbitrary_field_value_decodes_or_raises_protocol_error(message, data):
    for _ in range(6):
        field_path = data.draw(st.sampled_from(list(iter_field_paths(message))))
        modified_message = replace_field(message, field_path, data.draw(msgpack_values))
        with contextlib.suppress(ProtocolError):
            decode_and_validate(msgpack.packb(modified_message))


@given(st.sampled_from([HELLO, TURN]), st.integers(0, 400), st.binary(max_size=6), st.integers(0, 6))
def test_corrupt_bytes_decode_or_raise_protocol_error(message, offset, inserted_bytes, deleted_count):
    data = pack_message(message)
    with contextlib.suppress(ProtocolError):
        decode_and_validate(data[:offset] + inserted_bytes + data[offset + deleted_count :])


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("running", "agents", "x"), [1, 2], r"running\.agents\.x has 2 values; expected 3"),
        (("running", "agents", "y"), bytes(12), r"running\.agents\.y has 12 bytes; expected 3 values of int16"),
        (
            ("running", "agents"),
            {"x": [1, 2, 3], "Y": [1, 2, 3]},
            r"agents\.y is declared but missing.*did you mean 'y'",
        ),
        (("running", "agent_count"), [1, -2], "agent_count must contain integers"),
        (("running", "agent_count"), [2**30, 2**30], "over the limit"),
        (("ended", "outcomes", "score"), ["none"], r"outcomes\.score must contain only numbers, not .none."),
    ],
)
def test_error_message_names_invalid_field(path, value, message):
    with pytest.raises(ProtocolError, match=message):
        decode_and_validate(msgpack.packb(replace_field(TURN, path, value)))


def test_too_many_containers_are_rejected_with_bounded_memory():
    data = msgpack.packb({"type": "turn", "x": [{}] * 1_000_000})
    tracemalloc.start()
    with pytest.raises(ProtocolError, match="maps and lists exceeds the limit of 10,000"):
        unpack_message(data)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 12e6


def test_list_parameters_are_exact_choices_and_within_bounds():
    request = StepRequest(("a", "b"), np.array([[0.3, 0], [0.1, 2]], np.float32))
    assert CODEC.encode_request(request, binary_format=False)["parameters"] == {"a": [0.3, 0], "b": [0.1, 2]}


def test_bridge_imports_only_its_declared_dependencies():
    code = "import sys; from turnlink.bridge import *; print(*{name.split('.')[0] for name in sys.modules})"
    imported_packages = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert {"numpy", "zmq", "msgpack"} <= imported_packages
    assert not imported_packages & {
        "numba",
        "pandas",
        "scipy",
        "pydantic",
        "snakemake",
        "click",
        "fmpy",
        "gymnasium",
        "openpyxl",
        "ruamel",
        "matplotlib",
        "asyncio",
    }
