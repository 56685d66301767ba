"""The implementation of `dasktrain status` and `ls`, which read runs without changing them."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from dasktrain import disk
from dasktrain.cli.progress import Progress
from dasktrain.cli.summary import aligned, print_summary
from dasktrain.cli.terminal import write_line
from dasktrain.errors import InputError
from dasktrain.results.finding import overview, run_folders
from dasktrain.results.run import describe
from dasktrain.store import registry
from dasktrain.store.layout import RunFolder
from dasktrain.store.lock import live_master
from dasktrain.store.reading import RunReader
from dasktrain.views.records import Describer, to_json

_POLL_SECONDS = 0.25
_HEADINGS = ("STATUS", "STARTED", "STEPS", "TRIALS", "BEST")


def print_status(path: Path, *, as_json: bool, watch: bool) -> None:
    if watch and as_json:
        raise InputError("--watch and --json do not go together; leave one out")
    folder = RunFolder.find(path)
    describer = _watch(folder) if watch else describe(RunReader(folder))
    if as_json:
        write_line(to_json(describer.everything()), is_result=True)
    else:
        print_summary(describer)


def _watch(folder: RunFolder) -> Describer:
    """Show the run's progress until its master exits, and return its last state."""
    progress = Progress(announces_events=True)
    try:
        for describer in poll_run(folder):
            if describer.alive:
                progress.show(describer.folder, describer.run)
    finally:
        progress.clear()
    return describer


def poll_run(folder: RunFolder) -> Iterator[Describer]:
    """Yield the run's state a few times a second, and one last time once its master has exited."""
    reader = RunReader(folder)
    while live_master(folder) and reader.refresh() is None:  # the run is being created
        time.sleep(_POLL_SECONDS)
    while (describer := describe(reader)).alive:
        yield describer
        time.sleep(_POLL_SECONDS)
    yield describer


def list_runs(folder: Path) -> None:
    rows = [(os.path.relpath(run.root), *_cells(run)) for run in run_folders(folder)]
    if not rows:
        write_line(f"There are no runs in {folder.resolve()}")
        return
    for line in aligned([("RUN", *_HEADINGS), *rows]):
        write_line(line, is_result=True)


def list_all_runs() -> None:
    from rich.filesize import decimal

    known = (entry.folder for entry in registry.entries() if not registry.forget_if_gone(entry))
    runs = [run for run in known if os.path.exists(run.reports)]
    rows = [(str(run.root), decimal(disk.usage(run.root)), *_cells(run)) for run in runs]
    if not rows:
        write_line("You have no runs on this machine")
        return
    for line in aligned([("RUN", "SIZE", *_HEADINGS), *rows]):
        write_line(line, is_result=True)


def _cells(folder: RunFolder) -> tuple[str, str, str, str, str]:
    try:
        status, start, steps, trials, best = overview(describe(RunReader(folder)))
    except (InputError, OSError) as error:
        return "unreadable", "", "", "", str(error)
    return status, f"{datetime.fromtimestamp(start):%Y-%m-%d %H:%M}", steps, str(trials), best
