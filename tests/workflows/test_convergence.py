"""Assessment of whether training converged, and whether a gain needs more repeats."""

import numpy as np
import pytest

from turnlink.workflows.analysis.convergence import assess_convergence, assess_precision
from turnlink.workflows.statistics import estimate_gain


@pytest.mark.parametrize(
    ("learning_curve", "noise_std", "point_count", "expected_state"),
    [(lambda t: t, 0.01, 40, "rising"), (lambda t: 1 - np.exp(-12 * t), 0.01, 40, "levelled"),
     (lambda t: 0 * t, 0.01, 40, "levelled"), (lambda t: t / 20, 0.3, 40, "unknown"), (lambda t: t, 0, 5, "unknown")],
)  # fmt: skip
@pytest.mark.parametrize("sign", [1, -1])
def test_convergence_state_matches_learning_curve(learning_curve, noise_std, point_count, expected_state, sign):
    rng = np.random.default_rng(0)
    times = np.linspace(0, 1, point_count)
    runs = sign * rng.normal(learning_curve(times), noise_std, (200, 3, point_count))
    states = [
        assess_convergence([{"episodes": 1000 * times, "measure": curve} for curve in run], sign, 0.5).state
        for run in runs
    ]
    assert states.count(expected_state) >= 180


@pytest.mark.parametrize(
    ("offset", "expected"),
    [
        (0, (False, "repeats", 7)),  # 7 is the smallest repeat count whose margin, 2.45 / sqrt(7), is below 1
        (9, (True, "repeats", None)),
    ],
)
def test_precision_estimates_repeats_needed_for_significant_gain(offset, expected):
    differences = np.random.default_rng(0).normal([[0], [1], [2]], 0.01, (3, 100)) + offset
    gain = estimate_gain(differences, np.zeros_like(differences))
    assert assess_precision(differences, gain, 1) == expected
