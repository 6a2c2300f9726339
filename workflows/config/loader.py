"""Loading of study files: overrides, referenced scenarios and designs, and path resolution."""

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

from ...bridge.errors import TurnlinkError, format_suggestion, prefix_errors
from ...common import plugins
from ...common.settings import apply_override, find_settings_file, read_settings, validate_settings
from ...common.usage_hints import explain_misuse
from ...simulator.scenarios import BUILT_IN_DIRECTORY as BUILT_IN_SCENARIO_DIRECTORY
from ...simulator.scenarios import SCENARIO_TYPES, Scenario, apply_overrides, load_scenario, make_scenario
from ..doe.design_table import read_design, split_text_column
from .sections import DesignName, LearnerConfig
from .serialization import is_saved_study, read_saved_settings
from .squad_assignment import resolve_squad_assignments
from .study import INTERNAL_FIELDS, Study, get_tuned_reference
from .tuning import list_tunable_baselines
from .validation import validate_study

BUILT_IN_STUDY_DIRECTORY = Path(__file__).parent / "built_in"
_SIMILARITY_CUTOFF = 0.85  # difflib ratio above which a name is a likely typo: about one letter in seven differs
_FACTOR_FIELD_SUFFIXES = (".low", ".high", ".levels", ".choices", ".test")
_DISTRIBUTION_SUFFIXES = (".scale", ".distribution", ".mean", ".sd", ".mode")
_SCENARIO_KEYS = {key for game in SCENARIO_TYPES.values() for key in game.model_fields}


def load_study(name: str | Path, overrides: Mapping[str, Any] = {}) -> Study:
    """Load a study, and run all validation that requires no episodes.

    Args:
        name: The path of a study file, or the name of a built-in study.
        overrides: New values for settings of the study or its scenario, by dotted path.

    Raises:
        TurnlinkError: If the study is invalid. The message names the file and the setting.
    """
    study = read_study(name, overrides)
    validate_study(study)
    return study


def read_study(name: str | Path, overrides: Mapping[str, Any] = {}, cwd: Path = Path()) -> Study:
    """Load a study like `load_study`, but skip the checks that import its methods.

    `name`, and the paths of a built-in study, are relative to `cwd`.
    """
    source = str(name)
    with explain_misuse("study", name):
        path = find_settings_file(name, BUILT_IN_STUDY_DIRECTORY, "study", cwd)
        settings = read_study_settings(path, source)
    is_built_in = path.parent == BUILT_IN_STUDY_DIRECTORY
    base_directory = cwd if is_built_in else path.parent
    if settings.get("format") == "turnlink policy":
        raise TurnlinkError(f"{source} is a policy, not a study; give the study first: turnlink evaluate STUDY POLICY")
    if "scenario" not in settings and settings.keys() & {"squads", "game"}:
        raise TurnlinkError(
            f"{source} is a scenario, not a study; expected a file with the setting `scenario: {path.name}`"
        )
    built_in_scenario = settings.get("scenario") if is_built_in else None
    scenario_overrides = {}
    for setting, value in overrides.items():
        top_level_key, _, subpath = setting.partition(".")
        if top_level_key.lower() == "scenario" and subpath:
            scenario_overrides[subpath] = value
        elif top_level_key.lower() in _SCENARIO_KEYS:
            scenario_overrides[setting] = value
        else:
            settings = _apply_override(settings, top_level_key.lower(), subpath, value, overrides)
    if built_in_scenario and settings["scenario"] == built_in_scenario:
        # The full path prevents a file of the same name in the working directory from shadowing the scenario.
        settings["scenario"] = str(BUILT_IN_SCENARIO_DIRECTORY / f"{built_in_scenario}.scenario.yaml")
    with prefix_errors(source):
        settings = _inline_files(settings, scenario_overrides, base_directory)
    if "opponent" in settings:  # double oracle is expensive, so omit the comparison learner `report`
        settings.setdefault("learners", {"adaptive": {}})
    for key in settings.keys() & INTERNAL_FIELDS:
        raise TurnlinkError(f"{source}: unknown setting {key!r}")
    default_name = path.name.removesuffix(".yaml").removesuffix(".yml").removesuffix(".study")
    study = validate_settings(Study, {"name": default_name} | settings, source, base_directory)
    updates = {
        "learners": {
            name: _resolve_learner_references(learner, study, base_directory)
            for name, learner in study.learners.items()
        },
        "baselines": {
            name: _resolve_reference(reference, base_directory) for name, reference in study.baselines.items()
        },
        "rules": [_normalize_plugin_name("extractor", extractor_name) for extractor_name in study.rules],
        "folder": base_directory.resolve(),
        "source": default_name if is_built_in else str(path.resolve()),
        "unsized": [key for key in ("budget", "test_episodes") if study.simulator and key not in settings],
    }
    if opponent := study.opponent:
        updates["opponent"] = opponent.model_copy(
            update={"learner": _resolve_learner_references(opponent.learner, study, base_directory)}
        )
    study = study.model_copy(update=updates | _remove_overridden_factors(study, scenario_overrides))
    if study.tune_baselines is None and (tunable_names := list_tunable_baselines(study)):
        return study.model_copy(update={"tune_baselines": tunable_names})
    return study


