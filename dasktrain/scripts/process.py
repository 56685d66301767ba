"""A command's process, with all that it starts."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from dasktrain.errors import TrialError
from dasktrain.ranks import interface_variables, rank_variables, with_a_port
from dasktrain.runner import linux
from dasktrain.runner.running_trial import RunningTrial
from dasktrain.scripts.hooks import installing, launchers
from dasktrain.scripts.launchers import Ranks
from dasktrain.spec.work import CommandWork

HOOKS = "scripts.hooks.installing"
"""The module that `sitecustomize.py` installs in each Python process of a command."""
_BESIDE_DASKTRAIN = {
    "python": [sys.executable],
    "python3": [sys.executable],
    "torchrun": [sys.executable, "-P", "-m", "torch.distributed.run"],
}


def _search_path() -> str:
    """`PATH` with this Python's folder first, so that a shell script finds the same `python`."""
    return os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])


def variables_for(
    work: CommandWork, trial: RunningTrial, folder: Path, other_ranks: Path
) -> dict[str, str]:
    gang = with_a_port(trial.gang)
    processes = trial.job.assignment.processes or max(1, trial.gpus)
    imports = [str(folder / name) for name in trial.code.import_folders]
    variables = {
        **os.environ,
        "PATH": _search_path(),
        "PWD": str(folder),
        "PYTHONPATH": os.pathsep.join(_startup_first(imports)),
        "DASKTRAIN_HOOKS": HOOKS,
        installing.OTHER_RANKS: str(other_ranks),
        launchers.GPUS: os.environ.get("CUDA_VISIBLE_DEVICES", ""),
        # Defaults for torchrun, in the static form, since its dynamic rendezvous uses host names.
        "PET_NNODES": str(gang.nodes),
        "PET_NODE_RANK": str(gang.node_rank),
        "PET_NPROC_PER_NODE": str(processes),
        "PET_MASTER_ADDR": gang.address,
        "PET_MASTER_PORT": str(gang.port),
        "PET_MAX_RESTARTS": "0",
        **interface_variables(gang),
    }
    if gang.nodes == 1:  # `torchrun --standalone` would listen on the host's name
        variables["PET_LOCAL_ADDR"] = gang.address
    if work.uses_torchrun and variables.get("OMP_NUM_THREADS") == str(trial.cpus):
        variables["OMP_NUM_THREADS"] = str(max(1, trial.cpus // processes))
    elif gang.nodes > 1 and not work.uses_torchrun:
        variables |= rank_variables(gang, 1, 0) | {launchers.RANK_IS_THE_NODES: "1"}
    return variables


def _startup_first(imports: list[str]) -> list[str]:
    """`PYTHONPATH` with dasktrain's `sitecustomize` still ahead of any that the project has."""
    first, *rest = os.environ["PYTHONPATH"].split(os.pathsep)
    return [first, *imports, *rest]


def missing_program(program: str, *folders: Path) -> str | None:
    """Why `program` cannot be started, if it cannot. A relative path starts at any of `folders`."""
    if "/" in program:
        if any((folder / program).is_file() for folder in folders):
            return None
        return f'there is no program "{program}"; a relative path starts at {folders[-1]}'
    if program in _BESIDE_DASKTRAIN or shutil.which(program, path=_search_path()):
        return None
    advice = "install it, or correct its name"
    if (folders[-1] / program).is_file():
        advice = f'write "python {program}"' if program.endswith(".py") else f'write "./{program}"'
    return f'there is no program "{program}" in any of {_search_path()}; {advice}'


class Process:
    """A command's process. It stays in the runner's process group, so it dies with the runner."""

    def __init__(
        self, words: Sequence[str], folder: Path, variables: Mapping[str, str], output: Path
    ) -> None:
        self._ranks = Ranks(output.with_name("rank-notes"))
        self._status: int | None = None
        self._polling = threading.Lock()
        with output.open("wb") as pipe:
            try:
                self._process = subprocess.Popen(
                    [*_BESIDE_DASKTRAIN.get(words[0], words[:1]), *words[1:]],
                    cwd=folder,
                    env={**variables, **self._ranks.variables},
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
        """The exit status, if any. It is negative if a signal killed the command or a rank."""
        with self._polling:
            if self._status is None and (status := self._process.poll()) is not None:
                self._status = self._ranks.status_behind(status, list(_ended_orphans()))
            return self._status

    def wait_for(self, descriptors: Iterable[int], seconds: float) -> None:
        """Wait until there is something to read, or the process has just ended."""
        waiter = select.poll()
        for descriptor in (*descriptors, *(self._exit if self.status is None else ())):
            waiter.register(descriptor, select.POLLIN)
        waiter.poll(1000 * seconds)

    def descendants(self) -> list[psutil.Process]:
        """All live processes of the command, including orphans, which the runner adopts."""
        if self.status is not None and not linux.reap_children():
            return []
        return psutil.Process().children(recursive=True)

    def signal_all(self, number: signal.Signals) -> None:
        for process in self.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def ask_to_end(self) -> None:
        """Send SIGTERM to the script, or to its ranks if it has a launcher."""
        self._ranks.stop()

    def close(self) -> None:
        while self.descendants():
            self.signal_all(signal.SIGKILL)
            self.wait_for((), 0.01)
        for descriptor in self._exit:
            os.close(descriptor)


def _ended_orphans() -> Iterator[tuple[int, int]]:
    """Collect the adopted processes that have ended, and yield the id and status of each."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])
