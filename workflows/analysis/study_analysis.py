"""The collection of all analyses that apply to a study."""

from functools import cached_property

from .adversarial import AdversarialResults
from .multi_objective import MultiObjectiveResults
from .sensitivity_analysis import SensitivityAnalysis, find_varying_factors
from .study_results import StudyResults


class StudyAnalysis:
    """A study's `results` together with the analyses built on them, each of which is created on first use."""

    def __init__(self, results: StudyResults) -> None:
        self.results = results

    @cached_property
    def adversarial(self) -> AdversarialResults | None:
        """The worst-case analysis, or None if the study has no `opponent`."""
        return AdversarialResults(self.results) if self.results.study.opponent else None

    @cached_property
    def multi_objective(self) -> MultiObjectiveResults:
        """The analysis of constraints and Pareto fronts, which is empty if the study has neither."""
        return MultiObjectiveResults(self.results)

    @cached_property
    def sensitivity(self) -> SensitivityAnalysis | None:
        """The sensitivity analysis, or None if no factor varies between test episodes."""
        factor_values = find_varying_factors(self.results)
        return SensitivityAnalysis(self.results, factor_values) if factor_values else None
