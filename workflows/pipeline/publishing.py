"""The workflow steps that write a study's tables and its report."""

from typing import TYPE_CHECKING

from ...common.storage import to_json
from ..result_paths import SOBOL_INDICES
from ..tables import to_csv_bytes
from .job_context import JobContext
from .jobs import DESCRIBE_JOB
from .plan import SUMMARY_FILE

if TYPE_CHECKING:
    import pandas as pd

    from ..analysis.study_results import StudyResults


# The directories from which `write_report` removes stale files. The job cache keeps their content.
_PUBLISHED_DIRECTORIES = ("policies", "rules", "notes", "replays", "opponents", "pools", "front", "progress")


def write_tables(context: JobContext) -> None:
    """Run the `compare` step, which writes the study's CSV tables and stores its Sobol indices."""
    from ..analysis import result_tables
    from ..analysis.study_analysis import StudyAnalysis

    _check_simulator_unchanged(context)
    results = _load_study_results(context)
    analysis = StudyAnalysis(results)
    # The episode table is by far the largest, so it is written and freed before the metamodels are fitted.
    _write_table(context, "episodes", result_tables.build_episode_table(results))
    tables = {
        "comparison": result_tables.build_comparison_table(analysis),
        "rules": result_tables.build_rules_table(analysis),
        "effects": result_tables.build_effects_table(analysis.sensitivity),
        "outcomes": result_tables.build_outcome_table(results),
        "pairwise": result_tables.build_pairwise_table(results),
    }
    if analysis.sensitivity:  # Stored so that the `report` step need not fit the metamodels again.
        context.write_file(SOBOL_INDICES, to_json("results", {"result": analysis.sensitivity.to_dict()}))
    if analysis.multi_objective.tradeoff:
        tables["front"] = result_tables.build_front_table(analysis.multi_objective)
    if analysis.adversarial:
        tables["crossplay"] = result_tables.build_crossplay_table(results, analysis.adversarial)
    for role, table in tables.items():
        _write_table(context, role, table)


def _write_table(context: JobContext, file_role: str, table: pd.DataFrame) -> None:
    columns = {str(name): table[name].to_numpy() for name in table}
    context.write_file(context.get_file_name(file_role), to_csv_bytes(columns))


def write_report(context: JobContext) -> None:
    """Run the `report` step, which writes report.html, study.json and the summary, and removes stale files."""
    from ..analysis.study_analysis import StudyAnalysis
    from ..config.serialization import PRIVATE_SETTINGS_PATH, serialize_study
    from ..report.comparison_summary import summarize_comparisons
    from ..report.headline import format_headline
    from ..report.page import build_study_record, render_report
    from ..report.rule_warnings import summarize_rule_warnings

    results = _load_study_results(context)
    record = build_study_record(context.study, context.output_directory)
    context.write_file(context.get_file_name("page"), render_report(results, record))
    context.write_file(context.get_file_name("record"), to_json("results", record, indent=1))
    private_record = {
        "settings": serialize_study(context.study, context.output_directory, include_secrets=True),
        "folder": str(context.output_directory),
    }
    context.write_file(PRIVATE_SETTINGS_PATH, to_json("results", private_record))
    analysis = StudyAnalysis(results)
    summary_lines = [format_headline(analysis), *summarize_comparisons(analysis), *summarize_rule_warnings(analysis)]
    context.write_file(SUMMARY_FILE, "\n".join(summary_lines))
    _remove_stale_files(context)


def _remove_stale_files(context: JobContext) -> None:
    """Remove the published files that no job of the current plan produces."""
    published_paths = {"front.csv", "crossplay.csv"}
    for directory in _PUBLISHED_DIRECTORIES:
        files = context.output_directory.glob(f"{directory}/*")
        published_paths.update(file.relative_to(context.output_directory).as_posix() for file in files)
    job_cache = context.plan.job_cache
    job_cache.remove_managed_files(published_paths.difference(job_cache.iter_output_names(context.plan.jobs)))


def _load_study_results(context: JobContext) -> StudyResults:
    """Load the results of all jobs that precede the current job in the plan."""
    from ..analysis.result_store import ResultStore
    from ..analysis.study_results import StudyResults

    upstream_jobs = context.plan.jobs[: context.plan.jobs.index(context.job)]
    output_names = set(context.plan.job_cache.iter_output_names(upstream_jobs))
    # Register even the files that this job does not read: `load_finished_study` finds results through its inputs.
    for name in output_names:
        context.register_input(name)
    return StudyResults(context.study, ResultStore(context.register_input, output_names))


def _check_simulator_unchanged(context: JobContext) -> None:
    """Raise `TurnlinkError` if the simulator, or a source file that an earlier job read, changed during the run."""
    from .simulator_probe import is_simulator_unchanged

    context.check_inputs_current()
    study = context.plan.study
    if study.simulator and not is_simulator_unchanged(study, context.output_directory, context.connection_options):
        context.plan.job_cache.invalidate_job(DESCRIBE_JOB)
        context.check_inputs_current(["the simulator"])