def read_study_settings(path: Path, source: str, model: type[Study] = Study) -> dict[str, Any]:
    """Return the unvalidated settings in the study file at `path`, by lowercase key.

    The text settings of `model` are kept as typed. `source` prefixes error messages.
    """
    raw_settings = read_saved_settings(path) if is_saved_study(path) else read_settings(path, model)
    settings = {}
    for key, value in raw_settings.items():
        if (normalized_key := str(key).strip().lower()) in settings:
            raise TurnlinkError(f"{source}: duplicate key {normalized_key!r}")
        settings[normalized_key] = value
    return settings


def _remove_overridden_factors(study: Study, overridden_paths: Iterable[str]) -> dict[str, Any]:
    """Return the study's `factors`, `stages` and `design` without the factors at `overridden_paths`."""
    prefixes = tuple(f"{path.lower()}." for path in overridden_paths)

    def filter_factors(factors: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in factors.items() if not f"{name.strip().lower()}.".startswith(prefixes)}

    return {
        "factors": filter_factors(study.factors),
        "stages": [stage.model_copy(update={"factors": filter_factors(stage.factors)}) for stage in study.stages],
        "design": study.design if isinstance(study.design, str) else filter_factors(study.design) or "latin-hypercube",
    }


def _apply_override(
    settings: dict[Any, Any], top_level_key: str, subpath: str, value: Any, overrides: Mapping[str, Any]
) -> dict[Any, Any]:
    """Return a copy of the study's `settings` with `value` at `top_level_key.subpath`.

    `overrides` is the complete set of overrides, which determines whether this override may add a learner.
    """
    if top_level_key == "learners" and subpath:
        if top_level_key not in settings:
            default_learners = Study.model_fields["learners"].default
            settings = settings | {"learners": {name: config.model_dump() for name, config in default_learners.items()}}
        if isinstance(learners := settings[top_level_key], dict):
            _validate_learner_override(subpath, learners, overrides)
            learners = {
                name: {"method": learner} if isinstance(learner, str) else learner for name, learner in learners.items()
            }
            settings = settings | {top_level_key: learners}
    section, _, variable_name = subpath.partition(".")
    if top_level_key == "simulator" and section.lower() == "env" and variable_name:
        return _set_environment_variable(settings, variable_name, value)
    if top_level_key == "factors" and subpath and not _is_factor_field(subpath, settings.get("factors") or {}):
        # The entire subpath is the factor's name, which may contain dots.
        return settings | {"factors": {**(settings.get("factors") or {}), subpath: value}}
    return dict(apply_override(settings, f"{top_level_key}.{subpath}" if subpath else top_level_key, value))


def _is_factor_field(path: str, factors: Iterable[Any]) -> bool:
    """Return whether `path` ends with a key of a factor's entry.

    A name such as `demand.mean` is also plausible for a factor, so it is a key only if `factors` has `demand`.
    """
    owner_name = path.rpartition(".")[0].removesuffix(".test").lower()
    is_listed = owner_name in (str(name).lower() for name in factors)
    return path.endswith(_FACTOR_FIELD_SUFFIXES) or (is_listed and path.endswith(_DISTRIBUTION_SUFFIXES))


def _set_environment_variable(settings: dict[Any, Any], name: str, value: Any) -> dict[Any, Any]:
    """Return a copy of `settings` with a variable in `simulator.env`. Unlike a setting's, `name` is case-sensitive."""
    simulator = settings.get("simulator")
    entries = simulator.items() if isinstance(simulator, dict) else ()
    environment = next((entry for key, entry in entries if str(key).lower() == "env" and isinstance(entry, dict)), {})
    return dict(apply_override(settings, "simulator.env", environment | {name: value}))


