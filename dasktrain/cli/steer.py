"""The implementation of `dasktrain stop` and `set`, which send requests to a run's master."""

from __future__ import annotations

import time
from pathlib import Path

from dasktrain.cli.terminal import write_line
from dasktrain.errors import InputError, RunFailed
from dasktrain.nodes.options import take_hosts
from dasktrain.results.run import describe
from dasktrain.spec.checks.credentials import refuse_credential_in
from dasktrain.store.layout import RunFolder
from dasktrain.store.lock import Holder, live_master
from dasktrain.store.reading import RunReader
from dasktrain.store.requests import Answer, Request, RequestFile, mark_stopped

_TIMEOUT_SECONDS = 30
_POLL_SECONDS = 0.05


def stop_run(path: Path) -> None:
    folder = RunFolder.find(path)
    has_crashed = not live_master(folder) and describe(RunReader(folder)).has_crashed
    try:
        if has_crashed or live_master(folder):
            mark_stopped(folder)
    except OSError as error:
        if has_crashed:  # a live master leaves the mark too
            raise RunFailed(f"{folder.stop_mark} cannot be written: {error.strerror}") from None
    holder = live_master(folder)  # after the mark, which a `resume --crashed` may have missed
    if holder is None:
        crashed = "had crashed, so there is nothing to stop; it now stays stopped"
        how = crashed if has_crashed else "has no master; there is nothing to stop"
        write_line(f"{folder.root} {how}")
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
    """Send a request to the run's master, or apply it directly if no master is running."""
    folder = RunFolder.find(path)
    for argument in request.arguments:  # requests are stored in the run folder
        if not argument.startswith("track"):
            refuse_credential_in(request.action, argument)
    if request.action == "set":
        take_hosts(request.arguments)  # refuses a host with a password
    while holder := live_master(folder):
        if answer := _ask(folder, holder, request, advice="try again"):
            if answer.is_refusal:
                raise InputError(answer.text)
            write_line(answer.text)
            return
    from dasktrain.master.steering import steer_stopped_run

    write_line(steer_stopped_run(folder, request))
    write_line(f"The run is not running, so changes take effect at `dasktrain resume {path}`")


def _is_alive(folder: RunFolder, holder: Holder) -> bool:
    now = live_master(folder)
    return now is not None and (now.host, now.pid) == (holder.host, holder.pid)


def _ask(folder: RunFolder, holder: Holder, request: Request, *, advice: str) -> Answer | None:
    """Send a request and wait for the answer. Returns `None` if the master exits first."""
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
