"""Telling a command's ranks from its launchers and helpers, to stop them and to explain an exit."""

from __future__ import annotations

import contextlib
import os
import re
import signal
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from dasktrain.scripts.hooks import launchers as hooks
from dasktrain.spec.work import CommandWork

_TORCHRUN_FAILURE = re.compile(r"api\.py:\d+\] failed \(exitcode: (-?\d+)\)")
_MULTIPROCESSING = re.compile(r"from multiprocessing\.\w+ import ")
"""The start of the `python -c` code with which `multiprocessing` spawns a process."""


def rank_status_in(line: str) -> int | None:
    """The exit status of the failed rank, if `line` is where torchrun gives up."""
    failure = _TORCHRUN_FAILURE.search(line)
    return int(failure[1]) if failure else None


def killing_signal(status: int, work: CommandWork, rank_status: int | None) -> int | None:
    """The signal that killed the command, or killed a rank that the command launched.

    `status` is `Process.status`, and `rank_status` is from `rank_status_in`.
    """
    if status > 0 and rank_status is not None:
        status = rank_status
    if work.uses_a_shell and status - 128 in list(signal.Signals):
        return status - 128
    programs = map(os.path.basename, work.words("run"))
    if "deepspeed" in programs and 256 - status in list(signal.Signals)[1:]:  # 255 is exit(-1)
        return 256 - status
    return -status if status < 0 else None


class Ranks:
    """What the hooks in a command's Python processes have noted of its ranks and launchers."""

    def __init__(self, notes: Path) -> None:
        notes.write_bytes(b"")
        self._notes = str(notes)
        self.variables = {hooks.NOTES: self._notes}

    def status_behind(self, status: int, orphans: Iterable[tuple[int, int]]) -> int:
        """The command's exit status, or that of its failed rank if a signal hides the cause.

        `orphans` has the ids and statuses of processes that their parents never waited for.
        """
        ranks, sent = dict(self._read(hooks.RANK)), set(self._read(hooks.SENT))
        ends = (*self._read(hooks.FAILED), *orphans)
        failures = [end for pid, end in ends if end and pid in ranks and (pid, -end) not in sent]
        if not status or not failures:
            return status
        # The other ranks fail soon after a kill, and may be noticed first.
        cause = -signal.SIGKILL.value if -signal.SIGKILL in failures else failures[0]
        # Lightning answers a rank's exception by killing itself.
        return cause if cause < 0 or status == -signal.SIGKILL else status

    def stop(self) -> None:
        """Send SIGTERM to the ranks and scripts below this process, but to nothing that they need.

        A launcher would pass the signal on, and kill its ranks after a time of its own. A script
        whose loader workers or `tee` are ended fails before it can save.
        """
        ranks = set(dict(self._read(hooks.RANK)))
        launchers = {pid for pid, is_one in dict(self._read(hooks.LAUNCHER)).items() if is_one}
        chosen = list(_to_stop(psutil.Process(), ranks, launchers, is_handled=False))
        with contextlib.suppress(OSError):  # the disk is full
            for process in (psutil.Process(), *chosen):
                hooks.add_note(self._notes, hooks.STOPPED, process.pid)
        for process in chosen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()

    def _read(self, kind: str) -> list[tuple[int, int]]:
        return hooks.read_notes(self._notes, kind)


def _to_stop(
    parent: psutil.Process, ranks: set[int], launchers: set[int], *, is_handled: bool
) -> Iterator[psutil.Process]:
    """The processes to send SIGTERM, parents first. `is_handled`: an ancestor has a handler."""
    for process in parent.children():
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied, FileNotFoundError):
            if process.pid in launchers and process.children():
                yield from _to_stop(process, ranks, launchers, is_handled=False)
                continue
            is_python = os.path.basename(process.exe()).startswith(("python", "pypy"))
            listens = _catches_sigterm(process)
            if process.pid not in ranks and is_python and _is_a_worker(process, parent):
                is_chosen = False
            elif is_handled:
                is_chosen = is_python and listens
            else:
                is_chosen = is_python or listens or not _reads_a_pipe(process)
            if is_chosen:
                yield process
            is_handled_below = is_handled or (is_chosen and is_python and listens)
            yield from _to_stop(process, ranks, launchers, is_handled=is_handled_below)


def _is_a_worker(process: psutil.Process, parent: psutil.Process) -> bool:
    """Whether a fork or `multiprocessing` has made the process, as for a loader or a pool."""
    words = process.cmdline()
    return words == parent.cmdline() or any(map(_MULTIPROCESSING.match, words))


def _catches_sigterm(process: psutil.Process) -> bool:
    with contextlib.suppress(OSError):  # the process has ended, or this is not Linux
        status = Path(f"/proc/{process.pid}/status").read_bytes()
        if caught := re.search(rb"^SigCgt:\s*(\w+)", status, re.MULTILINE):
            return bool(int(caught[1], 16) >> (signal.SIGTERM - 1) & 1)
    return False


def _reads_a_pipe(process: psutil.Process) -> bool:
    """Whether a process is a later stage of a shell pipeline, which ends after the script."""
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{process.pid}/fd/0").startswith("pipe:")
    return False
