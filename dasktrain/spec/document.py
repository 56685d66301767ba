"""A pipeline before validation, with the source location of each key for error messages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from dasktrain.errors import InputError
from dasktrain.spec.schema.settings import KeyPath


@dataclass(frozen=True)
class Document:
    label: str
    """The source's name, such as a file path, used in errors about keys that `places` lacks."""
    data: Any
    places: Mapping[KeyPath, str] = field(default_factory=dict)
    """The source location of each key: `file:line`, or the `--set` flag that set it."""
    bare_switches: Mapping[KeyPath, str] = field(default_factory=dict)
    """The unquoted `yes`, `no`, `on` and `off` values: strings in YAML 1.2, but booleans in 1.1."""

    def error(self, path: KeyPath, problem: str) -> InputError:
        return self.errors([(path, problem)])

    def errors(self, problems: Iterable[tuple[KeyPath, str]]) -> InputError:
        lines = (self._line(self._blamed_path(path), problem) for path, problem in problems)
        return InputError("\n".join(dict.fromkeys(lines)))

    @contextmanager
    def blaming(self, path: KeyPath) -> Iterator[None]:
        """Report an `InputError` from within the block as a problem of the key at `path`."""
        try:
            yield
        except InputError as error:
            raise self.error(path, str(error)) from None

    def depth(self, path: KeyPath) -> int:
        """The number of leading components of `path` that exist in the pipeline's data."""
        data = self.data
        for depth, part in enumerate(path):
            in_list = isinstance(data, list) and isinstance(part, int) and part < len(data)
            if not in_list and not (isinstance(data, Mapping) and part in data):
                return depth
            data = data[part]
        return len(path)

    def _blamed_path(self, path: KeyPath) -> KeyPath:
        """The key path to report in an error: the one in `defaults` if a step inherited the key."""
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
