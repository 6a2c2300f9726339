"""Constraint satisfaction and Pareto front quality on the test episodes."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ...learner.optimization.pareto import compute_hypervolume, compute_ranges
from ...learner.training.objective import Constraint
from ..statistics import GainEstimate, MeanEstimate, estimate_gain
from .study_results import StudyResults


def get_test_means(test_result: Mapping[str, Any]) -> dict[str, float]:
    """Return each outcome's test mean from the `test_result` of a Pareto front member or of its rules."""
    return {name: get_test_estimate(test_result, name)[0] for name in test_result["means"]}


def get_test_estimate(test_result: Mapping[str, Any], outcome: str) -> list[float]:
    """Return the mean of `outcome` and its confidence limits, with NaN for those that `test_result` lacks."""
    return [math.nan if value is None else float(value) for value in test_result["means"][outcome]]


class MultiObjectiveResults:
    """The test results of a study with constraints or multiple objectives.

    Attributes:
        constraints: The bounds on outcome means. May be empty.
        tradeoff: The objectives of the Pareto front. Empty for a single-objective study.
    """

    def __init__(self, results: StudyResults) -> None:
        self._results = results
        self.constraints = results.objective.constraints
        self.tradeoff = results.objective.tradeoff

    def get_constraint_mean(self, policy_name: str, constraint: Constraint) -> MeanEstimate:
        """Return a policy's test mean of the outcome that `constraint` bounds."""
        return self._results.means[policy_name][constraint.criterion.outcome]

    def is_satisfied(self, policy_name: str, constraint: Constraint) -> bool:
        """Return whether `constraint` holds for the mean over the test episodes of all repeats."""
        return constraint.is_satisfied(self.get_constraint_mean(policy_name, constraint).mean)

    def find_violated_constraints(self, policy_name: str) -> list[Constraint]:
        """Return the constraints that a policy's test means violate."""
        return [constraint for constraint in self.constraints if not self.is_satisfied(policy_name, constraint)]

    def is_borderline(self, policy_name: str, constraint: Constraint) -> bool:
        """Return whether the policy's mean is within sampling error of the bound of `constraint`."""
        return not self._results.check_constraints(policy_name)[self.constraints.index(constraint)].is_conclusive

    def is_feasible(self, outcomes: Mapping[str, Any]) -> bool:
        """Return whether all constraints hold for `outcomes`, which maps names to episode values or to means."""
        return all(
            constraint.is_satisfied(float(np.mean(outcomes[constraint.criterion.outcome])))
            for constraint in self.constraints
        )

    def count_feasible_repeats(self, policy_name: str, constraints: tuple[Constraint, ...]) -> int:
        """Count the repeats whose test means satisfy all of `constraints`."""
        means_by_constraint = [
            self._results.get_outcome_values(policy_name, constraint.criterion.outcome).mean(axis=1)
            for constraint in constraints
        ]
        return sum(
            all(map(Constraint.is_satisfied, constraints, repeat_means, strict=True))
            for repeat_means in zip(*means_by_constraint, strict=True)
        )

    def count_infeasible_runs(self, policy_name: str) -> int:
        """Count the training runs that found no policy that satisfied the constraints on the validation cases."""
        return sum(
            not self._results.store.get_training_history(policy_name, repeat)["within_bounds"]
            for repeat in self._results.repeat_numbers
        )

    @cached_property
    def pareto_fronts(self) -> dict[tuple[str, int], list[dict[str, Any]]]:
        """The members of each Pareto front, by (policy name, repeat)."""
        policy_names = self._results.study.trained_learners if self.tradeoff else ()
        return {
            (name, repeat): self._results.store.get_pareto_front(name, repeat)
            for name in policy_names
            for repeat in self._results.repeat_numbers
        }

    def get_front_points(self, policy_name: str, repeat_number: int) -> Float64Array:
        """Return the test means of a Pareto front, indexed [member, objective]."""
        member_means = map(get_test_means, self.pareto_fronts[policy_name, repeat_number])
        return np.array([[means[criterion.outcome] for criterion in self.tradeoff] for means in member_means])

    @cached_property
    def hypervolumes(self) -> dict[str, Float64Array]:
        """The hypervolume of each policy's Pareto front in each repeat, normalized by the bounding box of all fronts.

        Every front includes all mixtures of its members, so that stochastic policies have no advantage over constant
        policies. Members that violate a constraint on the test episodes or have an infinite mean are excluded.
        """
        signs = np.array([criterion.sign for criterion in self.tradeoff])
        points_by_front = {key: signs * self.get_front_points(*key) for key in self.pareto_fronts}
        all_points = np.vstack(list(points_by_front.values()))
        all_points = all_points[np.isfinite(all_points).all(axis=1)]
        if not len(all_points):
            all_points = np.zeros((1, len(signs)))
        hypervolumes: dict[str, list[float]] = {}
        for (policy_name, repeat), points in points_by_front.items():
            feasible_mask = np.isfinite(points).all(axis=1) & [
                self.is_feasible(get_test_means(member)) for member in self.pareto_fronts[policy_name, repeat]
            ]
            normalized_points = (points[feasible_mask] - all_points.min(axis=0)) / compute_ranges(all_points)
            hypervolumes.setdefault(policy_name, []).append(compute_hypervolume(normalized_points))
        return {name: np.array(values) for name, values in hypervolumes.items()}

    def estimate_hypervolume_gain(self, policy_name: str) -> GainEstimate | None:
        """Estimate the gain in hypervolume over `fixed`. Return None for one repeat, which gives no interval."""
        policy_volumes = self.hypervolumes[policy_name]
        fixed_volumes = self.hypervolumes["fixed"]
        return estimate_gain(policy_volumes[None], fixed_volumes[None]) if len(policy_volumes) > 1 else None
