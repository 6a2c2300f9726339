"""The byte representation of a schedule, from which checkpoint keys are computed."""

import numpy as np

from turnlink.learner.trajectories.schedule import Schedule


def test_bytes_of_schedule_without_member_indices_contain_only_its_columns():
    seeds = np.arange(3, dtype=np.int32)
    rates = np.array([0.5, 1, 2])
    assert Schedule(seeds, {"rate": rates}).to_bytes() == [seeds.tobytes(), rates.tobytes()]
