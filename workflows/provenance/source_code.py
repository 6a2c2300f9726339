"""Digests of turnlink's own source code, which ignore comments and docstrings.

A Python file is hashed as a token sequence. Unlike syntax trees and bytecode, tokens are the same on every supported
Python version. Tokenizing all files takes about a second, so the digests are cached on disk by file content.
"""

import contextlib
import hashlib
import importlib.util
import io
import json
import os
import tokenize
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from ...bridge.errors import TurnlinkError
from ...common.storage import get_user_cache_directory, write_text

PACKAGES = ("bridge", "common", "compiled", "learner", "rules", "simulator", "workflows")

NON_TRAINING_PATHS = (
    "learner/exporting",
    "rules",
    "simulator",  # `fingerprint_simulator` covers it, for the studies that use a built-in simulator
    "workflows/__init__.pyi",
    "workflows/analysis",
    "workflows/api",
    "workflows/cli",
    "workflows/environment",
    "workflows/pipeline/legacy_results.py",
    "workflows/pipeline/publishing.py",
    "workflows/pipeline/result_loading.py",
    "workflows/report",
    "workflows/sensitivity",
    "workflows/statistics.py",
)
"""The source paths that cannot affect a trained policy. Any other path can, so a new module is covered by default."""

_PYTHON_SUFFIXES = (".py", ".pyi")
_SOURCE_SUFFIXES = (*_PYTHON_SUFFIXES, ".jinja")
_GENERATED_DIRECTORIES = ("__pycache__", "build", ".venv")
_BLOCK_TOKEN_TYPES = (tokenize.INDENT, tokenize.DEDENT)


def hash_training_code() -> str:
    """Return a digest of the code that determines trained policies, their test outcomes and checkpoints."""
    return hash_source_code(*PACKAGES, exclude=NON_TRAINING_PATHS)


@cache
def hash_source_code(*source_paths: str, exclude: tuple[str, ...] = ()) -> str:
    """Return a digest of the files that `list_source_files` selects."""
    digests = _load_source_digests()
    lines = (f"{name} {digests[name]}" for name in list_source_files(*source_paths, exclude=exclude))
    return _hash_content("\n".join(lines).encode())


def list_source_files(*source_paths: str, exclude: tuple[str, ...] = ()) -> list[str]:
    """Return the sorted names of turnlink's source files that are under `source_paths` and not under `exclude`.

    All paths are files or directories relative to the repository root.

    Raises:
        FileNotFoundError: If a path matches no source file.
    """
    return sorted(_match_source_files(source_paths) - _match_source_files(exclude))


def _match_source_files(source_paths: tuple[str, ...]) -> set[str]:
    matched_names = set()
    for source_path in source_paths:
        prefix = f"{source_path}/"
        names = [name for name in _load_source_digests() if name == source_path or name.startswith(prefix)]
        if not names:
            raise FileNotFoundError(f"turnlink has no source file at or under {source_path!r}")
        matched_names.update(names)
    return matched_names


def hash_python_tokens(source: bytes) -> str:
    """Return a digest of the Python `source` that ignores comments, docstrings, blank lines and line endings."""
    try:
        tokens = list(_iter_code_tokens(importlib.util.decode_source(source)))
    except SyntaxError, UnicodeDecodeError, tokenize.TokenError:  # importing the file reports the error
        return _hash_content(source)
    return _hash_content(json.dumps(tokens).encode())


def _iter_code_tokens(source: str) -> Iterator[str]:
    """Yield the tokens of `source`, except comments and statements that consist only of string literals."""
    statement: list[tokenize.TokenInfo] = []
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type in _BLOCK_TOKEN_TYPES:
            yield f"<{tokenize.tok_name[token.type]}>"
        elif token.type == tokenize.NEWLINE:
            if any(part.type != tokenize.STRING for part in statement):
                yield from (part.string for part in statement)
                yield "<NEWLINE>"
            statement = []
        elif token.type not in (tokenize.COMMENT, tokenize.NL):
            statement.append(token)


def _hash_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@cache
def _load_source_digests() -> dict[str, str]:
    """Return the digest of each source file by its name. Only the files that the disk cache lacks are tokenized."""
    cached_digests = _read_digest_cache()
    used_digests = {}
    digests_by_name = {}
    for name, content in _read_source_files():
        digest = content_digest = _hash_content(content)
        if name.endswith(_PYTHON_SUFFIXES):
            digest = used_digests[content_digest] = cached_digests.get(content_digest) or hash_python_tokens(content)
        digests_by_name[name] = digest
    if used_digests != cached_digests:
        _write_digest_cache(used_digests)
    return digests_by_name


def _read_source_files() -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each source file, from wherever its package is imported."""
    for package in PACKAGES:
        module_spec = importlib.util.find_spec(f"turnlink.{package}")
        assert module_spec
        assert module_spec.origin
        root = Path(module_spec.origin).parent
        for directory, subdirectory_names, file_names in root.walk():
            subdirectory_names[:] = [name for name in subdirectory_names if name not in _GENERATED_DIRECTORIES]
            prefix = "/".join((package, *directory.parts[len(root.parts) :]))
            for file_name in file_names:
                if file_name.endswith(_SOURCE_SUFFIXES) and not file_name.startswith("."):
                    yield f"{prefix}/{file_name}", (directory / file_name).read_bytes()


def _get_digest_cache_path() -> Path:
    """Return a path in `__pycache__`, or in the user's cache directory if the installation is read-only."""
    module_path = Path(__file__)
    directory = module_path.parent / "__pycache__"
    if not os.access(directory if directory.exists() else module_path.parent, os.W_OK):
        directory = get_user_cache_directory() / _hash_content(bytes(module_path))
    # An edit to this module may change the digests, so the file name depends on its content.
    return directory / f"source-digests-{_hash_content(module_path.read_bytes())}.json"


def _read_digest_cache() -> dict[str, str]:
    """Return the cached token digests by content digest. A missing or corrupt cache is empty."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads(_get_digest_cache_path().read_bytes()))
    return {}


def _write_digest_cache(digests: dict[str, str]) -> None:
    with contextlib.suppress(OSError, TurnlinkError):  # the cache only saves time
        write_text(_get_digest_cache_path(), json.dumps(digests))
