"""Installed distributions: which one a package belongs to, and which version a machine has."""

from __future__ import annotations

import functools
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

_NAMESPACE_LEVELS = 3


class Library(NamedTuple):
    name: str
    version: str
    folder: str | None
    """The folder that the library is installed in, if dasktrain's Python uses another.

    A trial's subprocess may run in another environment.
    """


def canonical(name: str) -> str:
    """A distribution's name, as PEP 503 normalises it."""
    return re.sub(r"[-_.]+", "-", name).lower()


def is_same_version(one: str, other: str) -> bool:
    """Whether two versions are equal, apart from a local suffix such as `+cu128`."""
    return one.partition("+")[0] == other.partition("+")[0]


def may_differ(name: str, allowed: Sequence[str] | str) -> bool:
    return allowed == "all" or name in map(canonical, allowed)


def version_here(name: str, folder: str | None) -> str | None:
    """This machine's version of a distribution, if it has one. `folder` is that of `Library`."""
    found = _find(name, folder)
    return found.version if found else None


def _find(name: str, folder: str | None) -> metadata.Distribution | None:
    found = metadata.distributions(name=name, path=[folder] if folder else sys.path)
    return next(iter(found), None)


def libraries_of(package: str) -> list[tuple[str, Library]]:
    """The distributions that hold the package or module at this path, each with its import name.

    A folder is scanned once, and again only after something was installed in it.
    """
    path = Path(package)
    for site in path.parents[:_NAMESPACE_LEVELS]:
        if site.is_dir() and (found := _owners(path, site, site.stat().st_mtime_ns)):
            return found
    editable = (name for root, name in _editable().items() if path.is_relative_to(root))
    versions = ((name, version_here(name, None)) for name in editable)
    return [(path.stem, Library(name, version, None)) for name, version in versions if version]


@functools.cache
def _owners(package: Path, site: Path, modified: int) -> list[tuple[str, Library]]:
    relative = package.relative_to(site)
    module = ".".join(part.partition(".")[0] for part in relative.parts)
    owners = _by_top_level(site, modified).get(module.partition(".")[0], {})
    if len(owners) > 1:  # a namespace package, such as google
        listing = {
            n: d for n, d in owners.items() if str(relative) in (d.read_text("RECORD") or "")
        }
        owners = listing or owners
    found = []
    for name in owners:
        usual = _find(name, None)
        is_usual = usual and Path(str(usual.locate_file(""))).resolve() == site.resolve()
        if version := version_here(name, str(site)):
            found.append((module, Library(name, version, None if is_usual else str(site))))
    return found


@functools.cache
def _by_top_level(site: Path, modified: int) -> dict[str, dict[str, metadata.Distribution]]:
    found: dict[str, dict[str, metadata.Distribution]] = defaultdict(dict)
    for entry in os.listdir(site) if os.access(site, os.R_OK) else ():
        if entry.endswith((".dist-info", ".egg-info")):
            distribution = metadata.Distribution.at(site / entry)
            name = os.path.splitext(entry)[0].partition("-")[0]
            listed = distribution.read_text("top_level.txt") or distribution.read_text("RECORD")
            for top in {*re.findall(r"^(\w+)(?:[./]|$)", listed or "", re.MULTILINE), name.lower()}:
                found[top][canonical(name)] = distribution
    return found


@functools.cache
def _editable() -> dict[str, str]:
    """The distribution of each folder that was installed with `pip install -e`."""
    found = {}
    for distribution in metadata.distributions():
        source = json.loads(distribution.read_text("direct_url.json") or "{}")
        if source.get("dir_info", {}).get("editable") and distribution.name != "dasktrain":
            found[unquote(source["url"].removeprefix("file://"))] = canonical(distribution.name)
    return found
