"""The interface of a report section."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ...analysis.study_analysis import StudyAnalysis


class ReportSection(ABC):
    """One section of the report of a study.

    Attributes:
        name: The stem of the template `sections/NAME.html.jinja`, and the suffix of the HTML id `section-NAME`.
    """

    name: ClassVar[str]

    def __init__(self, analysis: StudyAnalysis) -> None:
        self.analysis = analysis
        self.results = analysis.results
        self.study = analysis.results.study

    @property
    @abstractmethod
    def title(self) -> str:
        """The heading of the section."""

    def is_applicable(self) -> bool:
        """Return whether the study has content for this section. If not, no other method is called."""
        return True

    @abstractmethod
    def build_context(self) -> dict[str, Any]:
        """Build the template's variables, other than `results`, `study`, `measure_label` and `study_record`."""

    def build_header_notes(self) -> list[str]:
        """Build the notes and warnings that this section adds below the report's headline."""
        return []
