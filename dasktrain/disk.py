"""Listing, hashing and writing files.

A crash during a write leaves the old file or the new one, never a half-written file.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import itertools
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal, TypeVar

Result = TypeVar("Result")

FULL = (errno.ENOSPC, errno.EDQUOT)
TRANSIENT = (errno.ESTALE, errno.EIO)
"""The errors that network file systems give now and then, and that a retry may cure."""
RETRY_SECONDS = (0.01, 0.1, 0.5, 1, 2, 4, 8, 16)
_LONGEST_NAME = 255
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def retried(action: Callable[[], Result]) -> Result:
    """Call `action`, and retry it with growing delays while its error is transient."""
    for seconds in RETRY_SECONDS:
        try:
            return action()
        except OSError as error:
            if error.errno not in TRANSIENT:
                raise
        time.sleep(seconds)
    return action()


def partial_name(path: Path) -> Path:
    """The hidden path beside `path` that holds its new content until that is complete."""
    name = os.fsencode(path.name.lstrip("."))
    if len(name) > _LONGEST_NAME - len("..partial"):
        name = hashlib.sha256(name).hexdigest().encode()
    return path.with_name(f".{os.fsdecode(name)}.partial")


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a file or folder, which replaces `path` if no error is raised.

    With `durable`, the new content survives a power cut once the block has ended.
    """
    partial = partial_name(path)
    make_folder(path.parent, durable=durable)
    remove(partial)
    try:
        yield partial
        if durable:
            sync_tree(partial)
        if path.is_dir():
            remove(path)
        partial.replace(path)
        if durable:
            sync(path.parent)
    finally:
        remove(partial)


def write(path: Path, content: str | bytes, *, mode: int = 0o666, durable: bool = False) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    with (
        replacing(path, durable=durable) as partial,
        open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file,
    ):
        file.write(data)


def make_folder(path: Path, *, durable: bool) -> None:
    """Make a folder and those above it. With `durable`, the new ones survive a power cut."""
    if not path.is_dir():
        new = [folder for folder in (path, *path.parents) if not folder.exists()]
        path.mkdir(parents=True, exist_ok=True)
        for folder in new if durable else ():
            sync(folder.parent)


def sync(*paths: Path) -> None:
    """Flush files, or the names that folders hold, to the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot sync folders
                raise
        finally:
            os.close(descriptor)


def sync_tree(path: Path) -> None:
    """Flush a file, or a folder and its contents. To flush its name too, `sync` its parent."""
    if not path.is_dir():
        sync(path)
    for parent, names in _folders(os.fspath(path)):
        sync(*(Path(parent, name) for name in names), Path(parent))


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold an exclusive lock on `folder`, if its file system has locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):  # closing is not enough if another thread has forked
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def stamp_of(status: os.stat_result) -> tuple[int, ...]:
    """A stamp that changes with each write to a file, except within one tick of the clock."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def set_time_and_mode(path: Path, mtime_ns: int, *, executable: bool) -> None:
    """Set a file's mtime and executable bit. Scripts find their newest file by its mtime."""
    with contextlib.suppress(PermissionError):  # a file system that stores neither
        os.utime(path, ns=(mtime_ns, mtime_ns))
        if executable:
            path.chmod(path.stat().st_mode | stat.S_IXUSR)


def audience(mode: int, needed: int = stat.S_IROTH) -> int:
    """0o777, 0o770 or 0o700, by whether `mode` grants `needed` to others, the group or neither."""
    return 0o777 if mode & needed else 0o770 if mode & needed << 3 else 0o700


def restrict(path: Path, allowed: int) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    if closed := mode & 0o777 & ~allowed:
        with contextlib.suppress(PermissionError):  # a file system that stores no modes
            path.chmod(mode & ~closed)


def restrict_like(copy: Path, source: Path, folders: Iterable[Path] = ()) -> None:
    """Make `copy` unreadable to whoever cannot read `source` or enter one of `folders`."""
    allowed, group = 0o777, copy.stat().st_gid
    for path, needed in ((source, stat.S_IROTH), *((each, stat.S_IXOTH) for each in folders)):
        status = path.stat()
        its = audience(status.st_mode, needed)
        allowed &= 0o700 if its == 0o770 and status.st_gid != group else its
    restrict(copy, allowed)


def folders_only_above(source: Path, copy: Path) -> list[Path]:
    """The ancestors of `source` that are not ancestors of `copy`, and so do not protect it."""
    return list(set(source.resolve().parents) - set(copy.resolve().parents))


def copy_file(source: str | Path, target: str | Path, folders: Iterable[Path] = ()) -> None:
    """Copy a file, so that only those who can read it and enter `folders` can read the copy."""
    Path(target).touch()
    restrict_like(Path(target), Path(source), folders)
    shutil.copyfile(source, target)


def is_remnant(copy: Path, source: Path) -> bool:
    """Whether `copy` is what a power cut leaves of a copy of `source`, and so holds nothing new.

    Such a file is cut short or has blocks of zeros, and such a folder may lack files too.
    """
    if source.is_dir():
        found, expected = ({name for name, _ in walk(folder)} for folder in (copy, source))
        states = [_compare(copy / name, source / name) for name in found & expected]
        if found != expected:
            states.append("remnant" if found < expected else "other")
    else:
        states = [_compare(copy, source) if copy.is_file() else "other"]
    return "remnant" in states and "other" not in states


