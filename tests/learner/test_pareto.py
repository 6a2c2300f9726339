"""Hypervolume and convex hull computations on a small Pareto front."""

import numpy as np
import pytest

from turnlink.learner.optimization.pareto import (
    compute_hypervolume,
    find_supported_points,
    select_points_by_hypervolume,
)

POINTS = np.array([[1, 0], [0.8, 0.8], [0.82, 0.1], [0.5, 0.5], [0, 1]])


def test_hypervolume_selection_takes_extreme_points_then_largest_contribution():
    assert select_points_by_hypervolume(POINTS, 3) == [0, 4, 1]


def test_hypervolume_selection_excludes_dominated_points():
    assert sorted(select_points_by_hypervolume(POINTS, 9)) == [0, 1, 2, 4]


def test_supported_points_exclude_point_inside_convex_hull():
    assert find_supported_points(POINTS[[0, 1, 2, 4]]) == [0, 1, 3]


def test_hypervolume_includes_mixtures():
    assert compute_hypervolume(POINTS[[0, 4]]) == pytest.approx(1 - 0.5 / 1.1**2)
