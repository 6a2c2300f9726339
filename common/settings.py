"""Loading of YAML settings files into validated pydantic models, with errors that name the file and setting."""

import copy
import math
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, TypeAliasType, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from ..bridge.errors import TurnlinkError, format_suggestion
from ..bridge.protocol.description import Factor

MAX_FILE_BYTES = 1 << 20

_TAG_PREFIX = "tag:yaml.org,2002:"
_TEXT_TYPES = (str, Path)
_NULL_LITERALS = ("", "~", "null", "Null", "NULL")


class Settings(BaseModel):
    """Base class of settings models. Keys and literal choices are case-insensitive."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, ser_json_inf_nan="constants", defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        normalized: dict[str, Any] = {}
        unknown_key_errors = []
        for key, value in data.items():
            name = str(key).strip().lower()
            if name in normalized:
                raise ValueError(f"duplicate key {name!r}; keys must be unique, ignoring case")
            if name.isdecimal() and value is None:
                raise ValueError(f"the key {name} has no value; if it is part of a number, use a decimal point (0.25)")
            if name not in cls.model_fields and cls.model_config["extra"] == "forbid":
                unknown_key_errors.append(f"unknown setting {key!r}; {format_suggestion(name, cls.model_fields)}")
            normalized[name] = value
        if unknown_key_errors:
            raise ValueError(" Also, ".join(unknown_key_errors[:3]))
        return normalized

    @field_validator("*", mode="before")
    @classmethod
    def _normalize_value(cls, value: Any, info: Any) -> Any:
        field = cls.model_fields[info.field_name]
        if isinstance(value, bool) and not accepts_type(field, bool):
            raise ValueError(f"invalid value {str(value).lower()}; expected a non-boolean value")
        if isinstance(value, str) and value.strip().lower() in get_literal_choices(field):
            return value.strip().lower()
        return value


def _validate_path_segment(name: str) -> str:
    if "." in name or not name.isprintable() or not 0 < len(name) <= 100:
        raise ValueError(f"the name {name!r} must have 1 to 100 printable characters and no dot")
    return name


def _resolve_relative_path(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context or "", path.expanduser()).resolve()


PathSegment = Annotated[str, AfterValidator(_validate_path_segment)]
"""A name that can be one segment of a dotted setting path."""
ResolvedPath = Annotated[Path, AfterValidator(_resolve_relative_path)]
"""A path that is resolved relative to the directory of its settings file."""


def _flatten_annotation(annotation: Any) -> list[Any]:
    """Return `annotation` and its type arguments, recursively."""
    if isinstance(annotation, TypeAliasType):  # `get_args` does not unwrap a `type` alias
        return _flatten_annotation(annotation.__value__)
    components = [annotation]
    for argument in get_args(annotation):
        components += _flatten_annotation(argument)
    return components


def _has_settings_type(field: FieldInfo) -> bool:
    components = _flatten_annotation(field.annotation)
    return any(isinstance(component, type) and issubclass(component, Settings) for component in components)


def accepts_type(field: FieldInfo, value_type: type) -> bool:
    return value_type in _flatten_annotation(field.annotation)


def get_literal_choices(field: FieldInfo) -> tuple[str, ...]:
    """Return the strings that the `Literal` annotation of `field` allows, or () if it has none."""
    return tuple(component for component in _flatten_annotation(field.annotation) if isinstance(component, str))


def list_built_in_files(directory: Path, file_type: str) -> dict[str, Path]:
    """Return the path of each `NAME.<file_type>.yaml` in `directory`, by NAME. There must be at least one."""
    suffix = f".{file_type}.yaml"
    paths = sorted(directory.glob(f"*{suffix}"))
    if not paths:
        raise FileNotFoundError(f"no built-in {file_type} matches {directory / f'*{suffix}'}")
    return {path.name.removesuffix(suffix): path for path in paths}


def find_settings_file(
    name: str | Path, built_in_directory: Path, file_type: str, base_directory: Path = Path()
) -> Path:
    """Return the file `name`, relative to `base_directory`, or else the built-in file of that name.

    `file_type` is "scenario" or "study".
    """
    path = base_directory / Path(name).expanduser()
    if path.is_file():
        return path
    built_in_paths = list_built_in_files(built_in_directory, file_type)
    if str(name).lower() in built_in_paths:
        return built_in_paths[str(name).lower()]
    suggestion = format_suggestion(name, built_in_paths)
    raise TurnlinkError(f"{path}: file not found, and no built-in {file_type} has that name; {suggestion}")


def _list_union_members(annotation: Any) -> list[Any]:
    """Return the types that `annotation` allows, without aliases and `Annotated` metadata."""
    if isinstance(annotation, TypeAliasType):
        return _list_union_members(annotation.__value__)
    if get_origin(annotation) is Annotated:
        return _list_union_members(get_args(annotation)[0])
    if get_origin(annotation) is UnionType:
        return [member for argument in get_args(annotation) for member in _list_union_members(argument)]
    return [annotation]


def _get_model(annotation: Any) -> type[Settings] | None:
    members = _list_union_members(annotation)
    return next((member for member in members if isinstance(member, type) and issubclass(member, Settings)), None)


def _get_child_annotation(annotation: Any, key: str) -> Any:
    """Return the annotation of the field, dict value or list item `key` of `annotation`, or `Any` if it is unknown."""
    if model := _get_model(annotation):
        field = model.model_fields.get(key.strip().lower())
        return field.annotation if field else Any
    containers = (member for member in _list_union_members(annotation) if get_origin(member) in (dict, list))
    return next((get_args(container)[-1] for container in containers), Any)


def _has_origin(annotation: Any, container_type: type) -> bool:
    return any(get_origin(member) is container_type for member in _list_union_members(annotation))


def _is_text_annotation(annotation: Any) -> bool:
    """Return whether a scalar is a string or a path for `annotation`. It may be shorthand for a list of them."""
    if _has_origin(annotation, list):
        return _is_text_annotation(_get_child_annotation(annotation, "0"))
    return any(member in _TEXT_TYPES for member in _list_union_members(annotation))


def _create_string_node(node: Node) -> Node:
    return ScalarNode(f"{_TAG_PREFIX}str", node.value, node.start_mark, node.end_mark)


def _preserve_text(node: Node, annotation: Any, is_nullable: bool = True) -> Node:
    """Return `node` with every scalar tagged as a string where `annotation` expects text, so that 3.10 is not 3.1.

    Dates are always text. Changed nodes are copies, because an alias may share them with a numeric setting. If
    `is_nullable`, a null `node` stays null.
    """
    if isinstance(node, ScalarNode):
        is_null = is_nullable and node.tag == f"{_TAG_PREFIX}null"
        is_text = node.tag == f"{_TAG_PREFIX}timestamp" or (_is_text_annotation(annotation) and not is_null)
        return _create_string_node(node) if is_text else node
    node = copy.copy(node)
    if isinstance(node, SequenceNode):
        item_annotation = _get_child_annotation(annotation, "0")
        if item_annotation is not Any or _has_origin(annotation, list):
            node.value = [_preserve_text(item, item_annotation, is_nullable=False) for item in node.value]
    elif _get_model(annotation) or _has_origin(annotation, dict):
        node.value = [_preserve_entry_text(key, value, annotation) for key, value in node.value]
    return node


def _preserve_entry_text(key: Node, value: Node, annotation: Any) -> tuple[Node, Node]:
    """Apply `_preserve_text` to one entry of a mapping of type `annotation`."""
    if key.tag == f"{_TAG_PREFIX}merge":
        return key, _preserve_text(value, annotation if isinstance(value, MappingNode) else list[annotation])
    if not isinstance(key, ScalarNode):
        return key, value
    is_field = _get_model(annotation) is not None
    value = _preserve_text(value, _get_child_annotation(annotation, key.value), is_nullable=is_field)
    return _create_string_node(key), value


def _parse_yaml(text: bytes | str, source: str, annotation: Any = None) -> Any:
    """Parse `text`. If the value's type `annotation` is given, its text settings are kept as typed."""
    try:
        yaml = YAML(typ="safe", pure=True)
        if (node := yaml.compose(text)) is None:
            return None
        return yaml.constructor.construct_document(_preserve_text(node, annotation) if annotation else node)
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or error
        location = f", line {mark.line + 1}" if mark else ""
        decoded_text = text if isinstance(text, str) else text.decode(errors="replace")
        color_match = re.search(r": +(#[0-9a-fA-F]{6})\b", decoded_text)
        hint = f'; an unquoted # starts a comment, expected "{color_match[1]}" in quotes' if color_match else ""
        raise TurnlinkError(f"{source}{location}: cannot be parsed as UTF-8 YAML: {problem}{hint}") from None


