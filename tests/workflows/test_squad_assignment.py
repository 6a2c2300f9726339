"""A policy's decision interval and squads are recorded in training, and applied wherever the policy runs."""

import json

import numpy as np
import pytest

from tests.support.policies import make_random_network
from tests.support.scenarios import are_columns_equal, make_runner, make_scenario_arena, make_schedule
from tests.support.threaded_simulator import PUSH_PARAMETERS, serve_in_thread
from turnlink.bridge import Parameter, TurnlinkError
from turnlink.learner import Constant, Recording, Signature, load_policy, save_policy
from turnlink.learner.policies.open_loop import CyclicPolicy
from turnlink.learner.rollout.agent_groups import AgentGroup
from turnlink.learner.rollout.policy_assignment import GroupPolicy
from turnlink.simulator import load_scenario
from turnlink.workflows import load_study, playback, simulate
from turnlink.workflows.execution.squad_assignment import (
    adapt_study_to_policy,
    attach_training_metadata,
    check_agents_controlled,
)

BASE_POLICY = make_random_network(make_scenario_arena("assault", 1).signature)
BLUE, RED = load_scenario("assault").build_description().squad_names
RED_POLICY = BASE_POLICY.copy_with_training_metadata(3, (RED,), 1)
RED_ONLY = {f"squads.{BLUE}.controlled": False, f"squads.{RED}.controlled": True}
COUNTING_POLICY = CyclicPolicy(
    Signature({"push": Parameter(**PUSH_PARAMETERS["push"])}), np.arange(8).reshape(1, 8, 1) / 8
)


def test_training_metadata_is_attached_and_saved(tmp_path):
    study = load_study("assault", {"learning": [RED], "decide_every": 3})
    path = tmp_path / "policy.json"
    save_policy(attach_training_metadata(BASE_POLICY, study, make_runner("assault")), path)
    assert json.loads(path.read_text()).items() >= {"decide_every": 3, "squads": [RED], "team": 1}.items()
    assert repr(load_policy(path).signature) == repr(RED_POLICY.signature)
    assert attach_training_metadata(BASE_POLICY, load_study("assault"), make_runner("assault")).signature.squads == (
        BLUE,
    )


def test_simulate_uses_the_policy_metadata_unless_overridden():
    expected = simulate("assault", 20, policy=BASE_POLICY, overrides=RED_ONLY, decide_every=3)
    assert are_columns_equal(simulate("assault", 20, policy=RED_POLICY), expected)
    assert are_columns_equal(
        simulate("assault", 20, policy=BASE_POLICY.copy_with_training_metadata(3, ("of another scenario",), 1)),
        expected,
    )
    every_turn_table = simulate("assault", 20, policy=RED_POLICY, decide_every=1)
    assert are_columns_equal(every_turn_table, simulate("assault", 20, policy=BASE_POLICY, overrides=RED_ONLY))
    assert not are_columns_equal(every_turn_table, expected)


def test_policy_for_red_is_rejected_for_blue():
    with pytest.raises(TurnlinkError, match=f"trained for the squads {RED}, but .* the squad {BLUE}"):
        make_runner("assault").run_episodes(RED_POLICY, make_schedule(1))


def test_study_is_adapted_to_the_policy_but_keeps_an_explicit_decide_every():
    adapted_study = adapt_study_to_policy(load_study("assault"), RED_POLICY.signature)
    assert adapted_study.decide_every == 3
    assert adapted_study.scenario == load_study("assault", {"learning": [RED]}).scenario
    assert adapt_study_to_policy(load_study("assault", {"decide_every": 1}), RED_POLICY.signature).decide_every == 1
    with pytest.raises(TurnlinkError, match="`playing` assigns it another policy"):
        adapt_study_to_policy(
            load_study("assault").model_copy(update={"playing": {RED: "other.json"}}), RED_POLICY.signature
        )


def test_playback_uses_the_squads_and_decision_interval_of_the_policy(tmp_path):
    recording = Recording.from_rollout(make_runner("assault"), BASE_POLICY, make_schedule(2))
    recording.save(tmp_path / "run.npz")
    table = playback(tmp_path / "run.npz", RED_POLICY)
    assert set(table["decision_turn"] % 3) == {0}
    assert set(table["agent"]).isdisjoint(recording.turns.agent)


def serve_two_squads(decisions):
    def play_episode(episode):
        decisions[:] = [(8 * episode.decide(squad=[4, 7], controlled=1)["push"]).tolist() for _ in range(4)]
        return 0

    return serve_in_thread(play_episode, agents=["squad", "controlled"])


def test_assigned_policy_keeps_its_decision_interval_and_metadata_holds_squad_numbers():
    with serve_two_squads(decisions := []) as runner:
        runner.assignment = (
            GroupPolicy(AgentGroup(("squad_is_7",)), COUNTING_POLICY.copy_with_training_metadata(2, (7,))),
        )
        runner.run_episodes(COUNTING_POLICY, make_schedule(1))
        assert decisions == [[0, 0], [1, 0], [2, 1], [3, 1]]
        study = load_study("assault").model_copy(update={"scenario": None})
        trained_policy = attach_training_metadata(COUNTING_POLICY, study, runner)
        assert trained_policy.signature.squads == (4,)
    with pytest.raises(TurnlinkError, match="the squad 7"), serve_two_squads([]) as runner:
        runner.run_episodes(trained_policy, make_schedule(1))


def test_mixed_decision_intervals_give_the_same_outcomes_with_and_without_recording():
    scenario = load_scenario("assault", {f"squads.{RED}.controlled": True})
    red_agents = AgentGroup((f"squad_is_{RED}",))

    def run_episodes(red_interval, record):
        assignment = (GroupPolicy(red_agents, BASE_POLICY.copy_with_training_metadata(red_interval, None)),)
        runner = make_runner(scenario, decide_every=4, assignment=assignment)
        return runner.run_episodes(BASE_POLICY, make_schedule(9), record).outcomes

    recorded_outcomes = run_episodes(6, "everything")
    assert are_columns_equal(run_episodes(6, False), recorded_outcomes)
    assert not are_columns_equal(run_episodes(4, False), recorded_outcomes)


def test_check_agents_controlled_raises_until_an_agent_is_controlled():
    def play_episode(episode):
        return len(episode.decide(controlled=[episode.seed == 3])["push"])

    with serve_in_thread(play_episode, agents=["controlled"]) as runner:
        runner.run_episodes(Constant(), make_schedule(3))
        with pytest.raises(TurnlinkError, match="reported no controlled agent"):
            check_agents_controlled(runner)
        runner.run_episodes(Constant(), make_schedule(5))
        check_agents_controlled(runner)
