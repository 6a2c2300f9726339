"""A row of a progress table. This module does not import numba, so any process can read a table."""

from typing import NamedTuple


class ProgressRow(NamedTuple):
    """A summary of consecutive episodes. Scores are in the objective's own units and direction.

    Attributes:
        episodes: The number of episodes that the run has finished.
        algorithm: The name of the algorithm that played the last of them.
        score: The mean of the objective in the row's episodes, including exploratory ones.
        best_score: The best `score` of the stage so far, among the rows that violate the fewest constraints.
    """

    episodes: int
    algorithm: str
    score: float
    best_score: float
