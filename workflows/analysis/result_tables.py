"""The tables that a study publishes as CSV files. docs/files.md defines their columns."""

import itertools
import math
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from ..config.sides import DEFAULT_OPPONENT, FINAL_OPPONENT
from ..sensitivity.sobol import SobolIndices
from ..tables import merge_episode_columns
from .adversarial import AdversarialResults
from .distributions import QUANTILES, compute_median, compute_quantiles
from .multi_objective import MultiObjectiveResults, get_test_means
from .policy_comparison import PolicyComparison, PolicyKey, list_comparable_pairs
from .result_store import PolicyRef
from .sensitivity_analysis import GAIN_OUTCOME, SensitivityAnalysis
from .study_analysis import StudyAnalysis
from .study_results import StudyResults

if TYPE_CHECKING:
    from ...learner.policies import RuleList

_RULES_COLUMNS = (
    "policy", "repeat", "method", "rules", "conditions", "longest", "fidelity", "success_rate", "mean", "gain_kept",
)  # fmt: skip
_PAIRWISE_COLUMNS = (
    "first", "first_rules", "second", "second_rules", "gain", "gain_low", "gain_high",
    "win_rate", "win_rate_low", "win_rate_high", "tie_rate", "loss_rate",
    "first_mean", "second_mean", "first_median", "second_median", "episodes",
)  # fmt: skip
_EFFECTS_COLUMNS = (
    "policy", "outcome",
    "factor", "first_order", "first_order_low", "first_order_high", "total", "total_low", "total_high",
    "fit", "explained", "noise", "unexplained", "episodes",
)  # fmt: skip
_CROSSPLAY_COLUMNS = ("policy", "opponent", "repeat", "mean", "episodes", "cases", "policy_chance", "opponent_chance")

# The (estimate, low, high) of every Sobol index of a response that has no metamodel, by fit quality.
_DEFAULT_SOBOL_INDEX = {
    "constant": (0.0, 0.0, 0.0),
    "none": (0.0, 0.0, 1.0),
    "few": (np.nan,) * 3,
    "infinite": (np.nan,) * 3,
}
# effects.csv calls the gain "gain", so a simulator's outcome of that name needs a prefix.
_EFFECTS_OUTCOME_LABELS = {GAIN_OUTCOME: "gain", "gain": "outcome.gain"}


def build_episode_table(results: StudyResults) -> pd.DataFrame:
    """Build episodes.csv, with a row for each test episode of each policy."""
    frames = []
    for name in results.policy_names:
        for repeat, schedule in results.test_schedules.items():
            case_numbers = np.arange(len(schedule.seeds)) + 1
            key_columns = {"policy": name, "repeat": repeat, "case": case_numbers, "seed": schedule.seeds}
            stored_outcomes = results.store.get_test_outcomes(PolicyRef(name, repeat))
            outcomes = {outcome: values[: len(case_numbers)] for outcome, values in stored_outcomes.items()}
            frames.append(pd.DataFrame(merge_episode_columns(key_columns, schedule.factors, outcomes)))
    return pd.concat(frames, ignore_index=True)


def build_outcome_table(results: StudyResults) -> pd.DataFrame:
    """Build outcomes.csv, with the mean, confidence interval and quantiles of each outcome of each policy."""
    probabilities = list(QUANTILES.values())
    rows = [
        (name, outcome, *mean, *compute_quantiles(results.get_outcome_values(name, outcome), probabilities))
        for name, means in results.means.items()
        for outcome, mean in means.items()
    ]
    return pd.DataFrame(rows, columns=["policy", "outcome", "mean", "low", "high", "episodes", *QUANTILES])


def build_pairwise_table(results: StudyResults) -> pd.DataFrame:
    """Build pairwise.csv, with a row for every two policies or rule lists. It has none without an objective."""
    rows = []
    for first, second in list_comparable_pairs(results) if results.has_objective else ():
        comparison = PolicyComparison.from_keys(results, first, second)
        win_rate = comparison.paired_scores.estimate_win_rate(results.is_trained(first.name, second.name))
        _, tie_rate, loss_rate = comparison.paired_scores.compute_rates()
        samples = comparison.values, comparison.reference_values
        statistics = [*(values.mean() for values in samples), *map(compute_median, samples)]
        gain_cells = (value + 0.0 for value in comparison.gain)
        rows.append((*first, *second, *gain_cells, *win_rate[:3], tie_rate, loss_rate, *statistics, win_rate[3]))
    return pd.DataFrame(rows, columns=_PAIRWISE_COLUMNS)


