"""Support for output directories of format version 1, in which each job's file name contains a digest."""

import hashlib
from pathlib import Path
from typing import Any, override

from ...common.storage import read_json
from .. import result_paths
from ..analysis.result_store import ResultStore
from ..config.study import INTERNAL_DIRECTORY, Study
from ..result_paths import format_path, get_arrays_path
from .job_cache import JobCache

RERUN_NOTICE = (
    "These results are from turnlink 0.1, which used a weaker baseline search and did not track the files that the "
    "simulator read, so all jobs will run again. Each existing file is kept until its replacement is complete."
)

_PATH_PATTERNS_BY_STEP = {
    "description": [result_paths.SIMULATOR],
    "tests": [result_paths.TEST_CASES],
    "train": [result_paths.TRAINING_HISTORY, result_paths.POLICY],
    "evaluate": [result_paths.EVALUATION],
    "extract": [result_paths.EXTRACTION],
}


class _LegacyResultStore(ResultStore):
    """A store that converts results of format version 1 to the current format.

    `files_by_path` maps the current path of each result to the version 1 file that holds it.
    """

    def __init__(self, files_by_path: dict[str, Path]) -> None:
        array_files = {get_arrays_path(path): file.with_suffix(".npz") for path, file in files_by_path.items()}
        super().__init__((files_by_path | array_files).__getitem__, files_by_path)

    @override
    def get_simulator_probe(self) -> dict[str, Any]:
        description = super().get_simulator_probe()
        return {"description": description, "follows_seed": description["seeded"]}

    @override
    def get_baseline_selection(self, repeat_number: int) -> dict[str, Any]:
        return {}  # Version 1 had no such step.

    @override
    def _read_policy(self, path: str) -> dict[str, Any]:
        return dict(self._read_result(path)["policy"])


def read_legacy_study_name(output_directory: Path) -> str | None:
    """Return the name of the version 1 study in `output_directory`, or None if there is none."""
    if (output_directory / "study.json").exists() and (output_directory / INTERNAL_DIRECTORY / "receipts").is_dir():
        return str(read_json(output_directory / "study.json", "results")["settings"]["name"])
    return None


def import_legacy_files(job_cache: JobCache) -> None:
    """Add the unmodified files that a version 1 run published to `job_cache`.

    Each such file has a receipt, which contains its path and is named after the SHA-256 of its path and content.
    """
    for receipt_path in (job_cache.output_directory / INTERNAL_DIRECTORY).glob("receipts/[!.]*"):
        name = receipt_path.read_text(encoding="utf-8")
        if (job_cache.output_directory / name).is_file() and not job_cache.is_managed_file(name):
            content = (job_cache.output_directory / name).read_bytes()
            if hashlib.sha256(name.encode() + b"\0" + content).hexdigest() == receipt_path.name:
                job_cache.store_blob(content)


def load_legacy_results(output_directory: Path) -> tuple[Study, ResultStore] | None:
    """Load the study and the job results in `output_directory`, or return None if it has no finished version 1 run."""
    state_directory = output_directory / INTERNAL_DIRECTORY
    if not (report_markers := list(state_directory.glob("report/*.json"))):
        return None
    report_task = read_json(state_directory / "tasks" / f"report-{report_markers[0].name}", "results")
    study = Study.model_validate(read_json(state_directory / "studies" / report_task["settings"], "results")["study"])
    files_by_path = {
        path: output_directory / file
        for input_key, file in report_task["needs"].items()
        for path in _get_current_paths(input_key)
    }
    return study, _LegacyResultStore(files_by_path)


def _get_current_paths(input_key: str) -> list[str]:
    """Return the current paths for an input of the version 1 report, keyed `STEP[/METHOD][/REPEAT][/POLICY]`."""
    step, _, remainder = input_key.partition("/")
    method = ""
    if step == "extract":
        method, _, remainder = remainder.partition("/")
    repeat, _, policy_name = remainder.partition("/")
    return [format_path(pattern, policy_name, int(repeat or 0), method) for pattern in _PATH_PATTERNS_BY_STEP[step]]
