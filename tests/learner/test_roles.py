"""Roles on one side, each with a separate policy and separate parameters."""

import numpy as np
import pytest

from tests.support.policies import make_random_network
from tests.support.scenarios import are_columns_equal, make_runner, make_scenario_arena, make_schedule
from tests.support.threaded_simulator import make_runner_arena, serve_in_thread
from turnlink.bridge import TurnlinkError
from turnlink.learner import Constant, Signature, load_policy, save_policy
from turnlink.learner.methods.evolution_strategy import EvolutionStrategyMethod
from turnlink.learner.multi_agent.role_training import RoleSpec, train_roles
from turnlink.learner.policies.mixture import MixturePolicy
from turnlink.learner.policies.roles import RoleBasedPolicy
from turnlink.learner.rollout.agent_groups import AgentGroup
from turnlink.learner.rollout.policy_assignment import GroupPolicy
from turnlink.learner.training.arena import build_signature
from turnlink.simulator import load_scenario
from turnlink.workflows import extract, load_study, simulate, train

SMALL_STUDY_SETTINGS = {"turns": 25, "budget": 160, "rule_episodes": 120, "learners": {"adaptive": "strategy"}}
ROLE_SETTINGS = {"roles": {"north": ["r"], "south": {"adapt": ["tau", "enemy_weight"]}}}


SCENARIO_OVERRIDES = {"turns": 40, "squads.south.r": 0.2, "squads.north.tau": 0.4}


def compute_outcomes(scenario, policy, **runner_options):
    return make_runner(scenario, **runner_options).run_episodes(policy, make_schedule(4)).outcomes


def test_saved_role_policy_matches_separate_group_policies(tmp_path):
    scenario = load_scenario("valley", SCENARIO_OVERRIDES)
    north_policy = make_random_network(make_scenario_arena(scenario, 1, ("r",)).signature)
    south_policy = make_random_network(make_scenario_arena(scenario, 1, ("tau",)).signature)
    team = RoleBasedPolicy([north_policy, south_policy], {"a": ["squad_is_north"], "b": ["squad_is_south"]})
    save_policy(team, tmp_path / "roles.json")
    assignment = (
        GroupPolicy(AgentGroup(("squad_is_north",)), north_policy),
        GroupPolicy(AgentGroup(("squad_is_south",)).complement, Constant()),
    )
    expected = compute_outcomes(scenario, south_policy, assignment=assignment)
    assert are_columns_equal(compute_outcomes(scenario, load_policy(tmp_path / "roles.json")), expected)


def test_role_sets_only_its_parameters_and_others_keep_scenario_values():
    scenario = load_scenario("valley", SCENARIO_OVERRIDES)
    signature = Signature(make_scenario_arena(scenario, 1, ("r",)).signature.outputs)
    team = RoleBasedPolicy([Constant(signature, np.array([0.9]))], {"a": ["squad_is_north"]})
    expected = compute_outcomes(load_scenario("valley", SCENARIO_OVERRIDES | {"squads.north.r": 0.9}), Constant())
    assert are_columns_equal(compute_outcomes(scenario, team), expected)


def test_roles_learn_opposite_policies_within_budget():
    played_seeds = []

    def play_episode(episode):
        played_seeds.append(episode.seed)
        signal = episode.seed // 4 % 2
        pushes = episode.decide(kind=["hawk", "dove"], signal=signal)["push"]
        return -abs(pushes[0] - signal) - abs(pushes[1] - (1 - signal))

    with serve_in_thread(play_episode, agents=["signal"], categories={"kind": ["hawk", "dove"]}) as runner:
        description = runner.coupling.description
        signature = Signature(build_signature(description, ("push",), None).outputs, "features", ("signal",))
        roles = {
            name: RoleSpec(AgentGroup.from_column_values(description, "kind", [name]), signature)
            for name in ("hawk", "dove")
        }
        arena = make_runner_arena(runner, 1600)
        team = train_roles(arena, roles, EvolutionStrategyMethod().train)
        assert len(played_seeds) <= 1600
        assert len(played_seeds) == arena.history.consumed_episode_count
        # The inputs do not identify the role, so a shared policy scores -1.
        assert runner.run_episodes(team, make_schedule(40)).outcomes["score"].mean() > -0.2


@pytest.mark.slow
def test_study_trains_roles_and_extracts_one_rule_list(tmp_path):
    study = load_study("valley", SMALL_STUDY_SETTINGS | ROLE_SETTINGS)
    teams = {learner_name: train(study, learner_name) for learner_name in ("fixed", "adaptive")}
    for team in teams.values():
        assert [list(policy.signature.outputs) for policy in team.policies] == [["r"], ["tau", "enemy_weight"]]
    extraction = extract(study, teams["adaptive"])
    assert "IF squad_is_north == 1" in extraction.text
    assert "tau = usual.tau" in extraction.text.replace("`", "")
    (tmp_path / "rules.txt").write_text(extraction.text)
    expected = simulate("valley", 3, policy=extraction.policy, overrides={"turns": 25})
    actual = simulate("valley", 3, policy=load_policy(tmp_path / "rules.txt"), overrides={"turns": 25})
    assert are_columns_equal(actual, expected)


@pytest.mark.parametrize(
    ("settings", "error_pattern"),
    [
        ({"roles": {"nroth": None}}, "unknown squad 'nroth'"),
        ({"roles": {"north": ["speed"]}}, "roles.north: adapt: .* no parameter 'speed'"),
        ({"roles": {"north": None, "all": {"who": {"squad": ["north", "south"]}}}}, "north is assigned to two roles"),
        ({"roles": {"north": None}, "learning": ["south"]}, "north is not listed in `learning`"),
        ({"roles": {"medics": {"who": {"kind": "medic"}}}}, "has no column 'kind'"),
    ],
)
def test_load_study_rejects_invalid_roles(settings, error_pattern):
    with pytest.raises(TurnlinkError, match=error_pattern):
        load_study("valley", settings)


def test_mixture_combines_constant_roles_with_roles_that_read_a_view():
    signature = build_signature(make_runner(load_scenario("assault")).description, ("r",), "agent")
    teams = [
        RoleBasedPolicy([policy], {"movers": ("squad=movers",)})
        for policy in (Constant(Signature(signature.outputs)), make_random_network(signature))
    ]
    assert MixturePolicy(teams, np.array([0.5, 0.5])).signature.view == "agent"
