"""The commands that use a run's results: `report`, `predict`, `compare` and `track`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from dasktrain.cli.commands.arguments import (
    RunArgument,
)
from dasktrain.cli.terminal import write_line
from dasktrain.errors import DasktrainError, InputError


def report(run_folder: RunArgument) -> None:
    """Write RUN/report.html, one file that works offline."""
    from dasktrain.results.report.page import write_report
    from dasktrain.results.run import describe
    from dasktrain.store.layout import RunFolder
    from dasktrain.store.reading import RunReader

    folder = RunFolder.find(run_folder)
    try:
        written = write_report(describe(RunReader(folder)))
    except OSError as error:
        problem = f"{folder.html_report} cannot be written: {error.strerror}"
        raise InputError(f"{problem}; fix that, or copy the run to a folder of yours") from None
    write_line(f"Wrote {written}")


def predict(
    run_folder: RunArgument,
    rows: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A table, or a folder of images or texts.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="The CSV to write.")
    ],
    step: Annotated[
        str | None,
        typer.Option("--step", metavar="STEP", help="By default the last that has a model."),
    ] = None,
    number: Annotated[
        int | None, typer.Option("--id", min=0, metavar="N", help="By default the step's best.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option("--keep", metavar="COLUMN", help="Copy this column to the output."),
    ] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add a column for each class.")
    ] = False,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="INPUT's file format, as in data.sep=;."),
    ] = None,
) -> None:
    """Write a model's predictions for new rows."""
    from dasktrain.cli.predict import write_predictions

    write_predictions(
        run_folder,
        rows,
        output,
        step=step,
        number=number,
        kept=keep or [],
        probabilities=probabilities,
        overrides=overrides or [],
    )


def compare(
    run_folders: Annotated[list[Path], typer.Argument(metavar="RUN RUN...", help="Run folders.")],
    html: Annotated[
        Path | None,
        typer.Option("--html", metavar="FILE", help="Also write a page, with the curves."),
    ] = None,
) -> None:
    """Show the best scores of runs side by side, and what differs between them."""
    from dasktrain.cli.compare import print_comparison

    print_comparison(run_folders, html)


def track(
    run_folder: RunArgument,
    mlflow: Annotated[
        str | None,
        typer.Option("--mlflow", metavar="URI", help="The server; by default the pipeline's."),
    ] = None,
) -> None:
    """Send a run's trials to MLflow, skipping those already there."""
    from dasktrain.spec.schema.track import require_mlflow, server_address
    from dasktrain.store.layout import RunFolder
    from dasktrain.store.reading import RunReader

    folder = RunFolder.find(run_folder)
    if mlflow is not None:
        try:
            uri = server_address(mlflow)
        except ValueError as error:
            raise InputError(f"--mlflow: {error}") from None
    elif stored := RunReader(folder).read().inputs.pipeline.track:
        uri = stored.mlflow
    else:
        raise InputError("this run's pipeline has no `track`; name the server with --mlflow URI")
    require_mlflow()
    from dasktrain.views.tracking.sender import NotSent, Sender

    sender = Sender(folder, uri)
    try:
        sender.finish()
    except (NotSent, OSError) as error:
        again = "The same command resumes where this one stopped"
        raise DasktrainError(f"MLflow at {uri} cannot be updated: {error}\n{again}") from None
    where, added = f'the experiment "{sender.experiment}" at {uri}', sender.added
    if sender.is_outdated:
        write_line(f"Sent nothing: {where} has a later state of the run than this folder")
    else:
        write_line(f"Added {added.runs:,} run(s) and {added.points:,} point(s) to {where}")
