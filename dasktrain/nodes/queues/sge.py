"""Grid Engine, in its Sun, Son of, Univa and Altair forms."""

from __future__ import annotations

import math
import os
import pwd
import re
from collections.abc import Collection
from pathlib import Path
from xml.etree import ElementTree

from dask.utils import parse_bytes
from dask_jobqueue.sge import SGEJob

from dasktrain.nodes.queues.system import ListedJob, QueueError, State, System
from dasktrain.spec.checks.credentials import credential_variables
from dasktrain.spec.schema.queues import Partition

_REASON_LINES = 5


class GridEngine(System):
    submit_command = (SGEJob.submit_command, "-terse")
    list_command = "qstat"
    cancel_command = SGEJob.cancel_command
    job_variable = "JOB_ID"
    cores_variable = "NSLOTS"
    foreign_variables = (
        r"SGE_(HGR_.*|GPU|O_.*|TASK_.*|STD.*|BINDING|CWD_PATH|JOB_SPOOL_DIR)"
        r"|JOB_(ID|NAME|SCRIPT)|NSLOTS|NHOSTS|NQUEUES|PE|PE_HOSTFILE|QUEUE|REQUEST|RESTARTED"
    )
    reserved_options = ("-N", "-q", "-o", "-e", "-j", "-wd", "-t", "-sync", "-clear")

    def environment(self) -> dict[str, str]:
        """The environment for jobs, less credentials, since `qstat -j` shows it to every user."""
        inherited = super().environment()
        return dict(inherited.items() - credential_variables(inherited).items())

    def header(self, name: str, partition: Partition, warning: int) -> str:
        lines = ["-S /bin/bash", "-V", "-r n"]
        if partition.cores > 1 or partition.parallel_environment:
            lines.append(f"-pe {partition.parallel_environment or 'smp'} {partition.cores}")
        if partition.gpus:
            lines.append(f"-l {partition.gpu_resource}={partition.gpus}")
        if warning and partition.walltime:
            lines.append(f"-l s_rt={partition.seconds - warning:.0f}")
        if partition.memory:  # Grid Engine counts mem_free per core
            megabytes = math.ceil(parse_bytes(partition.memory) / partition.cores / 2**20)
            lines.append(f"-l mem_free={megabytes}M")
        else:
            # `-w e` refuses a job that no host can ever run. It also refuses every job that asks
            # for mem_free, so it is used only here.
            lines.append("-w e")
        job = SGEJob(
            job_name=name,
            queue=partition.name,
            cores=partition.cores,
            memory=0,
            walltime=partition.walltime,
            job_directives_skip=[] if partition.walltime else ["#$ -l h_rt"],
            job_extra_directives=[*lines, *partition.directives],
        )
        # A job's shell is a login shell, whose profile resets the PATH that -V has passed.
        return f"{job.job_header}\nPATH=${{SGE_O_PATH:-$PATH}}"

    def log_options(self, log: Path) -> tuple[str, ...]:
        return "-o", log.name  # Grid Engine would misread a colon or comma in a full path

    def gpu_ids(self, partition: Partition) -> str:
        granted = "SGE_HGR_" + re.sub(r"\W", "_", partition.gpu_resource)
        return f"${{CUDA_VISIBLE_DEVICES:-${{{granted}-}}}}"

    def poll(self, names: Collection[str]) -> dict[str, ListedJob]:
        user = pwd.getpwuid(os.getuid()).pw_name
        # Without -s, the user's .sge_qstat could hide the jobs that wait.
        output = self.call((self.list_command, "-xml", "-s", "prs", "-u", user))
        try:
            root = ElementTree.fromstring(output)
        except ElementTree.ParseError:
            root = None
        if root is None or root.tag != "job_info":
            raise QueueError(f"{self.list_command} gave no list of jobs: {output.strip():.500}")
        found = {}
        for job in root.iter("job_list"):
            name, job_id, letters = (
                job.findtext(tag, "").strip() for tag in ("JB_name", "JB_job_number", "state")
            )
            if name in names:
                state = state_of(letters)
                state_text = f"{letters} ({self._error(job_id)})" if state == "stuck" else letters
                found[name] = ListedJob(job_id, state, state_text)
        return found

    def why_waiting(self, job_id: str) -> str:
        try:
            # `-w p` only verifies the job, and alters nothing.
            output = self.call(("qalter", "-w", "p", job_id))
        except QueueError as error:  # qalter fails if no queue could run the job now
            output = str(error)
        return "; ".join(output.strip().splitlines()[-_REASON_LINES:])

    def _error(self, job_id: str) -> str:
        try:
            details = self.call((self.list_command, "-j", job_id))
        except QueueError as error:  # the job has just been deleted
            return str(error)
        return "; ".join(re.findall(r"^error reason\s+\d+:\s*(.*)", details, re.MULTILINE))


def state_of(letters: str) -> State:
    if "d" in letters:
        return "ending"
    if "E" in letters:
        return "stuck"
    return "running" if {"r", "t"} & set(letters) else "waiting"


SYSTEM = GridEngine()