def _validate_learner_override(path: str, learners: Mapping[Any, Any], overrides: Mapping[str, Any]) -> None:
    """Reject an override of one setting of an unknown learner as a typo.

    It is accepted if `overrides` also sets that learner's method, and its name resembles none in `learners`.
    """
    name, separator, _ = path.partition(".")
    known_names = [str(known_name).lower() for known_name in learners]
    if not separator or any(f"{path}.".lower().startswith(f"{known_name}.") for known_name in known_names):
        return
    has_method_override = f"learners.{name}.method".lower() in map(str.lower, overrides)
    if not has_method_override or difflib.get_close_matches(name.lower(), known_names, cutoff=_SIMILARITY_CUTOFF):
        raise TurnlinkError(
            f"learners.{path}: unknown learner {name!r}; {format_suggestion(name, learners)} "
            f"To add a learner, set learners.{name}={{method: ...}}"
        )


def _inline_files(settings: dict[Any, Any], scenario_overrides: dict[str, Any], base_directory: Path) -> dict[Any, Any]:
    """Replace the scenario and design file names in `settings` by their contents, and drop null settings."""
    settings = {key: value for key, value in settings.items() if value is not None}
    file_overrides = settings.pop("set", {})
    if not isinstance(file_overrides, dict):
        raise TurnlinkError(f"set: expected a mapping of 'path: value' scenario settings, not {file_overrides!r}")
    scenario_overrides = {str(path): value for path, value in file_overrides.items()} | scenario_overrides
    if "scenario" in settings:
        scenarios = _load_scenarios(settings["scenario"], scenario_overrides, base_directory)
        settings = resolve_squad_assignments(settings, scenarios)
    elif scenario_overrides:
        raise TurnlinkError(
            f"{next(iter(scenario_overrides))}: scenario settings require `scenario`; "
            "with an external simulator, set the value under `factors`"
        )
    design = settings.get("design", "factorial")
    if not isinstance(design, dict) and str(design).lower() not in get_args(DesignName):
        if not isinstance(design, str) or not (base_directory / design).is_file():
            raise TurnlinkError(f"design: {design!r} is neither a file nor one of {', '.join(get_args(DesignName))}")
        columns = read_design(base_directory / design)
        settings["design"] = split_text_column(columns, _is_scenario_factor) if "scenario" in settings else columns
    return settings


def _is_scenario_factor(name: str) -> bool:
    return name.partition(".")[0].lower() in {*_SCENARIO_KEYS, "scenario"}


def _load_scenarios(
    scenario_setting: Any, scenario_overrides: dict[str, Any], base_directory: Path
) -> dict[str, Scenario]:
    """Load scenarios by name from `scenario_setting`: a reference, a list of them, or a saved study's settings."""
    inline_scenarios = scenario_setting if isinstance(scenario_setting, dict) else {}
    if inline_scenarios and all(isinstance(settings, dict) for settings in inline_scenarios.values()):
        return {
            scenario_name: make_scenario(apply_overrides(settings, scenario_overrides), scenario_name, base_directory)
            for scenario_name, settings in inline_scenarios.items()
        }
    references = scenario_setting if isinstance(scenario_setting, list) else [scenario_setting]
    if not references or not all(isinstance(reference, str) for reference in references):
        raise TurnlinkError(f"scenario: expected a file, a built-in name or a list of them, not {scenario_setting!r}")
    scenario_names = [Path(reference).name.removesuffix(".yaml").removesuffix(".scenario") for reference in references]
    if len(set(scenario_names)) < len(scenario_names):
        duplicate_name = max(scenario_names, key=scenario_names.count)
        raise TurnlinkError(f"scenario: two files are named {duplicate_name!r}; scenario names must be unique")
    return {
        scenario_name: load_scenario(reference, scenario_overrides, base_directory)
        for scenario_name, reference in zip(scenario_names, references, strict=True)
    }


def _normalize_plugin_name(plugin_type: str, name: str) -> str:
    return name.lower() if name.lower() in plugins.list_plugin_names(plugin_type) else name


def _resolve_reference(reference: str, base_directory: Path) -> str:
    """Make the path in `reference`, a file or `file.py:name`, absolute."""
    return plugins.transform_reference_path(reference, lambda path: str((base_directory / path).resolve()))


def _resolve_learner_references(learner: LearnerConfig, study: Study, base_directory: Path) -> LearnerConfig:
    if plugins.is_file_reference(learner.method):
        method = _resolve_reference(learner.method, base_directory)
    else:
        method = _normalize_plugin_name("method", learner.method)
    teacher = learner.teacher
    if teacher is not None and teacher not in study.trained_learners:
        teacher = _resolve_reference(study.baselines.get(teacher, teacher), base_directory)
    view = learner.view and _normalize_plugin_name("view", learner.view)
    learner = learner.model_copy(update={"method": method, "teacher": teacher, "view": view})
    if reference := get_tuned_reference(learner):
        reference = _resolve_reference(study.baselines.get(reference, reference), base_directory)
        return learner.model_copy(update={"policy": reference})
    return learner
