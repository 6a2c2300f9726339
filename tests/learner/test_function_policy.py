"""Saving, loading and selecting a policy that calls a user's Python function."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest

from tests.support.scripted_simulator import ScriptedSimulator, make_simulator_arena
from turnlink.bridge.errors import TurnlinkError
from turnlink.learner import load_policy, save_policy, to_c
from turnlink.learner.loading.controllers import load_controller
from turnlink.learner.methods.auto import AutoMethod
from turnlink.learner.methods.evolution_strategy import EvolutionStrategyMethod
from turnlink.learner.methods.specialists import SpecialistsMethod
from turnlink.learner.multi_agent.role_training import RoleSpec, train_roles
from turnlink.learner.policies import Constant, user_function
from turnlink.learner.policies.composite import can_combine_policies
from turnlink.learner.policies.mixture import MixturePolicy
from turnlink.learner.policies.roles import RoleBasedPolicy
from turnlink.learner.policies.specialists import SpecialistEnsemblePolicy
from turnlink.learner.rollout.agent_groups import AgentGroup

CONTROLLER_SOURCE = """
from pathlib import Path

import gain_helper

DIRECTORY = Path(__file__).parent
GAIN = gain_helper.GAIN * float((DIRECTORY / "gain.txt").read_text())
with (DIRECTORY / "imports.log").open("a+") as log:
    log.write("imported")


def decide(signal):
    return GAIN * signal


def other(signal):
    return 0
"""


def run_tracking_episode(rng):
    signal = rng.random(2)
    actions = yield {"signal": signal, "rank": np.array([1.0, 0.0])}
    return -np.abs(actions["push"] - signal).mean(), None


def create_arena(budget=100):
    parameters = {"push": {"default": 0, "low": 0, "high": 1}}
    simulator = ScriptedSimulator(run_tracking_episode, 64, agents=["signal", "rank"], parameters=parameters)
    return make_simulator_arena(simulator, budget)


def compute_mean_score(policy):
    return create_arena().play(policy, 20).score.mean()


def write_controller(directory, gain="1"):
    directory.mkdir()
    (directory / "mine.py").write_text(CONTROLLER_SOURCE, encoding="utf-8", newline="\n")
    (directory / "gain_helper.py").write_text("GAIN = 1\n", encoding="utf-8")
    (directory / "gain.txt").write_text(gain, encoding="utf-8")
    return load_controller(f"{directory}/mine.py:decide", create_arena().signature)


@pytest.fixture
def trusted_functions(monkeypatch):
    """The functions named in this test. Clearing it simulates a new process."""
    functions = {}
    sys.modules.pop("gain_helper", None)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(user_function, "_trusted_functions", functions)
    return functions


@pytest.fixture
def controller(tmp_path, trusted_functions):
    """The optimal controller, from project/mine.py, which is also saved as project/policy.json."""
    policy = write_controller(tmp_path / "project")
    save_policy(policy, tmp_path / "project/policy.json")
    return policy


def test_policy_survives_move_and_line_ending_conversion(tmp_path, controller, trusted_functions):
    trusted_functions.clear()
    directory = (tmp_path / "project").rename(tmp_path / "moved")
    (directory / "mine.py").write_text(CONTROLLER_SOURCE, encoding="utf-8", newline="\r\n")
    policy = load_policy(directory / "policy.json", controller=f"{directory}/mine.py:decide")
    assert compute_mean_score(policy) == pytest.approx(0, abs=1e-6)


def test_policy_file_alone_runs_no_code(tmp_path, controller, trusted_functions, monkeypatch):
    trusted_functions.clear()
    monkeypatch.chdir(tmp_path / "project")
    (tmp_path / "project/imports.log").unlink()
    policy = load_policy("policy.json")
    assert policy.lines() == ["The Python function mine.py:decide, which sets push from signal."]
    with pytest.raises(TurnlinkError, match=r"--controller mine\.py:decide"):
        compute_mean_score(policy)
    with pytest.raises(TurnlinkError, match="turnlink extract"):
        to_c(policy)
    assert not (tmp_path / "project/imports.log").exists()


def test_policy_cannot_call_another_function_of_trusted_file(tmp_path, controller):
    path = tmp_path / "project/policy.json"
    path.write_text(path.read_text(encoding="utf-8").replace('"decide"', '"other"'), encoding="utf-8")
    with pytest.raises(TurnlinkError, match=r"--controller mine\.py:other"):
        compute_mean_score(load_policy(path))


@pytest.mark.parametrize("file_name", ["mine.py", "gain_helper.py", "gain.txt"])
def test_changed_controller_is_rejected(tmp_path, controller, file_name):
    with (tmp_path / "project" / file_name).open("a", encoding="utf-8") as file:
        file.write("0\n")
    with pytest.raises(TurnlinkError, match="has changed since the policy was saved"):
        compute_mean_score(load_policy(tmp_path / "project/policy.json"))


def test_edited_module_is_imported_again(tmp_path, controller):
    (tmp_path / "project/gain_helper.py").write_text("GAIN = 0.0\n", encoding="utf-8")
    edited_controller = load_controller(f"{tmp_path}/project/mine.py:decide", controller.signature)
    assert compute_mean_score(edited_controller) == compute_mean_score(Constant())


def test_equal_sources_with_different_data_are_distinguished(tmp_path, controller):
    write_controller(tmp_path / "copy", gain="0")
    assert compute_mean_score(load_policy(tmp_path / "project/policy.json")) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("entries", [{"sha256": None}, {"arguments": {}}])
def test_invalid_reference_is_rejected(tmp_path, controller, entries):
    path = tmp_path / "project/policy.json"
    data = json.loads(path.read_text(encoding="utf-8"))
    data["function"] |= entries
    path.write_text(json.dumps(data), encoding="utf-8")
    with pytest.raises(TurnlinkError, match="exactly the strings file, name and sha256"):
        load_policy(path)


@pytest.mark.parametrize(
    "build_composite",
    [
        lambda policy: MixturePolicy([policy, policy], (0.5, 0.5)),
        lambda policy: RoleBasedPolicy([policy], {"first": ["rank_is_1"]}),
        lambda policy: SpecialistEnsemblePolicy(policy.signature, np.array([[0.0], [1.0]]), np.ones(1), [policy] * 2),
    ],
)
def test_composite_round_trip(tmp_path, controller, build_composite):
    composite = build_composite(controller)
    save_policy(composite, tmp_path / "composite.json")
    assert compute_mean_score(load_policy(tmp_path / "composite.json")) == compute_mean_score(composite)


def test_controller_combines_only_with_policies_of_its_view(tmp_path, controller):
    team_controller = load_controller(f"{tmp_path}/project/mine.py:decide", replace(controller.signature, view="team"))
    assert not can_combine_policies(controller, team_controller)
    assert can_combine_policies(controller, controller)
    assert can_combine_policies(team_controller, Constant())
    assert can_combine_policies(Constant(), team_controller)


def train_one_role(arena):
    roles = {"first": RoleSpec(AgentGroup(("rank_is_1",)), arena.signature)}
    return train_roles(arena, roles, EvolutionStrategyMethod().train)


@pytest.mark.slow
@pytest.mark.parametrize(
    "train_policy",
    [AutoMethod().train, EvolutionStrategyMethod().train, SpecialistsMethod(shared=0).train, train_one_role],
)
def test_optimal_controller_is_the_result(controller, train_policy):
    assert train_policy(replace(create_arena(), start=controller)) is controller
