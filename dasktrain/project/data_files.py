"""The data files that a pipeline names or a trial reads, by content hash."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from dasktrain.disk import sha256_of
from dasktrain.errors import InputError
from dasktrain.project.markers import REPORTS, VIRTUAL_ENVIRONMENT
from dasktrain.spec.plain import digest
from dasktrain.spec.schema.settings import suggest

Stamp = tuple[int, int, str] | tuple[int, int, str, int]
"""A file's size, modification time, SHA-256 and change time. Times are in nanoseconds.

The change time reveals an edit that keeps the mtime, as `cp -p` can. Run format 1 lacks it.
"""


def expand(project: Path, named: str) -> list[str]:
    """The files that `named`, which is a file, a folder or a glob pattern, refers to.

    The paths are absolute if `named` is, and otherwise relative to the project.
    """
    pattern = os.path.expanduser(named)
    path = project / pattern
    matches = [path]
    if not path.exists() and any(mark in named for mark in "*?["):
        found = glob.glob(pattern, root_dir=project, recursive=True)
        matches = [project / name for name in found]
    elif not path.exists():
        siblings = os.listdir(path.parent) if path.parent.is_dir() else []
        hint = (
            suggest(path.name, siblings) if 0 < len(siblings) < 50 else "paths start at the project"
        )
        raise InputError(f"{path} does not exist; {hint}")
    files = [
        file
        for match in matches
        if match == path or not _in_run_or_venv(match, project)
        for file in _files(match, ())
    ]
    if not files:
        raise InputError(f'"{named}" holds no file in {project}; correct it, or remove it')
    if os.path.isabs(pattern):
        return sorted(os.path.normpath(file) for file in files)
    return sorted(os.path.relpath(file, project) for file in files)


def _in_run_or_venv(path: Path, project: Path) -> bool:
    """Whether `path` is in a run folder or a virtual environment, which patterns must not match."""
    within = (above for above in path.parents if above != project and above.is_relative_to(project))
    marks = (REPORTS, VIRTUAL_ENVIRONMENT)
    return any((above / mark).exists() for above in within for mark in marks)


def _files(path: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir() and path.resolve() not in ancestors and not (path / REPORTS).exists():
        for entry in os.scandir(path):
            if entry.name not in ("__pycache__", ".git"):
                yield from _files(path / entry.name, (*ancestors, path.resolve()))


def stamp(project: Path, name: str, known: Mapping[str, Stamp]) -> Stamp:
    """The file's stamp. The file is hashed only if its size or a time differs from `known`."""
    path = os.path.join(project, name)  # a `Path` would cost more than the `stat`
    is_listing = "/*" in path and os.path.basename(path)[0] == "*" and not os.path.exists(path)
    try:
        status = os.stat(os.path.dirname(path) if is_listing else path)
        size, modified, changed = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        before = known.get(name)
        if before and tuple(before) == (size, modified, before[2], changed)[: len(before)]:
            return before
        hash_of = _hash_of_listing if is_listing else sha256_of
        return size, modified, hash_of(Path(path)), changed
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None


def stamp_if_there(project: Path, name: str, known: Mapping[str, Stamp]) -> Stamp | None:
    try:
        return stamp(project, name, known)
    except InputError:
        return None


def listing_name(name: str) -> str | None:
    """The pattern, such as `data/*.csv`, for the files beside `name` that share its suffix.

    The pattern is stamped like a file, by a hash of the matching names. Folders at the top of the
    project have no pattern, since runs and exports appear among them.
    """
    folder, suffix = os.path.dirname(name), os.path.splitext(name)[1]
    return os.path.join(folder, f"*{suffix}") if folder or suffix else None


def _hash_of_listing(path: Path) -> str:
    names = (name for name in os.listdir(path.parent) if not name.startswith((".", "__pycache__")))
    return digest(sorted(name for name in names if os.path.splitext(name)[1] == path.name[1:]))


def is_within(name: str, folders: Iterable[str]) -> bool:
    return name.startswith(tuple(f"{folder}/" for folder in folders))
