"""The Typer application, with its commands grouped into modules by job.

Each command imports its dependencies only when it is called, so that `--help` starts quickly.
"""

from __future__ import annotations

from typing import Annotated

import typer

from dasktrain import __version__
from dasktrain.cli.commands import authoring, results, running
from dasktrain.cli.terminal import write_line

app = typer.Typer(
    name="dasktrain",
    help="Search, train and evaluate PyTorch models on Dask, with a resume that can be trusted.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        write_line(f"dasktrain {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    return


app.command("init")(authoring.init)
app.command("check")(authoring.check)
app.command("run")(running.run)
app.command("master")(running.master)
app.command("resume")(running.resume)
app.command("worker")(running.worker)
app.command("stop")(running.stop)
app.command("set")(running.set_keys)
app.command("status")(results.status)
app.command("top")(running.top)
app.command("logs")(results.logs)
app.command("report")(results.report)
app.command("serve")(results.serve)
app.command("rerun")(results.rerun)
app.command("export")(results.export)
app.command("predict")(results.predict)
app.command("compare")(results.compare)
app.command("track")(results.track)
app.command("ls")(results.ls)
app.command("clean")(results.clean)
app.command("schema")(authoring.schema)
