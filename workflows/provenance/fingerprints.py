"""Digests of settings, files and users' code, which show when a result is out of date."""

import hashlib
import importlib.util
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...common import plugins
from ...common.script_files import collect_local_imports
from ...common.storage import retry_on_permission_error
from ..config.study import INTERNAL_DIRECTORY, Study
from .libraries import PythonEnvironment
from .source_code import hash_source_code

MISSING = "missing"
"""The digest of a file that does not exist."""


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def hash_file(path: Path) -> str:
    """Return the digest of the content of `path`, or `MISSING` if it is not a file."""
    try:
        if path.is_dir():
            return MISSING
        with retry_on_permission_error(lambda: path.open("rb")) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except FileNotFoundError, NotADirectoryError:
        return MISSING


def iter_files(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield the files at or under `paths`, skipping hidden directories, bytecode caches and output directories."""
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        for child in sorted(path.iterdir()):
            is_excluded = child.name.startswith((".", "__pycache__")) or (child / INTERNAL_DIRECTORY).exists()
            if not (child.is_dir() and is_excluded):
                yield from iter_files([child])


def hash_files(paths: Iterable[Path]) -> str:
    """Return one digest of the base names and contents of the files at or under `paths`."""
    return hash_json([(file.name, hash_file(file)) for file in iter_files(paths)])


def fingerprint_simulator(study: Study) -> dict[str, Any]:
    """Return digests of the settings and the turnlink code that determine the simulator's episodes."""
    external_simulator = study.simulator
    if external_simulator:
        launch_settings = [external_simulator.command, external_simulator.env, external_simulator.pipe]
        return {"simulator": hash_json(launch_settings), "code": hash_source_code("bridge")}
    scenarios = study.dump_settings("scenario")["scenario"]
    for terrain in (scenario["terrain"] for scenario in scenarios.values() if "terrain" in scenario):
        del terrain["image"]  # the settings also hold the image's digest
    return {"scenario": hash_json(scenarios), "code": hash_source_code("bridge", "compiled", "simulator")}


def resolve_reference_files(reference: str) -> list[Path]:
    """Return the files of a policy file's path or of a `file.py:Name` reference. A plug-in name has none."""
    file_name, object_name = plugins.split_reference(reference)
    if object_name:
        return collect_local_imports(Path(file_name))
    return [Path(reference)] if Path(reference).is_absolute() else []


def hash_reference(reference: str) -> str:
    """Return a location-independent digest of a policy file, or of the code that `file.py:Name` refers to."""
    return hash_json([plugins.split_reference(reference)[1], hash_files(resolve_reference_files(reference))])


def get_plugin_version(kind: str, name: str) -> str | None:
    """Return the name and version of the distribution that provides a plug-in, or None if it is turnlink."""
    distribution = plugins.get_entry_point(kind, name).dist
    if distribution is None or distribution.name == "turnlink":
        return None
    return f"{distribution.name} {distribution.version}"


def hash_plugin(kind: str, name: str) -> str:
    """Return a value that changes with the code and the version of a plug-in. A built-in one yields its `name`."""
    if plugins.is_file_reference(name):
        return hash_reference(name)
    if (kind, name) == ("method", "sb3"):
        return f"{name}, {[PythonEnvironment().get_version(library) for library in ('stable_baselines3', 'torch')]}"
    version = get_plugin_version(kind, name)
    module_spec = version and importlib.util.find_spec(plugins.get_entry_point(kind, name).module.partition(".")[0])
    if not module_spec:
        return name
    package_directories = module_spec.submodule_search_locations or ()
    source_files = [file for directory in package_directories for file in sorted(Path(directory).rglob("*.py"))]
    source_files = source_files or [Path(module_spec.origin or "")]
    return f"{name}, {version}, {hash_files(source_files)}"
