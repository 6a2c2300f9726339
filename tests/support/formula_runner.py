"""An arena whose scores come from a formula, with no simulator."""

import numpy as np

from turnlink.bridge import InProcess, Parameter
from turnlink.learner import Arena, Signature
from turnlink.learner.rollout.episode_runner import PendingBatch, RolloutResult
from turnlink.learner.training.objective import Objective

UNIT_PARAMETER = Parameter(0.5, 0, 1)


class FormulaRunner:
    """A fake `EpisodeRunner` for constant policies, which scores with `compute_score(values, noise, case_effect)`.

    `values` is indexed [output, episode]. `noise` and `case_effect` are in [0, 1), and only the latter depends on the
    episode's seed.
    """

    nonfinite_columns = frozenset()
    coupling = InProcess(None)

    def __init__(self, compute_score):
        self.batch_sizes = []
        self.split_indices = set()
        self._compute_score = compute_score
        self._rng = np.random.default_rng(0)

    def run_episodes(self, policy, schedule, record):
        episode_count = len(schedule.seeds)
        self.batch_sizes.append(episode_count)
        self.split_indices |= set(schedule.seeds % 4)
        member_indices = np.zeros(episode_count, int) if schedule.member_indices is None else schedule.member_indices
        values = policy.values[member_indices].T
        scores = self._compute_score(values, self._rng.random(episode_count), schedule.seeds / 2**31)
        return RolloutResult({"score": np.asarray(scores, float)})

    def submit_episodes(self, policy, schedule, record):
        result = self.run_episodes(policy, schedule, record)
        return PendingBatch(lambda: result)


def make_formula_arena(compute_score, budget, *outputs, seed=0, **options):
    signature = Signature({f"p{index}": output for index, output in enumerate(outputs)})
    rng = np.random.default_rng(seed)
    return Arena(FormulaRunner(compute_score), signature, budget, rng, objective=Objective(success=None), **options)
