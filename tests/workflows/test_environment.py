"""Tests of simulators as Gymnasium and PettingZoo environments."""

import gc
import json
import os
import sys
import warnings
from contextlib import closing

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence

from tests.support.processes import (
    TOY_COMMAND,
    filter_live_processes,
    find_free_endpoint,
    start_process,
    write_toy_study,
)
from turnlink.bridge import PeerError, TurnlinkError
from turnlink.learner import Constant, Signature
from turnlink.workflows import load_study, make_env, make_parallel_env, make_vector_env
from turnlink.workflows.config.cases import draw_cases
from turnlink.workflows.environment import parallel_env
from turnlink.workflows.execution.launcher import copy_with_single_worker

pytestmark = pytest.mark.filterwarnings("ignore:.*Box observation space m.*infinity")

with warnings.catch_warnings():
    # pettingzoo.test itself imports an environment module that PettingZoo 1.28 deprecates.
    warnings.filterwarnings("ignore", "The old environment creation API", DeprecationWarning)
    from pettingzoo.test import parallel_api_test, parallel_seed_test


def test_environment_passes_pettingzoo_api_test():
    parallel_api_test(parallel_env("assault"), num_cycles=300)


def test_environment_passes_pettingzoo_seed_test():
    parallel_seed_test(lambda: parallel_env("ambush", adapt=["tau", "combat"]))


def test_reward_is_score_on_last_step_and_zero_before():
    environment = parallel_env("assault", adapt=["r"])
    environment.reset(seed=1)
    reward_history = []
    while environment.agents:
        _, rewards, _, _, infos = environment.step({agent: [1] for agent in environment.agents})
        reward_history.append(rewards["movers_0"])
    outcomes = infos["movers_0"]
    assert reward_history == [0] * (int(outcomes["turns"]) - 1) + [outcomes["score"]]


def test_reset_rejects_squad_size_factor():
    with pytest.raises(TurnlinkError, match=r"squads\.guards\.count cannot change on reset"):
        parallel_env("assault").reset(options={"factors": {"squads.guards.count": 3}})


def test_grid_environment_negates_the_score_for_red_agents():
    environment = parallel_env("assault", adapt=["r"], overrides={"squads.guards.controlled": True})
    environment.reset(seed=1, options={"factors": {"squads.guards.tau": 0.5}})
    while environment.agents:
        _, rewards, _, _, infos = environment.step({agent: [1] for agent in environment.agents})
    assert rewards["guards_0"] == -rewards["movers_0"] == -infos["movers_0"]["score"] != 0


TEAM_VIEW = {"learners": {"adaptive": {"view": "team", "history": 1}}}


@pytest.mark.parametrize(("name", "overrides"), [("assault", {}), ("assault", TEAM_VIEW), ("evasion", {})])
def test_built_in_study_passes_the_libraries_checkers(name, overrides):
    study = load_study(name, overrides)
    with make_env(study) as environment:
        check_env(environment, skip_render_check=True)
    with closing(make_parallel_env(study)) as environment:
        parallel_api_test(environment, num_cycles=300)
    parallel_seed_test(lambda: make_parallel_env(study))


def assert_vector_matches_single_environments(study, num_envs, step_count, single_study=None):
    """Compare every step with Gymnasium's own vectorization of `make_env`."""
    with (
        closing(make_vector_env(study, num_envs)) as environment,
        closing(
            gymnasium.vector.SyncVectorEnv([lambda: make_env(single_study or study)] * num_envs)
        ) as expected_environment,
    ):
        assert environment.action_space == expected_environment.action_space
        assert data_equivalence(environment.reset(seed=3), expected_environment.reset(seed=3), exact=True)
        environment.action_space.seed(0)
        end_counts = []
        for _ in range(step_count):
            actions = environment.action_space.sample()
            results = environment.step(actions)
            assert data_equivalence(results, expected_environment.step(actions), exact=True)
            end_counts.append(np.count_nonzero(results[2] | results[3]))
    assert sum(end_counts) > num_envs
    return end_counts


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("assault", TEAM_VIEW), ("assault", {"decide_every": 3, "reward": "x - previous_x"}), ("evasion", {})],
)
def test_batched_vector_environment_matches_single_environments(name, overrides):
    assert 1 in assert_vector_matches_single_environments(load_study(name, overrides), 3, 300)


def write_gymnasium_study(directory, *arguments, **settings):
    command = [sys.executable, "-m", "turnlink.workflows", "gymnasium", *arguments]
    (directory / "study.yaml").write_text(json.dumps({"simulator": {"command": command}} | settings))
    return directory / "study.yaml"