def _compare(copy: Path, source: Path) -> Literal["same", "remnant", "other"]:
    is_complete = copy.stat().st_size == source.stat().st_size
    with copy.open("rb") as copied, source.open("rb") as original:
        while block := copied.read(4096):
            if block != original.read(len(block)):
                is_complete = False
                if block.strip(b"\0"):
                    return "other"
    return "same" if is_complete else "remnant"


def remove(path: Path, *, ignore_errors: bool = False) -> None:
    """Remove a file, a link or a tree, if it is there, whatever its depth and permissions.

    No link is followed and no mount is entered. An error is raised only after the rest has gone.
    """
    errors: list[OSError] = []
    try:
        if os.path.lexists(path) and not _remove_entry(os.fspath(path), None):
            _empty(path, errors)
            path.rmdir()
    except OSError as error:
        errors.append(error)
    errors = [error for error in errors if error.errno != errno.ENOENT]
    if errors and not ignore_errors:
        raise OSError(errors[0].errno, errors[0].strerror, str(path))


def _remove_entry(name: str, folder: int | None) -> bool:
    """Remove a file or an empty folder. Any other folder is made writable, and gives `False`."""
    mode = os.lstat(name, dir_fd=folder).st_mode
    try:
        (os.rmdir if stat.S_ISDIR(mode) else os.unlink)(name, dir_fd=folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # a mount gives EBUSY
            raise
        if ~mode & stat.S_IRWXU:
            os.chmod(name, stat.S_IRWXU, dir_fd=folder)
        return False
    return True


def _empty(folder: Path, errors: list[OSError]) -> None:
    """Empty a folder with one descriptor and no recursion, so that any depth works."""
    here = os.open(folder, _FOLDER)

    def move(name: str) -> None:
        nonlocal here
        here, left = os.open(name, _FOLDER, dir_fd=here), here
        os.close(left)

    above: list[tuple[os.stat_result, list[str], str]] = []
    try:
        names = os.listdir(here)
        while names or above:
            is_emptied = not names
            if is_emptied:
                status, names, name = above.pop()
                move("..")
                if not os.path.samestat(status, os.fstat(here)):
                    raise OSError(errno.EBUSY, "a folder in it was moved meanwhile")
            else:
                name = names.pop()
            try:
                if is_emptied:
                    os.rmdir(name, dir_fd=here)
                elif not _remove_entry(name, here):
                    status = os.fstat(here)
                    move(name)
                    above.append((status, names, name))
                    names = os.listdir(here)
            except OSError as error:
                errors.append(error)
    finally:
        os.close(here)


def link_file(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        copy_file(source, target)


def link_or_copy(source: Path, target: Path) -> None:
    """Make `target` a hard link to a file, or a folder of hard links. Copy if linking fails."""
    with replacing(target, durable=True) as partial:
        if source.is_dir():
            shutil.copytree(source, partial, copy_function=link_file)
        else:
            link_file(source, partial)


def sha256_of(path: Path) -> str:
    """The hash of a file, or of the names and contents of a folder's files."""
    if path.is_dir():
        return sha256_within({f"./{name}": sha256_of(path / name) for name, _ in walk(path)}, ".")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_within(hashes: Mapping[str, str], name: str) -> str:
    """The `sha256_of` the file or folder `name`, computed from `hashes` of files by path."""
    if name in hashes:
        return hashes[name]
    inner = (path for path in hashes if path.startswith(f"{name}/"))
    parts = sorted(f"{path.removeprefix(f'{name}/')}:{hashes[path]}" for path in inner)
    return hashlib.sha256(os.fsencode("\n".join(parts))).hexdigest()


def natural_order(name: str) -> str:
    """A sort key that puts `node2` before `node10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _folders(top: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder under `top`, with the names of its files. `os.walk` recurses before 3.12."""
    waiting = [top]
    while waiting:
        for parent, folders, names in itertools.islice(os.walk(waiting.pop()), 1):
            inner = (os.path.join(parent, name) for name in reversed(folders))
            waiting += itertools.filterfalse(os.path.islink, inner)
            yield parent, names


def bytes_in(folder: Path) -> int:
    """The space that removing `folder` would free. Files with other hard links do not count."""
    return sum(each.st_blocks * 512 for each in _statuses(folder) if each.st_nlink == 1)


def usage(folder: Path) -> int:
    """The space that the files in `folder` take. As with `du`, hard links count once."""
    return sum({each.st_ino: each.st_blocks * 512 for each in _statuses(folder)}.values())


def _statuses(folder: Path) -> Iterator[os.stat_result]:
    for parent, names in _folders(os.fspath(folder)):
        for name in names:
            with contextlib.suppress(OSError):  # the file has just been removed
                yield os.lstat(os.path.join(parent, name))


def walk(folder: Path, but: Container[str] = ()) -> Iterator[tuple[str, os.stat_result]]:
    """The relative path and `stat` of each file under `folder`. Links to files count as files.

    The paths in `but` are left out, and cost no `stat`.
    """
    # Paths are strings here, since making a `Path` takes longer than a `stat`.
    top = os.path.join(folder, "")
    for parent, names in _folders(top):
        below = os.path.join(parent, "").removeprefix(top)
        for name in names:
            if (relative := below + name) in but:
                continue
            try:
                status = os.stat(top + relative)
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ELOOP):  # a broken link, or a renamed file
                    continue
                raise
            if stat.S_ISREG(status.st_mode):
                yield relative, status
