"""The chart of a double oracle run: its rounds on validation cases, then the test of its final pair."""

from typing import Any

import numpy as np

from ...learner.multi_agent.payoff_matrix import LEARNER_SIDE, OPPONENT_SIDE
from ..analysis.adversarial import AdversarialResults
from ..analysis.study_results import StudyResults
from .charts import Chart, assign_policy_colors, format_measure_axis
from .palette import get_color

_MAX_PLOTTED_REPEATS = 10
_MAX_ROUND_TICKS = 5
_STEP_WIDTH = 0.5  # A round has a best response of each side.
_TEST_GAP_FRACTION = 0.1  # The space between the test's markers, as a fraction of the rounds' width.

type LegendEntries = list[tuple[Any, str]]


def plot_arms_race(results: StudyResults, adversarial: AdversarialResults, policy_name: str) -> Chart:
    """Plot the double oracle runs of `policy_name`, and the test results from which convergence is judged."""
    color = assign_policy_colors(results)[policy_name]
    learner_marker, opponent_marker = "^v" if results.objective.is_maximized else "v^"
    side_styles = {
        LEARNER_SIDE: {"marker": learner_marker, "color": color, "label": "our response"},
        OPPONENT_SIDE: {"marker": opponent_marker, "color": get_color("bad"), "label": "their response"},
    }
    repeat_numbers = results.repeat_numbers[:_MAX_PLOTTED_REPEATS]
    round_count = max(
        adversarial.get_double_oracle_history(policy_name, repeat)["steps"][-1]["round"] for repeat in repeat_numbers
    )
    repeats_text = " Each repeat has a line, and the test pools them." if len(repeat_numbers) > 1 else ""
    with Chart(f"The arms race of {policy_name}, round by round, and its test.{repeats_text}") as chart:
        axes = chart.axes
        legend_entries = []
        for repeat in repeat_numbers:
            legend_entries += _plot_rounds(axes, adversarial, policy_name, repeat, side_styles)
        gap = _TEST_GAP_FRACTION * round_count
        rounds_end = round_count + 1
        test_position = rounds_end + 3 * gap
        axes.axvline(rounds_end + gap, color=get_color("border"))
        legend_entries += _plot_test(axes, results, adversarial, policy_name, test_position, gap, side_styles)
        round_ticks = range(1, round_count + 1, -(-round_count // _MAX_ROUND_TICKS))
        axes.set_xticks([*round_ticks, test_position], [*map(str, round_ticks), "test"])
        axes.set_xlim(1 - gap, test_position + 2 * gap)
        axes.set_xlabel("round")
        format_measure_axis(axes.yaxis, results)
        chart.add_legend(legend_entries)
    return chart


def _plot_rounds(
    axes: Any, adversarial: AdversarialResults, policy_name: str, repeat_number: int, side_styles: dict[int, Any]
) -> LegendEntries:
    """Plot each best response at the equilibrium that it answered, and end the line at the refined equilibrium."""
    steps = adversarial.get_double_oracle_history(policy_name, repeat_number)["steps"]
    rounds, sides, response_values, values_after = (
        np.array([step[key] for step in steps]) for key in ("round", "side", "reply", "value")
    )
    positions = rounds + sides * _STEP_WIDTH
    final_value = adversarial.compute_equilibrium_value(policy_name, repeat_number)
    (line,) = axes.plot(
        [*positions, positions[-1] + _STEP_WIDTH],
        [values_after[0], *values_after[:-1], final_value],
        color=side_styles[LEARNER_SIDE]["color"],
    )
    legend_entries = [(line, "equilibrium")]
    for side, style in side_styles.items():
        (line,) = axes.plot(positions[sides == side], response_values[sides == side], linestyle="", alpha=0.75, **style)
        legend_entries.append((line, style["label"]))
    return legend_entries


def _plot_test(
    axes: Any,
    results: StudyResults,
    adversarial: AdversarialResults,
    policy_name: str,
    position: float,
    gap: float,
    side_styles: dict[int, Any],
) -> LegendEntries:
    """Plot the final pair's test mean at `position` and, for the main learner, each side's deviation `gap` from it."""
    final_mean = adversarial.get_final_opponent_values(policy_name).mean()
    (line,) = axes.plot(position, final_mean, "o", color=get_color("ink"))
    legend_entries = [(line, "final pair")]
    if policy_name != results.study.main_learner:
        return legend_entries
    tolerance = adversarial.compute_convergence_tolerance(policy_name)
    band_positions = [position - 1.5 * gap, position + 1.5 * gap]
    band = axes.fill_between(band_positions, final_mean - tolerance, final_mean + tolerance, color=get_color("border"))
    gains = adversarial.estimate_deviation_gains(policy_name)
    for style, offset, gain in zip(side_styles.values(), (-gap, gap), gains, strict=True):
        mean, *limits = final_mean + results.objective_sign * np.array(gain)
        axes.plot([position + offset] * 2, limits, color=style["color"], linewidth=1)
        axes.plot(position + offset, mean, **style)
    return [*legend_entries, (band, "tolerance")]
