"""Detection of test cases that lie outside the training ranges."""

from typing import Any

import numpy as np

from ..analysis.study_results import StudyResults
from ..config.cases import get_factor_domains
from ..config.distributions import compute_factor_range

_TAIL_PROBABILITY = 0.001  # beyond this quantile of an unbounded distribution, a learner has hardly trained


def is_outside_training_range(results: StudyResults, factor: str, values: Any) -> Any:
    """Return a mask of the elements of the array `values` that lie beyond the training range of `factor`."""
    study = results.study
    domain = get_factor_domains(study, results.description).get(factor)
    if domain is None or study.is_sweep or domain == get_factor_domains(study, results.description, "test")[factor]:
        return np.zeros(values.shape, bool)
    if values.dtype.kind == "U":
        return ~np.isin(np.char.lower(values), [str(choice).lower() for choice in domain.choices or ()])
    bounds: Any = domain.choices or compute_factor_range(
        factor, domain, results.description.factors[factor], _TAIL_PROBABILITY
    )
    return (values < min(bounds)) | (values > max(bounds))


def find_extrapolated_episodes(results: StudyResults) -> dict[str, Any]:
    """Return a [repeat, episode] mask of the test episodes outside the training range, for each factor with any."""
    masks = {
        factor: is_outside_training_range(results, factor, results.get_factor_values(factor))
        for factor in results.test_schedules[1].factors
    }
    return {factor: mask for factor, mask in masks.items() if mask.any()}
