"""`backup`: copying the run in the background, after each step and at the end."""

from __future__ import annotations

import asyncio
from pathlib import Path

from dasktrain.master.ledger import Ledger
from dasktrain.threads import in_daemon_thread


class Backups:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._last: asyncio.Future[None] | None = None

    def start(self) -> None:
        """Copy the steps that have ended, after any copy that is still under way."""
        run, url = self._ledger.run, self._ledger.run.inputs.pipeline.backup
        if url and not run.inputs.stored.smoke:
            running = run.status == "running"
            steps = [name for name in run.steps if not running or run.is_finished(name)]
            self._last = asyncio.ensure_future(self._copy(self._last, url, steps))

    async def finish(self) -> None:
        if self._last:
            await self._last

    async def _copy(self, before: asyncio.Future[None] | None, url: str, steps: list[str]) -> None:
        from dasktrain.store.backup import Backup

        if before:
            await before
        run = self._ledger.run
        backup = Backup(
            self._ledger.folder, url, Path(run.inputs.stored.project), repr(run.start_time)
        )
        try:
            # A store that hangs must not keep an interrupted master from exiting.
            await in_daemon_thread(lambda: backup.copy(steps))
        except Exception as error:  # each of fsspec's file systems has exceptions of its own
            self._ledger.say(f"the backup to {url} failed, and the run is unharmed: {error}")
        else:
            self._ledger.log(f"backed up to {url}")
