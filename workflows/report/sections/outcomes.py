"""The section that lists every outcome of every policy."""

from typing import Any, override

from ..glossary import Glossary
from ..outcome_formatter import OutcomeFormatter
from .base import ReportSection

_MAX_OUTCOMES = 100
_FAILURE_LABELS = {
    "test_failed": "failed in the test",
    "test_retried": "retried in the test",
    "other_failed": "failed elsewhere",
    "other_retried": "retried elsewhere",
}


class OutcomesSection(ReportSection):
    """The test mean of every outcome, and the counts of failed and retried episodes."""

    name = "outcomes"
    title = "Every outcome"

    @override
    def build_context(self) -> dict[str, Any]:
        outcomes = sorted(self.results.outcome_names, key=lambda name: name != self.results.objective.measure)
        return {
            "outcome_rows": [self._build_outcome_row(outcome) for outcome in outcomes[:_MAX_OUTCOMES]],
            "omitted_outcome_count": len(outcomes[_MAX_OUTCOMES:]),
            "failure_rows": self._build_failure_rows(),
        }

    def _build_outcome_row(self, outcome: str) -> list[Any]:
        results = self.results
        means = [results.means[name][outcome] for name in results.policy_names]
        formatter = OutcomeFormatter(results, outcome)
        cells = []
        for mean, (mean_text, interval_text) in zip(means, formatter.format_estimates(means), strict=True):
            missing_count = self.study.repeats * results.test_episode_count - mean.episode_count
            details = filter(None, [interval_text, f"missing in {missing_count:,}" if missing_count else ""])
            cells.append((mean_text, "; ".join(details)) if mean.episode_count else "never reported")
        return [(formatter.label, Glossary.from_results(results).describe_outcome(outcome).meaning), *cells]

    def _build_failure_rows(self) -> list[list[str]]:
        """Build a row of counts, one for each policy, for each kind of failure that occurred."""
        counts_by_policy = [self.results.count_failures(name) for name in self.results.policy_names]
        return [
            [label, *(f"{counts[key]:,}" for counts in counts_by_policy)]
            for key, label in _FAILURE_LABELS.items()
            if any(counts[key] for counts in counts_by_policy)
        ]
