"""A column of dates as numbers: how late each is, and its place in the day, week and year."""

from __future__ import annotations

import contextlib
import math
import re
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from dasktrain.data.tables.table import Table, plain_name

CYCLES = {"day": 1.0, "week": 7.0, "year": 365.2425}
"""Their lengths in days."""
_ISO = re.compile(r"\d{4}-\d\d-\d\d")


def read_days(table: Table, column: str, form: str | None) -> Any:
    """Days since 1970 by the clock that each cell shows, NaN where it is empty."""
    if (key := (plain_name(column), "date", form)) not in table.parsed:
        cells = table.column(column)
        days = {cell: _days(table, column, cell, form) for cell in dict.fromkeys(cells)}
        table.parsed[key] = np.array([days[cell] for cell in cells])
    return table.parsed[key]


def _days(table: Table, column: str, cell: str, form: str | None) -> float:
    if table.is_missing(cell) or cell == "NaT":
        return math.nan
    moment = None
    with contextlib.suppress(ValueError, re.error):  # the latter for a format with a field twice
        moment = datetime.strptime(cell, form) if form else None
    # A program that saves the table again may write ISO 8601, which no other order is taken for.
    if not form or (moment is None and _ISO.match(cell) and not form.startswith("%Y-")):
        with contextlib.suppress(ValueError):
            moment = datetime.fromisoformat(cell)
    if moment is None:
        example = "%d/%m/%Y %H:%M" if ":" in cell else "%d/%m/%Y"
        way = f'give its format, as in data.dates: {{{column}: "{example}"}}'
        problem = f'does not fit "{form}"' if form else "is not written as 2024-12-31 23:59"
        row = table.column(column).index(cell)
        raise table.error(row, f'the date "{cell:.40}" in column "{column}" {problem}; {way}')
    return (moment.replace(tzinfo=None) - datetime(1970, 1, 1)) / timedelta(days=1)


def cycles_in(days: Any) -> list[str]:
    """The cycles that these dates can teach: they span one, and differ within it."""
    return [
        name
        for name, length in CYCLES.items()
        if (np.ptp(days) >= length or name == "day") and np.ptp(days % length) > 1e-6
    ]


def on_circles(days: Any, cycles: list[str]) -> Any:
    """A sine and a cosine for each cycle, so that 23:59 lies beside 00:00."""
    angles = 2 * np.pi * days[:, None] / np.array([CYCLES[name] for name in cycles])
    return np.nan_to_num(np.concatenate([np.sin(angles), np.cos(angles)], axis=1))
