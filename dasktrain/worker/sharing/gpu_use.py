"""What NVML says of a GPU: its load and memory, and the programs that compute on it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import psutil

_BUSY_BYTES, _BUSY_PERCENT = 10**9, 20
"""Programs occupy a GPU from this memory or load on. An idle CUDA context stays below both."""


@dataclass(frozen=True)
class Program:
    pid: int
    memory: int | None
    user: str | None = None
    """`None`, like `name`, if the process is in another container."""
    name: str | None = None

    def __str__(self) -> str:
        return f"{self.user}'s {self.name} (pid {self.pid})" if self.name else f"process {self.pid}"


@dataclass(frozen=True)
class GpuUse:
    """A figure is `None` if the driver does not give it, as the load of a MIG instance."""

    load: int | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    programs: tuple[Program, ...] = ()

    def occupant(self, ignored: Container[int] = ()) -> Program | None:
        """The largest program, if the programs other than the pids in `ignored` occupy the GPU."""
        others = [program for program in self.programs if program.pid not in ignored]
        sizes = [program.memory for program in others]
        memory = (self.memory_used or 0) if None in sizes else sum(filter(None, sizes))
        is_busy = memory >= _BUSY_BYTES or (self.load or 0) >= _BUSY_PERCENT
        return max(others, key=lambda each: each.memory or 0) if others and is_busy else None


def measure(handle: Any) -> GpuUse:
    import pynvml

    def ask(question: Callable[[Any], Any]) -> Any:
        with contextlib.suppress(pynvml.NVMLError):
            return question(handle)

    rates, memory = ask(pynvml.nvmlDeviceGetUtilizationRates), ask(pynvml.nvmlDeviceGetMemoryInfo)
    running = ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or ()
    programs = tuple(_program(each.pid, each.usedGpuMemory) for each in running)
    return GpuUse(rates and rates.gpu, memory and memory.used, memory and memory.total, programs)


def _program(pid: int, memory: int | None) -> Program:
    try:
        process = psutil.Process(pid)
        return Program(pid, memory, process.username(), process.name())
    except psutil.Error:
        return Program(pid, memory)
