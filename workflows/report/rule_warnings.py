"""The warnings about rule lists that are significantly worse than their policy or a baseline."""

from collections.abc import Iterator

from ..analysis.result_store import PolicyRef
from ..analysis.study_analysis import StudyAnalysis
from ..analysis.study_results import StudyResults
from ..config.study import BASELINES
from ..execution.rule_comparison import RuleComparison

_MAX_SUMMARY_LINES = 6


def build_rule_warnings(results: StudyResults, policy_ref: PolicyRef) -> list[str]:
    """Return the warnings about the rule set `policy_ref`, which are also those of its text file."""
    store = results.store
    baseline_outcomes = {
        name: store.get_test_outcomes(PolicyRef(name, policy_ref.repeat))
        for name in (*BASELINES, *results.study.baselines)
    }
    policy_outcomes = store.get_test_outcomes(policy_ref._replace(method=""))
    comparison = RuleComparison(results.study, results.description, results.test_schedules[policy_ref.repeat])
    return comparison.review_extraction(results.extractions[policy_ref], policy_outcomes, baseline_outcomes)


def summarize_rule_warnings(analysis: StudyAnalysis) -> list[str]:
    """Return a line for each of the first rule lists of a study that have warnings, and a count of the others."""
    lines = [f"{label}: {' '.join(warnings)}" for label, warnings in _iter_labeled_warnings(analysis) if warnings]
    if omitted_count := len(lines[_MAX_SUMMARY_LINES:]):
        lines[_MAX_SUMMARY_LINES:] = [f"Other rule lists with such a warning in their text files: {omitted_count}."]
    return lines


def _iter_labeled_warnings(analysis: StudyAnalysis) -> Iterator[tuple[str, list[str]]]:
    """Yield a label and the warnings of each rule list: the learners', the final opponent's and the Pareto fronts'."""
    results = analysis.results
    study = results.study
    for ref in results.rule_set_refs:
        yield f"Rules of {ref.name}, repeat {ref.repeat}, by {ref.method}", build_rule_warnings(results, ref)
    if study.opponent and study.main_learner:
        for method in study.rules:
            extraction = results.store.get_opponent_extraction(study.main_learner, method)
            yield f"Rules of the opponent, by {method}", extraction.get("warnings", [])
    if study.tradeoff:
        for members in analysis.multi_objective.pareto_fronts.values():
            for rules in (member["rules"] for member in members if "rules" in member):
                yield f"Rules in {rules['file']}", rules.get("warnings", [])
