"""`init` and `check`."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dasktrain.cli.terminal import write_line
from dasktrain.errors import InputError

if TYPE_CHECKING:
    from dasktrain.master.preparing import Candidate

_STARTER = Path(__file__).parent / "starter"


def write_starter(folder: Path) -> None:
    files = {folder / path.stem: path for path in sorted(_STARTER.glob("*.template"))}
    try:
        for target in files:
            if target.exists():
                raise InputError(f"{target} exists already; give init a new folder")
        folder.mkdir(parents=True, exist_ok=True)
        for target, template in files.items():
            target.write_bytes(template.read_bytes())
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}; give init another folder") from None
    write_line(f"Wrote {' and '.join(map(str, files))}. Next:")
    write_line(f"  dasktrain run {shlex.quote(str(folder / 'pipeline.yaml'))}")


def check_pipeline(pipeline: str, overrides: list[str]) -> None:
    from dasktrain.master.forecast import describe_plans
    from dasktrain.master.launch import check
    from dasktrain.master.loading import load

    candidate = check(load(pipeline, overrides))
    scripts = list(_job_scripts(candidate))
    write_line(f"{pipeline} is valid. It would run in {candidate.folder.root}:")
    for line in describe_plans(candidate.plans):
        write_line(line)
    for text in scripts:
        write_line(text)


def _job_scripts(candidate: Candidate) -> Iterator[str]:
    queues = next(iter(candidate.plans.values())).pipeline.queues
    if queues is None:
        return
    from dasktrain.master.queues.script import JobFiles, job_script
    from dasktrain.master.queues.system import checked_system

    system, files = checked_system(queues), JobFiles(candidate.folder, "dasktrain-JOB")
    project = candidate.written.project
    for name, partition in queues.resolved().items():
        yield f"\nThe script that `dasktrain master` submits to {name}:\n"
        yield job_script(system, partition, files, project=project, wait=queues.wait).rstrip()