def build_comparison_table(analysis: StudyAnalysis) -> pd.DataFrame:
    """Build comparison.csv, with each policy's mean and its gain over the baseline."""
    results = analysis.results
    objective = results.objective
    rows = []
    for name, gain in results.gains.items():
        training_episode_counts = [results.count_training_episodes(name, repeat) for repeat in results.repeat_numbers]
        row = {
            "policy": name,
            "success_rate": results.means[name][objective.success].mean if objective.success else math.nan,
            # Adding 0.0 turns -0.0 and the baseline's integer 0 into 0.0.
            "gain": gain.gain + 0.0,
            "gain_low": gain.ci_low + 0.0,
            "gain_high": gain.ci_high + 0.0,
            "training_episodes": max(training_episode_counts),
            "measure": objective.measure,
            "mean": results.means[name][objective.measure].mean,
            "against": results.baseline_name,
            "failed": results.count_failures(name)["test_failed"],
        }
        if analysis.adversarial:
            row |= _build_worst_case_columns(analysis.adversarial, name)
        elif analysis.multi_objective.constraints:
            row |= _build_constraint_columns(analysis.multi_objective, name)
        rows.append(row)
    return pd.DataFrame(rows)


def _build_worst_case_columns(adversarial: AdversarialResults, policy_name: str) -> dict[str, Any]:
    gain = adversarial.estimate_worst_case_gain(policy_name)
    return {
        "worst_case": adversarial.get_worst_case_values(policy_name).mean(),
        "worst_case_gain": gain.gain,
        "worst_case_gain_low": gain.ci_low,
        "worst_case_gain_high": gain.ci_high,
        "worst_case_against": adversarial.baseline_name,
    }


def _build_constraint_columns(multi_objective: MultiObjectiveResults, policy_name: str) -> dict[str, Any]:
    columns: dict[str, Any] = {
        "constraints_held": not multi_objective.find_violated_constraints(policy_name),
        "repeats_held": multi_objective.count_feasible_repeats(policy_name, multi_objective.constraints),
    }
    for constraint in multi_objective.constraints:
        estimate = multi_objective.get_constraint_mean(policy_name, constraint)
        columns[f"mean: {constraint.criterion.outcome}"] = estimate.mean
        columns[f"held: {constraint.text}"] = multi_objective.is_satisfied(policy_name, constraint)
    return columns


def build_rules_table(analysis: StudyAnalysis) -> pd.DataFrame:
    """Build rules.csv, with the size, fidelity and test performance of each extracted rule set."""
    results = analysis.results
    rows = [_build_rule_set_row(results, policy_ref) for policy_ref in results.rule_set_refs]
    table = pd.DataFrame(rows, columns=_RULES_COLUMNS)
    if analysis.multi_objective.constraints:
        table["constraints_held"] = [
            analysis.multi_objective.is_feasible(results.store.get_test_outcomes(policy_ref))
            for policy_ref in results.rule_set_refs
        ]
    rows = [_build_rule_set_comparison(results, policy_ref) for policy_ref in results.rule_set_refs]
    return table.join(pd.DataFrame(rows, columns=["terms", "difference", "difference_low", "difference_high"]))


def _build_rule_set_comparison(results: StudyResults, policy_ref: PolicyRef) -> tuple[Any, ...]:
    """Return the number of terms of a rule set, and its gain over its own policy with the confidence limits."""
    name, repeat, method = policy_ref
    rule_list = cast("RuleList", results.load_policy(policy_ref))
    term_count = sum(len(list(rule.iter_input_names())) for rule in rule_list.rules)
    gain = PolicyComparison.from_keys(results, PolicyKey(name, method), PolicyKey(name), [repeat]).gain
    return term_count, *(value + 0.0 for value in gain)


