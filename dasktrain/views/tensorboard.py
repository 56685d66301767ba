"""Each trial's TensorBoard events. The files are made from the run's state, and safe to delete.

A trial's file is only appended to, since a live TensorBoard cannot follow other changes. When
points in the file become outdated, as after a restart, the file is emptied and the whole history is
written to a new file.
"""

from __future__ import annotations

import io
import json
import math
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.plugins.hparams import api_pb2, metadata
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.summary.writer.record_writer import RecordWriter

from dasktrain.core.state.events import Metrics
from dasktrain.core.state.run_state import RunState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.store.layout import RunFolder
from dasktrain.views.records import hps_with_unit

_PREFIX = "events.out.tfevents."
_OWN_FILE = re.compile(re.escape(_PREFIX) + r"(\d{16})\.dasktrain")


@dataclass(slots=True)
class _File:
    """What a trial's newest file will hold once every `Addition` made so far has been written."""

    attempts: int
    time: float
    holds_back_last_row: bool = False
    """Whether to delay each row until the next exists, because the trial re-reports epochs."""
    rows: int = 0
    last_row: Metrics | None = None
    end_time: float | None = None
    name: str | None = None
    """The file's name. Only `TensorBoard.write`, which may run in a thread, reads or sets it."""

    def still_matches(self, trial: TrialState) -> bool:
        # The state replaces a row that changes, and all rows after it, with new objects. It is
        # therefore enough to check the identity of the last row that was written.
        last = trial.history[self.rows - 1] if 0 < self.rows <= len(trial.history) else None
        return last is self.last_row and self.end_time in (None, trial.end_time)


@dataclass(frozen=True, slots=True)
class Addition:
    """What to append to a trial's file. Later changes to the run's state do not affect it."""

    folder: str
    file: _File
    hps: dict[str, Any]
    rows: list[Metrics]
    since: float
    until: float
    final: Metrics | None
    """The record's performance, if the trial has ended."""
    axis: str
    """The column of a row that is TensorBoard's step."""
    place: int
    failed: bool

    def records(self) -> Iterator[bytes]:
        # The state keeps no time for a report, so the rows are spaced evenly up to `until`.
        seconds_per_row = (self.until - self.since) / (len(self.rows) or 1)
        for count, row in enumerate(self.rows, 1):
            metrics = {name: row[name] for name in row if name not in ("epoch", self.axis)}
            yield _scalars(self.since + count * seconds_per_row, int(row[self.axis]), metrics)
        if self.final is not None:
            final = {f"final/{name}": value for name, value in self.final.items()}
            yield _scalars(self.until, self.place, final)
            yield _ending(self.until, failed=self.failed)


class TensorBoard:
    def __init__(self, folder: RunFolder, run: RunState) -> None:
        self._folder = folder
        self._run = run
        self._files: dict[TrialState, _File] = {}
        self._versions: dict[str, int] = {}
        self.deadline = math.inf
        """The `time.monotonic` at which `write` gives up. The next master writes the rest."""

    def render(self, steps: Iterable[str]) -> list[Addition]:
        additions: list[Addition] = []
        now = time.time()
        for name in steps:
            step, visual = self._run.steps[name], str(self._folder.visual(name))
            for trial in reversed(step.changed_since(self._versions.get(name, 0))):
                if trial.attempts or trial.reused_from:
                    additions += self._catch_up(f"{visual}/{trial.number}", trial, now)
            self._versions[name] = step.version
        return additions

    def _catch_up(self, folder: str, trial: TrialState, now: float) -> Iterator[Addition]:
        file, attempts = self._files.get(trial), trial.attempts
        until = trial.end_time or (attempts[-1].end if attempts else None) or now
        if file is None or not file.still_matches(trial):
            holds_back_last_row = bool(
                file and file.attempts == len(attempts) and trial.status == "running"
            )
            file = self._files[trial] = _File(
                0, attempts[0].start if attempts else until, holds_back_last_row
            )
        file.attempts = len(attempts)
        end = -1 if file.holds_back_last_row and not trial.has_ended else None
        rows = trial.history[file.rows : end]
        if file.end_time is not None or not (rows or trial.has_ended or file.rows == 0):
            return
        yield Addition(
            folder=folder,
            file=file,
            hps=hps_with_unit(trial),
            rows=rows,
            since=file.time,
            until=until,
            final=trial.performance if trial.has_ended else None,
            axis=trial.axis,
            place=trial.place,
            failed=trial.status == "error",
        )
        if rows:
            file.rows, file.last_row, file.time = file.rows + len(rows), rows[-1], until
        file.end_time = trial.end_time

    def write(self, additions: Iterable[Addition]) -> None:
        """Append to the event files. Safe in a thread, since it does not touch the run's state."""
        for addition in additions:
            if time.monotonic() >= self.deadline:
                return
            file, beginning = addition.file, b""
            if file.name is None:
                os.makedirs(addition.folder, exist_ok=True)
                earlier = sorted(filter(_OWN_FILE.fullmatch, os.listdir(addition.folder)))
                if earlier and _is_complete(f"{addition.folder}/{earlier[-1]}", addition):
                    continue
                file.name = _start_new_file(addition.folder, earlier)
                beginning = _beginning(addition.since, addition.hps)
            try:
                self._append(f"{addition.folder}/{file.name}", beginning, addition.records())
            except FileNotFoundError:
                # Someone has deleted the file. The next master finds no end record, and so writes
                # the trial's events again.
                continue

    def _append(self, path: str, beginning: bytes, records: Iterable[bytes]) -> None:
        flags = os.O_WRONLY | os.O_APPEND | (os.O_CREAT if beginning else 0)
        with open(os.open(path, flags, 0o666), "wb", buffering=1 << 16) as file:
            file.write(beginning)
            for record in records:
                if time.monotonic() >= self.deadline:
                    return
                file.write(record)


