"""The sentences that open the report and that `turnlink study` prints when it finishes."""

import math

import numpy as np

from ...learner.training.objective import Constraint
from ..analysis.adversarial import AdversarialResults
from ..analysis.multi_objective import MultiObjectiveResults
from ..analysis.study_analysis import StudyAnalysis
from ..analysis.study_results import StudyResults
from ..statistics import GainEstimate
from .formatting import (
    format_difference,
    format_gain,
    format_measure,
    format_outcome_mean,
    format_policy_mean,
)
from .glossary import Glossary
from .sweep_summary import describe_sweep_size, format_sweep_headline

_MAX_LISTED_BASELINES = 4
_MIN_WIN_RATE = 0.2  # If every worst case is below this, the headline says that the opponent wins.
_BASELINE_DESCRIPTIONS = {"fixed": "the best fixed setting", "untuned": "the simulator's own setting"}


def format_headline(analysis: StudyAnalysis) -> str:
    """Summarize the main result of a study in a few sentences."""
    results = analysis.results
    multi_objective = analysis.multi_objective
    if analysis.adversarial:
        return _format_worst_case_headline(results, analysis.adversarial)
    if results.study.main_learner and (multi_objective.constraints or multi_objective.tradeoff):
        return _format_multi_objective_headline(results, multi_objective, results.study.main_learner)
    return _format_single_objective_headline(results)


def select_worst_case_policy(results: StudyResults) -> str:
    """Return the name of the policy whose worst case the headline of a study with an opponent reports."""
    return results.study.main_learner or next(iter(results.study.baselines), results.main_policy)


def describe_interval_method(results: StudyResults) -> str:
    """Explain how the report's confidence intervals were computed."""
    study = results.study
    if study.is_sweep and not study.opponent:
        return describe_sweep_size(results)
    episodes_text = f"{results.test_episode_count:,} test episodes"
    if results.is_paired:
        pairing_note = (
            "All policies of a repeat played the same cases and seeds, none of which was used in training or selection."
        )
    else:
        cause = "did not repeat episodes from their seeds" if results.description.seeded else "takes no seed"
        pairing_note = f"The simulator {cause}, so episodes are not paired and a rerun will differ."
    if study.repeats == 1:
        return (
            f"With one repeat, confidence intervals are over its {episodes_text}, "
            f"and the spread of training is unmeasured. {pairing_note}"
        )
    width_note = " Two runs make an interval about three times as wide as three would." if study.repeats == 2 else ""
    return (
        f"Confidence intervals are Student's t over {study.repeats} independent training runs, each with "
        f"{episodes_text}, and never narrower than the sampling error of those episodes.{width_note} {pairing_note}"
    )


def _format_single_objective_headline(results: StudyResults) -> str:
    if results.study.is_sweep:
        return format_sweep_headline(results) + _describe_infinite_episodes(results, [results.baseline_name])
    learner_name = results.study.main_learner
    baseline = _describe_baseline(results.baseline_name)
    baseline_mean = format_policy_mean(results, results.baseline_name)
    if learner_name is None:
        return f"This study has no learner; {baseline} reached {baseline_mean}."
    subject = _format_headline_subject(results, learner_name)
    performance = _describe_performance(results, results.get_outcome_values(learner_name).mean())
    gain = describe_gain(results, results.gains[learner_name])
    note = _describe_infinite_episodes(results, [learner_name, results.baseline_name])
    return f"{subject} {performance}, against {baseline_mean} for {baseline}: {gain}.{note}"


def _describe_infinite_episodes(results: StudyResults, policy_names: list[str]) -> str:
    """Return a sentence that counts the infinite values of the measure for `policy_names`, or "" if none."""
    counts = {name: int(np.isinf(results.get_outcome_values(name)).sum()) for name in policy_names}
    if not any(counts.values()):
        return ""
    counts_text = " and ".join(f"{count:,} for “{name}”" for name, count in counts.items())
    episode_count = results.study.repeats * results.test_episode_count
    return f" Of {episode_count:,} episodes, {results.objective.measure} was infinite in {counts_text}."