def read_settings(path: Path, model: type[Settings] | None = None) -> dict[Any, Any]:
    """Parse the YAML file at `path`, which must contain a mapping. The text settings of `model` are kept as typed."""
    if (byte_count := path.stat().st_size) > MAX_FILE_BYTES:
        raise TurnlinkError(f"{path}: the file has {byte_count:,} bytes; expected at most {MAX_FILE_BYTES:,}")
    settings = _parse_yaml(path.read_bytes(), str(path), model)
    if not isinstance(settings, dict):
        raise TurnlinkError(f"{path}: expected a mapping of 'key: value' settings, but found {reprlib.repr(settings)}")
    return settings


def parse_override_value(path: str, text: str, source: str, model: type[Settings] | None = None) -> Any:
    """Parse `text` as YAML. If the dotted `path` is a text setting of `model`, an unquoted `text` is kept as typed.

    `source` prefixes error messages.
    """
    if model is None:
        return _parse_yaml(text, source)
    annotation: Any = model
    is_field = False
    for key in path.split("."):
        if annotation is str:  # the rest of `path` belongs to a dict key that contains dots
            break
        is_field = _get_model(annotation) is not None
        annotation = _get_child_annotation(annotation, key)
    yaml_prefixes = ("'", '"', "[", "- ") if _has_origin(annotation, list) else ("'", '"')
    is_yaml = text.lstrip().startswith(yaml_prefixes) or (is_field and text.strip() in _NULL_LITERALS)
    return text if _is_text_annotation(annotation) and not is_yaml else _parse_yaml(text, source, annotation)


