"""Python access to a finished study: its tables as DataFrames, and its report in a notebook."""

import html
from functools import cached_property
from pathlib import Path

import pandas as pd

from ...bridge.errors import TurnlinkError, format_suggestion
from ..analysis import result_tables
from ..analysis.study_analysis import StudyAnalysis
from ..analysis.study_results import StudyResults
from ..config.study import Study
from ..pipeline.result_loading import load_finished_study

_IFRAME_TEMPLATE = (
    '<iframe title="{title}" srcdoc="{page}" sandbox="allow-scripts allow-downloads allow-modals"'
    ' style="width: 100%; height: 80vh; min-height: 30em; border: 0"></iframe>'
)


class Results:
    """The results of a finished study, as returned by `load_results`.

    Each table has the content of the CSV file of the same name, except that text is not escaped for spreadsheets.

    Attributes:
        directory: The study's output directory.
        study: The settings with which the study ran.
        report: The path of report.html.
    """

    def __init__(self, directory: Path, study_results: StudyResults) -> None:
        self.directory = directory
        self.study: Study = study_results.study
        self.report = directory / "report.html"
        self._study_results = study_results
        self._analysis = StudyAnalysis(study_results)

    @cached_property
    def episodes(self) -> pd.DataFrame:
        """The factors and outcomes of each test episode of each policy."""
        return result_tables.build_episode_table(self._study_results)

    @cached_property
    def comparison(self) -> pd.DataFrame:
        """Each policy's mean and its gain over the baseline."""
        return result_tables.build_comparison_table(self._analysis)

    @cached_property
    def outcomes(self) -> pd.DataFrame:
        """The mean, its 95% confidence interval and the quantiles of each outcome of each policy."""
        return result_tables.build_outcome_table(self._study_results)

    @cached_property
    def pairwise(self) -> pd.DataFrame:
        """The gain, win rate and medians of every two policies or rule lists."""
        return result_tables.build_pairwise_table(self._study_results)

    @cached_property
    def effects(self) -> pd.DataFrame:
        """The Sobol indices of each factor, for each outcome of each policy."""
        return result_tables.build_effects_table(self._analysis.sensitivity)

    @cached_property
    def rules(self) -> pd.DataFrame:
        """The size, fidelity and test performance of each extracted rule set."""
        return result_tables.build_rules_table(self._analysis)

    @cached_property
    def crossplay(self) -> pd.DataFrame | None:
        """Each policy's mean against each of its opponents, or None if the study has no `opponent`."""
        adversarial = self._analysis.adversarial
        return result_tables.build_crossplay_table(self._study_results, adversarial) if adversarial else None

    @property
    def front(self) -> pd.DataFrame | None:
        """The test means of each Pareto front member, or None if the study has no `tradeoff`."""
        multi_objective = self._analysis.multi_objective
        return result_tables.build_front_table(multi_objective) if multi_objective.tradeoff else None

    @property
    def duels(self) -> pd.DataFrame:
        """The pairwise comparisons of the learners. `gain` is positive if `first` is better than `second`."""
        rows = [
            (comparison.first_learner_name, comparison.second_learner_name, *comparison.gain)
            for comparison in self._study_results.learner_comparisons
        ]
        return pd.DataFrame(rows, columns=["first", "second", "gain", "gain_low", "gain_high"])

    def curves(self, policy: str | None = None, outcome: str | None = None) -> pd.DataFrame:
        """Compute the mean of an outcome in each bin of each factor.

        Args:
            policy: The name of a policy. Defaults to the report's main policy.
            outcome: The name of an outcome. Defaults to the study's measure.

        Raises:
            TurnlinkError: If the study has no such policy or outcome.
        """
        results = self._study_results
        policy = _validate_name("policy", policy or results.main_policy, results.policy_names)
        outcome = _validate_name("outcome", outcome or results.objective.measure, results.outcome_names)
        rows = []
        if sensitivity := self._analysis.sensitivity:
            for factor, bins in sensitivity.bins_by_factor.items():
                means = sensitivity.compute_marginal_means(policy, outcome, factor)
                rows += [
                    (factor, factor_bin.low, factor_bin.high, *mean)
                    for factor_bin, mean in zip(bins, means, strict=True)
                ]
        return pd.DataFrame(rows, columns=["factor", "from", "to", "mean", "low", "high", "episodes"])

    def __repr__(self) -> str:
        return f"The study {self.study.name}, in {self.directory}\n{self.comparison.to_string(index=False)}"

    def _repr_html_(self) -> str:
        """Return the report in an iframe, which isolates its styles and scripts from the notebook's."""
        if not self.report.is_file():
            return self.comparison.to_html(index=False)
        page = self.report.read_text(encoding="utf-8")
        return _IFRAME_TEMPLATE.format(title=html.escape(self.study.name), page=html.escape(page))


def _validate_name(kind: str, name: str, valid_names: list[str]) -> str:
    """Return `name` if it is in `valid_names`. Otherwise raise an error that refers to it as a `kind`."""
    if name not in valid_names:
        raise TurnlinkError(f"unknown {kind} {name!r}; {format_suggestion(name, valid_names)}")
    return name


def load_results(directory: Path | str) -> Results:
    """Load the last finished run of a study.

    Args:
        directory: The study's output directory, or the path of its report as returned by `run_study`.

    Raises:
        TurnlinkError: If `directory` contains no finished study.
    """
    directory = Path(directory).parent if Path(directory).is_file() else Path(directory)
    return Results(directory, load_finished_study(directory))
