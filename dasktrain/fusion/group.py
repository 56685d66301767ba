"""A runner's fused trials. They train an epoch together, and then sync with the master."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from dasktrain import disk, heartbeat, stop_signal
from dasktrain.errors import Paused, Pruned, Stopped
from dasktrain.fusion.loop import Coroutine, FusedLoop, Written
from dasktrain.fusion.stack import BlockRequest
from dasktrain.isolation.sandbox import Sandbox, Stamp, stamp_of
from dasktrain.protocol.attempt_types import Outcome, Position, Progress, Report, TrialKey
from dasktrain.protocol.gpu_errors import ABOUT_A_GPU
from dasktrain.protocol.runner_messages import (
    Commit,
    News,
    Regroup,
    RunnerSetup,
    RunTrial,
    SyncPoint,
)
from dasktrain.runner.channel import WorkerChannel
from dasktrain.runner.reports import final_metrics
from dasktrain.runner.running_trial import RunningTrial, failure
from dasktrain.spec.schema.trainer import Trainer
from dasktrain.spec.work import TrainerWork
from dasktrain.training.devices import set_up_replica, switched
from dasktrain.training.entry import input_errors_as_trial_errors
from dasktrain.training.job import Job, TrainerTrial
from dasktrain.training.setup import Setup

_SYNC_SECONDS = 1.0
"""Reports that need no decision from the pruner are held back for this long."""


class FusedGroup:
    def __init__(
        self, setup: RunnerSetup, channel: WorkerChannel, cache: dict[str, Any], sandbox: Sandbox
    ) -> None:
        self.setup, self.channel, self.cache, self._sandbox = setup, channel, cache, sandbox
        self._trials: dict[TrialKey, FusedTrial] = {}
        self._synced_at = -_SYNC_SECONDS

    def run(self, first: RunTrial) -> None:
        """Train until no trial is left. An exception from here is not one trial's fault."""
        try:
            with switched_for_a_group(TrainerWork(first.assignment.desc).settings):
                self._trials[first.assignment.key] = FusedTrial(first, self)
                while self._trials:
                    self._between_epochs()
                    self._train_an_epoch()
        finally:
            for trial in self._trials.values():
                trial.drop()
        if stop_signal.has_come():
            raise Stopped

    def written_files(self) -> dict[str, Stamp]:
        """The files written in the sandbox, except hidden ones, which may be libraries' caches."""
        return {
            name: stamp_of(status)
            for name, (_, status) in self._sandbox.written().items()
            if not any(part.startswith(".") and part != ".." for part in name.split("/"))
        }

    def _between_epochs(self) -> None:
        """Run each trial until it requests more batches, and tell the master of those that end."""
        is_due = time.monotonic() - self._synced_at >= _SYNC_SECONDS
        while self._trials:
            is_due = is_due or any(trial.has_urgent_news for trial in self._trials.values())
            pruned = self._sync() if is_due else ()
            idle = {key: trial for key, trial in self._trials.items() if not trial.requests}
            if not idle:
                return
            for key, trial in idle.items():
                trial.advance(is_pruned=key in pruned)
            is_due = False

    def _sync(self) -> tuple[TrialKey, ...]:
        """Report to the master, drop and add trials as it says, and return the pruned trials."""
        news = {key: trial.take_news() for key, trial in self._trials.items()}
        self.channel.send(SyncPoint(news, takes_more=not stop_signal.has_come()))
        regroup: Regroup = self.channel.receive()
        self._synced_at = time.monotonic()
        for key, trial in list(self._trials.items()):
            if trial.is_over or key not in regroup.staying:
                self._trials.pop(key).drop()
        for job in regroup.joining:
            self._trials[job.assignment.key] = FusedTrial(job, self)
        return regroup.pruned

    def _train_an_epoch(self) -> None:
        while busy := [trial for trial in self._trials.values() if trial.requests]:
            for position in do_next([trial.requests or [] for trial in busy]):
                busy[position].advance()


class _Outbox:
    """A `Channel` that buffers messages for the next sync point, and so never waits."""

    def __init__(self, channel: WorkerChannel) -> None:
        self.news = News()
        self.listen, self.is_asked_to_stop = channel.listen, channel.is_asked_to_stop

    def report(self, report: Report, awaits_decision: bool) -> bool:
        self.news.reports.append(report)
        return False

    def ask_at_rung(self) -> NoReturn:
        raise AssertionError("a fused trial pauses at each rung")

    def commit(self, commit: Commit) -> None:
        self.news.checkpoint = commit.position

    def progress(self, progress: Progress) -> None:
        raise AssertionError("a fused trial reports only at the ends of epochs")


