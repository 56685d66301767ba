"""Keeps the result files, TensorBoard's events and the report up to date while trials run."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from dasktrain import disk
from dasktrain.master.recorder import Recorder
from dasktrain.results.report.page import write_report
from dasktrain.views.records import Describer
from dasktrain.views.result_files import Views
from dasktrain.views.tensorboard import TensorBoard

Result = TypeVar("Result")

_LEAST_SLEEP_SECONDS = 1.0
_SLEEP_FOR_EACH_SECOND = 30
"""Seconds to sleep for each second of rendering. The result files thus take at most a thirtieth of
the master's time, however large they grow, and so do TensorBoard's events."""
_GRACE_SECONDS = 1.0
"""How long an interrupted master continues to write TensorBoard's events."""


class Viewer:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._views = Views(recorder.folder, recorder.run)
        self._writing = asyncio.Lock()
        self._board = TensorBoard(recorder.folder, recorder.run)
        self._writing_events = asyncio.Lock()
        self._included: set[str] = set()
        self._unsynced: set[Path] = set()

    def include(self, step: str) -> None:
        """Start writing the step's TensorBoard events. Call this once the step is opened: until
        then it may be redone, which deletes its folder of events.
        """
        self._included.add(step)

    async def keep_fresh(self) -> None:
        """Refresh the views until cancelled."""
        try:
            await asyncio.gather(self._repeat(self.refresh), self._repeat(self._write_events))
        finally:
            self._board.deadline = 0  # a thread that still writes events must not delay the exit

    async def _repeat(self, work: Callable[[], Awaitable[float]]) -> None:
        async def once() -> float:
            with self._recorder.failing_on_error():  # after a cancellation, nobody awaits this task
                return await work()
            return 0

        while True:
            cost = await asyncio.shield(once())
            await asyncio.sleep(max(_LEAST_SLEEP_SECONDS, _SLEEP_FOR_EACH_SECOND * cost))

    async def finish(self) -> None:
        """Write all views a last time, however the run has ended."""
        run = self._recorder.run
        await self.refresh()
        if run.inputs.stored.smoke:
            return
        # The report is written on the event loop, so that the state cannot change meanwhile.
        self._unsynced.add(write_report(Describer(self._recorder.folder, run, alive=True)))
        if run.status == "stopped":
            self._board.deadline = time.monotonic() + _GRACE_SECONDS
            await self._write_events()
        else:
            await asyncio.gather(self._write_events(), asyncio.to_thread(self._sync))

    def _sync(self) -> None:
        """Fsync the result files. Needed only at the run's end, since resuming rewrites them."""
        files = [path for path in list(self._unsynced) if path.exists()]
        disk.sync(*files, *{path.parent for path in files})

    async def refresh(self) -> float:
        """Rewrite the result files that have changed. Returns the processor time that it took."""
        async with self._writing:
            changes, rendering = _timed(self._views.render)
            if not changes.files:
                return rendering
            self._unsynced.update(changes.files)
            await self._recorder.synced()
            _, writing = await asyncio.to_thread(_timed, changes.write)
            return rendering + writing

    async def _write_events(self) -> float:
        if self._recorder.run.inputs.stored.smoke:
            return 0
        async with self._writing_events:
            additions, rendering = _timed(lambda: self._board.render(self._steps_reached()))
            if not additions:
                return rendering
            await self._recorder.synced()
            _, writing = await asyncio.to_thread(_timed, lambda: self._board.write(additions))
            return rendering + writing

    def _steps_reached(self) -> list[str]:
        run = self._recorder.run
        return [n for n in run.inputs.plans if n in self._included or run.status != "running"]


def _timed(work: Callable[[], Result]) -> tuple[Result, float]:
    start = time.thread_time()
    return work(), time.thread_time() - start
