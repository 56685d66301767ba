"""The implementation of `Trial` that a runner passes to the trial's function."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import operator
import os
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn, Protocol

from dasktrain import disk, stop_signal
from dasktrain.errors import Pruned, TrialError
from dasktrain.isolation.sandbox import Sandbox
from dasktrain.protocol.members import Member, members_of
from dasktrain.protocol.runner_messages import (
    Commit,
    Listening,
    RunnerSetup,
    RunTrial,
    encode,
    receive,
)
from dasktrain.protocol.trial_files import OWN_FOLDER
from dasktrain.protocol.wire import Outcome, Position, Progress, Report
from dasktrain.record import Record
from dasktrain.runner import call_sites, linux
from dasktrain.runner.metrics import final_metrics, plain_metrics
from dasktrain.runner.randomness import random_state
from dasktrain.runner.randomness.seeding import Seeder, SeedWatch
from dasktrain.runner.saving.function_checkpoint import (
    read_epoch,
    read_random_state,
    read_state,
    write_checkpoint,
    write_random_state,
)
from dasktrain.runner.saving.saved_models import SavedModels
from dasktrain.runner.trial import Trial

SMOKE_REPORTS = 3
_FOLD_UNREAD = f"{OWN_FOLDER}/fold-unread"
"""A file, so that checkpoints carry it to the attempt in which the function returns."""
_MAX_EPOCH = 2**53
"""What the report can hold."""


class Messenger(Protocol):
    """A trial's way to its worker."""

    def report(self, report: Report, awaits_decision: bool) -> bool:
        """Returns whether the trial has been pruned."""

    def commit(self, commit: Commit) -> None:
        """Returns once the trial's folder is safe with the master."""

    def progress(self, progress: Progress) -> None: ...

    def listen(self) -> None:
        """From now on, have the trial asked to stop, where it would be killed."""

    def is_asked_to_stop(self) -> bool: ...


class Channel:
    """The runner's connection to its worker.

    Answers to commits come on a socket of their own, because another thread may wait for them.
    """

    def __init__(self, channel: socket.socket, answers: socket.socket) -> None:
        self.orders = channel.makefile("rb")
        self.answers = answers.makefile("rb")
        self._socket = channel
        self._lock = threading.Lock()
        self.before_commit: Callable[[], None] = lambda: None

    def send(self, message: object) -> None:
        with self._lock:
            self._socket.sendall(encode(message))

    def report(self, report: Report, awaits_decision: bool) -> bool:
        self.send(report)
        return awaits_decision and receive(self.orders)

    def commit(self, commit: Commit) -> None:
        self.before_commit()
        self.send(commit)
        receive(self.answers)

    def progress(self, progress: Progress) -> None:
        self.send(progress)

    def listen(self) -> None:
        if stop_signal.listen():
            self.send(Listening(os.getpid()))

    def is_asked_to_stop(self) -> bool:
        return stop_signal.has_come()


