"""A command's process, with all that it starts."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import psutil

from dasktrain.errors import TrialError
from dasktrain.runner import linux

_BESIDE_DASKTRAIN = {
    "python": [sys.executable],
    "python3": [sys.executable],
    "torchrun": [sys.executable, "-P", "-m", "torch.distributed.run"],
}


def search_path() -> str:
    """This Python's folder comes first, so that a shell script finds the same `python`."""
    return os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])


def missing_program(program: str, *folders: Path) -> str | None:
    """Why `program` cannot be started, if it cannot. A relative path starts at any of `folders`."""
    if "/" in program:
        if any((folder / program).is_file() for folder in folders):
            return None
        return f'there is no program "{program}"; a relative path starts at {folders[-1]}'
    if program in _BESIDE_DASKTRAIN or shutil.which(program, path=search_path()):
        return None
    advice = "install it, or correct its name"
    if (folders[-1] / program).is_file():
        advice = f'write "python {program}"' if program.endswith(".py") else f'write "./{program}"'
    return f'there is no program "{program}" in any of {search_path()}; {advice}'


class Process:
    """It stays in the runner's process group, which the kernel kills if even the keeper dies."""

    def __init__(
        self, words: Sequence[str], folder: Path, variables: Mapping[str, str], output: Path
    ) -> None:
        with output.open("wb") as pipe:
            try:
                self._process = subprocess.Popen(
                    [*_BESIDE_DASKTRAIN.get(words[0], words[:1]), *words[1:]],
                    cwd=folder,
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    stdout=pipe,
                    stderr=pipe,
                )
            except OSError as error:
                problem = missing_program(words[0], folder) or (
                    f'"{words[0]}" cannot be started: {error.strerror}. A script needs a first '
                    "line such as #!/bin/sh, or its interpreter as the first word"
                )
                raise TrialError(problem) from None
        self._exit = linux.exit_descriptors(self._process.pid)

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def wait_for(self, descriptors: Iterable[int], seconds: float) -> None:
        """Wait until there is something to read, or the process has just ended."""
        waiter = select.poll()
        for descriptor in (*descriptors, *(self._exit if self.status is None else ())):
            waiter.register(descriptor, select.POLLIN)
        waiter.poll(1000 * seconds)

    def descendants(self) -> list[psutil.Process]:
        """The runner adopts orphans, so these are all that the command has started."""
        if self.status is not None and not linux.reap_children():
            return []
        return psutil.Process().children(recursive=True)

    def signal_all(self, number: signal.Signals) -> None:
        for process in self.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def ask_to_end(self) -> None:
        """Send SIGTERM to each of its programs, but not to the processes that those have forked.

        A script whose loader workers are ended fails before it can save.
        """
        programs = []
        for process in self.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                parent = process.parent()
                if parent is None or parent.cmdline() != process.cmdline():
                    programs.append(process)
        for process in programs:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()

    def close(self) -> None:
        while self.descendants():
            self.signal_all(signal.SIGKILL)
            self.wait_for((), 0.01)
        for descriptor in self._exit:
            os.close(descriptor)
