"""The section on how the policies perform against an adaptive opponent."""

from dataclasses import replace
from typing import Any, override

from ....learner.policies.composite import convert_to_rule_list
from ....learner.policies.serialization import deserialize_policy, serialize_policy
from ...analysis.adversarial import AdversarialResults
from ...analysis.result_store import PolicyRef
from ...config.sides import CONSTANT_OPPONENT, DEFAULT_OPPONENT, FINAL_OPPONENT
from ...result_paths import STRONGEST_OPPONENT, format_path
from ...statistics import GainEstimate
from ..arms_race_chart import plot_arms_race
from ..constant_rounding import round_constants
from ..formatting import format_gain, format_measure, format_percentage, format_policy_mean
from ..headline import select_worst_case_policy
from ..outcome_formatter import OutcomeFormatter
from ..rule_sets import MAX_DISPLAYED_RULES, build_glossary_rows, format_rule_set
from ..viewer.payload import MAX_REPLAY_EPISODES, build_replay_payload
from .base import ReportSection

_MAX_DISPLAYED_POLICIES = 4
_MAX_OUTCOMES = 30
# A wider range among independent responses, in units of `compute_measure_scale`, means that training is unreliable.
_MAX_RESPONSE_RANGE = 0.1
_OPPONENT_LABELS = {
    DEFAULT_OPPONENT: "the default opponent",
    FINAL_OPPONENT: "the final opponent",
    CONSTANT_OPPONENT: "the best constant setting",
}


