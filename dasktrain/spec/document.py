"""A pipeline before validation, and where each of its keys was written."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dasktrain.errors import InputError
from dasktrain.spec.schema.settings import KeyPath


@dataclass(frozen=True)
class Document:
    label: str
    """Names the source, such as the file, in errors about a key that is not in `places`."""
    data: Any
    places: Mapping[KeyPath, str] = field(default_factory=dict)
    """For each key, `file:line` or the flag that set it."""
    bare_switches: Mapping[KeyPath, str] = field(default_factory=dict)
    """Each `yes`, `no`, `on` and `off` without quotes: text to YAML 1.2, and a boolean to 1.1."""

    def error(self, path: KeyPath, problem: str) -> InputError:
        return self.errors([(path, problem)])

    def errors(self, problems: Iterable[tuple[KeyPath, str]]) -> InputError:
        lines = (self._line(self._blamed_path(path), problem) for path, problem in problems)
        return InputError("\n".join(dict.fromkeys(lines)))

    def depth(self, path: KeyPath) -> int:
        """How many leading parts of `path` exist in the data."""
        data = self.data
        for depth, part in enumerate(path):
            in_list = isinstance(data, list) and isinstance(part, int) and part < len(data)
            if not in_list and not (isinstance(data, Mapping) and part in data):
                return depth
            data = data[part]
        return len(path)

    def _blamed_path(self, path: KeyPath) -> KeyPath:
        """The path to name in an error: the one in `defaults` if a step got the key from there."""
        if path[:1] == ("steps",) and len(path) > 2:
            shared = ("defaults", *path[2:])
            if self.depth(shared) - 1 > max(0, self.depth(path) - 2):
                return shared
        return path

    def _line(self, path: KeyPath, problem: str) -> str:
        prefixes = (path[:length] for length in range(len(path), -1, -1))
        place = next((self.places[p] for p in prefixes if p in self.places), self.label)
        return ": ".join(part for part in (place, self._dotted(path), problem) if part)

    def _dotted(self, path: KeyPath) -> str:
        """`path` as a dotted key, with steps and units by name instead of index, as in `--set`."""
        parts, data = [], self.data
        for length, part in enumerate(path):
            data = data[part] if self.depth(path) > length else None
            name = data.get("name") if isinstance(part, int) and isinstance(data, dict) else None
            parts.append(name if isinstance(name, str) and name else str(part))
        return ".".join(parts)
