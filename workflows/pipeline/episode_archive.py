"""The checkpoints of finished jobs, from which a job with a larger `budget` or `test_episodes` restores episodes."""

import shutil
from pathlib import Path
from typing import Any

from ...common.storage import open_atomic_writer, retry_on_permission_error
from ..config.study import INTERNAL_DIRECTORY
from ..provenance.fingerprints import hash_json
from .jobs import Job


class EpisodeArchive:
    """Holds one checkpoint for each job of an output directory, named by the job and its episodes' dependencies."""

    def __init__(self, output_directory: Path) -> None:
        self.directory = output_directory / INTERNAL_DIRECTORY / "episodes"

    def list_files(self, job: Job) -> list[Path]:
        return list(self.directory.glob(f"{job.name}.*"))

    def restore_checkpoint(self, job: Job, dependencies: list[Any], checkpoint_path: Path) -> None:
        """Move the episodes of `job` to `checkpoint_path`, if they were stored with the same `dependencies`."""
        archive_path = self._get_path(job, dependencies)
        if not archive_path.exists():
            return
        with open_atomic_writer(checkpoint_path) as merged_file:
            # The checkpoint of an interrupted run comes last, because it may end with a partial record.
            for path in filter(Path.exists, (archive_path, checkpoint_path)):
                with path.open("rb") as file:
                    shutil.copyfileobj(file, merged_file)
        archive_path.unlink()

    def store_checkpoint(self, job: Job, dependencies: list[Any], checkpoint_path: Path) -> None:
        """Replace the stored episodes of `job` by those in `checkpoint_path`, which is removed."""
        for path in self.list_files(job):
            path.unlink()
        if checkpoint_path.exists():
            self.directory.mkdir(exist_ok=True)
            retry_on_permission_error(lambda: checkpoint_path.replace(self._get_path(job, dependencies)))

    def _get_path(self, job: Job, dependencies: list[Any]) -> Path:
        return self.directory / f"{job.name}.{hash_json(dependencies)}"
