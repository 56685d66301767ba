"""Starting runners, talking to them, reading their output, and ending them."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dasktrain
from dasktrain import disk
from dasktrain.errors import InputError
from dasktrain.isolation import roots
from dasktrain.isolation.patches.notes import read_notes, workspace_beside
from dasktrain.protocol.file_messages import CHUNK_BYTES
from dasktrain.protocol.masking import Mask, MaskedStream
from dasktrain.protocol.runner_messages import LENGTH, Commit, Ended, RunnerSetup, encode
from dasktrain.protocol.slot_messages import Preload
from dasktrain.protocol.variables import Variables
from dasktrain.worker.devices import has_rocm_torch
from dasktrain.worker.scratch import Scratch
from dasktrain.worker.usage import Usage

_KILL_TIMEOUT_SECONDS = 120
_MAX_BUFFER_BYTES = 2 * CHUNK_BYTES
_LEAST_DESCRIPTORS, _AMPLE_DESCRIPTORS = 32, 10_240
THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
)


def python_command(module: str, call: str) -> list[str]:
    """The argv that runs `module.call` in this same Python, with no user folder on its path."""
    home = str(Path(dasktrain.__file__).parent.parent)
    code = (
        f"import sys; sys.path.append({home!r}); import {module}; sys.path.pop(); {module}.{call}"
    )
    return [sys.executable, "-P", "-c", code]


def claim_file_descriptors() -> None:
    """Raise this process's limit on open files as far as is allowed. Each slot takes about ten."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = (
        _AMPLE_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _AMPLE_DESCRIPTORS)
    )
    if allowed < _LEAST_DESCRIPTORS:
        raise InputError(
            f"Too many open files would be needed: `ulimit -n` allows {allowed}; raise it to 1024"
        )
    if 0 <= soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


class RunnerDied(Exception):
    def __init__(self, exit_code: int | None) -> None:
        self.exit_code = exit_code
        if exit_code is None:
            how = "was killed along with its supervisor"
        elif exit_code >= 0:
            how = f"ended with exit code {exit_code}"
        else:
            known = -exit_code in list(signal.Signals)
            name = signal.Signals(-exit_code).name if known else f"signal {-exit_code}"
            how = f"was killed by {name}"
            how += ", perhaps for lack of memory" if exit_code == -signal.SIGKILL else ""
        super().__init__(f"its process {how}")


class RunnerLog:
    """The masked output of a runner and its children, read from a pipe to need no scratch space.

    While the log is streamed, a runner that prints faster than the master receives is blocked. At
    other times only the tail of the output is kept.
    """

    def __init__(self, mask: Mask) -> None:
        self.mask, self._masking = mask, MaskedStream(mask)
        self.is_between_trials = False
        """Whether no trial runs, so that `read` need not hold back a possible start of a secret."""
        self._descriptor, self.writing_end = os.pipe()
        os.set_blocking(self._descriptor, False)
        self._buffer = bytearray()
        self._loop = asyncio.get_running_loop()
        self._is_listening = self._has_ended = False
        self.bytes_seen = 0
        self.chunk_ready: asyncio.Event | None = None
        """While the relay streams the log: an event that is set once a full chunk is buffered."""
        self._listen(True)

    def read(self) -> bytes:
        """Remove and return up to `CHUNK_BYTES` of the buffered output, without blocking."""
        while len(self._buffer) < CHUNK_BYTES and self._take():
            pass
        if len(self._buffer) < CHUNK_BYTES and (self._has_ended or self.is_between_trials):
            self._buffer += self._masking.flush()
        part = bytes(self._buffer[:CHUNK_BYTES])
        del self._buffer[:CHUNK_BYTES]
        self._listen(not self._has_ended)
        return part

    @property
    def is_full(self) -> bool:
        """Whether the pipe is left unread, so that a runner that prints has to wait."""
        return len(self._buffer) > _MAX_BUFFER_BYTES

    def add(self, text: str) -> None:
        """Append the worker's own text to the output of a runner that has ended."""
        while self._take():
            pass
        self._buffer += self._masking.flush() + self.mask.log(text.encode(errors="replace"))

    def tail(self, size: int) -> str:
        """Drain the output, and return its last `size` bytes for an error message."""
        text = b""
        while part := self.read():
            text = (text + part)[-size:]
        return text.decode(errors="replace")

    def close(self) -> None:
        self._listen(False)
        self._has_ended = True
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def _take(self) -> bool:
        try:
            data = b"" if self._has_ended else os.read(self._descriptor, 1 << 16)
        except BlockingIOError:
            return False
        self._buffer += self._masking.feed(data)
        self.bytes_seen += len(data)
        self._has_ended = not data
        return bool(data)

    def _on_output(self) -> None:
        self._take()
        if self.chunk_ready is None:
            del self._buffer[:-_MAX_BUFFER_BYTES]
        elif len(self._buffer) >= CHUNK_BYTES:
            self.chunk_ready.set()
        self._listen(not self._has_ended and not self.is_full)

    def _listen(self, wanted: bool) -> None:
        if wanted and not self._is_listening:
            self._loop.add_reader(self._descriptor, self._on_output)
        elif self._is_listening and not wanted:
            self._loop.remove_reader(self._descriptor)
        self._is_listening = wanted


