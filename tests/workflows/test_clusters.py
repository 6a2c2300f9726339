"""Which test episodes count as one sample."""

from types import SimpleNamespace

import numpy as np

from turnlink.learner.trajectories.schedule import Schedule
from turnlink.workflows.execution.clusters import EpisodeClusters

ROWS = np.tile([0.1, 0.2, 0.3], (2, 4))  # indexed [repeat, episode]
NOISE = np.random.default_rng(0).normal(size=ROWS.shape)


def create_clusters(design, factors=None, replications=None):
    study = SimpleNamespace(design=design, factors=factors or {}, replications=replications)
    return EpisodeClusters(study, [Schedule(np.arange(len(rows)), {"x": rows}) for rows in ROWS])


def test_rows_of_a_table_are_clusters_only_for_a_deterministic_outcome():
    clusters = create_clusters({"x": [0.1, 0.2, 0.3]})
    outcomes = {"exact": ROWS**2 + [[0], [1]], "noisy": ROWS + NOISE}
    assert clusters.find_ids("exact", outcomes).tolist() == [[0, 1, 2] * 4] * 2
    assert clusters.find_ids("noisy", outcomes) is None


def test_constant_outcome_is_clustered_only_if_the_other_outcomes_are_deterministic():
    clusters = create_clusters("factorial")
    assert clusters.find_ids("success", {"success": 0 * ROWS, "y": ROWS}) is not None
    assert clusters.find_ids("success", {"success": 0 * ROWS, "y": NOISE}) is None
    assert clusters.find_ids("success", {"success": 0 * ROWS}) is None


def test_replications_of_a_sampled_case_are_a_cluster():
    cluster_ids = create_clusters("sobol", {"x": None}, 6).find_ids("y", {"y": NOISE})
    assert cluster_ids.tolist() == [[0] * 6 + [1] * 6, [2] * 6 + [3] * 6]
