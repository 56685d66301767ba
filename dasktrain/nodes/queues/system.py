"""The interface to a queue system, the running of its commands, and the script of a worker job."""

from __future__ import annotations

import abc
import importlib
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dasktrain.errors import InputError
from dasktrain.spec.schema.queues import Partition, Queues
from dasktrain.store.layout import RunFolder

State = Literal["waiting", "running", "stuck", "ending", "ended"]
"""A job's state in the queue. A `stuck` job is queued, but will never start."""

_COMMAND_SECONDS = 60
_GPU_MASKS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
# Each set-up line is checked by itself, because the scripts behind `module` and `conda activate`
# are not written to run under `set -e`.
_CHECK = (
    'dasktrain_check() { [ "$1" = 0 ] || '
    '{ echo "this set-up line failed with status $1: $2" >&2; exit "$1"; }; }'
)


class QueueError(Exception):
    """A command of the queue system failed. The message quotes the command's output, if any."""


@dataclass(frozen=True)
class ListedJob:
    """A job as the queue lists it."""

    job_id: str
    state: State
    state_text: str
    """The state, and the reason for it, as the queue puts them."""


class System(abc.ABC):
    """A queue system. The methods that run its commands block, and raise `QueueError`."""

    submit_command: tuple[str, ...]
    """The command that submits a script, and prints the job's id at the start of a line."""
    list_command: str
    cancel_command: str
    job_variable: str
    """An environment variable that is set only inside a job."""
    cores_variable: str
    foreign_variables: str
    """A pattern for the environment variables that a submitted job must not inherit.

    Such variables describe the master's own job, or would override the directives of the job's
    script.
    """
    reserved_options: Collection[str]
    """Options that would hide a job or its log from the master, or turn one job into several."""

    @abc.abstractmethod
    def header(self, name: str, partition: Partition, warning: int) -> str:
        """A job script's directives. They hold no path, because their quoting is unreliable.

        The worker is to get a signal `warning` seconds before the wall time, unless that is 0.
        """

    @abc.abstractmethod
    def log_options(self, log: Path) -> tuple[str, ...]:
        """The submit options that send all of a job's output to `log`.

        The submit command runs in the folder of `log`.
        """

    @abc.abstractmethod
    def poll(self, names: Collection[str]) -> dict[str, ListedJob]:
        """This user's jobs in the queue that have one of `names`, by name."""

    def why_waiting(self, job_id: str) -> str:
        """The queue's explanation of why a job waits, beyond what `poll` returns."""
        return ""

    def gpu_ids(self, partition: Partition) -> str:
        """A shell expansion that lists a job's GPUs, where `gpu_variable` is not set."""
        return "${CUDA_VISIBLE_DEVICES-}"

    def is_reserved(self, option: str) -> bool:
        return option in self.reserved_options

    def refuse_settings(self, partition: Partition) -> None:
        """Raises `InputError` for a setting that this system would have to ignore."""
        for directive in partition.directives:
            for option in re.findall(r"(?<!\S)-[\w-]+", directive):
                if self.is_reserved(option):
                    raise InputError(
                        f'queues: the directive "{directive}" cannot be used, as dasktrain sets '
                        f"each job's name, queue, folder and log itself; remove {option}"
                    )

    def refuse_missing_commands(self) -> None:
        for command in (self.submit_command[0], self.list_command, self.cancel_command):
            if shutil.which(command) is None:
                raise InputError(
                    f"queues.system: there is no `{command}` on the PATH; start the master on a "
                    "machine that can submit jobs, or use `dasktrain run` to stay on this one"
                )

    def submit(
        self, script: Path, log: Path, partition: Partition, secrets: Collection[str]
    ) -> str:
        """Submit `script`, and return the job's id.

        The variables in `secrets` are withheld, since the queue stores a job's environment.
        """
        command = (*self.submit_command, *self.log_options(log), script.name)
        output = self.call(
            command, folder=script.parent, without={partition.gpu_variable, *secrets}
        )
        # A site's wrapper may print a notice first, with numbers of its own.
        if ids := re.findall(r"^(\d+)(?:;\S+)?\s*$", output, re.MULTILINE):
            return str(ids[-1])
        raise QueueError(f"{command[0]} gave no job id: {output.strip()}")

    def cancel(self, job_ids: Sequence[str]) -> None:
        self.call((self.cancel_command, *job_ids))

    def environment(self) -> dict[str, str]:
        """The master's environment less its job and GPU variables, for queue commands and jobs."""
        own = {*_GPU_MASKS, *(("TMPDIR", "TMP") if self.job_variable in os.environ else ())}
        return {
            name: value
            for name, value in os.environ.items()
            if name not in own and not re.fullmatch(self.foreign_variables, name)
        }

    def call(
        self,
        command: Sequence[str],
        *,
        folder: Path | None = None,
        without: Collection[str | None] = (),
    ) -> str:
        environment = {
            name: value for name, value in self.environment().items() if name not in without
        }
        try:
            done = subprocess.run(
                command,
                cwd=folder,
                env=environment | ({"PWD": str(folder)} if folder else {}),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_COMMAND_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise QueueError(f"{command[0]} gave no answer in {_COMMAND_SECONDS} s") from None
        except OSError as error:
            raise QueueError(f"{command[0]} cannot be run: {error.strerror}") from None
        if done.returncode:
            output = f"{done.stderr.strip()}\n{done.stdout.strip()}".strip()
            raise QueueError(output or f"{command[0]} ended with status {done.returncode}")
        return done.stdout


def system_named(name: str) -> System:
    system = importlib.import_module(f"{__package__}.{name}").SYSTEM
    assert isinstance(system, System)
    return system


def checked_system(queues: Queues) -> System:
    """The system that `queues` names. Raises `InputError` if a setting does not suit it."""
    system = system_named(queues.system)
    for partition in queues.resolved().values():
        system.refuse_settings(partition)
    return system


def job_script(
    queues: Queues, partition: Partition, folder: RunFolder, name: str, project: Path, grace: float
) -> str:
    """The script of the worker job `name`, which names the join file and holds no credential."""
    system = system_named(queues.system)
    warning = math.ceil(grace) if math.ceil(grace) < partition.seconds else 0
    lines = ["#!/bin/bash", system.header(name, partition, warning), ""]
    if partition.setup:
        lines.append(_CHECK)
        for line in (f"cd {shlex.quote(str(project))}", *partition.setup):
            lines += [line.rstrip(), f"dasktrain_check $? {shlex.quote(line.strip())}"]
        lines.append("")
    worker = [sys.executable, "-P", "-m", "dasktrain.cli.job", str(folder.join)]
    options = f'--job {name} --wait {queues.wait:g} --cpus "${{{system.cores_variable}:-1}}"'
    if partition.gpus:
        variable = partition.gpu_variable
        gpu_ids = f"${{{variable}-}}" if variable else system.gpu_ids(partition)
        options += f' --gpus {partition.gpus} --cards="{gpu_ids}"'
        if names := {key: str(gpu) for key, gpu in partition.gpu_names.items()}:
            options += f" --names={shlex.quote(json.dumps(names))}"
    options += "".join(f" --label {label}" for label in partition.labels)
    return "\n".join([*lines, f"exec {shlex.join(worker)} \\", f"    {options}", ""])
