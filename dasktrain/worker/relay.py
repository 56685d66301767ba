"""The worker's part in one attempt at a trial: relaying between the runner and the master."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Collection
from typing import Any

from dasktrain import disk
from dasktrain.protocol import wire
from dasktrain.protocol.link import Link
from dasktrain.protocol.runner_messages import Commit, Ended, GangInfo, Listening, RunTrial
from dasktrain.worker.downloads import Downloads, NodeProject, Unfit
from dasktrain.worker.gang_member import End, GangMember, Stale
from dasktrain.worker.gpu_health import GpuTrouble
from dasktrain.worker.relaying import EXIT_SECONDS, ExamineGpus, Relay
from dasktrain.worker.runners import Runner, RunnerDied
from dasktrain.worker.scratch import Scratch, ScratchFull
from dasktrain.worker.trial_folders import TrialFolders
from dasktrain.worker.uploads import UnsavableFolder

_RELAY_SECONDS = 0.25
_MAX_UNSENT_REPORTS = 500


class AttemptRelay(Relay):
    def __init__(
        self,
        assignment: wire.Assignment,
        runner: Runner,
        link: Link,
        scratch: Scratch,
        project: NodeProject,
    ) -> None:
        super().__init__(assignment, runner, link, scratch, project)
        self._folders = TrialFolders(assignment, scratch, runner.log.mask)
        self._reports: list[wire.Report] = []
        self._progress: wire.Progress | None = None
        self._send_lock = asyncio.Lock()
        self._gang_member = GangMember(assignment, link) if assignment.nodes > 1 else None
        self._pruned = self._was_halted = False
        self._is_over = False
        self._limit: asyncio.Timeout | None = None
        self._credited_until = 0.0

    async def run(
        self, downloads: Downloads, examine_gpus: ExamineGpus, *, fresh_process: bool
    ) -> wire.Update:
        try:
            await self._folders.fetch(downloads)
            try:
                end, should_upload = await self._supervise(fresh_process)
                if self._is_asked_to_save and isinstance(end, wire.Death):
                    await self._send_the_log()
                    raise Stale  # no end is sent, so the loss is not counted against the trial
                try:
                    end = await self._examine_scratch(end, self._folders.own)
                    await examine_gpus(end)
                except (GpuTrouble, ScratchFull, Unfit):
                    await self._send_the_log()
                    raise
                if self._gang_member:
                    end = await self._end_together(self._gang_member, end)
                    should_upload &= isinstance(end, wire.Outcome)
                if isinstance(end, wire.Outcome) and (end.restart or end.reason == "paused"):
                    should_upload = False
                last = await self._upload() if should_upload else {}
            except (UnsavableFolder, OSError) as error:
                if isinstance(error, OSError) and error.errno not in disk.FULL:
                    raise
                await self._runner.kill()
                problem = self._runner.log.mask.text(f"trial.folder cannot be saved: {error}")
                end, last = wire.Outcome(error=problem), {}
                end = await self._examine_scratch(end, self._folders.own)
            while len(log := self._runner.log.read()) == wire.CHUNK_BYTES:
                await self._send(log=log)
            await self._check_files(before_saving=True)
            log += self._folders.closing_lines
            update = wire.Update(self._assignment.token, log, tuple(self._reports), end=end, **last)
            return self._with_environment(update)
        except BaseException:
            await self._runner.kill()
            raise
        finally:
            await self._folders.remove()

    async def _send_the_log(self) -> None:
        while log := self._runner.log.read():
            await self._send(log=log)

    async def _end_together(self, gang_member: GangMember, own: End) -> End:
        """How the whole trial ended. Only on its first node does this return."""
        await self._send_the_log()
        await self._check_files(before_saving=True)
        end = await gang_member.conclude(None if self._was_halted else own)
        if self._assignment.node_rank:
            await gang_member.wait_until_closed()
        return end or own

    async def _halt_with_the_others(self, gang_member: GangMember) -> None:
        await gang_member.wait_for_halt()
        self._was_halted = True
        await self._runner.kill()

    async def _supervise(self, fresh_process: bool) -> tuple[End, bool]:
        """How the trial ended here, and whether its folder is in a state worth sending."""
        gang = await self._gang_member.meet() if self._gang_member else GangInfo()
        self._runner.send(RunTrial(self._assignment, self._folders.own, self._folders.parent, gang))
        wake = self._runner.log.has_a_chunk = asyncio.Event()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._relay(wake))
                halting = self._gang_member and tasks.create_task(
                    self._halt_with_the_others(self._gang_member)
                )
                result = await self._until_end(tasks, fresh_process)
                if halting:
                    halting.cancel()
                self._is_over = True
                wake.set()
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            self._runner.log.has_a_chunk = None
        return result

    async def _until_end(self, tasks: asyncio.TaskGroup, fresh_process: bool) -> tuple[End, bool]:
        limit = asyncio.timeout(self._assignment.timeout)
        try:
            async with limit:
                self._limit = limit if self._assignment.timeout else None
                try:
                    ended = await self._listen(tasks)
                    self._has_ended_here = not ended.killed_by
                finally:
                    self._limit = self._listener = None
            if ended.killed_by:
                await self._runner.kill()
                raise RunnerDied(-ended.killed_by)
        except TimeoutError:
            if not limit.expired():
                raise
            await self._runner.kill()
            return wire.Outcome(
                error=f"it passed its timeout of {self._assignment.timeout:g} s"
            ), False
        except RunnerDied as died:
            return await self._death(died), False
        if ended.node_fault:
            raise Unfit(ended.node_fault)
        if (ended.spent or fresh_process) and not await self._runner.retire(EXIT_SECONDS):
            line = f"its process was killed, as it had not exited {EXIT_SECONDS} s after the trial"
            self._folders.remarks[line] = None
        return ended.outcome, True

    async def _listen(self, tasks: asyncio.TaskGroup) -> Ended:
        while True:
            match await self._runner.receive():
                case wire.Report() as report:
                    self._reports.append(report)
                    if (
                        self._assignment.awaits_decision
                        or len(self._reports) >= _MAX_UNSENT_REPORTS
                    ):
                        # Shielded from the trial's timeout: the master may already have taken the
                        # reports of a call that is cut off.
                        await asyncio.shield(tasks.create_task(self._send()))
                    if self._assignment.awaits_decision:
                        self._runner.send(self._pruned)
                case Commit(position, open_files):
                    tasks.create_task(self._checkpoint(position, open_files))
                case wire.Progress() as progress:
                    self._progress = progress
                case Listening(pid):
                    self._listener = pid
                case ended:
                    assert isinstance(ended, Ended)
                    return ended

    async def _relay(self, wake: asyncio.Event) -> None:
        """Send the log, and the reports that need no verdict, a few times a second."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RELAY_SECONDS):
                    await wake.wait()
            if self._is_over:
                return
            wake.clear()
            await self._check_files(before_saving=False)
            while (log := self._runner.log.read()) or self._reports or self._progress:
                await self._send(log=log)
                if len(log) < wire.CHUNK_BYTES or self._is_over:
                    break

    async def _checkpoint(self, position: wire.Position, open_files: Collection[str]) -> None:
        await self._send(checkpoint=position, **await self._upload(open_files))
        self._runner.answer_commit()

    async def _upload(self, open_files: Collection[str] = ()) -> dict[str, Any]:
        # Not under the lock: reports must not have to wait for a large file.
        token = self._assignment.token
        return await self._folders.upload(
            lambda chunks: self._call(wire.Update(token, chunks=chunks)), open_files
        )

    async def _send(self, **parts: Any) -> None:
        async with self._send_lock:
            reports, self._reports = tuple(self._reports), []
            parts["progress"], self._progress = self._progress, None
            await self._check_files(before_saving="checkpoint" in parts)
            update = wire.Update(self._assignment.token, reports=reports, **parts)
            await self._call(self._with_environment(update))

    async def _without_spending_time(self, call: Awaitable[wire.Decision]) -> wire.Decision:
        """Put the trial's timeout off for as long as a busy master is slow to answer."""
        answer, since = asyncio.ensure_future(call), time.monotonic()
        try:
            while not (await asyncio.wait([answer], timeout=_RELAY_SECONDS))[0]:
                now, deadline = time.monotonic(), self._limit and self._limit.when()
                if self._limit and deadline and not self._limit.expired():
                    self._limit.reschedule(deadline + now - max(since, self._credited_until))
                    self._credited_until = now  # two calls may wait at once
            return answer.result()
        finally:
            answer.cancel()

    async def _call(self, update: wire.Update) -> None:
        call = self._link.call(update)
        verdict = await (self._without_spending_time(call) if self._limit else call)
        if verdict.stale:
            raise Stale
        self._pruned = self._pruned or verdict.pruned
