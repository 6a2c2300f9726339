"""The section on constraints and Pareto fronts."""

import itertools
from typing import Any, override

import numpy as np
from matplotlib.ticker import PercentFormatter

from ....bridge.protocol.step_data import Float64Array
from ....learner.optimization.pareto import compute_nondominated_mask, find_supported_points
from ....learner.policies.serialization import deserialize_policy
from ....learner.training.objective import Constraint
from ...analysis.multi_objective import MultiObjectiveResults, get_test_estimate, get_test_means
from ...analysis.result_store import PolicyRef
from ...execution.clusters import EpisodeClusters
from ...execution.constraint_checks import check_constraints
from ..charts import Chart, assign_policy_colors
from ..constant_rounding import round_constants
from ..formatting import format_outcome_mean, format_percentage
from ..palette import get_color
from ..rule_sets import FormattedRuleSet, build_glossary_rows, format_rule_set
from .base import ReportSection

_BORDERLINE_TEXT = "too near the bound to be sure"
_MAX_DISPLAYED_LEARNERS = 5
_MAX_PLOTTED_REPEATS = 6
_MIN_LABEL_DISTANCE = 0.05  # Nearer points share a label. The unit is the length of an axis.


class MultiObjectiveSection(ReportSection):
    """The report section on constraint satisfaction and Pareto fronts on the test episodes."""

    name = "multi_objective"

    @property
    def _multi_objective(self) -> MultiObjectiveResults:
        return self.analysis.multi_objective

    @property
    @override
    def title(self) -> str:
        return "The trade-off" if self._multi_objective.tradeoff else "Constraints"

    @override
    def is_applicable(self) -> bool:
        return bool(self._multi_objective.constraints or self._multi_objective.tradeoff)

    @override
    def build_context(self) -> dict[str, Any]:
        context: dict[str, Any] = {}
        if self._multi_objective.constraints:
            context |= self._build_constraint_context()
        if self._multi_objective.tradeoff:
            context |= self._build_front_context()
        return context

    @override
    def build_header_notes(self) -> list[str]:
        """Build a warning if the main policy is feasible on the test episodes but was infeasible in validation."""
        multi_objective = self._multi_objective
        policy_name = self.results.main_policy
        if (
            not multi_objective.constraints
            or not multi_objective.count_infeasible_runs(policy_name)
            or multi_objective.find_violated_constraints(policy_name)
        ):
            return []
        return [
            f"Training had too few episodes to show that any policy of {policy_name} satisfies the constraints, "
            "and so took the most cautious. A larger budget may find a better one."
        ]

    def _build_constraint_context(self) -> dict[str, Any]:
        constraints = self._multi_objective.constraints
        policy_rows = [
            [policy_name, *(self._format_constraint_cell(policy_name, constraint) for constraint in constraints)]
            for policy_name in self.results.policy_names
        ]
        return {
            "constraint_header": ["policy", *(constraint.text for constraint in constraints)],
            "constraint_rows": policy_rows + self._build_rule_set_constraint_rows(),
        }

    def _format_constraint_cell(self, policy_name: str, constraint: Constraint) -> tuple[str, str]:
        """Format whether a policy satisfied `constraint`, with the confidence interval and caveats as details."""
        multi_objective = self._multi_objective
        repeat_count = self.study.repeats
        estimate = multi_objective.get_constraint_mean(policy_name, constraint)
        mean, interval = self._format_estimate(constraint.criterion.outcome, *estimate[:3])
        details = [interval] if interval else []
        if multi_objective.is_borderline(policy_name, constraint):
            details.append(_BORDERLINE_TEXT)
        if repeat_count > 1:
            feasible_count = multi_objective.count_feasible_repeats(policy_name, (constraint,))
            details.append(f"held in {feasible_count} of {repeat_count} repeats")
        is_trained = policy_name in self.study.trained_learners
        if is_trained and (infeasible_count := multi_objective.count_infeasible_runs(policy_name)):
            repeats_text = f" in {infeasible_count} of {repeat_count} repeats" if repeat_count > 1 else ""
            details.append(f"training could not show it to be feasible{repeats_text}")
        status = "held" if multi_objective.is_satisfied(policy_name, constraint) else "not met"
        return f"{status}: {mean}", "; ".join(details)

    def _build_rule_set_constraint_rows(self) -> list[list[Any]]:
        """Build a row of the constraint table for each learner and extractor, pooled over the repeats."""
        results = self.results
        refs_by_label: dict[str, list[PolicyRef]] = {}
        for policy_ref in results.rule_set_refs:
            refs_by_label.setdefault(policy_ref.label, []).append(policy_ref)
        rows = []
        for label, policy_refs in refs_by_label.items():
            repeat_outcomes = list(map(results.store.get_test_outcomes, policy_refs))
            pooled_outcomes = {
                name: np.array([outcomes[name] for outcomes in repeat_outcomes]) for name in repeat_outcomes[0]
            }
            clusters = EpisodeClusters(self.study, [results.test_schedules[ref.repeat] for ref in policy_refs])
            cells = []
            for check in check_constraints(self._multi_objective.constraints, pooled_outcomes, clusters, True):
                outcome = check.constraint.criterion.outcome
                means = pooled_outcomes[outcome].mean(axis=1)
                details = [] if check.is_conclusive else [_BORDERLINE_TEXT]
                if len(means) > 1:
                    details.append(f"held in {sum(map(check.constraint.is_satisfied, means))} of {len(means)} repeats")
                status = "held" if check.is_satisfied else "not met"
                cells.append((f"{status}: {format_outcome_mean(results, outcome, check.mean)}", "; ".join(details)))
            rows.append([label, *cells])
        return rows

    def _format_estimate(self, outcome: str, mean: float, ci_low: float, ci_high: float) -> tuple[str, str]:
        """Format a mean of `outcome` and its confidence interval, which is "" if the formatted bounds are equal."""
        mean_text, low, high = (format_outcome_mean(self.results, outcome, value) for value in (mean, ci_low, ci_high))
        return mean_text, f"{low} to {high}" if low != high else ""

    def _build_front_context(self) -> dict[str, Any]:
        learner_names = self.results.learner_names
        policy_names = [*learner_names[:_MAX_DISPLAYED_LEARNERS], "fixed"]
        rule_sets = {name: self._format_member_rule_sets(name) for name in policy_names if name != "fixed"}
        rule_lists = [rule_set.policy for by_member in rule_sets.values() for rule_set in by_member.values()]
        objective_pairs = itertools.combinations(range(len(self._multi_objective.tradeoff)), 2)
        return {
            "front_charts": [self._plot_pareto_fronts(policy_names, *pair) for pair in objective_pairs],
            "hypervolume_rows": [self._build_hypervolume_row(name) for name in (*learner_names, "fixed")],
            "member_tables": {name: self._build_member_table(name) for name in policy_names},
            "member_rule_sets": rule_sets,
            "glossary_rows": build_glossary_rows(self.results, rule_lists, recordings=[]),
        }

    def _build_hypervolume_row(self, policy_name: str) -> list[str]:
        hypervolumes = self._multi_objective.hypervolumes
        cells = [policy_name, f"{hypervolumes[policy_name].mean():.3f}"]
        if policy_name == "fixed":
            return [*cells, "", ""]
        gain = self._multi_objective.estimate_hypervolume_gain(policy_name)
        gain_text = f"{(hypervolumes[policy_name] - hypervolumes['fixed']).mean():+z.3f}"
        interval_text = f"{gain.ci_low:+z.3f} to {gain.ci_high:+z.3f}" if gain and np.isfinite(gain).all() else ""
        return [*cells, *(text.replace("-", "\N{MINUS SIGN}") for text in (gain_text, interval_text))]

    def _build_member_table(self, policy_name: str) -> tuple[list[str], list[list[Any]]]:
        """Build the header and rows of the table of a policy's Pareto front in repeat 1."""
        multi_objective = self._multi_objective
        outcomes = [criterion.outcome for criterion in multi_objective.tradeoff]
        rows = []
        members = multi_objective.pareto_fronts[policy_name, 1]
        for member_number, member in enumerate(members, 1):
            is_feasible = multi_objective.is_feasible(get_test_means(member))
            number_cell = str(member_number), "" if is_feasible else "violated a constraint on the test"
            mean_cells = [self._format_estimate(outcome, *get_test_estimate(member, outcome)) for outcome in outcomes]
            rules_cell = ""
            if "means" in member.get("rules", {}):
                rule_means = get_test_means(member["rules"])
                rules_cell = ", ".join(format_outcome_mean(self.results, name, rule_means[name]) for name in outcomes)
            rows.append(
                [number_cell, *mean_cells, rules_cell, (self._describe_member(member, members), member["file"])]
            )
        return ["policy", *outcomes, "as rules", "what it is"], rows

    def _describe_member(self, front_member: dict[str, Any], members: list[dict[str, Any]]) -> str:
        """Describe one of the `members` of a Pareto front, and each component if it is a mixture."""
        if front_member["kind"] == "constant":
            policy = deserialize_policy(self.results.store.load_front_member_dict(front_member))
            return round_constants(policy).lines()[0]
        if "mixes" not in front_member:
            return str(front_member["kind"])
        components = (
            f"policy {number} ({self._describe_member(members[number - 1], members)}) "
            f"in {format_percentage(weight)} of episodes"
            for number, weight in front_member["mixes"]
        )
        return f"mixture: {'; '.join(components)}"

    def _format_member_rule_sets(self, policy_name: str) -> dict[int, FormattedRuleSet]:
        """Format the rule sets of repeat 1 by Pareto front member number, omitting constant and mixture policies."""
        return {
            member_number: format_rule_set(self.results, member["rules"])
            for member_number, member in enumerate(self._multi_objective.pareto_fronts[policy_name, 1], 1)
            if "rules" in member and member["kind"] not in ("constant", "mixture")
        }

    def _plot_pareto_fronts(self, policy_names: list[str], x_index: int, y_index: int) -> Chart:
        """Plot the Pareto fronts of `policy_names`, projected on the `tradeoff` objectives `x_index` and `y_index`."""
        results = self.results
        multi_objective = self._multi_objective
        colors = assign_policy_colors(results)
        criteria = multi_objective.tradeoff[x_index], multi_objective.tradeoff[y_index]
        x_outcome, y_outcome = (criterion.outcome for criterion in criteria)
        signs = np.array([criterion.sign for criterion in criteria])
        repeats_text = " Repeats after the first are faint." if self.study.repeats > 1 else ""
        caption = f"Test means of {y_outcome} against {x_outcome}, numbered as in the tables below.{repeats_text}"
        with Chart(caption, height_inches=3.2) as chart:
            axes = chart.axes
            legend_entries = []
            for name, repeat in itertools.product(policy_names, results.repeat_numbers[:_MAX_PLOTTED_REPEATS]):
                points = multi_objective.get_front_points(name, repeat)[:, [x_index, y_index]]
                style: dict[str, Any] = {"color": colors[name], "alpha": 1 if repeat == 1 else 0.3}
                if len(finite_points := points[np.isfinite(points).all(axis=1)]):
                    nondominated_points = finite_points[compute_nondominated_mask(signs * finite_points)]
                    hull = nondominated_points[find_supported_points(signs * nondominated_points)]
                    axes.plot(*hull[hull[:, 0].argsort()].T, linewidth=0.8, **style)
                is_mixture = np.array(["mixes" in member for member in multi_objective.pareto_fronts[name, repeat]])
                (line,) = axes.plot(*points[~is_mixture].T, "o", **style)
                if repeat == 1:
                    legend_entries.append((line, name))
                axes.plot(*points[is_mixture].T, "o", markerfacecolor="none", **style)
            for name in results.policy_names:
                if name not in self.study.trained_learners:
                    x, y = (results.means[name][outcome].mean for outcome in (x_outcome, y_outcome))
                    (line,) = axes.plot(x, y, "x" if name == "untuned" else "D", color=colors[name])
                    legend_entries.append((line, name))
            axis_pairs = (axes.xaxis, axes.axvline), (axes.yaxis, axes.axhline)
            for (axis, draw_line), criterion in zip(axis_pairs, criteria, strict=True):
                axis.set_label_text(f"{criterion.outcome} ({'more' if criterion.is_maximized else 'less'} is better)")
                if criterion.outcome == results.objective.success:
                    axis.set_major_formatter(PercentFormatter(1, decimals=None))
                for constraint in multi_objective.constraints:
                    if constraint.criterion.outcome == criterion.outcome:
                        line = draw_line(constraint.bound, color=get_color("bad"), linestyle=":")
                        legend_entries.append((line, constraint.text))
            axes.margins(0.1)  # room for the labels
            for name in policy_names:
                points = multi_objective.get_front_points(name, 1)[:, [x_index, y_index]]
                _number_points(axes, points, colors[name], is_above=name != "fixed")
            chart.add_legend(legend_entries)
        return chart


def _number_points(axes: Any, points: Float64Array, color: str, is_above: bool) -> None:
    """Label each finite row of `points` with its 1-based number, above or below it. Nearby points share a label."""
    axis_lengths = np.ptp([axes.get_xlim(), axes.get_ylim()], axis=1)
    indices_by_anchor: dict[int, list[int]] = {}
    for index in np.flatnonzero(np.isfinite(points).all(axis=1)).tolist():
        distances = np.abs((points[list(indices_by_anchor)] - points[index]) / axis_lengths).max(axis=1)
        nearby_anchors = itertools.compress(indices_by_anchor, distances < _MIN_LABEL_DISTANCE)
        indices_by_anchor.setdefault(next(nearby_anchors, index), []).append(index)
    for indices in indices_by_anchor.values():
        x_values, y_values = points[indices].T
        axes.annotate(
            ",".join(str(index + 1) for index in indices),
            (x_values.mean(), y_values.max() if is_above else y_values.min()),
            xytext=(0, 4 if is_above else -5),
            textcoords="offset points",
            horizontalalignment="center",
            verticalalignment="bottom" if is_above else "top",
            color=color,
            fontsize="small",
        )
