"""The episode counts of a rule extraction. The workflow imports this module, so it must not import slow libraries."""

from ...learner.training.objective import MAX_PARETO_FRONT_SIZE
from ..config.study import Study

EDIT_METHOD = "edit"  # the extractor that starts from the user's rules
_EDIT_TEST_COUNT = 6  # it tests those rules, and the result of each of up to 5 edits

_MIN_RULE_EPISODES = 10  # the minimum of the setting `rule_episodes`
_VALIDATION_BUDGET_DIVISOR = 16
_VALIDATION_EPISODE_COST = 2  # in fitting episodes, because it is recorded and runs in a smaller batch
# A small budget cannot show that a rule is worthless, so validation gets up to this multiple of it, and this count.
_MAX_VALIDATION_MULTIPLE = 4
_SUFFICIENT_VALIDATION_EPISODES = 300
_MIN_MEASUREMENT_EPISODES = 40
_MAX_MEASUREMENT_EPISODES = 1000


def split_extraction_budget(budget: int) -> tuple[int, int]:
    """Return the numbers of episodes that fit a list and that select and prune it, for `rule_episodes` of `budget`."""
    reserved_count = budget // _VALIDATION_BUDGET_DIVISOR
    min_validation_count = min(_MAX_VALIDATION_MULTIPLE * budget, _SUFFICIENT_VALIDATION_EPISODES)
    if reserved_count < min_validation_count:
        return budget, min_validation_count
    return budget - _VALIDATION_EPISODE_COST * reserved_count, reserved_count


def count_measurement_episodes(test_episode_count: int) -> int:
    """Return the maximum number of held-out episodes on which shares and fidelity are measured."""
    return min(max(test_episode_count, _MIN_MEASUREMENT_EPISODES), _MAX_MEASUREMENT_EPISODES)


def count_extraction_episodes(study: Study, test_episode_count: int) -> int:
    """Return the maximum number of episodes that fit and measure one rule list."""
    return sum(split_extraction_budget(study.extraction_budget)) + 2 * count_measurement_episodes(test_episode_count)


def count_edit_test_episodes(method: str, test_episode_count: int) -> int:
    """Return the maximum number of test episodes that the extractor `method` runs to measure edits."""
    return _EDIT_TEST_COUNT * test_episode_count if method == EDIT_METHOD else 0


def count_front_extraction_episodes(study: Study) -> int:
    """Return the maximum number of episodes that fit the rule lists of a Pareto front, which share one budget."""
    member_budgets = {count: get_member_budget(study, count) for count in range(1, MAX_PARETO_FRONT_SIZE + 1)}
    return max(count * sum(split_extraction_budget(budget)) for count, budget in member_budgets.items())


def get_member_budget(study: Study, member_count: int) -> int:
    """Return the `rule_episodes` of each of the `member_count` members of a Pareto front that need extraction."""
    return max(study.extraction_budget // max(member_count, 1), _MIN_RULE_EPISODES)
