"""Assembly of report.html and study.json."""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

from markupsafe import Markup

from ..analysis.study_analysis import StudyAnalysis
from ..analysis.study_results import StudyResults
from ..config.serialization import serialize_study
from ..config.study import Study
from ..provenance.fingerprints import get_plugin_version
from .comparison_summary import summarize_comparisons
from .formatting import get_measure_label
from .headline import describe_interval_method, format_headline
from .rule_warnings import summarize_rule_warnings
from .sections.adversarial import AdversarialSection
from .sections.algorithms import AlgorithmsSection
from .sections.base import ReportSection
from .sections.behavior import BehaviorSection
from .sections.distributions import DistributionsSection
from .sections.gains import GainsSection
from .sections.multi_objective import MultiObjectiveSection
from .sections.outcomes import OutcomesSection
from .sections.overview import OverviewSection
from .sections.replays import ReplaysSection
from .sections.rules import RulesSection
from .sections.sensitivity import SensitivitySection
from .sections.settings import SettingsSection
from .sections.training import TrainingSection
from .sections.tuning import TuningSection
from .templates import render_template

SECTION_TYPES: tuple[type[ReportSection], ...] = (
    OverviewSection,
    GainsSection,
    AdversarialSection,
    MultiObjectiveSection,
    DistributionsSection,
    OutcomesSection,
    SensitivitySection,
    TuningSection,
    RulesSection,
    BehaviorSection,
    ReplaysSection,
    AlgorithmsSection,
    TrainingSection,
    SettingsSection,
)
"""The sections of the report, in page order."""

_LIBRARIES = ("turnlink", "numpy", "numba", "scipy", "scikit-learn", "jax", "optax", "pyzmq", "msgpack", "snakemake")


def build_study_record(study: Study, output_directory: Path) -> dict[str, Any]:
    """Build the content of study.json: the study's settings, and the versions of the libraries and plugins it used."""
    versions = {name: version(name) for name in _LIBRARIES} | {"python": platform.python_version()}
    plugin_keys = [("extractor", name) for name in study.rules]
    for learner in study.learners.values():
        if learner.view:
            plugin_keys.append(("view", learner.view))
        if ":" not in learner.method:  # A method given as `file:name` belongs to no package.
            plugin_keys.append(("method", learner.method))
    packages = filter(None, (get_plugin_version(*plugin_key) for plugin_key in plugin_keys))
    return {
        "settings": serialize_study(study, output_directory),
        "versions": versions | dict(package.split() for package in packages),
    }


def render_report(results: StudyResults, study_record: dict[str, Any]) -> str:
    """Render report.html from a study's `results` and the output of `build_study_record`."""
    analysis = StudyAnalysis(results)
    shared_context = {
        "results": results,
        "study": results.study,
        "measure_label": get_measure_label(results),
        "study_record": study_record,
    }
    rendered_sections = []
    header_notes = []
    for section_type in SECTION_TYPES:
        section = section_type(analysis)
        if section.is_applicable():
            html = render_template(f"sections/{section.name}.html.jinja", **shared_context, **section.build_context())
            rendered_sections.append({"name": section.name, "title": section.title, "html": Markup(html)})
            header_notes += section.build_header_notes()
    return render_template(
        "report.html.jinja",
        title=results.study.name,
        headline=format_headline(analysis),
        comparisons=summarize_comparisons(analysis),
        header_notes=[*header_notes, *summarize_rule_warnings(analysis)],
        interval_method=describe_interval_method(results),
        sections=rendered_sections,
    )
