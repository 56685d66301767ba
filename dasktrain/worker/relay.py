"""The relay between a runner and the master, for the length of one lease.

A lease covers a group of trials that share the runner's process, and most groups are of one.
A lone trial streams its reports and checkpoints. A larger group hands them over at sync points,
where the master also replaces the trials that have ended.
"""

from __future__ import annotations

import asyncio
import contextlib
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, replace

from dasktrain import disk
from dasktrain.isolation.patches.notes import EDITED
from dasktrain.protocol.attempt_types import Assignment, Death, Outcome, Progress, Report, TrialKey
from dasktrain.protocol.file_messages import CHUNK_BYTES
from dasktrain.protocol.link import Link
from dasktrain.protocol.runner_messages import (
    AtRung,
    Commit,
    Ended,
    Listening,
    News,
    Regroup,
    RunTrial,
    SyncPoint,
)
from dasktrain.protocol.slot_messages import Decision, Lineup, Round, Update
from dasktrain.worker.downloads import Downloads, NodeProject, Unfit
from dasktrain.worker.file_watch import Edited
from dasktrain.worker.gang_member import End, GangMember, Stale
from dasktrain.worker.gpu_health import GpuTrouble
from dasktrain.worker.runners import Runner, RunnerDied
from dasktrain.worker.scratch import Scratch, ScratchFull
from dasktrain.worker.stopping import Stopper
from dasktrain.worker.uploads import TrialFolders, UnsavableFolder
from dasktrain.worker.watchdog import unless_stalled

_EXIT_SECONDS = 10
"""How long a runner's threads and exit handlers may run after its last trial has ended."""
_SHUTDOWN_GRACE_SECONDS = 0.5
_STREAM_SECONDS = 0.25
_MAX_UNSENT_REPORTS = 500


