"""Tests of `turnlink pettingzoo` and `turnlink gymnasium`, mostly with tests/support/simulators/environments.py."""

import contextlib
import sys

import gymnasium
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces

from tests.support.paths import ROOT
from tests.support.processes import TURNLINK_COMMAND, run_turnlink
from tests.support.scenarios import make_schedule
from turnlink.bridge import LaunchConfig, Parameter, SimulatorServer, TurnlinkError
from turnlink.bridge.adapters.zoo.environments import make_gymnasium_env, make_pettingzoo_env
from turnlink.bridge.adapters.zoo.info_outcomes import InfoAccumulator, InfoOutcomes
from turnlink.bridge.adapters.zoo.spaces import ActionSpaceAdapter, flatten_observation, get_observation_size
from turnlink.learner import Constant, Signature
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.training.arena import build_signature

# -P keeps the working directory off sys.path, as it is for the installed command.
SAFE_PATH_COMMAND = [TURNLINK_COMMAND[0], "-P", *TURNLINK_COMMAND[1:]]

requires_registry = pytest.mark.skipif(not hasattr(pettingzoo, "make"), reason="this PettingZoo has no registry")


class MinimalParallelEnv(pettingzoo.ParallelEnv):
    def __init__(self, **arguments):
        self.arguments = arguments


@contextlib.contextmanager
def launch_adapter(*arguments):
    """Launch `turnlink` with `arguments` as a simulator, and yield a runner and a signature with all parameters."""
    launch_config = LaunchConfig([*SAFE_PATH_COMMAND, *arguments], cwd=ROOT / "tests/support/simulators")
    with SimulatorServer(launch_config=launch_config) as server:
        yield EpisodeRunner(server), build_signature(server.description, tuple(server.description.parameters), None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(["environments", "--set", "use_aec=false"], id="parallel-module"),
        pytest.param(["environments", "--set", "use_aec=true"], id="aec-module"),
        pytest.param(["environments:Heterogeneous-v0"], id="parallel-id", marks=requires_registry),
        pytest.param(["environments:HeterogeneousAec-v0"], id="aec-id", marks=requires_registry),
    ],
)
def test_heterogeneous_agents_receive_valid_actions_and_all_rewards(arguments):
    fractions = np.vstack([[0], [1], np.random.default_rng(0).random((6, 1))])
    schedule = make_schedule(8)._replace(member_indices=range(8))
    with launch_adapter("pettingzoo", *arguments) as (runner, signature):
        policy = Constant(signature, signature.at(fractions.repeat(len(signature.outputs), axis=1)))
        result = runner.run_episodes(policy, schedule, "decisions")
    turns = result.turns
    is_first_episode = turns.episode == 0
    is_box_agent = turns.agent == 1
    rewards_by_agent = [turns.reward[is_first_episode & (turns.agent == agent)].tolist() for agent in range(6)]
    assert rewards_by_agent == [[1]] + [[1, 2, 3]] * 5
    observations = turns.inputs[signature.inputs.index("observation_0"), is_first_episode & is_box_agent]
    assert observations.tolist() == [1.8e9 + turn for turn in range(3)]
    assert turns.inputs[signature.inputs.index("kind_is_box")].tolist() == is_box_agent.tolist()
    assert set(result.outcomes["score"]) == {31 / 6}
    assert result.outcomes["truncated"].all()
    assert signature.outputs["integer_action_0"] == Parameter(0, -3, 200, whole=True)
    assert signature.outputs["nested_action_go_to_1_0"] == Parameter(1, 1, 11)


def test_uncontrolled_agents_respect_action_masks():
    with launch_adapter("pettingzoo", "environments", "--control", "integer") as (runner, signature):
        outcomes = runner.run_episodes(Constant(), make_schedule(30)).outcomes  # the environment asserts the masks
    assert set(outcomes["score"]) == {6}
    assert list(signature.outputs) == ["action_0"]
    assert signature.inputs == ("observation_0",)


