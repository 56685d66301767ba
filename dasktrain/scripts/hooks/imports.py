"""Patching a library once the script has imported it, and never importing it for that."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_waiting: dict[str, list[Callable[[Any], None]]] = {}


def when_imported(name: str, patch: Callable[[Any], None]) -> None:
    """Call `patch` with the module, before any importer gets a name from it."""
    if name in sys.modules:
        patch(sys.modules[name])
        return
    if not _waiting:
        sys.meta_path.insert(0, _Finder())
    _waiting.setdefault(name, []).append(patch)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _waiting:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        loader: Any = spec and spec.loader
        if loader and not isinstance(loader, type):  # a class is the loader of many modules
            run = loader.exec_module

            def run_and_patch(module: Any) -> None:
                run(module)
                for patch in _waiting.get(module.__name__, ()):
                    patch(module)

            loader.exec_module = run_and_patch
        return spec
