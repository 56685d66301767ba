"""The implementation of `dasktrain resume --crashed`, which restarts a user's detached runs."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import socket
import sys
from datetime import datetime

from dasktrain.cli import detached
from dasktrain.cli.terminal import write_line
from dasktrain.errors import DasktrainError, InputError
from dasktrain.store import registry
from dasktrain.store.lock import live_master
from dasktrain.store.reading import RunReader
from dasktrain.threads import in_daemon_thread
from dasktrain.views.plans import count
from dasktrain.views.records import Describer


def resume_crashed() -> None:
    """Resume the runs side by side, so that one on a hung disk delays no other."""

    async def resume_all() -> list[bool | None]:
        works = (functools.partial(_try, entry) for entry in registry.entries() if entry.startup)
        return await asyncio.gather(*map(in_daemon_thread, works))

    outcomes = asyncio.run(resume_all())
    if failed := outcomes.count(False):
        raise DasktrainError(f"{count(failed, 'run')} could not be resumed")
    if True not in outcomes:
        write_line("No detached run has crashed")


def _try(entry: registry.Entry) -> bool | None:
    """Whether the run was resumed, or `None` if there was no need."""
    try:
        return _resume(entry)
    except Exception as error:  # whatever is wrong with one run, the others go on
        write_line(f"{entry.root} was not resumed: {error}", sys.stderr)
        return False


def _resume(entry: registry.Entry) -> bool | None:
    folder, startup = entry.folder, entry.startup
    assert startup is not None
    if registry.forget_if_gone(entry):
        return None
    if not folder.reports.exists():
        write_line(f"{entry.root} is not there. If it is gone for good, remove {entry.file}")
        return None
    if not _is_due(entry):
        return None
    if folder.root.stat().st_uid != entry.owner:
        raise InputError("the folder now belongs to another user")
    said: list[str] = []
    try:
        status, problem = detached.start(
            {"out": entry.root, "redo": None, "if_crashed": True},
            said.append,
            startup.python,
            env=startup.environment(),
            cwd=startup.cwd if os.path.isdir(startup.cwd) else "/",
            umask=startup.umask,
        )
    except OSError as error:
        status, problem = 1, f"{error.filename}, which ran it, cannot be started: {error.strerror}"
    if status == 0:
        write_line("\n".join(said))
        return True
    if not _is_due(entry):  # another command has resumed or stopped it meanwhile
        return None
    stamp = datetime.now().astimezone().isoformat(timespec="seconds")
    with contextlib.suppress(OSError), folder.master_log.open("a") as log:  # cron's mail is rare
        log.write(f"{stamp} `resume --crashed` could not resume the run: {problem}\n")
    raise DasktrainError(problem)


def _is_due(entry: registry.Entry) -> bool:
    """Whether the run has crashed, under a master that was detached on this machine."""
    if live_master(entry.folder):
        return False
    run = RunReader(entry.folder).read()
    is_ours = run.master and run.master.detached and run.master.host == socket.gethostname()
    return bool(is_ours) and Describer(entry.folder, run, alive=False).has_crashed
