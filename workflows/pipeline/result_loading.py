"""Loading of a finished study from its output directory."""

from pathlib import Path

from ...bridge.errors import TurnlinkError
from ...common.storage import read_json
from ..analysis.result_store import ResultStore
from ..analysis.study_results import StudyResults
from ..config.serialization import PRIVATE_SETTINGS_PATH, deserialize_settings
from ..config.study import Study
from . import legacy_results
from .job_cache import JobCache
from .jobs import REPORT_JOB


def load_finished_study(output_directory: Path) -> StudyResults:
    """Load the results of the last finished run in `output_directory`.

    They are read from the job cache, so they stay consistent even if a later, unfinished run has replaced some files.

    Raises:
        TurnlinkError: If no run has finished in `output_directory`.
    """
    job_cache = JobCache(output_directory)
    if (entry := job_cache.get_latest_entry(REPORT_JOB)) is None:
        if (legacy_study := legacy_results.load_legacy_results(output_directory)) is None:
            raise TurnlinkError(f"{output_directory} contains no finished study; expected a study's output directory")
        return StudyResults(*legacy_study)
    private_record = read_json(job_cache.get_blob_path(entry.output_digests[PRIVATE_SETTINGS_PATH]), "results")
    settings = deserialize_settings(private_record["settings"], output_directory, private_record["folder"])
    store = ResultStore(lambda path: job_cache.get_blob_path(entry.input_digests[path]), entry.input_digests)
    return StudyResults(Study.model_validate(settings), store)