@pytest.mark.slow
def test_coupled_gymnasium_environment_has_its_own_transitions(tmp_path):
    expected_environment = gymnasium.make("CartPole-v1", max_episode_steps=12)
    with make_env(write_gymnasium_study(tmp_path, "CartPole-v1", "--max-episode-steps", "12")) as environment:
        check_env(environment, skip_render_check=True)
        assert environment.action_space == expected_environment.action_space
        for actions, is_truncated in (([0, 1] * 6, True), ([1] * 12, False)):
            expected_environment.reset()
            expected_environment.unwrapped.state = environment.reset(seed=1)[0].astype(np.float64)
            for action in actions:
                observation, *results, info = environment.step(action)
                expected_observation, *expected_results, _ = expected_environment.step(action)
                np.testing.assert_allclose(observation, expected_observation, atol=1e-5)
                assert results == expected_results
                if results[1]:
                    break
            assert results[1:] == [not is_truncated, is_truncated]
            assert info["score"] == info["turns"] > 0
        with pytest.raises(TurnlinkError, match="call `reset` first"):
            environment.step(0)
        environment.reset()
        with pytest.raises(TurnlinkError, match=r"choice indices from 0 to \[1\]"):
            environment.step(-1)


@pytest.mark.slow
@pytest.mark.parametrize("decide_every", [1, pytest.param(3, marks=pytest.mark.extended)])
def test_launched_workers_match_single_environments_and_exit_on_close(tmp_path, decide_every):
    earlier_children = set(psutil.Process().children(recursive=True))
    settings = f"reward: signal\ndecide_every: {decide_every}\nfactors: {{level: {{low: 0, high: 1}}}}\n"
    study = load_study(write_toy_study(tmp_path, extra_settings=settings, workers=2))
    assert_vector_matches_single_environments(study, 2, 12, copy_with_single_worker(study))
    assert not filter_live_processes(set(psutil.Process().children(recursive=True)) - earlier_children)


BATCH_SIMULATOR = """
from turnlink.bridge import run_batch_client
from turnlink.simulator import load_scenario
run_batch_client([load_scenario("assault").create_simulator(4)])
"""


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("settings", [{}, {"decide_every": 3, "reward": "x - previous_x"}])
def test_launched_batch_simulators_each_step_several_episodes(tmp_path, settings):
    simulator = {"command": [sys.executable, "-c", BATCH_SIMULATOR], "workers": 2}
    (tmp_path / "study.yaml").write_text(json.dumps({"simulator": simulator} | settings))
    single_study = load_study("assault", {"factors": {}, "stages": []} | settings)
    assert_vector_matches_single_environments(load_study(tmp_path / "study.yaml"), 8, 200, single_study)


@pytest.mark.slow
@pytest.mark.extended
def test_file_that_the_caller_overwrites_is_only_a_warning(tmp_path, caplog):
    study_path = write_toy_study(tmp_path, workers=2)
    (tmp_path / "model.txt").write_text("first version")
    with closing(make_vector_env(study_path, agent_count=3)):
        (tmp_path / "model.txt").write_text("other")
    assert "they write model.txt" in caplog.text


def test_episodes_are_training_cases_unless_factors_are_set(tmp_path):
    settings = "factors: {level: {low: 0, high: 0.5, test: {low: 0.6, high: 1}}}\n"
    study = load_study(write_toy_study(tmp_path, f"log={tmp_path / 'episodes.log'}", extra_settings=settings))
    with make_env(study, agent_count=3) as environment:
        for _ in range(20):
            environment.reset()
        environment.reset(options={"factors": {"level": 0.75}})
        with pytest.raises(TurnlinkError, match="no such factor; did you mean"):
            environment.reset(options={"factors": {"levle": 0.75}})
        environment.reset()
        training_levels = draw_cases(study, environment._session._runner.description, "train", 1).factors["level"]
    seeds, levels = np.loadtxt(tmp_path / "episodes.log").T
    assert len(set(seeds)) == 21
    assert not (seeds % 4).any()
    assert np.isin(levels[:-1], training_levels).all()
    assert levels[-1] == 0.75


def play_toy_episode(environment):
    """Set each agent's `push` to its `signal`, and return the outcomes."""
    observation, _ = environment.reset()
    is_terminated = False
    while not is_terminated:
        observation, reward, is_terminated, _, info = environment.step(2 * observation - 1)
    assert reward == info["score"]
    return info


