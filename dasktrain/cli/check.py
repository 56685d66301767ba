"""The `check` command."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dasktrain.cli.terminal import write_line

if TYPE_CHECKING:
    from dasktrain.launch.preparing import Candidate


def check_pipeline(pipeline: str, overrides: list[str]) -> None:
    from dasktrain.launch.launch import check
    from dasktrain.launch.loading import load
    from dasktrain.spec.planning.auto import describe_settled
    from dasktrain.views.plans import describe_plans

    candidate, findings = check(load(pipeline, overrides))
    scripts = list(_job_scripts(candidate))
    write_line(f"{pipeline} is valid. It would run in {candidate.folder.root}:")
    for line, plan in zip(describe_plans(candidate.plans), candidate.plans.values(), strict=True):
        write_line(line)
        if argv := next(filter(None, (work.example_line for work in plan.works)), None):
            write_line(f"    for example: {shlex.join(argv)}")
    settled = map(describe_settled, candidate.settled)
    for text in (*settled, *findings.notes, *findings.warnings, *scripts):
        write_line(text)


def _job_scripts(candidate: Candidate) -> Iterator[str]:
    pipeline = next(iter(candidate.plans.values())).pipeline
    if (queues := pipeline.queues) is None:
        return
    from dasktrain.nodes.queues.script import JobFiles, job_script
    from dasktrain.nodes.queues.system import checked_system

    system, files = checked_system(queues), JobFiles(candidate.folder, "dasktrain-JOB")
    project = candidate.source.project
    for name, partition in queues.resolved().items():
        yield f"\nThe script that `dasktrain master` submits to {name}:\n"
        yield job_script(
            system, partition, files, project=project, wait=queues.wait, grace=pipeline.grace
        ).rstrip()
