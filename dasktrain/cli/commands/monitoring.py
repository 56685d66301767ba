"""The commands that show runs' progress: `status`, `logs` and `ls`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from dasktrain.cli.commands.arguments import (
    RunArgument,
    StepArgument,
    TrialArgument,
)
from dasktrain.errors import InputError


def status(
    run_folder: RunArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, like reports.json.")] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep refreshing until the master exits.")
    ] = False,
) -> None:
    """Show a run's progress and best trials."""
    from dasktrain.cli.status import print_status, watch_status

    if watch and as_json:
        raise InputError("--watch and --json do not go together; leave one out")
    if watch:
        watch_status(run_folder)
    else:
        print_status(run_folder, as_json=as_json)


def logs(
    run_folder: RunArgument,
    step: StepArgument = None,
    number: TrialArgument = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing as the log grows.")
    ] = False,
) -> None:
    """Print the log of the master, of a step's trials, or of one trial."""
    from dasktrain.cli.logs import print_logs

    print_logs(run_folder, step, number, follow=follow)


def ls(folder: Annotated[Path, typer.Argument(metavar="FOLDER")] = Path()) -> None:
    """List the runs in a folder, and in its runs/."""
    from dasktrain.cli.status import list_runs

    list_runs(folder)
