"""The data files that a pipeline names, by content hash."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from dasktrain.disk import sha256_of
from dasktrain.errors import InputError
from dasktrain.project.markers import REPORTS, VIRTUAL_ENVIRONMENT
from dasktrain.spec.settings import suggest

Stamp = tuple[int, int, str]
"""Size, time of change in nanoseconds, and hash."""


def expand(project: Path, named: str) -> list[str]:
    """The files that a file, a folder or a glob pattern stands for, spelt as `named` is."""
    path = project / os.path.expanduser(named)
    matches = [path]
    if not path.exists() and any(mark in named for mark in "*?["):
        import glob

        pattern = os.path.expanduser(named)
        matches = [
            project / found for found in glob.glob(pattern, root_dir=project, recursive=True)
        ]
    elif not path.exists():
        beside = os.listdir(path.parent) if path.parent.is_dir() else []
        hint = suggest(path.name, beside) if 0 < len(beside) < 50 else "paths start at the project"
        raise InputError(f"{path} does not exist; {hint}")
    files = [
        file
        for match in matches
        if match == path or not _in_a_run(match, project)
        for file in _files(match, ())
    ]
    if not files:
        raise InputError(f'"{named}" holds no file in {project}; correct it, or remove it')
    if os.path.isabs(os.path.expanduser(named)):
        return sorted(os.path.normpath(file) for file in files)
    return sorted(os.path.relpath(file, project) for file in files)


def _in_a_run(path: Path, project: Path) -> bool:
    """A pattern is not meant to match a run's output, or the files of a virtual environment."""
    within = (above for above in path.parents if above != project and above.is_relative_to(project))
    marks = (REPORTS, VIRTUAL_ENVIRONMENT)
    return any((above / mark).exists() for above in within for mark in marks)


def _files(path: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir() and path.resolve() not in above and not (path / REPORTS).exists():
        for entry in os.scandir(path):
            if entry.name not in ("__pycache__", ".git"):
                yield from _files(path / entry.name, (*above, path.resolve()))


def stamp(project: Path, name: str, known: Mapping[str, Stamp]) -> Stamp:
    """A file is hashed again only if its size or time differs from the `known` one."""
    path = project / name
    try:
        status = path.stat()
        if name in known and tuple(known[name][:2]) == (status.st_size, status.st_mtime_ns):
            return known[name]
        return status.st_size, status.st_mtime_ns, sha256_of(path)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
