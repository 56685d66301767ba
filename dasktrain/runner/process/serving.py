"""A runner's main loop: it is set up once, and then does the worker's orders one at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import functools
import io
import os
import socket
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from dasktrain.isolation.links import LinkSandbox
from dasktrain.isolation.overlay import OverlaySandbox
from dasktrain.isolation.patches import loopback
from dasktrain.isolation.patches.guard import Guard
from dasktrain.isolation.read_watch import ReadWatch
from dasktrain.isolation.sandbox import Sandbox
from dasktrain.protocol.runner_messages import (
    CheckAlgorithm,
    CheckDesc,
    CheckEnsemble,
    Probe,
    ProbeGpus,
    RunnerSetup,
    RunTrial,
    SaveModule,
)
from dasktrain.ranks import hide_task_variables
from dasktrain.runner import checks, forking, tracebacks
from dasktrain.runner.channel import WorkerChannel
from dasktrain.runner.process.gpu_probe import probe_gpus, set_mask
from dasktrain.runner.process.trial_processes import TrialProcesses


def serve(connection: socket.socket, answers: socket.socket) -> NoReturn:
    """Exits when the worker has no more orders, or has gone."""
    sys.stdout = sys.__stdout__ = _log_stream(1, "<stdout>")  # type: ignore[misc]
    sys.stderr = sys.__stderr__ = _log_stream(2, "<stderr>")  # type: ignore[misc]
    for name in {"fsync", "fdatasync"} & vars(os).keys():
        setattr(os, name, _unless_piped(getattr(os, name)))
    faulthandler.enable()
    channel = WorkerChannel(connection, answers)
    _, inotify, _, _ = socket.recv_fds(answers, 1, 1)
    with contextlib.suppress(EOFError, ConnectionError):
        runner = _Runner(channel.receive(), channel, inotify)
        with contextlib.closing(runner):
            while True:
                channel.send(runner.do(channel.receive()))
    forking.exit_as_a_script(lambda: None)


def _log_stream(descriptor: int, name: str) -> io.TextIOWrapper:
    """Unbuffered, and UTF-8 whatever the node's locale."""
    file = io.FileIO(descriptor, "w", closefd=False)
    file.name = name
    stream = io.TextIOWrapper(file, "utf-8", "backslashreplace", write_through=True)
    vars(stream)["mode"] = "w"
    return stream


def _unless_piped(sync: Callable[[Any], None]) -> Callable[[Any], None]:
    """Loggers sync their stream, as they may when it goes to a file. The log is a pipe."""

    @functools.wraps(sync)
    def sync_file(file: Any) -> None:
        if not stat.S_ISFIFO(os.fstat(file if isinstance(file, int) else file.fileno()).st_mode):
            sync(file)

    return sync_file


class _Runner:
    def __init__(self, setup: RunnerSetup, channel: WorkerChannel, inotify: list[int]) -> None:
        """`inotify` is empty if the worker could get no instance."""
        set_mask(setup.devices)
        hide_task_variables(but=setup.variables.env)
        sandbox = _view_for(setup)
        self._setup = dataclasses.replace(
            setup, code=dataclasses.replace(setup.code, sandbox=sandbox.folder)
        )
        imports = self._setup.code.activate()
        if setup.notes:
            guard = Guard(imports, str(setup.notes))
            guard.install()
            guard.pass_on()
            loopback.install()
        watch = None
        if inotify and setup.notes:
            watch = ReadWatch(inotify[0], sandbox.folder, sandbox.shared, setup.notes)
        self._processes = TrialProcesses(self._setup, channel, sandbox, watch)

    def do(self, order: object) -> object:
        match order:
            case RunTrial():
                return self._processes.do(order)
            case Probe():
                problems = (self._processes.do(Probe((desc,))) for desc in order.descs)
                return next(filter(None, problems), None)
            case ProbeGpus():
                return probe_gpus(self._setup.devices)
            case CheckDesc() | CheckAlgorithm() | CheckEnsemble():
                return checks.check(order, self._setup.code)
            case SaveModule():
                return _save_module(order)
        raise AssertionError(f"unknown order {order!r}")

    def close(self) -> None:
        self._processes.close()


def _view_for(setup: RunnerSetup) -> Sandbox:
    assert setup.workspace is not None
    top = setup.mirror or Path("/")
    try:
        return OverlaySandbox(setup.code, top, setup.workspace)
    except OSError:
        return LinkSandbox(setup.code, top, setup.workspace)


def _save_module(order: SaveModule) -> str | None:
    import cloudpickle
    import torch

    from dasktrain.training.saved import load_model

    try:
        model = load_model(order.desc, order.weights, order.folder)
        with order.target.open("wb") as file:
            torch.save(model, file, pickle_module=cloudpickle)
    except Exception as error:
        return tracebacks.describe(error)
    return None
