"""The implementation of `Trial` that a runner passes to the trial's function."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import os
import shutil
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn, Protocol

from dasktrain import disk, stop_signal
from dasktrain.errors import Pruned, TrialError
from dasktrain.isolation.view import View
from dasktrain.protocol.members import Member, members_of
from dasktrain.protocol.runner_messages import (
    Commit,
    Listening,
    RunnerSetup,
    RunTrial,
    encode,
    receive,
)
from dasktrain.protocol.trial_files import MODEL, OWN_FOLDER, PROJECT_FILES
from dasktrain.protocol.wire import Position, Progress, Report
from dasktrain.record import Record
from dasktrain.runner import linux, random_state
from dasktrain.runner.function_checkpoint import (
    read_epoch,
    read_random_state,
    read_state,
    write_checkpoint,
    write_random_state,
)
from dasktrain.runner.metrics import plain_metrics
from dasktrain.runner.seeding import Seeder, SeedWatch
from dasktrain.runner.state_dicts import save_state_dict
from dasktrain.runner.trial import Trial

SMOKE_REPORTS = 3
_FOLD_UNREAD = f"{OWN_FOLDER}/fold-unread"
"""A file, so that checkpoints carry it to the attempt in which the function returns."""
_MAX_EPOCH = 2**53
"""What the report can hold."""


class Messenger(Protocol):
    """A trial's way to its worker."""

    def report(self, report: Report, awaits_verdict: bool) -> bool:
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

    def report(self, report: Report, awaits_verdict: bool) -> bool:
        self.send(report)
        return awaits_verdict and receive(self.orders)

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
        view: View | None = None,
    ) -> None:
        self.view = view
        self.job, self.setup, self.channel, self.team = job, setup, channel, job.team
        assignment = self._assignment = job.assignment
        self.id, self.smoke = assignment.number, assignment.smoke
        self.desc, self.objectives = assignment.desc, assignment.objectives
        self.data_seed = assignment.desc["data_seed"]
        self._seed_watch = SeedWatch() if assignment.is_repeated else None
        self.parent_group = assignment.parent_group
        self.folds = assignment.desc.get("folds", {}).get("k")
        self.pause_at, self.layer = assignment.pause_at, assignment.layer
        self.run_name, self.step_name = assignment.run_name, assignment.step_name
        self.hps, self.part_name = assignment.hps, assignment.part_name
        self.is_at_its_rung = False
        """It has made the report at which it is to pause, and will once it has a checkpoint."""
        self.params = copy.deepcopy(assignment.desc.get("params", {}))
        self.start_from_parent = assignment.start_from_parent
        self.cpus, self.gpus = setup.cpus, len(setup.devices)
        self.processes, self.nodes = assignment.processes or 1, job.team.nodes
        self.is_distributed = assignment.processes is not None or self.nodes > 1
        self.local_rank, self.world_size = local_rank, self.processes * self.nodes
        self.rank = job.team.node_rank * self.processes + local_rank
        self.device = "cuda" if setup.devices else "cpu"
        if setup.devices and self.is_distributed:
            self.device = f"cuda:{local_rank % self.gpus}"
        self.was_cut_short = False
        self.model_metrics: dict[str, Any] | None = None
        """The saved model's, where a callback knows that they are not the last report's."""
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
            epoch = (self._epoch or 0) + 1 if epoch is None else operator.index(epoch)
            if epoch < 0 or (self._reports and epoch < (self._epoch or 0)):
                before = self._epoch or 0
                raise TrialError(f"epoch {epoch} was reported after {before}; epochs go up")
            if epoch > _MAX_EPOCH:
                raise TrialError(f"an epoch beyond {_MAX_EPOCH:,} was reported; count from 1")
            self.report_epoch(metrics, epoch, last=bool(last))
            self._reports += 1
            if checkpoint is not None and not _is_false(checkpoint):
                self.save_checkpoint(checkpoint)
        is_enough = self._reports >= SMOKE_REPORTS and self.objectives.keys() <= metrics.keys()
        if self._assignment.cut_short and is_enough and not last:
            raise Pruned

    def save_checkpoint(self, state: Any, step: int = 0) -> None:
        with self._while_running("save_checkpoint"):
            position = Position(self._epoch or 0, operator.index(step))
            if not self.rank:
                write_checkpoint(self.folder, position.epoch, state)
                write_random_state(self.folder)
                self.commit_and_wait(position)
            if self.is_at_its_rung:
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
            self._epoch, self.model_metrics = epoch, None
            report = Report(epoch, plain, last)
            self._pruned = self.channel.report(report, self._assignment.awaits_verdict)
            is_due = self.pause_at is not None and epoch >= self.pause_at
            self.is_at_its_rung |= is_due and next(iter(self.objectives)) in plain
            self.is_at_its_rung &= not last
        if self._pruned:
            raise Pruned

    def call(self, function: Callable[[Trial], Any]) -> Any:
        """What the user's function returns, or else its model's metrics if they are known."""
        result = function(self)
        return self.model_metrics if result is None else result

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
        with self._while_running("save_model"):
            self.finish_commits()  # a commit reads the folder
            self.model_metrics = None
            if not self.rank:
                self._save_model(model)

    def _save_model(self, model: Any) -> None:
        own = self.folder / OWN_FOLDER
        own.mkdir(exist_ok=True)
        new, suffix = own / "new_model", ".pt"
        disk.remove(new)  # what a call that failed has left
        if isinstance(model, str | os.PathLike):
            source = Path(model)
            if not source.exists():
                raise TrialError(f"save_model was given {source}, which does not exist")
            if source.is_dir():
                shutil.copytree(
                    source, new, ignore=shutil.ignore_patterns(OWN_FOLDER, PROJECT_FILES)
                )
                if not any(disk.walk(new)):
                    shutil.rmtree(new)
                    raise TrialError(f"save_model was given {source}, which holds no file")
            else:
                disk.copy_file(source, new)
            suffix = "" if source.is_dir() else source.suffix
        else:
            save_state_dict(model, new)
        if earlier := self.saved_model():
            disk.remove(self._folder / earlier)
        new.rename(self._folder / f"{MODEL}{suffix}")

    def saved_model(self) -> str | None:
        own = self._folder / OWN_FOLDER
        names = (f"{OWN_FOLDER}/{name}" for name in (os.listdir(own) if own.is_dir() else ()))
        return next((name for name in names if name.startswith(MODEL)), None)


def _is_false(value: Any) -> bool:
    """Also a comparison of NumPy's or torch's numbers, as in `checkpoint=loss < best`."""
    return value is False or (getattr(value, "shape", None) == () and value.item() is False)
