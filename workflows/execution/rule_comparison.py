"""Comparison of a rule list with other policies on the test episodes, and warnings if it is significantly worse."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import Float64Array
from ...learner.training.criterion import Criterion, evaluate_outcome
from ...learner.training.objective import Constraint
from ...learner.trajectories.schedule import Schedule
from ..config.factories import build_objective
from ..config.study import Study
from ..statistics import GainEstimate, estimate_gain
from .clusters import EpisodeClusters

_RELATIVE_TOLERANCE = 1e-6  # a smaller loss can be the rounding error of a float32 parameter

type Outcomes = Mapping[str, Any]
"""The value of each outcome in each test episode of one repeat, by name."""


class RuleComparison:
    """A comparison of rules with other policies on `schedule`, the test episodes of one repeat of `study`."""

    def __init__(self, study: Study, description: Description, schedule: Schedule) -> None:
        self.objective = build_objective(study, description)
        self.measure = Criterion(self.objective.measure, self.objective.is_maximized)
        self._is_paired = description.seeded
        self._clusters = EpisodeClusters(study, [schedule])

    def estimate_loss(
        self, outcomes: Outcomes, reference_outcomes: Outcomes, criterion: Criterion | None = None, mask: Any = True
    ) -> GainEstimate:
        """Estimate how much worse `outcomes` are than the reference in the episodes in `mask`.

        The default `criterion` is the objective's measure. The replications of a case count as one sample.
        """
        criterion = criterion or self.measure
        scores, reference_scores = (
            criterion.sign * _get_values(columns, criterion)[None] for columns in (outcomes, reference_outcomes)
        )
        is_binary = criterion.outcome == self.objective.success
        columns = {name: np.array(column, np.float64)[None] for name, column in reference_outcomes.items()}
        cluster_ids = self._clusters.find_ids(criterion.outcome, columns | {criterion.outcome: reference_scores})
        return estimate_gain(reference_scores, scores, self._is_paired, mask, is_binary, cluster_ids=cluster_ids)

    def review_extraction(
        self, extraction: Mapping[str, Any], policy_outcomes: Outcomes, baseline_outcomes: Mapping[str, Outcomes]
    ) -> list[str]:
        """Return the warnings of `build_warnings` for `extraction`, a result of the step `extract`, and its own."""
        reference_outcomes = None if extraction.get("exact") else policy_outcomes
        warnings = self.build_warnings(extraction["outcomes"], reference_outcomes, baseline_outcomes)
        return [*warnings, *extraction.get("warnings", ())]

    def build_warnings(
        self, outcomes: Outcomes, policy_outcomes: Outcomes | None, baseline_outcomes: Mapping[str, Outcomes]
    ) -> list[str]:
        """Return a sentence for each way in which the rules with `outcomes` are worse than their policy or a baseline.

        Args:
            outcomes: The outcomes of the rules.
            policy_outcomes: Those of their policy, or None if the rules are its exact form.
            baseline_outcomes: Those of each baseline, by name. Only the best feasible one that is significantly better
                than the rules is named.
        """
        warnings = []
        if policy_outcomes is not None:
            warnings += self.describe_losses(outcomes, policy_outcomes, "their policy")
            warnings += [
                f"These rules violate {constraint.text} on the test, and their policy does not."
                for constraint in self.find_violations(outcomes)
                if constraint not in self.find_violations(policy_outcomes)
            ]
        mean_scores = {
            name: self.measure.sign * _get_values(baseline, self.measure).mean()
            for name, baseline in baseline_outcomes.items()
            if not self.find_violations(baseline)
        }
        for name in sorted(mean_scores, key=lambda name: -mean_scores[name]):
            if sentences := self.describe_losses(outcomes, baseline_outcomes[name], f"the baseline {name}"):
                return warnings + sentences
        return warnings

    def describe_losses(
        self, outcomes: Outcomes, reference_outcomes: Outcomes, reference_label: str, criteria: Sequence[Criterion] = ()
    ) -> list[str]:
        """Return a sentence for each of `criteria` in which `outcomes` are significantly worse than the reference.

        The default criterion is the objective's measure.
        """
        sentences = []
        for criterion in criteria or [self.measure]:
            values, reference_values = (_get_values(columns, criterion) for columns in (outcomes, reference_outcomes))
            loss = self.estimate_loss(outcomes, reference_outcomes, criterion)
            magnitude = np.abs(reference_values[np.isfinite(reference_values)]).max(initial=0)
            mean, reference_mean = np.nanmean(values), np.nanmean(reference_values)
            text = (
                f"These rules are worse than {reference_label}: {criterion.outcome} averaged {mean:zg} on the test, "
                f"against {reference_mean:zg}"
            )
            if criterion.sign * mean == -np.inf and np.isfinite(reference_mean):
                sentences.append(f"{text}.")
            elif loss.ci_low > _RELATIVE_TOLERANCE * magnitude:
                sentences.append(f"{text} (95% interval of the loss: {loss.ci_low:.3g} to {loss.ci_high:.3g}).")
        return sentences

    def find_violations(self, outcomes: Outcomes) -> list[Constraint]:
        return [
            constraint
            for constraint in self.objective.constraints
            if not constraint.is_satisfied(float(_get_values(outcomes, constraint.criterion).mean()))
        ]


def _get_values(outcomes: Outcomes, criterion: Criterion) -> Float64Array:
    return evaluate_outcome(
        {name: np.array(column, np.float64) for name, column in outcomes.items()}, criterion.outcome
    )
