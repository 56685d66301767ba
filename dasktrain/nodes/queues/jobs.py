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

from dasktrain import disk
from dasktrain.core.state import events
from dasktrain.nodes.provider import RunAccess
from dasktrain.nodes.queues.system import ListedJob, QueueError, State, system_named
from dasktrain.spec.schema.queues import Partition
from dasktrain.store.lock import LockLost

Result = TypeVar("Result")

_POLL_SECONDS = (1.0, 30.0)
"""The shortest and the longest interval between two polls of the queue."""
_ENDING_SECONDS = 60.0
"""A job counts as ended after this long in the state `ending`.

A job on a dead node stays in that state for ever, and would count towards `queues.jobs`.
"""
_CLOSE_SECONDS = 6.0
_QUIET_CANCEL_FAILURES = 2
"""This many failures to cancel a job are only logged. The user is told of the next one."""
_LOG_LINES = 15
_LOG_BYTES = 4000


@dataclass(eq=False)
class QueueJob:
    record: events.JobSubmitted
    script: Path
    submitted: float = field(default_factory=time.monotonic)
    state: State = "waiting"
    state_since: float = field(default_factory=time.monotonic)
    state_text: str = ""
    """The job's state and the reason for it, as the queue last worded them."""
    unwanted: str | None = None
    """Why the job is to be cancelled. `None` while the job is wanted."""
    failed_cancels: int = 0

    @property
    def queue(self) -> str:
        return self.record.queue

    @property
    def log(self) -> Path:
        return self.script.with_suffix(".log")

    @property
    def is_leaving(self) -> bool:
        return self.unwanted is not None or self.state in ("ending", "ended")

    async def with_log(self, what: str) -> str:
        """A message that says `what` happened to the job, and quotes the end of its log."""
        return f"{self} {what}\n{await asyncio.to_thread(_log_tail, self.log)}"

    def __str__(self) -> str:
        return f"job {self.record.job_id or self.record.name} in {self.queue}"


