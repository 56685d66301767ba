"""Listing, hashing and writing files.

A crash during a write leaves the old file or the new one, never a half-written file.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path


def partial_name(path: Path) -> Path:
    """The hidden path beside `path` that holds its new content until that is complete."""
    return path.with_name(f".{path.name.lstrip('.')}.partial")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or folder, which replaces `path` if no error is raised."""
    partial = partial_name(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(partial)
    try:
        yield partial
        if path.is_dir():
            shutil.rmtree(path)
        partial.replace(path)
    finally:
        remove(partial)


def write(path: Path, content: str | bytes, *, mode: int = 0o666, durable: bool = False) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    with replacing(path) as partial:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
        if durable:
            sync(partial)
    if durable:
        sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for parent, _, names in os.walk(folder):
        for name in names:
            sync(Path(parent, name))
        sync(Path(parent))
    sync(folder.parent)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def link_or_copy(source: Path, target: Path) -> None:
    """Make `target` a hard link to a file, or a folder of hard links. Copy if linking fails."""

    def place(existing: str | Path, new: str | Path) -> None:
        try:
            os.link(existing, new)
        except OSError:
            shutil.copyfile(existing, new)

    with replacing(target) as partial:
        if source.is_dir():
            shutil.copytree(source, partial, copy_function=place)
        else:
            place(source, partial)


def sha256_of(path: Path) -> str:
    """The hash of a file, or of the names and contents of a folder's files."""
    if path.is_dir():
        parts = sorted(f"{name}:{sha256_of(path / name)}" for name, _ in walk(path))
        return hashlib.sha256(os.fsencode("\n".join(parts))).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def walk(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    """The relative path and `stat` of each file under `folder`. Links to files count as files."""
    for parent, _, names in os.walk(folder):
        for name in names:
            path = Path(parent, name)
            try:
                status = path.stat()
            except FileNotFoundError:  # a broken link, or a file that has just been renamed
                continue
            if stat.S_ISREG(status.st_mode):
                yield path.relative_to(folder).as_posix(), status