@dataclasses.dataclass(eq=False)
class Runner:
    """The worker's end of one runner process."""

    log: RunnerLog
    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter
    _lifeline: socket.socket
    _answers: socket.socket
    _notes: Path

    def __post_init__(self) -> None:
        self.workspace = Path(workspace_beside(str(self._notes)))
        self.usage = Usage(str(self._notes))
        self.heartbeat = self._notes.with_name(f"{self._notes.name}-heartbeat")
        self.is_stuck = False
        """Whether the process has outlived even SIGKILL."""
        self._exit: asyncio.Task[int | None] | None = None
        self._exchanges = self._unanswered_commits = 0
        self._is_awaited = False

    def activity(self) -> object:
        """A value that changes with any sign of life. `None` while the worker is the slow one."""
        if not self._is_awaited or self._unanswered_commits or self.log.is_full:
            return None
        beat = None
        with contextlib.suppress(OSError):  # the disk was too full for the file
            beat = self.heartbeat.stat().st_mtime_ns
        return self._exchanges, self.log.bytes_seen, beat

    def send(self, message: object) -> None:
        self.log.is_between_trials = False
        self._writer.write(encode(message))

    def answer_commit(self, must_stop: bool) -> None:
        self._unanswered_commits -= 1
        self._exchanges += 1
        with contextlib.suppress(OSError):  # `receive` reports a runner that has died
            self._answers.send(encode(must_stop))

    async def receive(self) -> Any:
        self._is_awaited = True
        try:
            (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            message = pickle.loads(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            raise RunnerDied(await self.kill()) from None
        finally:
            self._is_awaited = False
        self._exchanges += 1
        self._unanswered_commits += isinstance(message, Commit)
        self.log.is_between_trials = isinstance(message, Ended)
        return self.log.mask.message(message)

    async def ask(self, message: object) -> Any:
        self.send(message)
        return await self.receive()

    @property
    def is_alive(self) -> bool:
        return self._exit is None and not self._reader.at_eof()

    def noted(self, kind: str) -> list[str]:
        """The paths that the file guards in the runner's processes have logged under `kind`."""
        return read_notes(str(self._notes), kind)

    async def retire(self, seconds: float) -> bool:
        """Let the runner exit normally, with its exit handlers, and kill it after `seconds`.

        Returns whether the runner exited in time.
        """
        if self._exit is not None:
            return True
        self._exit = asyncio.create_task(self._await_supervisor())
        with contextlib.suppress(OSError):  # the runner has died already
            self._writer.write_eof()
        exited, _ = await asyncio.wait([self._exit], timeout=seconds)
        await self.kill()
        return bool(exited)

    async def kill(self) -> int | None:
        """Kill the runner. Returns its exit code, once it and all that it started are gone."""
        self._exit = self._exit or asyncio.create_task(self._await_supervisor())
        with contextlib.suppress(OSError):  # the supervisor has gone already
            self._lifeline.shutdown(socket.SHUT_WR)
        return await asyncio.shield(self._exit)

    async def _await_supervisor(self) -> int | None:
        self._lifeline.setblocking(False)
        try:
            async with asyncio.timeout(_KILL_TIMEOUT_SECONDS):
                reply = await asyncio.get_running_loop().sock_recv(self._lifeline, 16)
        except OSError as error:
            reply, self.is_stuck = b"", isinstance(error, TimeoutError)
        self._writer.transport.abort()
        self._answers.close()
        self._lifeline.close()
        return int(reply) if reply else None

    async def close(self, grace: float = 0) -> None:
        """End the runner, after `grace` seconds to exit by itself, and free what it holds."""
        try:
            if grace:
                await self.retire(grace)
        finally:
            await self.kill()
            self.log.close()
            self.usage.close()
            self._notes.unlink(missing_ok=True)
            self.heartbeat.unlink(missing_ok=True)
            if self.workspace.exists():  # `Scratch.close` removes whatever resists here
                await asyncio.to_thread(disk.remove, self.workspace, ignore_errors=True)
                await asyncio.to_thread(roots.sweep, self.workspace.parent.parent)


class _ForkServer:
    def __init__(
        self, cpus: int, preload: Preload, inherited: Mapping[str, str], stdin: int | None
    ) -> None:
        environment = {"PYTHONHASHSEED": "0", **inherited}
        # Libraries fall back on OMP_NUM_THREADS, so a user who sets it has chosen for all of them.
        if "OMP_NUM_THREADS" not in environment:
            environment = dict.fromkeys(THREAD_VARIABLES, str(cpus)) | environment
        environment.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(cpus))
        environment |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1"}
        if "HIP_VISIBLE_DEVICES" in environment or has_rocm_torch():
            environment["HIP_VISIBLE_DEVICES"] = "-1"  # the runner's `set_mask` updates it later
        self.control, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                python_command(
                    "dasktrain.runner.process.fork_server", f"main({theirs.fileno()}, {preload})"
                ),
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    @property
    def is_alive(self) -> bool:
        return self.control.fileno() >= 0 and self.process.poll() is None

    def close(self) -> None:
        self.control.close()
        self.process.kill()
        self.process.wait()


class Runners:
    """Starts runners by having a fork server fork them.

    Libraries read their thread count on import, so each core count has its own fork server.
    """

    def __init__(
        self,
        scratch: Scratch,
        environment: Mapping[str, str] = os.environ,
        stdin: int | None = subprocess.DEVNULL,
    ) -> None:
        self._scratch, self._environment, self._stdin = scratch, environment, stdin
        self._fork_servers: dict[tuple[int, Preload], _ForkServer] = {}
        self._variables = Variables()
        self._starting = threading.Lock()  # a master and its own node have a thread each

    def start_fork_server(self, cpus: int, preload: Preload, variables: Variables) -> _ForkServer:
        with self._starting:
            if variables != self._variables:  # a new master may bring other variables
                self.close()
                self._variables = variables
            fork_server = self._fork_servers.get((cpus, preload))
            if fork_server is None or not fork_server.is_alive:
                if fork_server:
                    fork_server.close()
                environment = {**self._environment, **variables.env, **variables.secrets}
                fork_server = self._fork_servers[cpus, preload] = _ForkServer(
                    cpus, preload, environment, self._stdin
                )
            return fork_server

    async def start(self, setup: RunnerSetup, *, preload: Preload) -> Runner:
        # A runner with GPUs imports torch itself, so that nothing can have looked at CUDA
        # before its mask is set.
        preload = Preload.NOTHING if setup.devices else preload
        mask = Mask(setup.variables.secrets, self._environment)
        log, notes = RunnerLog(mask), self._scratch.new_path("notes")
        (lifeline, channel, answers), theirs = zip(
            *(socket.socketpair() for _ in range(3)), strict=True
        )
        descriptors = [*(end.fileno() for end in theirs), log.writing_end]
        for _ in range(2):  # if the second fork server dies too, the first `receive` raises
            fork_server = self.start_fork_server(setup.cpus, preload, setup.variables)
            try:
                socket.send_fds(fork_server.control, [b"r"], descriptors)
                break
            except ConnectionError:  # the fork server is dying, though `poll` may not show that yet
                fork_server.close()
        os.close(log.writing_end)
        for end in theirs:
            end.close()
        reader, writer = await asyncio.open_unix_connection(sock=channel)
        runner = Runner(log, reader, writer, lifeline, answers, notes)
        with contextlib.suppress(ConnectionError):
            socket.send_fds(answers, [b"i"], runner.usage.kernel.descriptors)
        # The fork server resolved relative PYTHONPATH entries against the worker's directory.
        # Add them again, relative to the project.
        paths = setup.variables.env.get("PYTHONPATH", "").split(os.pathsep)
        folders = (*(p for p in paths if p and not os.path.isabs(p)), *setup.code.import_folders)
        code = dataclasses.replace(setup.code, import_folders=folders)
        setup = dataclasses.replace(setup, code=code, notes=notes, workspace=runner.workspace)
        runner.send(dataclasses.replace(setup, heartbeat=runner.heartbeat))
        return runner

    def close(self) -> None:
        while self._fork_servers:
            self._fork_servers.popitem()[1].close()
