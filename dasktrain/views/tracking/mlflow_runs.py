"""Makes MLflow's runs match a run's entries, within the documented limits of its REST API.

The server alone knows what has been sent: each MLflow run has tags that say which entry it shows,
and how many of its points. A sender can therefore be killed at any moment, and the next one
resumes. No master imports this module, as it sets environment variables.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

os.environ |= {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # A request whose answer is lost may have made a run, so only the sender may repeat one.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from dasktrain.spec.plain import digest
from dasktrain.views.tracking.entries import RUN_KEY, Entry, Point

Item = TypeVar("Item", bound=tuple[Any, ...])

ERRORS = (MlflowException, ValueError)  # ValueError: the answer is not JSON
_MAX_PARAMS = 100
_MAX_POINTS = 990
"""The most points in a batch. MLflow allows 1,000 items, and a tag is sent with the points."""
_MAX_KEY_BYTES = 250
_MAX_VALUE_BYTES = 5000
"""MLflow's limit for a tag's value. Its limit for a parameter is 6,000."""
_MAX_BATCH_BYTES = 900_000
"""The most bytes of points or parameters in a request. The rest of MLflow's 1 MB is for tags."""
_BYTES_AROUND_AN_ITEM = 120
_HASH_LETTERS = 8
_CREDENTIALS = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN")
_MAX_ERROR_LETTERS = 300

_IDENTITY = "dasktrain.sync.run"
_KEY = "dasktrain.sync.key"
_CREATED = "dasktrain.sync.created"
_POINTS = "dasktrain.sync.points"
"""The tag with the number of points that an MLflow run holds, and their hash."""
_READ = "dasktrain.sync.read"
"""The tag of the parent MLflow run that holds the last sender's `Bookmark`."""
_STATUSES = {
    "unstarted": "SCHEDULED",
    "paused": "SCHEDULED",
    "running": "RUNNING",
    "finished": "FINISHED",
    "error": "FAILED",
    "pruned": "KILLED",
    "stopped": "KILLED",
}


@dataclass
class _Remote:
    """What the server holds of one entry."""

    id: str
    start_ms: int
    status: str
    end_ms: int | None
    tags: dict[str, str]
    params: dict[str, str]
    unsure_metrics: set[str]
    """Metrics that may have more points than `_POINTS` says, since batches are not atomic."""

    @classmethod
    def of(cls, run: Run) -> _Remote:
        info, data = run.info, run.data
        held = (dict(data.tags), dict(data.params), set(data.metrics))
        return cls(info.run_id, info.start_time, info.status, info.end_time, *held)

    @property
    def point_count(self) -> int:
        return int(self.tags.get(_POINTS, "0").split()[0])

    def contradicts(self, entry: Entry) -> bool:
        """Whether the server has points or hps that the trial no longer has, as after a restart."""
        if any(self.params.get(key, text) != text for key, text in _as_params(entry.hps)):
            return True
        if len(entry.points) < self.point_count:
            return entry.has_all_points
        mark = _Mark(entry.points[: self.point_count])
        return self.point_count > 0 and str(mark) != self.tags[_POINTS]


def _as_params(hps: dict[str, Any]) -> list[tuple[str, str]]:
    return [(_key_for(name), _text_for(value)) for name, value in hps.items()]


class _Mark:
    """A running count and hash of metric points. Its `str` is the value of the `_POINTS` tag."""

    def __init__(self, points: Sequence[Point]) -> None:
        self._count, self._hash = 0, hashlib.sha256()
        self.add(points)

    def add(self, points: Sequence[Point]) -> None:
        self._count += len(points)
        self._hash.update("".join(ascii(tuple(point)) for point in points).encode())

    def __str__(self) -> str:
        return f"{self._count} {self._hash.hexdigest()[:16]}"


class Bookmark(NamedTuple):
    """How far a sender has read `.reports`."""

    master_time: int
    """When the last master started. A later time with shorter journals means a resumed backup."""
    journal_bytes: int


@dataclass
class Added:
    runs: int = 0
    points: int = 0


