"""Serialization of a study's settings to study.json, with relative paths so that results can be moved and rerun."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...bridge.errors import TurnlinkError
from ...common.plugins import is_file_reference, transform_reference_path
from ...common.storage import read_json, to_relative_path
from ...simulator.scenarios import BUILT_IN_DIRECTORY
from .study import WORK_DIRECTORY, Study

PRIVATE_SETTINGS_PATH = f"{WORK_DIRECTORY}/study.json"
"""Relative to the results directory: the settings including the values of `env`, and their original base directory."""

_BUILT_IN_PREFIX = "built-in:"


def _transform_paths(settings: dict[str, Any], transform_path: Callable[[str], str]) -> dict[str, Any]:
    """Apply `transform_path` to every path in `settings`, in place."""
    learners = settings.get("learners", {})
    simulator_settings = settings.get("simulator", {})
    all_learners = [*learners.values(), *([settings["opponent"]["learner"]] if "opponent" in settings else [])]
    for key in ("cwd", "keys"):
        if key in simulator_settings:
            simulator_settings[key] = transform_path(simulator_settings[key])
    for section in (simulator_settings, *all_learners):
        if "files" in section:
            section["files"] = list(map(transform_path, section["files"]))
    for learner in all_learners:
        if "data" in learner:
            learner["data"] = transform_path(learner["data"])
        if is_file_reference(learner["method"]):
            learner["method"] = transform_reference_path(learner["method"], transform_path)
        if learner["method"] == "tune" and isinstance(learner.get("policy"), str):
            learner["policy"] = transform_reference_path(learner["policy"], transform_path)
        if learner.get("teacher", "fixed") not in ("fixed", *learners):
            learner["teacher"] = transform_reference_path(learner["teacher"], transform_path)
    for key in settings.keys() & {"playing", "baselines"}:
        settings[key] = {name: transform_reference_path(path, transform_path) for name, path in settings[key].items()}
    for terrain in (scenario["terrain"] for scenario in settings.get("scenario", {}).values() if "terrain" in scenario):
        terrain["image"] = transform_path(terrain["image"])
    return settings


def serialize_study(study: Study, base_directory: Path, include_secrets: bool = False) -> dict[str, Any]:
    """Return the settings that determine the results, with paths relative to `base_directory`.

    The simulator's `env` is reduced to its variable names unless `include_secrets` is true.
    """

    def serialize_path(path: str) -> str:
        is_built_in = Path(path).parent == BUILT_IN_DIRECTORY.resolve()
        return _BUILT_IN_PREFIX + Path(path).name if is_built_in else to_relative_path(path, base_directory.resolve())

    settings = _transform_paths(study.dump_result_settings(), serialize_path)
    del settings["unsized"]
    if study.simulator and not include_secrets:
        settings["simulator"]["env"] = list(study.simulator.env)
    return settings


def is_saved_study(path: Path) -> bool:
    """Return whether `path` is the study.json of a results directory, rather than a YAML study file."""
    with path.open("rb") as file:
        return path.suffix == ".json" and b'"turnlink results"' in file.read(100)


def read_saved_settings(path: Path) -> dict[str, Any]:
    """Read the settings in the study.json at `path`, with absolute paths.

    The values of the simulator's `env` come from `PRIVATE_SETTINGS_PATH`, or else from the process environment.
    """
    private_path = path.parent / PRIVATE_SETTINGS_PATH
    private_data = read_json(private_path, "results") if private_path.exists() else {}
    settings = deserialize_settings(read_json(path, "results").get("settings"), path.parent, private_data.get("folder"))
    if simulator_settings := settings.get("simulator"):
        environment = dict(os.environ) | private_data.get("settings", {}).get("simulator", {}).get("env", {})
        for name in set(simulator_settings["env"]) - environment.keys():
            raise TurnlinkError(f"the simulator's environment variable {name} is not set, and {path} does not store it")
        simulator_settings["env"] = {name: environment[name] for name in simulator_settings["env"]}
    return settings


def deserialize_settings(settings: Any, base_directory: Path, original_directory: str | None = None) -> dict[str, Any]:
    """Make the paths in saved `settings` absolute, in place, and return `settings`.

    Paths are relative to `base_directory`, unless more of them exist relative to `original_directory`. That happens
    when the results were moved without the project.
    """

    def deserialize_path(path: str) -> str:
        if path.startswith(_BUILT_IN_PREFIX):
            return str(BUILT_IN_DIRECTORY / path.removeprefix(_BUILT_IN_PREFIX))
        return str((root_directory / path).resolve())

    def collect_path(path: str) -> str:
        paths.append(path)
        return path

    try:
        paths: list[str] = []
        _transform_paths(settings, collect_path)
        candidate_directories = (base_directory, Path(original_directory or base_directory))
        root_directory = max(
            candidate_directories, key=lambda directory: _count_existing_paths(directory, paths, settings)
        )
        return _transform_paths(settings, deserialize_path)
    except AttributeError, KeyError, TypeError:
        raise TurnlinkError(f"the saved study settings in {base_directory} are missing or malformed") from None


def _count_existing_paths(base_directory: Path, paths: list[str], settings: dict[str, Any]) -> int:
    """Count the `paths` and simulator command arguments that exist relative to `base_directory`."""
    simulator_settings = settings.get("simulator", {})
    argument_paths = [
        f"{simulator_settings['cwd']}/{argument}"
        for argument in simulator_settings.get("command", ())
        if not Path(argument).is_absolute()
    ]
    return sum(os.path.exists(os.path.normpath(base_directory / path)) for path in (*paths, *argument_paths))  # noqa: PTH110
