"""Results as Markdown: tables, and the machine that they come from."""

import importlib.metadata
import os
import platform
import re
import statistics
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil


def spread(values: Sequence[float], form: str = "{:.2f}") -> str:
    median, low, high = map(form.format, (statistics.median(values), min(values), max(values)))
    return f"{median} ({low} to {high})" if len(values) > 1 else median


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (heading, ["---"] * len(heading), *rows)
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def progress(text: str) -> None:
    """Print to stderr, so that stdout holds only the Markdown."""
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