class MlflowRuns:
    """The MLflow runs that mirror one dasktrain run.

    After any exception the server's state is unknown, so the caller must make a new instance.
    """

    def __init__(self, uri: str, experiment: str, identity: str, added: Added) -> None:
        self._client, self._identity, self._added = MlflowClient(uri), identity, added
        found = self._client.get_experiment_by_name(experiment)
        if found and found.lifecycle_stage != "active":
            way = "restore it, or name another in MLFLOW_EXPERIMENT_NAME"
            raise ValueError(f'the experiment "{experiment}" is deleted; {way}')
        self._experiment = (
            found.experiment_id if found else self._client.create_experiment(experiment)
        )
        self._remotes: dict[str, _Remote] = {}
        # A request that has timed out may be served late, and so make a second run for an entry.
        # Every sender keeps the same one of the two.
        for remote in sorted(self._search(), key=lambda each: (each.tags[_CREATED], each.id)):
            if duplicate := self._remotes.get(remote.tags[_KEY]):
                self._discard(duplicate)
            self._remotes[remote.tags[_KEY]] = remote

    def _discard(self, remote: _Remote) -> None:
        """Delete a run, or tag it as superseded for a user who may only edit."""
        try:
            self._client.delete_run(remote.id)
        except MlflowException as error:
            if error.error_code != "PERMISSION_DENIED":
                raise
            if remote.status in ("RUNNING", "SCHEDULED"):
                self._client.set_terminated(remote.id, "KILLED")
            tags = {
                "mlflow.runName": _name_for(f"{remote.tags['mlflow.runName']} (superseded)"),
                "dasktrain.superseded": "true",
                "dasktrain.kept": "false",
                _IDENTITY: "superseded",  # so no sender finds it again
            }
            self._send_tags(remote, tags)

    def _search(self) -> Iterator[_Remote]:
        wanted, token = f"tags.`{_IDENTITY}` = '{self._identity}'", None
        found: dict[str, Run] = {}  # pages overlap if runs are added meanwhile
        while True:
            page = self._client.search_runs([self._experiment], wanted, page_token=token)
            found |= {run.info.run_id: run for run in page}
            if not (token := page.token):
                return map(_Remote.of, found.values())

    def is_ahead_of(self, own: Bookmark) -> bool:
        if (parent := self._remotes.get(RUN_KEY)) is None:
            return False
        sent = Bookmark(*map(int, parent.tags.get(_READ, "0 0").split()))
        return own.journal_bytes < sent.journal_bytes and own.master_time <= sent.master_time

    def show_run(self, entry: Entry, bookmark: Bookmark) -> None:
        self._show(entry, {_READ: " ".join(map(str, bookmark))})

    def show_trials(self, entries: Iterable[Entry]) -> None:
        refusal = None
        for entry in entries:
            try:
                self._show(entry, {"mlflow.parentRunId": self._remotes[RUN_KEY].id})
            except MlflowException as error:
                if error.error_code != "INVALID_PARAMETER_VALUE":
                    raise
                refusal = error  # one trial must not keep the others back
        if refusal:
            raise refusal

    def _show(self, entry: Entry, more_tags: dict[str, str]) -> None:
        tags = {f"dasktrain.{name}": _text_for(text) for name, text in entry.tags.items()}
        tags |= more_tags | {"mlflow.runName": _name_for(entry.name)}
        remote = self._remotes.get(entry.key)
        if remote and remote.contradicts(entry):
            self._discard(remote)  # MLflow cannot remove single points
            remote = None
        remote = self._remotes[entry.key] = remote or self._create(entry, tags)
        self._send_hps(remote, entry.hps)
        self._send_points(remote, entry.points)
        if changed := {key: text for key, text in tags.items() if remote.tags.get(key, "") != text}:
            self._send_tags(remote, changed)
        self._send_status(remote, entry)

    def _create(self, entry: Entry, tags: dict[str, str]) -> _Remote:
        marks = {_IDENTITY: self._identity, _KEY: entry.key, _CREATED: f"{time.time_ns():020}"}
        tags = {key: text for key, text in tags.items() if text} | marks
        run = self._client.create_run(self._experiment, round(entry.start_time * 1000), tags)
        self._added.runs += 1
        return _Remote.of(run)

    def _send_tags(
        self, remote: _Remote, tags: dict[str, str], metrics: Sequence[Metric] = ()
    ) -> None:
        batch = [RunTag(*tag) for tag in tags.items()]
        self._client.log_batch(remote.id, metrics=metrics, tags=batch, synchronous=True)
        remote.tags |= tags

    def _send_hps(self, remote: _Remote, hps: dict[str, Any]) -> None:
        missing = [(key, text) for key, text in _as_params(hps) if key not in remote.params]
        for batch in _batches(missing, _MAX_PARAMS):
            self._client.log_batch(
                remote.id, params=[Param(*param) for param in batch], synchronous=True
            )
            remote.params.update(batch)

    def _send_points(self, remote: _Remote, points: list[Point]) -> None:
        if not (new := points[remote.point_count :]):
            return
        mark = _Mark(points[: remote.point_count])
        there = {
            (key, metric.step)
            for key in remote.unsure_metrics
            for metric in self._client.get_metric_history(remote.id, key)
        }
        for batch in _batches([(_key_for(point.metric), point) for point in new], _MAX_POINTS):
            # Any sender gives a point the same time, so that MLflow's database drops a repeat.
            metrics = [
                Metric(key, point.value, remote.start_ms, point.step)
                for key, point in batch
                if (key, point.step) not in there
            ]
            mark.add([point for _, point in batch])
            self._send_tags(remote, {_POINTS: str(mark)}, metrics)
            self._added.points += len(metrics)
        remote.unsure_metrics = set()

    def _send_status(self, remote: _Remote, entry: Entry) -> None:
        status = _STATUSES[entry.status]
        end_ms = round(entry.end_time * 1000) if entry.end_time else remote.end_ms
        if (status, end_ms) == (remote.status, remote.end_ms):
            return
        if entry.end_time:
            self._client.set_terminated(remote.id, status, end_ms)
        else:
            self._client.update_run(remote.id, status)
        remote.status, remote.end_ms = status, end_ms


