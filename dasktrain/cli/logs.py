"""The implementation of `dasktrain logs`, which prints or follows master and trial logs."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from dasktrain.cli.status import poll_run
from dasktrain.cli.terminal import write_line
from dasktrain.core.state.trial_state import TrialState
from dasktrain.errors import InputError
from dasktrain.protocol.trial_files import LOG
from dasktrain.results.run import describe
from dasktrain.store.layout import RunFolder
from dasktrain.store.reading import RunReader, step_named, trial_named
from dasktrain.views.records import Describer

_CHUNK_BYTES = 1 << 20


class _Tail:
    """Reads the lines that are appended to a file, like `tail -f`."""

    def __init__(self, path: Path, prefix: str = "") -> None:
        self._path, self._prefix = path, prefix
        self._offset = 0
        self._partial_line = b""

    def lines(self, *, last: bool) -> Iterator[str]:
        """Yield newly appended lines in batches. An incomplete line is held back unless `last`."""
        while chunk := self._read():
            data = self._partial_line + chunk
            end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
            end = end or (len(data) if len(data) > _CHUNK_BYTES else 0)
            self._partial_line = data[end:]
            yield from self._text(data[:end])
        if last:
            yield from self._text(self._partial_line)
            self._partial_line = b""

    def _read(self) -> bytes:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                chunk = file.read(_CHUNK_BYTES)
        except FileNotFoundError:
            return b""  # nothing has been written yet
        except OSError as error:
            raise InputError(f"{self._path}: cannot be read: {error.strerror}") from None
        self._offset += len(chunk)
        return chunk

    def _text(self, data: bytes) -> Iterator[str]:
        # Each state of a progress bar, which redraws itself with "\r", becomes a line.
        text = re.sub(r"(?m)^\r+", "", data.decode(errors="backslashreplace"))
        if text:
            lines = re.sub(r"\r+\n?", "\n", text).removesuffix("\n").split("\n")
            yield "\n".join(self._prefix + line for line in lines)


def print_logs(path: Path, step: str | None, number: int | None, *, follow: bool) -> None:
    folder = RunFolder.find(path)
    if step is None:
        texts = _master_log(folder, follow)
    else:
        describers = poll_run(folder) if follow else [describe(RunReader(folder))]
        texts = _trial_logs(describers, step, number, follow)
    for text in texts:
        if not write_line(text, is_result=True):
            return


def _master_log(folder: RunFolder, follow: bool) -> Iterator[str]:
    tail, describer = _Tail(folder.master_log), None
    for describer in poll_run(folder) if follow else ():
        yield from tail.lines(last=not describer.alive)
    yield from tail.lines(last=True)
    if describer:
        _warn_if_master_died(describer)


def _trial_logs(
    describers: Iterable[Describer], name: str, number: int | None, follow: bool
) -> Iterator[str]:
    tails: dict[TrialState, _Tail] = {}
    versions: dict[TrialState, int] = {}
    for describer in describers:
        may_grow = follow and describer.alive
        trials, is_over = _selected_trials(describer, name, number, may_wait=may_grow)
        for trial in (each for selected in trials for each in selected.trainings):
            if trial not in tails:
                label = trial.label if number is None else trial.subtrial_name
                prefix = f"{label} " if label else ""
                tails[trial] = _Tail(describer.folder.trial(name, trial) / LOG, prefix)
            # A trial's log is complete by the time that the end of its attempt is recorded.
            if trial.status == "running" or versions.get(trial) != trial.version:
                versions[trial] = trial.version
                yield from tails[trial].lines(last=not may_grow or trial.status != "running")
        if is_over:
            return
    if follow:
        _warn_if_master_died(describer)


def _selected_trials(
    describer: Describer, name: str, number: int | None, *, may_wait: bool
) -> tuple[list[TrialState], bool]:
    """The trials to print, and whether they have all ended."""
    run = describer.run
    step = step_named(run, name)
    # Only a finished step is over: a master that has just started may have yet to resume a stopped
    # or failed step.
    is_over = run.is_finished(name)
    if number is None:
        return list(step.trials.values()), is_over
    if may_wait and not is_over and number >= step.next_number:
        return [], False
    trial = trial_named(run, name, number)
    return [trial], is_over or trial.has_ended


def _warn_if_master_died(describer: Describer) -> None:
    if describer.status != describer.run.status:
        write_line("the master is gone; `dasktrain resume` continues", sys.stderr)
