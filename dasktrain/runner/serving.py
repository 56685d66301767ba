"""A runner's main loop: it is set up once, and then does the worker's orders one at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import functools
import gc
import io
import os
import signal
import socket
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dasktrain import stop_signal
from dasktrain.errors import ProcessKilled, Pruned, Stopped
from dasktrain.protocol.runner_messages import (
    CheckAlgorithm,
    CheckDesc,
    CheckEnsemble,
    Ended,
    Probe,
    ProbeCards,
    RunGroup,
    RunnerSetup,
    RunTrial,
    SaveModule,
    receive,
)
from dasktrain.protocol.wire import Outcome
from dasktrain.runner import checks, linux, tracebacks
from dasktrain.runner.card_probe import probe_cards, set_mask
from dasktrain.runner.failures import failure
from dasktrain.runner.kinds import kind_of
from dasktrain.runner.leftovers import Leftovers
from dasktrain.runner.running_trial import Channel, RunningTrial, final_metrics
from dasktrain.runner.seeding import Seeder
from dasktrain.spec.work import work_of

_STOPPED = Ended(Outcome(), spent=True, killed_by=int(signal.SIGTERM))


def serve(connection: socket.socket, answers: socket.socket) -> None:
    """Returns when the worker has no more orders, or has gone."""
    sys.stdout = sys.__stdout__ = _log_stream(1, "<stdout>")  # type: ignore[misc]
    sys.stderr = sys.__stderr__ = _log_stream(2, "<stderr>")  # type: ignore[misc]
    for name in {"fsync", "fdatasync"} & vars(os).keys():
        setattr(os, name, _unless_piped(getattr(os, name)))
    faulthandler.enable()
    channel = Channel(connection, answers)
    try:
        runner = _Runner(receive(channel.orders), channel)
        while not stop_signal.has_come():
            channel.send(runner.do(receive(channel.orders)))
            stop_signal.stop_listening()
    except (EOFError, ConnectionError):
        # Python finalises no frozen object, so a file that one holds would not be flushed. But
        # going through all of torch's takes a second or two, which only such a file is worth.
        if "torch" not in sys.modules or linux.open_files_in(Path("/")):
            gc.unfreeze()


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
    def __init__(self, setup: RunnerSetup, channel: Channel) -> None:
        set_mask(setup.devices)
        setup.code.activate(setup.notes)
        self._setup = setup
        self._channel = channel
        self._seeder = Seeder()
        self._seeder.seed(0)  # so that import-time random numbers are the same in all runners
        self._cache: dict[str, Any] = {}
        self._leftovers = Leftovers(setup.code.project)
        self._pid = os.getpid()

    def do(self, order: object) -> object:
        match order:
            case RunTrial():
                return self._guarded(order, self._trial)
            case RunGroup():
                return self._guarded(order.first, self._group)
            case Probe():
                return checks.probe(order, self._setup)
            case ProbeCards():
                return probe_cards(self._setup.devices)
            case CheckDesc() | CheckAlgorithm() | CheckEnsemble():
                return checks.check(order, self._setup.code)
            case SaveModule():
                return _save_module(order)
        raise AssertionError(f"unknown order {order!r}")

    def _trial(self, job: RunTrial) -> Ended:
        attempt = RunningTrial(job, self._setup, self._channel, self._cache)
        outcome = self._call(attempt, job.assignment.evaluates)
        self._exit_if_forked(0)
        outcome = dataclasses.replace(outcome, weights=attempt.saved_model())
        return Ended(outcome, spent=False, was_cut_short=attempt.was_cut_short)

    def _group(self, first: RunTrial) -> Ended:
        from dasktrain.runner.fused_group import FusedGroup  # which imports torch

        group = FusedGroup(self._setup, self._channel, self._cache)
        with self._leftovers.watching():
            group.run(first)
        self._exit_if_forked(0)
        return Ended(Outcome(), spent=group.has_seen_a_failure)

    def _guarded(self, job: RunTrial, run: Callable[[RunTrial], Ended]) -> Ended:
        """Run the user's code, and see what has become of this process."""
        os.chdir(self._setup.code.project)
        try:
            ended = run(job)
            _flush()
        except ProcessKilled as killed:
            return Ended(Outcome(), spent=True, killed_by=killed.signal_number)
        except BaseException as error:
            code = error.code if isinstance(error, SystemExit) else 1
            self._exit_if_forked(code if isinstance(code, int) else int(code is not None))
            if isinstance(error, Stopped):
                return _STOPPED
            if stop_signal.has_come():  # the same signal may have ended a process that it needs
                _log(f"while it was being stopped, the trial raised: {tracebacks.describe(error)}")
                return _STOPPED
            _flush()
            return failure(error, job, self._setup)
        try:
            left = self._leftovers.find(job.folder)
        except Exception as error:  # the trial's objects can be of any kind, and it has succeeded
            left = f"something that cannot be examined ({error!r:.200})"
        if left:
            _log(f"the trial left {left} behind, so its process now exits, as with fresh_process")
        is_spent = (
            ended.spent
            or bool(left)
            or stop_signal.has_come()
            or bool(self._setup.devices and not _free_gpu_memory())
        )
        return dataclasses.replace(ended, spent=is_spent)

    def _exit_if_forked(self, status: int) -> None:
        """A process that the trial has forked must not go on as a second runner."""
        if os.getpid() != self._pid:
            os._exit(status)

    def _call(self, attempt: RunningTrial, evaluates: bool) -> Outcome:
        work = work_of(attempt.desc)
        function = kind_of(work).entry(work, evaluates=evaluates)
        self._seeder.seed(attempt.seed)
        try:
            with self._leftovers.watching():
                result = function(attempt)
            if attempt.has_seen_stop:
                raise Stopped
        except Pruned:
            result, attempt.was_cut_short = None, True
        finally:
            if os.getpid() == self._pid:
                attempt.end()
        if isinstance(result, Outcome):
            return result
        return Outcome(performance=final_metrics(result, attempt.objectives))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        # The trial may have put anything there, such as a copy to a file that it has closed.
        with contextlib.suppress(AttributeError, ValueError, OSError):
            stream.flush()


def _log(line: str) -> None:
    """Add a line to the trial's log, whatever the trial has done to `sys.stdout`."""
    with contextlib.suppress(OSError):  # it has closed the descriptor too
        os.write(2, f"dasktrain: {line}\n".encode(errors="backslashreplace"))


def _free_gpu_memory() -> bool:
    """Returns whether the cards are still of use. A kernel's error may show only now."""
    torch = sys.modules.get("torch")
    try:
        if torch is not None and torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # the search for leftovers has collected the garbage
    except RuntimeError as error:
        _log(f"its GPU reported an error after the trial, so its process now exits: {error}")
        return False
    return True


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