class FusedTrial(RunningTrial):
    """One trial of a group. Its reports and log are buffered until the next sync point."""

    def __init__(self, job: RunTrial, group: FusedGroup) -> None:
        self._outbox = _Outbox(group.channel)
        super().__init__(job, group.setup, self._outbox, group.cache)
        self.requests: list[BlockRequest] | None = None
        """The trial's pending requests to compute batches. `None` between epochs and at the end."""
        self.is_over = False
        self._training = training_of(self, group.written_files)
        self._log = io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace", write_through=True)

    @property
    def workspace(self) -> Path:
        return super().workspace / self._folder.name

    @property
    def has_urgent_news(self) -> bool:
        news = self._outbox.news
        awaits_decision = bool(news.reports) and self.assignment.awaits_decision
        return awaits_decision or self.is_over or news.checkpoint is not None

    def take_news(self) -> News:
        news, self._outbox.news = self._outbox.news, News()
        self._log.buffer.seek(0)
        news.log = self._log.buffer.read()
        self._log.buffer.seek(0)
        self._log.buffer.truncate()
        return news

    def commit(self, fill: Callable[[Path], Position | None]) -> None:
        """Fill the folder at once, which is safe because uploads happen only at sync points."""
        if (position := fill(self.folder)) is not None:
            self._outbox.commit(Commit(position, ()))

    def advance(self, *, is_pruned: bool = False) -> None:
        """Run the trial's loop to its next `yield`. An exception fails only this trial.

        Errors that may come from the node, or from another trial on the GPU, are raised instead.
        """
        try:
            with contextlib.redirect_stdout(self._log), contextlib.redirect_stderr(self._log):
                self.requests = (
                    self._training.throw(Pruned()) if is_pruned else next(self._training)
                )
            return
        except StopIteration as end:
            outcome: Outcome | None = Outcome(final_metrics(end.value, self.objectives))
        except (Pruned, Paused) as end:
            outcome = Outcome(reason=end.reason)
        except Stopped:
            outcome = None
        except (Exception, SystemExit) as error:
            ended = failure(error, self.setup)
            is_from_a_gpu = self.gpus and ABOUT_A_GPU.search(ended.outcome.error or "")
            if ended.node_fault or is_from_a_gpu or stop_signal.has_come():
                raise
            outcome = ended.outcome
        self.requests, self.is_over, news = None, True, self._outbox.news
        news.end = outcome and dataclasses.replace(outcome, weights=self.saved_model())
        if outcome and outcome.reason not in ("paused", "failed"):
            news.checkpoint = None  # the folder is sent with the end

    def drop(self) -> None:
        """Close the trial's loop, which frees its model slot."""
        self._training.close()


def training_of(trial: TrainerTrial, written: Written) -> Coroutine:
    """A generator that trains `trial` by `FusedLoop`, and returns the saved weights' metrics."""
    with input_errors_as_trial_errors():
        job = Job.of(trial)
        try:
            setup = Setup(job, set_up_replica(job), _data_cache(trial, job), evaluate=False)
            return (yield from FusedLoop(setup, trial, written).coroutine())
        finally:
            disk.remove(trial.workspace)


def _data_cache(trial: TrainerTrial, job: Job) -> dict[str, Any]:
    """The data cache of the job's fold. Each fold has its own, as a group may run all of them."""
    if job.fold is None:
        return trial.cache
    caches: dict[int, dict[str, Any]] = trial.cache.setdefault("folds", {})
    return caches.setdefault(job.fold.number, dict(next(iter(caches.values()), {})))


@contextlib.contextmanager
def switched_for_a_group(trainer: Trainer) -> Iterator[None]:
    """Apply the trainer's torch settings, with one thread: more would make results vary by slot."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with switched(trainer):
            yield
    finally:
        torch.set_num_threads(threads)


def do_next(wanted: Sequence[list[BlockRequest]]) -> list[int]:
    """Compute the pending batches of some of the trials, and return those trials' indexes.

    Training comes first, so that a trial with fewer batches waits to be scored with the others.
    """
    training = [position for position, requests in enumerate(wanted) if requests[0].step.trains]
    chosen = training or list(range(len(wanted)))
    # Each trial's requests run in order, together with other trials' that share their step.
    waiting = [list(wanted[position]) for position in chosen]
    while heads := [queue[0] for queue in waiting if queue]:
        step = max(heads, key=lambda request: request.step.rows).step
        step.run([queue.pop(0) for queue in waiting if queue and queue[0].step is step])
        heartbeat.beat()
    return chosen
