"""The worker's part in one attempt at a trial: relaying between the runner and the master."""

from __future__ import annotations

import asyncio
import shutil
import signal
from typing import Any

from dasktrain.protocol import wire
from dasktrain.protocol.link import Link
from dasktrain.protocol.runner_messages import Commit, Ended, RunTrial
from dasktrain.protocol.trial_files import inside
from dasktrain.worker.runners import Runner, RunnerDied
from dasktrain.worker.scratch import Scratch
from dasktrain.worker.transfers import Downloads, Unfit, Uploads

_RELAY_SECONDS = 0.25
_MAX_UNSENT_REPORTS = 500
_SHUTDOWN_GRACE_SECONDS = 0.5


class Stale(Exception):
    """The master has given the trial to another attempt, or has stopped it."""


class AttemptRelay:
    def __init__(
        self, assignment: wire.Assignment, runner: Runner, link: Link, scratch: Scratch
    ) -> None:
        self._assignment = assignment
        self._runner = runner
        self._link = link
        self._scratch = scratch
        self._folder = scratch.new_path("trial")
        self._parent_folder = scratch.new_path("parent")
        self._uploads = Uploads(self._folder)
        self._reports: list[wire.Report] = []
        self._send_lock = asyncio.Lock()
        self._pruned = False

    async def run(self, downloads: Downloads) -> wire.Update:
        """Run the attempt, and return its last update for the caller to send.

        If the runner cannot be reused, it has been killed by the time this returns.
        """
        try:
            if self._assignment.files:
                await downloads.trial_folder(self._assignment.files, self._folder)
                self._uploads.assume_sent(self._assignment.files)
            if self._assignment.parent is not None:
                self._parent_folder.mkdir()
            if files := self._assignment.parent_files:
                await downloads.cached([(f, inside(self._parent_folder, f.name)) for f in files])
            end, should_upload = await self._supervise()
            while len(log := self._runner.read_log()) == wire.CHUNK_BYTES:
                await self._send(log=log)
            self._runner.clear_log()
            last = await self._upload() if should_upload else {}
            reports = tuple(self._reports)
            return wire.Update(self._assignment.token, log, reports, end=end, **last)
        except BaseException:
            await self._runner.kill()
            raise
        finally:
            for folder in (self._folder, self._parent_folder):
                # Anything left over is removed with the worker's scratch folder.
                if folder.exists():
                    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    async def _supervise(self) -> tuple[wire.Outcome | wire.Death, bool]:
        """How the trial ended, and whether its folder is in a state worth sending."""
        self._runner.send(RunTrial(self._assignment, self._folder, self._parent_folder))
        try:
            async with asyncio.TaskGroup() as tasks:
                over = asyncio.Event()
                tasks.create_task(self._relay(over))
                result = await self._until_end(tasks)
                over.set()
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from None
        return result

    async def _until_end(self, tasks: asyncio.TaskGroup) -> tuple[wire.Outcome | wire.Death, bool]:
        limit = asyncio.timeout(self._assignment.timeout)
        try:
            async with limit:
                ended = await self._listen(tasks)
        except TimeoutError:
            if not limit.expired():
                raise
            await self._runner.kill()
            return wire.Outcome(
                error=f"it passed its timeout of {self._assignment.timeout:g} s"
            ), False
        except RunnerDied as died:
            if died.exit_code in (None, -signal.SIGTERM, -signal.SIGKILL):
                # If the whole node is being shut down, this worker is signalled next. Wait for
                # that, so that the death is not counted against the trial.
                await asyncio.sleep(_SHUTDOWN_GRACE_SECONDS)
            return wire.Death(str(died)), False
        if ended.spent:
            await self._runner.kill()
        if ended.node_fault:
            raise Unfit(ended.node_fault)
        return ended.outcome, True

    async def _listen(self, tasks: asyncio.TaskGroup) -> Ended:
        while True:
            match await self._runner.receive():
                case wire.Report() as report:
                    self._reports.append(report)
                    if self._assignment.awaits_verdict or len(self._reports) >= _MAX_UNSENT_REPORTS:
                        # Shielded from the trial's timeout: the master may already have taken the
                        # reports of a call that is cut off.
                        await asyncio.shield(tasks.create_task(self._send()))
                    if self._assignment.awaits_verdict:
                        self._runner.send(self._pruned)
                case Commit(position):
                    tasks.create_task(self._checkpoint(position))
                case ended:
                    assert isinstance(ended, Ended)
                    return ended

    async def _relay(self, over: asyncio.Event) -> None:
        """Send the log, and the reports that need no verdict, a few times a second."""
        while not over.is_set():
            try:
                async with asyncio.timeout(_RELAY_SECONDS):
                    await over.wait()
            except TimeoutError:
                while (log := self._runner.read_log()) or self._reports:
                    await self._send(log=log)
                    if len(log) < wire.CHUNK_BYTES:
                        break

    async def _checkpoint(self, position: wire.Position) -> None:
        await self._send(checkpoint=position, **await self._upload())
        self._runner.answer_commit()

    async def _upload(self) -> dict[str, Any]:
        """Send the changed files, except for the last batch.

        Returns that batch and the listing as fields for the `Update` with the checkpoint or
        outcome.
        """
        if not self._folder.exists():
            return {"listing": {}}
        batches = self._uploads.batches()
        while True:
            pieces, is_last = await asyncio.to_thread(next, batches)
            if is_last:
                return {"pieces": pieces, "listing": self._uploads.listing}
            # Not under the lock: reports must not have to wait for a large file.
            await self._call(wire.Update(self._assignment.token, pieces=pieces))

    async def _send(self, **parts: Any) -> None:
        async with self._send_lock:
            reports, self._reports = tuple(self._reports), []
            await self._call(wire.Update(self._assignment.token, reports=reports, **parts))

    async def _call(self, update: wire.Update) -> None:
        verdict = await self._link.call(update)
        if verdict.stale:
            raise Stale
        self._pruned = self._pruned or verdict.pruned