def _format_worst_case_headline(results: StudyResults, adversarial: AdversarialResults) -> str:
    policy_name = select_worst_case_policy(results)
    baseline_name = adversarial.baseline_name
    worst_case_means = {name: adversarial.get_worst_case_values(name).mean() for name in results.policy_names}
    performance = _describe_performance(results, worst_case_means[policy_name])
    text = f"Against the opponent's best response, the agents of “{policy_name}” {performance}"
    if policy_name != baseline_name:
        baseline_mean = format_measure(results, worst_case_means[baseline_name])
        baseline = _describe_baseline(baseline_name)
        gain = describe_gain(results, adversarial.estimate_worst_case_gain(policy_name))
        text += f", against {baseline_mean} for {baseline} against its own best response: {gain}"
    text += "."
    other_baselines = [name for name in results.study.baselines if name not in (policy_name, baseline_name)]
    for name in other_baselines[:_MAX_LISTED_BASELINES]:
        text += f" The worst case of “{name}” was {format_measure(results, worst_case_means[name])}."
    text += f" Against the default opponent “{policy_name}” reached {format_policy_mean(results, policy_name)}."
    if results.is_success_measure:
        success_rates = worst_case_means.values()
        best_win_rate = max(success_rates) if results.objective.is_maximized else 1 - min(success_rates)
        if best_win_rate < _MIN_WIN_RATE:
            return f"An adaptive opponent simply wins: no tactic that was tried holds against it. {text}"
    return text


def _format_multi_objective_headline(
    results: StudyResults, multi_objective: MultiObjectiveResults, learner_name: str
) -> str:
    """Format the single-objective headline, extended with the constraint results and the Pareto front."""
    violations = multi_objective.find_violated_constraints(learner_name)
    sentences = [_describe_violation(results, multi_objective, learner_name, constraint) for constraint in violations]
    sentences.append(_format_single_objective_headline(results))
    if multi_objective.constraints and not violations:
        constraints_text = " and ".join(constraint.text for constraint in multi_objective.constraints)
        is_borderline = any(
            multi_objective.is_borderline(learner_name, constraint) for constraint in multi_objective.constraints
        )
        sampling_note = ", but only within sampling error" if is_borderline else ""
        sentences.append(f"On the test they satisfied {constraints_text}{sampling_note}.")
    if results.baseline_name != learner_name:
        for constraint in multi_objective.find_violated_constraints(results.baseline_name):
            mean = multi_objective.get_constraint_mean(results.baseline_name, constraint).mean
            mean_text = format_outcome_mean(results, constraint.criterion.outcome, mean)
            sentences.append(f"That baseline did not meet {constraint.text}: it averaged {mean_text}.")
    if multi_objective.tradeoff:
        sentences.append(_describe_pareto_front(results, multi_objective, learner_name))
    return " ".join(sentences)


def _describe_violation(
    results: StudyResults, multi_objective: MultiObjectiveResults, policy_name: str, constraint: Constraint
) -> str:
    """Describe a violation of `constraint`, and whether infeasibility or sampling error is the likely cause."""
    mean = multi_objective.get_constraint_mean(policy_name, constraint).mean
    mean_text = format_outcome_mean(results, constraint.criterion.outcome, mean)
    is_borderline = multi_objective.is_borderline(policy_name, constraint)
    if multi_objective.count_infeasible_runs(policy_name) == results.study.repeats and not is_borderline:
        joint_note = " together with the others" if len(multi_objective.constraints) > 1 else ""
        return (
            f"The constraint {constraint.text} was not met: no policy was found that meets it{joint_note}. "
            f"The nearest was kept, and averaged {mean_text}."
        )
    sampling_note = ", which is within sampling error of the bound" if is_borderline else ""
    return f"The constraint {constraint.text} was not met on the test: the mean was {mean_text}{sampling_note}."