def explain(error: BaseException) -> str:
    """One line on why a request has failed, without the credentials that it may quote."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    text = str(error) or type(error).__name__
    for name in _CREDENTIALS:
        for word in os.environ.get(name, "").split():
            text = text.replace(word, "***").replace(repr(word)[1:-1], "***")
    return " ".join(text.split())[:_MAX_ERROR_LETTERS]


@functools.cache
def _key_for(name: str) -> str:
    """`name` if MLflow accepts it, and otherwise a sanitised form with a hash to keep it unique."""
    plain = re.sub(r"[^\w./ -]", "_", name)
    if any(not part or part.startswith("..") or part == "." for part in plain.split("/")):
        plain = re.sub(r"[./]", "_", plain)
    if name and plain == name and len(name.encode()) <= _MAX_KEY_BYTES:
        return name
    prefix = _cut(plain, _MAX_KEY_BYTES - _HASH_LETTERS - 1)
    return f"{prefix}-{digest(ascii(name))[:_HASH_LETTERS]}"


def _text_for(value: Any, limit: int = _MAX_VALUE_BYTES) -> str:
    """A value as the text of a parameter or tag, cut to `limit` bytes with three dots."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = text.encode(errors="backslashreplace").decode().replace("\0", "\\0")
    return text if len(text.encode()) <= limit else f"{_cut(text, limit - 3)}..."


def _name_for(name: str) -> str:
    return _text_for(name, _MAX_KEY_BYTES)


def _cut(text: str, limit: int) -> str:
    return text.encode()[:limit].decode(errors="ignore")


def _batches(items: Sequence[Item], most: int) -> Iterator[list[Item]]:
    batch: list[Item] = []
    size = 0
    for item in items:
        cost = len(json.dumps(item)) + _BYTES_AROUND_AN_ITEM
        if len(batch) == most or size + cost > _MAX_BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += cost
    if batch:
        yield batch
