"""The `track` command."""

from __future__ import annotations

from pathlib import Path

from dasktrain.cli.terminal import write_line
from dasktrain.errors import DasktrainError, InputError
from dasktrain.spec.schema.track import require_mlflow, server_address
from dasktrain.store.layout import RunFolder
from dasktrain.store.reading import RunReader


def send_run(run_folder: Path, uri: str | None) -> None:
    folder = RunFolder.find(run_folder)
    uri = _stored_uri(folder) if uri is None else _checked(uri)
    require_mlflow()
    from dasktrain.views.tracking.sender import NotSent, Sender

    sender = Sender(folder, uri)
    try:
        sender.finish()
    except (NotSent, OSError) as error:
        again = "The same command goes on where this one stopped"
        raise DasktrainError(f"MLflow at {uri} cannot be updated: {error}\n{again}") from None
    where, added = f'the experiment "{sender.experiment}" at {uri}', sender.added
    if sender.is_outdated:
        write_line(f"Sent nothing: {where} has a later state of the run than this folder")
    else:
        write_line(f"Added {added.runs:,} run(s) and {added.points:,} point(s) to {where}")


def _stored_uri(folder: RunFolder) -> str:
    track = RunReader(folder).read().inputs.pipeline.track
    if track is None:
        raise InputError("this run's pipeline has no `track`; name the server with --mlflow URI")
    return track.mlflow


def _checked(uri: str) -> str:
    try:
        return server_address(uri)
    except ValueError as error:
        raise InputError(f"--mlflow: {error}") from None
