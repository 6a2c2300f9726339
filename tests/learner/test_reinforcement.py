"""Actor-critic learning, parameter perturbation, and the choice of algorithm in `auto`."""

import numpy as np
import pytest

from tests.support.counting_simulator import CountingSimulator
from tests.support.scenarios import make_schedule
from tests.support.scripted_simulator import ScriptedSimulator, make_simulator_arena
from turnlink.learner import Constant, Network, Scaling, pilot
from turnlink.learner.methods.actor_critic import ActorCriticMethod
from turnlink.learner.methods.auto import AutoMethod
from turnlink.learner.methods.evolution_strategy import EvolutionStrategyMethod
from turnlink.learner.policies.serialization import serialize_policy
from turnlink.learner.reinforcement import replay_buffer
from turnlink.learner.reinforcement.action_space import HybridActionSpace
from turnlink.learner.reinforcement.parameter_perturbation import train_network_by_perturbation
from turnlink.learner.reinforcement.returns import TRUNCATED, RewardSequence
from turnlink.learner.trajectories.checkpoint import Checkpoint


def compute_mean_score(arena, policy):
    return arena.runner.run_episodes(policy, make_schedule(40)).outcomes["score"].mean()


def make_crop_simulator():
    """Return a simulator with hybrid actions, action masks, delayed rewards, and agents that spawn and despawn.

    `work` 1 costs 1 and pays up to 3 two turns later, depending on how well `water` matches `soil`. `work` 2 pays 0.5,
    but is often masked, and selecting it then fails the test. The optimal policy earns 2 per turn, except in an agent's
    last two turns.
    """
    column_names = ["id", "life", "next_yield", "delayed_yield", "pay", "soil"]

    def run_episode(rng):
        agents = []
        total_pay = 0.0
        spawn_count = 0
        for turn in range(24):
            if turn % 4 == 0 and turn < 16:
                spawn_count += 1
                agents.append({"id": spawn_count, "life": 8, "next_yield": 0.0, "delayed_yield": 0.0, "pay": 0.0})
            for agent in agents:
                agent["soil"] = rng.random()
                agent["can_buy"] = rng.random() < 0.5
            masks = {
                "open_0": [1] * len(agents),
                "open_1": [1] * len(agents),
                "open_2": [agent["can_buy"] for agent in agents],
            }
            actions = yield {name: [agent[name] for agent in agents] for name in column_names} | masks
            for agent, work, water in zip(agents, actions["work"], actions["water"], strict=True):
                if work == 2:
                    assert agent["can_buy"]
                agent["pay"] = agent["next_yield"] + (0, -1, 0.5)[int(work)]
                agent["next_yield"] = agent["delayed_yield"]
                agent["delayed_yield"] = 3 * (work == 1) * max(1 - 2 * abs(water / 10 - agent["soil"]), 0)
                agent["life"] -= 1
                total_pay += agent["pay"]
            agents = [agent for agent in agents if agent["life"]]
        return total_pay / spawn_count, None

    parameters = {"work": {"choices": [0, 1, 2]}, "water": {"default": 0, "low": 0, "high": 10}}
    return ScriptedSimulator(
        run_episode, agents=column_names, parameters=parameters, masks={"work": "open"}, reward="pay"
    )


def make_tracking_simulator(scale=1.0, offset=0.0, capacity=64):
    """Return a simulator in which `push` should equal `signal`, and `miss` is the previous absolute error.

    The best constant policy scores -0.25.
    """

    def run_episode(rng):
        errors = np.zeros(2)
        total_error = 0.0
        for _ in range(10):
            signal = rng.random(2)
            columns = {"signal": signal, "miss": errors, "noise": rng.random(2)}
            actions = yield {name: offset + scale * column for name, column in columns.items()}
            errors = np.abs((actions["push"] - offset) / scale - signal)
            total_error += errors.sum()
        return -total_error / 20, None

    parameters = {"push": {"default": offset, "low": offset, "high": offset + scale}}
    return ScriptedSimulator(run_episode, capacity, agents=["signal", "miss", "noise"], parameters=parameters)


@pytest.mark.slow
def test_actor_critic_learns_hybrid_actions_with_masks_delayed_rewards_and_spawning_agents():
    arena = make_simulator_arena(make_crop_simulator(), 80)
    # The optimum is 12.5, and every constant scores below 3.
    assert compute_mean_score(arena, ActorCriticMethod().train(arena)) > 10


@pytest.mark.slow
def test_auto_infers_reward_column():
    arena = make_simulator_arena(make_tracking_simulator(), 60)
    assert compute_mean_score(arena, AutoMethod().train(arena)) > -0.06
    assert arena.history.notes["inferred_reward"][-1]["reward"].startswith("-0.05")
    assert arena.history.notes["inferred_reward"][-1]["reward"].split()[2] == "miss"


def test_parameter_perturbation_beats_best_constant_without_reward():
    def run_episode(rng):
        total_score = 0.0
        for turn in range(16):
            signal = rng.random(2)
            actions = yield {"signal": signal, "gained": [total_score] * 2, "turn": [turn] * 2}
            total_score += (0.25 - np.abs(actions["push"] - signal)).sum()
        return total_score, None

    push = {"default": 0, "low": 0, "high": 1}
    arena = make_simulator_arena(
        ScriptedSimulator(run_episode, agents=["signal", "gained", "turn"], parameters={"push": push}), 450
    )
    sample_turns = pilot(arena, arena.signature).turns
    constant_network = Network.from_vectors(arena.signature, Scaling.of(sample_turns.inputs), 0, np.zeros(4))
    assert compute_mean_score(arena, constant_network) < 0.5
    assert compute_mean_score(arena, train_network_by_perturbation(arena, constant_network, sample_turns)) > 4