def test_manually_started_simulator_exits_cleanly_when_closed_during_an_episode(tmp_path):
    endpoint = find_free_endpoint()
    (tmp_path / "study.yaml").write_text(f"simulator: {{endpoint: '{endpoint}'}}")
    with start_process(*TOY_COMMAND, env=os.environ | {"TURNLINK_ENDPOINT": endpoint}) as process:
        with make_env(tmp_path / "study.yaml") as environment:
            assert play_toy_episode(environment)["score"] == pytest.approx(0, abs=1e-6)
            environment.reset()
        assert process.wait(60) == 0


PIPED_SIMULATOR = """
import json, sys
def exchange(message):
    print(json.dumps(message), flush=True)
    reply = json.loads(sys.stdin.readline())
    return reply if reply["type"] == "orders" else sys.exit()
description = {"agents": ["x"], "parameters": {"gear": {"choices": [1, 2, 5]}}, "masks": {"gear": "allowed"}}
reply = exchange({"type": "hello", "version": 1, "description": description | {"outcomes": ["score"]}})
while True:
    episode = {"episode": reply["start"]["episode"]}
    state = {"agent_count": [1], "agents": {"x": [7], "allowed": [[1, 1, 0]]}}
    gear = exchange({"type": "turn", "running": episode | state})["parameters"]["gear"]
    reply = exchange({"type": "turn", "ended": episode | {"outcomes": {"score": gear}}})
"""


def test_piped_simulator_has_masks_and_stops_on_garbage_collection(tmp_path):
    earlier_children = set(psutil.Process().children(recursive=True))
    settings = {"simulator": {"command": [sys.executable, "-c", PIPED_SIMULATOR], "pipe": True}}
    (tmp_path / "study.yaml").write_text(json.dumps(settings))
    environment = make_env(tmp_path / "study.yaml")
    assert environment.reset()[1]["action_mask"].tolist() == [1, 1, 0]
    observation, reward, *_ = environment.step(2)
    assert observation.tolist() == [7]
    assert reward == 2  # the nearest allowed choice
    children = set(psutil.Process().children(recursive=True)) - earlier_children
    assert children
    del environment
    gc.collect()
    assert not filter_live_processes(children)


@pytest.mark.faulty
def test_crash_is_an_error_unless_the_study_scores_failures(tmp_path):
    with make_env(write_toy_study(tmp_path, "crash"), agent_count=3) as environment:
        with pytest.raises(PeerError, match=r"(?s)was lost.*injected crash.*on_failure"):
            play_toy_episode(environment)
        with pytest.raises(TurnlinkError, match="an earlier step failed"):
            environment.reset()
    study_path = write_toy_study(tmp_path, "crash", extra_settings="on_failure: {score: -7}")
    with make_env(study_path, agent_count=3) as environment:
        assert [play_toy_episode(environment)["score"] for _ in range(2)] == [-7, -7]


def test_invalid_counts_and_actions_are_rejected(tmp_path):
    study = load_study(write_toy_study(tmp_path))
    with pytest.raises(TurnlinkError, match=r"num_envs is 2.*increase `simulator\.workers`"):
        make_vector_env(study, 2)
    with make_env(study, agent_count=2) as environment, pytest.raises(TurnlinkError, match="maximum as `agent_count`"):
        environment.reset()
    with make_env("evasion") as environment:
        with pytest.raises(TurnlinkError, match="before `reset`"):
            environment.step(environment.action_space.sample())
        environment.reset()
        with pytest.raises(TurnlinkError, match="action"):
            environment.step(np.zeros(17))
        with pytest.raises(TurnlinkError, match="action"):
            environment.step(np.full(environment.action_space.shape, np.nan))


def test_opponent_policy_plays_the_other_side():
    study = load_study("assault", {"opponent": {"learning": ["guards"]}})
    parameter = parallel_env("assault", adapt=["tau"])._session.signature.outputs["tau"]

    def play_against(opponent):
        with closing(make_parallel_env(study, opponent=opponent)) as environment:
            environment.reset(seed=1)
            results = []
            while environment.agents:
                results.append(environment.step({agent: [0, 0, -1] for agent in environment.agents}))
            return results

    default_results = play_against(None)
    assert data_equivalence(play_against(Constant()), default_results, exact=True)
    opponent = Constant(Signature({"tau": parameter}), np.array([parameter.high]))
    assert not data_equivalence(play_against(opponent), default_results, exact=True)
