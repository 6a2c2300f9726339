"""The sentences that open the report of a sweep."""

import numpy as np

from ..analysis.sensitivity_analysis import SensitivityAnalysis
from ..analysis.study_results import StudyResults
from .factor_descriptions import format_box
from .formatting import get_measure_label
from .number_format import format_rounded
from .outcome_formatter import OutcomeFormatter


def format_sweep_headline(results: StudyResults) -> str:
    """State the mean of the measure under the simulator's own settings."""
    measure = results.objective.measure
    estimate = results.means[results.baseline_name][measure]
    if not estimate.episode_count:
        return f"No episode of this sweep gave {measure}."
    if results.is_success_measure:
        mean, ci_low, ci_high = (f"{value:z.1%}" for value in np.clip(estimate[:3], 0, 1))
        performance = f"{mean} were a success"
    else:
        margin = min(estimate.ci_high - estimate.mean, estimate.mean - estimate.ci_low)
        mean, ci_low, ci_high = (format_rounded(value, margin) for value in estimate[:3])
        performance = f"{measure} averaged {mean}" if mean else f"{measure} had no mean"
    interval = f" (95% interval {ci_low} to {ci_high})" if estimate.ci_low < estimate.ci_high else ""
    return f"Over {estimate.episode_count:,} episodes, {performance}{interval}."


def describe_sweep_size(results: StudyResults) -> str:
    """State the number of episodes, and whether a rerun would reproduce them."""
    study = results.study
    repeats_text = f" in each of {study.repeats} repeats" if study.repeats > 1 else ""
    rerun_note = "" if results.is_paired else " The simulator does not follow a seed, so a rerun will differ."
    duplicate_note = (
        f" Another {results.duplicate_episode_count:,} repeated these cases with exactly the same outcomes, "
        "and are not counted."
        if results.duplicate_episode_count
        else ""
    )
    return (
        "This is a plain sweep, in which nothing was trained: "
        f"{results.test_episode_count:,} episodes{repeats_text}.{duplicate_note}{rerun_note}"
    )


def describe_extreme_regions(results: StudyResults, sensitivity: SensitivityAnalysis) -> list[str]:
    """Describe the first box of each direction in `sensitivity.extreme_boxes`, with the means that its table shows."""
    formatter = OutcomeFormatter(results, results.objective.measure)
    measure_label = get_measure_label(results)
    sentences = []
    for direction, boxes in sensitivity.extreme_boxes.items():
        for box in boxes[:1]:
            (inside_mean, _), (outside_mean, _) = formatter.format_estimates([box.inside_mean, box.outside_mean])
            claim = "It does worst" if results.has_objective else f"Of the regions found, the {direction}est is"
            sentences.append(
                f"{claim} where {format_box(box)}: {measure_label} averages {inside_mean} there, "
                f"and {outside_mean} elsewhere."
            )
    return sentences
