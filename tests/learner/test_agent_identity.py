"""Results do not depend on agent ids, on whether agents alternate turns, or on when they first appear."""

import tracemalloc
import uuid

import numpy as np
import pytest

from tests.support.scenarios import make_schedule
from tests.support.threaded_simulator import PUSH_PARAMETERS, serve_in_thread
from turnlink.bridge import Description, Parameter, State, TurnlinkError
from turnlink.learner import Constant, RuleList, Signature
from turnlink.learner.policies import Condition, Rule
from turnlink.learner.policies.open_loop import CyclicPolicy, RandomPolicy
from turnlink.learner.policies.specialists import SpecialistEnsemblePolicy
from turnlink.learner.rollout.agent_id_map import AgentIdMap

OUTPUTS = {"push": Parameter(**PUSH_PARAMETERS["push"])}
COUNTER_POLICY = CyclicPolicy(Signature(OUTPUTS), np.arange(8).reshape(1, 8, 1) / 8)
"""A policy that outputs the number of the agent's earlier decisions, divided by 8."""
ID_SCHEMES = {
    "sparse": lambda n: 1000 * n + 7,
    "negative": lambda n: -n,
    "descending": lambda n: 99 - n,
    "beyond float32": lambda n: 2**24 + n,
    "beyond float64": lambda n: 2**62 + n,
    "beyond int64": lambda n: 2**100 + n,
    "uuids": lambda n: uuid.UUID(int=2**120 + n),
    "strings": lambda n: f"0.1{'0' * n}",
}


def collect_agent_values(ids_by_turn, policy, decide_every=1, **description):
    """Run one episode with the agents `ids_by_turn`, and return the `push` value of each agent on each turn."""
    values_by_turn = []

    def run_episode(episode):
        values_by_turn.extend(episode.decide(id=ids, x=1)["push"].tolist() for ids in ids_by_turn)
        return 0

    with serve_in_thread(run_episode, decide_every, agents=["id", "x"], **description) as runner:
        runner.run_episodes(policy, make_schedule(1))
    return values_by_turn


@pytest.mark.parametrize("scheme", ID_SCHEMES)
def test_random_draws_and_memory_are_independent_of_agent_ids(scheme):
    ids_by_turn = [[0, 1, 2], [2, 0], [3, 1, 2], [], [4, 0, 3]]
    mapped_ids = [list(map(ID_SCHEMES[scheme], ids)) for ids in ids_by_turn]
    random_policy = RandomPolicy(Signature(OUTPUTS))
    assert collect_agent_values(mapped_ids, random_policy) == collect_agent_values(ids_by_turn, random_policy)
    decision_counts = [[8 * value for value in row] for row in collect_agent_values(mapped_ids, COUNTER_POLICY)]
    assert decision_counts == [[0, 0, 0], [1, 1], [0, 1, 2], [], [0, 2, 1]]


def test_large_ids_are_recorded_as_indices_in_bounded_memory():
    def run_episode(episode):
        for _ in range(3):
            episode.decide(id=np.array([2**24 + 1, 2**24 + 2, 2**63 - 1]), x=[1, 2, 3])
        return 0

    with serve_in_thread(run_episode, agents=["id", "x"]) as runner:
        runner.run_episodes(COUNTER_POLICY, make_schedule(1), "decisions")
        tracemalloc.start()
        turns = runner.run_episodes(COUNTER_POLICY, make_schedule(2), "decisions").turns
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert turns.agent.tolist() == [0, 1, 2] * 6
    assert peak_bytes < 5e6


def test_decision_interval_is_counted_per_agent():
    simultaneous_values = collect_agent_values([[5, 6]] * 4, COUNTER_POLICY, decide_every=2)
    assert simultaneous_values == [[0, 0], [0, 0], [0.125, 0.125], [0.125, 0.125]]
    alternating_values = collect_agent_values([[5], [6]] * 4, COUNTER_POLICY, decide_every=2)
    assert np.reshape(alternating_values, (4, 2)).tolist() == simultaneous_values
    staggered_values = collect_agent_values([[5], [5, 6], [5, 6], [5, 6]], COUNTER_POLICY, decide_every=2)
    assert staggered_values == [[0], [0, 0], [0.125, 0], [0.125, 0.125]]


