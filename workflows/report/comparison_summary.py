"""The sentences below the headline: the result against the user's controllers, and where the mean misleads."""

from ..analysis.distributions import compute_median
from ..analysis.policy_comparison import PolicyComparison
from ..analysis.study_analysis import StudyAnalysis
from ..analysis.study_results import StudyResults
from .formatting import format_measure, format_rate
from .headline import describe_gain, select_worst_case_policy

_MAX_CONTROLLERS = 4


def select_compared_policies(analysis: StudyAnalysis) -> list[str]:
    """Return the main policy, followed by its references: the best of the user's controllers, and the baseline."""
    results = analysis.results
    study = results.study
    if analysis.adversarial:
        policy_name = select_worst_case_policy(results)
    else:
        policy_name = study.main_learner or next(iter(study.tuned_baselines), results.main_policy)
    controller_names = sorted(
        study.baselines, key=lambda name: results.compute_score(results.get_outcome_values(name)), reverse=True
    )
    baseline_name = (analysis.adversarial or results).baseline_name
    return list(dict.fromkeys([policy_name, *controller_names[:_MAX_CONTROLLERS], baseline_name]))


def summarize_comparisons(analysis: StudyAnalysis) -> list[str]:
    """Return a paragraph for each user's controller, and one for the baseline if its mean and median disagree."""
    results = analysis.results
    if not results.has_objective:
        return []
    policy_name, *reference_names = select_compared_policies(analysis)
    paragraphs = []
    for reference_name in reference_names:
        comparison = _compare_policies(analysis, policy_name, reference_name)
        text = _describe_disagreement(results, comparison, policy_name, reference_name)
        if reference_name in results.study.baselines:
            controller_text = _describe_controller_result(analysis, comparison, policy_name, reference_name)
            text = f"{controller_text} {text or _describe_typical_result(results, comparison, policy_name)}"
        if text:
            paragraphs.append(text)
    return paragraphs


def _compare_policies(analysis: StudyAnalysis, policy_name: str, reference_name: str) -> PolicyComparison:
    """Compare two policies as the headline does: with an opponent, each against its own best response."""
    results = analysis.results
    if not analysis.adversarial:
        return PolicyComparison.from_names(results, policy_name, reference_name)
    values, reference_values = map(analysis.adversarial.get_worst_case_values, (policy_name, reference_name))
    measure = results.objective.measure
    cluster_ids = results.clusters.find_ids(measure, {measure: values}, {measure: reference_values})
    return PolicyComparison(results, values, reference_values, cluster_ids)


def _describe_controller_result(
    analysis: StudyAnalysis, comparison: PolicyComparison, policy_name: str, controller_name: str
) -> str:
    """Compare the means of a policy and a user's controller, or refer to the headline if it does."""
    results = analysis.results
    controller = f"the study's own controller “{controller_name}”"
    if policy_name == results.study.main_learner and controller_name == (analysis.adversarial or results).baseline_name:
        return f"The baseline is {controller}."
    condition = ", with each facing its own best response" if analysis.adversarial else ""
    if not analysis.adversarial and (violations := analysis.multi_objective.find_violated_constraints(controller_name)):
        condition = f", which violated {' and '.join(constraint.text for constraint in violations)}"
    mean, reference_mean = (
        format_measure(results, values.mean()) for values in (comparison.values, comparison.reference_values)
    )
    gain = describe_gain(results, comparison.gain)
    return f"Compared with {controller}{condition}, “{policy_name}” averaged {mean} against {reference_mean}: {gain}."


def _describe_typical_result(results: StudyResults, comparison: PolicyComparison, policy_name: str) -> str:
    """State how often `policy_name`, the first policy of `comparison`, won and lost, and the two medians."""
    win_rate, _, loss_rate = comparison.paired_scores.compute_rates()
    if not win_rate and not loss_rate:
        return "The two tied in every test episode."
    text = (
        f"“{policy_name}” did better in {format_rate(win_rate)} of test episodes and worse in {format_rate(loss_rate)}"
    )
    if results.is_binary_measure:
        return f"{text}."
    return f"{text}, with a median of {' against '.join(_format_medians(results, comparison))}."


def _describe_disagreement(
    results: StudyResults, comparison: PolicyComparison, policy_name: str, reference_name: str
) -> str:
    """Explain that the policy with the worse mean has the better median or win rate, or return "" if it has neither."""
    if not (comparison.contradicts_median or comparison.contradicts_win_rate):
        return ""
    step = -1 if comparison.gain.gain > 0 else 1  # Puts the policy with the worse mean first.
    worse_name, better_name = [policy_name, reference_name][::step]
    win_rate, _, loss_rate = comparison.paired_scores.compute_rates()[::step]
    median, other_median = _format_medians(results, comparison)[::step]
    advantages = []
    if comparison.contradicts_median:
        advantages.append(f"had the better median ({median} against {other_median})")
    if comparison.contradicts_win_rate:
        advantages.append(f"did better in {format_rate(win_rate)} of test episodes")
    cause = (
        f"Its losses, in {format_rate(loss_rate)} of episodes, were larger than its wins."
        if win_rate > loss_rate
        else "The mean is decided by the tails of the distributions."
    )
    return (
        f"The mean and the {'median' if comparison.contradicts_median else 'win rate'} disagree: “{better_name}” had "
        f"the better mean, but “{worse_name}” {' and '.join(advantages)}. {cause}"
    )


def _format_medians(results: StudyResults, comparison: PolicyComparison) -> list[str]:
    return [
        format_measure(results, compute_median(values)) for values in (comparison.values, comparison.reference_values)
    ]
