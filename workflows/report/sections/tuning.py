"""The section on the numbers that `tune` has changed."""

from typing import Any, override

from ....learner.loading.rule_text import get_source_text
from ....learner.methods.tune import NUMBERS_SERIES
from ....learner.policies.base import format_number
from ...analysis.result_store import PolicyRef
from ...config.study import get_tuned_reference
from ...result_paths import POLICY_SOURCE_TEXT, format_path
from ..formatting import format_percentage
from .base import ReportSection

_MAX_REPEATS = 5


class TuningSection(ReportSection):
    """Each tuned number before and after tuning, with its importance, and the tuned text."""

    name = "tuning"
    title = "Tuned numbers"

    @property
    def _policy_names(self) -> list[str]:
        return [name for name, learner in self.study.trained_learners.items() if get_tuned_reference(learner)]

    @override
    def is_applicable(self) -> bool:
        return bool(self._policy_names)

    @override
    def build_context(self) -> dict[str, Any]:
        repeats = self.results.repeat_numbers[:_MAX_REPEATS]
        after_headings = [f"after, repeat {repeat}" for repeat in repeats] if len(repeats) > 1 else ["after"]
        return {
            "header": ["number", "bounds", "before", *after_headings, "importance"],
            "policies": list(map(self._build_policy_context, self._policy_names)),
        }

    def _build_policy_context(self, policy_name: str) -> dict[str, Any]:
        results = self.results
        histories = (results.store.get_training_history(policy_name, repeat) for repeat in results.repeat_numbers)
        tables = [history["notes"][NUMBERS_SERIES] for history in histories]
        text = get_source_text(results.load_policy(PolicyRef(policy_name, 1)))
        return {
            "name": policy_name,
            "rows": list(map(_build_number_row, zip(*tables, strict=True))),
            "lines": (text or "").splitlines(),
            "path": format_path(POLICY_SOURCE_TEXT, policy_name, 1),
        }


def _build_number_row(rows_by_repeat: tuple[dict[str, Any], ...]) -> list[Any]:
    """Build the table cells of one number from its notes in each repeat."""
    first_row = rows_by_repeat[0]
    importances = [row["importance"] for row in rows_by_repeat if row["importance"] is not None]
    return [
        first_row["number"],
        f"{format_number(first_row['low'])} to {format_number(first_row['high'])}",
        format_number(first_row["before"]),
        *map(_format_tuned_value, rows_by_repeat[:_MAX_REPEATS]),
        format_percentage(sum(importances) / len(importances)) if importances else "",
    ]


def _format_tuned_value(row: dict[str, Any]) -> str | tuple[str, str]:
    if row["after"] is None:
        return "a mixture"
    text = format_number(row["after"])
    return (text, "at its bound") if row["after"] in (row["low"], row["high"]) else text
