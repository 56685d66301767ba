"""Rejecting strings where code expects a boolean. In YAML 1.2, `no` is a string, and so truthy."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from typing import Any

from dasktrain.errors import SettingError
from dasktrain.spec.document import Document

_WORDS = {"yes", "no", "y", "n", "on", "off", "true", "false"}


def refuse_bare_switches(document: Document) -> None:
    """Reject an unquoted `yes`, `no`, `on` or `off` in `params`, which have no declared types."""
    problems = []
    for path, word in document.bare_switches.items():
        is_param = any(str(part).partition(".")[0] == "params" for part in path)
        if is_param and path[0] in ("steps", "defaults"):
            meant = "true" if word.lower() in ("yes", "on") else "false"
            problems.append((path, f"write {meant}, or quote '{word}' if it is text"))
    if problems:
        raise document.errors(problems)


def refuse_text_for_switches(
    key: str, parameters: Mapping[str, inspect.Parameter], arguments: Mapping[str, Any]
) -> None:
    """Raise `SettingError` for a string in `arguments` where the callee expects a boolean.

    A parameter annotated as `bool` takes no string. One that only has a boolean default rejects
    just words such as `no`.
    """
    for name, value in arguments.items():
        if not isinstance(value, str) or name not in parameters:
            continue
        parameter = parameters[name]
        types = set(re.findall(r"\w+", str(parameter.annotation)))
        only_bool = types - {"class", "typing", "Optional", "Union", "None"} == {"bool"}
        may_be_bool = isinstance(parameter.default, bool) and types.isdisjoint({"str", "Literal"})
        if only_bool or (may_be_bool and value.lower() in _WORDS):
            raise SettingError(f"{key}.{name}", f"must be true or false, not the text {value!r}")
