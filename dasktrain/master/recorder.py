"""The master's only way to change a run: append the event, apply it, and sync before acting."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime
from typing import Any, TypeVar, cast

from dasktrain import disk
from dasktrain.core.state import events
from dasktrain.core.state.run_state import RunState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.protocol.masking import Mask
from dasktrain.protocol.trial_files import LOG
from dasktrain.store import uploads
from dasktrain.store.journal import JournalWriter
from dasktrain.store.layout import RunFolder
from dasktrain.store.lock import LockLost, RunLock
from dasktrain.store.models import join, members_from_subtrials
from dasktrain.store.reading import RunReader

Result = TypeVar("Result")

_LEAST_CLOCK_JUMP_SECONDS = 0.5


class Recorder:
    """Writes events to the journals, and orders the file operations that follow from them.

    Events are applied as soon as they are written, so that many can share one sync. No consequence
    of an event leaves the master, or touches a file, before that sync. One thread does all file
    operations, in the order in which they were submitted.
    """

    def __init__(
        self,
        reader: RunReader,
        journal: JournalWriter,
        lock: RunLock,
        tell: Callable[[str], None],
    ) -> None:
        self.folder: RunFolder = reader.folder
        self.run: RunState = reader.read()
        self.failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        """Resolves to the error that ends the master."""
        self._reader = reader
        self._journals: dict[str | None, JournalWriter] = {None: journal}
        self._lock = lock
        self._clock_offset = time.time() - time.monotonic()
        self._tell = tell
        secrets = {name: os.environ.get(name, "") for name in self.run.inputs.pipeline.secrets}
        self.mask = Mask({name: value for name, value in secrets.items() if value}, os.environ)
        """Hides secrets in the master's own messages, such as a sampler's error."""
        self._said: set[str] = set()
        self._loop = asyncio.get_running_loop()
        self._disk = ThreadPoolExecutor(1, thread_name_prefix="disk")
        self._disk_error: BaseException | None = None
        self.folder.logs.mkdir(exist_ok=True)
        self.log_file = self.folder.master_log.open("ab", buffering=0)
        self._note_torn_end(journal)

    def fail(self, error: BaseException) -> None:
        if not self.failure.done():
            self.failure.set_result(error)

    @contextlib.contextmanager
    def failing_on_error(self) -> Iterator[None]:
        """Fail the master on an error in a callback or task, which asyncio would only log."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def say(self, text: str) -> None:
        self._tell(self.mask.text(text))
        self.log(text)

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    def log(self, text: str) -> None:
        if self.log_file.closed:  # Dask may still log as Python exits
            return
        stamp = datetime.now().astimezone().isoformat(timespec="seconds")
        try:
            self.log_file.write(
                f"{stamp} {self.mask.text(text)}\n".encode(errors="backslashreplace")
            )
        except OSError as error:
            self._loop.call_soon_threadsafe(self.fail, error)

    def now(self) -> float:
        """The wall-clock time. A jump of that clock is first recorded in the running steps."""
        wall = time.time()
        jump = wall - time.monotonic() - self._clock_offset
        if abs(jump) >= _LEAST_CLOCK_JUMP_SECONDS:
            self._clock_offset += jump
            for step in filter(None, list(self._journals)):
                if self.run.steps[step].last_time is not None:
                    self.record_in(step, events.ClockJumped(seconds=jump))
        return wall

    def confirm_lock(self) -> None:
        """Fail the master and raise `LockLost`, if it no longer holds the run's lock."""
        try:
            self._lock.confirm()
        except LockLost as error:
            self.fail(error)
            raise

    def record(self, event: events.Event) -> None:
        self.confirm_lock()
        event = self._masked(event)
        self._journals[None].append(event)
        self.run.apply(event)

    def record_in(self, step: str, event: events.Event) -> None:
        self.confirm_lock()
        if step not in self._journals:
            reader = self._reader.step_journals[step]
            self._journals[step] = JournalWriter(reader.path, "step", reader.offset)
            self._note_torn_end(self._journals[step])
        state = self.run.steps[step]
        # A step that was never opened has folders only if its journal is lost.
        if isinstance(event, events.StepOpened) and (event.afresh or not state.revision):
            self._archive(step, event.revision)
        event = self._masked(event)
        self._journals[step].append(event)
        state.apply(event)
        match event:
            case events.CheckpointSaved() | events.TrialEnded() | events.TrialReused():
                trial = state.subject_of(event)
                if trial.parts and trial.weights:
                    members = members_from_subtrials(self.folder, step, trial)
                    self.after_sync(join, members, self.folder.weights(step, trial))
                if event.delivery:
                    apply = uploads.Upload(self.folder, event.delivery).apply
                    self.after_sync(apply, self.folder.trial(step, trial), trial.upload_is_beside)
            case events.StepOpened():
                for number in event.set_aside:
                    self.after_sync(disk.remove, self.folder.visual(step) / str(number))
            case events.WeightsDropped():
                trial = state.trials[event.number]
                self.after_sync(uploads.drop_weights, self.folder.trial(step, trial), trial)

    def _masked(self, event: Any) -> events.Event:
        if message := getattr(event, "message", None):
            event = dataclasses.replace(event, message=self.mask.text(message))
        return cast("events.Event", event)

    def _archive(self, step: str, revision: int) -> None:
        """Move a redone step's folders to the archive, before its `StepOpened` is recorded.

        A master that dies in between can repeat this, since no new trial has begun by then.
        """
        workers, archive = self.folder.workers(step), self.folder.archive(step, revision)
        if workers.exists() and not archive.exists():
            disk.make_folder(archive.parent, durable=True)
            workers.rename(archive)
            disk.sync(archive.parent, workers.parent)
        disk.remove(self.folder.visual(step))

    def _note_torn_end(self, journal: JournalWriter) -> None:
        if journal.dropped:
            self.say(f"{journal.path}: dropped a torn end of {journal.dropped} bytes")

    def append_log(self, step: str, trial: TrialState, text: bytes) -> None:
        """Append to a trial's log at once, so that it is complete when its end is recorded."""
        self.confirm_lock()
        folder = self.folder.trial(step, trial)
        disk.make_folder(folder.parent, durable=True)
        folder.mkdir(exist_ok=True)
        with (folder / LOG).open("ab") as file:
            file.write(text)

    def sync_log(self, step: str, trial: TrialState) -> Future[None] | None:
        """Have the disk thread sync the trial's log, unless that is empty."""
        log = self.folder.trial(step, trial) / LOG
        if not log.exists() or not log.stat().st_size:
            return None
        return self.after_sync(disk.sync, log, log.parent, log.parent.parent)

    def after_sync(self, work: Callable[..., Result], *arguments: object) -> Future[Result]:
        """Have the disk thread do `work` once all events so far are synced."""
        journals = list(self._journals.values())

        def job() -> Result:
            if self._disk_error:  # later work may rely on the work that failed
                raise self._disk_error
            try:
                self._lock.confirm()
                for journal in journals:
                    journal.sync()
                return work(*arguments)
            except Exception as error:
                self._disk_error = error
                self._loop.call_soon_threadsafe(self.fail, error)
                raise

        return self._disk.submit(job)

    async def synced(self) -> None:
        """Wait until all events so far are synced, and their file operations are done."""
        await asyncio.wrap_future(self.after_sync(lambda: None))

    def close(self) -> None:
        self._disk.shutdown()
        for journal in self._journals.values():
            journal.close()
        self.log_file.close()
