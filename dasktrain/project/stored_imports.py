"""Import hooks that run a snapshot's Python files, under the paths that they have in the project.

Like `isolation/patches`, this module runs in the user's Python and uses only the standard library.
"""

from __future__ import annotations

import os
import sys
from importlib import machinery
from os.path import realpath  # the original, which own_folder.py has not yet patched

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import CodeType, ModuleType


class StoredImports:
    def __init__(self, snapshot: str, project: str) -> None:
        self.snapshot, self.project = snapshot, project

    def install(self) -> StoredImports:
        # Importing linecache and pkgutil takes longer than Python's own start, so it is skipped in
        # a sandbox, which has a real copy of the snapshot.
        places = (os.path.abspath(entry) + os.sep for entry in (*sys.path, ""))
        if any(place.startswith(self.project + os.sep) for place in places):
            import linecache  # noqa: F401  (later, the project's modules could shadow what it needs)
            import pkgutil

            pkgutil.iter_importer_modules.register(_FolderFinder, _modules_in)  # type: ignore[attr-defined]
        sys.path_hooks.insert(0, self)
        sys.path_importer_cache.clear()
        return self

    def remove(self) -> None:
        sys.path_hooks.remove(self)
        sys.path_importer_cache.clear()

    def __call__(self, entry: str) -> _FolderFinder:
        """The `sys.path_hooks` entry: a finder for a folder that the snapshot has."""
        live = os.path.abspath(entry)
        stored = self.copy_of(live)
        if stored and os.path.isdir(stored):
            return _FolderFinder(stored, live)
        raise ImportError("not a part of the snapshot")  # how a path hook declines

    def copy_of(self, live: str) -> str | None:
        """The snapshot's copy of a file or folder of the project, if it has one."""
        for resolve in (os.path.abspath, realpath):
            path = resolve(live)
            if os.path.commonpath([path, self.project]) == self.project:
                stored = os.path.join(self.snapshot, os.path.relpath(path, self.project))
                return os.path.normpath(stored) if os.path.exists(stored) else None
        return None


class _Loader(machinery.SourceFileLoader):
    """Reads the stored file, and gives the module the live file's path."""

    def __init__(self, name: str, live: str, stored: str) -> None:
        super().__init__(name, live)
        self.stored = stored

    def get_source(self, fullname: str) -> str:
        return _source_of(self.stored)

    def get_code(self, fullname: str) -> CodeType:
        return compile_stored(self.stored, self.path)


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
                import importlib.util

                loader = _Loader(name, live, stored)
                return importlib.util.spec_from_file_location(
                    name, live, loader=loader, submodule_search_locations=locations
                )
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


def read_bytes(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
