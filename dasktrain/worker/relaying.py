"""What the relays of one trial and of a fused group have in common."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from dasktrain.isolation.patches.notes import EDITED
from dasktrain.protocol import wire
from dasktrain.protocol.link import Link
from dasktrain.worker.downloads import Downloads, NodeProject
from dasktrain.worker.file_watch import Edited
from dasktrain.worker.gang_member import End
from dasktrain.worker.runners import Runner, RunnerDied
from dasktrain.worker.scratch import Scratch

EXIT_SECONDS = 10
"""How long a runner's threads and exit handlers may go on after its last trial has ended."""
_SHUTDOWN_GRACE_SECONDS = 0.5

Ending = TypeVar("Ending", bound=End)
ExamineGpus = Callable[[End], Awaitable[None]]


class Relay(ABC):
    def __init__(
        self,
        assignment: wire.Assignment,
        runner: Runner,
        link: Link,
        scratch: Scratch,
        project: NodeProject,
    ) -> None:
        self._assignment, self._runner, self._link = assignment, runner, link
        self._scratch, self._project = scratch, project
        self._listener: int | None = None
        """The process that takes SIGTERM as a request to save, while the trial runs."""
        self._overflows_before = scratch.overflows
        self._is_asked_to_save = self._has_ended_here = False
        runner.usage.begin_trial()

    @abstractmethod
    async def run(
        self, downloads: Downloads, examine_gpus: ExamineGpus, *, fresh_process: bool
    ) -> wire.Update:
        """Run the assignment, and return its lease's last update for the caller to send.

        If the runner is not to be used again, it has ended by the time this returns.
        """

    @property
    def grace(self) -> float:
        return self._assignment.grace

    def ask_to_save(self) -> bool:
        """Ask the trial to save and stop. Returns whether there is anything to wait for."""
        if self._listener and self.grace and not self._is_asked_to_save:
            self._is_asked_to_save = True
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._listener, signal.SIGTERM)
        return self._is_asked_to_save or self._has_ended_here

    async def _death(self, died: RunnerDied) -> wire.Death:
        is_by_signal = died.exit_code in (None, -signal.SIGTERM, -signal.SIGKILL)
        if is_by_signal and not self._is_asked_to_save:
            # If the whole node is being shut down, this worker is signalled next. Wait for
            # that, so that the death is not counted against the trial.
            await asyncio.sleep(_SHUTDOWN_GRACE_SECONDS)
        return wire.Death(str(died))

    async def _examine_scratch(self, end: Ending, *folders: Path) -> Ending:
        """Raise `ScratchFull` if a full scratch explains the error and is not the trial's doing."""
        if not isinstance(end, wire.Outcome) or end.error is None:
            return end
        own = (*folders, self._runner.workspace)
        why = await asyncio.to_thread(self._scratch.examine, end.error, own, self._overflows_before)
        return dataclasses.replace(end, error=f"{end.error.rstrip()}\n{why}") if why else end

    def _with_environment(self, update: wire.Update) -> wire.Update:
        """Call it after `_check_files`."""
        if update.checkpoint is None and update.end is None:
            return update
        return dataclasses.replace(update, environment=self._runner.usage.environment)

    async def _check_files(self, *, before_saving: bool) -> None:
        """Raise `Edited` if the trial may have read anything but what the run has hashed.

        Raise `Unfit` if it has imported another version of a library than its step uses.
        """
        await self._project.watch.check(before_saving=before_saving)
        for path in self._runner.noted(EDITED):
            raise Edited(self._project.on_head_node(path))
        await self._runner.usage.check(before_saving=before_saving)
