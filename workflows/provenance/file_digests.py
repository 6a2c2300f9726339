"""Content digests of users' files, cached by file status so that a large data directory is read only once."""

import contextlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

from ...bridge.errors import TurnlinkError
from ...common.storage import get_user_cache_directory, write_text
from .fingerprints import hash_file, hash_json

_MIN_CACHED_AGE_NS = 2 * 10**9  # a younger file could change again within one tick of a coarse file system clock
_MIN_CACHED_BYTES = 2**20
_MIN_CACHED_FILE_COUNT = 100


class FileStatus(NamedTuple):
    """The metadata that changes whenever a file is written or replaced."""

    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int

    @classmethod
    def from_stat(cls, stat_result: os.stat_result) -> Self:
        return cls(stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns, stat_result.st_ino)


def hash_files_cached(directory: Path, statuses: Mapping[str, FileStatus]) -> dict[str, str]:
    """Return the digest of each file in `statuses`, whose names are relative to `directory`."""
    cache_path = get_user_cache_directory() / f"file-digests-{hash_json(str(directory))}.json"
    cached_digests: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        cached_digests = dict(json.loads(cache_path.read_bytes()))
    digests, cacheable_digests = {}, {}
    max_cached_time_ns = time.time_ns() - _MIN_CACHED_AGE_NS
    for name, status in statuses.items():
        cache_key = f"{name} {tuple(status)}"
        digests[name] = cached_digests.get(cache_key) or _hash_readable_file(directory / name)
        if max(status.mtime_ns, status.ctime_ns) < max_cached_time_ns:
            cacheable_digests[cache_key] = digests[name]
    total_bytes = sum(status.size for status in statuses.values())
    is_expensive = total_bytes > _MIN_CACHED_BYTES or len(statuses) > _MIN_CACHED_FILE_COUNT
    if is_expensive and cacheable_digests.keys() - cached_digests.keys():
        with contextlib.suppress(OSError, TurnlinkError):  # the cache only saves time
            cache_path.parent.mkdir(0o700, parents=True, exist_ok=True)
            write_text(cache_path, json.dumps(cacheable_digests))
    return digests


def _hash_readable_file(path: Path) -> str:
    try:
        return hash_file(path)
    except OSError:
        return "unreadable"