@dataclass(eq=False)
class Relay:
    assignment: Assignment
    runner: Runner
    link: Link
    scratch: Scratch
    downloads: Downloads
    project: NodeProject
    fresh_process: bool
    examine_gpus: Callable[[End], Awaitable[None]]
    must_yield: Callable[[], bool]
    """Tells whether other Dask tasks need this slot's thread."""

    def __post_init__(self) -> None:
        self._token = self.assignment.token
        self._is_alone = self.assignment.group_size == 1
        self._gang = GangMember(self.assignment, self.link) if self.assignment.nodes > 1 else None
        self._trials: dict[TrialKey, TrialFolders] = {}
        self._leaving: list[TrialFolders] = []
        """The folders of trials that have ended at a sync point, until they are uploaded."""
        self._sending_ends: asyncio.Task[Lineup] | None = None
        self._reports: list[Report] = []
        self._progress: Progress | None = None
        self._send_lock = asyncio.Lock()
        self.stopper = Stopper(self.assignment, self.runner)
        self._has_ended = self._is_pruned = False
        self._deadline: asyncio.Timeout | None = None
        self._extended_until = 0.0
        self._overflows_before = self.scratch.overflows
        self.runner.usage.begin_trial()

    async def run(self) -> Update:
        """Run the lease's trials, and return the last update unsent, to go with the next claim.

        A runner that must not be reused has exited by the time this returns.
        """
        try:
            first = await self._admit(self.assignment)
            try:
                update = await self._conclude(*await self._supervise(first))
            except (UnsavableFolder, OSError) as error:
                if isinstance(error, OSError) and error.errno not in disk.FULL:
                    raise
                await self.runner.kill()
                problem = self.runner.log.mask.text(f"trial.folder cannot be saved: {error}")
                end = await self._examine_scratch(Outcome(error=problem))
                update = Update(self._token, end=end)
            return await self._last_update(update)
        except BaseException:
            await self.runner.kill()
            raise
        finally:
            for folders in (*self._trials.values(), *self._leaving):
                await folders.remove()

    def ask_to_save(self) -> bool:
        """Ask the trials to save and stop. Returns whether to wait for a checkpoint or a result."""
        return self.stopper.ask_to_save() or self._has_ended

    async def _admit(self, assignment: Assignment) -> RunTrial:
        """Add a trial to the group, and download its checkpoint and its parent's files."""
        folders = TrialFolders(assignment, self.scratch, self.runner.log.mask)
        self._trials[assignment.key] = folders
        await folders.fetch(self.downloads)
        return RunTrial(assignment, folders.own, folders.parent)

    async def _supervise(self, first: RunTrial) -> tuple[End | None, bool]:
        """Returns how the runner's work ended, and whether the trial's folder is fit to upload."""
        if self._gang:
            first = replace(first, gang=await self._gang.rendezvous())
        self.runner.send(first)
        wake, is_over = asyncio.Event(), asyncio.Event()
        try:
            async with asyncio.TaskGroup() as tasks:
                if self._is_alone:
                    self.runner.log.chunk_ready = wake
                    tasks.create_task(self._stream(wake, is_over))
                halting = self._gang and tasks.create_task(self._gang.kill_on_halt(self.runner))
                waiting = self._wait_for_end(tasks)
                result = await unless_stalled(waiting, self.assignment, self.runner, self.link)
                if halting:
                    halting.cancel()
                is_over.set()
                wake.set()
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            self.runner.log.chunk_ready = None
        return result

    async def _wait_for_end(self, tasks: asyncio.TaskGroup) -> tuple[End | None, bool]:
        seconds = self.assignment.timeout
        deadline = asyncio.timeout(seconds)
        try:
            async with deadline:
                self._deadline = deadline if seconds else None
                self.stopper.note_start()
                try:
                    ended = await self._listen(tasks)
                finally:
                    self._deadline = None
                    self.stopper.note_end()
            if ended.killed_by:
                await self.runner.kill()
                raise RunnerDied(-ended.killed_by)
        except TimeoutError:
            if not deadline.expired():
                raise
            await self.runner.kill()
            return Outcome(error=f"it passed its timeout of {seconds:g} s"), False
        except RunnerDied as died:
            is_by_signal = died.exit_code in (None, -signal.SIGTERM, -signal.SIGKILL)
            if is_by_signal and not self.stopper.has_asked:
                # If the whole node is being shut down, this worker is signalled next. Wait for
                # that signal, so that the death is not counted against the trial.
                await asyncio.sleep(_SHUTDOWN_GRACE_SECONDS)
            return Death(str(died)), False
        self._has_ended = True
        if ended.node_fault:
            raise Unfit(ended.node_fault)
        if (ended.spent or self.fresh_process) and not await self.runner.retire(_EXIT_SECONDS):
            line = f"its process was killed, as it had not exited {_EXIT_SECONDS} s after the trial"
            for folders in self._trials.values():
                folders.remarks[line] = None
        if self._is_alone:
            return ended.outcome, True
        # A group's trials have ended at sync points, so only a failure of the process is left.
        return ended.outcome if ended.outcome.error else None, False

    async def _listen(self, tasks: asyncio.TaskGroup) -> Ended:
        while True:
            match await self.runner.receive():
                case Report() as report:
                    self._reports.append(report)
                    awaits_decision = self.assignment.awaits_decision
                    if awaits_decision or len(self._reports) >= _MAX_UNSENT_REPORTS:
                        # Shield the call from the trial's timeout: the master may already have
                        # recorded the reports of a call that is cancelled.
                        sending = tasks.create_task(self._send(Update(self._token)))
                        await asyncio.shield(sending)
                    if awaits_decision:
                        self.runner.send(self._is_pruned)
                case AtRung():
                    asking = tasks.create_task(self._send(Update(self._token, at_rung=True)))
                    self.runner.send(await asyncio.shield(asking))
                    self._renew_deadline()
                case Progress() as progress:
                    self._progress = progress
                case Commit() as commit:
                    tasks.create_task(self._commit(commit))
                case SyncPoint() as point:
                    self.runner.send(await self._regroup(point, tasks))
                case Listening() as listening:
                    self.stopper.note_listening(listening)
                case ended:
                    assert isinstance(ended, Ended)
                    return ended

    def _renew_deadline(self) -> None:
        """Give a trial all of its `timeout` from a rung on, as it would have after a pause."""
        if self._deadline and self.assignment.timeout and not self._deadline.expired():
            self._deadline.reschedule(asyncio.get_running_loop().time() + self.assignment.timeout)

    async def _conclude(self, end: End | None, may_upload: bool) -> Update:
        """The `Update` that reports the running trials' end. Raises if the node is at fault."""
        if end is None:
            return Update(self._token)
        if self.stopper.has_asked and isinstance(end, Death):
            await self._flush_log()
            raise Stale  # no end is sent, so the death is not counted against the trials
        try:
            if isinstance(end, Outcome):
                end = await self._examine_scratch(end)
            await self.examine_gpus(end)
        except (GpuTrouble, ScratchFull, Unfit):
            await self._flush_log()
            raise
        if self._gang:
            await self._flush_log()
            await self._check_files(before_saving=True)
            end = await self._gang.conclude(end)
        update = Update(self._token, end=end)
        if may_upload and _keeps_files(end):
            return await self._trials[self.assignment.key].upload(update, self._call)
        return update

    async def _last_update(self, update: Update) -> Update:
        """Add the remaining log and reports to the lease's last update, to save a round trip."""
        while len(log := self.runner.log.read()) == CHUNK_BYTES:
            await self._send(Update(self._token, log))
        if update.end:
            await self._check_files(before_saving=True)
        remaining = [*self._trials.values(), *self._leaving]
        if len(remaining) == 1:
            log += remaining[0].closing_lines
        update = replace(update, log=log, reports=(*self._reports,), is_shared=len(remaining) > 1)
        return self._ready_to_send(update)

    # Streaming, for a lone trial

    async def _stream(self, wake: asyncio.Event, is_over: asyncio.Event) -> None:
        """Send the log, and the reports that await no pruning decision, a few times a second."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_STREAM_SECONDS):
                    await wake.wait()
            if is_over.is_set():
                return
            wake.clear()
            await self._check_files(before_saving=False)
            while (log := self.runner.log.read()) or self._reports or self._progress:
                await self._send(Update(self._token, log))
                if len(log) < CHUNK_BYTES or is_over.is_set():
                    break

    async def _commit(self, commit: Commit) -> None:
        # The upload does not take `_send_lock`, so that reports need not wait for a large file.
        update = Update(self._token, checkpoint=commit.position)
        folders = self._trials[self.assignment.key]
        await self._send(await folders.upload(update, self._call, commit.open_files))
        self.runner.answer_commit(await self.stopper.note_checkpoint(commit))

    # Sync points, for a larger group

    async def _regroup(self, point: SyncPoint, tasks: asyncio.TaskGroup) -> Regroup:
        """At a sync point, send a fused group's updates and fetch replacements for ended trials."""
        await self._flush_log()
        ends = {
            key: await self._examine_scratch(news.end, key)
            for key, news in point.news.items()
            if news.end
        }
        takes_more = point.takes_more and not (self.stopper.has_asked or self.must_yield())
        if ends and self._sending_ends:
            await self._sending_ends
        lineup = await self._send_rounds(self._updates(point.news), takes_more, tuple(ends))
        self._leaving += [self._trials.pop(key) for key in ends]
        joining = lineup.joining
        if ends and len(joining) >= len(ends):  # the group is full, and trains during the upload
            self._sending_ends = tasks.create_task(self._send_ends(ends, takes_more=False))
        elif ends:
            joining += (await self._send_ends(ends, takes_more)).joining
        for key in self._trials.keys() - lineup.staying:
            # The runner does not touch the folder of a trial that it is told to drop.
            await self._trials.pop(key).remove()
        admitted = [await self._admit(assignment) for assignment in joining]
        return Regroup(lineup.staying, lineup.pruned, tuple(admitted))

    async def _updates(self, news: Mapping[TrialKey, News]) -> AsyncIterator[Update]:
        for key, each in news.items():
            update = Update(
                self._token, each.log, tuple(each.reports), checkpoint=each.checkpoint, trial=key
            )
            if each.checkpoint is not None:
                update = await self._trials[key].upload(update, self._call)
            yield update

    async def _send_ends(self, ends: Mapping[TrialKey, Outcome], takes_more: bool) -> Lineup:
        async def updates() -> AsyncIterator[Update]:
            for (key, end), folders in zip(ends.items(), self._leaving, strict=True):
                update = Update(self._token, end=end, trial=key)
                yield await folders.upload(update, self._call) if _keeps_files(end) else update

        lineup = await self._send_rounds(updates(), takes_more)
        while self._leaving:
            await self._leaving.pop().remove()
        return lineup

    async def _send_rounds(
        self,
        updates: AsyncIterator[Update],
        takes_more: bool,
        leaving: tuple[TrialKey, ...] = (),
    ) -> Lineup:
        """Send the updates in `Round`s of about `CHUNK_BYTES`. Only the last asks for trials."""

        async def call(takes_more: bool, leaving: tuple[TrialKey, ...]) -> Lineup:
            await self._check_files(before_saving=any(each.manifest is not None for each in batch))
            sent = tuple(map(self._ready_to_send, batch))
            return await self.link.call(Round(self._token, sent, takes_more, leaving))

        batch: list[Update] = []
        bytes_left = CHUNK_BYTES
        async for update in updates:
            size = len(update.log) + sum(len(chunk.data) for chunk in update.chunks)
            if batch and size > bytes_left:
                await call(False, ())
                batch, bytes_left = [], CHUNK_BYTES
            batch.append(update)
            bytes_left -= size
        return await call(takes_more, leaving)

    # Calling the master

    async def _flush_log(self) -> None:
        """Send the process's output. The master appends it to the log of every running trial."""
        while log := self.runner.log.read():
            await self._send(Update(self._token, log))

    async def _send(self, update: Update) -> Decision:
        """Send an update, together with the reports and progress that have come since the last."""
        async with self._send_lock:
            update = replace(update, reports=tuple(self._reports), progress=self._progress)
            self._reports, self._progress = [], None
            await self._check_files(before_saving=update.checkpoint is not None)
            return await self._call(self._ready_to_send(update))

    async def _call(self, update: Update) -> Decision:
        call = self.link.call(update)
        decision = await (self._extending_deadline(call) if self._deadline else call)
        if decision.stale and self._is_alone:  # a group learns of stopped trials from its `Lineup`
            raise Stale
        self._is_pruned |= decision.pruned
        return decision

    async def _extending_deadline(self, call: Awaitable[Decision]) -> Decision:
        """Await the master, without counting a slow answer towards the trial's timeout."""
        answer, since = asyncio.ensure_future(call), time.monotonic()
        try:
            while not (await asyncio.wait([answer], timeout=_STREAM_SECONDS))[0]:
                now, when = time.monotonic(), self._deadline and self._deadline.when()
                if self._deadline and when and not self._deadline.expired():
                    self._deadline.reschedule(when + now - max(since, self._extended_until))
                    self._extended_until = now  # two calls may wait at once
            return answer.result()
        finally:
            answer.cancel()

    async def _check_files(self, *, before_saving: bool) -> None:
        """Raise `Edited` if a trial may have read a file that differs from the run's hash of it.

        Raise `Unfit` if a trial has imported another version of a library than its step uses.
        """
        await self.project.watch.check(before_saving=before_saving)
        for path in self.runner.noted(EDITED):
            raise Edited(self.project.on_head_node(path))
        await self.runner.usage.check(before_saving=before_saving)

    def _ready_to_send(self, update: Update) -> Update:
        """Add the time and, to a checkpoint or an end, the libraries of the last `_check_files`."""
        update = replace(update, sent_at=time.monotonic())
        if update.checkpoint is None and update.end is None:
            return update
        return replace(update, environment=self.runner.usage.environment)

    async def _examine_scratch(self, end: Outcome, *keys: TrialKey) -> Outcome:
        """Raise `ScratchFull` if others filled the disk and so failed the trials (default: all).

        If these trials filled the disk themselves, the returned outcome's error says so.
        """
        if end.error is None:
            return end
        own = (*(self._trials[key].own for key in keys or self._trials), self.runner.workspace)
        why = await asyncio.to_thread(self.scratch.examine, end.error, own, self._overflows_before)
        return replace(end, error=f"{end.error.rstrip()}\n{why}") if why else end


def _keeps_files(end: End) -> bool:
    """Whether to upload the last files. A paused trial has done so, and a restart needs none."""
    return isinstance(end, Outcome) and end.reason != "paused" and not end.restart
