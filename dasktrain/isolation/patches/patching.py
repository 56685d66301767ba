"""The two ways to patch someone else's code: wrapping a function, and acting on an import."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_import_wrappers: dict[str, list[Callable[[Any, Any], None]]] = {}


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace `owner.name` with a function that calls `wrapper(original, *args, **kwargs)`.

    Nothing happens if the installed version of the library has no such attribute.
    """
    if (original := getattr(owner, name, None)) is None:
        return
    wrapped = _bound(wrapper, original)
    # This is `functools.wraps`, whose import would slow the start of every Python process.
    for key in ("__module__", "__name__", "__qualname__", "__doc__", "__annotations__"):
        if hasattr(original, key):
            setattr(wrapped, key, getattr(original, key))
    vars(wrapped).update(getattr(original, "__dict__", ()), __wrapped__=original)
    if isinstance(owner, type(sys)):  # pickle finds a function by these two names
        wrapped.__module__, wrapped.__qualname__ = owner.__name__, name
        # A package that has been imported already may offer the function too, as in `torch.save`.
        package = sys.modules.get(owner.__name__.rpartition(".")[0])
        if package and vars(package).get(name) is original:
            setattr(package, name, wrapped)
    setattr(owner, name, wrapped)


def _bound(wrapper: Callable[..., Any], original: Any) -> Callable[..., Any]:
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return wrapped


def when_imported(name: str, patch: Callable[[Any], None]) -> None:
    """Call `patch(module)` once a module is imported, before its importer gets any name from it."""

    def execute_and_patch(execute: Any, module: Any) -> None:
        execute(module)
        patch(module)

    if name in sys.modules:
        patch(sys.modules[name])
    else:
        wrap_import(name, execute_and_patch)


def wrap_import(name: str, wrapper: Callable[[Any, Any], None]) -> None:
    """Run any later import of a module as `wrapper(execute, module)`."""
    if not _import_wrappers:
        sys.meta_path.insert(0, _Finder())
    _import_wrappers.setdefault(name, []).append(wrapper)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _import_wrappers:
            return None
        # Only later finders are asked, or two copies of this module would ask each other forever.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and not isinstance(spec.loader, type):  # a class is the loader of many modules
            wrap(spec.loader, "exec_module", _execute)
        return spec


def _execute(execute: Any, module: Any) -> None:
    for wrapper in _import_wrappers.get(module.__name__, ()):
        execute = _bound(wrapper, execute)
    execute(module)
