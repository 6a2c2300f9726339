"""The actor-critic's learning from logged episodes."""

import numpy as np
import pytest

from tests.support.scenarios import make_schedule
from tests.support.scripted_simulator import ScriptedSimulator, make_simulator_arena
from turnlink.learner.methods.auto import AutoMethod
from turnlink.workflows.config.logged_data import load_logged_episodes


def run_episode(rng):
    """Pay `signal` for switching, and nothing otherwise. The optimal score is 0.25, and any constant scores 0."""
    pay = total_pay = 0
    for _ in range(5):
        signal = rng.uniform(-1, 1, 1)
        pay = (yield {"signal": signal, "pay": pay})["switch"][0] * signal[0]
        total_pay += pay
    return total_pay / 5, {"signal": signal, "pay": pay}


def train_with_log(path, budget, pay_sign):
    """Return the test score after training with a log of random decisions, whose pay is multiplied by `pay_sign`."""
    simulator = ScriptedSimulator(
        run_episode, agents=["signal"], world=["pay"], parameters={"switch": {"choices": [0, 1]}}, reward="pay"
    )
    rng = np.random.default_rng(0)
    signals, switches = rng.uniform(-1, 1, 400), rng.integers(2, size=400)
    rows = np.column_stack([np.arange(400) // 20, signals, switches, np.roll(pay_sign * signals * switches, 1)])
    np.savetxt(path, rows, delimiter=",", header="episode,signal,switch,pay", comments="")
    episodes = load_logged_episodes(path, simulator.description, ("switch",), 1)
    arena = make_simulator_arena(simulator, budget, data=episodes)
    policy = AutoMethod().train(arena)
    assert sum(map(len, arena.history.measure_batches)) == budget
    return arena.runner.run_episodes(policy, make_schedule(400)).outcomes["score"].mean()


@pytest.mark.slow
def test_log_replaces_most_episodes(tmp_path):
    assert train_with_log(tmp_path / "log.csv", budget=4, pay_sign=1) > 0.22


@pytest.mark.slow
def test_simulator_overrules_a_log_with_opposite_rewards(tmp_path):
    assert train_with_log(tmp_path / "log.csv", budget=40, pay_sign=-1) > 0.22
