"""The user's code: imported from a snapshot, while it seems to lie in the project."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import linecache
import os
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import machinery
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from dasktrain.errors import InputError

IMPORTING = "DASKTRAIN_IMPORTING"
"""Set while a runner imports the user's modules, which must not start a run of their own."""
OBJECTS = ".objects"
"""The folder of a snapshot that holds pickled functions and classes, one file for each."""


@dataclass(frozen=True)
class ProjectCode:
    """A snapshot, and the folder that its files appear to be in."""

    snapshot: Path
    project: Path

    def activate(self) -> None:
        """Make this process a script started in the project folder that runs the snapshot."""
        os.chdir(self.project)
        self._install()

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Import from the snapshot for a while, in a process that has other work too."""
        outdated = {
            name.partition(".")[0]
            for name, module in list(sys.modules.items())
            if self._differs(name, module)
        }

        def take_out() -> dict[str, ModuleType]:
            names = [name for name in sys.modules if name.partition(".")[0] in outdated]
            return {name: sys.modules.pop(name) for name in names}

        hidden = take_out()
        self._install()
        try:
            yield
        finally:
            sys.path.remove(str(self.project))
            sys.path_hooks.remove(self._finder)
            sys.path_importer_cache.clear()
            take_out()
            sys.modules.update(hidden)

    def _install(self) -> None:
        sys.path.insert(0, str(self.project))
        sys.path_hooks.insert(0, self._finder)
        sys.path_importer_cache.clear()

    def _finder(self, entry: str) -> _SnapshotFinder:
        live = Path(os.path.abspath(entry))
        if live.is_relative_to(self.project):
            stored = self.snapshot / live.relative_to(self.project)
            if stored.is_dir():
                return _SnapshotFinder(stored, live)
        raise ImportError("not a folder of the snapshot")  # how a path hook declines

    def _differs(self, name: str, module: ModuleType) -> bool:
        stem = self.snapshot.joinpath(*name.split("."))
        for stored in (stem.with_suffix(".py"), stem / "__init__.py"):
            if stored.is_file():
                loader = getattr(module, "__loader__", None)
                source = getattr(loader, "stored", None) or getattr(module, "__file__", None)
                same = source and os.path.isfile(source)
                return not same or Path(str(source)).read_bytes() != stored.read_bytes()
        return False


class _SnapshotLoader(machinery.SourceFileLoader):
    """Reads the stored file, and gives the module the live file's path."""

    def __init__(self, name: str, live: Path, stored: Path) -> None:
        super().__init__(name, str(live))
        self.stored = stored

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(self.stored.read_bytes())

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_source(fullname)
        # Without a time in this entry, tracebacks never prefer the live, edited file.
        linecache.cache[self.path] = (len(source), None, source.splitlines(True), self.path)
        return compile(source, self.path, "exec", dont_inherit=True)


class _SnapshotFinder:
    """Finds modules in one folder of the snapshot, then what it leaves out in the project."""

    def __init__(self, stored: Path, live: Path) -> None:
        self._stored = stored
        self._live = live
        self._rest = machinery.FileFinder(
            str(live),
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
        )

    def find_spec(self, name: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        last = name.rpartition(".")[2]
        inside = [str(self._live / last)]
        for file, locations in ((f"{last}/__init__.py", inside), (f"{last}.py", None)):
            if (self._stored / file).is_file():
                return importlib.util.spec_from_file_location(
                    name,
                    self._live / file,
                    loader=_SnapshotLoader(name, self._live / file, self._stored / file),
                    submodule_search_locations=locations,
                )
        if (self._stored / last).is_dir():
            namespace = machinery.ModuleSpec(name, None)
            namespace.submodule_search_locations = inside
            return namespace
        return self._rest.find_spec(name, target)

    def invalidate_caches(self) -> None:
        self._rest.invalidate_caches()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    os.environ[IMPORTING] = "1"
    try:
        yield
    finally:
        del os.environ[IMPORTING]


def resolve(reference: str) -> Any:
    """The object that `module:attribute` or a pickled `name@hash` stands for."""
    if ":" not in reference:
        return _unpickle(_stored_object(reference))
    module_name, _, attribute = reference.partition(":")
    if not all(part.isidentifier() for part in f"{module_name}.{attribute}".split(".")):
        raise InputError(f'"{reference}" is not an import name; write it as module:attribute')
    found = importlib.import_module(module_name)
    for part in attribute.split("."):
        if not hasattr(found, part):
            from dasktrain.spec.settings import suggest

            known = [name for name in dir(found) if not name.startswith("_")]
            raise InputError(f'"{module_name}" has no "{attribute}"; {suggest(part, known)}')
        found = getattr(found, part)
    return found


def _stored_object(reference: str) -> Path:
    for hook in sys.path_hooks:
        code = getattr(hook, "__self__", None)
        if isinstance(code, ProjectCode) and (code.snapshot / OBJECTS / reference).is_file():
            return code.snapshot / OBJECTS / reference
    raise InputError(
        f'"{reference}" is neither module:attribute nor an object that this run has stored'
    )


@functools.cache
def _unpickle(path: Path) -> Any:
    return pickle.loads(path.read_bytes())
