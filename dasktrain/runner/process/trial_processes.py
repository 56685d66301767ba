"""The forked processes below a runner, which keep one trial's state from leaking into another.

    runner ──> imports the user's modules ──> loads the data ──> one process for each trial

Each process forks the next, and is replaced once a trial needs other modules or other data. A
process whose state a fork cannot copy runs a single trial itself.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import importlib
import json
import os
import signal
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from dasktrain import stop_signal
from dasktrain.errors import Paused, ProcessKilled, Pruned, Stopped, TrialError
from dasktrain.isolation.own_files import OwnFiles
from dasktrain.isolation.patches import debugger, forkability
from dasktrain.isolation.patches.notes import EDITED, add_note
from dasktrain.isolation.read_watch import ReadWatch
from dasktrain.isolation.sandbox import Sandbox
from dasktrain.protocol.attempt_types import Outcome
from dasktrain.protocol.runner_messages import Ended, Probe, RunnerSetup, RunTrial
from dasktrain.protocol.trial_files import PROJECT_FILES
from dasktrain.runner import checks, forking, linux, tracebacks
from dasktrain.runner.channel import WorkerChannel
from dasktrain.runner.kinds import kind_of
from dasktrain.runner.randomness import Seeder
from dasktrain.runner.reports import final_metrics
from dasktrain.runner.running_trial import RunningTrial, failure
from dasktrain.spec.work import work_of

Request = Probe | RunTrial
"""What is passed down the chain of processes. A `Probe` in it has exactly one desc."""

_STOPPED = Ended(Outcome(reason="stopped"), spent=True, killed_by=int(signal.SIGTERM))


class _Level(enum.IntEnum):
    RUNNER = 0
    IMPORTS = 1
    DATA = 2
    TRIAL = 3


class TrialProcesses:
    """One process in the chain from runner to trial. Each has a copy, with its level and child."""

    def __init__(
        self, setup: RunnerSetup, channel: WorkerChannel, sandbox: Sandbox, watch: ReadWatch | None
    ) -> None:
        self.setup, self._channel, self._sandbox = setup, channel, sandbox
        self._watch = watch
        self._seeder = Seeder()
        self._cache: dict[str, Any] = {}
        self._level, self._pid = _Level.RUNNER, os.getpid()
        self._child: forking.Child | None = None
        self._child_key: object = None
        self._obstacle: str | None = None
        self._files: OwnFiles | None = None

    def do(self, request: Request) -> Any:
        """Pass the request to a child with the right modules and data, and return its answer."""
        answer, is_spent = self._ask(request)
        if is_spent:
            self.close()
        return answer

    def _ask(self, request: Request) -> tuple[Any, bool]:
        level = _Level(self._level + 1)
        key = _key_of(request, level)
        if key != self._child_key:
            self.close()
        if self._child is None:
            self._child, self._child_key = forking.Child(functools.partial(self._serve, level)), key
        answer, is_spent = self._child.ask(request)
        return answer, is_spent

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None

    def _serve(self, level: _Level, parent: Connection) -> NoReturn:
        self._level, self._pid, self._child = level, os.getpid(), None
        self._sandbox.reset()
        if self._watch:
            self._watch.renew()
        shared, is_new = forkability.shared_resources() if level < _Level.TRIAL else set(), True
        while request := _receive(parent):
            answer = self._prepare(request, level, is_new=is_new)
            has_worked = is_new or (level is _Level.DATA and _has_data(request))
            if level < _Level.TRIAL and has_worked and not answer:
                written = min(self._sandbox.written(), default=None) if is_new else None
                obstacle = forkability.obstacle(shared, has_children=linux.has_children())
                self._obstacle = f"wrote {written}" if written else obstacle
            is_new = False
            if isinstance(request, Probe):
                parent.send((answer, False))
            elif answer or self._obstacle or level is _Level.TRIAL:
                self._end(parent, answer or self._run_here(request))
            else:
                answer, is_spent = self._ask(request)
                parent.send((answer, False))
                if is_spent:  # the child's memory is freed while the master chooses the next trial
                    self.close()
        self.close()
        forking.exit_as_a_script(lambda: None)

    def _prepare(self, request: Request, level: _Level, *, is_new: bool) -> Ended | str | None:
        """Import the code or load the data, by `level`. Return the answer to send if that fails."""
        if level is _Level.IMPORTS and is_new:
            self._seeder.seed(0)  # so that import-time random numbers are the same for all trials
        if isinstance(request, Probe):
            return checks.probe(request.descs[0], self.setup)
        job, is_alone = request, request.assignment.group_size == 1
        try:
            if level is _Level.IMPORTS:
                checks.import_code(job.assignment.desc)
            elif level is _Level.DATA and (_has_data(job) or (is_new and is_alone)):
                os.chdir(self._sandbox.folder)
                self._seeder.seed(0)
                kind_of(work_of(job.assignment.desc)).prepare(self._attempt(job))
        except BaseException as error:
            return self._failure(error)
        return None

    def _run_here(self, job: RunTrial) -> Ended:
        if self._obstacle:
            what = "importing its code" if self._level is _Level.IMPORTS else "loading its data"
            hint = (
                "; list a shared folder in writable" if self._obstacle.startswith("wrote") else ""
            )
            forking.log(f"{what} {self._obstacle}, so that is repeated for each trial{hint}")
        os.chdir(self._sandbox.folder)
        try:
            if job.assignment.group_size == 1:
                ended = self._trial(job)
            else:
                group = importlib.import_module("dasktrain.fusion.group")  # late: it imports torch
                group.FusedGroup(self.setup, self._channel, self._cache, self._sandbox).run(job)
                ended = Ended(Outcome(), spent=False)
        except BaseException as error:
            return self._failure(error)
        self._exit_if_forked(0)
        return ended

    def _attempt(self, job: RunTrial) -> RunningTrial:
        return RunningTrial(job, self.setup, self._channel, self._cache, sandbox=self._sandbox)

    def _trial(self, job: RunTrial) -> Ended:
        work = work_of(job.assignment.desc)
        self._sandbox.settle(job)
        attempt = self._attempt(job)
        if not work.is_subprocess:  # a subprocess's files are copied by its own monitor
            files = OwnFiles(self._sandbox, job.folder / PROJECT_FILES)
            files.restore()
            self._files = files

        def before_commit() -> None:
            self._sandbox.record_root(job.folder)
            if self._files:
                self._files.keep()

        self._channel.before_commit = before_commit
        function = kind_of(work).entry(work, evaluates=job.assignment.evaluates)
        attempt.seed_generators(self._seeder)
        try:
            result, early_end = function(attempt), attempt.early_end
            if early_end is Stopped:
                raise Stopped
        except (Pruned, Paused) as end:
            result, early_end = None, type(end)
        finally:
            if os.getpid() == self._pid:
                attempt.end()
        if not isinstance(result, Outcome):
            metrics = final_metrics(result, attempt.objectives)
            result = Outcome(metrics, seeds_itself=attempt.seeds_itself)
        outcome = dataclasses.replace(result, weights=attempt.saved_model())
        if early_end is Paused and not outcome.restart:
            outcome = Outcome(reason="paused")  # a paused trial has no result yet
        elif early_end and not outcome.restart:
            outcome = dataclasses.replace(outcome, reason=early_end.reason)
        return Ended(outcome, spent=False)

    def _failure(self, error: BaseException) -> Ended:
        code = error.code if isinstance(error, SystemExit) else 1
        self._exit_if_forked(code if isinstance(code, int) else int(code is not None))
        if isinstance(error, ProcessKilled):
            return Ended(Outcome(), spent=True, killed_by=error.signal_number)
        if isinstance(error, Stopped):
            return _STOPPED
        if stop_signal.has_come():  # the same signal may have killed a helper process
            said = tracebacks.describe(error)
            forking.log(f"while it was being stopped, the trial raised: {said}")
            return _STOPPED
        if debugger.is_wanted() and (raised := tracebacks.in_user_code(error)):
            debugger.post_mortem(raised, tracebacks.describe(raised))
        return failure(error, self.setup)

    def _exit_if_forked(self, status: int) -> None:
        """Exit if the trial has forked this process, which must not answer for the trial."""
        if os.getpid() != self._pid:
            os._exit(status)

    def _end(self, parent: Connection, ended: Any) -> NoReturn:
        def answer() -> None:
            last = dataclasses.replace(ended, spent=ended.spent or stop_signal.has_come())
            try:
                if self._files and not ended.killed_by:
                    self._files.keep_for_good()
            except (OSError, TrialError) as error:
                last = failure(error, self.setup)
            try:
                self._sandbox.leave()
            except OSError:  # the trial has damaged its sandbox, so the runner is replaced
                last = dataclasses.replace(last, spent=True)
            for path in self._sandbox.changed_in_project():
                add_note(str(self.setup.notes), EDITED, str(path))
            parent.send((last, True))

        self.close()
        if ended.killed_by:  # the attempt is discarded, so skip the exit handlers
            forking.exit_after(answer)
        forking.exit_as_a_script(answer)


def _receive(parent: Connection) -> Request | None:
    with contextlib.suppress(EOFError, ConnectionError):
        request: Request = parent.recv()
        return request
    return None


def _key_of(request: Request, level: _Level) -> object:
    """A key that is equal for requests that can share the forked process at `level`."""
    desc = request.descs[0] if isinstance(request, Probe) else request.assignment.desc
    if level is _Level.IMPORTS:
        modules = (reference.partition(":")[0] for reference in checks.references_of(desc))
        return work_of(desc).kind, list(dict.fromkeys(modules))
    if level is _Level.DATA:
        shared = [desc.get(key) for key in ("function", "command", "data", "data_seed")]
        return json.dumps(shared, sort_keys=True)
    return None


def _has_data(request: Request) -> bool:
    """Whether the request is for one trial of the trainer, which may need new data splits."""
    if isinstance(request, Probe) or request.assignment.group_size > 1:
        return False
    return "data" in request.assignment.desc