class Jobs:
    """The run's jobs in the queue.

    A job is identified by its name, which is random and is recorded before the job is submitted. A
    job is therefore found even if its master died while submitting it, and an id that the queue has
    since given to another job is never cancelled.
    """

    def __init__(self, master: RunAccess) -> None:
        self._master = master
        self._jobs: dict[str, QueueJob] = {}
        # With one thread, the last poll runs after any submission that was interrupted.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="queue")
        self._last_poll = self._last_change = -float("inf")
        self._poll_error: str | None = None
        self._closing: asyncio.Task[None] | None = None

    def __iter__(self) -> Iterator[QueueJob]:
        return iter(list(self._jobs.values()))

    def __len__(self) -> int:
        return len(self._jobs)

    def track_earlier_jobs(self) -> None:
        """Track the jobs that an earlier master submitted and left in the queue."""
        for name, record in self._master.run.jobs.items():
            if name not in self._jobs:
                self._add(record)

    def _add(self, record: events.JobSubmitted) -> QueueJob:
        job = QueueJob(record, self._master.folder.job_script(record.name))
        self._jobs[record.name] = job
        self.expect_change()
        return job

    async def submit(self, name: str, script: bytes, system: str, partition: Partition) -> QueueJob:
        """Record and submit a job. If the queue refuses it, `unwanted` holds the queue's error."""
        record = events.JobSubmitted(
            time=time.time(), name=name, system=system, queue=partition.name
        )
        self._master.record(record)
        job = self._add(record)
        await asyncio.wrap_future(self._master.after_sync(disk.write, job.script, script))
        if self._closing:
            return job
        try:
            submit = system_named(system).submit
            secrets = self._master.run.inputs.pipeline.secrets
            job_id = await self._call(submit, job.script, job.log, partition, secrets)
        except QueueError as error:
            # The job stays tracked until a poll shows that it is gone, because a submit command
            # that timed out may still have worked.
            job.unwanted = str(error)
        else:
            self._note_id(job, job_id)
        return job

    def _note_id(self, job: QueueJob, job_id: str) -> None:
        if job.record.job_id != job_id and not self._closing:
            job.record = dataclasses.replace(job.record, job_id=job_id)
            self._master.record(job.record)

    def cancel(self, job: QueueJob, why: str) -> None:
        """Mark the job as unwanted. The next `poll` cancels it."""
        job.unwanted = job.unwanted or why
        self.expect_change()

    def expect_change(self) -> None:
        """Poll more often for a while, since something is about to change in the queue."""
        self._last_change = time.monotonic()

    @property
    def poll_is_due(self) -> bool:
        """Polls get rarer while nothing changes, to spare the queue's server."""
        now, (least, most) = time.monotonic(), _POLL_SECONDS
        interval = min(max((now - self._last_change) / 5, least), most)
        return bool(self._jobs) and now - self._last_poll >= interval

    async def poll(self) -> None:
        """Bring the jobs' states up to date, and cancel the unwanted jobs."""
        for system in {job.record.system for job in self}:
            jobs = {job.record.name: job for job in self if job.record.system == system}
            try:
                seen = await self._call(system_named(system).poll, list(jobs))
            except QueueError as error:
                if self._poll_error is None:
                    self._master.say(f"the queue does not answer, and is asked again: {error}")
                self._poll_error = str(error)
                continue
            self._poll_error = None
            to_cancel = [
                job
                for name, job in jobs.items()
                if self._update(job, seen.get(name)) not in ("ending", "ended") and job.unwanted
            ]
            try:
                if to_cancel:
                    ids = [seen[job.record.name].job_id for job in to_cancel]
                    await self._call(system_named(system).cancel, ids)
            except QueueError as error:
                self._note_failed_cancel(to_cancel, error)
        self._last_poll = time.monotonic()

    def _note_failed_cancel(self, jobs: list[QueueJob], error: QueueError) -> None:
        """Log the failure, and tell the user only if it keeps happening.

        The usual cause is that one of the jobs has just ended, which the next poll shows.
        """
        for job in jobs:
            is_repeated = job.failed_cancels == _QUIET_CANCEL_FAILURES
            tell = self._master.say if is_repeated else self._master.log
            tell(f"cancelling {job} failed, and is tried again: {error}")
            job.failed_cancels += 1

    def _update(self, job: QueueJob, seen: ListedJob | None) -> State:
        now, state = time.monotonic(), seen.state if seen else "ended"
        if seen:
            self._note_id(job, seen.job_id)
        job.state_text = seen.state_text if seen else ""
        if state != job.state:
            job.state, job.state_since = state, now
            self.expect_change()
        elif state == "ending" and now - job.state_since > _ENDING_SECONDS:
            job.state = "ended"
        return job.state

    def forget(self, job: QueueJob, message: str) -> None:
        if self._jobs.pop(job.record.name, None):
            ended = events.JobEnded(time=time.time(), name=job.record.name, message=message)
            self._master.record(ended)
            self._master.log(f"{job} has ended: {message}")

    async def why_waiting(self, job: QueueJob) -> str:
        ask = system_named(job.record.system).why_waiting
        more = job.record.job_id and await self._call(ask, job.record.job_id)
        return f"{job.state_text} ({more})" if more else job.state_text

    async def close(self) -> None:
        """Cancel all jobs and wait briefly. Any that remain are left for the next master."""
        # The task is shielded: a second signal cancels only the caller, and the next caller waits
        # for the same task.
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        failure = self._master.failure
        if failure.done() and isinstance(failure.result(), LockLost):
            return  # the jobs belong to the master that has taken the run's lock
        self.track_earlier_jobs()
        for job in self:
            self.cancel(job, "the run has no more use for it")
        await self.poll()
        deadline = time.monotonic() + _CLOSE_SECONDS
        while any(job.state != "ended" for job in self) and time.monotonic() < deadline:
            await asyncio.sleep(0.25)
            await self.poll()
        if left := [job for job in self if job.state not in ("ending", "ended")]:
            self._master.say(
                f"could not cancel {', '.join(map(str, left))}: "
                f"{self._poll_error or 'see logs/master.log'}. Without a master a job soon ends"
            )
        # If the disk is full, a later master's poll finds that the jobs are gone.
        with contextlib.suppress(OSError):
            for job in self:
                if job.state == "ended":
                    self.forget(job, str(job.unwanted))

    async def _call(self, work: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))


def _log_tail(log: Path) -> str:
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
