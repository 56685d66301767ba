"""Whether the user's function or class can be called as dasktrain will call it."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any

from dasktrain.errors import SettingError


def check_call(
    key: str, found: Any, how: str, positional: tuple[Any, ...], named: dict[str, Any]
) -> None:
    """Raise `SettingError` for `key` if `found` cannot be called with these arguments.

    `how` describes the arguments in words, for the message.
    """
    if not callable(found):
        raise SettingError(key, f"names a {type(found).__name__}; name a function or a class")
    try:
        signature = inspect.signature(found)
    except ValueError:  # a callable written in C may have no signature to check
        return
    from dasktrain.spec.schema.settings import refuse_text_for_switches

    refuse_text_for_switches(key, signature.parameters, named)
    try:
        signature.bind(*positional, **named)
    except TypeError as error:
        raise SettingError(key, f"cannot be called {how}: {error}") from None


def refuse_shadowed_params(function: Any, params: Collection[str]) -> None:
    """Refuse a function parameter that is named like a param: it would keep its default value."""
    try:
        parameters = list(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # `check_call` deals with these
        return
    for name in (each for each in parameters[1:] if each in params):
        raise SettingError(
            "function",
            f"is called with the trial alone, so params.{name} never reaches its parameter "
            f"{name}; remove the parameter, and read trial.params[{name!r}]",
        )
