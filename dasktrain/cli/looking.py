"""`status` and `ls`."""

from __future__ import annotations

import os
from datetime import datetime
from pathlib import Path

from dasktrain.cli.summary import pairs, summary
from dasktrain.cli.terminal import write_line
from dasktrain.errors import InputError
from dasktrain.results.finding import run_folders
from dasktrain.results.run import describe
from dasktrain.store.layout import RunFolder
from dasktrain.store.reading import RunReader
from dasktrain.store.records import to_json


def print_status(path: Path, *, as_json: bool) -> None:
    describer = describe(RunReader(RunFolder.find(path)))
    write_line(to_json(describer.everything()) if as_json else "\n".join(summary(describer)))


def list_runs(folder: Path) -> None:
    rows = [
        ("RUN", "STATUS", "STARTED", "STEPS", "TRIALS", "BEST"),
        *map(_row, run_folders(folder)),
    ]
    if len(rows) == 1:
        write_line(f"There are no runs in {folder.resolve()}")
        return
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        write_line("  ".join(map(str.ljust, row, widths)).rstrip())


def _row(folder: RunFolder) -> tuple[str, str, str, str, str, str]:
    path = os.path.relpath(folder.root)
    try:
        describer = describe(RunReader(folder))
    except InputError as error:
        return path, "unreadable", "", "", "", str(error)
    run, plans = describer.run, describer.run.inputs.plans
    best = ""
    for name, plan in plans.items():
        for trial in run.kept(name)[:1] if plan.objectives else ():
            scores = {metric: trial.performance[metric] for metric in plan.objectives}
            best = f"{name}: {pairs(scores)}"
    return (
        path,
        describer.status,
        f"{datetime.fromtimestamp(run.start_time or 0):%Y-%m-%d %H:%M}",
        f"{sum(map(run.is_finished, plans))}/{len(plans)}",
        str(sum(len(run.steps[name].trials) for name in plans)),
        best,
    )
