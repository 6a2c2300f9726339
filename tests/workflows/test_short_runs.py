"""Learning curves and convergence diagnostics of runs with budgets of 30 to 100 episodes."""

import numpy as np
import pytest

from turnlink.learner.training.arena import TrainingHistory
from turnlink.workflows.analysis.convergence import assess_convergence
from turnlink.workflows.execution.learning_curve import compute_learning_curve


def simulate_statuses(total_improvement, episode_count, batch_size):
    """Assess 100 studies of 3 linear runs, in which half of the unit noise variance is shared within a batch."""
    rng = np.random.default_rng(0)
    shape = 100, 3, episode_count // batch_size
    noise = (rng.normal(size=(*shape, batch_size)) + rng.normal(size=(*shape, 1))) / np.sqrt(2)
    studies = noise + np.linspace(0, total_improvement, episode_count).reshape(-1, batch_size)
    return [
        assess_convergence([compute_learning_curve(TrainingHistory(list(run))) for run in runs], 1, 1)
        for runs in studies
    ]


@pytest.mark.parametrize(("episode_count", "batch_size"), [(24, 1), (80, 8)])
def test_flat_short_run_is_rarely_reported_to_improve(episode_count, batch_size):
    statuses = simulate_statuses(0, episode_count, batch_size)
    assert sum(status.state == "rising" for status in statuses) <= 7
    assert sum(status.total_improvement.ci_low > 0 for status in statuses) <= 7


@pytest.mark.parametrize("episode_count", [24, 80])
def test_rising_short_run_is_detected_and_is_not_a_plateau(episode_count):
    states = [status.state for status in simulate_statuses(3, episode_count, 1)]
    assert states.count("rising") >= 60
    assert states.count("levelled") <= 2


def test_short_curve_has_a_point_for_each_training_batch():
    history = TrainingHistory([np.ones(3), np.full(4, 9.0), np.full(5, 2.0)], validation_batch_indices={1})
    assert compute_learning_curve(history) == {"episodes": [2, 10], "measure": [1, 2]}
    assert compute_learning_curve(TrainingHistory()) == {"episodes": [], "measure": []}


def test_short_curve_splits_a_batch_only_between_episodes_without_a_common_seed():
    history = TrainingHistory([np.arange(7.0)], batch_seeds={0: np.array([5, 6, 5, 6, 7, 8, 8])})
    assert compute_learning_curve(history)["measure"] == [1.5, 4, 5.5]
