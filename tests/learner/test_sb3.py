"""Tests of the method `sb3`, against the real Stable-Baselines3."""

import csv
import json
import os
from contextlib import closing
from importlib.util import find_spec

import numpy as np
import pytest

from tests.support.examples import build_example
from tests.support.policies import query_policy
from tests.support.processes import run_turnlink, write_toy_study
from tests.support.scripted_simulator import ScriptedSimulator, make_simulator_arena
from turnlink.bridge import TurnlinkError
from turnlink.learner import load_policy, save_policy
from turnlink.learner.methods.sb3 import Sb3Method
from turnlink.learner.policies.serialization import serialize_policy
from turnlink.learner.rollout.action_codec import ActionCodec
from turnlink.learner.trajectories.checkpoint import Checkpoint
from turnlink.workflows import load_study, train

pytestmark = [
    pytest.mark.skipif(
        find_spec("stable_baselines3") is None and not os.environ.get("TURNLINK_REQUIRE_SB3"),
        reason="needs the extra sb3",
    ),
    pytest.mark.slow,
    pytest.mark.xdist_group("sb3"),  # importing PyTorch takes seconds
]

RANGES = {"push": {"default": 0, "low": -1, "high": 3}, "heat": {"default": 1, "low": 0.01, "high": 1, "scale": "log"}}
CHOICE = {"push": {"choices": [2, 0, 1]}}
CHOICES = CHOICE | {"gear": {"choices": [4, 7]}}
SMALL_NETWORK = {"learning_rate": 0.01, "gamma": 0.5, "batch_size": 32, "policy_kwargs": {"net_arch": [24, 16]}}
PPO_OPTIONS = SMALL_NETWORK | {"n_steps": 64, "n_epochs": 4}
OFF_POLICY_OPTIONS = SMALL_NETWORK | {"buffer_size": 1000, "learning_starts": 40}
DQN_OPTIONS = OFF_POLICY_OPTIONS | {"train_freq": 1, "target_update_interval": 20, "exploration_fraction": 0.5}
CASES = {
    "PPO": ("PPO", RANGES, PPO_OPTIONS),
    "PPO-choices": ("PPO", CHOICES, PPO_OPTIONS | {"policy_kwargs": {"activation_fn": "ReLU"}}),
    "SAC": ("SAC", RANGES, OFF_POLICY_OPTIONS),
    "TD3": ("TD3", RANGES, OFF_POLICY_OPTIONS | {"learning_rate": 0.003, "action_noise": 0.4}),
    "DQN": ("DQN", CHOICE, DQN_OPTIONS),
}


def run_tracking_episode(rng):
    """Run agents that leave one by one, and should set `push` to a target that `signal` shows in large units."""
    errors = np.zeros(4)
    total_error = 0
    for agent_count in (4, 4, 3, 2):
        targets = 2.0 * rng.integers(2, size=4)
        columns = {"signal": 1000 + 50 * targets, "constant": np.full(4, 3), "error": errors}
        columns["controlled"] = np.arange(4) < agent_count
        errors = np.zeros(4)
        errors[:agent_count] = np.abs((yield columns)["push"] - targets[:agent_count])
        total_error += errors.sum()
    return -total_error / 13, columns | {"error": errors}


def make_tracking_arena(parameters, budget):
    columns = ["signal", "constant", "error", "controlled"]
    simulator = ScriptedSimulator(run_tracking_episode, parameters=parameters, agents=columns)
    return make_simulator_arena(simulator, budget, reward="-error")


@pytest.mark.parametrize(("algorithm", "parameters", "options"), CASES.values(), ids=CASES)
def test_policy_file_learns_and_decides_as_the_model(algorithm, parameters, options, tmp_path, monkeypatch):
    from turnlink.learner.stable_baselines import trainers

    snapshots = []
    convert_model = trainers.convert_model
    monkeypatch.setattr(trainers, "convert_model", lambda *args: snapshots.append(args[0]) or convert_model(*args))
    arena = make_tracking_arena(parameters, 60)
    save_policy(Sb3Method(algorithm, options).train(arena), tmp_path / "policy.json")
    assert arena.remaining == 0
    policy = load_policy(tmp_path / "policy.json")
    model = snapshots[-1]
    # Inputs far outside the training range also reach the bounds of the outputs.
    observations = np.random.default_rng(0).normal(policy.scaling.center, 4 * policy.scaling.scale, (500, 3))
    observations = observations.astype(np.float32)
    actions, _ = model.predict(model.get_vec_normalize_env().normalize_obs(observations), deterministic=True)
    expected_values = ActionCodec(policy.signature).decode_actions(actions, (500,))
    assert len(np.unique(expected_values[:, 0])) > 1
    np.testing.assert_allclose(query_policy(policy, observations.T).outputs.T, expected_values, atol=1e-4)
    # No constant has a mean error below 1.
    assert make_tracking_arena(parameters, 50).play(policy, 50).score.mean() > -0.5


