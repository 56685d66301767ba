"""Stopping a lease's trials before their end, so that they resume later."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal

from dasktrain.protocol.attempt_types import Assignment
from dasktrain.protocol.runner_messages import Commit, Listening
from dasktrain.worker.runners import Runner


class Stopper:
    """Stops trials at once when the run stops, and without loss when they only have to make way."""

    def __init__(self, assignment: Assignment, runner: Runner) -> None:
        self._assignment, self._runner = assignment, runner
        self._listening: Listening | None = None
        self._is_running = self._must_leave = self._is_late = False
        self._killing: asyncio.Task[None] | None = None
        self.has_asked = False
        """Whether the trials were told to stop, so that their death is not their fault."""

    @property
    def saves_on_request(self) -> bool:
        """Whether the trials can leave within `grace`, and lose no work."""
        if self._listening is None:  # the trainer listens before its first step
            return self._assignment.listens_before_training
        return self._listening.saves and bool(self._assignment.grace)

    def ask_to_save(self) -> bool:
        """Send SIGTERM to trials that listen for it. Returns whether they have got one."""
        if self._is_running and self._listening and self._assignment.grace and not self.has_asked:
            self.has_asked = True
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._listening.pid, signal.SIGTERM)
        return self.has_asked

    def make_way(self, must_leave: bool) -> None:
        """Have the trials leave at the first moment when that loses no work, or call that off."""
        self._must_leave = must_leave
        if self.saves_on_request:
            self._leave()

    def note_start(self) -> None:
        self._is_running = True
        self.make_way(self._must_leave)

    def note_listening(self, listening: Listening) -> None:
        self._listening = listening
        self.make_way(self._must_leave)

    async def note_checkpoint(self, commit: Commit) -> bool:
        """Note that the master has a checkpoint. Returns whether the trial is to stop itself."""
        if self._must_leave and commit.stops_itself and not self._listening:
            self.has_asked = True
            return True
        self._leave()
        if self._killing and not self._listening:
            await asyncio.wait([self._killing])
        return False

    def note_end(self) -> None:
        self._is_running = False
        if self._killing:
            self._killing.cancel()
        if self._is_late:
            late = f"it had not saved after {self._assignment.grace:g} s, and was killed"
            self._runner.log.add(f"dasktrain: {late}; raise the pipeline's grace\n")

    def _leave(self) -> None:
        if self._must_leave and self._is_running and not self._killing:
            grace = self._assignment.grace if self.ask_to_save() else 0
            self.has_asked = True
            self._killing = asyncio.create_task(self._kill_after(grace))

    async def _kill_after(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self._is_late = seconds > 0
        await self._runner.kill()
