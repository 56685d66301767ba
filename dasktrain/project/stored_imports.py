"""Import hooks that run a snapshot's Python files, under the paths that they have in the project.

The limits that `guard.py` states hold for this file too.
"""

from __future__ import annotations

import importlib.util
import linecache
import os
import pkgutil
import sys
from collections.abc import Iterator
from importlib import machinery
from types import CodeType, ModuleType

from .notes import WRITTEN, read_bytes, read_notes


class StoredImports:
    def __init__(self, snapshot: str, project: str) -> None:
        self.snapshot, self.project = snapshot, project
        self.notes = ""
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
            return _FolderFinder(self, stored, live)
        if stored and self.is_edited(live):
            return _ScriptFinder(stored, live, is_main=live == self.main_script)
        raise ImportError("not a part of the snapshot")  # how a path hook declines

    def copy_of(self, live: str) -> str | None:
        """The snapshot's copy of a file or folder of the project, if it has one."""
        for resolve in (os.path.abspath, os.path.realpath):
            path = resolve(live)
            if os.path.commonpath([path, self.project]) == self.project:
                stored = os.path.join(self.snapshot, os.path.relpath(path, self.project))
                is_usable = os.path.exists(stored) and not self.was_written(path)
                return os.path.normpath(stored) if is_usable else None
        return None

    def was_written(self, live: str) -> bool:
        return os.path.abspath(live) in read_notes(self.notes, WRITTEN)

    def is_edited(self, live: str) -> bool:
        """Whether the snapshot has this file, and the project's is now different or gone."""
        stored = self.copy_of(live)
        if stored is None or not os.path.isfile(stored):
            return False
        return not os.path.isfile(live) or read_bytes(live) != read_bytes(stored)


class _Loader(machinery.SourceFileLoader):
    """Reads the stored file, and gives the module the live file's path."""

    def __init__(self, name: str, live: str, stored: str) -> None:
        super().__init__(name, live)
        self.stored = stored

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(read_bytes(self.stored))

    def get_code(self, fullname: str) -> CodeType:
        return compile_stored(self.stored, self.path)


class _FolderFinder(machinery.FileFinder):
    """Finds modules in one folder of the snapshot, or else in the same folder of the project."""

    def __init__(self, imports: StoredImports, stored: str, live: str) -> None:
        super().__init__(
            live,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )
        self.stored, self._imports = stored, imports

    def find_spec(self, name: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        found = super().find_spec(name, target)
        if found and isinstance(found.loader, machinery.ExtensionFileLoader):
            return found  # as in Python, a compiled module comes before its source
        last = name.rpartition(".")[2]
        inside = [os.path.join(self.path, last)]
        for file, locations in ((f"{last}/__init__.py", inside), (f"{last}.py", None)):
            stored, live = os.path.join(self.stored, file), os.path.join(self.path, file)
            if os.path.isfile(stored) and not self._imports.was_written(live):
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
        sys.path[:1] = [os.path.dirname(os.path.realpath(self.path))] if self._is_main else []
        return super().get_code("__main__")


def compile_stored(stored: str, live: str) -> CodeType:
    source = importlib.util.decode_source(read_bytes(stored))
    # linecache never refreshes an entry whose mtime is `None`, so tracebacks show the snapshot's
    # lines even after the live file has been edited.
    lines = [f"{line}\n" for line in source.rstrip("\n").split("\n")]
    linecache.cache[live] = (len(source), None, lines, live)
    return compile(source, live, "exec", dont_inherit=True)
