"""Import hooks that run a snapshot's Python files, under the paths that they have in the project.

The limits that `guard.py` states hold for this file too.
"""

from __future__ import annotations

import os
import sys
from importlib import machinery
from os.path import realpath  # before own_folder.py keeps it from leaving a trial's folder

from .notes import WRITTEN, read_bytes, read_notes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import CodeType, ModuleType


class StoredImports:
    def __init__(self, snapshot: str, project: str) -> None:
        self.snapshot, self.project = snapshot, project
        self.notes = ""
        self.main_script = os.path.abspath(sys.argv[0]) if getattr(sys, "argv", None) else ""

    def install(self) -> None:
        # These imports take longer than Python's own start. A command, which has a real copy of
        # the snapshot, is spared them.
        places = (os.path.abspath(entry) + os.sep for entry in (*sys.path, "", self.main_script))
        if any(place.startswith(self.project + os.sep) for place in places):
            import linecache  # noqa: F401  (later, the project's modules could shadow what it needs)
            import pkgutil

            pkgutil.iter_importer_modules.register(_FolderFinder, _modules_in)  # type: ignore[attr-defined]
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
        for resolve in (os.path.abspath, realpath):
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
        return _source_of(self.stored)

    def get_code(self, fullname: str) -> CodeType:
        return compile_stored(self.stored, self.path)

    def spec(self, locations: list[str] | None = None) -> machinery.ModuleSpec | None:
        import importlib.util

        return importlib.util.spec_from_file_location(
            self.name, self.path, loader=self, submodule_search_locations=locations
        )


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
                return _Loader(name, live, stored).spec(locations)
        if found is None and os.path.isdir(os.path.join(self.stored, last)):
            found = machinery.ModuleSpec(name, None)
            found.submodule_search_locations = inside
        return found


def _modules_in(finder: _FolderFinder, prefix: str = "") -> Iterator[tuple[str, bool]]:
    """What `pkgutil` lists for a folder: the name of each module, and whether it is a package."""
    import pkgutil

    found: dict[str, bool] = {}
    for folder in (finder.path, finder.stored):
        found.update(pkgutil.iter_importer_modules(machinery.FileFinder(folder), prefix))  # type: ignore[attr-defined]
    return iter(sorted(found.items()))


class _ScriptFinder(_Loader):
    """Runs the stored copy of an edited script.

    When a path hook accepts a script's path, Python runs the module `__main__` that it finds there,
    as it does for a zip file. The differences that this would make are undone first.
    """

    def __init__(self, stored: str, live: str, *, is_main: bool) -> None:
        super().__init__("__main__", live, stored)
        self._is_main = is_main

    def find_spec(self, name: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        return self.spec() if name == "__main__" else None

    def get_code(self, fullname: str) -> CodeType:
        text = "__spec__ = __package__ = None; exec(__loader__.script())"
        return compile(text, "<stored script>", "exec", dont_inherit=True)

    def script(self) -> CodeType:
        sys.path[:1] = [os.path.dirname(realpath(self.path))] if self._is_main else []
        return super().get_code("__main__")


def _source_of(stored: str) -> str:
    import importlib.util

    return importlib.util.decode_source(read_bytes(stored))


def compile_stored(stored: str, live: str) -> CodeType:
    import linecache

    source = _source_of(stored)
    # linecache never refreshes an entry whose mtime is `None`, so tracebacks show the snapshot's
    # lines even after the live file has been edited.
    lines = [f"{line}\n" for line in source.rstrip("\n").split("\n")]
    linecache.cache[live] = (len(source), None, lines, live)
    return compile(source, live, "exec", dont_inherit=True)
