"""Import hooks that run a snapshot's Python files, under the paths that they have in the project.

`startup/sitecustomize.py` loads this file into any Python from 3.8 that a trial starts. So it
imports nothing but quick parts of the standard library.
"""

from __future__ import annotations

import importlib.util
import linecache
import os
import pkgutil
import sys
import time
from collections.abc import Iterator, Mapping
from importlib import machinery
from types import CodeType, ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

EDITED, UNSTORED = "e", "u"
"""The kinds of note: an edited file was read in the project, or code ran that no snapshot has."""

_VARIABLE = "DASKTRAIN_STORED_CODE"
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_STARTUP = os.path.join(_PACKAGE, "project", "startup")
_LIBRARY_FOLDERS = {"site-packages", "dist-packages", ".cache"}
_FLAGS_THAT_SKIP_STARTUP = {"-I", "-E", "-S"}
_AUDITED = {"open", "os.system", "subprocess.Popen", "os.posix_spawn", "os.exec"}


class StoredImports:
    def __init__(self, snapshot: str, project: str) -> None:
        self.snapshot, self.project = snapshot, project
        self.main_script = os.path.abspath(sys.argv[0]) if getattr(sys, "argv", None) else ""

    def install(self) -> None:
        sys.path_hooks.insert(0, self)
        sys.path_importer_cache.clear()

    def remove(self) -> None:
        sys.path_hooks.remove(self)
        sys.path_importer_cache.clear()

    def __call__(self, entry: str) -> _FolderFinder | _ScriptFinder:
        """The path hook. Python also asks it about a script that it is about to run."""
        live = os.path.abspath(entry)
        stored = self.copy_of(live)
        if stored and os.path.isdir(stored):
            return _FolderFinder(stored, live)
        if stored and self.is_edited(live):
            return _ScriptFinder(stored, live, is_main=live == self.main_script)
        raise ImportError("not a part of the snapshot")  # how a path hook declines

    def copy_of(self, live: str) -> str | None:
        """The snapshot's copy of a file or folder of the project, if it has one."""
        for resolve in (os.path.abspath, os.path.realpath):
            path = resolve(live)
            if os.path.commonpath([path, self.project]) == self.project:
                stored = os.path.join(self.snapshot, os.path.relpath(path, self.project))
                return os.path.normpath(stored) if os.path.exists(stored) else None
        return None

    def is_edited(self, live: str) -> bool:
        """Whether the snapshot has this file, and the project's is now different or gone."""
        stored = self.copy_of(live)
        if stored is None or not os.path.isfile(stored):
            return False
        return not os.path.isfile(live) or _read(live) != _read(stored)


