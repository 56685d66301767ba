"""A command's processes: starting them, stopping its ranks, and explaining how they ended."""

from __future__ import annotations

import contextlib
import os
import re
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from dasktrain.errors import TrialError
from dasktrain.isolation.patches import debugger
from dasktrain.ranks import interface_variables, rank_variables, with_a_port
from dasktrain.runner import linux
from dasktrain.runner.running_trial import RunningTrial
from dasktrain.scripts.forks.imports import preloading
from dasktrain.scripts.forks.template import Fork, Template, start_template
from dasktrain.scripts.hooks import launchers
from dasktrain.spec.work import CommandWork

HOOKS = "scripts.hooks.installing"
"""The module that `sitecustomize.py` installs in each Python process of a command."""
_BESIDE_DASKTRAIN = {
    "python": [sys.executable],
    "python3": [sys.executable],
    "torchrun": [sys.executable, "-P", "-m", "torch.distributed.run"],
}
_MULTIPROCESSING = re.compile(r"from multiprocessing\.\w+ import ")
"""The start of the `python -c` code with which `multiprocessing` spawns a process."""


def _search_path() -> str:
    """`PATH` with this Python's folder first, so that a shell script finds the same `python`."""
    return os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])


def variables_for(work: CommandWork, trial: RunningTrial, folder: Path) -> dict[str, str]:
    gang = with_a_port(trial.gang)
    processes = trial.job.assignment.processes or max(1, trial.gpus)
    imports = [str(folder / name) for name in trial.code.import_folders]
    # dasktrain's `sitecustomize` has to stay ahead of any that the project has.
    startup, *others = os.environ["PYTHONPATH"].split(os.pathsep)
    variables = {
        **os.environ,
        "PATH": _search_path(),
        "PWD": str(folder),
        "PYTHONPATH": os.pathsep.join([startup, *imports, *others]),
        "DASKTRAIN_HOOKS": HOOKS,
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


def template_for(work: CommandWork, trial: RunningTrial) -> Template | None:
    """Start the process from which the trials of this command are forked, if they can be."""
    is_debugged = debugger.is_wanted() or debugger.PID_FILE in os.environ
    plan = preloading(work.words("run"), trial.code, trains=not trial.assignment.evaluates)
    if plan is None or trial.nodes > 1 or is_debugged:
        return None
    assert trial.sandbox is not None
    folder = trial.sandbox.folder
    variables = variables_for(work, trial, folder) | {launchers.NOTES: _new_notes(trial.workspace)}
    watches_open = "metrics_file" in work.paths
    return start_template(plan, folder, variables, trial.workspace, watches_open=watches_open)


def _new_notes(workspace: Path) -> str:
    """Empty the file in which the hooks note the command's ranks and launchers, and name it."""
    (file := workspace / "rank-notes").write_bytes(b"")
    return str(file)


class _Child:
    """A command that is started anew. The runner adopts its orphans."""

    def __init__(
        self, words: Sequence[str], folder: Path, variables: Mapping[str, str], output: Path
    ) -> None:
        with output.open("wb") as pipe:
            try:
                self._process = subprocess.Popen(
                    [*_BESIDE_DASKTRAIN.get(words[0], words[:1]), *words[1:]],
                    cwd=folder,
                    env=variables,
                    stdout=pipe,
                    stderr=pipe,
                )
            except OSError as error:
                problem = missing_program(words[0], folder) or (
                    f'"{words[0]}" cannot be started: {error.strerror}. A script needs a first '
                    "line such as #!/bin/sh, or its interpreter as the first word"
                )
                raise TrialError(problem) from None
        self.parent = psutil.Process()
        self.descriptors = linux.exit_descriptors(self._process.pid)

    def exit_code(self) -> int | None:
        return self._process.poll()

    def ended_orphans(self) -> list[tuple[int, int]]:
        return linux.reap_children()

    def descendants(self) -> list[psutil.Process]:
        if self._process.returncode is not None:
            linux.reap_children()
        return self.parent.children(recursive=True) if linux.has_children() else []

    def close(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)


class Process:
    """A command's process. It stays in the runner's process group, so it dies with the runner."""

    def __init__(
        self,
        words: Sequence[str],
        folder: Path,
        variables: Mapping[str, str],
        output: Path,
        template: Template | None,
    ) -> None:
        self._notes = _new_notes(output.parent)
        self._status: int | None = None
        start = words, folder, {**variables, launchers.NOTES: self._notes}, output
        self._started = Fork(template, *start) if template else _Child(*start)

    @property
    def status(self) -> int | None:
        """The exit status, if any. It is negative if a signal killed the command or a rank."""
        if self._status is None and (status := self._started.exit_code()) is not None:
            self._status = self._status_behind(status)
        return self._status

    def wait_for(self, descriptors: Iterable[int], seconds: float) -> None:
        """Wait until there is something to read, or the process has just ended."""
        waiter = select.poll()
        own = self._started.descriptors if self.status is None else ()
        for descriptor in (*descriptors, *own):
            waiter.register(descriptor, select.POLLIN)
        waiter.poll(1000 * seconds)

    def descendants(self) -> list[psutil.Process]:
        """All live processes of the command, including orphans."""
        _ = self.status  # before the orphans are reaped, as it may depend on theirs
        return self._started.descendants()

    def signal_all(self, number: signal.Signals) -> None:
        for process in self.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _status_behind(self, status: int) -> int:
        """The command's exit status, or that of the failed rank if a signal was involved."""
        orphans = self._started.ended_orphans()
        ranks, sent = dict(self._noted(launchers.RANK)), set(self._noted(launchers.SENT))
        ends = (*self._noted(launchers.FAILED), *orphans)
        failures = [end for pid, end in ends if end and pid in ranks and (pid, -end) not in sent]
        if not status or not failures:
            return status
        # The other ranks fail soon after a kill, and may be noticed first.
        cause = -signal.SIGKILL.value if -signal.SIGKILL in failures else failures[0]
        # Lightning answers a rank's exception by killing itself.
        return cause if cause < 0 or status == -signal.SIGKILL else status

    def ask_to_end(self) -> None:
        """Send SIGTERM to the command's ranks and scripts, but not to launchers or helpers.

        A launcher would pass the signal on, and kill its ranks after a time of its own. A script
        whose loader workers or `tee` are ended fails before it can save.
        """
        ranks = set(dict(self._noted(launchers.RANK)))
        waiting = {pid for pid, is_one in dict(self._noted(launchers.LAUNCHER)).items() if is_one}
        parent = self._started.parent
        chosen = list(_to_stop(parent, ranks, waiting, is_handled=False, is_top=True))
        with contextlib.suppress(OSError):  # the disk is full
            for process in (psutil.Process(), *chosen):
                launchers.add_note(self._notes, launchers.STOPPED, process.pid)
        for process in chosen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()

    def _noted(self, kind: str) -> list[tuple[int, int]]:
        return launchers.read_notes(self._notes, kind)

    def close(self) -> None:
        while self.descendants():
            self.signal_all(signal.SIGKILL)
            self.wait_for((), 0.01)
        self._started.close()


def killing_signal(status: int, work: CommandWork, rank_status: int | None) -> int | None:
    """The signal that killed the command, or killed a rank that the command launched.

    `status` is `Process.status`, and `rank_status` is `Output.rank_status`.
    """
    if status > 0 and rank_status is not None:
        status = rank_status
    if work.uses_a_shell and status - 128 in list(signal.Signals):
        return status - 128
    programs = map(os.path.basename, work.words("run"))
    if "deepspeed" in programs and 256 - status in list(signal.Signals)[1:]:  # 255 is exit(-1)
        return 256 - status
    return -status if status < 0 else None


def _to_stop(
    parent: psutil.Process,
    ranks: set[int],
    launcher_ids: set[int],
    *,
    is_handled: bool,
    is_top: bool = False,
) -> Iterator[psutil.Process]:
    """The processes to SIGTERM, parents first. `is_handled` means that an ancestor catches it."""
    for process in parent.children():
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied, FileNotFoundError):
            if process.pid in launcher_ids and process.children():
                yield from _to_stop(process, ranks, launcher_ids, is_handled=False)
                continue
            is_python = os.path.basename(process.exe()).startswith(("python", "pypy"))
            listens = linux.catches(process.pid, signal.SIGTERM)
            may_be_worker = is_python and not is_top and process.pid not in ranks
            if may_be_worker and _is_a_worker(process, parent):
                is_chosen = False
            elif is_handled:
                is_chosen = is_python and listens
            else:
                is_chosen = is_python or listens or not _reads_a_pipe(process)
            if is_chosen:
                yield process
            is_handled_below = is_handled or (is_chosen and is_python and listens)
            yield from _to_stop(process, ranks, launcher_ids, is_handled=is_handled_below)


def _is_a_worker(process: psutil.Process, parent: psutil.Process) -> bool:
    """Whether a fork or `multiprocessing` has made the process, as for a loader or a pool."""
    words = process.cmdline()
    return words == parent.cmdline() or any(map(_MULTIPROCESSING.match, words))


def _reads_a_pipe(process: psutil.Process) -> bool:
    """Whether a process is a later stage of a shell pipeline, which ends after the script."""
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{process.pid}/fd/0").startswith("pipe:")
    return False
