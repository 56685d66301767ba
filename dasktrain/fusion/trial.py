"""One trial of a fused group. Its reports and log are buffered until the next sync point."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dasktrain import disk, stop_signal
from dasktrain.errors import Paused, Pruned, Stopped
from dasktrain.fusion.loop import Coroutine, FusedLoop, Written
from dasktrain.fusion.stack import BlockRequest
from dasktrain.isolation.sandbox import Sandbox, Stamp, stamp_of
from dasktrain.protocol.attempt_types import Outcome, Position, Progress, Report
from dasktrain.protocol.gpu_errors import ABOUT_A_GPU
from dasktrain.protocol.runner_messages import Commit, News, RunnerSetup, RunTrial
from dasktrain.runner.channel import WorkerChannel
from dasktrain.runner.reports import final_metrics
from dasktrain.runner.running_trial import RunningTrial, failure
from dasktrain.training.devices import set_up_replica
from dasktrain.training.entry import input_errors_as_trial_errors
from dasktrain.training.job import Job
from dasktrain.training.setup import Setup
from dasktrain.training.trial import TrainerTrial


class _Outbox:
    """A `Channel` that buffers messages for the next sync point, and so never waits."""

    def __init__(self, channel: WorkerChannel) -> None:
        self.news = News()
        self.listen, self.is_asked_to_stop = channel.listen, channel.is_asked_to_stop

    def report(self, report: Report, awaits_decision: bool) -> bool:
        self.news.reports.append(report)
        return False

    def commit(self, commit: Commit) -> None:
        self.news.checkpoint = commit.position

    def progress(self, progress: Progress) -> None:
        raise AssertionError("a fused trial reports only at the ends of epochs")


class FusedTrial(RunningTrial):
    def __init__(
        self,
        job: RunTrial,
        setup: RunnerSetup,
        channel: WorkerChannel,
        cache: dict[str, Any],
        sandbox: Sandbox,
    ) -> None:
        self._outbox = _Outbox(channel)
        super().__init__(job, setup, self._outbox, cache)
        self.requests: list[BlockRequest] | None = None
        """The batches that the trial waits for. `None` between epochs, and once it is over."""
        self.is_over = False
        self._training = training_of(self, functools.partial(_written, sandbox))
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
    """Train as `FusedLoop` describes, and return the metrics of the weights that were saved."""
    with input_errors_as_trial_errors():
        job = Job.of(trial)
        try:
            setup = Setup(job, set_up_replica(job), _data_cache(trial, job), evaluate=False)
            stacks = trial.cache.setdefault("stacks", {})
            loop = FusedLoop(setup, trial, trial.listen, stacks, trial.code, written)
            return (yield from loop.coroutine())
        finally:
            disk.remove(trial.workspace)


def _data_cache(trial: TrainerTrial, job: Job) -> dict[str, Any]:
    """The cache for the job's fold. A cache holds one split, and a group may run all folds."""
    if job.fold is None:
        return trial.cache
    caches: dict[int, dict[str, Any]] = trial.cache.setdefault("folds", {})
    return caches.setdefault(job.fold.number, dict(next(iter(caches.values()), {})))


def _written(sandbox: Sandbox) -> dict[str, Stamp]:
    """The files written in the sandbox, except hidden ones, which may be libraries' caches."""
    return {
        name: stamp_of(status)
        for name, (_, status) in sandbox.written().items()
        if not any(part.startswith(".") and part != ".." for part in name.split("/"))
    }