def run_delayed_episode(rng):
    """Pay 1 on every turn for `push` = 0, or end the episode with a single payment of 2."""
    for _ in range(3):
        if (yield {"payment": [1]})["push"][0]:
            return (0, 0), {"payment": [2]}
    return (1, 1), {"payment": [1]}


@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_value_is_bootstrapped_after_truncation_only(algorithm):
    import torch

    from turnlink.learner.stable_baselines.models import create_model
    from turnlink.learner.stable_baselines.trainers import create_trainer

    description = {
        "parameters": {"push": {"choices": [0, 1]}},
        "agents": ["payment"],
        "outcomes": ["score", "truncated"],
    }
    arena = make_simulator_arena(ScriptedSimulator(run_delayed_episode, **description), 120, reward="payment")
    options = {"gamma": 0.75} | ({"n_steps": 16, "batch_size": 16} if algorithm == "PPO" else {"learning_starts": 10})
    model = create_model(algorithm, CASES[algorithm][2] | options, arena.signature, seed=0)
    trainer = create_trainer(model, arena.signature, normalizes=False)
    while arena.remaining:
        trainer.train_on_episode(arena, arena.remaining / arena.budget)
    with torch.no_grad():
        values = (model.policy.predict_values if algorithm == "PPO" else model.q_net)(torch.ones(1, 1))[0]
    # Continuing is worth 1 / (1 - 0.75). If the time limit were terminal, it would be worth at most 2.3.
    np.testing.assert_allclose(values, [4] if algorithm == "PPO" else [4, 2], atol=0.4)


def run_masked_episode(rng):
    """Allow two of the three choices, and score the fraction of turns with the higher one."""
    score = 0
    for forbidden in rng.integers(3, size=4):
        masks = {f"allowed_{index}": [index != forbidden] for index in range(3)}
        score += (yield masks | {"forbidden": [forbidden]})["push"][0] == (1 if forbidden == 2 else 2)
    return score / 4, None


def test_ppo_learns_from_the_score_among_allowed_choices():
    description = {
        "parameters": {"push": {"choices": [0, 1, 2]}},
        "agents": ["forbidden"],
        "masks": {"push": "allowed"},
    }
    simulator = ScriptedSimulator(run_masked_episode, **description)
    policy = Sb3Method("PPO", PPO_OPTIONS | {"gamma": 1}).train(make_simulator_arena(simulator, 150))
    assert make_simulator_arena(simulator, 20).play(policy, 20).score.min() == 1


