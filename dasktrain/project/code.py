"""Importing the user's code from a snapshot, while `__file__` still points into the project."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import os
import pickle
import struct
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from dasktrain.errors import InputError
from dasktrain.project.stored_imports import StoredImports

IMPORTING = "DASKTRAIN_IMPORTING"
"""The variable that is set while the user's modules are imported, so that they start no run."""
OBJECTS = ".objects"
"""The folder of a snapshot that holds pickled functions and classes, one file for each."""
MAX_FILE_BYTES = 1024 * 1024
"""The size above which a command's script or configuration file counts as data."""
_borrowed_stack: list[ProjectCode] = []
"""The `ProjectCode` objects whose `borrowed()` context is active, innermost last."""


@dataclass(frozen=True)
class ProjectCode:
    """A code snapshot, and the project folder that its modules' `__file__` paths point into."""

    snapshot: Path
    project: Path
    import_folders: tuple[str, ...] = ()
    """The project's folders that the head node has on `sys.path`, such as `src`."""
    env: Mapping[str, str] = field(default_factory=dict, kw_only=True, compare=False)
    """The pipeline's `env`, which `borrowed` sets. A runner already has it from its start."""
    writable: tuple[str, ...] = ()
    """The project's folders that trials share and write in place."""
    sandbox: Path | None = None
    """The runner's sandbox folder, which mirrors the project and in which trials work."""

    def activate(self) -> StoredImports:
        """Change to the project or its sandbox, and import its modules from the snapshot."""
        folder = self.sandbox or self.project
        os.chdir(folder)
        os.environ["PWD"] = str(folder)
        sys.path[:0] = [str(folder / name) for name in ("", *self.import_folders)]
        return StoredImports(str(self.snapshot), str(self.project)).install()

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Import from the snapshot only within a `with` block, for use in the user's process."""
        # The project's modules refer to each other, so if any loaded module differs from the
        # snapshot, all of them are hidden until the block ends.
        loaded = self._loaded()
        outdated = any(_differs(sys.modules[name], stored) for name, stored in loaded.items())
        hidden = _unload_packages(loaded) if outdated else {}
        sys.path.insert(0, str(self.project))
        imports = StoredImports(str(self.snapshot), str(self.project)).install()
        _borrowed_stack.append(self)
        own = {name: os.environ[name] for name in self.env if name in os.environ}
        os.environ.update(self.env)
        try:
            yield
        finally:
            for name in self.env:
                os.environ.pop(name, None)
            os.environ.update(own)
            _borrowed_stack.pop()
            sys.path.remove(str(self.project))
            imports.remove()
            # Modules imported from the snapshot stay loaded, so that a model can be pickled, unless
            # they would take the place of this process's own code of the same name.
            new = {k: v for k, v in self._loaded().items() if outdated or k not in loaded}
            if outdated or any(map(self._shadows, new.values())):
                _unload_packages(new)
            sys.modules.update(hidden)

    def _loaded(self) -> dict[str, Path]:
        """The stored file of each imported module that the snapshot has a version of."""
        top_level_names = {path.stem for path in self.snapshot.glob("*")}
        top_level_names -= {*sys.stdlib_module_names, "__main__", "dasktrain"}
        found = {}
        for name in list(sys.modules):
            if name.partition(".")[0] in top_level_names:
                stem = self.snapshot.joinpath(*name.split("."))
                for file in filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py")):
                    found[name] = file
        return found

    def _shadows(self, stored: Path) -> bool:
        """Whether `sys.path` has a module of the same name as `stored`, with different code."""
        live = (Path(entry, stored.relative_to(self.snapshot)) for entry in sys.path)
        return any(path.is_file() and path.read_bytes() != stored.read_bytes() for path in live)


