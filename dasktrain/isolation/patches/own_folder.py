"""Mapping sandbox paths to real paths, in each Python process of a trial.

In a sandbox of symlinks, `OwnFolder` keeps the process from writing through them.
"""

from __future__ import annotations

import os
import sys
from os.path import realpath  # the original, which `OwnFolder` has not yet patched

from .patching import when_imported, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SANDBOX = "DASKTRAIN_VIEW"
_PROTECTED = "DASKTRAIN_PROTECTED"

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR
_CHANGED_ARGUMENTS = {
    **dict.fromkeys(("os.mkdir", "os.remove", "os.rmdir", "shutil.rmtree"), (0,)),
    **dict.fromkeys(("os.link", "os.symlink"), (1,)),
    "os.rename": (0, 1),
}


def announce_sandbox(root: str, top: str, upper: str, first_root: str) -> None:
    """Tell this process and its children that the sandbox at `root` mirrors the tree at `top`.

    `upper` is an overlay's folder of written files, or empty. `first_root` is where the sandbox was
    made, and still leads to it.
    """
    os.environ[_SANDBOX] = "\n".join((root, top.rstrip("/"), upper, first_root))


def protect(project: str, writable: list[str]) -> None:
    """Make Python refuse writes to the project's real path, where no overlay covers it."""
    os.environ[_PROTECTED] = "\n".join(f"{folder}/" for folder in (project, *writable))


def _refuse_if_protected(path: str) -> None:
    project, *writable = os.environ.get(_PROTECTED, "\0").split("\n")
    full = os.path.abspath(path) + "/"
    if full.startswith(project) and not full.startswith(tuple(writable)):
        why = "a trial cannot change the project; use a relative path, or a writable folder"
        raise PermissionError(13, why, path)


def _sandbox() -> list[str]:
    return os.environ.get(_SANDBOX, "\0\n\n\n\0").split("\n")


def without_sandbox(text: str) -> str:
    """`text`, with each path in the sandbox replaced by the real path that it mirrors."""
    root, top, _, first_root = _sandbox()
    return text.replace(f"{first_root}/", f"{root}/").replace(f"{root}/", f"{top}/")


def original_of(path: str) -> str | None:
    """The real file behind the sandbox path `path`, or `None` if the sandbox has its own copy."""
    root, top, upper, _ = _sandbox()
    real = realpath(path)
    original = without_sandbox(real)
    if upper:
        return None if os.path.lexists(upper + original[len(top) :]) else original
    return None if real.startswith(f"{root}/") else real


class OwnFolder:
    """Copy-on-write for a folder that mirrors `original` with symlinks to parts of it."""

    def __init__(self, folder: str, original: str) -> None:
        self._first, self._original = folder, original.rstrip("/")
        self.folder = folder
        """The mirror's current path. After a rename, its original path is a symlink to this."""

    def stands_in(self, name: str) -> bool:
        """Whether `name`, a path within the folder, is a link to the same name in the original."""
        try:
            return os.readlink(os.path.join(self.folder, name)) == f"{self._original}/{name}"
        except OSError:  # the path is missing, or is no link
            return False

    def take_over(self, path: str, *, content: bool = False) -> None:
        """Replace the links on the way to `path`, so that a change to it stays in the folder.

        A linked folder becomes a real one with a link for each entry. With `content`, a linked
        file at `path` becomes a copy; without, it stays a link, which may be removed or renamed.
        """
        _refuse_if_protected(path)
        if name := self._name_of(path):
            parts = name.split("/")
            for length in range(1, len(parts)):
                self._split("/".join(parts[:length]))
            if content and self.stands_in(name) and os.path.isfile(path):
                import shutil

                copy, status = f"{self.folder}/{name}.{os.getpid()}", os.stat(path)
                shutil.copyfile(os.fsencode(path), os.fsencode(copy))
                os.chmod(copy, status.st_mode & 0o777 | 0o600)  # a private file stays so
                os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
                os.replace(copy, f"{self.folder}/{name}")

    def clear(self, path: str) -> None:
        """Unlink a symlinked file at `path`, which is about to be overwritten."""
        self.take_over(path)
        if (name := self._name_of(path)) and self.stands_in(name) and os.path.isfile(path):
            import contextlib

            with contextlib.suppress(FileNotFoundError):  # another rank was quicker
                os.unlink(path)

    def _name_of(self, path: str) -> str | None:
        full = os.path.abspath(path)
        folders = (each for each in (self.folder, self._first) if full.startswith(f"{each}/"))
        return next((full[len(folder) + 1 :] for folder in folders), None)

    def _split(self, name: str) -> None:
        place, original = f"{self.folder}/{name}", f"{self._original}/{name}"
        if not (self.stands_in(name) and os.path.isdir(original)):
            return
        import fcntl

        lock = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the trial's processes may all want this folder
            if self.stands_in(name):
                new = f"{place}.{os.getpid()}"
                os.mkdir(os.fsencode(new))
                for entry in os.listdir(original):
                    os.symlink(f"{original}/{entry}", os.fsencode(f"{new}/{entry}"))
                os.unlink(os.fsencode(place))
                os.rename(os.fsencode(new), os.fsencode(place))
        finally:
            os.close(lock)

    def install(self) -> None:
        """Hook file writes so that they replace symlinks first. `bytes` paths bypass the hook."""

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "open":
                if arguments[2] & WRITE_FLAGS and (path := _as_path(arguments[0])):
                    if arguments[2] & os.O_TRUNC:
                        self.clear(path)
                    self.take_over(path, content=True)
            elif event in ("os.truncate", "sqlite3.connect") and (path := _as_path(arguments[0])):
                # a database outside the sandbox may only be read
                if event == "os.truncate" or self._name_of(path):
                    self.take_over(path, content=True)
            elif event == "os.mkdir" and os.path.exists(arguments[0]):
                return  # as in makedirs(..., exist_ok=True), which changes nothing
            elif event in _CHANGED_ARGUMENTS:
                if isinstance(arguments[-1], int) and arguments[-1] >= 0:
                    return  # the name starts at a folder's descriptor, not at the working directory
                for place in _CHANGED_ARGUMENTS[event]:
                    if path := _as_path(arguments[place]):
                        self.take_over(f"{path}/-" if event == "shutil.rmtree" else path)

        sys.addaudithook(audit)
        wrap(os.path, "realpath", self._realpath_in_folder)
        when_imported("torch.serialization", lambda m: wrap(m, "_open_zipfile_writer", self._open))

    def _realpath_in_folder(self, original: Any, path: Any, *more: Any, **options: Any) -> Any:
        """Keep `Path("outputs").resolve()` from following a link out of the sandbox."""
        real = original(path, *more, **options)
        if isinstance(real, str) and self._name_of(os.fspath(path)):
            is_inside = f"{real}/".startswith(f"{self.folder}/")
            if not is_inside and real.startswith(f"{self._original}/"):
                return self.folder + real[len(self._original) :]
        return real

    def _open(self, opener: Any, file: Any, *more: Any, **options: Any) -> Any:
        """Unlink a symlink before `torch.save` writes to it, since that raises no audit event."""
        if path := _as_path(file):
            self.clear(path)
        return opener(file, *more, **options)


def _as_path(value: object) -> str | None:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    return path if isinstance(path, str) else None


def install_as_the_parent_does() -> None:
    """Install copy-on-write in a Python process that a trial starts, if its sandbox needs it."""
    root, top, upper, first_root = _sandbox()
    if _SANDBOX in os.environ and not upper:
        own = OwnFolder(first_root, top)
        own.folder = root
        own.install()
