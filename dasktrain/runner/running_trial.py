"""The implementation of `Trial` that a runner passes to the trial's function."""

from __future__ import annotations

import copy
import operator
import os
import pickle
import shutil
import socket
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dasktrain.errors import Pruned, TrialError
from dasktrain.protocol.runner_messages import Commit, RunnerSetup, RunTrial, encode, receive
from dasktrain.protocol.trial_files import CHECKPOINT, MODEL, OWN_FOLDER
from dasktrain.protocol.wire import Position, Report
from dasktrain.record import Record
from dasktrain.runner.trial import Trial

SMOKE_REPORTS = 3


class Channel:
    """The runner's connection to its worker.

    Answers to commits come on a socket of their own, because another thread may wait for them.
    """

    def __init__(self, channel: socket.socket, answers: socket.socket) -> None:
        self.orders = channel.makefile("rb")
        self.answers = answers.makefile("rb")
        self._socket = channel
        self._lock = threading.Lock()

    def send(self, message: object) -> None:
        with self._lock:
            self._socket.sendall(encode(message))


def plain_metrics(metrics: Any) -> dict[str, float]:
    """Validate `metrics`, and convert scalars of any library to Python's `int` or `float`."""
    if not isinstance(metrics, Mapping):
        raise TrialError(f'metrics are a mapping such as {{"loss": 0.5}}, not {metrics!r:.60}')
    plain = {}
    for name, value in metrics.items():
        is_scalar = getattr(value, "shape", None) is not None and all(n == 1 for n in value.shape)
        number = value.item() if is_scalar and hasattr(value, "item") else value
        if (
            not isinstance(name, str)
            or not hasattr(number, "__float__")
            or hasattr(number, "shape")
        ):
            raise TrialError(
                f"the metric {name!r} is {value!r:.60}; a metric is one number with a text "
                "name. Write anything else to trial.folder"
            )
        plain[str(name)] = int(number) if isinstance(number, int) else float(number)
    return plain


