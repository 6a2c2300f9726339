"""The section on which factors matter, and where the main policy fails."""

import itertools
from typing import Any, override

import numpy as np

from ...analysis.sensitivity_analysis import GAIN_OUTCOME, SensitivityAnalysis
from ...sensitivity.scenario_discovery import ScenarioBox
from ...sensitivity.sobol import SobolIndices, SobolResult
from .. import sobol_summary
from ..charts import Chart
from ..extrapolation import find_extrapolated_episodes
from ..factor_descriptions import format_box
from ..factor_plots import plot_marginal_means, plot_sobol_indices
from ..formatting import format_gain, format_percentage, get_measure_label
from ..heatmaps import plot_heatmaps
from ..outcome_formatter import OutcomeFormatter
from ..sobol_summary import has_significant_effect
from ..sweep_summary import describe_extreme_regions
from .base import ReportSection

_MIN_EVENTS = 20  # With fewer successes or failures than this, even a strong effect may go undetected.
_MAX_FACTORS = 60
_EXPANDED_CURVE_COUNT = 6
_MAX_OUTCOMES = 20
_MAX_LEARNERS = 3
_MAX_PLOTTED_SECONDARY_OUTCOMES = 6
_SECONDARY_CURVE_COUNT = 2


class SensitivitySection(ReportSection):
    """Sobol indices, marginal means, heat maps and the boxes that scenario discovery found."""

    name = "sensitivity"
    title = "Which factors matter"

    @property
    def _sensitivity(self) -> SensitivityAnalysis:
        assert self.analysis.sensitivity
        return self.analysis.sensitivity

    @override
    def is_applicable(self) -> bool:
        return self.analysis.sensitivity is not None

    @override
    def build_context(self) -> dict[str, Any]:
        results = self.results
        sensitivity = self._sensitivity
        main_policy = results.main_policy
        baseline_name = results.baseline_name
        measure = results.objective.measure
        has_gain = main_policy != baseline_name and main_policy in results.learner_names

        responses = [(main_policy, measure)]
        if has_gain:
            responses += [(baseline_name, measure), (main_policy, GAIN_OUTCOME)]
        sobol_results = {
            self._format_response_label(*response): sensitivity.get_sobol_result(*response) for response in responses
        }
        significant_results = {
            label: result for label, result in sobol_results.items() if has_significant_effect(result)
        }

        top_factors = [indices.factor for result in significant_results.values() for indices in result.sobol_indices]
        ranked_factors = list(dict.fromkeys(top_factors + sensitivity.factor_names))[:_MAX_FACTORS]
        curve_policies = list(dict.fromkeys([main_policy, *results.learner_names[:_MAX_LEARNERS], baseline_name]))
        curve_charts = plot_marginal_means(results, sensitivity, measure, ranked_factors, curve_policies)
        heatmap_policies = list(dict.fromkeys([baseline_name, main_policy]))
        return {
            "sensitivity": sensitivity,
            "summaries": [sobol_summary.summarize_effects(label, result) for label, result in sobol_results.items()],
            "sobol_charts": [plot_sobol_indices(label, result) for label, result in significant_results.items()],
            "index_rows_by_response": {
                label: [_build_sobol_index_row(indices) for indices in result.sobol_indices[:_MAX_FACTORS]]
                for label, result in significant_results.items()
            },
            "secondary_outcome_rows": self._build_secondary_outcome_rows(),
            "secondary_outcome_charts": self._plot_secondary_outcomes() if self.study.is_sweep else {},
            "curve_charts": curve_charts[:_EXPANDED_CURVE_COUNT],
            "collapsed_curve_charts": curve_charts[_EXPANDED_CURVE_COUNT:],
            "omitted_factor_count": len(sensitivity.factor_names) - len(ranked_factors),
            "heatmaps": plot_heatmaps(results, sensitivity, heatmap_policies) if sensitivity.heatmap_factors else [],
            "heatmap_reason": self._explain_heatmap_factors(sobol_results[self._format_response_label(*responses[0])]),
            "box_rows_by_direction": {
                direction: self._build_box_rows(measure, boxes)
                for direction, boxes in sensitivity.extreme_boxes.items()
            },
            "low_gain_rows": self._build_box_rows(GAIN_OUTCOME, sensitivity.low_gain_boxes) if has_gain else None,
            "extrapolation_rows": self._build_extrapolation_rows(),
        }

    @override
    def build_header_notes(self) -> list[str]:
        """Build notes on the dominant factors, a sweep's extreme regions, rare events and extrapolation."""
        results = self.results
        sensitivity = self._sensitivity
        notes = []
        sobol_result = sensitivity.get_sobol_result(results.main_policy, results.objective.measure)
        is_significant = has_significant_effect(sobol_result)
        if is_significant and len(sensitivity.factor_names) > 1 and sobol_summary.is_ranking_known(sobol_result):
            notes.append(sobol_summary.describe_dominant_factors(sobol_result, get_measure_label(results)))
        if sobol_result.confounded_factors:
            notes.append(f"For {get_measure_label(results)}, {sobol_summary.describe_confounding(sobol_result)}.")
        if results.is_success_measure and not is_significant and not sobol_result.confounded_factors:
            successes = results.get_outcome_values(results.main_policy)
            event_count, verb = min((int(np.nansum(successes)), "succeeded"), (int(np.nansum(1 - successes)), "failed"))
            if event_count < _MIN_EVENTS < successes.size / 10:
                notes.append(
                    f"Only {event_count} episodes {verb}: too few to tell what matters to that. Try other ranges."
                )
        if self.study.is_sweep:
            notes += describe_extreme_regions(results, sensitivity)
        if extrapolated_factors := list(find_extrapolated_episodes(results)):
            notes.append(f"Some test cases lie beyond the training range of {', '.join(extrapolated_factors)}.")
        return notes

    @property
    def _secondary_outcomes(self) -> list[str]:
        return [outcome for outcome in self.results.outcome_names if outcome != self.results.objective.measure]

    def _format_response_label(self, policy_name: str, outcome: str) -> str:
        if outcome == GAIN_OUTCOME:
            return f"the gain of {policy_name}"
        return f"{outcome} under {policy_name}" if len(self.results.policy_names) > 1 else outcome

    def _explain_heatmap_factors(self, sobol_result: SobolResult) -> str:
        """Return why the heat maps show their two factors, or "". `sobol_result` is of the main policy's measure."""
        if self.study.landscape:
            return "as the study asks"
        if len(self._sensitivity.factor_names) <= 2 or not has_significant_effect(sobol_result):
            return ""
        if sobol_result.major_interactions:
            return "the pair that interacts most"
        return "" if sobol_result.confounded_factors else "the pair that matters most"

    def _build_secondary_outcome_rows(self) -> list[list[str]]:
        """Build a row with the top factors of each of the main policy's outcomes other than the measure."""
        rows = []
        for outcome in self._secondary_outcomes[:_MAX_OUTCOMES]:
            sobol_result = self._sensitivity.get_sobol_result(self.results.main_policy, outcome)
            if has_significant_effect(sobol_result):
                explained = sobol_summary.format_variance_fraction(sobol_result.explained_fraction)
                fit_note = " (a rough fit)" if sobol_result.fit_quality == "rough" else ""
                top_factors = sobol_summary.format_top_factors(sobol_result)
                if sobol_result.confounded_factors:
                    top_factors = f"{sobol_summary.describe_confounding(sobol_result)}; of the others, {top_factors}"
                rows.append([outcome, top_factors, explained + fit_note])
            else:
                rows.append([outcome, sobol_summary.explain_missing_effects(sobol_result), ""])
        return rows

    def _plot_secondary_outcomes(self) -> dict[str, list[Chart]]:
        """Plot the Sobol indices and marginal means of the secondary outcomes that have a significant effect."""
        sensitivity = self._sensitivity
        policy_name = self.results.main_policy
        sensitive_outcomes = (
            outcome
            for outcome in self._secondary_outcomes
            if has_significant_effect(sensitivity.get_sobol_result(policy_name, outcome))
        )
        charts = {}
        for outcome in itertools.islice(sensitive_outcomes, _MAX_PLOTTED_SECONDARY_OUTCOMES):
            sobol_result = sensitivity.get_sobol_result(policy_name, outcome)
            top_factors = [indices.factor for indices in sobol_result.sobol_indices[:_SECONDARY_CURVE_COUNT]]
            charts[outcome] = [
                plot_sobol_indices(self._format_response_label(policy_name, outcome), sobol_result),
                *plot_marginal_means(self.results, sensitivity, outcome, top_factors, [policy_name]),
            ]
        return charts

    def _build_box_rows(self, outcome: str, boxes: list[ScenarioBox]) -> list[list[Any]]:
        """Build a row for each box: its restrictions, its support, and the mean of `outcome` inside and outside."""
        formatter = OutcomeFormatter(self.results, outcome)
        rows = []
        for box in boxes:
            support_cell = format_percentage(box.support), f"{box.inside_mean.episode_count:,} checked"
            mean_cells = formatter.format_estimates([box.inside_mean, box.outside_mean])
            rows.append([format_box(box), support_cell, *mean_cells])
        return rows

    def _build_extrapolation_rows(self) -> list[list[Any]]:
        """Build the rows with each learner's gain within and beyond the training ranges."""
        results = self.results
        masks_by_factor = find_extrapolated_episodes(results)
        if not masks_by_factor or not results.learner_names:
            return []
        is_extrapolated = np.any(list(masks_by_factor.values()), axis=0)
        rows = []
        for location, mask in (("within", ~is_extrapolated), ("beyond", is_extrapolated)):
            if not mask.any():
                continue
            has_enough_episodes = mask.sum(axis=1).min() > 1
            cells = [
                format_gain(results, results.estimate_gain(name, mask)) if has_enough_episodes else "too few episodes"
                for name in results.learner_names
            ]
            rows.append([f"{location} the training ranges", f"{mask.sum():,}", *cells])
        return rows


def _build_sobol_index_row(indices: SobolIndices) -> list[Any]:
    """Build the row with one factor's first-order and total indices."""

    def format_cell(*values: float) -> tuple[str, str]:
        estimate, low, high = (f"{value:z.1%}" if np.isfinite(value) else "" for value in values)
        return estimate, f"{low} to {high}" if low != high else ""

    first_order_cell = format_cell(indices.first_order, indices.first_order_low, indices.first_order_high)
    return [indices.factor, first_order_cell, format_cell(indices.total, indices.total_low, indices.total_high)]