def _describe_pareto_front(results: StudyResults, multi_objective: MultiObjectiveResults, learner_name: str) -> str:
    """Describe the endpoints of the Pareto front of repeat 1, and compare its hypervolume with that of `fixed`."""
    outcomes = [criterion.outcome for criterion in multi_objective.tradeoff]
    first_endpoint, last_endpoint = (
        " with ".join(
            f"{outcome} {format_outcome_mean(results, outcome, mean)}"
            for outcome, mean in zip(outcomes, point, strict=True)
        )
        for point in multi_objective.get_front_points(learner_name, 1)[[0, -1]]
    )
    subject = "The Pareto front" if results.study.repeats == 1 else "In repeat 1 the Pareto front"
    if first_endpoint == last_endpoint:
        text = f"{subject} is one point: {first_endpoint}."
    else:
        text = f"{subject} runs from {first_endpoint} to {last_endpoint}."
    if learner_name == "fixed":
        return text
    hypervolume = multi_objective.hypervolumes[learner_name].mean()
    fixed_hypervolume = multi_objective.hypervolumes["fixed"].mean()
    return f"{text} Its hypervolume is {hypervolume:.2f}, against {fixed_hypervolume:.2f} for constant settings."


def _describe_baseline(baseline_name: str) -> str:
    return _BASELINE_DESCRIPTIONS.get(baseline_name, f"the baseline “{baseline_name}”")


def _format_headline_subject(results: StudyResults, learner_name: str) -> str:
    """Format the headline's grammatical subject, noting repeats that ended with a user's controller or a constant."""
    kept_names = results.list_kept_baselines(learner_name)
    unimproved_count = len(kept_names) or results.count_constant_repeats(learner_name)
    repeat_count = results.study.repeats
    if not unimproved_count:
        return "Adaptive agents" if learner_name == "adaptive" else f"Agents trained by “{learner_name}”"
    learner = "The learner" if learner_name == "adaptive" else f"The learner “{learner_name}”"
    controller_names = " or ".join(f"“{name}”" for name in dict.fromkeys(kept_names))
    result = f"the study's own controller {controller_names}" if kept_names else "a constant setting"
    text = f"{learner} found nothing better than {result}"
    if unimproved_count == repeat_count:
        return f"{text}, whose agents"
    return f"{text} in {unimproved_count} of {repeat_count} repeats. Its agents"


def _describe_performance(results: StudyResults, mean: float) -> str:
    """Return a verb phrase that states `mean`, such as "succeeded in 77.0% of test episodes"."""
    if not results.is_success_measure:
        return f"averaged {format_measure(results, mean)} in {results.objective.measure}"
    verb = "let the other side succeed" if results.objective.is_opposing_side else "succeeded"
    return f"{verb} in {format_measure(results, mean)} of test episodes"


def describe_gain(results: StudyResults, gain: GainEstimate) -> str:
    """Return a noun phrase for `gain`, such as "a gain of 3.0 points (95% interval +1.0 to +5.0)"."""
    if results.is_success_measure:
        unit = "points"
    else:
        unit = Glossary.from_results(results).describe_outcome(results.objective.measure).unit
    unit_suffix = f" {unit}" if unit else ""
    signed_estimate, signed_interval = format_gain(results, gain)
    magnitude, low_magnitude, high_magnitude = (
        format_difference(results, value, with_sign=False, estimate=gain) for value in gain
    )
    if math.isinf(gain.gain) and gain.ci_low == gain.ci_high:
        return f"an infinite {'gain' if gain.gain > 0 else 'loss'}"
    if not math.isfinite(gain.ci_high - gain.ci_low):
        return "no clear difference"
    if gain.ci_low > 0:
        return f"a gain of {magnitude}{unit_suffix} (95% interval {signed_interval})"
    if gain.ci_high < 0:
        return f"a loss of {magnitude}{unit_suffix} (95% interval {high_magnitude} to {low_magnitude})"
    return f"no clear difference ({signed_estimate}{unit_suffix}; the 95% interval {signed_interval} includes 0)"
