"""`turnlink prune`: deleting the results of earlier settings from a study's output directory."""

from pathlib import Path

from ...bridge.errors import TurnlinkError
from ..config.study import Study
from ..pipeline.episode_archive import EpisodeArchive
from ..pipeline.job_cache import read_job_result
from ..pipeline.paths import CHECKPOINT_DIRECTORY
from ..pipeline.plan import SETTINGS_FILE, ExecutionPlan
from ..pipeline.run_request import RunRequest


def prune(directory: str | Path, episodes: bool = False, dry_run: bool = False) -> int:
    """Delete what the latest run in `directory` does not need from `.turnlink/`, and return the number of bytes.

    The study stays up to date, an interrupted run still resumes, and no published file is deleted.

    Args:
        directory: The output directory of a study.
        episodes: Whether to also delete the episodes that a larger `budget` or `test_episodes` would reuse.
        dry_run: Whether only to count the bytes.

    Raises:
        TurnlinkError: If `directory` holds no study, or the study is running.
    """
    output_directory = Path(directory)
    if not (output_directory / SETTINGS_FILE).exists():
        raise TurnlinkError(f"{directory} is not the output directory of a study: it has no {SETTINGS_FILE}")
    request = RunRequest.for_current_process("", {}, output_directory)
    request.acquire_lock()
    try:
        paths = _list_obsolete_files(output_directory, episodes)
        byte_count = sum(path.stat().st_size for path in paths)
        for path in [] if dry_run else paths:
            path.unlink()
    finally:
        request.release_lock()
    return byte_count


def _list_obsolete_files(output_directory: Path, include_episodes: bool) -> list[Path]:
    settings = read_job_result(output_directory / SETTINGS_FILE)
    plan = ExecutionPlan(Study.model_validate(settings["study"]), output_directory)
    plan.learners_with_inputs = settings["sensing"]
    archive = EpisodeArchive(output_directory)
    checkpoint_directory = output_directory / CHECKPOINT_DIRECTORY
    needed_paths = {checkpoint_directory / job.name for job in plan.jobs}
    if not include_episodes:
        needed_paths.update(path for job in plan.jobs for path in archive.list_files(job))
    episode_paths = {*archive.directory.glob("*"), *checkpoint_directory.glob("*")}
    return [*plan.job_cache.list_obsolete_files(plan.jobs), *episode_paths - needed_paths]
