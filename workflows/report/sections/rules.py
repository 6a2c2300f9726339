"""The section that shows the trained policies as rules."""

import itertools
import math
from functools import cached_property
from typing import Any, override

import numpy as np
import pandas as pd

from ...analysis.policy_comparison import PolicyComparison, PolicyKey, list_common_repeats
from ...analysis.result_store import PolicyRef
from ...analysis.result_tables import build_rules_table
from ...statistics import GainEstimate
from ..charts import Chart, format_count_axis
from ..descriptions.methods import EXTRACTOR_DESCRIPTIONS
from ..formatting import (
    format_comparison_row,
    format_gain,
    format_measure,
    format_percentage,
    format_rate,
    get_gain_unit,
)
from ..glossary import Glossary
from ..palette import get_color, get_series_color
from ..rule_sets import MAX_DISPLAYED_RULES, build_glossary_rows, format_rule_set
from ..rule_warnings import build_rule_warnings
from ..tactic import describe_tactic
from .base import ReportSection

_MAX_LEARNERS = 8
_MAX_REPEATS = 3
_MAX_ROWS = 100
_MIN_PLOTTED_EXTRACTORS = 2  # The table is enough to compare the rule sets of a single extractor.
_MARKERS = "os^Dv*"


class RulesSection(ReportSection):
    """Each learner's extracted rule sets, with their ablation losses, fidelity and test performance."""

    name = "rules"
    title = "Rules"

    @override
    def is_applicable(self) -> bool:
        return bool(self._learner_contexts)

    @override
    def build_context(self) -> dict[str, Any]:
        results = self.results
        rules_table = build_rules_table(self.analysis)
        return {
            "learners": self._learner_contexts,
            "is_grid": bool(Glossary.from_results(results).grid_scenarios),
            "gain_unit": get_gain_unit(results),
            "extractor_descriptions": {
                method: EXTRACTOR_DESCRIPTIONS.get(method, "another package's method") for method in self.study.rules
            },
            "rule_set_rows": [self._build_rule_set_row(row) for row in rules_table.head(_MAX_ROWS).itertuples()],
            "extractor_rows": self._build_extractor_rows(),
            "chart": self._plot_difference_by_term_count(rules_table),
            "is_truncated": len(results.learner_names) > _MAX_LEARNERS or self.study.repeats > _MAX_REPEATS,
        }

    @override
    def build_header_notes(self) -> list[str]:
        """State the main learner's tactic, from its first rule set."""
        context = self._learner_contexts[0]
        if context["name"] != self.study.main_learner or not context["rule_sets"]:
            return []
        policy_ref, rule_set = next(iter(context["rule_sets"].items()))
        repeat_text = f" in repeat {policy_ref.repeat}" if self.study.repeats > 1 else ""
        extraction = self.results.extractions[policy_ref]
        source = "" if extraction.get("exact") else ", as approximated by rules"
        if not (extraction.get("exact") or math.isnan(fidelity := extraction["fidelity"])):
            source += f" that agree with it on {format_rate(fidelity)} of turns"
        return [f"The tactic of “{policy_ref.name}”{repeat_text}{source}: {describe_tactic(rule_set)}."]

    def _build_extractor_rows(self) -> list[list[str]]:
        """Compare every two extractors on the first learner, with simultaneous (Bonferroni) confidence intervals."""
        results = self.results
        keys = [PolicyKey(results.learner_names[0], method) for method in self.study.rules]
        pairs = [pair for pair in itertools.combinations(keys, 2) if list_common_repeats(results, *pair)]
        gains = (PolicyComparison.from_keys(results, *pair).estimate_gain(len(pairs)) for pair in pairs)
        return [
            format_comparison_row(results, first.method, second.method, gain)
            for (first, second), gain in zip(pairs, gains, strict=True)
        ]

    @cached_property
    def _learner_contexts(self) -> list[dict[str, Any]]:
        contexts = map(self._build_learner_context, self.results.learner_names[:_MAX_LEARNERS])
        return [context for context in contexts if context]

    def _build_learner_context(self, learner_name: str) -> dict[str, Any] | None:
        """Build the template variables for a learner's rule sets, skipped extractions and policy text, or None."""
        results = self.results
        store = results.store
        rule_sets = {}
        skip_reasons = {}
        for policy_ref, extraction in results.extractions.items():
            if policy_ref.name != learner_name or policy_ref.repeat > _MAX_REPEATS:
                continue
            if "policy" in extraction:
                recording = store.load_recording(policy_ref) if store.has_recording(policy_ref) else None
                rule_set = format_rule_set(results, extraction, recording)
                rule_sets[policy_ref] = rule_set._replace(warnings=build_rule_warnings(results, policy_ref))
            else:
                skip_reasons[policy_ref] = extraction["reason"]
        policy = results.load_policy(PolicyRef(learner_name, 1))
        policy_lines = policy.lines() if len(policy.lines()) > 1 else []
        if not (rule_sets or skip_reasons or policy_lines):
            return None
        displayed_policies = [rule_set.policy for rule_set in rule_sets.values()] + ([policy] if policy_lines else [])
        recordings = [results.recordings[learner_name], *(rule_set.recording for rule_set in rule_sets.values())]
        return {
            "name": learner_name,
            "rule_sets": rule_sets,
            "skip_reasons": skip_reasons,
            "policy_lines": policy_lines[:MAX_DISPLAYED_RULES],
            "omitted_line_count": len(policy_lines[MAX_DISPLAYED_RULES:]),
            "glossary_rows": build_glossary_rows(results, displayed_policies, recordings),
        }

    def _build_rule_set_row(self, row: Any) -> list[Any]:
        """Build the table cells for one `row` of rules.csv."""
        fidelity = format_percentage(row.fidelity)
        mean: str | tuple[str, str] = format_measure(self.results, row.mean)
        gain_kept = format_percentage(row.gain_kept)
        policy_ref = PolicyRef(row.policy, row.repeat, row.method)
        if build_rule_warnings(self.results, policy_ref):
            mean = str(mean), "worse than its policy or a baseline"
        difference = GainEstimate(row.difference, row.difference_low, row.difference_high)
        is_identical = not row.difference and self.results.extractions[policy_ref].get("exact")
        difference_cell = "the same policy" if is_identical else format_gain(self.results, difference)
        name_cell = row.policy, f"repeat {row.repeat}" if self.study.repeats > 1 else ""
        return [name_cell, row.method, row.rules, row.terms, fidelity, mean, difference_cell, gain_kept]

    def _plot_difference_by_term_count(self, rules_table: pd.DataFrame) -> Chart | None:
        """Plot the gain of the first learner's rule sets over it against their size, if several extractors ran."""
        if rules_table["method"].nunique() < _MIN_PLOTTED_EXTRACTORS:
            return None
        results = self.results
        learner_name = next(name for name in results.learner_names if name in set(rules_table["policy"]))
        learner_rows = rules_table[rules_table["policy"] == learner_name]
        scale, limit = (100, 1) if results.is_success_measure else (1, np.inf)
        caption = (
            f"Each rule set's gain over {learner_name} itself, against its number of terms. "
            "Lines are 95% confidence intervals."
        )
        with Chart(caption) as chart:
            axes = chart.axes
            axes.axhline(0, color=get_color("baseline"), linewidth=1)
            legend_entries = []
            for index, (method, rows) in enumerate(learner_rows.groupby("method", sort=False)):
                color = get_series_color(index)
                bounds = scale * np.clip([rows["difference_low"], rows["difference_high"]], -limit, limit)
                axes.plot([rows["terms"]] * 2, bounds, color=color, linewidth=1, alpha=0.6)
                (line,) = axes.plot(
                    rows["terms"], scale * rows["difference"], _MARKERS[index % len(_MARKERS)], color=color
                )
                legend_entries.append((line, str(method)))
            axes.set_xlim(-0.5, learner_rows["terms"].max() * 1.05 + 1)
            format_count_axis(axes.xaxis, "terms")
            axes.set_ylabel(f"gain, in {get_gain_unit(results)}")
            chart.add_legend(legend_entries)
        return chart
