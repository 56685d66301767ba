"""Whether the user's function or class can be called as dasktrain will call it."""

from __future__ import annotations

import inspect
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
    from dasktrain.spec.switches import refuse_text_for_switches

    refuse_text_for_switches(key, signature.parameters, named)
    try:
        signature.bind(*positional, **named)
    except TypeError as error:
        raise SettingError(key, f"cannot be called {how}: {error}") from None
