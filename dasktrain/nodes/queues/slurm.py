"""The Slurm queue system."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path

from dask_jobqueue.slurm import SLURMJob

from dasktrain.errors import InputError
from dasktrain.nodes.queues.system import ListedJob, State, System
from dasktrain.spec.schema.queues import Partition

_LONGEST_WARNING = 65535
_ENDED = (
    r"BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|NODE_FAIL|OUT_OF_MEMORY|PREEMPTED|REVOKED"
    r"|TIMEOUT"
)
_NEVER_STARTS = (
    r"Partition(Config.*|NodeLimit|TimeLimit)|BadConstraints|DependencyNeverSatisfied"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?"
    r"|QOSMin\w+|MaxMemPerLimit|Reservation(Deleted|Invalid)"
    r"|.*requeued.held"
)


class Slurm(System):
    submit_command = (SLURMJob.submit_command, "--parsable")
    list_command = "squeue"
    cancel_command = SLURMJob.cancel_command
    job_variable = "SLURM_JOB_ID"
    cores_variable = "SLURM_CPUS_PER_TASK"
    foreign_variables = (
        r"(?!SLURM_(CLUSTERS|CONF|CONF_SERVER|JWT)$|SBATCH_(ACCOUNT|QOS)$)"
        r"(SLURM|SLURMD|SBATCH|SRUN|SQUEUE|SCANCEL)_.*"
    )
    reserved_options = (
        *("-J", "--job-name", "-p", "--partition", "-o", "--output", "-e", "--error"),
        *("-D", "--chdir", "-a", "--array", "-M", "--clusters", "-W", "--wait"),
    )

    def header(self, name: str, partition: Partition, warning: int) -> str:
        gpus = [f"--gres={partition.gpu_resource}:{partition.gpus}"] if partition.gpus else []
        signal = [f"--signal=B:TERM@{min(warning, _LONGEST_WARNING)}"] if warning else []
        unset = {"#SBATCH --mem": partition.memory, "#SBATCH -t": partition.walltime}
        job = SLURMJob(
            job_name=name,
            queue=partition.name,
            cores=partition.cores,
            memory=partition.memory or "1GB",  # SLURMJob requires this, even if its line is skipped
            walltime=partition.walltime,
            job_directives_skip=[line for line, value in unset.items() if value is None],
            # The master replaces a job that is lost, so Slurm must not start it again too.
            job_extra_directives=[*gpus, "--no-requeue", *signal, *partition.directives],
        )
        return str(job.job_header)

    def log_options(self, log: Path) -> tuple[str, ...]:
        # Slurm expands % all along the path, unless there is a backslash in it.
        special = "\\" if "\\" in str(log) else "%"
        return (f"--output={str(log).replace(special, 2 * special)}",)

    def is_reserved(self, option: str) -> bool:
        if option.startswith("--"):  # Slurm accepts abbreviated long options
            return any(reserved.startswith(option) for reserved in self.reserved_options)
        return option[:2] in self.reserved_options  # a value may follow with no space

    def refuse_settings(self, partition: Partition) -> None:
        super().refuse_settings(partition)
        if partition.parallel_environment:
            raise InputError("queues: parallel_environment is a key for Grid Engine; remove it")

    def poll(self, names: Collection[str]) -> dict[str, ListedJob]:
        filters = (f"--user={os.getuid()}", f"--name={','.join(names)}")
        form = ("--all", "--sibling", "--states=all", "--noheader", "--format=%j|%i|%T|%r")
        found = {}
        for line in self.call((self.list_command, *filters, *form)).splitlines():
            name, _, rest = line.partition("|")
            if name in names:
                job_id, state, reason = rest.split("|", 2)
                # A REVOKED entry is a copy of a job that another cluster of a federation runs.
                if state == "REVOKED" and name in found:
                    continue
                # Slurm also reports PartitionConfig in place of more exact reasons.
                if reason == "PartitionConfig":
                    reason += ": more time, cores, memory or GPUs than the partition allows"
                state_text = state if reason == "None" else f"{state} ({reason})"
                found[name] = ListedJob(job_id, state_of(state, reason), state_text)
        return found


def state_of(state: str, reason: str) -> State:
    if re.fullmatch(_ENDED, state):
        return "ended"
    if state == "PENDING" and re.fullmatch(_NEVER_STARTS, reason):
        return "stuck"
    known: dict[str, State] = {
        "RUNNING": "running",
        "COMPLETING": "ending",
        "SPECIAL_EXIT": "stuck",
    }
    return known.get(state, "waiting")


SYSTEM = Slurm()
