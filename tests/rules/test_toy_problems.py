"""Rule extraction and imitation on toy problems whose optimal policies are known."""

import gc
from typing import NamedTuple

import numpy as np
import pytest

from tests.support.contextual_bandit import (
    EXTREME_TRANSFORMS,
    IDENTITY_TRANSFORM,
    ContextualBandit,
    compute_threshold_score,
    make_teacher_network,
)
from tests.support.policies import load_rule_text, make_random_network
from tests.support.scenarios import make_schedule
from tests.support.scripted_simulator import make_simulator_arena
from turnlink.common import plugins
from turnlink.learner import Network, Policy, Scaling
from turnlink.learner.loading.controllers import load_controller
from turnlink.learner.trajectories.recorder import TrajectoryRecorder
from turnlink.learner.trajectories.sample import load_turns, save_turns
from turnlink.learner.trajectories.turns import Turns
from turnlink.rules import extract_rules


class StudentResult(NamedTuple):
    policy: Policy
    output_fractions: np.ndarray
    """The student's outputs on fixed sample inputs, as fractions of their ranges, indexed [row, output]."""
    text: str
    """The text of the extracted rules, which is empty for a training method."""


def train_student(method, a_transform, b_transform):
    """Imitate the teacher network with the extractor or training method `method`."""
    bandit = ContextualBandit(compute_threshold_score, a_transform, b_transform, agent_count=8)
    teacher = make_teacher_network(bandit)
    if method in ("tree", "mlp"):
        policy = plugins.load_plugin("method", method)().train(make_simulator_arena(bandit, 300, teacher=teacher))
        text = ""
    else:
        result = extract_rules(teacher, make_simulator_arena(bandit, 600), method)
        policy = result.policy
        text = result.text
    inputs = bandit.offsets + bandit.scales * np.random.default_rng(1).random((2, 500))
    zeros = np.zeros(500, np.int32)
    outputs = Turns(zeros, zeros, zeros, inputs, inputs, zeros).query_policy(policy, ("a", "b")).outputs
    return StudentResult(policy, policy.signature.to_fractions(outputs.T), text)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["distil", "boolean", "via", "rulex", "c-net", "tree", "mlp"])
def test_student_is_invariant_to_shifting_and_scaling(method, tmp_path):
    reference = train_student(method, IDENTITY_TRANSFORM, IDENTITY_TRANSFORM)
    assert np.ptp(reference.output_fractions, axis=0).min() > 0.5
    for transforms in EXTREME_TRANSFORMS:
        policy, output_fractions, text = train_student(method, *transforms)
        differences = np.abs(output_fractions - reference.output_fractions).max(axis=1)
        assert np.mean(differences < 0.02) > 0.98, transforms
        assert len(policy.lines()) == len(reference.policy.lines())
        if text:
            assert text.count("Proven") == reference.text.count("Proven")
            parsed_policy = load_rule_text(tmp_path, text, policy.signature)
            assert parsed_policy.rules == policy.rules
            assert parsed_policy.requires_float64 == policy.requires_float64
            offsets = {name: offset for name, (offset, _) in zip("ab", transforms, strict=True)}
            assert policy.requires_float64 == any(offsets[name] for name in policy.signature.inputs)


def test_distil_recovers_a_ratio_from_twelve_episodes(tmp_path):
    bandit = ContextualBandit(lambda a, b, push, gear: 1.0 * (gear == (a / b <= 3)), agent_count=400)
    arena = make_simulator_arena(bandit, 12)
    (tmp_path / "ratio.py").write_text("def decide(a, b):\n    return {'gear': int(a / b <= 3), 'push': 0}")
    teacher = load_controller(f"{tmp_path / 'ratio.py'}:decide", arena.signature).copy_with_training_metadata(2, None)
    result = extract_rules(teacher, arena)
    assert len(result.policy.rules) == 2
    (condition,) = result.policy.rules[0].conditions
    weights = dict(condition.terms)
    assert weights["b"] / weights["a"] == pytest.approx(-3, abs=0.2)
    assert result.fidelity > 0.98
    assert result.policy.signature.decide_every == 2
    assert load_rule_text(tmp_path, result.text, None).signature.decide_every == 2


def test_recorded_training_turns_compensate_for_a_small_budget(tmp_path):
    bandit = ContextualBandit(compute_threshold_score, agent_count=1)
    teacher = make_teacher_network(bandit)
    training_arena = make_simulator_arena(bandit, 8000)
    for _ in range(4):
        training_arena.play(make_random_network(teacher.signature), 2000, record=True)
    save_turns(training_arena.history.turn_sample.get_turns(teacher.signature), tmp_path / "turns.npz")

    def compute_extracted_score(turns):
        rules = extract_rules(teacher, make_simulator_arena(bandit, 12), turns=turns).policy
        return training_arena.runner.run_episodes(rules, make_schedule(500)).outcomes["score"].mean()

    assert compute_extracted_score(None) < -0.2
    assert compute_extracted_score(load_turns(tmp_path / "turns.npz")) > -0.12


def test_extracted_rules_fall_back_to_the_next_choice_under_a_mask():
    gear_scores = np.array([0.5, 0, 1])
    bandit = ContextualBandit(lambda a, b, push, gear: gear_scores[gear.astype(int)], agent_count=100, has_masks=True)
    arena = make_simulator_arena(bandit, 20)
    output_weights = np.array([[[0, 0, 0], [0, 0, 1], [0, 0, 0], [0, 0, 2]]])
    teacher = Network(arena.signature, Scaling.create_identity(2), np.empty((1, 0, 3)), output_weights)
    result = extract_rules(teacher, arena)
    assert result.fidelity == 1
    assert result.policy.lines()[0] == "IF POSSIBLE THEN push = 0.5, gear = 2"


def test_extraction_frees_trajectory_recorders_without_garbage_collection():
    bandit = ContextualBandit(compute_threshold_score)
    gc.collect()
    gc.disable()
    try:
        extract_rules(make_teacher_network(bandit), make_simulator_arena(bandit, 6))
        assert not any(type(instance) is TrajectoryRecorder for instance in gc.get_objects())
    finally:
        gc.enable()
