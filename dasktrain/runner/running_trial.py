"""`RunningTrial`: the object through which a function, a command or the trainer runs a trial."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import operator
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dasktrain.errors import EarlyEnd, Pruned, Stopped, TrialError
from dasktrain.isolation.sandbox import Sandbox
from dasktrain.protocol.attempt_types import Outcome, Position, Progress
from dasktrain.protocol.gpu_errors import FROM_A_GPU
from dasktrain.protocol.members import Member, members_of
from dasktrain.protocol.runner_messages import Commit, Ended, RunnerSetup, RunTrial
from dasktrain.protocol.trial_files import OWN_FOLDER
from dasktrain.record import Record
from dasktrain.runner import call_sites, linux, tracebacks
from dasktrain.runner.channel import Channel
from dasktrain.runner.randomness import FromRank0, Seeder, SeedWatch, restore_in_loop, save_states
from dasktrain.runner.reports import Reporter, final_metrics, plain_metrics
from dasktrain.runner.saving.function_checkpoint import read_epoch, read_state, write_checkpoint
from dasktrain.runner.saving.saved_models import SavedModels
from dasktrain.runner.trial import Trial

SMOKE_REPORTS = 3
"""How many reports `--smoke` waits for before it ends a trial."""
FOLD_UNREAD = f"{OWN_FOLDER}/fold-unread"
"""A marker that reading `trial.fold` removes. As a file, it survives a resume."""


class RunningTrial(Trial):
    """One attempt at a trial: the public `Trial`, and what the trainer and the adapters need.

    Whatever the master says about the trial is read from `assignment`, and whatever the trial
    sends goes through `channel`.
    """

    def __init__(
        self,
        job: RunTrial,
        setup: RunnerSetup,
        channel: Channel,
        cache: dict[str, Any],
        local_rank: int = 0,
        sandbox: Sandbox | None = None,
    ) -> None:
        self.job, self.setup, self.channel, self.sandbox = job, setup, channel, sandbox
        self.cache, self.code, self.gang = cache, setup.code, job.gang
        self.assignment = assignment = job.assignment
        self.id, self.smoke = assignment.number, assignment.smoke
        self.desc, self.objectives = assignment.desc, assignment.objectives
        self.data_seed = assignment.desc["data_seed"]
        self.folds = assignment.desc.get("folds", {}).get("k")
        self.params = copy.deepcopy(assignment.desc.get("params", {}))
        self.parent = None
        if assignment.parent is not None:
            weights = assignment.parent_weights
            path = job.parent_folder / weights if weights else None
            self.parent = Record(**assignment.parent, folder=job.parent_folder, weights_path=path)

        self.cpus, self.gpus = setup.cpus, len(setup.devices)
        self.processes, self.nodes = assignment.processes or 1, job.gang.nodes
        self.is_distributed = assignment.processes is not None or self.nodes > 1
        self.local_rank, self.world_size = local_rank, self.processes * self.nodes
        self.rank = job.gang.node_rank * self.processes + local_rank
        self.device = "cuda" if setup.devices else "cpu"
        if setup.devices and self.is_distributed:
            self.device = f"cuda:{local_rank % self.gpus}"

        self._folder = job.folder
        epoch = read_epoch(job.folder) if assignment.files else None
        self._reporter = Reporter(assignment, channel, epoch)
        self._models = SavedModels(job.folder, assignment, sandbox)
        self._seed_watch = SeedWatch() if assignment.is_repeated else None
        self.flaw: str | None = None
        """The `Position.flaw` of the next checkpoint, which an adapter sets."""
        self._unsent: Position | None = None
        """A checkpoint that is written, and waits for the `save_model` that may follow it."""
        self._stop_waiting: Callable[[], None] | None = None
        self._has_seen_stop = False
        """Whether the function has seen `stopping` true. Its return value is then ignored."""
        self._has_looked = False
        """Whether the function has used `restore` or `folder`, so may have read its checkpoint."""
        self._committer: ThreadPoolExecutor | None = None
        self._commits: list[Future[None]] = []
        self._has_ended = False
        self._in_use = threading.RLock()
        """Held by the thread that reports or saves, so that the trial cannot end meanwhile."""

    @property
    def early_end(self) -> type[EarlyEnd] | None:
        """The `EarlyEnd` that ends this attempt even if its function returns, or `None`."""
        return Stopped if self._has_seen_stop else self._reporter.ending

    @property
    def is_at_its_rung(self) -> bool:
        return self._reporter.is_at_its_rung

    @property
    def pause_at(self) -> int | None:
        return self._reporter.pause_at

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
        (self._folder / FOLD_UNREAD).unlink(missing_ok=True)
        return self.desc.get("fold")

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
            for each in self.assignment.candidates
            for folder in [self.job.parent_folder / each.folder]
        }

    @property
    def stopping(self) -> bool:
        if not self._has_ended:
            self.listen()
        self._has_seen_stop = self._has_seen_stop or self.channel.is_asked_to_stop()
        return self._has_seen_stop

    def listen(self, *, saves: bool = True) -> None:
        self.channel.listen(saves=saves)

    def report_progress(self, progress: Progress) -> None:
        self.channel.progress(progress)

    def locate(self, path: str) -> Path:
        place = Path(path).expanduser()
        if self.setup.mirror and place.is_absolute():
            return self.setup.mirror / place.relative_to("/")
        return self.code.project / place

    def report(
        self,
        metrics: Mapping[str, Any],
        *,
        checkpoint: Any = None,
        epoch: int | None = None,
        last: bool = False,
    ) -> None:
        reporter = self._reporter
        with self._while_running("report"):
            # A function that ignores its checkpoint restarts, and so do its epochs.
            if self.assignment.has_paused and not (reporter.count or self._is_resuming()):
                reporter.epoch = None
            plain = plain_metrics(metrics)
            epoch = reporter.epoch_of(plain, epoch)
            if self._unsent and epoch != reporter.epoch:
                self._send_checkpoint(may_pause=True)
            reporter.send(plain, epoch, last=bool(last))
            if not self.rank:
                self._models.note_report(epoch, {k: v for k, v in plain.items() if k != "epoch"})
            if checkpoint is not None and not _is_false(checkpoint):
                self.save_checkpoint(checkpoint)
        is_enough = reporter.count >= SMOKE_REPORTS and self.objectives.keys() <= metrics.keys()
        if self.assignment.cut_short and is_enough and not last:
            raise Pruned

    def report_epoch(self, metrics: Mapping[str, Any], epoch: int, *, last: bool) -> None:
        """Send a report for work that numbers its own epochs and takes its own checkpoints."""
        self._reporter.send(metrics, epoch, last=last)

    def save_checkpoint(self, state: Any, step: int = 0) -> None:
        with self._while_running("save_checkpoint"):
            position = Position(self._reporter.epoch or 0, operator.index(step), self.flaw)
            if not self.rank:
                write_checkpoint(self.folder, position.epoch, state)
                save_states(self.folder)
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
            must_stop = None
            if not self.rank:
                self._models.write_history()
                is_main = threading.current_thread() is threading.main_thread()
                stops_itself = is_main and not self.is_distributed
                must_stop = self.commit_and_wait(position, stops_itself=stops_itself)
            if self.is_at_its_rung and may_pause:
                self._reporter.pause()
            if must_stop and may_pause:
                # After its last epoch the function is better finished than resumed.
                call_sites.before_the_next_iteration(self._stop)

    def _stop(self) -> None:
        self._has_seen_stop = True
        raise Stopped

    def resume_random_numbers(self, from_rank_0: FromRank0 = lambda own: own) -> None:
        """Arrange to restore the saved RNG states after the function reads its checkpoint."""
        if self.assignment.files:
            restore_in_loop(self._folder, self._is_resuming, from_rank_0)

    def _is_resuming(self) -> bool:
        """Whether the function has read its checkpoint, or that checkpoint is just `True`."""
        return self._has_looked or read_state(self._folder) is True

    def call(self, function: Callable[[Trial], Any]) -> Outcome:
        """Call the user's function, and keep the saved model that matches the trial's score."""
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
            if self._has_seen_stop:
                return Outcome()
            returned = final_metrics(result, self.objectives)
            outcome = Outcome(returned) if self.early_end else self._models.conclude(returned)
        return dataclasses.replace(outcome, seeds_itself=self.seeds_itself)

    def end(self) -> None:
        """Wait for the last checkpoint, and refuse further reports and saves from any thread."""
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

    def commit_and_wait(self, position: Position, *, stops_itself: bool = False) -> bool | None:
        return self.channel.commit(Commit(position, linux.open_files_in(self.folder), stops_itself))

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
        """Save the model that scored `metrics`, in an earlier report or the next. For adapters.

        Empty `metrics` stand for those of the next report. A model that `is_spare` is kept only
        if the function returns metrics of its own.
        """
        with self._while_running("save_model"):
            self.finish_commits()  # a commit reads the folder
            if not self.rank:
                stated = None if metrics is None else plain_metrics(metrics)
                self._models.save(model, stated, is_spare=is_spare)

    def wants_model_of(self, metrics: Mapping[str, Any]) -> bool:
        """Whether `score: best` needs the current model, if the next report has these metrics."""
        return self.assignment.score == "best" and not self.rank and self._models.improves(metrics)

    def saved_model(self) -> str | None:
        return self._models.last()


def _is_false(value: Any) -> bool:
    """Whether `value` is `False`, also as a NumPy or torch scalar: `checkpoint=loss < best`."""
    return value is False or (getattr(value, "shape", None) == () and value.item() is False)


def failure(error: BaseException, setup: RunnerSetup) -> Ended:
    """The `Ended` message for a trial that has raised `error`."""
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    outcome = Outcome(error=tracebacks.describe(error), missing_module=missing)
    return Ended(outcome, spent=True, node_fault=_node_fault(error, setup))


def _node_fault(error: BaseException, setup: RunnerSetup) -> str | None:
    torch = sys.modules.get("torch")
    if isinstance(error, ImportError | OSError) and "cannot open shared object file" in str(error):
        return f"it lacks a library: {error}"
    # Errors that a GPU itself raised are left to the worker, which probes the GPU.
    wants_cuda = re.search("cuda|nvidia", text := str(error), re.IGNORECASE)
    lacks_cuda = torch is not None and not torch.backends.cuda.is_built()
    if setup.devices and wants_cuda and lacks_cuda and not FROM_A_GPU.search(text):
        return f"torch cannot use its GPU: {error}"
    return None