def _build_rule_set_row(results: StudyResults, policy_ref: PolicyRef) -> tuple[Any, ...]:
    objective = results.objective
    extraction = results.extractions[policy_ref]
    outcomes = results.store.get_test_outcomes(policy_ref)
    condition_counts = [len(rule["if"]) for rule in extraction["policy"]["rules"]]
    size_cells = len(condition_counts), sum(condition_counts), max(condition_counts)
    success_rate = outcomes[objective.success].mean() if objective.success else math.nan

    rules_mean = outcomes[objective.measure].mean()
    baseline_mean = results.get_outcome_values(results.baseline_name).mean(axis=1)[policy_ref.repeat - 1]
    policy_gain = float(results.get_outcome_values(policy_ref.name)[policy_ref.repeat - 1].mean()) - float(
        baseline_mean
    )
    is_significant = results.gains[policy_ref.name].ci_low > 0 and 0 < results.objective_sign * policy_gain < math.inf
    gain_fraction = (rules_mean - baseline_mean) / policy_gain if is_significant else math.nan
    return *policy_ref, *size_cells, extraction["fidelity"], success_rate, rules_mean, gain_fraction


def build_effects_table(sensitivity: SensitivityAnalysis | None) -> pd.DataFrame:
    """Build effects.csv, with the Sobol indices of each factor. It has no rows if `sensitivity` is None."""
    if sensitivity is None:
        return pd.DataFrame([], columns=_EFFECTS_COLUMNS)
    rows = []
    for policy_name, outcome in sensitivity.iter_responses():
        result = sensitivity.get_sobol_result(policy_name, outcome)
        outcome_label = _EFFECTS_OUTCOME_LABELS.get(outcome, outcome)
        factor_indices = result.sobol_indices or [
            SobolIndices(factor, *_DEFAULT_SOBOL_INDEX[result.fit_quality] * 2) for factor in sensitivity.factor_names
        ]
        fit_cells = (
            result.fit_quality,
            result.explained_fraction,
            result.noise_fraction,
            result.unexplained_fraction,
            result.episode_count,
        )
        rows += [(policy_name, outcome_label, *indices, *fit_cells) for indices in factor_indices]
    return pd.DataFrame(rows, columns=_EFFECTS_COLUMNS)


def build_crossplay_table(results: StudyResults, adversarial: AdversarialResults) -> pd.DataFrame:
    """Build crossplay.csv: the final matchups on test cases, then each payoff matrix on validation cases."""
    rows = []
    for name, repeat in itertools.product(results.policy_names, results.repeat_numbers):
        for opponent, values in adversarial.get_values_by_opponent(name, repeat).items():
            opponent_label = _format_opponent_label(opponent, name)
            rows.append((name, opponent_label, repeat, values.mean(), len(values), "test", np.nan, np.nan))
    for name, repeat in itertools.product(results.study.trained_learners, results.repeat_numbers):
        history = adversarial.get_double_oracle_history(name, repeat)
        policy_probabilities, opponent_probabilities = history["chances"]
        for (row, column), mean in np.ndenumerate(history["means"]):
            matchup = f"{name} ours {row}", f"{name} theirs {column}"
            probabilities = policy_probabilities[row], opponent_probabilities[column]
            rows.append((*matchup, repeat, mean, history["counts"][row][column], "validation", *probabilities))
    return pd.DataFrame(rows, columns=_CROSSPLAY_COLUMNS)


def _format_opponent_label(opponent_name: str, policy_name: str) -> str:
    if opponent_name == DEFAULT_OPPONENT:
        return opponent_name
    return f"{policy_name} opponent" if opponent_name == FINAL_OPPONENT else f"{opponent_name} to {policy_name}"


def build_front_table(multi_objective: MultiObjectiveResults) -> pd.DataFrame:
    """Build front.csv, with the test means of each Pareto front member and of its rules."""
    rows = []
    for (name, repeat), members in multi_objective.pareto_fronts.items():
        for member_number, member in enumerate(members, 1):
            means = get_test_means(member)
            row = merge_episode_columns({"policy": name, "repeat": repeat, "file": member["file"]}, {}, means)
            rules = member.get("rules", {})
            rule_means = get_test_means(member | rules) if rules else {}
            # An outcome takes precedence over any of the following columns that has the same name.
            row.setdefault("member", member_number)
            row.setdefault("policy_kind", member["kind"])
            row.setdefault("rules_file", rules.get("file", ""))
            for criterion in multi_objective.tradeoff:
                row.setdefault(f"rules: {criterion.outcome}", rule_means.get(criterion.outcome, math.nan))
            if multi_objective.constraints:
                row.setdefault("constraints_held", multi_objective.is_feasible(means))
            rows.append(row)
    return pd.DataFrame(rows)
