"""`track`: keeps a process running that sends the run to MLflow.

The sender reads the journals itself, so neither MLflow's server nor its client can block the
master.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
import sys
from asyncio.subprocess import PIPE, Process

from dasktrain.master.recorder import Recorder

_SENDER = (sys.executable, "-P", "-u", "-m", "dasktrain.views.tracking.sender")
_EXPERIMENT = "MLFLOW_EXPERIMENT_NAME"
_POLL_SECONDS = 0.25
_SECONDS_AT_THE_END = 10.0
_SECONDS_WHEN_STOPPED = 1.0


class Tracking:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._sending: asyncio.Task[None] | None = None
        self._has_run_ended = asyncio.Event()
        self._has_sent_all = False

    @property
    def _uri(self) -> str | None:
        inputs = self._recorder.run.inputs
        track = inputs.pipeline.track
        return track.mlflow if track and not inputs.stored.smoke else None

    async def keep_sending(self) -> None:
        """Until cancelled, send to the server that the pipeline names, which `set` may change."""
        while True:
            uri = self._uri
            self._sending = asyncio.create_task(self._send(uri)) if uri else None
            try:
                while self._uri == uri:
                    await asyncio.sleep(_POLL_SECONDS)
            finally:
                if self._sending:
                    self._sending.cancel()
                    await asyncio.wait([self._sending])

    async def finish(self) -> None:
        """Give the sender a limited time to send the rest, once the run's end is recorded."""
        if self._sending is None:
            return
        self._has_run_ended.set()
        is_stopped = self._recorder.run.status == "stopped"
        seconds = _SECONDS_WHEN_STOPPED if is_stopped else _SECONDS_AT_THE_END
        try:
            await asyncio.wait([self._sending], timeout=seconds)
        finally:  # also after Ctrl-C
            if not self._has_sent_all:
                self._recorder.say(
                    f"MLflow may lack the end of this run; `{self._command}` sends it"
                )

    @property
    def _command(self) -> str:
        name = os.environ.get(_EXPERIMENT)
        setting = f"{_EXPERIMENT}={shlex.quote(name)} " if name else ""
        return f"{setting}dasktrain track {shlex.quote(str(self._recorder.folder.root))}"

    async def _send(self, uri: str) -> None:
        recorder = self._recorder
        try:
            # The sender gets its own session, so that it survives Ctrl-C and sends the run's end.
            process = await asyncio.create_subprocess_exec(
                *(*_SENDER, str(recorder.folder.root), uri),
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                start_new_session=True,
            )
        except OSError as error:
            recorder.say(f"nothing is sent to MLflow, and the run is unharmed: {error}")
            return
        helpers = [asyncio.create_task(work(process)) for work in (self._tell_end, self._log)]
        try:
            assert process.stdout is not None
            async for line in process.stdout:
                recorder.say(line.decode(errors="replace").rstrip())
            self._has_sent_all = await process.wait() == 0
            if not self._has_run_ended.is_set():
                log = recorder.folder.master_log
                recorder.say(f"the sender to MLflow has died, and the run is unharmed; see {log}")
                recorder.say(f"`{self._command}` sends what MLflow lacks")
        finally:
            with contextlib.suppress(ProcessLookupError):  # the sender may have exited
                process.kill()
            await process.wait()
            for helper in helpers:
                helper.cancel()

    async def _tell_end(self, process: Process) -> None:
        assert process.stdin is not None
        await self._has_run_ended.wait()
        process.stdin.write(b"\n")

    async def _log(self, process: Process) -> None:
        assert process.stderr is not None
        while text := await process.stderr.read(1 << 16):
            self._recorder.log(f"track: {text.decode(errors='replace').rstrip()}")
