"""`turnlink schema`: JSON Schemas with which editors validate and complete study and scenario files.

pydantic's schemas describe the settings after parsing. This module adds the shorthand forms that the loaders accept.
"""

from typing import Any, Literal

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from ...bridge.errors import TurnlinkError, format_suggestion
from ...common import plugins
from ...common.settings import Settings, list_built_in_files
from ...simulator.grid.settings import CommunicationLink
from ...simulator.scenarios import BUILT_IN_DIRECTORY, SCENARIO_TYPES
from ..config.factor_domains import FactorConfig, FactorDomain
from ..config.sections import (
    DIRECTION_ALIASES,
    ExternalSimulatorConfig,
    LearnerConfig,
    ObjectiveConfig,
    OpponentConfig,
    RoleConfig,
    wrap_in_list,
)
from ..config.study import INTERNAL_FIELDS, BudgetList, Study

_DIALECT = "http://json-schema.org/draft-07/schema#"  # the newest draft that all editors support
_STRING_SCHEMA = {"type": "string"}
_NULL_SCHEMA = {"type": "null"}
_SCALAR_SCHEMA = {"type": ["string", "number", "boolean"]}
_STRING_ARRAY_SCHEMA = {"type": "array", "items": {"type": ["string", "number"]}}

type _ShorthandSchemas = dict[type[Settings], list[JsonSchemaValue]]
"""The schemas of the values that may replace each settings model's mapping."""

STUDY_SHORTHANDS: _ShorthandSchemas = {
    FactorDomain: [_SCALAR_SCHEMA],
    FactorConfig: [_SCALAR_SCHEMA],
    ObjectiveConfig: [_STRING_SCHEMA],
    LearnerConfig: [_NULL_SCHEMA],  # `_build_study_schema` adds the method names
    RoleConfig: [_NULL_SCHEMA, _STRING_ARRAY_SCHEMA],
    OpponentConfig: [_STRING_SCHEMA, _STRING_ARRAY_SCHEMA],
}
SCENARIO_SHORTHANDS: _ShorthandSchemas = {CommunicationLink: [_NULL_SCHEMA]}


class _YamlSchemaGenerator(GenerateJsonSchema):
    """A schema generator that allows for the type coercions of the YAML loaders."""

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        """Accept numbers as strings, because YAML parses a name such as 7 as a number."""
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        """Accept a single item in place of a list that is validated by `wrap_in_list`."""
        json_schema = super().function_before_schema(schema)
        if schema["function"]["function"] is wrap_in_list:
            return _build_any_of(json_schema, json_schema["items"])
        return json_schema

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema(kind: Literal["study", "scenario"] = "study") -> dict[str, Any]:
    """Return the JSON Schema of a study or scenario file.

    The schema covers keys, types and ranges. Only loading the file performs all checks.
    """
    builders = {"study": _build_study_schema, "scenario": _build_scenario_schema}
    if kind not in builders:
        raise TurnlinkError(f"unknown schema kind {kind!r}; {format_suggestion(kind, builders)}")
    return {"$schema": _DIALECT, **builders[kind](), "title": f"A turnlink {kind}"}


def _build_any_of(*alternatives: JsonSchemaValue) -> JsonSchemaValue:
    return {"anyOf": list(alternatives)}


def _build_suggestion_schema(names: Any) -> JsonSchemaValue:
    """Build a schema that accepts any string, and makes editors suggest `names`."""
    return _build_any_of({"enum": sorted(names)}, _STRING_SCHEMA)


def _add_shorthand_schemas(definitions: dict[str, JsonSchemaValue], shorthands: _ShorthandSchemas) -> None:
    for model, alternatives in shorthands.items():
        definitions[model.__name__] = _build_any_of(definitions[model.__name__], *alternatives)


def _build_study_schema() -> JsonSchemaValue:
    json_schema = Study.model_json_schema(schema_generator=_YamlSchemaGenerator)
    definitions = json_schema["$defs"]
    properties = json_schema["properties"]
    method_schema = _build_suggestion_schema(plugins.list_plugin_names("method"))
    extractor_schema = _build_suggestion_schema(plugins.list_plugin_names("extractor"))
    definitions[LearnerConfig.__name__]["properties"] |= {
        "method": method_schema,
        "view": _build_any_of(_build_suggestion_schema(plugins.list_plugin_names("view")), _NULL_SCHEMA),
    }
    definitions[ExternalSimulatorConfig.__name__]["properties"]["command"]["anyOf"].append(_STRING_SCHEMA)
    definitions[ObjectiveConfig.__name__]["properties"]["direction"]["anyOf"].append({"enum": list(DIRECTION_ALIASES)})
    _add_shorthand_schemas(definitions, STUDY_SHORTHANDS)
    definitions[LearnerConfig.__name__]["anyOf"].append(method_schema)
    scenario_schema = _build_suggestion_schema(list_built_in_files(BUILT_IN_DIRECTORY, "scenario"))
    properties["scenario"] = _build_any_of(
        scenario_schema, {"type": "array", "items": scenario_schema, "minItems": 1}, properties["scenario"]
    )
    properties["budget"] = _build_any_of(properties["budget"], TypeAdapter(BudgetList).json_schema())
    properties["design"]["anyOf"].append(_STRING_SCHEMA)
    properties["rules"] = _build_any_of(extractor_schema, {"type": "array", "items": extractor_schema})
    properties["set"] = {
        "type": "object",
        "description": "New values for the scenario's settings, by their dotted paths.",
    }
    json_schema["properties"] = {
        key: _build_any_of(property_schema, _NULL_SCHEMA)
        for key, property_schema in properties.items()
        if key not in INTERNAL_FIELDS
    }
    return json_schema | _build_any_of({"required": ["scenario"]}, {"required": ["simulator"]})


def _build_scenario_schema() -> JsonSchemaValue:
    """Build a schema that branches on `game`, so that editors report only that game's errors.

    The first game is the default, and needs no `game` key.
    """
    adapters = [(name, "validation", TypeAdapter(game)) for name, game in SCENARIO_TYPES.items()]
    references, json_schema = TypeAdapter.json_schemas(adapters, schema_generator=_YamlSchemaGenerator)  # type: ignore[arg-type]
    _add_shorthand_schemas(json_schema["$defs"], SCENARIO_SHORTHANDS)
    default_game, *other_games = SCENARIO_TYPES
    conditional_schema = references[default_game, "validation"]
    for name in other_games:
        game_condition = {"properties": {"game": {"const": name}}, "required": ["game"]}
        conditional_schema = {"if": game_condition, "then": references[name, "validation"], "else": conditional_schema}
    return {
        "type": "object",
        "properties": {"game": {"enum": list(SCENARIO_TYPES)}},
        **conditional_schema,
        **json_schema,
    }