def _is_complete(path: str, addition: Addition) -> bool:
    """Whether an earlier master finished the file: its last record is this trial's end record."""
    if addition.final is None:
        return False
    ending = _ending(addition.until, failed=addition.failed)
    with open(path, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - len(ending)))
        return file.read() == ending


def _start_new_file(folder: str, earlier: list[str]) -> str:
    """Empty the `earlier` files, and return a name that sorts after them, whatever the clock."""
    stamp = time.time_ns() // 1000
    for name in earlier:
        # Emptied rather than deleted: the Python loader of a live TensorBoard gets stuck at a file
        # that has disappeared.
        os.truncate(f"{folder}/{name}", 0)
        stamp = max(stamp, int(_OWN_FILE.sub(r"\1", name)) + 1)
    return f"{_PREFIX}{stamp:016}.dasktrain"


def _scalars(wall_time: float, step: int, values: Mapping[str, float]) -> bytes:
    event = Event(wall_time=wall_time, step=step)
    for tag, value in values.items():
        event.summary.value.add(tag=_utf_8(tag), simple_value=value)
    return _record(event)


def _beginning(wall_time: float, hps: Mapping[str, Any]) -> bytes:
    """An event file's header: a session start, which purges the trial's old events, and its hps."""
    version = Event(wall_time=wall_time, file_version="brain.Event:2")
    start = Event(wall_time=wall_time, session_log=SessionLog(status=SessionLog.START))
    data = HParamsPluginData()
    data.session_start_info.start_time_secs = wall_time
    for key, value in hps.items():
        entry = data.session_start_info.hparams[_utf_8(key)]
        if isinstance(value, bool):
            entry.bool_value = value
        elif isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53):
            entry.number_value = value
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            entry.string_value = _utf_8(text)
    hparams = _hparams_record(wall_time, metadata.SESSION_START_INFO_TAG, data)
    return _record(version) + _record(start) + hparams


def _ending(wall_time: float, *, failed: bool) -> bytes:
    data = HParamsPluginData()
    data.session_end_info.status = api_pb2.STATUS_FAILURE if failed else api_pb2.STATUS_SUCCESS
    data.session_end_info.end_time_secs = wall_time
    return _hparams_record(wall_time, metadata.SESSION_END_INFO_TAG, data)


def _hparams_record(wall_time: float, tag: str, data: Any) -> bytes:
    event = Event(wall_time=wall_time)
    about = metadata.create_summary_metadata(data)
    event.summary.value.add(tag=tag, metadata=about, tensor=metadata.NULL_TENSOR)
    return _record(event)


def _utf_8(text: str) -> str:
    """`text` with its lone surrogates escaped.

    An undecodable file name has lone surrogates, and protocol buffers refuse them.
    """
    return text.encode(errors="backslashreplace").decode()


def _record(event: Any) -> bytes:
    # TensorBoard's `EventFileWriter` would start a thread for each trial, and name the file itself.
    record = io.BytesIO()
    RecordWriter(record).write(event.SerializeToString())
    return record.getvalue()