@pytest.mark.parametrize("name", ["environments:Echo-v0", "environments:EchoEnv"])
def test_custom_gymnasium_environment_receives_float64_action_exactly(name):
    action = 1e9 + 0.25
    with launch_adapter("gymnasium", name) as (runner, signature):
        result = runner.run_episodes(Constant(signature, np.array([action])), make_schedule(1), "decisions")
    assert result.outcomes["score"].tolist() == [action]
    assert result.turns.reward.tolist() == [action]
    assert result.turns.inputs.ravel().tolist() == [0, 0.25, 0.5, 1]
    assert not result.outcomes["truncated"].any()


def test_gymnasium_episode_matches_direct_run_with_same_seed():
    environment = gymnasium.make("CartPole-v1")
    expected_lengths = []
    for seed in range(6):
        environment.reset(seed=seed)
        expected_lengths.append(next(turn for turn in range(1, 99) if environment.step(1)[2]))
    with launch_adapter("gymnasium", "CartPole-v1") as (runner, signature):
        outcomes = runner.run_episodes(Constant(Signature(signature.outputs), np.ones(1)), make_schedule(6)).outcomes
    assert outcomes["score"].tolist() == expected_lengths


def run_default_policy(arguments, episode_count=1, **factors):
    """Return the outcomes, as lists, of the default actions in the environment of the command line `arguments`."""
    with launch_adapter(*arguments.split()) as (runner, _):
        outcomes = runner.run_episodes(Constant(), make_schedule(episode_count, **factors)).outcomes
    return {name: column.tolist() for name, column in outcomes.items()}


@pytest.mark.slow
def test_global_generators_depend_only_on_episode_seed():
    outcomes = run_default_policy("gymnasium environments:GlobalRandomEnv", 3)
    with launch_adapter("gymnasium", "environments:GlobalRandomEnv") as (runner, _):
        reversed_outcomes = runner.run_episodes(
            Constant(), make_schedule(3)._replace(seeds=np.int32([2, 1, 0]))
        ).outcomes
    assert {name: column[::-1].tolist() for name, column in reversed_outcomes.items()} == outcomes
    for name in ("python", "numpy", "own", "observation_space", "action_space"):
        assert len(set(outcomes[name])) == 3


@pytest.mark.parametrize("name", ["EndlessEnv", "Endless-v0"])
def test_step_limit_truncates_episode_and_info_gives_outcomes(name):
    outcomes = run_default_policy(f"gymnasium environments:{name} --max-episode-steps 5")
    expected_outcomes = {
        "score": [5],
        "turns": [5],
        "truncated": [1],
        "cost": [2],
        "cost_sum": [10],
        "info_score": [5],
        "start": [-1],
        "has_acted": [0],
        "settings_is_windy": [0],
    }
    assert {name: outcomes[name] for name in expected_outcomes} == expected_outcomes
    assert "label" not in outcomes


def test_outcome_option_replaces_probe_episodes():
    outcomes = run_default_policy("gymnasium environments:Endless-v0 --outcome cost --outcome rare")
    assert list(outcomes) == ["score", "turns", "truncated", "cost", "rare", "cost_sum", "rare_sum"]
    assert np.isnan(outcomes["rare"]).all()


@pytest.mark.parametrize(("use_aec", "step_count"), [("false", 2), ("true", 11)])
def test_step_limit_delivers_rewards_and_infos_of_all_pettingzoo_agents(use_aec, step_count):
    outcomes = run_default_policy(f"pettingzoo environments --set use_aec={use_aec} --max-episode-steps {step_count}")
    assert outcomes["truncated"] == [1]
    assert outcomes["score"] == [16 / 6]
    assert outcomes["turn"] == [11 / 6]
    assert outcomes["turn_sum"] == [16 / 6]


def test_truncation_of_uncontrolled_agents_is_not_reported():
    assert run_default_policy("pettingzoo environments --control ^discrete")["truncated"] == [0]


