"""Which columns of numbers only identify rows. In a sorted file, they give the target away."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

_FEWEST_VALUES = 20
"""A column with fewer different values is a code for categories, whatever its name."""
_LARGEST_STEP = 10
_ID = re.compile(r"(.*[_.])?id|id[_.].*")
_ID_IF_UNIQUE = re.compile(
    r"(.*[_.])?(idx|index|key|no|nr|num|number|row|serial)\.?|.*#|unnamed:_0|.{4,}(?<!pa|ac|_b|ro)id"
)
_TIME = re.compile(r"year|day|date|week|month|hour|time|(^|_)age($|_)")


def is_id(name: str, values: Any, *, is_only_input: bool) -> bool:
    """Whether the column is named as an id, or counts the rows. `values` are NaN where empty."""
    values = values[~np.isnan(values)]
    distinct = np.unique(values)
    if len(distinct) < _FEWEST_VALUES or (distinct % 1).any():
        return False
    is_unique = len(distinct) == len(values)
    if _ID.fullmatch(name) or (is_unique and _ID_IF_UNIQUE.fullmatch(name)):
        return True
    if not is_unique or is_only_input or _TIME.search(name):
        return False
    steps = np.diff(values)
    is_in_order = (steps > 0).all() or (steps < 0).all()
    has_no_gap = np.ptp(values) == len(values) - 1
    return bool(has_no_gap or (is_in_order and np.median(abs(steps)) <= _LARGEST_STEP))
