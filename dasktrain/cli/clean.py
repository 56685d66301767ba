"""The implementation of `dasktrain clean`, which lists or removes a run's unneeded files."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from rich.filesize import decimal

from dasktrain.cli.summary import aligned
from dasktrain.cli.terminal import write_line
from dasktrain.errors import DasktrainError
from dasktrain.store import unneeded
from dasktrain.store.layout import RunFolder
from dasktrain.store.reading import RunReader
from dasktrain.views.plans import count

_SHOWN_NAMES = 3


def clean(path: Path, *, yes: bool) -> None:
    reader = RunReader(RunFolder.find(path))
    try:
        files = unneeded.find(reader)
        files = unneeded.remove(reader, files) if yes else files
    except OSError as error:
        raise DasktrainError(f"{error.filename}: {error.strerror}; fix that, and retry") from None
    if not files:
        write_line(f"{reader.folder.root} has nothing to remove")
        return
    groups: dict[tuple[str, str], list[unneeded.Unneeded]] = {}
    for file in sorted(files, key=lambda file: -file.size):
        groups.setdefault((file.step, file.kind), []).append(file)
    rows = [(*key, _size(group), _names(group)) for key, group in groups.items()]
    total = f"{count(len(files), 'file')}, {_size(files)}"
    command = f"dasktrain clean {shlex.quote(str(path))} --yes"
    last = f"Removed {total}" if yes else f"To remove {total}: {command}"
    table = aligned([("STEP", "WHAT", "SIZE", "FILES"), *rows])
    write_line("\n".join([*table, last]), is_result=True)


def _size(files: list[unneeded.Unneeded]) -> str:
    return decimal(sum(file.size for file in files))


def _names(files: list[unneeded.Unneeded]) -> str:
    names = list(dict.fromkeys(os.path.basename(file.name) for file in files))
    more = ", ..." if len(names) > _SHOWN_NAMES else ""
    return f"{len(files)}: {', '.join(names[:_SHOWN_NAMES])}{more}"
