"""The messages in which `train` and `evaluate` state whether each constraint held."""

import logging
from collections.abc import Iterable

from ...learner.multi_objective.constraint_check import ConstraintCheck

log = logging.getLogger(__name__)

_MIN_DIGIT_COUNT = 4
_MAX_DIGIT_COUNT = 17


def format_constraint_check(policy_name: str, check: ConstraintCheck, episode_type: str) -> str:
    """Describe `check` in one line. `episode_type` is "validation" or "test"."""
    prefix = f"{policy_name}: the constraint {check.constraint.text}"
    if not check.episode_count:
        return f"{prefix} was not checked: the budget left no {episode_type} episodes"
    # Rounding must not move the mean to the other side of the bound.
    mean_texts = (f"{check.mean:z.{count}g}" for count in range(_MIN_DIGIT_COUNT, _MAX_DIGIT_COUNT + 1))
    mean_text = next(text for text in mean_texts if check.constraint.is_satisfied(float(text)) == check.is_satisfied)
    return (
        f"{prefix} {'held' if check.is_satisfied else 'was violated'}: the mean was {mean_text} "
        f"in {check.episode_count:,} {episode_type} episode{'' if check.episode_count == 1 else 's'}"
        f"{'' if check.is_conclusive else ', which is within sampling error of the bound'}"
    )


def log_constraint_checks(policy_name: str, checks: Iterable[ConstraintCheck], episode_type: str) -> None:
    """Log each of `checks`, as a warning unless it shows conclusively that its constraint held."""
    for check in checks:
        level = logging.INFO if check.is_satisfied and check.is_conclusive else logging.WARNING
        log.log(level, "%s", format_constraint_check(policy_name, check, episode_type))
