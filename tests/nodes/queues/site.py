"""A real queue system in namespaces of its own, and commands that run inside them."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from dasktrain.core.state import events
from dasktrain.store.journal import JournalReader
from tests.harness import DASKTRAIN, wait_until

_STARTERS = {"slurm": "with-slurm", "sge": "with-gridengine"}
_LISTS = {"slurm": "squeue --noheader --format=%i", "sge": "qstat | awk 'NR > 2 {print $1}'"}
# It prints what the starter has exported, and holds the namespaces until its input closes.
_HOLD = "env | grep -E '^(SLURM_CONF|SGE_ROOT|SGE_CELL)='; echo ready; read -r _"


class Site:
    def __init__(self, system, project):
        self.system, self.project = system, project
        starter = Path(__file__).with_name(_STARTERS[system])
        complaints = project.base / "site.txt"
        with complaints.open("w") as file:
            self._holder = subprocess.Popen(
                ["bash", starter, "bash", "-c", _HOLD],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
            )
        for line in self._holder.stdout:
            if line == "ready\n":
                break
            project.env.update([line.strip().split("=", 1)])
        else:
            self.close()
            reason = f"{starter.name} cannot start here: {complaints.read_text().strip()[-500:]}"
            required = os.environ.get("DASKTRAIN_REQUIRE_SYSTEM_TESTS") == "1"
            (pytest.fail if required else pytest.skip)(reason)
        (unshare,) = psutil.Process(self._holder.pid).children()
        (self._init,) = unshare.children()
        project.env["PATH"] = f"{Path(sys.executable).parent}:{project.env['PATH']}"

    def start(self, *argv, **options):
        spaces = ("--mount", "--uts", "--ipc", "--net", "--pid")
        enter = ("nsenter", f"--target={self._init.pid}", *spaces, "env", "-C", self.project.base)
        return self.project.spawn([*enter, *argv], **options)

    def call(self, *argv, **options):
        return self.start(*argv, **options).ends().strip()

    def master(self, *arguments, **options):
        project = self.project
        command = ("master", project.file, "--out", project.out, *arguments)
        return self.start(*DASKTRAIN, *command, **options)

    def signal(self, command, number):
        """nsenter passes no signal on, so it goes to the child."""
        (child,) = psutil.Process(command.pid).children()
        child.send_signal(number)

    def queued(self):
        """The ids of all the jobs in the queue."""
        return set(self.call("sh", "-c", _LISTS[self.system]).split())

    def until_it_holds_only(self, *jobs):
        wait_until(lambda: self.queued() == set(jobs), f"the queue to hold only {jobs}")

    def submitted(self):
        """The partition of each job that the run's masters submitted, by id."""
        recorded = JournalReader(self.project.out / ".reports", "run").read()
        jobs = (event for event in recorded if isinstance(event, events.JobSubmitted))
        return {job.job_id: job.queue for job in jobs if job.job_id}

    def close(self):
        self._holder.communicate()
