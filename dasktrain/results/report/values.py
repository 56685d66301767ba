"""Scores and hps in a form that JSON and JavaScript can hold."""

from __future__ import annotations

import json
import math
from typing import Any


def plain_score(value: float | None) -> float | str | None:
    """A finite score as it is, and any other as `NaN`, `Infinity` or `-Infinity` in a string."""
    return value if value is None or math.isfinite(value) else json.dumps(value)


def plain_hp(value: Any) -> float | str:
    """An hp's value as a number if JavaScript can hold it exactly, and otherwise as text."""
    is_float = type(value) is float and math.isfinite(value)
    is_exact = is_float or (type(value) is int and abs(value) <= 2**53)
    return value if is_exact or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
