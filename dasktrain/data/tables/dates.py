"""Encoding a date column as days since 1970, and as phases of the day, week and year."""

from __future__ import annotations

import contextlib
import math
import re
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from dasktrain.data.tables.table import Table, plain_name

CYCLES = {"day": 1.0, "week": 7.0, "year": 365.2425}
"""The length in days of each calendar cycle."""
_ISO = re.compile(r"\d{4}-\d\d-\d\d")


def read_days(table: Table, column: str, form: str | None) -> Any:
    """A date column as days since 1970, ignoring time zones, with NaN for empty cells."""
    if (key := (plain_name(column), "date", form)) not in table.parsed:
        cells = table.column(column)
        days = {cell: _days(table, column, cell, form) for cell in dict.fromkeys(cells)}
        table.parsed[key] = np.array([days[cell] for cell in cells])
    return table.parsed[key]


def _days(table: Table, column: str, cell: str, form: str | None) -> float:
    if table.is_missing(cell) or cell == "NaT":
        return math.nan
    moment = None
    with contextlib.suppress(ValueError, re.error):  # re.error: the format repeats a field
        moment = datetime.strptime(cell, form) if form else None
    # Fall back to ISO 8601, which is unambiguous: a program that re-saves the table may write it.
    if not form or (moment is None and _ISO.match(cell) and not form.startswith("%Y-")):
        with contextlib.suppress(ValueError):
            moment = datetime.fromisoformat(cell)
    if moment is None:
        example = "%d/%m/%Y %H:%M" if ":" in cell else "%d/%m/%Y"
        fix = f'give its format, as in data.dates: {{{column}: "{example}"}}'
        problem = f'does not fit "{form}"' if form else "is not written as 2024-12-31 23:59"
        row = table.column(column).index(cell)
        raise table.error(row, f'the date "{cell:.40}" in column "{column}" {problem}; {fix}')
    return (moment.replace(tzinfo=None) - datetime(1970, 1, 1)) / timedelta(days=1)


def cycles_in(days: Any) -> list[str]:
    """The calendar cycles worth encoding: the dates span the cycle, and vary within it."""
    return [
        name
        for name, length in CYCLES.items()
        if (np.ptp(days) >= length or name == "day") and np.ptp(days % length) > 1e-6
    ]


def on_circles(days: Any, cycles: list[str]) -> Any:
    """Encode each cycle's phase as a sine and a cosine, so that 23:59 is close to 00:00."""
    angles = 2 * np.pi * days[:, None] / np.array([CYCLES[name] for name in cycles])
    return np.nan_to_num(np.concatenate([np.sin(angles), np.cos(angles)], axis=1))
