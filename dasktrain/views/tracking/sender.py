"""Reads a run's `.reports`, and sends MLflow what it lacks.

The master runs this module with the run folder and URI, and shows the user each line that it
prints. A line on its stdin means that the run has ended, and EOF that the master is gone. The exit
status is 0 only if everything has been sent.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import os
import secrets
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from dasktrain import disk
from dasktrain.core.state import events
from dasktrain.errors import DasktrainError
from dasktrain.spec.plain import digest
from dasktrain.store.journal import JournalReader
from dasktrain.store.layout import RunFolder
from dasktrain.store.lock import live_master
from dasktrain.store.reading import RunReader
from dasktrain.views.records import Describer
from dasktrain.views.tracking.entries import changed_entries, run_entry
from dasktrain.views.tracking.mlflow_runs import ERRORS, Added, Bookmark, MlflowRuns, explain

_CANNOT_LOCK = (errno.EACCES, errno.EROFS, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_LEAST_WAIT_SECONDS = 2.0
_LONGEST_RETRY_SECONDS = 30.0
_WAIT_PER_CPU_SECOND = 5
"""The seconds to wait for each second of CPU time used, which leaves the CPU to the trials."""


class NotSent(DasktrainError):
    """The MLflow server is unreachable or has refused a request. Retrying later loses no data."""


class Sender:
    def __init__(self, folder: RunFolder, uri: str) -> None:
        self._folder, self._uri = folder, uri
        self._reader, self._token = RunReader(folder), secrets.token_hex(8).encode()
        self._reader.read()
        first, *later = JournalReader(folder.reports, "run").read()
        assert isinstance(first, events.PipelineStored)
        masters = [event for event in later if isinstance(event, events.MasterStarted)]
        moves = [new.time for old, new in itertools.pairwise(masters) if new.home != old.home]
        self._identity = digest(first.time, first.project, moves)
        """The run's id in MLflow. A copy of the folder shares it until the copy is resumed."""
        self.experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME") or first.pipeline["name"]
        """The MLflow experiment: by default the pipeline's original name, even after a rename."""
        self.added = Added()
        self.is_outdated = False
        """Whether MLflow has a later state of the run, because this folder is an older copy."""
        self._runs: MlflowRuns | None = None
        self._shown: dict[str, object] = {}
        self._synced: dict[str, int] = {}

    def send(self) -> None:
        """Send what is new. Raises `NotSent`."""
        with self._locked() as has_another_sent:
            runs, self._runs = self._runs, None
            try:
                if runs is None or has_another_sent:
                    self._shown = {}
                    runs = MlflowRuns(self._uri, self.experiment, self._identity, self.added)
                self._send(runs)
            except DasktrainError:
                raise
            except ERRORS as error:
                raise NotSent(explain(error)) from None
            self._runs = runs

    @contextlib.contextmanager
    def _locked(self) -> Iterator[bool]:
        """Lock out the run's other sender processes. Yields whether another held the lock last."""
        with contextlib.ExitStack() as stack:
            try:
                descriptor = os.open(self._folder.track_lock, os.O_RDWR | os.O_CREAT, 0o666)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            except OSError as error:
                # A read-only run is sent without the lock. Any duplicates are deleted later.
                if error.errno not in _CANNOT_LOCK:
                    raise
                last = self._token
            else:
                last = os.read(descriptor, len(self._token))
                if last != self._token:
                    os.pwrite(descriptor, self._token, 0)
            yield last != self._token

    def finish(self) -> None:
        """Send what is new, and then delete any MLflow run that a late request has duplicated."""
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
        runs.show_run(run_entry(Describer(self._folder, run, is_alive)), bookmark)
        runs.show_trials(changed_entries(run, self._shown, is_alive=is_alive))

    def _sync_journals(self) -> int:
        """Sync the journals as far as they have been read, and return that size in bytes."""
        for journal in (self._reader.run_journal, *self._reader.step_journals.values()):
            if journal.offset != self._synced.get(str(journal.path), 0):
                disk.sync(journal.path)
                self._synced[str(journal.path)] = journal.offset
        return sum(self._synced.values())


def _watch_master(has_ended: threading.Event) -> None:
    while os.read(sys.stdin.fileno(), 1):
        has_ended.set()
    os._exit(1)


def main(folder: str, uri: str) -> int:
    has_ended = threading.Event()
    threading.Thread(target=_watch_master, args=(has_ended,), daemon=True).start()
    sender, retry_seconds = Sender(RunFolder(Path(folder)), uri), 0.0
    while True:
        is_last, began = has_ended.is_set(), time.process_time()
        try:
            sender.finish() if is_last else sender.send()
        except NotSent as error:
            if not retry_seconds:
                print(f"MLflow at {uri} cannot be updated, and the run is unharmed: {error}")
            retry_seconds = min(2 * retry_seconds or _LEAST_WAIT_SECONDS, _LONGEST_RETRY_SECONDS)
        else:
            if retry_seconds:
                print(f"MLflow at {uri} has caught up")
            retry_seconds = 0.0
        if is_last:
            return 1 if retry_seconds else 0
        rest = _WAIT_PER_CPU_SECOND * (time.process_time() - began)
        has_ended.wait(max(_LEAST_WAIT_SECONDS, retry_seconds, rest))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
