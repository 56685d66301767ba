"""Values as the cells of a CSV file that may be opened in a spreadsheet."""

from __future__ import annotations

import re
from typing import Any

from dasktrain.views.records import to_json

_SIGNED_NUMBER = re.compile(r" *[-+][\d.,]+([eE][-+]?\d+)? *")


def as_cell(value: Any) -> str:
    if type(value) in (int, float):
        return repr(value)
    if not isinstance(value, str):
        return "" if value is None else to_json(value)
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else value


def as_copied_cell(text: str) -> str:
    """For a cell of another table, in which a number is text too, and stays as it is."""
    return text if _SIGNED_NUMBER.fullmatch(text) else as_cell(text)
