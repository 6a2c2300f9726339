"""Selection of the baselines against which gains are measured.

Baselines are ranked on the test episodes, and `estimate_gain_over_baselines` accounts for that. Learned policies
are never selected in this way.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...learner.multi_objective.constraint_check import ConstraintCheck
from ..config.study import Study
from ..statistics import TAIL_PROBABILITY, GainEstimate


def rank_baselines(
    study: Study,
    compute_score: Callable[[str], tuple[float, ...]],
    check_constraints: Callable[[str], Sequence[ConstraintCheck]] = lambda _: (),
) -> list[str]:
    """Return the baselines that a gain must exceed, starting with the strongest. A sweep has only `untuned`.

    The strongest is the best that satisfies the constraints, or else the one with the smallest violation. Any other
    baseline is omitted only if it is clearly less feasible.

    Args:
        study: Supplies the names of the baselines.
        compute_score: Maps a baseline's name to a sort key of its test results, where higher is better.
        check_constraints: Maps a baseline's name to the test result of each constraint.
    """
    if study.is_sweep:
        return ["untuned"]
    # Earlier entries win ties.
    baseline_names = (*study.baselines, *study.tuned_baselines, "fixed", "untuned")
    checks_by_name = {name: check_constraints(name) for name in baseline_names}
    violations = dict.fromkeys(checks_by_name, 0.0)
    for checks in zip(*checks_by_name.values(), strict=True):
        distances = [0 if check.is_satisfied else abs(check.mean - check.constraint.bound) for check in checks]
        scale = max(filter(math.isfinite, distances), default=0) or 1
        for name, check, distance in zip(checks_by_name, checks, distances, strict=True):
            violations[name] += (not check.is_satisfied) + distance / scale
    strongest_name, *other_names = sorted(
        checks_by_name, key=lambda name: (-violations[name], compute_score(name)), reverse=True
    )
    strongest_checks = checks_by_name[strongest_name]
    return [
        strongest_name,
        *(
            name
            for name in other_names
            if not any(map(_is_clearly_less_feasible, checks_by_name[name], strongest_checks, strict=True))
        ),
    ]


def _is_clearly_less_feasible(check: ConstraintCheck, reference: ConstraintCheck) -> bool:
    """Return whether `check` shows a violation that is not within sampling error of the bound or of `reference`."""
    is_overlapping = check.ci_low <= reference.ci_high and reference.ci_low <= check.ci_high
    return check.is_conclusive and not check.is_satisfied and (reference.is_satisfied or not is_overlapping)


def estimate_gain_over_baselines(
    policy_name: str, baseline_names: Sequence[str], estimate_difference: Callable[[str, str, float], GainEstimate]
) -> GainEstimate:
    """Estimate a policy's gain over the best baseline, where the same episodes selected that baseline.

    The lower limit is the lowest against any baseline (an intersection-union test). Selection biases the gain
    downward, so the upper limit has a Bonferroni correction for the number of baselines that could be the best.

    Args:
        policy_name: The policy whose gain is estimated.
        baseline_names: The result of `rank_baselines`.
        estimate_difference: Maps a policy's name, a baseline's name and a tail probability to the gain.
    """
    if policy_name == baseline_names[0]:
        return GainEstimate(0, 0, 0)
    gain, *other_gains = (
        estimate_difference(policy_name, name, TAIL_PROBABILITY) for name in baseline_names if name != policy_name
    )
    ci_low = float(np.min([estimate.ci_low for estimate in (gain, *other_gains)]))
    if rival_count := sum(other.ci_low < gain.ci_high for other in other_gains):
        gain = estimate_difference(policy_name, baseline_names[0], TAIL_PROBABILITY / (1 + rival_count))
    return gain._replace(ci_low=ci_low)