@pytest.mark.slow
def test_auto_falls_back_to_search_when_reward_is_misleading():
    arena = make_simulator_arena(make_tracking_simulator(), 500, reward="miss")
    assert compute_mean_score(arena, AutoMethod().train(arena)) > -0.2
    assert arena.history.constants


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "offset"), [(1.0, 1e9), (1e-15, 0.0), (1e9, -3e9)])
@pytest.mark.parametrize(
    ("method", "budget", "min_score"),
    [(AutoMethod(), 40, -0.08), (EvolutionStrategyMethod(), 400, -0.15)],
    ids=["auto", "strategy"],
)
def test_method_learns_at_extreme_scales_and_offsets(method, budget, min_score, scale, offset):
    arena = make_simulator_arena(make_tracking_simulator(scale, offset), budget, reward="-miss")
    assert compute_mean_score(arena, method.train(arena)) > min_score


@pytest.mark.slow
def test_actor_critic_is_independent_of_capacity_and_resumes_without_replaying(tmp_path):
    def train_policy(capacity, checkpoint_path=None):
        """Return the serialized policy, and the number of episodes that the simulator played."""
        simulator = CountingSimulator(make_tracking_simulator(capacity=capacity))
        arena = make_simulator_arena(simulator, 20, reward="-miss")
        arena.runner.checkpoint = checkpoint_path and Checkpoint(checkpoint_path, "")
        policy = serialize_policy(ActorCriticMethod().train(arena))
        if checkpoint_path:
            arena.runner.checkpoint.close()
        return policy, simulator.episode_count

    expected_policy, expected_episode_count = train_policy(64)
    assert expected_episode_count > 15
    policy, episode_count = train_policy(1, tmp_path / "log")
    assert policy == expected_policy
    assert episode_count == expected_episode_count
    resumed_policy, replayed_count = train_policy(3, tmp_path / "log")
    assert resumed_policy == expected_policy
    assert replayed_count == 0


def find_truncated_episodes(lengths, truncation_flags, has_clock=False, agent_count=1):
    """Return the episode of each truncated transition. Agents act in sequence, and episodes have `lengths` turns."""
    episode_settings = zip(lengths, truncation_flags, strict=True)

    def run_episode(rng):
        length, truncation_flag = next(episode_settings)
        for turn in range(length):
            yield {"id": [turn % agent_count], "signal": [turn * has_clock], "pay": [1]}
        return (length, truncation_flag), None

    simulator = ScriptedSimulator(
        run_episode,
        agents=["id", "signal", "pay"],
        parameters={"push": {"choices": [0, 1]}},
        outcomes=["score", "truncated"],
        reward="pay",
    )
    arena = make_simulator_arena(simulator, len(lengths))
    buffer = replay_buffer.ReplayBuffer(HybridActionSpace(arena.signature), len(lengths), arena.rng)
    results = arena.play(Constant(arena.signature), len(lengths), record=True)
    buffer.add_episodes(results, results.turns.outputs)
    step_types = RewardSequence.from_rewards(buffer, buffer.transitions.rewards).step_types
    return buffer.transitions.episode_indices[step_types == TRUNCATED].tolist()


@pytest.mark.parametrize(
    ("lengths", "truncation_flags", "options", "expected_episodes"),
    [
        pytest.param([3, 5, 5], [0, 0, 0], {}, [], id="longest-terminated"),
        pytest.param([3, 4, 5], [1, 1, 0], {}, [0, 1], id="shorter-truncated"),
        pytest.param([3, 5, 5], [np.nan] * 3, {}, [1, 2], id="unreported"),
        pytest.param([3, 5, 5], [0, 1, 1], {"has_clock": True}, [], id="observed-time-limit"),
        pytest.param([3, 4, 5], [0, 0, 1], {"has_clock": True}, [2], id="single-truncated"),
        pytest.param([6, 7], [1, 0], {"agent_count": 3}, [0, 0, 0], id="sequential-agents"),
    ],
)
def test_step_types_follow_reported_truncation(lengths, truncation_flags, options, expected_episodes):
    assert find_truncated_episodes(lengths, truncation_flags, **options) == expected_episodes


@pytest.mark.parametrize("initial_capacity", [400, 100])
def test_replay_buffer_is_bounded_and_retains_rows_of_every_batch(initial_capacity, monkeypatch):
    monkeypatch.setattr(replay_buffer, "_MAX_STORED_VALUES", 16_000)
    arena = make_simulator_arena(make_tracking_simulator(), 400, reward="-miss")
    buffer = replay_buffer.ReplayBuffer(HybridActionSpace(arena.signature), initial_capacity, arena.rng)
    for _ in range(4):
        results = arena.play(Constant(arena.signature), 100, record=True)
        buffer.add_episodes(results, results.turns.outputs)
        buffer.extend_capacity(400)
    transitions = buffer.transitions
    assert 800 < buffer.row_count <= 1000
    assert set(transitions.episode_indices // 100) == {0, 1, 2, 3}
    row_indices = np.flatnonzero(transitions.successor_mask)
    next_errors = transitions.inputs[row_indices + 1, arena.signature.inputs.index("miss")]
    assert np.array_equal(transitions.rewards[row_indices], -next_errors)
