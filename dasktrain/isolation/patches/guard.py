"""Making a trial, and the Python processes that it starts, run the snapshot's code."""

from __future__ import annotations

import os
import sys
import time
from importlib import machinery

from ...project.stored_imports import StoredImports, compile_stored, read_bytes
from .notes import EDITED, UNSTORED, add_note
from .observer import DASKTRAIN, SITES, STDLIB, Observer, holds_packages, words_of
from .own_folder import original_of
from .patching import wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_VARIABLE = "DASKTRAIN_STORED_CODE"
_STARTUP = f"{DASKTRAIN}isolation/patches/startup"
_LIBRARY_FOLDERS = {*SITES, ".cache"}
_SCRIPTS = (".py", ".sh")
_COMMAND_POSITIONS = {"os.system": 0, "subprocess.Popen": 1, "os.posix_spawn": 1, "os.exec": 1}


class Guard:
    """Appends to the file `notes` when a trial's processes run code that the snapshot lacks.

    A trial's sandbox holds the snapshot's code. The guard also serves that code to an import that
    uses the project's real path, as after `pip install -e .`.
    """

    def __init__(self, imports: StoredImports, notes: str) -> None:
        self._imports, self._notes = imports, notes
        self._started = time.time()
        self._noted: set[tuple[str, str]] = set()

    def install(self) -> None:
        def get_code(original: Any, loader: Any, fullname: str) -> Any:
            """Load the snapshot's copy of a module that Python found outside the sandbox."""
            if (path := original_of(loader.path)) and self._is_users_code(path):
                if stored := self._imports.copy_of(path):
                    return compile_stored(stored, loader.path)
                self._note(UNSTORED, path)
            return original(loader, fullname)

        def audit(event: str, arguments: tuple[object, ...]) -> None:
            if event in _COMMAND_POSITIONS:  # kept cheap, as even `id(x)` raises an audit event
                self._check_command(arguments[_COMMAND_POSITIONS[event]])

        wrap(machinery.SourceFileLoader, "get_code", get_code)
        sys.addaudithook(audit)
        Observer(self._imports.project, self._notes).install()
        self._check_command(getattr(sys, "argv", [])[:1])

    def pass_on(self) -> None:
        """Have the Python processes that this one starts install the same guard."""
        imports = self._imports
        os.environ[_VARIABLE] = "\n".join((imports.snapshot, imports.project, self._notes))
        paths = filter(None, (_STARTUP, os.environ.get("PYTHONPATH")))
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)

    def _check_command(self, command: Any) -> None:
        for word in (word.strip("'\"") for word in words_of(command)):
            path = original_of(word) if word.endswith(_SCRIPTS) else None
            if not path or not self._is_users_code(path):
                continue
            if stored := self._imports.copy_of(path):
                if os.path.isfile(word) and read_bytes(word) != read_bytes(stored):
                    self._note(EDITED, path)  # run by absolute path, on a node with no overlay
            elif os.access(path, os.R_OK):
                self._note(UNSTORED, path)

    def _is_users_code(self, path: str) -> bool:
        """Whether a file is the user's code, and not Python's, a library's or a generated one."""
        path = os.path.abspath(path)
        if path.startswith((STDLIB, DASKTRAIN)):
            return False
        if not _LIBRARY_FOLDERS.isdisjoint(path.split(os.sep)):
            return path.startswith(self._imports.project) and bool(self._imports.copy_of(path))
        if self._imports.copy_of(path):
            return True
        if not os.path.isfile(path) or self._is_generated(path):
            return False
        roots = (entry for entry in sys.path if entry and path.startswith(f"{entry}{os.sep}"))
        return not any(os.path.isdir(root) and holds_packages(root) for root in roots)

    def _is_generated(self, path: str) -> bool:
        """Whether the file is a trial's own, or a temporary one that a library has just made."""
        temporary = os.path.abspath(os.environ.get("TMPDIR") or "/tmp") + os.sep
        if path.startswith(self._imports.project + os.sep):
            return False
        if path.startswith(os.path.dirname(self._notes) + os.sep):  # the node's scratch space
            return True
        return path.startswith(temporary) and os.path.getmtime(path) >= self._started - 0.1

    def _note(self, kind: str, path: str) -> None:
        if (kind, path) not in self._noted:
            self._noted.add((kind, path))
            add_note(self._notes, kind, path)


def install_as_the_parent_does() -> None:
    """Install a `Guard` in a child process, if its parent passed one on and the snapshot exists."""
    parts = os.environ.get(_VARIABLE, "").split("\n")
    if len(parts) == 3 and os.path.isdir(parts[0]):
        imports = StoredImports(parts[0], parts[1]).install()
        Guard(imports, parts[2]).install()
