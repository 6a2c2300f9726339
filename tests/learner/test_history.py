"""Learners that need earlier observations and actions, and the settings that change a learner's inputs."""

from dataclasses import replace

import pytest

from tests.support.scenarios import make_schedule
from tests.support.scripted_simulator import ScriptedSimulator, make_simulator_arena
from turnlink.bridge import TurnlinkError
from turnlink.learner.methods.actor_critic import ActorCriticMethod
from turnlink.learner.reinforcement.actor_critic_trainer import ActorCriticTrainer
from turnlink.workflows import load_study, train

FORCE = {"force": {"default": 0, "low": -1, "high": 1}}


def make_cart_simulator(columns):
    """Return a double integrator that sends `columns`. The reward is minus the distance from the origin."""

    def run_episode(rng):
        position, velocity, total_reward = rng.uniform(-2, 2), rng.uniform(-0.5, 0.5), 0
        for _ in range(20):
            actions = yield {"position": [position], "velocity": [velocity], "noise": [rng.random()]}
            velocity += 0.5 * actions["force"][0]
            position += velocity
            total_reward -= abs(position)
        return total_reward, None

    return ScriptedSimulator(run_episode, agents=columns, parameters=FORCE)


def make_coupled_carts_simulator():
    """Return two carts under one force, whose hidden velocities differ by a small constant in each episode."""

    def run_episode(rng):
        positions, velocities = rng.uniform(-2, 2, 2), rng.uniform(-0.05, 0.05, 2)
        for _ in range(20):
            velocities += 0.5 * (yield {"left": positions[:1], "right": positions[1:]})["force"][0]
            positions = positions + velocities
        return 0, None

    return ScriptedSimulator(run_episode, agents=["left", "right"], parameters=FORCE)


def make_cue_simulator():
    """Return a simulator that pays for repeating the cue of two turns before."""

    def run_episode(rng):
        cues = rng.integers(2, size=32)
        pay = total_pay = 0
        for turn in range(2, 32):
            actions = yield {"cue": [cues[turn]], "pay": [pay]}
            pay = int(actions["answer"][0] == cues[turn - 2])
            total_pay += pay
        return total_pay, None

    return ScriptedSimulator(run_episode, agents=["cue", "pay"], parameters={"answer": {"choices": [0, 1]}})


def make_delay_simulator():
    """Return a simulator in which a force takes effect three turns later."""

    def run_episode(rng):
        position, forces = rng.normal(), [0, 0, 0]
        for _ in range(30):
            forces.append((yield {"position": [position]})["force"][0])
            position += forces[-4]
        return 0, None

    return ScriptedSimulator(run_episode, agents=["position"], parameters=FORCE)


def find_lagged_inputs(arena):
    trainer = ActorCriticTrainer(arena, arena.remaining)
    return [name for name in trainer.signature.inputs if name.startswith("previous_")]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("simulator", "reward", "expected_inputs"),
    [
        (make_cart_simulator(["position", "velocity", "noise"]), "-abs(position)", []),
        (make_cart_simulator(["position", "noise"]), "-abs(position)", ["previous_position"]),
        (make_coupled_carts_simulator(), "-abs(left)", ["previous_left", "previous_right"]),
        (make_cue_simulator(), "pay", ["previous_previous_cue"]),
        (make_delay_simulator(), "-abs(position)", ["previous_previous_previous_force"]),
    ],
    ids=["observed-velocity", "hidden-velocity", "correlated-velocities", "cue", "delay"],
)
def test_only_useful_history_is_selected(simulator, reward, expected_inputs, seed):
    assert find_lagged_inputs(make_simulator_arena(simulator, 200, seed, reward)) == expected_inputs


def test_no_history_is_selected_if_the_study_sets_its_length():
    arena = make_simulator_arena(make_cart_simulator(["position"]), 200, reward="-abs(position)")
    assert find_lagged_inputs(replace(arena, may_add_history=False)) == []


@pytest.mark.slow
def test_actor_critic_controls_a_hidden_velocity():
    arena = make_simulator_arena(make_cart_simulator(["position"]), 60, reward="-abs(position)")
    policy = ActorCriticMethod().train(arena)
    # Without the velocity, a policy cannot damp the motion, and scores below -12.
    assert arena.runner.run_episodes(policy, make_schedule(100)).outcomes["score"].mean() > -4


def test_study_sets_history_and_excludes_inputs():
    learner = {"method": "strategy", "view": "features", "history": 2, "exclude_inputs": ["distance"]}
    study = load_study("evasion", {"learners": {"adaptive": learner}, "budget": 1000, "coupling": "in-process"})
    input_names = train(study, "adaptive").signature.inputs
    assert not [name for name in input_names if "distance" in name]
    assert max(name.count("previous_") for name in input_names) == 2


def test_unknown_excluded_input_is_named():
    with pytest.raises(TurnlinkError, match=r"exclude_inputs: .* no input 'distanse'.*'distance'"):
        load_study("evasion", {"learners": {"adaptive": {"exclude_inputs": ["distanse"]}}})