def test_interrupted_training_resumes_with_the_same_result(tmp_path):
    def train_with_checkpoint(path, interruption_count=None):
        arena = make_tracking_arena(RANGES, 12)
        restored_flags = []

        def record_progress(_, is_restored):
            restored_flags.append(is_restored)
            if len(restored_flags) == interruption_count:
                raise KeyboardInterrupt

        arena.runner.on_progress = record_progress
        with closing(Checkpoint(path, "")) as arena.runner.checkpoint:
            return serialize_policy(Sb3Method("SAC", OFF_POLICY_OPTIONS | {"n_steps": 2}).train(arena)), restored_flags

    expected_policy, _ = train_with_checkpoint(tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        train_with_checkpoint(tmp_path / "interrupted", interruption_count=7)
    policy, restored_flags = train_with_checkpoint(tmp_path / "interrupted")
    assert restored_flags == [True] * 7 + [False] * 5
    assert policy == expected_policy


@pytest.mark.parametrize(("algorithm", "options"), [("PPO", PPO_OPTIONS), ("SAC", OFF_POLICY_OPTIONS)])
def test_further_phase_continues_the_model(algorithm, options):
    arena = make_tracking_arena(RANGES, 10)
    for _ in range(2):
        arena.history.start_phase()
        Sb3Method(algorithm, options).train(arena.limit_budget(5))
    assert [row["transitions"] for row in arena.history.notes["sb3"]] == [5 * 13, 10 * 13]


def test_result_does_not_depend_on_workers(tmp_path):
    learner = {"method": "sb3", "algorithm": "ppo", "options": PPO_OPTIONS}
    settings = f"budget: 20\nlearners: {{adaptive: {json.dumps(learner)}}}\n"
    policies = [
        serialize_policy(train(load_study(write_toy_study(tmp_path, extra_settings=settings, workers=worker_count))))
        for worker_count in (1, 3)
    ]
    assert policies[0]["kind"] == "deep-network"
    assert policies[0] == policies[1]


@pytest.mark.parametrize(
    ("adapt", "learner", "error_pattern"),
    [
        (["r"], {"algorithm": "DQN"}, r"DQN cannot set ranges \(r\); expected PPO or SAC or TD3"),
        (["r"], {"algorithm": "A2C"}, "algorithm.*'PPO', 'SAC', 'TD3' or 'DQN'"),
        (["r"], {"options": {"gama": 0.9}}, "PPO has no option 'gama'; did you mean.*gamma"),
        (["r"], {"options": {"gamma": "high"}}, "gamma: input should be a valid number"),
        (["r"], {"options": {"gamma": 2}}, "gamma must be from 0 to 1"),
        (["r"], {"options": {"seed": 1}}, "seed cannot be set in a study"),
        (["r"], {"options": {"batch_size": 1}}, "PPO rejected"),
        (["r"], {"options": {"policy_kwargs": {"activation_fn": "elu"}}}, "must be relu or tanh"),
        (["r"], {"options": {"policy_kwargs": {"net_arch": []}}}, "at least one hidden layer"),
    ],
)
def test_invalid_learner_is_rejected_when_the_study_is_loaded(adapt, learner, error_pattern):
    with pytest.raises(TurnlinkError, match=error_pattern):
        load_study("assault", {"adapt": adapt, "learners": {"adaptive": {"method": "sb3"} | learner}})


@pytest.mark.parametrize(
    ("algorithm", "parameters", "error_pattern"),
    [
        ("SAC", CHOICE, r"SAC cannot set choices \(push\); expected PPO or DQN"),
        ("DQN", CHOICES, r"DQN cannot set several choices at once \(push, gear\); expected PPO"),
        ("PPO", RANGES | {"gear": CHOICES["gear"]}, r"both choices \(gear\) and ranges \(push, heat\)"),
    ],
)
def test_algorithm_must_support_the_parameters(algorithm, parameters, error_pattern):
    arena = make_tracking_arena(parameters, 1)
    with pytest.raises(TurnlinkError, match=error_pattern):
        Sb3Method(algorithm).validate_signature(arena.signature, arena.description)


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("turnlink.common.extras.find_spec", lambda name: None)
    with pytest.raises(TurnlinkError, match=r"learners\.adaptive: the method sb3 requires .*\.\[sb3\]"):
        load_study("assault", {"learners": {"adaptive": "sb3"}})


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_c_example_is_trained_by_auto_ppo_and_sac_in_one_study(tmp_path_factory):
    directory = build_example("c", tmp_path_factory)
    learners = {
        "adaptive": {},
        "ppo": {"method": "sb3", "algorithm": "PPO", "options": {"n_steps": 512, "n_epochs": 4}},
        "sac": {"method": "sb3", "algorithm": "SAC", "options": {"train_freq": 8, "policy_kwargs": {"net_arch": [32]}}},
    }
    settings = {"budget": 60, "repeats": 1, "test_episodes": 40, "rule_episodes": 60, "learners": json.dumps(learners)}
    options = [f"--set={key}={value}" for key, value in settings.items()]
    run_turnlink("study", "skirmish.study.yaml", *options, "--cores", "1", "--out", "results", cwd=directory)
    with (directory / "results/comparison.csv").open(encoding="utf-8") as file:
        assert {row["policy"] for row in csv.DictReader(file)} >= learners.keys()
    for name in ("ppo", "sac"):
        (policy_path,) = (directory / "results/policies").glob(f"{name}*.json")
        assert load_policy(policy_path).kind == "deep-network"
        assert list((directory / "results/rules").glob(f"{name}*"))
        run_turnlink("export", policy_path, "--out", directory / f"{name}.c")
