"""A run's jobs: submitting, watching and cancelling them, and keeping the record of them."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import textwrap
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from dasktrain.core import events
from dasktrain.nodes.provider import RunAccess
from dasktrain.nodes.queues.script import JobFiles
from dasktrain.nodes.queues.system import QueueError, Sighting, State, system_named
from dasktrain.spec.queues import Partition
from dasktrain.store.lock import LockLost

Result = TypeVar("Result")

_LOOK_SECONDS = (1.0, 30.0)
_ENDING_SECONDS = 60.0
"""A job on a dead node is never done with ending, and must not keep its place for that."""
_CLOSE_SECONDS = 6.0
_QUIET_CANCELS = 2
_LOG_LINES = 15
_LOG_BYTES = 4000


@dataclass(eq=False)
class QueueJob:
    record: events.JobSubmitted
    files: JobFiles
    submitted: float = field(default_factory=time.monotonic)
    state: State = "waiting"
    state_since: float = field(default_factory=time.monotonic)
    words: str = ""
    """What the queue last said of it."""
    unwanted: str | None = None
    """Why it is to be cancelled."""
    failed_cancels: int = 0

    @property
    def queue(self) -> str:
        return self.record.queue

    @property
    def is_leaving(self) -> bool:
        return self.unwanted is not None or self.state in ("ending", "ended")

    def __str__(self) -> str:
        return f"job {self.record.job_id or self.record.name} in {self.queue}"


class Jobs:
    """A job is known by its name, which is random and recorded before the queue hears of it.

    So one is found even if its master died while submitting it, and an id that the queue has
    since given to another job is never cancelled.
    """

    def __init__(self, master: RunAccess) -> None:
        self._master = master
        self._jobs: dict[str, QueueJob] = {}
        # One thread, so that a last look comes after a submission that was interrupted.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="queue")
        self._looked = self._stirred = -float("inf")
        self._trouble: str | None = None
        self._closing: asyncio.Task[None] | None = None

    def __iter__(self) -> Iterator[QueueJob]:
        return iter(list(self._jobs.values()))

    def __len__(self) -> int:
        return len(self._jobs)

    def recall(self) -> None:
        """Take up the jobs that an earlier master left."""
        for name, record in self._master.run.jobs.items():
            if name not in self._jobs:
                self._add(record)

    def _add(self, record: events.JobSubmitted) -> QueueJob:
        job = self._jobs[record.name] = QueueJob(record, JobFiles(self._master.folder, record.name))
        self.stir()
        return job

    async def submit(
        self, files: JobFiles, script: str, system: str, partition: Partition
    ) -> QueueJob:
        """A job that the queue refuses is `unwanted`, with the queue's words as the reason."""
        record = events.JobSubmitted(
            time=time.time(), name=files.name, system=system, queue=partition.name
        )
        self._master.record(record)
        job = self._add(record)
        await asyncio.wrap_future(self._master.after_sync(_write, files.script, script))
        if self._closing:
            return job
        try:
            submit = system_named(system).submit
            job_id = await self._call(submit, files.script, files.log, partition)
        except QueueError as error:
            # It stays until a look shows it gone: a command that timed out may yet have worked.
            job.unwanted = str(error)
        else:
            self._note_id(job, job_id)
        return job

    def _note_id(self, job: QueueJob, job_id: str) -> None:
        if job.record.job_id != job_id and not self._closing:
            job.record = dataclasses.replace(job.record, job_id=job_id)
            self._master.record(job.record)

    def cancel(self, job: QueueJob, why: str) -> None:
        """The next look does it."""
        job.unwanted = job.unwanted or why
        self.stir()

    def stir(self) -> None:
        """Something is about to change in the queue."""
        self._stirred = time.monotonic()

    @property
    def look_is_due(self) -> bool:
        """The longer nothing happens, the less often the queue's server is bothered."""
        now, (least, most) = time.monotonic(), _LOOK_SECONDS
        pause = min(max((now - self._stirred) / 5, least), most)
        return bool(self._jobs) and now - self._looked >= pause

    async def look(self) -> None:
        """Bring the jobs' states up to date, and cancel the unwanted."""
        for system in {job.record.system for job in self}:
            jobs = {job.record.name: job for job in self if job.record.system == system}
            try:
                seen = await self._call(system_named(system).look, list(jobs))
            except QueueError as error:
                if self._trouble is None:
                    self._master.say(f"the queue does not answer, and is asked again: {error}")
                self._trouble = str(error)
                continue
            self._trouble = None
            doomed = [
                job
                for name, job in jobs.items()
                if self._update(job, seen.get(name)) not in ("ending", "ended") and job.unwanted
            ]
            try:
                if doomed:
                    ids = [seen[job.record.name].job_id for job in doomed]
                    await self._call(system_named(system).cancel, ids)
            except QueueError as error:
                self._note_failed_cancel(doomed, error)
        self._looked = time.monotonic()

    def _note_failed_cancel(self, jobs: list[QueueJob], error: QueueError) -> None:
        """Most often one of them has just ended, and the next look tells."""
        for job in jobs:
            tell = self._master.say if job.failed_cancels == _QUIET_CANCELS else self._master.log
            tell(f"cancelling {job} failed, and is tried again: {error}")
            job.failed_cancels += 1

    def _update(self, job: QueueJob, seen: Sighting | None) -> State:
        now, state = time.monotonic(), seen.state if seen else "ended"
        if seen:
            self._note_id(job, seen.job_id)
        job.words = seen.words if seen else ""
        if state != job.state:
            job.state, job.state_since = state, now
            self.stir()
        elif state == "ending" and now - job.state_since > _ENDING_SECONDS:
            job.state = "ended"
        return job.state

    def forget(self, job: QueueJob, message: str) -> None:
        if self._jobs.pop(job.record.name, None):
            ended = events.JobEnded(time=time.time(), name=job.record.name, message=message)
            self._master.record(ended)
            self._master.log(f"{job} has ended: {message}")

    async def account(self, job: QueueJob, what: str) -> str:
        """`what` happened to the job, with the end of its log."""
        return f"{job} {what}\n{await asyncio.to_thread(_end_of, job.files.log)}"

    async def why_waiting(self, job: QueueJob) -> str:
        ask = system_named(job.record.system).why_waiting
        more = job.record.job_id and await self._call(ask, job.record.job_id)
        return f"{job.words} ({more})" if more else job.words

    async def close(self) -> None:
        """Cancel every job, and see it go. Those that stay are left for the next master."""
        # A second signal cancels the caller, and the next caller waits for the same work.
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        failure = self._master.failure
        if failure.done() and isinstance(failure.result(), LockLost):
            return  # the jobs are the other master's
        self.recall()
        for job in self:
            self.cancel(job, "the run has no more use for it")
        await self._see_off()
        if left := [job for job in self if job.state not in ("ending", "ended")]:
            self._master.say(
                f"could not cancel {', '.join(map(str, left))}: "
                f"{self._trouble or 'see logs/master.log'}. Without a master a job soon ends"
            )
        with contextlib.suppress(OSError):  # the disk is full; a later look finds them gone
            for job in self:
                if job.state == "ended":
                    self.forget(job, str(job.unwanted))

    async def _see_off(self) -> None:
        await self.look()
        deadline = time.monotonic() + _CLOSE_SECONDS
        while any(job.state != "ended" for job in self) and time.monotonic() < deadline:
            await asyncio.sleep(0.25)
            await self.look()

    async def _call(self, work: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))


def _write(path: Path, script: str) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(os.fsencode(script))


def _end_of(log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
            lines = file.read().decode(errors="replace").strip().splitlines()
    except FileNotFoundError:
        return f"  It wrote no log to {log}. A job has to see that folder from its node."
    except OSError as error:
        return f"  Its log {log} cannot be read: {error.strerror}"
    if not lines:
        return f"  Its log {log} is empty."
    return f"  The end of {log}:\n" + textwrap.indent("\n".join(lines[-_LOG_LINES:]), "    ")
