"""`backup`: copying the run in the background, periodically, after each step and at the end."""

from __future__ import annotations

import asyncio
import time
from pathlib import Path

from dasktrain import disk
from dasktrain.master.recorder import Recorder
from dasktrain.store.backup import Backup, Frozen, back_up
from dasktrain.threads import in_daemon_thread

_POLL_SECONDS = 0.25


class Backups:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._copying: asyncio.Future[None] | None = None
        self._is_due = False
        self._began = time.monotonic()
        self._problem: str | None = None

    def start(self) -> asyncio.Future[None]:
        """Start a backup, or queue one if another is still running. Awaiting it is optional."""
        self._is_due = True
        if self._copying is None or self._copying.done():
            self._copying = asyncio.ensure_future(self._copy_while_due())
        return self._copying

    async def keep_fresh(self) -> None:
        run = self._recorder.run
        while run.status == "running":
            if time.monotonic() - self._began >= run.inputs.pipeline.backup_seconds:
                self.start()
            await asyncio.sleep(_POLL_SECONDS)

    async def _copy_while_due(self) -> None:
        recorder = self._recorder
        while self._is_due:
            self._is_due, self._began = False, time.monotonic()
            url, problem = recorder.run.inputs.pipeline.backup, None
            if not url or recorder.run.inputs.stored.smoke:
                return
            try:
                for name in await self._copy(url):
                    recorder.say_once(
                        f"{url} cannot hold the name of {name}, so it lacks that file"
                    )
                recorder.log(f"backed up to {url}")
            except Exception as error:  # each of fsspec's file systems has exceptions of its own
                problem = f"the backup to {url} failed, and the run is unharmed: {error}"
                is_repeated = problem == self._problem and recorder.run.status == "running"
                (recorder.log if is_repeated else recorder.say)(problem)
            self._problem = problem

    async def _copy(self, url: str) -> list[str]:
        recorder, run = self._recorder, self._recorder.run
        place = (recorder.folder, url, Path(run.inputs.stored.project), repr(run.start_time))
        steps = list(run.steps)
        # A store that hangs must not keep an interrupted master from exiting.
        if run.status != "running":
            return await in_daemon_thread(lambda: back_up(Backup(*place), steps))
        frozen = Frozen(recorder.folder, {name for name in steps if not run.is_finished(name)})
        try:
            if error := await asyncio.wrap_future(recorder.after_sync(frozen.fill)):
                raise error
            return await in_daemon_thread(lambda: back_up(Backup(*place), steps, frozen))
        finally:
            await asyncio.to_thread(disk.remove, frozen.folder.root, ignore_errors=True)
