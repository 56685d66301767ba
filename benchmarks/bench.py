"""A throw-away project for one measurement, and what a process costs."""

import contextlib
import os
import re
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy
import psutil

from dasktrain import Record
from tests.harness import Command, Project

_SAMPLE_SECONDS = 0.05
_ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS")}


@dataclass(frozen=True, kw_only=True)
class Setup:
    runs: int
    quick: bool
    contestants: Sequence[str]
    curves: Path | None
    seeds: int | None


class Unmeasurable(Exception):
    """A benchmark did not run as intended, so it has no figure."""


@contextlib.contextmanager
def fresh_project(source: str = "benchmarks/project") -> Iterator[Project]:
    """A temporary copy of `source`, whose processes and files are removed afterwards."""
    with (
        tempfile.TemporaryDirectory(prefix="dasktrain-bench-") as base,
        contextlib.closing(Project(Path(base))) as project,
    ):
        project.copy(source)
        project.env |= _ONE_THREAD
        yield project


@contextlib.contextmanager
def on_cores(count: int) -> Iterator[None]:
    """Pin new processes to a few cores, so that helper processes compete with the trials."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


@dataclass(frozen=True, kw_only=True)
class Cost:
    """A process's wall time, peak memory and CPU time, not counting its children."""

    seconds: float
    peak_megabytes: float
    cpu_by_time: dict[float, float]
    """CPU seconds used so far, by `time.time()`."""

    def cpu_between(self, start: float, end: float) -> float:
        times, used = zip(*self.cpu_by_time.items(), strict=True)
        before, after = numpy.interp([start, end], times, used)
        return float(after - before)


def measure(start: Callable[[], Command], patience: float = 600) -> Cost:
    """Measure a process from the call of `start` to its exit, which must be timely and clean."""
    os.sync()  # so that this process does not pay for the last one's writes
    began = time.perf_counter()
    command = start()
    process = psutil.Process(command.pid)
    # WNOWAIT leaves a zombie, so that /proc can be read without a race.
    until_exit = (os.P_PID, command.pid, os.WEXITED | os.WNOWAIT)
    waiter = threading.Thread(target=os.waitid, args=until_exit, daemon=True)
    waiter.start()
    kibibytes, cpu_by_time = 0, {}
    while waiter.is_alive():
        if time.perf_counter() - began > patience:
            os.kill(command.pid, signal.SIGKILL)
            waiter.join()
            raise Unmeasurable(f"it had not ended after {patience:g} s:\n{command.output[-3000:]}")
        facts = Path(f"/proc/{command.pid}/status").read_text()
        if peak := re.search(r"VmHWM:\s*(\d+)", facts):
            kibibytes = int(peak[1])
        used = process.cpu_times()
        cpu_by_time[time.time()] = used.user + used.system
        waiter.join(_SAMPLE_SECONDS)
    seconds = time.perf_counter() - began
    if status := command.process.wait():
        raise Unmeasurable(f"it exited with {status}:\n{command.output[-3000:]}")
    if not kibibytes:
        raise Unmeasurable("/proc did not tell its peak memory")
    return Cost(seconds=seconds, peak_megabytes=kibibytes * 1024 / 1e6, cpu_by_time=cpu_by_time)


def finished_records(project: Project, trials: int) -> list[Record]:
    """The records of the step `search`, all of which must have finished without a retry."""
    records = project.open()["search"].records
    sound = sum(record.status == "finished" and record.attempts == 1 for record in records)
    if sound != trials:
        raise Unmeasurable(f"{sound} of {trials} trials finished at their first attempt")
    return records
