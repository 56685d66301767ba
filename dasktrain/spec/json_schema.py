"""The JSON Schema of a pipeline as it is written, made from the models that validate it.

The models describe a pipeline after its layers are merged. As written, any key of a step may
be left to another layer or be unset by `null`, and several keys have a short form.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from dasktrain.spec.pipeline import KEYS_OF_TYPE, TYPED_KEYS, PipelineSpec
from dasktrain.spec.planning.auto import AUTO
from dasktrain.spec.schema import queues
from dasktrain.spec.schema.algorithms import PRUNERS, SAMPLERS
from dasktrain.spec.schema.data import DATA_TYPES, MODELS
from dasktrain.spec.schema.settings import Component, Settings
from dasktrain.spec.schema.space import DOMAIN_KINDS
from dasktrain.spec.schema.trainer import WHOLE_TRIAL_KEYS
from dasktrain.spec.work import DESC_KEYS, KINDS

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_NULL: Schema = {"type": "null"}
_REFERENCE: Schema = {"type": "string", "pattern": "[:@]", "description": "module:attribute"}
_LIST_KEYS_OF_DATA = {"header", "missing", "ignore", "categorical", "dates"}
_CATALOGUES: dict[str, Mapping[str, type[Settings]]] = {
    "model": MODELS,
    "data": DATA_TYPES,
    "sampler": SAMPLERS,
    "pruner": PRUNERS,
}


class _SchemaGenerator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        found = super().model_schema(schema)
        for key in ("title", "description"):  # class names and docstrings are not meant for users
            found.pop(key, None)
        # A required key may be left to another layer, except in `queues`, which has no layers.
        if schema["cls"].__module__ != queues.__name__:
            found.pop("required", None)
        if issubclass(schema["cls"], Component):
            found["type"] = ["string", "object"]
        return found


def pipeline_schema() -> Schema:
    built_in = [model for models in _CATALOGUES.values() for model in models.values()]
    of_work = [model for kind in KINDS for model in kind.schemas().values()]
    roots: list[type[Settings]] = [PipelineSpec, *of_work, *dict.fromkeys(built_in)]
    _, made = models_json_schema(
        [(model, "validation") for model in roots],
        ref_template="#/definitions/{model}",
        schema_generator=_SchemaGenerator,
    )
    definitions: dict[str, Schema] = made["$defs"]
    _adapt_trainer(definitions)
    _adapt_domain(definitions["Domain"])
    _adapt_steps(definitions)
    _allow_short_forms(definitions["ImagesData"], "size", {"type": "integer", "minimum": 1})
    for data in DATA_TYPES.values():
        _allow_short_forms(definitions[data.__name__], "sep", {"enum": ["tab", "\\t"]})
        for key in {"target", "group", "text"} & data.model_fields.keys():
            _allow_short_forms(definitions[data.__name__], key, {"type": "integer"})
        for key in _LIST_KEYS_OF_DATA & data.model_fields.keys():
            listed = {"type": "array", "items": {"type": ["string", "number"]}}
            _allow_short_forms(definitions[data.__name__], key, listed)
    for model in built_in:
        definitions[model.__name__]["properties"]["type"] = _TEXT
    for group in definitions.values():
        properties = group.get("properties", {})
        properties.update({key: _or_null(value) for key, value in properties.items()})
    pipeline = definitions.pop("PipelineSpec")
    pipeline["properties"]["steps"] = {"type": "array", "minItems": 1, "items": _ref("Step")}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "dasktrain pipeline",
        **pipeline,
        "required": ["steps"],
        "patternProperties": {"^x-": {}},
        "if": {"required": ["defaults"], "properties": {"defaults": {"required": ["type"]}}},
        "else": {"properties": {"steps": {"items": {"required": ["type"]}}}},
        "definitions": definitions,
    }


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _if_type(kind: str, then: Schema) -> Schema:
    return {"if": {"required": ["type"], "properties": {"type": {"const": kind}}}, "then": then}


def _or_null(schema: Schema) -> Schema:
    default = {"default": schema["default"]} if schema.get("default") is not None else {}
    rest = {key: value for key, value in schema.items() if key != "default"}
    options = rest["anyOf"] if rest.keys() == {"anyOf"} else [rest]
    return {"anyOf": [*(one for one in options if one != _NULL), _NULL], **default}


def _mapping_of(value: Schema) -> Schema:
    return {"type": "object", "additionalProperties": _or_null(value)}


def _allow_short_forms(group: Schema, key: str, *short_forms: Schema) -> None:
    written = group["properties"][key]
    default = {"default": written["default"]} if "default" in written else {}
    group["properties"][key] = {"anyOf": [written, *short_forms], **default}


def _component(built_in: Mapping[str, type[Settings]], others: Iterable[str] = ()) -> Schema:
    """The schema of a component. A built-in type's arguments are checked; the user's are not."""
    name = {"anyOf": [{"enum": [*built_in, *others]}, _REFERENCE]}
    arguments = [_if_type(kind, _ref(model.__name__)) for kind, model in built_in.items()]
    return {"anyOf": [name, {"type": "object", "properties": {"type": name}, "allOf": arguments}]}


def _adapt_trainer(definitions: dict[str, Schema]) -> None:
    trainer, component = definitions["Trainer"], _ref("Component")
    keys = trainer["properties"]
    for key in ("metrics", "callbacks"):
        keys[key] = {"anyOf": [component, {"type": "array", "items": component}]}
    # The schema of a component also accepts a mapping with a transform for each split.
    keys["transform"] = keys["target_transform"] = component
    keys["loader"] = _mapping_of(_ref("Loader")) | {
        "properties": definitions["Loader"]["properties"]
    }
    _allow_short_forms(trainer, "compile", {"type": "boolean"})
    stage = {key: value for key, value in keys.items() if key not in WHOLE_TRIAL_KEYS}
    definitions["Stage"] = trainer | {"properties": stage}
    listed = {"type": "array", "minItems": 1, "items": _ref("Stage")}
    keys["stages"] = {"anyOf": [listed, _mapping_of(_ref("Stage"))]}


def _adapt_domain(domain: Schema) -> None:
    domain["oneOf"] = [{"required": [kind]} for kind in DOMAIN_KINDS]
    for kind in DOMAIN_KINDS:
        if kind != "choice":
            domain["properties"][kind]["anyOf"][0] |= {"minItems": 2, "maxItems": 2}


def _adapt_steps(definitions: dict[str, Schema]) -> None:
    step = definitions["Step"]
    for group in (step, definitions["Unit"]):
        group["properties"] |= {key: _component(_CATALOGUES[key]) for key in ("model", "data")}
        group["properties"] |= {"trainer": _ref("Trainer"), "function": _REFERENCE}
        group["properties"]["command"] = {"anyOf": [_ref("Command"), _TEXT, {"type": "array"}]}
        group["required"] = ["name"]
    searchable = {"pattern": rf"^({'|'.join(DESC_KEYS)})(\.|$)"}
    step["properties"] |= {
        "sampler": _component(SAMPLERS, [AUTO]),
        "pruner": _component(PRUNERS, ["none", AUTO]),
        "space": _mapping_of(_ref("Domain")) | {"propertyNames": searchable},
        "keep": {"anyOf": [{"type": "integer", "minimum": 1}, {"const": "all"}]},
    }
    definitions["Command"]["properties"]["patterns"] = _mapping_of(_TEXT)
    definitions["Resources"]["properties"]["gpus"] = {
        "anyOf": [
            {"const": "auto"},
            {"type": "integer", "minimum": 0},
            {"type": "number", "minimum": 0.01, "maximum": 1},
        ]
    }
    for key in ("export", "from", "after"):
        _allow_short_forms(step, key, _TEXT)
    _allow_short_forms(step, "folds", {"type": "integer", "minimum": 2})
    definitions["Defaults"] = {key: value for key, value in step.items() if key != "required"}
    step["allOf"] = [
        _if_type(kind, {"properties": dict.fromkeys(sorted(TYPED_KEYS - own), _NULL)})
        for kind, own in KEYS_OF_TYPE.items()
    ]
