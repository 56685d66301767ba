"""A runner's main loop: it is set up once, and then serves the worker's requests in turn."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import io
import os
import socket
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from dasktrain import heartbeat
from dasktrain.isolation.links import LinkSandbox
from dasktrain.isolation.overlay import OverlaySandbox
from dasktrain.isolation.patches import debugger, loopback
from dasktrain.isolation.patches.guard import Guard
from dasktrain.isolation.patches.patching import wrap
from dasktrain.isolation.read_watch import ReadWatch
from dasktrain.isolation.sandbox import Sandbox
from dasktrain.protocol.runner_messages import (
    CheckAlgorithm,
    CheckDesc,
    CheckEnsemble,
    FindHeldOut,
    Probe,
    ProbeGpus,
    RunnerSetup,
    RunTrial,
    SaveModule,
)
from dasktrain.ranks import hide_task_variables
from dasktrain.runner import checks, forking, tracebacks
from dasktrain.runner.channel import WorkerChannel
from dasktrain.runner.process.trial_processes import TrialProcesses


def serve(connection: socket.socket, answers: socket.socket) -> NoReturn:
    """Serve requests, and exit when the worker has no more or has gone."""
    sys.stdout = sys.__stdout__ = _log_stream(1, "<stdout>")  # type: ignore[misc]
    sys.stderr = sys.__stderr__ = _log_stream(2, "<stderr>")  # type: ignore[misc]
    for name in ("fsync", "fdatasync"):
        wrap(os, name, _unless_piped)
    faulthandler.enable()
    channel = WorkerChannel(connection, answers)
    _, inotify, _, _ = socket.recv_fds(answers, 1, 1)
    with contextlib.suppress(EOFError, ConnectionError):
        processes = _set_up(channel.receive(), channel, inotify)
        with contextlib.closing(processes):
            while True:
                channel.send(_answer(channel.receive(), processes))
    forking.exit_as_a_script(lambda: None)


def _log_stream(descriptor: int, name: str) -> io.TextIOWrapper:
    """A text stream to the log that is unbuffered, and UTF-8 whatever the node's locale."""
    file = io.FileIO(descriptor, "w", closefd=False)
    file.name = name
    stream = io.TextIOWrapper(file, "utf-8", "backslashreplace", write_through=True)
    vars(stream)["mode"] = "w"
    return stream


def _unless_piped(sync: Callable[[Any], None], file: Any) -> None:
    """Call `sync` (`os.fsync`) except on a pipe: loggers sync their stream, and the log is one."""
    if not stat.S_ISFIFO(os.fstat(file if isinstance(file, int) else file.fileno()).st_mode):
        sync(file)


def _set_up(setup: RunnerSetup, channel: WorkerChannel, inotify: list[int]) -> TrialProcesses:
    """Set up the GPUs, sandbox and imports. `inotify` is empty, or a descriptor to watch reads."""
    checks.set_mask(setup.devices)
    hide_task_variables(but=setup.variables.env)
    assert setup.workspace is not None and setup.notes is not None
    heartbeat.start(str(setup.heartbeat))
    top = setup.mirror or Path("/")
    try:
        sandbox: Sandbox = OverlaySandbox(setup.code, top, setup.workspace)
    except OSError:
        sandbox = LinkSandbox(setup.code, top, setup.workspace)
    code = dataclasses.replace(setup.code, sandbox=sandbox.folder)
    guard = Guard(code.activate(), str(setup.notes))
    guard.install()
    guard.pass_on()
    loopback.install()
    debugger.lend_terminal()
    watch = ReadWatch(inotify[0], sandbox.folder, sandbox.shared, setup.notes) if inotify else None
    return TrialProcesses(dataclasses.replace(setup, code=code), channel, sandbox, watch)


def _answer(request: object, processes: TrialProcesses) -> object:
    match request:
        case RunTrial():
            return processes.do(request)
        case Probe():
            problems = (processes.do(Probe((desc,))) for desc in request.descs)
            return next(filter(None, problems), None)
        case ProbeGpus():
            return checks.probe_gpus(processes.setup.devices)
        case CheckDesc() | CheckAlgorithm() | CheckEnsemble():
            return checks.check(request, processes.setup.code)
        case SaveModule():
            return _save_module(request)
        case FindHeldOut():
            return _find_held_out(request, processes.setup.code.project)
    raise AssertionError(f"unknown request {request!r}")


def _find_held_out(request: FindHeldOut, project: Path) -> dict[str, list[Any]] | str:
    from dasktrain.training.loading.loading import held_out_rows

    try:
        return held_out_rows(request.desc, request.about, lambda p: project / Path(p).expanduser())
    except Exception as error:
        return tracebacks.describe(error)


def _save_module(request: SaveModule) -> str | None:
    import cloudpickle
    import torch

    from dasktrain.training.building import load_model

    try:
        model = load_model(request.desc, request.weights, request.folder)
        with request.target.open("wb") as file:
            torch.save(model, file, pickle_module=cloudpickle)
    except Exception as error:
        return tracebacks.describe(error)
    return None
