"""The `stop` and `set` commands."""

from __future__ import annotations

import time
from pathlib import Path

from dasktrain.cli.terminal import write_line
from dasktrain.errors import InputError, RunFailed
from dasktrain.spec.checks.credentials import refuse_credential_in
from dasktrain.store.layout import RunFolder
from dasktrain.store.lock import Holder, live_master
from dasktrain.store.requests import Answer, Request, RequestFile

_TIMEOUT_SECONDS = 30
_POLL_SECONDS = 0.05


def stop_run(path: Path) -> None:
    folder = RunFolder.find(path)
    holder = live_master(folder)
    if holder is None:
        write_line(f"{folder.root} has no master; there is nothing to stop")
        return
    answer = _ask(folder, holder, Request("stop"), advice="send it SIGTERM")
    deadline = time.monotonic() + _TIMEOUT_SECONDS + (answer.seconds if answer else 0)
    while _is_alive(folder, holder):
        if time.monotonic() > deadline:
            write_line(f"Its trials are stopped. The master ({holder}) is still closing")
            return
        time.sleep(_POLL_SECONDS)
    write_line(f"Stopped. `dasktrain resume {path}` continues")


def steer(path: Path, request: Request) -> None:
    """Have the run's master do the request, or do it here if there is none."""
    folder = RunFolder.find(path)
    for argument in request.arguments:  # a request is a file in the run folder
        if not argument.startswith("track"):
            refuse_credential_in(request.action, argument)
    while holder := live_master(folder):
        if answer := _ask(folder, holder, request, advice="try again"):
            if answer.is_refusal:
                raise InputError(answer.text)
            write_line(answer.text)
            return
    from dasktrain.launch.masterless import steer_stopped_run

    write_line(steer_stopped_run(folder, request))
    write_line(f"The run has no master; this holds for the next, as of `dasktrain resume {path}`")


def _is_alive(folder: RunFolder, holder: Holder) -> bool:
    now = live_master(folder)
    return now is not None and (now.host, now.pid) == (holder.host, holder.pid)


def _ask(folder: RunFolder, holder: Holder, request: Request, *, advice: str) -> Answer | None:
    """The master's answer, or `None` if it has ended without one."""
    try:
        letter = RequestFile.send(folder, holder, request)
    except OSError as error:
        problem = f"{folder.requests} cannot be written: {error.strerror}"
        raise RunFailed(f"{problem}, so the master ({holder}) was not asked; {advice}") from None
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    try:
        while _is_alive(folder, holder) and letter.answer() is None:
            if time.monotonic() > deadline:
                raise RunFailed(f"the master ({holder}) does not answer; {advice}")
            time.sleep(_POLL_SECONDS)
        return letter.answer()
    finally:
        letter.discard()
