"""The fork server, which forks runners, and the supervisor, which is each runner's parent.

A supervisor runs no user code, so nothing can keep it from cleaning up. When its runner ends, or
the worker hangs up or dies, the supervisor kills everything that the runner started, and only then
reports the runner's exit status.
"""

from __future__ import annotations

import contextlib
import fcntl
import gc
import os
import select
import signal
import socket
import sys
from typing import NoReturn

from dasktrain.protocol.slot_messages import Preload
from dasktrain.runner import forking, linux
from dasktrain.runner.process.serving import serve


def main(control_descriptor: int, preload: int) -> NoReturn:
    linux.die_with_parent()
    # A batch scheduler signals all of a job's processes at once; only the worker should react.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _preload(Preload(preload))
    gc.freeze()  # or each runner's first garbage collection would copy the shared memory pages
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control = socket.socket(fileno=control_descriptor)
    while True:
        request, descriptors, _, _ = socket.recv_fds(control, 1, 4)
        if not request:
            os._exit(0)
        if os.fork() == 0:
            control.close()
            forking.exit_after(_run_supervisor, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _preload(what: Preload) -> None:
    gc.disable()
    # An import error is ignored here: the runner gets it again, and can report it.
    with contextlib.suppress(Exception):
        if what >= Preload.TORCH:
            import torch
        if what >= Preload.TRAINER:
            import torch._dynamo  # noqa: F401  (or the first optimizer would import it)

            import dasktrain.runner.kinds.trainer  # noqa: F401
    gc.enable()


def _run_supervisor(lifeline: int, channel: int, answers: int, log: int) -> None:
    """The supervisor's main function.

    `lifeline` is a socket to the worker. The worker shuts it down to have the runner killed, and
    reads the runner's exit code from it.
    """
    for standard in (1, 2):
        os.dup2(log, standard)
    os.close(log)
    linux.adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    tether, supervisor_end = os.pipe()
    runner = os.fork()
    if runner == 0:
        os.close(lifeline)
        os.close(supervisor_end)
        forking.exit_after(_become_runner, tether, channel, answers)
    for descriptor in (tether, channel, answers):
        os.close(descriptor)
    _await_end(runner, lifeline)
    status = _kill_all(runner)
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # the worker may be dead
        os.write(lifeline, str(os.waitstatus_to_exitcode(status)).encode())


def _await_end(runner: int, lifeline: int) -> None:
    wakeup_read, wakeup_write = os.pipe()
    os.set_blocking(wakeup_write, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakeup_write)
    # The runner is left unreaped, so that its pid cannot go to another process yet.
    while os.waitid(os.P_PID, runner, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
        if lifeline in select.select([lifeline, wakeup_read], [], [])[0]:
            return
        os.read(wakeup_read, 4096)


def _kill_all(runner: int) -> int:
    os.kill(runner, signal.SIGKILL)
    # The runner may not have made its process group yet, or may have left it.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(runner, signal.SIGKILL)
    status = os.waitpid(runner, 0)[1]
    linux.kill_children()  # descendants that left the group are adopted by the supervisor
    return status


def _become_runner(tether: int, channel: int, answers: int) -> None:
    # A process group, not a session: with a session each, many runners could starve the worker of
    # CPU.
    os.setpgid(0, 0)
    linux.adopt_orphans()
    if sys.platform == "linux":
        # If the supervisor is killed, its end of the `tether` pipe closes, and the kernel then
        # sends SIGKILL to this whole process group.
        fcntl.fcntl(tether, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(tether, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(tether, fcntl.F_SETFL, os.O_ASYNC)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for descriptor in (channel, answers):
        os.set_inheritable(descriptor, False)
    serve(socket.socket(fileno=channel), socket.socket(fileno=answers))