class AdversarialSection(ReportSection):
    """Worst cases, double oracle progress, payoff matrices and the rules and replays of the best response."""

    name = "adversarial"
    title = "An adaptive opponent"

    @property
    def _adversarial(self) -> AdversarialResults:
        assert self.analysis.adversarial
        return self.analysis.adversarial

    @override
    def is_applicable(self) -> bool:
        return self.analysis.adversarial is not None

    @override
    def build_context(self) -> dict[str, Any]:
        results = self.results
        headline_policy = select_worst_case_policy(results)
        outcomes = results.outcome_names[:_MAX_OUTCOMES]
        trained_policies = [*results.learner_names, "fixed"] if self.study.trained_learners else []
        plotted_policies = trained_policies[:_MAX_DISPLAYED_POLICIES]
        return {
            "baseline_name": self._adversarial.baseline_name,
            "worst_case_rows": [self._build_worst_case_row(policy_name) for policy_name in results.policy_names],
            "round_charts": [plot_arms_race(results, self._adversarial, name) for name in plotted_policies],
            "payoff_tables": {policy_name: self._build_payoff_table(policy_name) for policy_name in plotted_policies},
            "convergence_summary": self._describe_convergence(headline_policy) if self.study.main_learner else "",
            "headline_policy": headline_policy,
            "outcome_rows": [self._build_outcome_row(headline_policy, outcome) for outcome in outcomes],
            "response_rows": [self._build_response_row(headline_policy, repeat) for repeat in results.repeat_numbers],
            "replays": self._build_replay_payload(),
        } | self._build_response_rules_context(headline_policy)

    @override
    def build_header_notes(self) -> list[str]:
        """Warn if the double oracle did not converge, or if the independent responses disagree."""
        notes = []
        main_learner = self.study.main_learner
        if main_learner and (has_converged := self._has_converged(main_learner)) is not True:
            state = "may not have" if has_converged is None else "had not"
            advice = self._format_budget_advice(main_learner)
            notes.append(f"The arms race {state} converged, so a better tactic may exist. {advice}")
        policy_name = select_worst_case_policy(self.results)
        response_means = self._adversarial.compute_independent_response_means(policy_name)
        scale = self._adversarial.compute_measure_scale(self._adversarial.get_worst_case_values(policy_name))
        if max(response_means) - min(response_means) > _MAX_RESPONSE_RANGE * scale:
            low = format_measure(self.results, min(response_means))
            high = format_measure(self.results, max(response_means))
            notes.append(
                f"Independent responses varied widely, from {low} to {high}, "
                "so a larger budget may find a worse case still."
            )
        return notes

    def _build_response_rules_context(self, policy_name: str) -> dict[str, Any]:
        """Build the template variables for the rules of a policy's best response in repeat 1."""
        store = self.results.store
        response = deserialize_policy(store.load_best_response_dict(policy_name, 1))
        exact_rules = convert_to_rule_list(round_constants(response)) if response.signature.outputs else None
        rule_sets = {}
        for method in self.study.rules if self.study.main_learner else ():
            extraction = store.get_opponent_extraction(policy_name, method)
            if exact_rules and extraction.get("exact"):
                extraction = extraction | {"policy": serialize_policy(exact_rules)}
            if "policy" in extraction:
                rule_sets[method] = format_rule_set(self.results, extraction)
        rule_lists = [rule_set.policy for rule_set in rule_sets.values()] or list(filter(None, [exact_rules]))
        return {
            "response": response,
            "response_rule_sets": rule_sets,
            "response_lines": exact_rules.lines()[:MAX_DISPLAYED_RULES] if exact_rules else [],
            # Recordings contain only the learner's inputs, so they cannot supply the ranges of the opponent's.
            "glossary_rows": build_glossary_rows(self.results, rule_lists, recordings=[]),
        }

    def _format_response_label(self, policy_name: str, repeat_number: int) -> str:
        """Name the opponent behind a policy's worst case in one repeat."""
        name = self._adversarial.get_best_response_name(policy_name, repeat_number)
        return _OPPONENT_LABELS.get(name) or name.replace("reply", "independent response")

    def _build_response_row(self, policy_name: str, repeat_number: int) -> list[Any]:
        """Build the row with the name, the test mean and the file of a policy's best response in one repeat."""
        mean = self._adversarial.get_worst_case_values(policy_name)[repeat_number - 1].mean()
        return [
            repeat_number,
            self._format_response_label(policy_name, repeat_number),
            format_measure(self.results, mean),
            format_path(STRONGEST_OPPONENT, policy_name, repeat_number),
        ]

    def _build_worst_case_row(self, policy_name: str) -> list[Any]:
        results = self.results
        adversarial = self._adversarial
        measure = results.objective.measure
        final_opponent_cell = ""
        if policy_name in self.study.trained_learners:
            final_opponent_cell = format_measure(results, adversarial.get_final_opponent_values(policy_name).mean())
        response_means = adversarial.compute_independent_response_means(policy_name)
        low, high = (format_measure(results, mean) for mean in (min(response_means), max(response_means)))
        response_cell = low if low == high else f"{low} to {high}"
        worst_case = adversarial.estimate_worst_case_mean(policy_name, measure)
        (worst_case_cell,) = OutcomeFormatter(results, measure).format_estimates([worst_case])
        labels = {self._format_response_label(policy_name, repeat) for repeat in results.repeat_numbers}
        cells = [
            policy_name,
            format_policy_mean(results, policy_name),
            final_opponent_cell,
            response_cell,
            labels.pop() if len(labels) == 1 else "differs by repeat",
            worst_case_cell,
        ]
        if policy_name == adversarial.baseline_name:
            return [*cells, "", ""]
        return [*cells, *format_gain(results, adversarial.estimate_worst_case_gain(policy_name))]

    def _build_outcome_row(self, policy_name: str, outcome: str) -> list[Any]:
        """Build the row that compares `outcome` against the default opponent and against the best response."""
        formatter = OutcomeFormatter(self.results, outcome)
        default_mean = self.results.means[policy_name][outcome]
        worst_case_mean = self._adversarial.estimate_worst_case_mean(policy_name, outcome)
        return [formatter.label, *formatter.format_estimates([default_mean, worst_case_mean])]

    def _build_payoff_table(self, policy_name: str) -> tuple[list[str], list[list[str]], str]:
        """Build the header, the rows and the equilibrium value of the payoff matrix of repeat 1."""
        history = self._adversarial.get_double_oracle_history(policy_name, 1)
        policy_probabilities, opponent_probabilities = history["chances"]
        row_labels = _format_population_labels("ours", policy_probabilities)
        rows = [
            [label, *(format_measure(self.results, mean) for mean in means)]
            for label, means in zip(row_labels, history["means"], strict=True)
        ]
        value = format_measure(self.results, self._adversarial.compute_equilibrium_value(policy_name, 1))
        return ["policy", *_format_population_labels("theirs", opponent_probabilities)], rows, value

    def _build_replay_payload(self) -> str | None:
        """Build the viewer data for the main learner and the user's baselines, or return None if there are none."""
        study = self.study
        results = self.results
        store = results.store
        runs = {}
        for name in [*filter(None, [study.main_learner]), *study.baselines][:_MAX_DISPLAYED_POLICIES]:
            policy_ref = PolicyRef(name, 1)
            recordings = {
                "its best response": store.load_worst_case_recording(name),
                "the default opponent": store.load_recording(policy_ref),
            }
            if name == study.main_learner and self._adversarial.get_best_response_name(name, 1) != FINAL_OPPONENT:
                recordings["its final opponent"] = store.load_final_opponent_recording(name)
            policy = results.load_policy(policy_ref)
            for opponent_label, recording in recordings.items():
                # A recording's description lacks the field documentation, which the viewer shows.
                description = replace(recording.description, meanings=results.description.meanings)
                runs[f"{name} against {opponent_label}"] = policy, recording._replace(description=description)
        labels = [f"case {index + 1}" for index in range(MAX_REPLAY_EPISODES)]
        return build_replay_payload(study, runs, results.objective.measure, labels) if runs else None

    def _has_opponent_objective(self) -> bool:
        return bool(self.study.opponent and self.study.opponent.objective)

    def _has_converged(self, policy_name: str) -> bool | None:
        """Return whether neither side gains by deviating, or None if the confidence intervals leave that open.

        An opponent with its own objective is not checked.
        """
        learner_gain, (opponent_loss, loss_low, loss_high) = self._adversarial.estimate_deviation_gains(policy_name)
        gains = [learner_gain]
        if not self._has_opponent_objective():
            gains.append(GainEstimate(-opponent_loss, -loss_high, -loss_low))
        tolerance = self._adversarial.compute_convergence_tolerance(policy_name)
        if any(gain.gain > tolerance and gain.ci_low > 0 for gain in gains):
            return False
        return True if all(gain.ci_high <= tolerance for gain in gains) else None

    def _format_budget_advice(self, policy_name: str) -> str:
        """Format a recommendation to increase the budgets, and `opponent.rounds` if a repeat reached that limit."""
        assert self.study.opponent
        last_round = max(
            self._adversarial.get_double_oracle_history(policy_name, repeat)["steps"][-1]["round"]
            for repeat in self.results.repeat_numbers
        )
        rounds_advice = "more opponent.rounds, or " if last_round == self.study.opponent.rounds else ""
        return f"Give it {rounds_advice}a larger budget and opponent.budget."

    def _describe_convergence(self, policy_name: str) -> str:
        """Describe the gain from each side's unilateral deviation, and whether the double oracle converged."""
        learner_text, opponent_text = (
            "{} ({})".format(*format_gain(self.results, gain))
            for gain in self._adversarial.estimate_deviation_gains(policy_name)
        )
        text = (
            "If the learner switches from its equilibrium strategy to an independent response, its gain is "
            f"{learner_text}. If the opponent does, the learner's gain is {opponent_text}."
        )
        if (has_converged := self._has_converged(policy_name)) is None:
            return f"{text} These intervals are too wide to tell whether the arms race had converged."
        if not has_converged:
            return f"{text} So the arms race had not converged. {self._format_budget_advice(policy_name)}"
        if self._has_opponent_objective():
            return f"{text} Our side has little left to gain."
        return (
            f"{text} Neither side has much left to gain, so the arms race had converged, "
            "as far as these methods can tell."
        )


def _format_population_labels(side_label: str, probabilities: list[float]) -> list[str]:
    """Format a payoff matrix label for each policy of one side: `side_label`, its index and any nonzero probability."""
    labels = []
    for index, probability in enumerate(probabilities):
        label = "default opponent" if side_label == "theirs" and index == 0 else f"{side_label} {index}"
        labels.append(f"{label} ({format_percentage(probability)})" if probability else label)
    return labels