def _unload_packages(modules: dict[str, Path]) -> dict[str, ModuleType]:
    """Remove the whole top-level packages of `modules` from `sys.modules`, and return them."""
    packages = {name.partition(".")[0] for name in modules}
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def _differs(module: ModuleType, stored: Path) -> bool:
    """Whether the loaded `module` came from other source code than the snapshot's `stored` file."""
    copy = getattr(getattr(module, "__loader__", None), "stored", None)
    source = Path(copy or getattr(module, "__file__", None) or "")
    if not source.is_file() or source.read_bytes() != stored.read_bytes():
        return True
    # In a notebook, a module stays loaded while its file is edited. The header of its .pyc has the
    # time and size of the source that was really imported.
    cached = Path(getattr(module, "__cached__", None) or "")
    header = cached.read_bytes()[:16] if not copy and cached.is_file() else b""
    stamp = struct.pack("<II", int(source.stat().st_mtime) % 2**32, source.stat().st_size)
    return header[4:8] == bytes(4) and header[8:] != stamp


@contextlib.contextmanager
def importing() -> Iterator[None]:
    os.environ[IMPORTING] = "1"
    try:
        yield
    finally:
        del os.environ[IMPORTING]


def resolve(reference: str) -> Any:
    """The object that `module:attribute` or a pickled `name@hash` refers to."""
    if ":" not in reference:
        path = _stored_object(reference)
        if not _borrowed_stack:
            return _unpickle(path, None)
        own = _unchanged_in_main(reference, _borrowed_stack[-1].project)
        return _unpickle(path, str(_borrowed_stack[-1].snapshot)) if own is None else own
    module_name, _, attribute = reference.partition(":")
    if not all(part.isidentifier() for part in f"{module_name}.{attribute}".split(".")):
        raise InputError(f'"{reference}" is not an import name; write it as module:attribute')
    found = importlib.import_module(module_name)
    for part in attribute.split("."):
        if not hasattr(found, part):
            from dasktrain.spec.schema.settings import suggest

            known = [name for name in dir(found) if not name.startswith("_")]
            raise InputError(f'"{module_name}" has no "{attribute}"; {suggest(part, known)}')
        found = getattr(found, part)
    return found


def _stored_object(reference: str) -> Path:
    for hook in sys.path_hooks:
        if isinstance(hook, StoredImports) and Path(hook.snapshot, OBJECTS, reference).is_file():
            return Path(hook.snapshot, OBJECTS, reference)
    raise InputError(
        f'"{reference}" is neither module:attribute nor an object that this run has stored'
    )


def _unchanged_in_main(reference: str, project: Path) -> Any:
    """The object in `__main__` that `reference` (`name@hash`) names, if its hash is unchanged."""
    from dasktrain.spec.pickling import Pickled

    own = getattr(sys.modules["__main__"], reference.partition("@")[0], None)
    try:
        return own if own is not None and Pickled(own, project).reference == reference else None
    except Exception:  # the object cannot be pickled, so it differs from the stored one
        return None


@functools.cache
def _unpickle(path: Path, scope: str | None) -> Any:
    with path.open("rb") as file:
        made_by, this = file.readline().decode().strip(), sys.implementation.cache_tag
        if made_by != this:
            raise InputError(f"{path.name} is bytecode of {made_by}, not of {this}; use {made_by}")
        return (pickle.Unpickler(file) if scope is None else _ScopedUnpickler(file, scope)).load()


class _ScopedUnpickler(pickle.Unpickler):
    """Prefixes the id of each class that it loads with `scope`.

    cloudpickle tracks a class by an id. If the process already has a class with that id, the user's
    own or another run's, loading would overwrite its methods with the stored ones.
    """

    def __init__(self, file: io.BufferedReader, scope: str) -> None:
        super().__init__(file)
        self._scope = scope

    def find_class(self, module: str, name: str) -> Any:
        found: Callable[..., Any] = super().find_class(module, name)
        if not (module.startswith("cloudpickle") and name.startswith("_make_skeleton_")):
            return found
        return lambda *given: found(*given[:-2], f"{self._scope}/{given[-2]}", given[-1])
