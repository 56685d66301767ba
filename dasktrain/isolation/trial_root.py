"""Giving all attempts of a trial one working directory, whose path its checkpoint stores."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from dasktrain import disk
from dasktrain.isolation.sandbox import Sandbox
from dasktrain.protocol.runner_messages import RunTrial
from dasktrain.protocol.trial_files import OWN_FOLDER

_ROOT = f"{OWN_FOLDER}/root"


def settle(sandbox: Sandbox, job: RunTrial) -> None:
    """Move the sandbox to the trial's root.

    Only a trial's first node takes the checkpoint's root, since two nodes may share a machine.
    """
    task, earlier = job.assignment, None
    with contextlib.suppress(OSError):
        if not job.gang.node_rank:
            earlier = Path(os.fsdecode((job.folder / _ROOT).read_bytes()))
    project = str(sandbox.project.relative_to(sandbox.top))
    trial = (
        project,
        task.info.run_name,
        task.info.step_name,
        task.number,
        task.info.part,
        task.node_rank,
    )
    sandbox.settle(earlier, hashlib.sha256(ascii(trial).encode()).hexdigest()[:12])


def record(sandbox: Sandbox, job: RunTrial) -> None:
    """Write the sandbox's root into the trial's folder, before each checkpoint is committed."""
    file, root = job.folder / _ROOT, os.fsencode(sandbox.root)
    if not file.is_file() or file.read_bytes() != root:
        file.parent.mkdir(exist_ok=True)
        disk.write(file, root)
