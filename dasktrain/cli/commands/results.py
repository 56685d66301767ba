"""The commands that read runs: their progress, their logs and their results."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from dasktrain.cli.commands.arguments import STEP, TRIAL, RunArgument, StepArgument, TrialArgument
from dasktrain.cli.terminal import write_line
from dasktrain.errors import DasktrainError, InputError

_WIDEST_CELL = 60
StepOption = Annotated[
    str | None, typer.Option("--step", metavar="STEP", help="By default the last that has a model.")
]
TrialOption = Annotated[
    int | None, typer.Option("--id", min=0, metavar="N", help="By default the step's best.")
]


def status(
    run_folder: RunArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, like reports.json.")] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep refreshing until the master exits.")
    ] = False,
) -> None:
    """Show a run's progress and best trials."""
    from dasktrain.cli.status import print_status

    print_status(run_folder, as_json=as_json, watch=watch)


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


def ls(
    folder: Annotated[Path | None, typer.Argument(metavar="FOLDER")] = None,
    everywhere: Annotated[
        bool, typer.Option("--all", help="List all your runs on this machine, with their sizes.")
    ] = False,
) -> None:
    """List the runs in a folder, and in its runs/."""
    from dasktrain.cli.status import list_all_runs, list_runs

    if not everywhere:
        list_runs(folder or Path())
    elif folder:
        raise InputError("--all lists the runs of every folder; leave out FOLDER or --all")
    else:
        list_all_runs()


def clean(
    run_folder: RunArgument,
    yes: Annotated[bool, typer.Option("--yes", help="Remove the files.")] = False,
) -> None:
    """List the files that neither a resume nor a kept record needs, or remove them."""
    from dasktrain.cli.clean import clean

    clean(run_folder, yes=yes)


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


def serve(
    folder: Annotated[Path | None, typer.Argument(metavar="FOLDER")] = None,
    port: Annotated[
        int | None,
        typer.Option(
            "--port", min=0, max=65535, metavar="N", help="By default the first free from 8790."
        ),
    ] = None,
) -> None:
    """Show a folder's runs in the browser, live."""
    from dasktrain.results.server.app import serve

    serve(folder or Path(), port, write_line)


def rerun(
    run_folder: RunArgument,
    step: Annotated[str, STEP],
    number: Annotated[int, TRIAL],
    pdb: Annotated[bool, typer.Option("--pdb", help="Debug at an exception.")] = False,
    current_code: Annotated[
        bool, typer.Option("--current-code", help="Run the project's code as it is now.")
    ] = False,
    from_checkpoint: Annotated[
        bool, typer.Option("--from-checkpoint", help="Resume from the trial's last checkpoint.")
    ] = False,
) -> None:
    """Run one trial again in this terminal, and record nothing."""
    from dasktrain.cli.rerun import rerun

    rerun(
        run_folder,
        step,
        number,
        pdb=pdb,
        current_code=current_code,
        from_checkpoint=from_checkpoint,
    )


def export(
    run_folder: RunArgument,
    target: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    step: StepOption = None,
    number: TrialOption = None,
) -> None:
    """Write a model, its record and its code to a folder that needs no dasktrain."""
    from dasktrain.handover.export import export

    for line in export(run_folder, target, step, number):
        write_line(line)


def predict(
    run_folder: RunArgument,
    rows: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A table, or a folder of images or texts.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="The CSV to write.")
    ],
    step: StepOption = None,
    number: TrialOption = None,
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
    from dasktrain import disk
    from dasktrain.cli.summary import aligned
    from dasktrain.results.comparing import Comparison, page_of
    from dasktrain.store.layout import refuse_as_output

    comparison = Comparison.of(run_folders)
    if html:
        refuse_as_output(html, "--html")
        if html.exists() and not html.is_file():
            raise InputError(f"{html} is not a regular file; give --html a file's name")
        if html.exists() and html.suffix.lower() not in ("", ".html", ".htm"):
            raise InputError(f"{html} exists, and is not HTML; give --html another name")
        try:
            disk.write(html.resolve(), page_of(comparison))
        except OSError as error:
            raise InputError(f"{html}: {error.strerror}") from None
    blank = [""] * len(comparison.labels)
    table = [["", *comparison.labels]]
    for section in comparison.sections():
        table.append([section.title, "" if section.rows else section.if_empty, *blank[1:]])
        for row in section.rows:
            cells = (
                _cut(cell) + (" *" if run in row.best else "") for run, cell in enumerate(row.cells)
            )
            table.append([f"  {_cut(row.name)}", *cells])
    notes = ["* the best value of an objective", *([f"Wrote {html}"] if html else [])]
    write_line("\n".join([*aligned(table), *notes]), is_result=True)


def _cut(text: str) -> str:
    half = _WIDEST_CELL // 2
    return text if len(text) <= _WIDEST_CELL else f"{text[: half - 3]}...{text[-half:]}"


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