class Guard:
    """Keeps a trial's processes to the snapshot, and appends to the file `notes` where they stray.

    Code that is loaded by its path comes from the snapshot too. A file that is opened and read, or
    run by a Python that skips these hooks, cannot, so it is noted if it has been edited.
    """

    def __init__(self, imports: StoredImports, notes: str) -> None:
        self._imports, self._notes = imports, notes
        self._started = time.time()
        self._noted: set[str] = set()

    def install(self) -> None:
        original = machinery.SourceFileLoader.get_code

        def get_code(loader: machinery.SourceFileLoader, fullname: str) -> CodeType | None:
            if self._is_users_code(loader.path):
                if stored := self._imports.copy_of(loader.path):
                    return _compile(stored, loader.path)
                self._note(UNSTORED, loader.path)
            return original(loader, fullname)

        machinery.SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]

        def audit(event: str, arguments: tuple[object, ...]) -> None:
            if event in _AUDITED:  # a plain function, as Python calls it even for each `id(x)`
                self._audit(event, arguments)

        sys.addaudithook(audit)
        script = self._imports.main_script
        is_script = script.endswith(".py") and self._is_users_code(script)
        if is_script and not self._imports.copy_of(script):
            self._note(UNSTORED, script)

    def pass_on(self) -> None:
        """Have the Python processes that this one starts install the same guard."""
        imports = self._imports
        os.environ[_VARIABLE] = "\n".join((imports.snapshot, imports.project, self._notes))
        paths = filter(None, (_STARTUP, os.environ.get("PYTHONPATH")))
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)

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
        if not os.path.isfile(path) or self._is_generated(path):
            return False
        roots = (entry for entry in sys.path if entry and path.startswith(f"{entry}{os.sep}"))
        return not any(map(_holds_installed_packages, roots))

    def _is_generated(self, path: str) -> bool:
        temporary = os.path.abspath(os.environ.get("TMPDIR") or "/tmp") + os.sep
        return path.startswith(temporary) and os.path.getmtime(path) >= self._started - 0.1

    def _audit(self, event: str, arguments: tuple[object, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            reads = isinstance(flags, int) and not flags & os.O_WRONLY
            if (
                reads
                and isinstance(path, str)
                and path.endswith(".py")
                and self._imports.is_edited(path)
            ):
                self._note(EDITED, path)
        elif event == "os.system":
            self._check_command(arguments[0], None)
        else:
            self._check_command(arguments[1], arguments[-1])

    def _check_command(self, command: Any, environment: object) -> None:
        """Note the edited files, if a command runs the project's code without these hooks."""
        parts = command if isinstance(command, (list, tuple)) else [command]
        words = [word.strip("'\"") for part in parts for word in os.fsdecode(part).split()]
        variables = environment if isinstance(environment, Mapping) else os.environ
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


def guard_as_the_parent_does() -> None:
    """Install the guard that `Guard.pass_on` describes, unless its run is over."""
    parts = os.environ.get(_VARIABLE, "").split("\n")
    if len(parts) == 3 and os.path.isdir(parts[0]):
        imports = StoredImports(parts[0], parts[1])
        imports.install()
        Guard(imports, parts[2]).install()


def read_notes(path: str, kind: str) -> list[str]:
    """The files that guards have noted with this kind."""
    notes = os.fsdecode(_read(path)).split("\0")[:-1] if os.path.exists(path) else []
    return sorted({note[1:] for note in notes if note[0] == kind})


class _Loader(machinery.SourceFileLoader):
    """Reads the stored file, and gives the module the live file's path."""

    def __init__(self, name: str, live: str, stored: str) -> None:
        super().__init__(name, live)
        self.stored = stored

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(_read(self.stored))

    def get_code(self, fullname: str) -> CodeType:
        return _compile(self.stored, self.path)


class _FolderFinder(machinery.FileFinder):
    """Finds modules in one folder of the snapshot, or else in the same folder of the project."""

    def __init__(self, stored: str, live: str) -> None:
        super().__init__(
            live,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )
        self.stored = stored

    def find_spec(self, name: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        found = super().find_spec(name, target)
        if found and isinstance(found.loader, machinery.ExtensionFileLoader):
            return found  # as in Python, a compiled module comes before its source
        last = name.rpartition(".")[2]
        inside = [os.path.join(self.path, last)]
        for file, locations in ((f"{last}/__init__.py", inside), (f"{last}.py", None)):
            stored, live = os.path.join(self.stored, file), os.path.join(self.path, file)
            if os.path.isfile(stored):
                return importlib.util.spec_from_file_location(
                    name,
                    live,
                    loader=_Loader(name, live, stored),
                    submodule_search_locations=locations,
                )
        if found is None and os.path.isdir(os.path.join(self.stored, last)):
            found = machinery.ModuleSpec(name, None)
            found.submodule_search_locations = inside
        return found


def _modules_in(finder: _FolderFinder, prefix: str = "") -> Iterator[tuple[str, bool]]:
    """What `pkgutil` lists for a folder: the name of each module, and whether it is a package."""
    found: dict[str, bool] = {}
    for folder in (finder.path, finder.stored):
        found.update(_list_modules(machinery.FileFinder(folder), prefix))
    return iter(sorted(found.items()))


_list_modules = pkgutil.iter_importer_modules  # type: ignore[attr-defined]
_list_modules.register(_FolderFinder, _modules_in)


class _ScriptFinder(_Loader):
    """Runs the stored copy of an edited script.

    When a path hook accepts a script's path, Python runs the module `__main__` that it finds there,
    as it does for a zip file. The differences that this would make are undone first.
    """

    def __init__(self, stored: str, live: str, *, is_main: bool) -> None:
        super().__init__("__main__", live, stored)
        self._is_main = is_main

    def find_spec(self, name: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        if name != "__main__":
            return None
        return importlib.util.spec_from_file_location(name, self.path, loader=self)

    def get_code(self, fullname: str) -> CodeType:
        text = "__spec__ = __package__ = None; exec(__loader__.script())"
        return compile(text, "<stored script>", "exec", dont_inherit=True)

    def script(self) -> CodeType:
        if self._is_main:
            sys.path[0] = os.path.dirname(os.path.realpath(self.path))
        return super().get_code("__main__")


def _compile(stored: str, live: str) -> CodeType:
    source = importlib.util.decode_source(_read(stored))
    # linecache never refreshes an entry whose mtime is `None`, so tracebacks show the snapshot's
    # lines even after the live file has been edited.
    lines = [f"{line}\n" for line in source.rstrip("\n").split("\n")]
    linecache.cache[live] = (len(source), None, lines, live)
    return compile(source, live, "exec", dont_inherit=True)


def _read(path: str) -> bytes:
    with open(os.fsencode(path), "rb") as file:  # the audit hook ignores a path given as bytes
        return file.read()


def _holds_installed_packages(folder: str) -> bool:
    return os.path.isdir(folder) and any(name.endswith(".dist-info") for name in os.listdir(folder))
