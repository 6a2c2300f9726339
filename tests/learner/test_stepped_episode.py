"""Tests of `SteppedEpisode`, the step-level access of training methods."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.integration.test_docs import read_code_blocks
from tests.support.paths import ROOT
from tests.support.policies import make_random_network
from tests.support.processes import TOY_COMMAND
from tests.support.scenarios import make_schedule
from tests.support.scripted_simulator import ScriptedSimulator, make_simulator_arena
from tests.support.threaded_simulator import make_runner_arena
from turnlink.bridge import LaunchConfig, PeerError, SimulatorServer, TurnlinkError
from turnlink.learner import Constant, SteppedEpisode, Turns
from turnlink.learner.rollout.agent_groups import AgentGroup
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.rollout.failure_handler import FailureHandler
from turnlink.learner.rollout.policy_assignment import GroupPolicy
from turnlink.learner.trajectories.checkpoint import Checkpoint


def run_crowd_episode(rng):
    """Run agents of two kinds that come and go, whose `stock` follows their parameters and whose choices are masked."""
    stock = np.zeros(6)
    weather = rng.random()
    for turn in range(9):
        ids = np.flatnonzero(rng.random(6) < (0.7 if turn != 4 else 0))
        allowed = (rng.random((3, len(ids))) < 0.6) | (np.arange(3) == 0)[:, None]
        columns = {"id": ids + 10, "kind": ids % 2, "stock": stock[ids], "weather": [weather]}
        columns |= {f"allowed_{index}": row for index, row in enumerate(allowed)}
        if turn == 8:
            return stock.sum(), columns
        parameters = yield columns
        if len(ids):
            stock[ids] += parameters["push"] * parameters["gear"]
        weather += stock.sum() / 50


def make_crowd_arena(budget=3, reward="stock - previous_stock"):
    parameters = {"push": {"default": 0.5, "low": 0, "high": 1}, "gear": {"choices": [1, 2, 5]}}
    columns = {"agents": ["id", "kind", "stock"], "world": ["weather"], "masks": {"gear": "allowed"}}
    return make_simulator_arena(
        ScriptedSimulator(run_crowd_episode, parameters=parameters, **columns), budget, 0, reward
    )


def step_with_policy(arena, policy):
    """Step one episode with `policy`. Return it, the sorted observations, and each agent's sum of rewards."""
    observations = []
    returns = np.zeros(6)
    with SteppedEpisode(arena) as episode:
        while not episode.is_ended:
            observations += episode.observations.tolist()
            rows = np.arange(len(episode.agents), dtype=np.int32)
            inputs = episode.observations.T
            turns = Turns(rows, rows, rows, inputs, inputs, rows, allowed=episode.allowed.T)
            episode.step(turns.query_policy(policy).outputs.T)
            returns[: len(episode.rewards)] += episode.rewards
    return episode, sorted(observations), returns


@pytest.mark.parametrize("has_opponent", [False, True])
@pytest.mark.parametrize("decide_every", [1, 3])
@pytest.mark.parametrize("reward", ["stock - previous_stock", "weather"])
def test_stepping_matches_recorded_play(reward, decide_every, has_opponent):
    arenas = [make_crowd_arena(reward=reward) for _ in range(2)]
    signature = arenas[0].signature.add_history(2)
    policy = make_random_network(signature)
    for arena in arenas:
        arena.runner.decide_every = decide_every
        if has_opponent:
            opponent = make_random_network(arena.signature, seed=1)
            arena.runner.assignment = (GroupPolicy(AgentGroup(("kind_is_1",)), opponent),)
    for _ in range(3):
        expected = arenas[0].play(policy, 1, record=True)
        episode, observations, returns = step_with_policy(replace(arenas[1], signature=signature), policy)
        assert episode.score == expected.score[0]
        assert observations == sorted(expected.turns.inputs.T.tolist())
        expected_returns = np.bincount(expected.turns.agent, np.nan_to_num(expected.turns.reward))
        np.testing.assert_allclose(np.sort(returns[returns != 0]), np.sort(expected_returns[expected_returns != 0]))


