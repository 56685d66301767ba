"""`stop RUN STEP ID` and `set`, carried out by the live master or else by the CLI process."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dasktrain.core.state.events import HostsChanged
from dasktrain.core.state.run_state import Inputs
from dasktrain.core.steps.endings import stop_by_request
from dasktrain.errors import InputError, RunFailed
from dasktrain.master.recorder import Recorder
from dasktrain.nodes.options import split_host, take_hosts
from dasktrain.spec.load.overrides import what_was_set, with_keys_set
from dasktrain.spec.schema.settings import suggest
from dasktrain.spec.schema.track import require_mlflow
from dasktrain.store.backup import check_target
from dasktrain.store.journal import JournalWriter
from dasktrain.store.layout import RunFolder
from dasktrain.store.lock import RunLock
from dasktrain.store.reading import RunReader
from dasktrain.store.requests import Request
from dasktrain.views.result_files import Views

if TYPE_CHECKING:  # without a live master, Dask is not imported
    from dasktrain.master.steps import StepRun

_READ_AT_THE_START = ("secrets", "node_timeout", "reuse", "queues", "writable")
_READ_ALL_ALONG = ("queues.jobs: ", "queues.wait: ")


class Steering:
    def __init__(
        self,
        recorder: Recorder,
        open_steps: Mapping[str, StepRun] | None = None,
        check: Callable[[Inputs, bool], list[str]] = lambda inputs, sets_hosts: [],
        use_hosts: Callable[[Sequence[str]], list[str]] = lambda hosts: [],
    ) -> None:
        """A live master passes its steps, and a `check` that refuses what its nodes cannot run.

        Both `check` and `use_hosts`, which adds and drains hosts, return notes for the user.
        """
        self._use_hosts = use_hosts
        self._recorder, self._run, self._check = recorder, recorder.run, check
        self._is_live = open_steps is not None
        self._open = {} if open_steps is None else open_steps

    def do(self, request: Request) -> str:
        """Carry out a request, and return the message for the user. Raises `InputError`."""
        if request.action == "set":
            told = self._set(request.arguments)
        else:
            told = self._stop_trial(request.arguments[0], int(request.arguments[1]))
        for step in self._open.values():
            step.wake()
        return told

    def _stop_trial(self, name: str, number: int) -> str:
        if name not in self._run.inputs.plans:
            raise InputError(f'there is no step "{name}"; {suggest(name, self._run.inputs.plans)}')
        step = self._run.steps[name]
        if (trial := step.trials.get(number)) is None:
            known = f"{min(step.trials)} to {max(step.trials)}" if step.trials else "none yet"
            raise InputError(f"{name} has no trial {number}; it has {known}")
        if trial.was_stopped_by_request:
            return f"{name} #{number} is stopped"
        if trial.has_ended or trial.retraining:
            how = "finished, and trains again for its weights" if trial.retraining else trial.status
            raise InputError(f"{name} #{number} has already ended, as {how}")
        if live := self._open.get(name):
            live.decisions.end(trial, stop_by_request(trial, self._recorder.now()))
        else:  # dated at the step's last event, so that downtime is not charged to its budget
            moment = step.last_time or self._recorder.now()
            self._recorder.record_in(name, stop_by_request(trial, moment))
        is_search = self._run.inputs.plans[name].step.type == "search"
        if not is_search and all(each.status == "stopped" for each in step.trials.values()):
            return f"{name} #{number} is stopped, so {name} has nothing to keep, and fails"
        return f"{name} #{number} is stopped"

    def _set(self, assignments: Sequence[str]) -> str:
        hosts, keys = take_hosts(assignments)
        options = self._run.master.options if self._run.master else {}
        if hosts and not options.get("hosts"):
            raise InputError(
                "hosts: this run was not started with --hosts; once it is stopped, continue it "
                "with `dasktrain resume RUN --hosts A,B`"
            )
        lines, notes = self._set_keys(keys, sets_hosts=bool(hosts)) if keys else ([], [])
        if hosts:
            left = options.get("hosts_left") or ()
            was = tuple(host for host in options["hosts"] if split_host(host)[0] not in left)
            if hosts != was or left:
                self._recorder.record(HostsChanged(hosts=list(hosts)))
                lines.append(f"set hosts: {','.join(was) or '(none)'} -> {','.join(hosts)}")
            lines += self._use_hosts(hosts)
        return "\n".join([*lines, *notes] if lines else [*notes, "Nothing has changed"])

    def _set_keys(
        self, assignments: Sequence[str], *, sets_hosts: bool
    ) -> tuple[list[str], list[str]]:
        """Change the pipeline. Returns a line on each changed key, and further notes."""
        old = self._run.inputs
        data = with_keys_set(old.stored.pipeline, old.plans, assignments)
        notes, reopens = [], old.stored.reopens
        for before, after in zip(old.stored.pipeline["steps"], data["steps"], strict=True):
            name, asked = after["name"], after.get("trials")
            if asked == before.get("trials"):
                continue
            # With fewer trials than have begun, the next update would set finished ones aside.
            if asked is not None and asked < (begun := len(self._run.steps[name].trials)):
                after["trials"] = begun
                notes.append(f"{name} has begun {begun} trials, which all stay")
            elif self._has_concluded(name):
                reopens = True
                notes.append(f"{name} has already ended; `dasktrain resume` runs any added trials")
        lines = what_was_set(old.stored.pipeline, data)
        if not lines:
            return [], notes
        written = old.stored.written or old.stored.pipeline
        event = dataclasses.replace(
            old.stored,
            time=self._recorder.now(),
            pipeline=data,
            written=written if what_was_set(written, data) else None,
            reopens=reopens,
            redo=[],
            restart=False,
            retry_failed=False,
        )
        new = Inputs(event)
        if new.pipeline.backup not in (None, old.pipeline.backup):
            try:
                check_target(str(new.pipeline.backup), Path(event.project), self._recorder.folder)
            except InputError as error:
                raise InputError(f"backup: {error}") from None
        if new.pipeline.track not in (None, old.pipeline.track):
            require_mlflow()
        notes += self._check(new, sets_hosts)
        self._recorder.record(event)
        return [f"set {line}{self._when(line)}" for line in lines], notes

    def _has_concluded(self, name: str) -> bool:
        return self._run.is_finished(name) or (name in self._open and self._open[name].is_over)

    def _when(self, line: str) -> str:
        """A suffix for a line of `set`'s output, if that change takes effect only on a restart."""
        waits = line.startswith(_READ_AT_THE_START) and not line.startswith(_READ_ALL_ALONG)
        for name in self._run.inputs.plans:
            waits |= line.startswith(f"steps.{name}.after")
            waits |= line.startswith(f"steps.{name}.export") and self._run.is_finished(name)
        return ", from the master's next start" if waits and self._is_live else ""


def steer_stopped_run(folder: RunFolder, request: Request) -> str:
    """Apply a request to a stopped run, and return the message for the user."""
    reader = RunReader(folder)
    reader.read()  # a damaged folder is refused before it is locked
    try:
        return asyncio.run(_steer(reader, request))
    except OSError as error:
        raise RunFailed(f"{error.filename or folder.root}: {error.strerror or error}") from None


async def _steer(reader: RunReader, request: Request) -> str:
    with contextlib.ExitStack() as stack:
        lock = RunLock(reader.folder)
        stack.callback(lock.release)
        run = reader.read()
        journal = JournalWriter(reader.folder.reports, "run", reader.run_journal.offset)
        recorder = stack.enter_context(contextlib.closing(Recorder(reader, journal, lock, print)))
        message = Steering(recorder).do(request)
        recorder.log(message)
        await recorder.synced()
        Views(reader.folder, run).render().write()
        return message
