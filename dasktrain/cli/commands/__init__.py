"""The Typer application, with its commands grouped into modules by job.

Each command imports its dependencies only when it is called, so that `--help` starts quickly.
"""

from __future__ import annotations

from collections.abc import Callable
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


_COMMANDS: dict[str, Callable[..., None]] = {
    "init": authoring.init,
    "check": authoring.check,
    "run": running.run,
    "master": running.master,
    "resume": running.resume,
    "worker": running.worker,
    "stop": running.stop,
    "set": running.set_keys,
    "status": results.status,
    "logs": results.logs,
    "report": results.report,
    "predict": results.predict,
    "compare": results.compare,
    "track": results.track,
    "ls": results.ls,
    "schema": authoring.schema,
}
for _name, _function in _COMMANDS.items():
    app.command(_name)(_function)
