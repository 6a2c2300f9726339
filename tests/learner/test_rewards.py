"""Attribution of rewards to recorded decisions, and subsampling of long episodes."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.support.scenarios import make_runner, make_schedule
from tests.support.scripted_simulator import ScriptedSimulator
from turnlink.bridge import InProcess, TurnlinkError
from turnlink.learner import Constant, Signature
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.trajectories import recorder
from turnlink.learner.trajectories.checkpoint import Checkpoint
from turnlink.learner.trajectories.reward_function import parse_reward_expression

NAN = np.nan
PARAMETERS = {"push": {"default": 0, "low": 0, "high": 1}}


def make_simulator(agents_by_turn, sends_final_state=True, to_ids=lambda numbers: numbers, capacity=64):
    """Return a simulator whose state on turn t has the agents numbered `agents_by_turn[t]`.

    Agent k has `pay` = k * 10**(t % 5), and the world has `pool` = 2**(t % 5).
    """

    def build_columns(turn):
        numbers = np.array(agents_by_turn[turn], float)
        return {"id": to_ids(numbers), "number": numbers, "pay": 10.0 ** (turn % 5) * numbers, "pool": 2 ** (turn % 5)}

    def run_episode(rng):
        final_turn = len(agents_by_turn) - 1
        for turn in range(final_turn):
            yield build_columns(turn)
        return 0, build_columns(final_turn) if sends_final_state else None

    return ScriptedSimulator(
        run_episode, capacity, agents=["id", "number", "pay"], world=["pool"], parameters=PARAMETERS
    )


def record_turns(simulator, reward, episode_count=1, **options):
    policy = Constant(Signature(simulator.description.parameters, "features", ("number",)))
    runner = EpisodeRunner(InProcess(simulator), reward=reward, **options)
    return runner.run_episodes(policy, make_schedule(episode_count), "decisions").turns


def get_agent_rewards(turns, agent_number):
    return turns.reward[turns.inputs[0] == agent_number].tolist()


@pytest.mark.parametrize(
    ("reward", "sends_final_state", "expected_by_agent"),
    [
        ("pay", True, [[10, 100, 1000], [20, NAN], [3000]]),
        ("pay", False, [[10, 100, NAN], [20, NAN], [NAN]]),
        ("pool", True, [[2, 4, 8], [2, 12], [8]]),
        ("pool", False, [[2, 4, NAN], [2, 4], [NAN]]),
        ("pay - previous_pay", True, [[9, 90, 900], [18, NAN], [2700]]),
        ("pool - previous_pool", True, [[1, 2, 4], [1, 6], [4]]),
        ("previous_previous_pool", True, [[1, 1, 2], [1, 3], [2]]),
        ("pay - pool", True, [[8, 96, 992], [18, NAN], [2992]]),
        ("1 / (pool - 4)", True, [[-0.5, np.inf, 0.25], [-0.5, np.inf], [0.25]]),
        (None, True, [[NAN] * 3, [NAN] * 2, [NAN]]),
    ],
)
def test_decision_receives_the_reward_of_the_next_state(reward, sends_final_state, expected_by_agent):
    turns = record_turns(make_simulator([[1, 2], [2, 1], [3, 1], [1, 3]], sends_final_state), reward)
    np.testing.assert_equal([get_agent_rewards(turns, number) for number in (1, 2, 3)], expected_by_agent)
    assert turns.successors().tolist() == [3, 2, -1, 5, -1, -1]
    assert turns.left.tolist() == [2, 2, 1, 1, 0, 0]


def test_rewards_are_summed_until_the_agents_next_decision():
    assert get_agent_rewards(record_turns(make_simulator([[1]] * 5), "pay", decide_every=2), 1) == [110, 11000]
    alternating_turns = record_turns(make_simulator([[1], [2], [1], [2], [1, 2]]), "pool")
    assert alternating_turns.reward.tolist() == [6, 12, 24, 16]
    assert alternating_turns.wait.tolist() == [2, 2, 0, 0]


def test_rewards_between_decisions_are_recorded_when_the_simulator_holds_parameters():
    runner = make_runner("assault", decide_every=4, reward="turn > 0")
    policy = Constant(Signature({}, "agent", ()))
    turns = runner.run_episodes(policy, make_schedule(3), "decisions").turns
    assert set(turns.reward[turns.wait > 0]) == {4}
    assert np.array_equal(
        runner.run_episodes(policy, make_schedule(3)).outcomes["score"],
        runner.run_episodes(policy, make_schedule(3), "decisions").outcomes["score"],
    )


def test_study_reward_overrides_the_simulator_reward():
    simulator = make_simulator([[1], [1]])
    simulator.description = replace(simulator.description, reward="pay")
    assert record_turns(simulator, None).reward.tolist() == [10]
    assert record_turns(simulator, "pool").reward.tolist() == [2]


@pytest.mark.parametrize(("text", "message"), [("-pya", "no column 'pya'.*pay"), ("3", "is constant")])
def test_reward_expression_must_read_known_columns(text, message):
    with pytest.raises(TurnlinkError, match=message):
        parse_reward_expression(text, make_simulator([]).description)


def test_decision_sample_is_bounded_and_independent_of_ids_batching_and_restarts(monkeypatch, tmp_path):
    monkeypatch.setattr(recorder, "MAX_DECISION_BYTES", 150_000)
    agents_by_turn = [[1, 2, *range(3 + turn // 10, 9 + turn // 10)] for turn in range(700)]
    turns = record_turns(make_simulator(agents_by_turn), "pay", 2)
    renumbered_simulator = make_simulator(agents_by_turn, to_ids=lambda numbers: 9001 - 6 * numbers, capacity=1)
    variants = [record_turns(renumbered_simulator, "pay", 2)]
    for _ in range(2):  # the second run restores the episodes of the first
        with closing(Checkpoint(tmp_path / "log", "")) as checkpoint:
            variants.append(record_turns(make_simulator(agents_by_turn), "pay", 2, checkpoint=checkpoint))
    for variant in variants:
        np.testing.assert_equal(variant._replace(agent=None), turns._replace(agent=None))
    assert 2000 < turns.row_count < 2700
    assert np.mean(turns.successors() >= 0) > 0.95
    assert (np.histogram(turns.turn, 4, (0, 700))[0] > 200).all()
    has_successor = turns.wait > 0
    expected_rewards = 10.0 ** ((turns.turn + 1) % 5) * turns.inputs[0]
    assert np.array_equal(turns.reward[has_successor], expected_rewards[has_successor])