def test_reappearing_id_is_the_same_agent_unless_ids_are_reused():
    ids_by_turn = [[0, 1], [0], [0, 1], [0, 1]]
    assert [row[-1] for row in collect_agent_values(ids_by_turn, COUNTER_POLICY)[2:]] == [0.125, 0.25]
    new_agent_values = collect_agent_values([[0, 1], [0], [0, 2], [0, 2]], COUNTER_POLICY)
    assert collect_agent_values(ids_by_turn, COUNTER_POLICY, reuses_ids=True) == new_agent_values


def test_duplicate_ids_raise_an_error():
    with pytest.raises(TurnlinkError, match="rows 0 and 2 of an episode have the same id, 7"):
        collect_agent_values([[7, 8], [7, 8, 7]], Constant())


def test_late_agent_uses_the_specialist_selected_for_its_episode():
    signature = Signature(OUTPUTS, "features", ("x",))
    constants = [Constant(Signature(OUTPUTS), np.array([value])) for value in (0.0, 1.0)]
    policy = SpecialistEnsemblePolicy(signature, np.array([[0.0], [9.0]]), np.ones(1), constants)

    def run_episode(episode):
        episode.decide(id=[0], x=9 * episode.seed)
        return episode.decide(id=[1], x=9 - 9 * episode.seed)["push"]

    with serve_in_thread(run_episode, agents=["id", "x"]) as runner:
        assert runner.run_episodes(policy, make_schedule(2)).outcomes["score"].tolist() == [0, 1]


def test_world_id_column_identifies_the_acting_agent():
    signature = Signature(OUTPUTS, "features", ("previous_x",))
    policy = RuleList(signature, [[Rule((Condition.on("previous_x", ">", 0),), (1,)), Rule((), (0,))]])

    def run_episode(episode):
        return sum(
            episode.decide(id=name, x=[name == "ann"])["push"][0] * (name == "ann") for name in ["ann", "bo"] * 3
        )

    with serve_in_thread(run_episode, world=["id"], agents=["x"]) as runner:
        assert runner.run_episodes(policy, make_schedule(1)).outcomes["score"].tolist() == [3]


@pytest.mark.parametrize("reuses_ids", [False, True])
def test_agent_id_map_matches_a_dictionary_per_episode(reuses_ids):
    description = {"agents": ["id"], "parameters": PUSH_PARAMETERS, "outcomes": ["score"], "reuses_ids": reuses_ids}
    id_map = AgentIdMap(Description.from_dict(description), 6)
    rng = np.random.default_rng(0)
    episodes = np.arange(6, dtype=np.int32)
    reference_maps = [{} for _ in range(6)]
    agent_counts = [0] * 6
    id_map.begin_episodes(episodes)
    for turn in range(300):
        if turn % 7 == 0:
            restarted_episodes = rng.integers(6, size=1, dtype=np.int32)
            id_map.begin_episodes(restarted_episodes)
            reference_maps[restarted_episodes[0]] = {}
            agent_counts[restarted_episodes[0]] = 0
        running_episodes = rng.permutation(episodes)[: rng.integers(1, 7)]
        ids_by_episode = [
            np.sort(rng.choice(4 + turn, rng.integers(5), replace=False)) * (1, -3e9)[episode % 2]
            for episode in running_episodes
        ]
        expected = []
        for episode, ids in zip(running_episodes, ids_by_episode, strict=True):
            reference_map = reference_maps[episode]
            for agent_id in ids:
                if agent_id not in reference_map:
                    reference_map[agent_id] = agent_counts[episode]
                    agent_counts[episode] += 1
                expected.append(reference_map[agent_id])
            if reuses_ids:
                reference_maps[episode] = {agent_id: reference_map[agent_id] for agent_id in ids}
        squad_sizes = np.array(list(map(len, ids_by_episode)), np.int32)
        empty_table = np.empty((0, len(running_episodes)))
        agents = np.concatenate(ids_by_episode)[None] * 1.0
        state = State(running_episodes, np.ones_like(running_episodes), squad_sizes, empty_table, empty_table, agents)
        assert id_map.remap_ids(state).agents[0].tolist() == expected
