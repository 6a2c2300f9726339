"""`turnlink compare`: compare the results of finished studies."""

from pathlib import Path

import pandas as pd

from ...bridge.errors import TurnlinkError
from ..analysis.study_comparison import compare_studies
from ..analysis.study_results import StudyResults
from ..pipeline.result_loading import load_finished_study


def compare(*directories: Path | str) -> pd.DataFrame:
    """Compare finished studies.

    Args:
        directories: The output directories of the studies. The first is the reference.

    Returns:
        A row for each policy of each study, with its mean, its gain and its difference from the reference study.

    Raises:
        TurnlinkError: If `directories` is empty, repeats a directory or has one without a finished study.
    """
    return compare_studies(load_finished_studies(*directories))


def load_finished_studies(*directories: Path | str) -> dict[str, StudyResults]:
    """Load the study in each of `directories`, keyed by the unresolved path in POSIX form."""
    labels = [Path(directory).as_posix() for directory in directories]
    if not labels:
        raise TurnlinkError("no studies to compare; expected at least one output directory")
    if len(set(labels)) < len(labels):
        raise TurnlinkError(f"duplicate output directory {max(labels, key=labels.count)}; expected unique directories")
    return {label: load_finished_study(Path(label)) for label in labels}
