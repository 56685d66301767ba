"""Reads a run's `.reports`, and sends MLflow what it lacks."""

from __future__ import annotations

import itertools
import os
from typing import NamedTuple

from dasktrain import disk
from dasktrain.core.state import events
from dasktrain.errors import DasktrainError
from dasktrain.spec.plain import digest
from dasktrain.store.journal import JournalReader
from dasktrain.store.layout import RunFolder
from dasktrain.store.lock import live_master
from dasktrain.store.reading import RunReader
from dasktrain.views.tracking.entries import Standing, run_entry, standings, trial_entry
from dasktrain.views.tracking.mlflow_client import MlflowException, explain
from dasktrain.views.tracking.mlflow_runs import Added, Bookmark, MlflowRuns
from dasktrain.views.tracking.sender_lock import Turns


class NotSent(DasktrainError):
    """The server is out of reach, or has refused something. A later try loses nothing."""


class _Origin(NamedTuple):
    first_name: str
    """The pipeline's name may change, and the run stays in its experiment."""
    identity: str
    """The same for a copy of the folder, until a master continues that copy."""


def _origin_of(folder: RunFolder) -> _Origin:
    first, *later = JournalReader(folder.reports, "run").read()
    assert isinstance(first, events.PipelineStored)
    masters = [event for event in later if isinstance(event, events.MasterStarted)]
    moves = [new.time for old, new in itertools.pairwise(masters) if new.home != old.home]
    return _Origin(first.pipeline["name"], digest(first.time, first.project, moves))


class Sender:
    def __init__(self, folder: RunFolder, uri: str) -> None:
        self._folder, self._uri = folder, uri
        self._reader, self._turns = RunReader(folder), Turns(folder)
        self._reader.read()
        origin = _origin_of(folder)
        self._identity = origin.identity
        self.experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME") or origin.first_name
        self.added = Added()
        self.is_outdated = False
        """MLflow has a later state of the run than this folder, which is an older copy."""
        self._runs: MlflowRuns | None = None
        self._shown: dict[str, Standing] = {}
        self._synced: dict[str, int] = {}

    def send(self) -> None:
        """Send what is new. Raises `NotSent`."""
        with self._turns.take() as has_another_sent:
            runs, self._runs = self._runs, None
            try:
                if runs is None or has_another_sent:
                    self._shown = {}
                    runs = MlflowRuns(self._uri, self.experiment, self._identity, self.added)
                self._send(runs)
            except (MlflowException, ValueError) as error:  # the latter, if the answer is no JSON
                if isinstance(error, DasktrainError):
                    raise
                raise NotSent(explain(error)) from None
            self._runs = runs

    def finish(self) -> None:
        """Send what is new, and then see that no other request has doubled a run meanwhile."""
        self.send()
        if self.added.runs:
            self._runs = None
            self.send()

    def _send(self, runs: MlflowRuns) -> None:
        is_alive = live_master(self._folder) is not None
        run = self._reader.read()
        bookmark = Bookmark(int(run.master.time) if run.master else 0, self._sync_journals())
        self.is_outdated = runs.is_ahead_of(bookmark)
        if self.is_outdated:
            return
        root = self._folder.root
        runs.show_run(run_entry(run, root.name, str(root), is_alive=is_alive), bookmark)
        refusal = None
        for standing in standings(run, is_alive=is_alive):
            if self._shown.get(standing.key) != standing:
                try:
                    runs.show_trial(trial_entry(standing))
                except MlflowException as error:
                    if error.error_code != "INVALID_PARAMETER_VALUE":
                        raise
                    refusal = error  # one trial must not keep the others back
                self._shown[standing.key] = standing
        if refusal:
            raise refusal

    def _sync_journals(self) -> int:
        """Make what has been read safe against a power cut, and return its size."""
        for journal in (self._reader.run_journal, *self._reader.step_journals.values()):
            if journal.offset != self._synced.get(str(journal.path), 0):
                disk.sync(journal.path)
                self._synced[str(journal.path)] = journal.offset
        return sum(self._synced.values())