def parse_overrides(assignments: Iterable[str], model: type[Settings] | None = None) -> dict[str, Any]:
    """Parse the PATH=VALUE `assignments` of `--set` with `parse_override_value`."""
    overrides = {}
    for assignment in assignments:
        path, separator, value = assignment.partition("=")
        if not separator or not path.strip():
            raise TurnlinkError(f"--set {assignment}: expected PATH=VALUE, such as squads.guards.count=20")
        overrides[path.strip()] = parse_override_value(path.strip(), value, f"--set {assignment}", model)
    return overrides


def apply_override(settings: Any, path: str, value: Any) -> Any:
    """Return a copy of `settings` with `value` at the dotted `path`. A key may itself contain dots."""
    head, _, remaining_path = path.partition(".")
    if isinstance(settings, list) and head.isdecimal() and int(head) < len(settings):
        index = int(head)
        items = list(settings)
        items[index] = apply_override(items[index], remaining_path, value) if remaining_path else value
        return items
    entries = dict(settings) if isinstance(settings, Mapping) else {}
    matching_keys = [key for key in entries if f"{path}.".lower().startswith(f"{key}.".lower())]
    key = max(matching_keys, key=lambda key: (len(str(key)), path.startswith(str(key))), default=head)
    remaining_path = path[len(str(key)) + 1 :]
    return entries | {key: apply_override(entries.get(key), remaining_path, value) if remaining_path else value}


def validate_settings[SettingsT: Settings](
    model: type[SettingsT], settings: Any, source: str, base_directory: Path = Path()
) -> SettingsT:
    """Validate `settings` against `model`, and return the model instance.

    Args:
        model: The settings class.
        settings: The parsed YAML.
        source: The file name to show in error messages.
        base_directory: The directory against which relative paths are resolved.

    Raises:
        TurnlinkError: With one line for each of the first 20 validation errors.
    """
    try:
        return model.model_validate(settings, context=base_directory)
    except ValidationError as error:
        messages = [format_validation_error(error_details) for error_details in error.errors()[:20]]
        raise TurnlinkError(f"{source}:" + (" " if len(messages) == 1 else "\n  ") + "\n  ".join(messages)) from None


def format_validation_error(error_details: Any) -> str:
    """Format one entry of pydantic's `ValidationError.errors()` as "setting.path: message"."""
    setting_path = ".".join(str(part) for part in error_details["loc"] if part != "[key]")
    actual = reprlib.repr(error_details["input"])
    message = {
        "missing": "this setting is required",
        "value_error": error_details["msg"].removeprefix("Value error, "),
        "model_type": f"expected a mapping of 'key: value' settings, not {actual}",
    }.get(error_details["type"], f"{error_details['msg'].removeprefix('Input ')}, not {actual}")
    return f"{setting_path}: {message}" if setting_path else message


def iter_leaf_settings(settings: Settings, prefix: str = "") -> Iterator[tuple[str, FieldInfo, object]]:
    """Yield the dotted path, field and value of every scalar setting in `settings`, recursively."""
    for name, field in type(settings).model_fields.items():
        value = getattr(settings, name)
        if isinstance(value, dict | list):
            for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                yield from iter_leaf_settings(child, f"{prefix}{name}.{key}.")
        elif isinstance(value, Settings):
            yield from iter_leaf_settings(value, f"{prefix}{name}.")
        elif not _has_settings_type(field):
            yield prefix + name, field, value


def _convert_field_to_factor(field: FieldInfo) -> Factor:
    if choices := get_literal_choices(field):
        return Factor(choices=choices)
    bounds = {
        key: getattr(constraint, key)
        for constraint in field.metadata
        for key in ("ge", "le")
        if hasattr(constraint, key)
    }
    return Factor(bounds["ge"], bounds.get("le", math.inf), whole=accepts_type(field, int))


def build_factors(scenario: Settings, *excluded_suffixes: str) -> dict[str, Factor]:
    """Return a factor for each scalar setting of `scenario` whose path ends in none of `excluded_suffixes`."""
    return {
        path: _convert_field_to_factor(field)
        for path, field, _ in iter_leaf_settings(scenario)
        if not path.endswith(excluded_suffixes)
    }
