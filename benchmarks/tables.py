"""Results as Markdown: tables, targets, and the machine that they come from."""

import importlib.metadata
import operator
import os
import platform
import re
import statistics
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

_RELATIONS = {
    "at least": operator.ge,
    "at most": operator.le,
    "over": operator.gt,
    "under": operator.lt,
}


@dataclass(frozen=True)
class Target:
    what: str
    value: float | None
    """`None` if a contestant that it needs did not run."""
    relation: str
    bound: float
    form: str = "{:.2f}"

    def row(self) -> list[str]:
        wanted = f"{self.relation} {self.form.format(self.bound)}"
        if self.value is None:
            return [self.what, wanted, "", "not measured"]
        met = _RELATIONS[self.relation](self.value, self.bound)
        return [self.what, wanted, self.form.format(self.value), "met" if met else "**missed**"]


Findings = tuple[str, list[Target]]
"""A table, and the targets that its figures bear on."""


def spread(values: Sequence[float], form: str = "{:.2f}") -> str:
    median, low, high = map(form.format, (statistics.median(values), min(values), max(values)))
    return f"{median} ({low} to {high})" if len(values) > 1 else median


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (heading, ["---"] * len(heading), *rows)
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def table_of_targets(targets: Iterable[Target]) -> str:
    return table(["target", "wanted", "measured", "verdict"], map(Target.row, targets))


def progress(text: str) -> None:
    """Goes to stderr, so that stdout holds only the Markdown."""
    print(text, file=sys.stderr, flush=True)


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    temporary = Path(tempfile.gettempdir()).resolve()
    disks = [d for d in psutil.disk_partitions(all=True) if temporary.is_relative_to(d.mountpoint)]
    disk = max(reversed(disks), key=lambda disk: len(disk.mountpoint))
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, {disk.fstype}"
    )


def stolen_seconds() -> float:
    """How long the average core has had to wait for a virtual machine's host, since boot."""
    return statistics.fmean(core.steal for core in psutil.cpu_times(percpu=True))


def versions(*packages: str) -> str:
    found = (f"{name} {importlib.metadata.version(name)}" for name in packages)
    return ", ".join([f"Python {platform.python_version()}", *found])
