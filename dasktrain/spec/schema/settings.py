"""The base of every group of settings, and how its errors are worded."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

KeyPath = tuple[str | int, ...]
Problems = Iterator[tuple[KeyPath, str]]
"""Validation failures, each as the path of the key at fault and a message."""
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Text = Annotated[str, Field(min_length=1)]


def suggest(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the closest `known` word, or a list of all."""
    names = sorted(known)
    if close := difflib.get_close_matches(str(word).lower(), names, n=1):
        return f'did you mean "{close[0]}"?'
    return f"use one of: {', '.join(names)}" if names else "there is none to choose from"


def refuse(problem: str, *below: str | int) -> PydanticCustomError:
    """An error for a validator to raise. `below` is the path from its value to the key at fault."""
    return PydanticCustomError("refused", "{problem}", {"problem": problem, "below": below})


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
    """`{type: NAME, ...arguments}`, or just `NAME`: a built-in name or `module:attribute`."""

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
    """Whether `name` is the user's code: `module:attribute`, or a pickled `name@hash`."""
    return ":" in name or "@" in name


def references_in(value: object) -> list[str]:
    """Every string within `value` that looks like `module:attribute` or `name@hash`."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [name for item in items for name in references_in(item)]
    return [value] if isinstance(value, str) and is_reference(value) else []


def problems_in(value: Any, settings: type[Settings], key: str) -> list[tuple[str, str]]:
    """Validate the `value` of `key` against `settings`. Returns (dotted key, message) pairs."""
    try:
        settings.model_validate(value)
    except ValidationError as error:
        return [(".".join(map(str, (key, *path))), text) for path, text in explain(error, value)]
    return []


def explain(error: ValidationError, data: Any) -> Problems:
    """Each problem in `error`, as the path of a key in `data` and a sentence."""
    seen: set[KeyPath] = set()
    for details in error.errors():
        path = _path_in(data, details) + tuple(details.get("ctx", {}).get("below", ()))
        if path not in seen:  # a union complains once for each of its members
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