def step_with_constant(arena, push=0.25):
    """Step one episode. Return its observations and rewards as lists, and its score."""
    steps = []
    with SteppedEpisode(arena) as episode:
        while not episode.is_ended:
            values = np.tile(arena.signature.defaults, (len(episode.agents), 1))
            values[:, 0] = push if len(steps) >= 2 else 0.25
            episode.step(values)
            steps.append((episode.observations.tolist(), episode.rewards.tolist()))
    return steps, episode.score


def test_score_is_the_only_reward_if_none_is_defined():
    steps, score = step_with_constant(make_crowd_arena(reward=None))
    assert not any(reward for _, rewards in steps[:-1] for reward in rewards)
    assert steps[-1][1] == [score] * 6


def test_episodes_are_deducted_from_the_budget_even_if_left_early():
    arena = make_crowd_arena(budget=2)
    with SteppedEpisode(arena), pytest.raises(TurnlinkError, match="while a `SteppedEpisode` is running"):
        arena.runner.run_episodes(Constant(), make_schedule(1))
    step_with_constant(arena)
    with pytest.raises(TurnlinkError, match=r"`arena\.remaining` is 0"):
        SteppedEpisode(arena)


def test_invalid_values_are_rejected():
    with SteppedEpisode(make_crowd_arena()) as episode:
        with pytest.raises(TurnlinkError, match="expected values of shape"):
            episode.step([0.5, 1])
        with pytest.raises(ValueError, match="push must be from 0 to 1, not nan"):
            episode.step([[np.nan, 1]] * len(episode.agents))


def test_resumed_run_simulates_only_from_the_first_episode_that_differs(tmp_path):
    def run_with_checkpoint(pushes):
        arena = make_crowd_arena()
        restored_flags = []
        arena.runner.on_progress = lambda _, is_restored: restored_flags.append(is_restored)
        with closing(Checkpoint(tmp_path / "checkpoint", "")) as arena.runner.checkpoint:
            results = [step_with_constant(arena, push) for push in pushes]
        fresh_arena = make_crowd_arena()
        assert results == [step_with_constant(fresh_arena, push) for push in pushes]
        return restored_flags

    assert run_with_checkpoint([0.1, 0.2]) == [False, False]
    assert run_with_checkpoint([0.1, 0.9, 0.3]) == [True, False, False]
    assert run_with_checkpoint([0.1, 0.9, 0.3]) == [True, True, True]


def run_matching_episode(rng):
    """Reward each of two agents for choosing the sign of its `signal`."""
    hits = np.zeros(2)
    score = 0
    for _ in range(5):
        signal = rng.choice([-1, 1], 2)
        hits = (yield {"signal": signal, "hit": hits})["push"] == signal
        score += hits.sum() / 10
    return score, {"signal": signal, "hit": hits}


def test_documented_method_learns():
    namespace = {}
    exec(read_code_blocks(ROOT / "docs/environments.md", "python")[-1], namespace)
    description = {"agents": ["signal", "hit"], "parameters": {"push": {"choices": [-1, 1]}}}
    simulator = ScriptedSimulator(run_matching_episode, **description)
    policy = namespace["Sarsa"]().train(make_simulator_arena(simulator, 100, reward="hit"))
    assert make_simulator_arena(simulator, 20).play(policy, 20).score.min() == pytest.approx(1)


def step_toy_simulator(episode_count, *faults, fallback_outcomes=None):
    with SimulatorServer(launch_config=LaunchConfig([*TOY_COMMAND, *faults]), deadline=120) as server:
        runner = EpisodeRunner(server, failure_handler=FailureHandler(fallback_outcomes))
        arena = make_runner_arena(runner, episode_count)
        return [step_with_constant(arena) for _ in range(episode_count)], runner.failure_handler


@pytest.mark.slow
@pytest.mark.faulty
def test_transient_crash_does_not_change_the_steps(tmp_path):
    results, failure_handler = step_toy_simulator(10, f"transient-crashes={tmp_path}")
    assert failure_handler.retried_count > 0
    assert results == step_toy_simulator(10)[0]


@pytest.mark.slow
@pytest.mark.faulty
def test_crash_is_a_failure_if_it_recurs_or_the_episode_cannot_be_repeated():
    with pytest.raises(PeerError, match="failed 3 times"):
        step_toy_simulator(1, "crash")
    results, failure_handler = step_toy_simulator(1, "crash", "ignores-seed", fallback_outcomes={"score": -7})
    assert results[0][1] == -7
    assert failure_handler.failed_count == 1