class RunningTrial(Trial):
    def __init__(
        self,
        job: RunTrial,
        setup: RunnerSetup,
        channel: Channel,
        cache: dict[str, Any],
    ) -> None:
        assignment = self._assignment = job.assignment
        self.id, self.smoke = assignment.number, assignment.smoke
        self.desc, self.objectives = assignment.desc, assignment.objectives
        self.seed, self.data_seed = assignment.desc["seed"], assignment.desc["data_seed"]
        self.params = copy.deepcopy(assignment.desc.get("params", {}))
        self.start_from_parent = assignment.start_from_parent
        self.cpus, self.gpus = setup.cpus, len(setup.devices)
        self.device = "cuda" if setup.devices else "cpu"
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
        self._channel = channel
        self._epoch: int | None = None
        self._reports = 0
        self._pruned = False
        self._committer: ThreadPoolExecutor | None = None
        self._commits: list[Future[None]] = []
        if assignment.files and (self._folder / CHECKPOINT).exists():
            with (self._folder / CHECKPOINT).open("rb") as file:
                self._epoch = pickle.load(file)

    @property
    def folder(self) -> Path:
        self._folder.mkdir(exist_ok=True)
        return self._folder

    def locate(self, path: str) -> Path:
        place = Path(path).expanduser()
        if self._mirror and place.is_absolute():
            return self._mirror / place.relative_to("/")
        return self.code.project / place

    def report(
        self, metrics: Mapping[str, Any], *, checkpoint: Any = None, epoch: int | None = None
    ) -> None:
        epoch = (self._epoch or 0) + 1 if epoch is None else operator.index(epoch)
        if epoch < 0 or (self._reports and epoch < (self._epoch or 0)):
            raise TrialError(f"epoch {epoch} was reported after {self._epoch or 0}; epochs go up")
        self.report_epoch(metrics, epoch, last=False)
        if checkpoint is not None:
            self._commit(
                Position(epoch), lambda folder: _write_checkpoint(folder, epoch, checkpoint)
            )
        has_objectives = self.objectives.keys() <= metrics.keys()
        if self._assignment.cut_short and has_objectives and self._reports >= SMOKE_REPORTS:
            raise Pruned

    def report_epoch(self, metrics: Mapping[str, Any], epoch: int, *, last: bool) -> None:
        if not self._pruned:
            plain = plain_metrics(metrics)
            plain.pop("epoch", None)  # the history has that column already
            self._epoch, self._reports = epoch, self._reports + 1
            self._channel.send(Report(epoch, plain, last))
            self._pruned = self._assignment.awaits_verdict and receive(self._channel.orders)
        if self._pruned:
            raise Pruned

    def restore(self) -> Any:
        if not (self._folder / CHECKPOINT).exists():
            return None
        with (self._folder / CHECKPOINT).open("rb") as file:
            pickle.load(file)  # the epoch, which comes before the user's state
            return pickle.load(file)

    def commit(self, position: Position, write: Callable[[Path], None]) -> None:
        self._committer = self._committer or ThreadPoolExecutor(1)
        for earlier in self._commits:
            if not earlier.cancel() and earlier.done():
                earlier.result()
        self._commits = [earlier for earlier in self._commits if not earlier.done()]
        self._commits.append(self._committer.submit(self._commit, position, write))

    def _commit(self, position: Position, write: Callable[[Path], None]) -> None:
        write(self.folder)
        self._channel.send(Commit(position))
        receive(self._channel.answers)

    def finish_commits(self) -> None:
        if self._committer:
            self._committer.shutdown()
        while self._commits:
            self._commits.pop(0).result()

    def save_model(self, model: Any) -> None:
        self.finish_commits()  # a commit reads the folder
        own = self.folder / OWN_FOLDER
        own.mkdir(exist_ok=True)
        new, suffix = own / "new_model", ".pt"
        if isinstance(model, str | os.PathLike):
            source = Path(model)
            if not source.exists():
                raise TrialError(f"save_model was given {source}, which does not exist")
            if source.is_dir():
                shutil.copytree(source, new, ignore=shutil.ignore_patterns(OWN_FOLDER))
            else:
                shutil.copyfile(source, new)
            suffix = "" if source.is_dir() else source.suffix
        else:
            _save_state_dict(model, new)
        if earlier := self.saved_model():
            path = self._folder / earlier
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        new.rename(self._folder / f"{MODEL}{suffix}")

    def saved_model(self) -> str | None:
        own = self._folder / OWN_FOLDER
        names = (f"{OWN_FOLDER}/{name}" for name in (os.listdir(own) if own.is_dir() else ()))
        return next((name for name in names if name.startswith(MODEL)), None)


def _write_checkpoint(folder: Path, epoch: int, state: Any) -> None:
    import cloudpickle

    (folder / OWN_FOLDER).mkdir(exist_ok=True)
    new = folder / f"{CHECKPOINT}.new"
    with new.open("wb") as file:
        pickle.dump(epoch, file)
        cloudpickle.dump(state, file)
    new.replace(folder / CHECKPOINT)


def _save_state_dict(model: Any, path: Path) -> None:
    if not isinstance(model, Mapping) and not hasattr(model, "state_dict"):
        raise TrialError(
            f"save_model takes a torch module, a state dict or a path, not a "
            f"{type(model).__name__}; write it to a file in trial.folder, and pass that"
        )
    import torch

    def on_cpu(value: Any) -> Any:
        if isinstance(value, Mapping):
            # A state dict's `_metadata` holds its modules' versions, so it is kept.
            moved = copy.copy(value) if hasattr(value, "_metadata") else {}
            moved.update({key: on_cpu(item) for key, item in value.items()})  # type: ignore[attr-defined]
            return moved
        if type(value) in (list, tuple):
            return type(value)(map(on_cpu, value))
        if type(value).__module__ == "numpy":  # torch.load(weights_only=True) refuses arrays
            return torch.as_tensor(value)
        return value.detach().cpu() if isinstance(value, torch.Tensor) else value

    state = model if isinstance(model, Mapping) else getattr(model, "_orig_mod", model).state_dict()
    with path.open("wb") as file:  # given a path, torch would store the file's name inside it
        torch.save(on_cpu(state), file)
