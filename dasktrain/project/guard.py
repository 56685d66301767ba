"""Keeping a trial, and the Python processes that it starts, to the run's snapshot.

`startup/sitecustomize.py` loads this file into any Python from 3.8, which may lack dasktrain. So it
imports only quick parts of the standard library, and its neighbours by relative names.
"""

from __future__ import annotations

import builtins
import io
import os
import sys
import time
import zlib
from importlib import machinery
from os.path import realpath  # before own_folder.py keeps it from leaving a trial's folder

from .notes import EDITED, STARTED, UNSTORED, WRITTEN, read_bytes, workspace_beside
from .stored_imports import StoredImports, compile_stored

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

_VARIABLE = "DASKTRAIN_STORED_CODE"
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_STARTUP = os.path.join(_PACKAGE, "project", "startup")
_LIBRARY_FOLDERS = {"site-packages", "dist-packages", ".cache"}
_FLAGS_THAT_SKIP_STARTUP = {"-I", "-E", "-S"}
_SCRIPTS = (".py", ".sh")
_AUDITED = {"open", "os.rename", "os.system", "subprocess.Popen", "os.posix_spawn", "os.exec"}


class Guard:
    """Keeps a trial's processes to the snapshot, and appends to the file `notes` where they stray.

    Code that is loaded by its path or read with `open` comes from the snapshot too. A file that is
    read in another way, or run by a Python that skips these hooks, is noted if it has been edited.
    """

    def __init__(self, imports: StoredImports, notes: str) -> None:
        self._imports, self._notes = imports, notes
        imports.notes = notes
        self._started = time.time()
        self._noted: set[str] = set()

    def install(self) -> None:
        original = machinery.SourceFileLoader.get_code

        def get_code(loader: machinery.SourceFileLoader, fullname: str) -> CodeType | None:
            if self._is_users_code(path := self._behind_link(loader.path)):
                if stored := self._imports.copy_of(path):
                    return compile_stored(stored, loader.path)
                self._note(UNSTORED, path)
            return original(loader, fullname)

        machinery.SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]
        builtins.open = io.open = _Open(self._imports)

        def audit(event: str, arguments: tuple[object, ...]) -> None:
            if event in _AUDITED:  # a plain function, as Python calls it even for each `id(x)`
                self._audit(event, arguments)

        sys.addaudithook(audit)
        self._check_script(self._imports.main_script)

    def pass_on(self) -> None:
        """Have the Python processes that this one starts install the same guard."""
        imports = self._imports
        os.environ[_VARIABLE] = "\n".join((imports.snapshot, imports.project, self._notes))
        paths = filter(None, (_STARTUP, os.environ.get("PYTHONPATH")))
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)

    def _check_script(self, path: str) -> None:
        if not path.endswith(_SCRIPTS) or not self._is_users_code(path := self._behind_link(path)):
            return
        if not self._imports.copy_of(path) and os.access(path, os.R_OK):
            self._note(UNSTORED, path)
            self._note(f"{STARTED}{zlib.crc32(read_bytes(path)):08x}", path)
        elif path.endswith(".sh") and self._imports.is_edited(path):  # a shell reads the live one
            self._note(EDITED, path)

    def _behind_link(self, path: str) -> str:
        """In a command's folder, a link stands in for code that the snapshot lacks."""
        is_in_workspace = os.path.abspath(path).startswith(workspace_beside(self._notes) + os.sep)
        return realpath(path) if is_in_workspace else path

    def _is_users_code(self, path: str) -> bool:
        """False for Python's own files, an installed library's, and those that a library made."""
        path = os.path.abspath(path)
        own_folders = (os.path.dirname(os.__file__) + os.sep, _PACKAGE + os.sep)
        if path.startswith(own_folders):
            return False
        if not _LIBRARY_FOLDERS.isdisjoint(path.split(os.sep)):
            return path.startswith(self._imports.project) and bool(self._imports.copy_of(path))
        if self._imports.copy_of(path):
            return True
        if not os.path.isfile(path) or self._imports.was_written(path) or self._is_generated(path):
            return False
        roots = (entry for entry in sys.path if entry and path.startswith(f"{entry}{os.sep}"))
        return not any(map(_holds_installed_packages, roots))

    def _is_generated(self, path: str) -> bool:
        """Whether the file is a trial's own, or a temporary one that a library has just made."""
        temporary = os.path.abspath(os.environ.get("TMPDIR") or "/tmp") + os.sep
        if path.startswith(self._imports.project + os.sep):
            return False
        if path.startswith(os.path.dirname(self._notes) + os.sep):  # the node's scratch space
            return True
        return path.startswith(temporary) and os.path.getmtime(path) >= self._started - 0.1

    def _audit(self, event: str, arguments: tuple[object, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            if isinstance(path, str) and path.endswith(_SCRIPTS) and isinstance(flags, int):
                self._check_opening(path, writes=bool(flags & (os.O_WRONLY | os.O_RDWR)))
        elif event == "os.rename":
            if isinstance(arguments[1], str) and arguments[1].endswith(_SCRIPTS):
                self._check_opening(arguments[1], writes=True)
        elif event == "os.system":
            self._check_command(arguments[0], None)
        else:
            self._check_command(arguments[1], arguments[-1])

    def _check_opening(self, path: str, *, writes: bool) -> None:
        # `runpy` is to ask the path hook again, since the file may be edited by then.
        sys.path_importer_cache.pop(path, None)
        if writes and os.path.abspath(path).startswith(self._imports.project + os.sep):
            self._note(WRITTEN, path)
        elif not writes and self._imports.is_edited(path):
            self._note(EDITED, path)

    def _check_command(self, command: Any, environment: object) -> None:
        """Note the edited files, if a command runs the project's code without these hooks."""
        parts = command if isinstance(command, (list, tuple)) else [command]
        words = [word.strip("'\"") for part in parts for word in os.fsdecode(part).split()]
        for word in words:
            self._check_script(word)
        variables: Any = environment if hasattr(environment, "keys") else os.environ
        has_hooks = (
            _STARTUP in str(variables.get("PYTHONPATH"))
            and _FLAGS_THAT_SKIP_STARTUP.isdisjoint(words)
            and not any(word.startswith("PYTHONPATH=") for word in words)
        )
        if has_hooks:
            return
        imports = self._imports
        scripts = {os.path.basename(word) for word in words if word.endswith(".py")}
        scripts |= {f"{words[n + 1].split('.')[-1]}.py" for n in range(len(words) - 1)
                    if words[n] == "-m"}  # fmt: skip
        sources = [
            os.path.join(imports.project, os.path.relpath(folder, imports.snapshot), name)
            for folder, _, names in os.walk(imports.snapshot)
            for name in names
            if name.endswith(".py")
        ]
        if any(os.path.basename(source) in scripts for source in sources):
            for source in filter(imports.is_edited, sources):
                self._note(EDITED, source)

    def _note(self, kind: str, path: str) -> None:
        note = f"{kind}{os.path.abspath(path)}\0"
        if note not in self._noted:
            self._noted.add(note)
            with open(self._notes, "ab") as file:
                file.write(os.fsencode(note))


class _Open:
    """`open`, but an edited Python file of the project is read from the snapshot.

    Like the built-in and unlike a function, it does not become a method within a class.
    """

    def __init__(self, imports: StoredImports) -> None:
        self._imports, self.__wrapped__ = imports, open
        self.__module__, self.__name__, self.__qualname__ = "builtins", "open", "open"

    def __call__(self, file: Any, mode: str = "r", *more: Any, **options: Any) -> Any:
        path = os.fspath(file) if isinstance(file, os.PathLike) else file
        is_source = isinstance(path, str) and path.endswith(".py")
        if is_source and set(mode) <= set("rbt") and self._imports.is_edited(path):
            file = self._imports.copy_of(path)
        return self.__wrapped__(file, mode, *more, **options)

    def __reduce__(self) -> str:
        return "open"


def guard_as_the_parent_does() -> None:
    """Install the guard that `Guard.pass_on` describes, unless its run is over."""
    parts = os.environ.get(_VARIABLE, "").split("\n")
    if len(parts) == 3 and os.path.isdir(parts[0]):
        imports = StoredImports(parts[0], parts[1])
        imports.install()
        Guard(imports, parts[2]).install()


def _holds_installed_packages(folder: str) -> bool:
    return os.path.isdir(folder) and any(name.endswith(".dist-info") for name in os.listdir(folder))
