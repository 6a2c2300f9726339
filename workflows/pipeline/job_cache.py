"""The content-addressed cache of job results, stored in the output directory. It never affects a result.

Every file that a job writes is also stored as a blob under its digest. A replaced file can therefore be restored, and a
job that has run before is not run again. A file without a blob belongs to the user and is never overwritten.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ...bridge.errors import TurnlinkError
from ...common.storage import open_atomic_writer, read_json, retry_on_permission_error, write_json
from ..config.study import INTERNAL_DIRECTORY
from ..provenance.fingerprints import hash_bytes, hash_file, hash_json
from .jobs import Job


class JobCacheEntry(NamedTuple):
    """The record of one run of a job.

    Attributes:
        dependency_digest: The digest of the job's settings and code.
        input_digests: The digest of each input file, by its path relative to the output directory.
        output_digests: The digest of each output file, by its path relative to the output directory.
        source_digests: The digest of each source of the job's user code or, for `describe`, of the simulator.
    """

    dependency_digest: str
    input_digests: dict[str, str]
    output_digests: dict[str, str]
    source_digests: dict[str, str]


class JobCache:
    """The cache entries and blobs of one output directory."""

    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory
        self._state_directory = output_directory / INTERNAL_DIRECTORY

    def get_latest_entry(self, job: Job) -> JobCacheEntry | None:
        return self._read_entry(self._get_latest_entry_path(job))

    def find_matching_entry(
        self, job: Job, dependency_digest: str, input_digests: Mapping[str, str]
    ) -> JobCacheEntry | None:
        """Return the entry of the last run of `job` that had these dependencies and inputs, if any."""
        return self._read_entry(self._get_archived_entry_path(job, dependency_digest, input_digests))

    def _get_latest_entry_path(self, job: Job) -> Path:
        return self._state_directory / "ledger" / f"{job.name}.json"

    def _get_archived_entry_path(self, job: Job, dependency_digest: str, input_digests: Mapping[str, str]) -> Path:
        cache_key = hash_json([dependency_digest, sorted(input_digests.items())])
        return self._state_directory / "ledger" / "all" / f"{job.name}-{cache_key}.json"

    def _read_entry(self, path: Path) -> JobCacheEntry | None:
        if not path.exists():
            return None
        stored = read_json(path, "results")["entry"]
        return JobCacheEntry(stored["depends_on"], stored["inputs"], stored["outputs"], stored["sources"])

    def commit_entry(self, job: Job, entry: JobCacheEntry) -> None:
        """Make `entry` the latest of `job`: write its outputs from their blobs, and remove obsolete outputs."""
        self.check_files_overwritable(entry.output_digests)
        self._write_entry(self._get_archived_entry_path(job, entry.dependency_digest, entry.input_digests), entry)
        for name, content_digest in entry.output_digests.items():
            with open_atomic_writer(self.output_directory / name) as file:
                file.write(retry_on_permission_error(self.get_blob_path(content_digest).read_bytes))
        if previous_entry := self.get_latest_entry(job):
            self.remove_managed_files(previous_entry.output_digests.keys() - entry.output_digests.keys())
        self._write_entry(self._get_latest_entry_path(job), entry)

    def invalidate_job(self, job: Job) -> None:
        """Mark `job` as out of date, and thereby all jobs that depend on it."""
        if entry := self.get_latest_entry(job):
            self._write_entry(self._get_latest_entry_path(job), entry._replace(dependency_digest="nothing"))

    def _write_entry(self, path: Path, entry: JobCacheEntry) -> None:
        stored = {
            "depends_on": entry.dependency_digest,
            "inputs": entry.input_digests,
            "outputs": entry.output_digests,
            "sources": entry.source_digests,
        }
        write_json(path, "results", {"entry": stored})

    def get_blob_path(self, content_digest: str) -> Path:
        return self._state_directory / "kept" / content_digest

    def store_blob(self, data: bytes) -> str:
        """Store `data` under its digest, and return the digest."""
        content_digest = hash_bytes(data)
        if not self.get_blob_path(content_digest).exists():
            with open_atomic_writer(self.get_blob_path(content_digest)) as file:
                file.write(data)
        return content_digest

    def publish_file(self, name: str, data: bytes) -> None:
        """Write `data` to the file `name` in the output directory, and store it as a blob."""
        self.check_files_overwritable([name])
        self.store_blob(data)
        with open_atomic_writer(self.output_directory / name) as file:
            file.write(data)

    def is_managed_file(self, name: str) -> bool:
        """Return whether the file `name` exists and has content that turnlink wrote."""
        path = self.output_directory / name
        return path.is_file() and not path.is_symlink() and self.get_blob_path(hash_file(path)).exists()

    def check_files_overwritable(self, names: Iterable[str]) -> None:
        """Raise TurnlinkError if writing any of `names` would replace a user's file."""
        for name in names:
            path = self.output_directory / name
            if not name.startswith(INTERNAL_DIRECTORY) and os.path.lexists(path) and not self.is_managed_file(name):
                raise TurnlinkError(
                    f"cannot overwrite {path.absolute()}: it was not written by turnlink, or has been modified. "
                    "Move it, or specify another output directory."
                )

    def remove_managed_files(self, names: Iterable[str]) -> None:
        for name in filter(self.is_managed_file, names):
            retry_on_permission_error((self.output_directory / name).unlink)

    def iter_output_names(self, jobs: Iterable[Job]) -> Iterator[str]:
        """Yield the outputs of the latest run of each of `jobs`."""
        return (name for job in jobs if (entry := self.get_latest_entry(job)) for name in entry.output_digests)

    def list_obsolete_files(self, jobs: Iterable[Job]) -> list[Path]:
        """Return the entries, intermediate files and blobs that the latest runs of `jobs` neither read nor wrote.

        A blob is kept while a published file has its content, because it marks that file as written by turnlink.
        """
        entries = {job: entry for job in jobs if (entry := self.get_latest_entry(job))}
        files = [item for entry in entries.values() for item in (entry.input_digests | entry.output_digests).items()]
        needed_paths = {self.get_blob_path(digest) for _, digest in files}
        needed_paths.update(self.output_directory / name for name, _ in files)
        for job, entry in entries.items():
            needed_paths.add(self._get_latest_entry_path(job))
            needed_paths.add(self._get_archived_entry_path(job, entry.dependency_digest, entry.input_digests))
        for pattern in ("*", "[!.]*/*"):
            published_paths = filter(Path.is_file, self.output_directory.glob(pattern))
            needed_paths.update(self.get_blob_path(hash_file(path)) for path in published_paths)
        entry_paths = list(self._state_directory.glob("ledger/**/*.json"))
        intermediate_paths = {
            self.output_directory / name
            for entry in filter(None, map(self._read_entry, entry_paths))
            for name in entry.output_digests
            if name.startswith(INTERNAL_DIRECTORY) and self.is_managed_file(name)
        }
        paths = [*entry_paths, *intermediate_paths, *self._state_directory.glob("kept/*")]
        return [path for path in paths if path not in needed_paths]

    def find_pending_jobs(
        self,
        jobs: Iterable[Job],
        hash_dependencies: Callable[[Job], str],
        find_changed_sources: Callable[[Job, JobCacheEntry], list[str]],
    ) -> list[Job]:
        """Return those of `jobs` whose results are missing or out of date.

        Args:
            jobs: The jobs, in topological order.
            hash_dependencies: Returns the current value of `JobCacheEntry.dependency_digest` for a job.
            find_changed_sources: Returns the sources of a job's entry that have changed.
        """
        get_current_digest = cache(lambda name: hash_file(self.output_directory / name))
        pending_jobs: list[Job] = []
        stale_outputs: set[str] = set()
        for job in jobs:
            entry = self.get_latest_entry(job)
            if not (
                entry
                and entry.dependency_digest == hash_dependencies(job)
                and stale_outputs.isdisjoint(entry.input_digests)
                and all(
                    get_current_digest(name) == expected_digest
                    for name, expected_digest in (entry.input_digests | entry.output_digests).items()
                )
                and not find_changed_sources(job, entry)
            ):
                pending_jobs.append(job)
                stale_outputs.update(entry.output_digests if entry else ())
        return pending_jobs


def read_job_result(path: Path) -> dict[str, Any]:
    return read_json(path, "results")["result"]  # type: ignore[no-any-return]
