"""The arguments that several groups of commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from dasktrain.errors import InputError

PipelineArgument = Annotated[
    str, typer.Argument(metavar="PIPELINE", help="A YAML or JSON file, or module:name.")
]
RunArgument = Annotated[
    Path, typer.Argument(metavar="RUN", help="A run folder, or one of its .reports files.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key, as in steps.search.trials=50."),
]


def _complete_step(context: typer.Context, incomplete: str) -> list[str]:
    from dasktrain.store.layout import RunFolder
    from dasktrain.store.reading import RunReader

    try:
        folder = RunFolder.find(context.params["run_folder"] or "")
        return list(RunReader(folder).read().inputs.plans)
    except InputError:
        return []


STEP = typer.Argument(metavar="STEP", help="A step's name.", autocompletion=_complete_step)
TRIAL = typer.Argument(metavar="ID", min=0, help="A trial's number.")
StepArgument = Annotated[str | None, STEP]
TrialArgument = Annotated[int | None, TRIAL]
