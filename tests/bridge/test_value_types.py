"""Tests of the value types that simulators send: NumPy values, choices, integers, strings, vectors and masks."""

import enum

import numpy as np
import pytest

from tests.support.policies import make_random_network
from tests.support.scenarios import make_schedule
from tests.support.threaded_simulator import PUSH_PARAMETERS, make_runner_arena, serve_in_thread
from turnlink.bridge import Description, Parameter, ProtocolError, StepResponse
from turnlink.bridge.client.encoding import encode_table
from turnlink.bridge.protocol.codec import Codec
from turnlink.bridge.protocol.serialization import pack_message, unpack_message
from turnlink.common import plugins
from turnlink.learner import Constant, Network, Recording, Scaling, Signature
from turnlink.learner.policies.classifier_system import ClassifierSystemPolicy, RuleBase
from turnlink.learner.policies.open_loop import CyclicPolicy, RandomPolicy

GEAR_PARAMETERS = {"gear": {"choices": [1, 2, 4, 8]}}
GEAR_SIGNATURE = Signature({"gear": Parameter.from_dict(GEAR_PARAMETERS["gear"], "gear")})
Weather = enum.IntEnum("Weather", ["dry", "wet"])
VEHICLE_DESCRIPTION = {
    "agents": ["id", "speed"],
    "world": ["weather"],
    "vectors": {"lidar": 2},
    "categories": {"state": ["parked", "in repair"], "weather": Weather},
    "masks": {"gear": "fit"},
    "reward": "speed",
    "parameters": GEAR_PARAMETERS,
    "outcomes": ["score"],
}


def test_description_accepts_numpy_values():
    builtin_description = {
        "agents": {"x": "float32", "on": "uint8"},
        "world": ["t"],
        "parameters": {"a": {"default": 0.5, "low": 0, "high": 1}, "b": {"choices": [0, 1, 2], "default": 1}},
        "factors": {"n": {"low": 1, "whole": True}, "k": {"choices": ["p", "q"]}},
        "periods": {"x": 2.0},
        "outcomes": ["score"],
        "seeded": False,
    }
    numpy_description = {
        "agents": {np.str_("x"): np.float32, "on": np.dtype(bool)},
        "world": np.array(["t"]),
        "parameters": {
            "a": {"default": np.float32(0.5), "low": np.int8(0), "high": np.array(1)},
            "b": {"choices": np.arange(3), "default": np.int64(1)},
        },
        "factors": {
            "n": {"low": np.int64(1), "high": np.inf, "whole": np.True_},
            "k": {"choices": np.array(["p", "q"])},
        },
        "periods": {"x": np.float16(2)},
        "outcomes": {"score": 0}.keys(),
        "seeded": np.False_,
    }
    assert pack_message(Description.from_dict(numpy_description).to_dict()) == pack_message(
        Description.from_dict(builtin_description).to_dict()
    )


@pytest.mark.parametrize("choices", [[True, False], [1, 2, 4], [1, 2.5], ["none", 3, True], [1e-15, 1e9]])
def test_factor_choices_keep_declared_type(choices):
    received = []

    def run_episode(episode):
        received.append(episode.factors["kind"])
        return np.array([np.longdouble(1)])

    with serve_in_thread(run_episode, agents=["x"], factors={"kind": {"choices": choices}}) as runner:
        levels = runner.coupling.description.factors["kind"].levels
        runner.run_episodes(Constant(), make_schedule(len(choices), kind=levels))
    assert list(map(repr, received)) == list(map(repr, choices))


@pytest.mark.parametrize("scale", ["linear", "log"])
def test_integer_parameter_is_int64_for_network_and_random_policies(scale):
    received = []

    def run_episode(episode):
        received.append(episode.decide(x=np.linspace(-30, 30, 400))["stock"])
        return 0

    declaration = {"default": 1, "low": 1, "high": 4, "whole": True, "scale": scale}
    with serve_in_thread(run_episode, agents=["x"], parameters={"stock": declaration}) as runner:
        signature = make_runner_arena(runner, 1).signature
        network = Network.from_vectors(signature, Scaling.create_identity(1), 0, np.array([0.2, 0]))
        for policy in (network, RandomPolicy(signature)):
            turns = runner.run_episodes(policy, make_schedule(1), "everything").turns
            assert received[-1].dtype == np.int64
            assert set(received[-1]) == {1, 2, 3, 4}
            assert turns.outputs[0].tolist() == received[-1].tolist()
    if scale == "linear":
        assert np.bincount(received[-1])[1:].min() > 80


@pytest.mark.slow
def test_inputs_include_categories_and_vectors_but_not_masks_or_rewards(tmp_path):
    def run_episode(episode):
        state = {"id": ["a", "b"], "speed": np.float32(3), "weather": Weather.wet, "fit": np.ones(4, bool)}
        episode.decide(**state, state=np.array(["in repair", "parked"]), lidar=np.array([[1, 3], [2, 4]]).T)
        episode.decide(**state | {"id": []}, state=[], lidar=[])
        return 0

    with serve_in_thread(run_episode, **VEHICLE_DESCRIPTION) as runner:
        signature = make_runner_arena(runner, 1).signature
        policy = make_random_network(signature)
        Recording.from_rollout(runner, policy, make_schedule(1)).save(tmp_path / "run.npz")
    inputs = Recording.load(tmp_path / "run.npz").replay_states_to_policy(policy).turns.inputs
    assert dict(zip(signature.inputs, inputs.tolist(), strict=True)) == {
        "lidar_0": [1, 3],
        "lidar_1": [2, 4],
        "state_is_in_repair": [1, 0],
        "state_is_parked": [0, 1],
        "weather_is_dry": [0, 0],
        "weather_is_wet": [1, 1],
    }