@pytest.mark.parametrize("name", ["EndlessEnv", "Endless-v0"])
def test_arguments_and_reset_options_are_factors(name):
    arguments = f"gymnasium environments:{name} --max-episode-steps 2 --option start=0.5 --factor weather=[dry,wet]"
    outcomes = run_default_policy(
        arguments, 3, gain=[0.5, 3, 3], is_windy=[True, False, False], weather=["dry", "wet", "wet"], start=[1, 2, 2.5]
    )
    assert outcomes["score"] == [1, 6, 6]
    assert outcomes["settings_is_windy"] == [1, 0, 0]
    assert outcomes["settings_is_wet"] == [0, 1, 1]
    assert outcomes["start"] == [1, 2, 2.5]


@pytest.mark.slow
@pytest.mark.faulty
def test_factor_that_changes_observation_size_is_rejected():
    with pytest.raises(TurnlinkError, match="change the observation size"):
        run_default_policy("gymnasium environments:Endless-v0", size=[2])


@pytest.mark.parametrize(("value", "expected_name"), [(True, "success"), (1.0, "success"), (7, "info_success")])
def test_success_key_keeps_its_name_only_if_binary(value, expected_name):
    accumulator = InfoAccumulator(["agent"])
    accumulator.add_infos({"agent": {"success": value, "episode": {"r": 1, "l": 1, "t": 0.01}}}, [])
    assert InfoOutcomes.from_probe_episodes([accumulator]).names == [expected_name, "success_sum"]


def test_missing_part_of_an_observation_is_nan():
    space = spaces.Dict({"gear": spaces.Discrete(2), "load": spaces.Box(0, 9, (2,), np.int32)})
    np.testing.assert_equal(flatten_observation(space, {"gear": None, "load": [3, None]}), [np.nan, np.nan, 3, np.nan])
    np.testing.assert_equal(flatten_observation(space, None), [np.nan] * 4)


def test_unknown_gymnasium_id_is_named_in_error():
    assert "CartPol-v1 cannot be created" in run_turnlink("gymnasium", "CartPol-v1", expect_failure=True).stderr


@requires_registry
def test_registered_id_selects_parallel_version_and_passes_arguments(monkeypatch):
    parallel_spec = pettingzoo.EnvSpec("test/both-v0", MinimalParallelEnv)
    monkeypatch.setitem(pettingzoo.parallel_registry, "test/both-v0", parallel_spec)
    monkeypatch.setitem(pettingzoo.aec_registry, "test/both-v0", pettingzoo.EnvSpec("test/both-v0", pettingzoo.AECEnv))
    environment = make_pettingzoo_env("test/both_v0", {"size": 3})
    assert isinstance(environment, MinimalParallelEnv)
    assert environment.arguments == {"size": 3}


@requires_registry
def test_unknown_pettingzoo_id_suggests_registered_id():
    with pytest.raises(TurnlinkError, match="did you mean 'classic/rps-v2'"):
        make_pettingzoo_env("classic/rsp-v2", {})


def test_pettingzoo_id_is_rejected_without_registry(monkeypatch):
    monkeypatch.delattr(pettingzoo, "make", raising=False)
    with pytest.raises(TurnlinkError, match="has no registry; specify a module"):
        make_pettingzoo_env("classic/rps-v2", {})


def test_working_directory_is_prepended_to_sys_path_once(tmp_path, monkeypatch):
    original_path = sys.path.copy()
    monkeypatch.setattr(sys, "path", original_path.copy())
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        make_gymnasium_env("gymnasium:CartPole-v1", {})
    assert sys.path == [str(tmp_path), *original_path]


def test_unsupported_action_space_is_rejected():
    with pytest.raises(TurnlinkError, match="unsupported action space Text"):
        ActionSpaceAdapter(spaces.Text(4), "action", 1)


def test_action_mask_of_wrong_length_is_rejected():
    with pytest.raises(TurnlinkError, match="has 2 entries"):
        ActionSpaceAdapter(spaces.Discrete(3), "action", 1).split_mask([1, 0])


def test_variable_length_observation_space_is_rejected():
    with pytest.raises(TurnlinkError, match="must flatten to a fixed length"):
        get_observation_size(spaces.Sequence(spaces.Discrete(2)))
