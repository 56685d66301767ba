"""The pydantic base class of all settings, and readable messages for its validation errors."""

from __future__ import annotations

import difflib
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from dasktrain.errors import SettingError

KeyPath = tuple[str | int, ...]
Problems = Iterator[tuple[KeyPath, str]]
"""Validation failures, each as the path of the key at fault and a message."""
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Text = Annotated[str, Field(min_length=1)]

_BOOLEAN_WORDS = {"yes", "no", "y", "n", "on", "off", "true", "false"}


def suggest(word: object, known: Iterable[str]) -> str:
    """A "did you mean" hint for an unknown word: the closest `known` one, or else all of them."""
    names = sorted(known)
    if close := difflib.get_close_matches(str(word).lower(), names, n=1):
        return f'did you mean "{close[0]}"?'
    return f"use one of: {', '.join(names)}" if names else "there is none to choose from"


def refuse(problem: str, *below: str | int) -> PydanticCustomError:
    """A validation error for the key at path `below`, relative to the value being validated."""
    return PydanticCustomError("refused", "{problem}", {"problem": problem, "below": below})


def must_be(wanted: str, accepts: Callable[[Any], object]) -> BeforeValidator:
    """A validator with one "must be ..." error, instead of pydantic's one per union member."""

    def check(value: Any) -> Any:
        if not accepts(value):
            raise refuse(f"must be {wanted}, not {value!r}")
        return value

    return BeforeValidator(check)


class Settings(BaseModel):
    """Typed, frozen settings that refuse unknown keys and never coerce text to numbers."""

    model_config = ConfigDict(
        frozen=True, strict=True, extra="forbid", allow_inf_nan=False, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        if isinstance(value, Mapping) and cls.model_config["extra"] == "forbid":
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in value:
                if key in ("lr", "learning_rate") and "optimizer" in known:
                    raise refuse('unknown key; did you mean "optimizer.lr"?', key)
                if key == "pause" and "pruner" in known:
                    raise refuse("unknown key; write pruner: {type: asha, pause: true}", key)
                if key not in known:
                    raise refuse(f"unknown key; {suggest(key, known)}", key)
        return value


class Component(Settings):
    """A configurable object such as an optimizer, written as `{type: NAME, ...arguments}`.

    `NAME` is a built-in name or `module:attribute`, and may be written alone if there are no
    arguments.
    """

    model_config = ConfigDict(extra="allow")

    type: str

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @property
    def is_builtin(self) -> bool:
        return not is_reference(self.type)


def is_reference(name: str) -> bool:
    """Whether `name` refers to user code: `module:attribute`, or `name@hash` for a pickle."""
    return ":" in name or "@" in name


def references_in(value: object) -> list[str]:
    """Every string within `value` that looks like `module:attribute` or `name@hash`."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [name for item in items for name in references_in(item)]
    return [value] if isinstance(value, str) and is_reference(value) else []


def refuse_text_for_switches(
    key: str, parameters: Mapping[str, inspect.Parameter], arguments: Mapping[str, Any]
) -> None:
    """Raise `SettingError` for a string in `arguments` where the callee expects a boolean.

    A parameter annotated as `bool` takes no string. One that only has a boolean default rejects
    just words such as `no`, which YAML 1.2 reads as a string, and which is therefore truthy.
    """
    for name, value in arguments.items():
        if not isinstance(value, str) or name not in parameters:
            continue
        parameter = parameters[name]
        types = set(re.findall(r"\w+", str(parameter.annotation)))
        only_bool = types - {"class", "typing", "Optional", "Union", "None"} == {"bool"}
        may_be_bool = isinstance(parameter.default, bool) and types.isdisjoint({"str", "Literal"})
        if only_bool or (may_be_bool and value.lower() in _BOOLEAN_WORDS):
            raise SettingError(f"{key}.{name}", f"must be true or false, not the text {value!r}")


def problems_in(value: Any, settings: type[Settings], key: str) -> list[tuple[str, str]]:
    """Validate the `value` of `key` against `settings`. Returns (dotted key, message) pairs."""
    try:
        settings.model_validate(value)
    except ValidationError as error:
        return [(".".join(map(str, (key, *path))), text) for path, text in explain(error, value)]
    return []


def explain(error: ValidationError, data: Any) -> Problems:
    """Translate pydantic's `error` into (key path in `data`, message) pairs."""
    seen: set[KeyPath] = set()
    for details in error.errors():
        path = _path_in(data, details) + tuple(details.get("ctx", {}).get("below", ()))
        if path not in seen:  # a union reports an error for each of its members
            seen.add(path)
            yield path, _sentence(details)


def _path_in(data: Any, details: ErrorDetails) -> KeyPath:
    """The path in `data` of an error: pydantic's `loc`, without its names for union members."""
    path: list[str | int] = []
    for part in details["loc"]:
        in_list = isinstance(data, list) and isinstance(part, int) and part < len(data)
        if in_list or (isinstance(data, Mapping) and part in data):
            data = data[part]
            path.append(part)
    if details["type"] == "missing":
        path.append(details["loc"][-1])
    return tuple(path)


def _sentence(details: ErrorDetails) -> str:
    kind, given = details["type"], details["input"]
    if kind == "refused":
        return details["msg"]
    if kind == "value_error":
        return str(details["ctx"]["error"])
    if kind == "missing":
        return "is required; add it"
    if kind == "literal_error":
        known = details["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return f"unknown value {given!r}; {suggest(given, known)}"
    if kind in ("too_short", "string_too_short") and not given:
        return "is empty; give at least one value, or remove the key"
    wanted = {
        "int_type": "must be a whole number",
        "float_type": "must be a number",
        "bool_type": "must be true or false",
        "string_type": "must be text (put it in quotes)",
        "list_type": "must be a list, such as [a, b]",
        "dict_type": "must be a mapping, such as {key: value}",
        "model_type": "must be a mapping, such as {key: value}",
    }.get(kind, details["msg"].replace("Input should", "must"))
    return f"{wanted}, not {given!r:.60}"
