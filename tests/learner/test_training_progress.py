"""The rows and the best policy so far that `TrainingProgress` derives from played batches."""

import math

import numpy as np

from tests.support.formula_runner import UNIT_PARAMETER
from turnlink.learner import Constant, Signature
from turnlink.learner.training.criterion import Criterion
from turnlink.learner.training.objective import Constraint, Objective
from turnlink.learner.training.progress import TrainingProgress

SIGNATURE = Signature({"x": UNIT_PARAMETER})
COST_OBJECTIVE = Objective("cost", is_maximized=False, success=None)
NOISE = np.array([-2, -1, 0, 1, 2])


def make_constants(*values):
    return Constant(SIGNATURE, np.array(values, float)[:, None])


def add_recommended_row(progress, value, mean_cost):
    progress.recommend_policy(make_constants(value))
    progress.add_episodes({"cost": mean_cost + NOISE})


def get_best_value(progress):
    return progress.best_policy.values.item()


def test_rows_have_the_units_and_direction_of_the_objective():
    progress = TrainingProgress(COST_OBJECTIVE, 20, "mine")
    for costs in ([30] * 3, [40] * 2, [10] * 5, [20] * 6, [math.inf] * 5, [1] * 5, [6] * 2):
        progress.add_episodes({"cost": np.array(costs, float)})
    progress.finish_run()
    assert progress.rows == [
        (5, "mine", 34, 34),
        (10, "mine", 10, 10),
        (16, "mine", 20, 10),
        (21, "mine", math.inf, 10),
        (26, "mine", 1, 1),
        (28, "mine", 3, 1),
    ]


def test_best_played_member_survives_later_worse_ones():
    progress = TrainingProgress(COST_OBJECTIVE, 20)
    progress.add_episodes({"cost": np.array([9, 9, 1, 9, 9])}, make_constants(0, 0.1, 0.2, 0.3, 0.4), range(5))
    progress.add_episodes({"cost": np.array([3, 4, 5, 6, 7])}, make_constants(0.5, 0.6, 0.7, 0.8, 0.9), range(5))
    assert get_best_value(progress) == 0.2


def test_later_recommendation_wins_unless_it_is_significantly_worse():
    progress = TrainingProgress(COST_OBJECTIVE, 20)
    add_recommended_row(progress, 0.1, 10)
    add_recommended_row(progress, 0.2, 11)
    assert get_best_value(progress) == 0.2
    add_recommended_row(progress, 0.3, 15)
    assert get_best_value(progress) == 0.2


def test_lucky_member_or_worse_algorithm_does_not_replace_a_recommendation():
    progress = TrainingProgress(COST_OBJECTIVE, 20, "auto")
    add_recommended_row(progress, 0.1, 10)
    progress.add_episodes({"cost": np.array([0, 20, 20, 20, 20])}, make_constants(0.5, 0.6, 0.7, 0.8, 0.9), range(5))
    with progress.label_algorithm("fixed"):
        add_recommended_row(progress, 0.2, 11)
    assert get_best_value(progress) == 0.1
    assert [row.algorithm for row in progress.rows] == ["auto", "auto", "fixed"]


def test_feasible_policy_beats_a_cheaper_infeasible_one():
    constraint = Constraint(Criterion("load", is_maximized=False), 1)
    progress = TrainingProgress(COST_OBJECTIVE._replace(constraints=(constraint,)), 20)
    for value, cost, load in ((0.1, 5, 2), (0.2, 9, 1), (0.3, 4, 3)):
        progress.add_episodes({"cost": np.full(5, cost), "load": np.full(5, load)}, make_constants(value))
    assert get_best_value(progress) == 0.2
    assert [row.best_score for row in progress.rows] == [5, 9, 9]


def test_scores_of_an_earlier_stage_are_not_compared():
    progress = TrainingProgress(COST_OBJECTIVE, 20)
    for stage, value, cost in (("easy", 0.1, 1), ("hard", 0.2, 50), ("hard", 0.3, 90)):
        progress.begin_stage(stage)
        add_recommended_row(progress, value, cost)
    assert get_best_value(progress) == 0.2
    assert [row.best_score for row in progress.rows] == [1, 50, 50]
