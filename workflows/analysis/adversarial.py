"""Worst-case results and double oracle diagnostics of a study with an opponent."""

from functools import cached_property
from typing import Any

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ..config.sides import CONSTANT_OPPONENT, DEFAULT_OPPONENT, FINAL_OPPONENT
from ..statistics import TAIL_PROBABILITY, GainEstimate, MeanEstimate, compute_finite_std, estimate_mean
from .baseline_selection import estimate_gain_over_baselines, rank_baselines
from .study_results import StudyResults

_CONVERGENCE_TOLERANCE = 0.05  # The maximum gain from a unilateral deviation, in units of `compute_measure_scale`.


class AdversarialResults:
    """The test results of each policy against its opponents.

    Values are of the study's measure unless an outcome is named. Gains are signed so that higher is better for the
    learning side. An *independent response* is a newly initialized policy trained against one frozen policy of the
    other side.
    """

    def __init__(self, results: StudyResults) -> None:
        self._results = results
        self._store = results.store

    @cached_property
    def _baseline_names(self) -> list[str]:
        results = self._results
        return rank_baselines(results.study, lambda name: results.compute_score(self.get_worst_case_values(name)))

    @property
    def baseline_name(self) -> str:
        """The baseline of worst-case gains: the one with the best worst case on the test episodes."""
        return self._baseline_names[0]

    def get_values_by_opponent(self, policy_name: str, repeat_number: int) -> dict[str, Float64Array]:
        """Return a policy's value in each test episode of `repeat_number`, by opponent name."""
        values_by_opponent = {DEFAULT_OPPONENT: self._results.get_outcome_values(policy_name)[repeat_number - 1]}
        for opponent, outcomes in self._store.get_worst_case_result(policy_name, repeat_number)["outcomes"].items():
            values_by_opponent[opponent] = self._get_measure_values(outcomes)
        return values_by_opponent

    def get_worst_case_values(self, policy_name: str, outcome: str | None = None) -> Float64Array:
        """Return a policy's values of `outcome` against each repeat's best response, indexed [repeat, episode]."""
        outcome = outcome or self._results.objective.measure
        rows = []
        for repeat, default_values in enumerate(self._results.get_outcome_values(policy_name, outcome), 1):
            outcomes_by_opponent = self._store.get_worst_case_result(policy_name, repeat)["outcomes"]
            opponent = self.get_best_response_name(policy_name, repeat)
            rows.append(default_values if opponent == DEFAULT_OPPONENT else outcomes_by_opponent[opponent][outcome])
        return np.array(rows, np.float64)

    def estimate_worst_case_mean(self, policy_name: str, outcome: str) -> MeanEstimate:
        """Estimate the mean of `outcome` against a policy's best responses."""
        values = self.get_worst_case_values(policy_name, outcome)
        is_trained = True  # The best response differs between repeats even if the policy does not.
        is_binary = outcome in self._results.binary_outcomes
        cluster_ids = self._results.clusters.find_ids(outcome, {outcome: values})
        return estimate_mean(values, True, is_trained, is_binary, cluster_ids=cluster_ids)

    def estimate_worst_case_gain(self, policy_name: str) -> GainEstimate:
        """Estimate the gain of a policy's worst case, with a lower limit that holds against every baseline's."""
        return estimate_gain_over_baselines(policy_name, self._baseline_names, self._estimate_worst_case_difference)

    def _estimate_worst_case_difference(
        self, policy_name: str, reference_name: str, tail_probability: float
    ) -> GainEstimate:
        values, reference_values = map(self.get_worst_case_values, (policy_name, reference_name))
        return self._estimate_gain(values, reference_values, tail_probability)

    def get_best_response_name(self, policy_name: str, repeat_number: int) -> str:
        """Return the opponent behind a policy's worst case, as a key of `get_values_by_opponent`."""
        return str(self._store.get_worst_case_result(policy_name, repeat_number)["best"])

    def compute_independent_response_means(self, policy_name: str) -> list[float]:
        """Compute a policy's test mean against each trained independent response of each repeat."""
        return [
            float(values.mean())
            for repeat in self._results.repeat_numbers
            for opponent, values in self.get_values_by_opponent(policy_name, repeat).items()
            if opponent not in (DEFAULT_OPPONENT, FINAL_OPPONENT, CONSTANT_OPPONENT)
        ]

    def get_double_oracle_history(self, policy_name: str, repeat_number: int) -> dict[str, Any]:
        """Return the history of a double oracle run.

        Returns:
            A dict with `steps` (one entry per best response), `means` (the payoff matrix), `counts` (the episode count
            of each payoff), `chances` (each side's mixture probabilities) and `opponent` (the final opponent
            policy).
        """
        return dict(self._store.get_training_history(policy_name, repeat_number)["arms_race"])

    def compute_equilibrium_value(self, policy_name: str, repeat_number: int) -> float:
        """Compute the validation mean of a double oracle run's final pair, from its refined payoff matrix."""
        history = self.get_double_oracle_history(policy_name, repeat_number)
        policy_probabilities, opponent_probabilities = history["chances"]
        return float(policy_probabilities @ np.array(history["means"]) @ opponent_probabilities)

    def get_final_opponent_values(self, policy_name: str) -> Float64Array:
        """Return a trained policy's test values against its final opponent, indexed [repeat, episode]."""
        repeats = self._results.repeat_numbers
        return np.array([self.get_values_by_opponent(policy_name, repeat)[FINAL_OPPONENT] for repeat in repeats])

    def estimate_deviation_gains(self, policy_name: str) -> tuple[GainEstimate, GainEstimate]:
        """Estimate the effect of a unilateral deviation from the final strategy profile to an independent response.

        Returns:
            The learner's gain if the learner deviates, and the learner's gain if the opponent deviates.
        """
        learner_deviation_values = []
        opponent_deviation_values = []
        for repeat in self._results.repeat_numbers:
            learner_outcomes = self._store.get_final_opponent_result(policy_name, repeat)["fresh"]
            learner_deviation_values.append(self._get_measure_values(learner_outcomes))
            opponent = self._store.get_worst_case_result(policy_name, repeat)["best_fresh"]
            opponent_deviation_values.append(self.get_values_by_opponent(policy_name, repeat)[opponent])
        final_opponent_values = self.get_final_opponent_values(policy_name)
        return (
            self._estimate_gain(np.array(learner_deviation_values), final_opponent_values),
            self._estimate_gain(np.array(opponent_deviation_values), final_opponent_values),
        )

    def compute_measure_scale(self, values: Float64Array) -> float:
        """Compute the unit of a tolerance: 1 for success, and otherwise the standard deviation of `values`."""
        return 1 if self._results.is_success_measure else compute_finite_std(values)

    def compute_convergence_tolerance(self, policy_name: str) -> float:
        """Compute the maximum gain from a unilateral deviation for which a double oracle run has converged."""
        return _CONVERGENCE_TOLERANCE * self.compute_measure_scale(self.get_final_opponent_values(policy_name))

    def _get_measure_values(self, outcomes: dict[str, Any]) -> Float64Array:
        return np.array(outcomes[self._results.objective.measure], np.float64)

    def _estimate_gain(
        self, values: Float64Array, reference_values: Float64Array, tail_probability: float = TAIL_PROBABILITY
    ) -> GainEstimate:
        measure = self._results.objective.measure
        cluster_ids = self._results.clusters.find_ids(measure, {measure: values}, {measure: reference_values})
        return self._results.compare_values(values, reference_values, cluster_ids, tail_probability)
