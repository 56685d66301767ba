"""Building a script's argv: filling in placeholders, and formatting params as arguments."""

from __future__ import annotations

import copy
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dasktrain.errors import TrialError
from dasktrain.spec.plain import MISSING, look_up, merge

ARGS = "{args}"
PLACEHOLDERS = (
    "params.NAME",
    "args",
    "folder",
    "seed",
    "data_seed",
    "fold",
    "folds",
    "parent_model",
)

_NAME = r"[A-Za-z_][\w./+-]*"
# Only `{name}` is a placeholder. `{{name}}` escapes it, and `${...}` is left to Hydra or a shell.
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|(?<!\$)\{{({_NAME})\}}")
_PLAIN_FOR_HYDRA = re.compile(r"(?!(?:true|false|null|inf|nan)\Z)[a-z_/][\w./@-]*", re.I | re.ASCII)


def words_of(written: str | Sequence[Any]) -> list[str]:
    """Split a command, written as a string or a list, into argv. Bad quotes raise `ValueError`."""
    if isinstance(written, str):
        return shlex.split(written.replace("\\\n", ""))
    return list(map(as_text, written))


def placeholders_in(word: str) -> list[str]:
    return [found[2] for found in _PLACEHOLDER.finditer(word) if found[2]]


def as_literal(word: str) -> str:
    """Escape the placeholders in `word`, so that `fill` passes them through as literal text."""
    return _PLACEHOLDER.sub(lambda found: f"{{{found[0]}}}", word)


def fill(word: str, values: Mapping[str, Any]) -> str:
    """Replace the placeholders in one argument with `values`. Braces inside a value are kept."""

    def replacement(found: re.Match[str]) -> str:
        value = found[1] or look_up(values, found[2])
        if value is MISSING:
            raise TrialError(f"{found[0]} is not among this trial's params")
        return as_text(value)

    return _PLACEHOLDER.sub(replacement, word)


def fill_override(word: str, values: Mapping[str, Any]) -> str:
    """Like `fill`, but the value in `key={placeholder}` is formatted in Hydra's override syntax."""
    found = re.fullmatch(rf"(\+{{0,2}}\w[\w./@-]*)=\{{({_NAME})\}}", word)
    if found is None or (value := look_up(values, found[2])) is MISSING:
        return fill(word, values)
    return f"{found[1]}={_for_hydra(value)}"


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def relative_to_folder(path: str) -> str:
    parts = path.removeprefix("{folder}/").split("/")
    return "/".join(part for part in parts if part not in ("", "."))


def flattened(params: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten nested params into (dotted name, value) pairs, with `above` as the names' prefix."""
    for key, value in params.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, f"{above}{key}.")
        else:
            yield f"{above}{key}", value


def as_arguments(name: str, value: Any, style: str) -> list[str]:
    if style == "hydra":
        return [f"{name}={_for_hydra(value)}"]
    if value is None:
        return []
    if isinstance(value, bool) and style == "flags":
        return [f"--{name}"] if value else []
    if isinstance(value, list):
        return [f"--{name}", *map(as_text, value)]
    return [f"--{name}={as_text(value)}"]  # one argument, as the value may start with "-"


def _for_hydra(value: Any) -> str:
    """Format a Hydra override value, with quotes where a string would parse as something else."""
    if isinstance(value, list):
        return f"[{','.join(map(_for_hydra, value))}]"
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{key}:{_for_hydra(item)}' for key, item in value.items())}}}"
    if not isinstance(value, str) or _PLAIN_FOR_HYDRA.fullmatch(value):
        return as_text(value)
    # Hydra and OmegaConf read backslashes literally, except before a quote or `${`.
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return "'{}'".format(re.sub(r"(\\*)('|\Z)", _escape_quote, text))


def _escape_quote(found: re.Match[str]) -> str:
    return found[1] * 2 + ("\\'" if found[2] else "")


def merge_overrides(weak: Mapping[str, Any], strong: Mapping[str, Any]) -> dict[str, Any]:
    """Merge params for Hydra, where `model=small` chooses a group and `model.lr=0.1` sets its key.

    Text and a mapping under one name are therefore both kept, the mapping as dotted keys.
    """
    merged = copy.deepcopy(dict(weak))
    for key, value in strong.items():
        old = merged.get(key)
        if isinstance(old, Mapping) and isinstance(value, Mapping):
            merged[key] = merge_overrides(old, value)
        elif isinstance(old, str) and isinstance(value, Mapping) and value:
            merged = merge(merged, dict(flattened(value, f"{key}.")), plain=True)
        elif isinstance(old, Mapping) and isinstance(value, str):
            merged |= {key: value, **dict(flattened(old, f"{key}."))}
        else:
            merged = merge(merged, {key: value}, plain=True)
    return merged