class RunningTrial(Trial):
    def __init__(
        self,
        job: RunTrial,
        setup: RunnerSetup,
        channel: Messenger,
        cache: dict[str, Any],
        local_rank: int = 0,
        sandbox: Sandbox | None = None,
    ) -> None:
        self.sandbox = sandbox
        self.job, self.setup, self.channel, self.gang = job, setup, channel, job.gang
        assignment = self._assignment = job.assignment
        self.id, self.smoke = assignment.number, assignment.smoke
        self.desc, self.objectives = assignment.desc, assignment.objectives
        self.data_seed = assignment.desc["data_seed"]
        self._seed_watch = SeedWatch() if assignment.is_repeated else None
        self.parent_group = assignment.parent_group
        self.folds = assignment.desc.get("folds", {}).get("k")
        self.pause_at, self.layer = assignment.pause_at, assignment.layer
        self.run_name, self.step_name = assignment.run_name, assignment.step_name
        self.hps, self.subtrial_name = assignment.hps, assignment.subtrial_name
        self.is_at_its_rung = False
        """It has made the report at which it is to pause, and will once it has a checkpoint."""
        self.params = copy.deepcopy(assignment.desc.get("params", {}))
        self.start_from_parent = assignment.start_from_parent
        self.cpus, self.gpus = setup.cpus, len(setup.devices)
        self.processes, self.nodes = assignment.processes or 1, job.gang.nodes
        self.is_distributed = assignment.processes is not None or self.nodes > 1
        self.local_rank, self.world_size = local_rank, self.processes * self.nodes
        self.rank = job.gang.node_rank * self.processes + local_rank
        self.device = "cuda" if setup.devices else "cpu"
        if setup.devices and self.is_distributed:
            self.device = f"cuda:{local_rank % self.gpus}"
        self.was_cut_short = False
        self.score, self.counter = assignment.score, assignment.progress
        self._models = SavedModels(job.folder, assignment, sandbox)
        self._unsent: Position | None = None
        """A checkpoint that is written, and waits for the `save_model` that may follow it."""
        self._stop_waiting: Callable[[], None] | None = None
        self.has_seen_stop = False
        """Whether `stopping` was true when it was read. What is returned then is no result."""
        self.cache, self.code = cache, setup.code
        self.parent = None
        if assignment.parent is not None:
            weights = assignment.parent_weights
            self.parent = Record(
                **assignment.parent,
                folder=job.parent_folder,
                weights_path=job.parent_folder / weights if weights else None,
            )
        self._folder = job.folder
        self._mirror = setup.mirror
        self._epoch: int | None = None
        self._reports = 0
        self._pruned = False
        self._has_looked = False
        """Whether the work can have seen its checkpoint, through `restore` or `folder`."""
        self._committer: ThreadPoolExecutor | None = None
        self._commits: list[Future[None]] = []
        self._has_ended = False
        self._in_use = threading.RLock()
        """Held by the thread that reports or saves, so that the trial cannot end meanwhile."""
        if assignment.files:
            self._epoch = read_epoch(self._folder)

    @functools.cached_property
    def seed(self) -> int:  # type: ignore[override]
        self._seed_watch = None
        return int(self.desc["seed"])

    def seed_generators(self, seeder: Seeder) -> None:
        seeder.seed(self.desc["seed"], self._seed_watch)

    @property
    def seeds_itself(self) -> bool:
        return self._seed_watch is not None and self._seed_watch.is_replaced

    @functools.cached_property
    def fold(self) -> int | None:  # type: ignore[override]
        (self._folder / _FOLD_UNREAD).unlink(missing_ok=True)
        return self.desc.get("fold")

    @contextlib.contextmanager
    def expecting_to_read_its_fold(self) -> Iterator[None]:
        """Fail a function that returns without having read `fold`, in this attempt or before."""
        unread = self._folder / _FOLD_UNREAD
        has_parents_fold = self.parent is not None and self.parent.fold is not None
        if self.folds and not (self._assignment.files or self.rank or has_parents_fold):
            disk.write(unread, "")
        yield
        if unread.exists() and not (self.rank or self.has_seen_stop or self.was_cut_short):
            raise TrialError(
                "the function never read trial.fold, so all folds would use the same rows; "
                "divide them by trial.fold and trial.folds, or remove folds"
            )

    @property
    def folder(self) -> Path:
        self._has_looked = True
        self._folder.mkdir(exist_ok=True)
        return self._folder

    @property
    def workspace(self) -> Path:
        assert self.setup.workspace is not None
        return self.setup.workspace

    @property
    def candidates(self) -> dict[tuple[str, int], list[Member]]:
        return {
            (each.step_name, each.worker_id): members_of(each.desc, folder / each.weights, folder)
            for each in self._assignment.candidates
            for folder in [self.job.parent_folder / each.folder]
        }

    @property
    def stopping(self) -> bool:
        if not self._has_ended:
            self.listen()
        self.has_seen_stop = self.has_seen_stop or self.channel.is_asked_to_stop()
        return self.has_seen_stop

    def listen(self) -> None:
        self.channel.listen()

    def report_progress(self, progress: Progress) -> None:
        self.channel.progress(progress)

    def locate(self, path: str) -> Path:
        place = Path(path).expanduser()
        if self._mirror and place.is_absolute():
            return self._mirror / place.relative_to("/")
        return self.code.project / place

    def report(
        self,
        metrics: Mapping[str, Any],
        *,
        checkpoint: Any = None,
        epoch: int | None = None,
        last: bool = False,
    ) -> None:
        with self._while_running("report"):
            if self._assignment.has_paused and not (self._reports or self._has_looked):
                # It has begun anew, unless it keeps its state elsewhere and only marks its saves.
                self._epoch = self._epoch if read_state(self._folder) is True else None
            plain = plain_metrics(metrics)
            epoch = self._number_of(plain, epoch)
            if self._unsent and epoch != self._epoch:
                self._send_checkpoint(may_pause=True)
            self.report_epoch(plain, epoch, last=bool(last))
            if not self.rank:
                self._models.note_report(epoch, {k: v for k, v in plain.items() if k != "epoch"})
            self._reports += 1
            if checkpoint is not None and not _is_false(checkpoint):
                self.save_checkpoint(checkpoint)
        is_enough = self._reports >= SMOKE_REPORTS and self.objectives.keys() <= metrics.keys()
        if self._assignment.cut_short and is_enough and not last:
            raise Pruned

    def _number_of(self, metrics: Mapping[str, float], epoch: int | None) -> int:
        """A report's place in the history: its `progress` counter, or else its epoch."""
        name, before = self.counter or "epoch", self._epoch or 0
        if self.counter and (self.counter != "epoch" or epoch is None):
            if (count := metrics.get(name)) is None:
                raise TrialError(
                    f'progress is "{name}", which a report lacks; it has '
                    f"{', '.join(metrics) or 'no metrics'}. Put the counter in every report"
                )
            if count % 1 != 0:
                raise TrialError(f"progress needs whole numbers, and {name} was {count}")
            epoch = int(count)
        epoch = before + 1 if epoch is None else operator.index(epoch)
        if epoch < 0 or (self._reports and epoch < before):
            rule = "progress must not go back" if self.counter else "epochs go up"
            raise TrialError(f"{name} {epoch} was reported after {before}; {rule}")
        if epoch > _MAX_EPOCH:
            what = name if self.counter else "an epoch"
            raise TrialError(f"{what} beyond {_MAX_EPOCH:,} was reported; count from 1")
        return epoch

    def save_checkpoint(self, state: Any, step: int = 0) -> None:
        with self._while_running("save_checkpoint"):
            position = Position(self._epoch or 0, operator.index(step))
            if not self.rank:
                write_checkpoint(self.folder, position.epoch, state)
                write_random_state(self.folder)
            if self._stop_waiting:
                self._stop_waiting()
            # A function that resumes skips the rest of this iteration, so a model that it saves
            # there has to be part of the checkpoint.
            self._unsent = position
            self._stop_waiting = call_sites.after_the_save(self._send_checkpoint)
            if not self._stop_waiting:
                self._send_checkpoint(may_pause=True)

    def _send_checkpoint(self, may_pause: bool) -> None:
        with self._in_use:
            position, self._unsent = self._unsent, None
            if position is None or self._has_ended:
                return
            if not self.rank:
                self._models.write_account()
                self.commit_and_wait(position)
            if self.is_at_its_rung and may_pause:
                self._pause()

    def resume_random_numbers(self, from_rank_0: random_state.FromRank0 = lambda own: own) -> None:
        """Call it just before the function. One that ignores its checkpoint begins anew."""
        if self._assignment.files and (saved := read_random_state(self._folder)):
            random_state.restore_at_its_loop(
                saved, lambda: self._has_looked or read_state(self._folder) is True, from_rank_0
            )

    def _pause(self) -> NoReturn:
        """The work unwinds as if it were pruned. The worker knows a pause by its `pause_at`."""
        self._pruned = self.was_cut_short = True
        raise Pruned

    def report_epoch(self, metrics: Mapping[str, Any], epoch: int, *, last: bool) -> None:
        # Only now is it certain that no checkpoint follows, and that the work was not over.
        if self.is_at_its_rung and epoch != self._epoch:
            self._pause()
        if not self._pruned:
            plain = plain_metrics(metrics)
            plain.pop("epoch", None)  # the history has that column already
            self._epoch = epoch
            report = Report(epoch, plain, last)
            self._pruned = self.channel.report(report, self._assignment.awaits_decision)
            is_due = self.pause_at is not None and epoch >= self.pause_at
            self.is_at_its_rung |= is_due and next(iter(self.objectives)) in plain
            self.is_at_its_rung &= not last
        if self._pruned:
            raise Pruned

    def call(self, function: Callable[[Trial], Any]) -> Outcome:
        """Call the user's function, and leave the model that counts as the trial's."""
        pid = os.getpid()
        if not self.rank:
            self._models.watch.start()
        try:
            result = function(self)
        finally:
            self._models.watch.stop()
        if self.rank or os.getpid() != pid:  # a process that the function has forked returns too
            return Outcome()
        with self._in_use:
            self._send_checkpoint(may_pause=False)
            if self.has_seen_stop:
                return Outcome()
            returned = final_metrics(result, self.objectives)
            outcome = Outcome(returned) if self._pruned else self._models.conclude(returned)
        return dataclasses.replace(outcome, seeds_itself=self.seeds_itself)

    def end(self) -> None:
        """Complete the last checkpoint. After this the trial can send nothing, from any thread."""
        with self._in_use:
            self._has_ended = True
        self.finish_commits()

    @contextlib.contextmanager
    def _while_running(self, method: str) -> Iterator[None]:
        with self._in_use:
            if self._has_ended:
                raise TrialError(f"trial {self.id} has ended, so its {method} is refused")
            yield

    def restore(self) -> Any:
        self._has_looked = True
        return read_state(self._folder)

    def commit(self, fill: Callable[[Path], Position | None]) -> None:
        self._committer = self._committer or ThreadPoolExecutor(1)
        for earlier in self._commits:
            if not earlier.cancel() and earlier.done():
                earlier.result()
        self._commits = [earlier for earlier in self._commits if not earlier.done()]
        self._commits.append(self._committer.submit(self._fill_and_commit, fill))

    def _fill_and_commit(self, fill: Callable[[Path], Position | None]) -> None:
        if (position := fill(self.folder)) is not None:
            self.commit_and_wait(position)

    def commit_and_wait(self, position: Position) -> None:
        self.channel.commit(Commit(position, linux.open_files_in(self.folder)))

    def finish_commits(self) -> None:
        if self._committer:
            self._committer.shutdown()
            self._committer = None
        while self._commits:
            self._commits.pop(0).result()

    def save_model(self, model: Any) -> None:
        self.save_scored_model(model, None)

    def save_scored_model(
        self, model: Any, metrics: Mapping[str, Any] | None, *, is_spare: bool = False
    ) -> None:
        """For callbacks: save the model that has these `metrics`, in an earlier report or the next.

        Empty ones stand for the next report's. A spare model is kept only if the function returns
        metrics of its own.
        """
        with self._while_running("save_model"):
            self.finish_commits()  # a commit reads the folder
            if not self.rank:
                stated = None if metrics is None else plain_metrics(metrics)
                self._models.save(model, stated, is_spare=is_spare)

    def wants_model_of(self, metrics: Mapping[str, Any]) -> bool:
        """Whether `score: best` needs the model that the next report gives these metrics."""
        return self.score == "best" and not self.rank and self._models.improves(metrics)

    def saved_model(self) -> str | None:
        return self._models.last()


def _is_false(value: Any) -> bool:
    """Also a comparison of NumPy's or torch's numbers, as in `checkpoint=loss < best`."""
    return value is False or (getattr(value, "shape", None) == () and value.item() is False)
