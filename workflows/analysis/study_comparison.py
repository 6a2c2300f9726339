"""Comparison of the results and settings of several finished studies."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ..provenance.fingerprints import hash_json
from ..statistics import GainEstimate, estimate_gain, estimate_unpaired_gain, is_binary_outcome
from .study_results import StudyResults

_COLUMNS = (
    "study", "policy", "measure", "mean", "low", "high", "gain", "gain_low", "gain_high", "against",
    "difference", "difference_low", "difference_high", "paired", "repeats", "episodes",
)  # fmt: skip
_MISSING_DIFFERENCE = GainEstimate(math.nan, math.nan, math.nan)


def compare_studies(studies: Mapping[str, StudyResults]) -> pd.DataFrame:
    """Build a table with a row for each policy of each of `studies`, whose keys are their labels.

    The column `difference` is a policy's mean minus the mean of the same policy and outcome in the first study.
    """
    reference = next(iter(studies.values()))
    rows = []
    for label, results in studies.items():
        measure = results.objective.measure
        is_paired = _has_same_episodes(results, reference)
        for name in results.policy_names:
            is_comparable = (
                results is not reference and name in reference.policy_names and measure in reference.outcome_names
            )
            difference = (
                _estimate_difference(results, reference, name, is_paired) if is_comparable else _MISSING_DIFFERENCE
            )
            mean = results.estimate_mean(name)
            mean_cells = measure, mean.mean, mean.ci_low, mean.ci_high
            gain_cells = *results.gains[name], results.baseline_name
            difference_cells = *difference, is_paired and is_comparable
            rows.append(
                (label, name, *mean_cells, *gain_cells, *difference_cells, results.study.repeats, mean.episode_count)
            )
    return pd.DataFrame(rows, columns=_COLUMNS)


def _has_same_episodes(results: StudyResults, reference: StudyResults) -> bool:
    """Return whether two studies used the same seeds and the same values of their common factors."""
    if not (
        results.is_paired
        and reference.is_paired
        and results.repeat_numbers == reference.repeat_numbers
        and results.block_size == reference.block_size
    ):
        return False
    return all(
        np.array_equal(schedule.seeds, reference_schedule.seeds)
        and all(
            np.array_equal(schedule.factors[factor], reference_schedule.factors[factor])
            for factor in schedule.factors.keys() & reference_schedule.factors.keys()
        )
        for schedule, reference_schedule in zip(
            results.test_schedules.values(), reference.test_schedules.values(), strict=True
        )
    )


def _estimate_difference(
    results: StudyResults, reference: StudyResults, policy_name: str, is_paired: bool
) -> GainEstimate:
    """Estimate a policy's mean measure in `results` minus its mean of the same outcome in `reference`."""
    measure = results.objective.measure
    values = results.get_outcome_values(policy_name)
    reference_values = reference.get_outcome_values(policy_name, measure)
    cluster_ids = results.get_cluster_ids(measure, policy_name), reference.get_cluster_ids(measure, policy_name)
    if is_paired:
        is_binary = is_binary_outcome(np.append(values, reference_values), results.is_success_measure)
        paired_ids = cluster_ids[1] if cluster_ids[0] is None else cluster_ids[0]
        return estimate_gain(values, reference_values, is_binary=is_binary, cluster_ids=paired_ids)
    is_trained = policy_name in results.study.trained_learners
    return estimate_unpaired_gain(
        values, reference_values, is_trained, cluster_ids=cluster_ids, is_success=results.is_success_measure
    )


def find_differing_settings(studies: Mapping[str, StudyResults]) -> dict[str, list[str]]:
    """Return the settings that differ between `studies`: each dotted path, with each study's value as JSON.

    Paths are sorted by depth, so that nested scenario settings follow the top-level ones.
    """
    flat_settings = [dict(_flatten_settings(_get_comparable_settings(results))) for results in studies.values()]
    values_by_path = {
        path: [settings.get(path, "-") for settings in flat_settings]
        for study_settings in flat_settings
        for path in study_settings
    }
    return {
        path: values_by_path[path]
        for path in sorted(values_by_path, key=lambda path: path.count("."))
        if len(set(values_by_path[path])) > 1
    }


def _get_comparable_settings(results: StudyResults) -> dict[str, Any]:
    """Return the settings that affect results, with each column of a design table reduced to its size and hash."""
    settings = results.study.dump_result_settings()
    del settings["name"], settings["unsized"]
    settings.get("simulator", {}).pop("env", None)  # It may contain secrets.
    if len(scenarios := settings.get("scenario", {})) == 1:  # The name of a single scenario is irrelevant.
        (settings["scenario"],) = scenarios.values()
    if isinstance(table := settings["design"], dict):
        settings["design"] = {name: f"{len(column)} rows, {hash_json(column)[:6]}" for name, column in table.items()}
    return settings


def _flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted path and JSON value of each leaf of `settings`."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(value, ensure_ascii=False)
