"""The script of a worker job. It names the join file, and so holds no credential itself."""

from __future__ import annotations

import json
import math
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from dasktrain.nodes.queues.system import System
from dasktrain.spec.schema.queues import Partition
from dasktrain.store.layout import RunFolder

# Each set-up line is checked by itself, because the scripts behind `module` and `conda activate`
# are not written to run under `set -e`.
_CHECK = (
    'dasktrain_check() { [ "$1" = 0 ] || '
    '{ echo "this set-up line failed with status $1: $2" >&2; exit "$1"; }; }'
)


@dataclass(frozen=True)
class JobFiles:
    folder: RunFolder
    name: str

    @property
    def script(self) -> Path:
        return self.folder.logs / "jobs" / f"{self.name}.sh"

    @property
    def log(self) -> Path:
        return self.script.with_suffix(".log")


def job_script(
    system: System,
    partition: Partition,
    files: JobFiles,
    *,
    project: Path,
    wait: float,
    grace: float,
) -> str:
    warning = math.ceil(grace) if math.ceil(grace) < partition.seconds else 0
    lines = ["#!/bin/bash", system.header(files.name, partition, warning), ""]
    if partition.setup:
        lines.append(_CHECK)
        for line in (f"cd {shlex.quote(str(project))}", *partition.setup):
            lines += [line.rstrip(), f"dasktrain_check $? {shlex.quote(line.strip())}"]
        lines.append("")
    worker = [sys.executable, "-P", "-m", "dasktrain.cli.job", str(files.folder.join)]
    options = f'--job {files.name} --wait {wait:g} --cpus "${{{system.cores_variable}:-1}}"'
    if partition.gpus:
        variable = partition.gpu_variable
        gpu_ids = f"${{{variable}-}}" if variable else system.gpu_ids(partition)
        options += f' --gpus {partition.gpus} --cards="{gpu_ids}"'
        if names := {name: str(gpu) for name, gpu in partition.gpu_names.items()}:
            options += f" --names={shlex.quote(json.dumps(names))}"
    return "\n".join([*lines, f"exec {shlex.join(worker)} \\", f"    {options}", ""])
