"""The role of each column of a table, and warnings about likely mistakes, for `check`."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import NamedTuple

from dasktrain.data.tables.numbers import NumberParser, is_id
from dasktrain.data.tables.table import plain_name
from dasktrain.data.tabular import Tabular
from dasktrain.errors import InputError
from dasktrain.spec.schema.data import CsvData

_ROWS = 20_000
_NOT_PLAIN = {"categories", "cycles", "width"}
_DATE = re.compile(
    r"(?!\d\d?\.\d\d?\.\d\d?$)"  # not a version number
    r"\d{1,4}([-/.])(\d\d?|[a-z]{3})\1\d{1,4}([ t].*)?|\d\d?:\d\d(:.*| ?[ap]m)?"
)


class Roles(NamedTuple):
    lines: list[str]
    warnings: list[str]


def roles_in(settings: CsvData) -> Roles:
    """Find the columns' roles from the first rows only, so that a large table is quick too."""
    path = Path(settings.path).expanduser().resolve()
    return _roles(settings.model_dump_json(), path, path.exists() and path.stat().st_mtime_ns)


@functools.cache
def _roles(as_json: str, path: Path, changed_at: int) -> Roles:
    settings = CsvData.model_validate_json(as_json)
    source = Tabular(settings, lambda _: path)
    try:
        table = next(source.read_chunks(settings.path, [settings.target], _ROWS))
        learned = source.learn(table, range(len(table)))
    except InputError as error:  # only warn: later rows may resolve an ambiguous cell
        return Roles([], [f"judging by its first {_ROWS:,} rows, {error}"])
    given = {
        "target": settings.target,
        "group": settings.group,
        "ignored": ", ".join(settings.ignore),
    }
    lines = [f"{role}: {names}" for role, names in given.items() if names]
    words = [c["name"] for c in learned["columns"] if "categories" in c] + learned["unused"]
    words = [name for name in words if name not in map(plain_name, settings.categorical)]
    warnings = [
        f'the column "{name}" of {settings.path} is an id, and is left out; to make it an input, '
        "set data.drop_ids to false, or list it under data.categorical"
        for name in learned.get("ids", ())
    ]
    numeric = [c["name"] for c in learned["columns"] if not c.keys() & _NOT_PLAIN]
    numbers = NumberParser(table, settings.decimal)
    warnings += [
        f'the column "{name}" of {settings.path} looks like an id, and is an input, as '
        "data.drop_ids is false"
        for name in numeric
        if not settings.drop_ids
        and is_id(name, numbers.read(name, ""), is_only_input=len(learned["columns"]) == 1)
    ]
    for name in words:
        cells = [cell.lower() for cell in table.column(name) if not table.is_missing(cell)]
        if 2 * sum(bool(_DATE.fullmatch(cell)) for cell in cells) > len(cells):
            warnings.append(
                f'the column "{name}" of {table.name} looks like dates or times, read as words; '
                "to make numbers of them, list it under data.dates"
            )
    return Roles([*lines, *source.describe(learned)], warnings)
