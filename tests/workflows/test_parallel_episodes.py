"""The study setting `parallel_episodes`."""

import numpy as np
import pytest

from tests.support.faulty_sensor import make_faulty_sensor
from tests.support.scripted_simulator import make_simulator_arena
from tests.support.threaded_simulator import serve_in_thread
from tests.workflows.test_budget_phases import SHORT_GRID, check_extension, create_bandit, create_bandit_study
from turnlink.bridge import InProcess, TurnlinkError
from turnlink.learner import Constant
from turnlink.learner.policies.serialization import serialize_policy
from turnlink.learner.reinforcement.schedules import compute_max_lag
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.training.batch_sizes import compute_window_size
from turnlink.learner.training.encoded_run import run_with_encoded_inputs
from turnlink.workflows import load_study
from turnlink.workflows.config.cases import draw_training_cases
from turnlink.workflows.execution.training import run_training
from turnlink.workflows.execution.training_plan import estimate_running_episode_count


def train_on_runner(study, runner):
    return run_training(study, "adaptive", 1, runner, draw_training_cases(study, runner.coupling.description, 1))


def record_start_counts(study):
    """Train on the bandit, and return the number of episodes that each of its steps starts."""
    bandit = create_bandit()
    step = bandit.step
    start_counts = []

    def record_step(request):
        if request.start:
            start_counts.append(len(request.start.episode))
        return step(request)

    bandit.step = record_step
    train_on_runner(study, EpisodeRunner(InProcess(bandit)))
    return start_counts


@pytest.mark.parametrize("method", ["fixed", "strategy"])
def test_setting_enlarges_batches(method):
    default_counts = record_start_counts(create_bandit_study(method, budget=600))
    parallel_counts = record_start_counts(create_bandit_study(method, budget=600, parallel_episodes=200))
    assert len(parallel_counts) < 0.8 * len(default_counts)
    assert 500 < sum(parallel_counts) <= 600


@pytest.mark.parametrize("method", ["fixed", "q-learning"])
def test_setting_limits_the_running_episodes(method):
    assert max(record_start_counts(create_bandit_study(method, budget=100))) > 3
    assert max(record_start_counts(create_bandit_study(method, budget=100, parallel_episodes=3))) == 3


def test_default_lag_follows_the_budget():
    assert compute_window_size(300, None) == 0
    assert compute_window_size(800, None) == 125
    assert compute_window_size(60_000, None) == 0


def test_default_lag_starts_at_the_warm_up_size_and_grows_with_the_stored_episodes():
    assert [compute_max_lag(episode_count, 800) for episode_count in (0, 100, 400)] == [48, 48, 100]


@pytest.mark.parametrize(
    ("method", "settings", "has_reward", "expected_count"),
    [
        ("auto", {"budget": 30}, True, 2),
        ("auto", {"budget": 1000}, True, 125),
        ("auto", {"budget": 1000, "parallel_episodes": 32}, True, 32),
        ("auto", {"budget": 2500}, False, 100),
        ("fixed", {"budget": 30}, True, 7),
        ("fixed", {"budget": 30, "parallel_episodes": 32}, True, 15),
        ("sb3", {"budget": 1000, "parallel_episodes": 32}, True, 1),
    ],
)
def test_estimate_of_running_episodes(method, settings, has_reward, expected_count):
    study = create_bandit_study(method, **settings)
    assert estimate_running_episode_count(study, "adaptive", has_reward) == expected_count


def test_setting_must_be_positive():
    with pytest.raises(TurnlinkError, match="parallel_episodes"):
        load_study("assault", {"parallel_episodes": 0})


@pytest.mark.slow
def test_run_with_a_lag_is_extended(tmp_path):
    check_extension(create_bandit_study("auto", parallel_episodes=40), tmp_path, [200, 260])


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize(
    "settings",
    [
        {"roles": {"movers": ["r", "tau"]}},
        {"opponent": {"learner": "fixed", "rounds": 2}},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_study_with_several_runs_and_a_lag_is_extended(settings, tmp_path):
    study = load_study("assault", SHORT_GRID | {"learners": {"adaptive": {}}, "parallel_episodes": 24} | settings)
    check_extension(study, tmp_path, [150, 200])


@pytest.mark.slow
@pytest.mark.extended
def test_constrained_actor_critic_with_a_lag_is_extended(tmp_path):
    study = create_bandit_study("auto", reward="a", constraints=["score >= -0.2"], parallel_episodes=8)
    check_extension(study, tmp_path, [60, 90])


def play_tracking_episode(episode):
    misses = [0]
    for target in np.random.default_rng(episode.seed).random(3):
        misses.append(abs(episode.decide(target=[target], miss=[misses[-1]])["push"][0] - target))
    episode.finish({"target": [0], "miss": [misses[-1]]}, score=-sum(misses))


@pytest.mark.slow
def test_actor_critic_learns_with_a_lag_independently_of_the_worker_count():
    study = create_bandit_study({"history": 0}, budget=160, parallel_episodes=16)
    results = []
    for thread_count in (1, 4):
        with serve_in_thread(play_tracking_episode, thread_count=thread_count, agents=["target", "miss"]) as runner:
            runner.reward = "-miss"
            results.append(train_on_runner(study, runner))
    history = results[0].history
    assert serialize_policy(results[0].policy) == serialize_policy(results[1].policy)
    assert history == results[1].history
    assert sum(row["episodes"] for row in history["notes"]["algorithms"]) == history["episodes"] - 3
    turns = results[0].turns
    targets = turns.inputs[results[0].policy.signature.inputs.index("target")]
    assert np.abs(turns.query_policy(results[0].policy).outputs[0] - targets).mean() < 0.1  # a constant misses by 0.25


def test_restart_for_a_missing_reading_accounts_for_the_episodes_in_flight():
    class LaggedMethod:
        def __init__(self):
            self.call_count = 0

        def train(self, arena):
            self.call_count += 1
            batches = [arena.submit_episodes(Constant(arena.signature), 5, record=True) for _ in range(2)]
            batches[0].wait_for_result()
            arena.play(Constant(arena.signature), 1)
            return batches[1].wait_for_result()

    arena = make_simulator_arena(make_faulty_sensor(), 100)
    run_with_encoded_inputs((method := LaggedMethod()).train, arena)
    assert method.call_count == 2
    assert sum(map(len, arena.history.measure_batches)) == arena.history.consumed_episode_count