def test_composite_columns_decode_from_lists_and_round_trip():
    codec = Codec(Description.from_dict(VEHICLE_DESCRIPTION))
    agents = {"id": ["a", 2**63], "speed": [1, 2], "lidar": [[1, 2], [3, 4]], "state": ["parked", 1], "fit": [1, 0] * 4}
    running = {"episode": [0], "agent_count": [2], "world": {"weather": ["dry"]}, "agents": agents}
    state = codec.decode_response({"running": running}).running
    assert state.agents[1:].T.tolist() == [[1, 1, 2, 1, 0, 1, 0, 1, 0], [2, 3, 4, 0, 1, 1, 0, 1, 0]]
    data = pack_message(codec.encode_response(StepResponse(state)))
    np.testing.assert_equal(codec.decode_response(unpack_message(data)).running, state)
    with pytest.raises(ProtocolError, match=r"state is 'towed'; expected one of the categories"):
        codec.decode_response({"running": running | {"agents": agents | {"state": ["parked", "towed"]}}})


@pytest.mark.parametrize(
    ("value", "expected_hint"),
    [
        (["parked", "moving"], "categories={'x': ['parked', 'moving']}"),
        (np.zeros((2, 5)), "vectors={'x': 5}"),
        ({1, 2}, "x is {1, 2}, which is not a number"),
        ([1, 2, 3], "x has 3 values; expected 2"),
    ],
)
def test_encoding_error_suggests_declaration(value, expected_hint):
    codec = Codec(Description.from_dict({"agents": ["w", "x"], "parameters": PUSH_PARAMETERS, "outcomes": ["score"]}))
    with pytest.raises(ProtocolError) as error_info:
        encode_table(codec.agent_codec, {"w": [0, 0], "x": value}, None)
    assert expected_hint in str(error_info.value)


def collect_gears(policy, masks, decide_every=1, **description):
    """Run one episode with a turn for each of `masks`, and return the gears that `policy` selects."""
    gears = []

    def run_episode(episode):
        gears.extend(episode.decide(x=0, fit=mask)["gear"].tolist() for mask in masks)
        return 0

    full_description = {"agents": ["x"], "masks": {"gear": "fit"}, "parameters": GEAR_PARAMETERS} | description
    with serve_in_thread(run_episode, decide_every, **full_description) as runner:
        runner.run_episodes(policy, make_schedule(1))
    return gears


@pytest.mark.slow
def test_each_policy_type_selects_best_allowed_choice():
    masks = [[[1, 1, 1, 1], [1, 1, 1, 0], [0, 1, 1, 0], [0, 0, 0, 0]]]
    signature = Signature(GEAR_SIGNATURE.outputs, "features", ("x",))
    network = Network.from_vectors(signature, Scaling.create_identity(1), 0, np.array([0, 3, 0, 2, 0, 1, 0, 4.0]))
    assert collect_gears(network, masks) == [[8, 1, 2, 1]]
    assert collect_gears(Constant(GEAR_SIGNATURE, np.array([8.0])), masks) == [[8, 4, 4, 1]]
    assert collect_gears(Constant(), masks) == [[1, 1, 2, 1]]
    rule_base = RuleBase(np.ones(1), np.ones(1), np.array([[0], [0.5], [0.6]]), np.array([[8.0], [1], [2]]), np.ones(3))
    assert collect_gears(ClassifierSystemPolicy(signature, np.zeros(1), [rule_base]), masks) == [[8, 1, 2, 1]]
    single_choice_signature = Signature({"gear": Parameter(8, 8, 8, choices=(8,))})
    assert collect_gears(Constant(single_choice_signature), masks) == [[8, 4, 4, 1]]
    random_gears = collect_gears(RandomPolicy(GEAR_SIGNATURE), [[[1, 1, 0, 1]] * 900])[0]
    assert np.bincount(np.array(random_gears, int), minlength=9)[[1, 2, 4, 8]] == pytest.approx(
        [300, 300, 0, 300], abs=45
    )


def test_agent_decides_early_when_repeated_choice_is_masked():
    cycle = CyclicPolicy(GEAR_SIGNATURE, np.array([[[1.0], [8], [2]]]))
    masks = [[[1, 1, 1, 1]], [[1, 1, 1, 1]], [[0, 1, 1, 1]], [[1, 1, 1, 1]]]
    assert collect_gears(cycle, masks, decide_every=9) == [[1], [1], [8], [8]]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["emas", "q-learning", "pareto-de", "cycle"])
def test_training_never_sends_masked_choice(method):
    def run_episode(episode):
        mask = np.random.default_rng(episode.seed).permutation([1, 1, 0, 0])
        gear = episode.decide(x=episode.seed % 5, fit=mask)["gear"][0]
        assert mask[GEAR_PARAMETERS["gear"]["choices"].index(gear)]
        return gear

    with serve_in_thread(run_episode, agents=["x"], masks={"gear": "fit"}, parameters=GEAR_PARAMETERS) as runner:
        policy = plugins.load_plugin("method", method)().train(make_runner_arena(runner, 200))
        runner.run_episodes(policy, make_schedule(20))
