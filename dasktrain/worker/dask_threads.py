"""Sharing the threads of an external Dask worker with other runs, and with other Dask tasks.

A slot is one Dask task for each of its cores, so the scheduler knows how busy the worker is. Each
task holds a thread, and the slot begins once all of them run. Two slots that each hold some of
their threads would deadlock, so one of them withdraws, and its master opens it again. Every run
decides this from the worker's list of tasks, and nothing in the worker is changed.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from distributed.worker_state_machine import TaskState, WorkerState

from dasktrain.protocol.slot_messages import SlotRequest

_PREFIX = "dasktrain_"
"""Dask estimates durations by key prefix, so other tasks must not share ours."""
_POLL_SECONDS = 0.02
_PATIENCE_SECONDS = 30.0
"""How long a slot that gains no thread keeps its idle ones from tasks that are not dasktrain's.

Such a task may be the very one that the holder of the missing threads waits for.
"""


def task_keys(step: str, request: SlotRequest, run: str) -> list[tuple[str, int, int, int]]:
    """The keys of a slot's Dask tasks, which tell other runs how many cores and GPUs it has."""
    name = f"{_PREFIX}{step}-{request.slot}-{run}"
    return [(name, core, request.cpus, len(request.gpu_ids)) for core in range(request.cpus)]


@dataclass(eq=False)
class _TaskGroup:
    """The tasks of one slot of any run. All other Dask tasks form one group, without a name."""

    name: str
    cpus: int
    gpus: int
    running: list[TaskState] = field(default_factory=list)
    is_queued: bool = False
    """Whether some of the tasks wait for a thread."""

    @property
    def is_complete(self) -> bool:
        return len(self.running) >= self.cpus

    @property
    def seniority(self) -> tuple[float, str]:
        starts = (task.start_time for task in self.running if task.start_time)
        return min(starts, default=math.inf), self.name


class DaskThreads:
    """One run's use of a worker's threads."""

    def __init__(self, worker: WorkerState, run: str) -> None:
        """`run` is the name of the run's plugin."""
        self._worker, self._run = worker, run
        self._slots: dict[str, asyncio.Task[None]] = {}
        self.is_closed = False

    async def hold(self, slot: str, serve: Callable[[], Awaitable[None]]) -> None:
        """Be one of a slot's Dask tasks. `serve` is called once, if the slot gets its threads."""

        async def serve_with_threads() -> None:
            try:
                if await self._gather(slot):
                    await serve()
            finally:
                del self._slots[slot]

        if slot not in self._slots:
            self._slots[slot] = asyncio.create_task(serve_with_threads())
        await asyncio.shield(self._slots[slot])

    def others_wait(self, has_gpus: bool = False) -> bool:
        """Whether a slot should give its threads to tasks that are not the run's.

        A slot with GPUs should only if those tasks do not fit beside the slots with GPUs.
        """
        groups = self._groups()
        spare = self._threads_beside_gpus(groups) if has_gpus else 0
        return any(g.is_queued and g.cpus > spare for g in groups if self._run not in g.name)

    async def _gather(self, slot: str) -> bool:
        """Wait until all of a slot's tasks run. Returns False if the slot is to withdraw."""
        held, since = 0, time.monotonic()
        while not self.is_closed:
            groups = self._groups()
            own = next((g for g in groups if g.name.endswith(f"-{slot}-{self._run}")), None)
            if own is None or any(task.state == "cancelled" for task in own.running):
                break
            if len(own.running) > held:
                held, since = len(own.running), time.monotonic()
            rivals = [group for group in groups if group.is_queued and group is not own]
            spare = self._threads_beside_gpus([group for group in groups if group is not own])
            if any(_goes_first(rival, own, spare) for rival in rivals if rival.name):
                break
            if own.is_complete:
                return True
            if time.monotonic() - since > _PATIENCE_SECONDS and not all(r.name for r in rivals):
                break
            await asyncio.sleep(_POLL_SECONDS)
        return False

    def _groups(self) -> list[_TaskGroup]:
        worker, groups = self._worker, dict[str, _TaskGroup]()

        def group_of(task: TaskState) -> _TaskGroup:
            match task.key:
                case (str(name), int(), int(cpus), int(gpus)) if name.startswith(_PREFIX):
                    return groups.setdefault(name, _TaskGroup(name, cpus, gpus))
            return groups.setdefault("", _TaskGroup("", 1, 0))

        for task in worker.executing:
            group_of(task).running.append(task)
        if len(worker.executing) >= worker.nthreads:  # or they wait for memory or a Dask resource
            for task in (*worker.ready, *worker.constrained):
                group_of(task).is_queued = True
        return list(groups.values())

    def _threads_beside_gpus(self, groups: list[_TaskGroup]) -> int:
        return self._worker.nthreads - sum(g.cpus for g in groups if g.gpus and g.is_complete)


def _goes_first(rival: _TaskGroup, own: _TaskGroup, spare: int) -> bool:
    """Of two slots, the older gets its threads first, or the one with GPUs if both will fit."""
    if bool(rival.gpus) != bool(own.gpus) and rival.cpus + own.cpus <= spare:
        return bool(rival.gpus)
    return rival.seniority < own.seniority
