"""Matching the paths within a trial's folder against a path or a glob, as `Path.glob` would."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase


def match_of(name: str, pattern: str) -> str | None:
    """The shortest prefix of the path `name` that the glob `pattern` matches, or `None`."""
    parts = name.split("/")
    length = _matched_length(parts, pattern.split("/"))
    return "/".join(parts[:length]) if length else None


def _matched_length(parts: Sequence[str], pattern: Sequence[str]) -> int | None:
    if not pattern:
        return 0
    if pattern[0] == "**" and len(pattern) > 1:
        for skipped in range(len(parts)):
            if (length := _matched_length(parts[skipped:], pattern[1:])) is not None:
                return skipped + length
    elif parts and (parts[0] == pattern[0] or fnmatchcase(parts[0], pattern[0])):
        length = _matched_length(parts[1:], pattern[1:])
        return None if length is None else length + 1
    return None
