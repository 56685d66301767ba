"""A trial's record, as users hold it: from a run folder, or as `trial.parent`."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dasktrain.errors import InputError
from dasktrain.project.code import ProjectCode
from dasktrain.protocol.members import Member, has_members, members_of
from dasktrain.protocol.trial_files import OWN_FOLDER
from dasktrain.spec.work import work_of

if TYPE_CHECKING:
    from dasktrain.training.inference.predicting import Predictor


@dataclass(frozen=True, kw_only=True)
class Record:
    """A trial's desc, hps and results. The fields are those of `reports.json`.

    Example:
        best = dasktrain.open_run("runs/digits")["search"].best
        print(best.hps, best.performance["val_accuracy"])
        model = best.load_model()
    """

    step_name: str
    worker_id: int
    status: str
    desc: dict[str, Any] = field(repr=False)
    hps: dict[str, Any]
    performance: dict[str, Any]
    objectives: dict[str, str] = field(default_factory=dict, repr=False)
    current_epoch: int = field(default=0, repr=False)
    scored_epoch: int | None = field(default=None, repr=False)
    """The epoch of the report that the saved model belongs to, for a function or a command."""
    start_time: str | None = field(default=None, repr=False)
    end_time: str | None = field(default=None, repr=False)
    message: str | None = field(default=None, repr=False)
    weights_file: str | None = field(default=None, repr=False)
    parent: dict[str, Any] | None = field(default=None, repr=False)
    host: str | None = field(default=None, repr=False)
    devices: list[str] = field(default_factory=list, repr=False)
    attempts: int = field(default=0, repr=False)
    tags: Any = field(default=None, repr=False)
    unit: str | None = field(default=None, repr=False)
    repeat: int = field(default=0, repr=False)
    code: str | None = field(default=None, repr=False)
    commit: str | None = field(default=None, repr=False)
    fingerprint: str | None = field(default=None, repr=False)
    reused_from: str | None = field(default=None, repr=False)
    outdated: str | None = field(default=None, repr=False)
    """A mark such as `"older code"`, if the run has since resumed with other code or data."""
    environment: dict[str, Any] | None = field(default=None, repr=False)
    """The versions of `python` and of the `packages` that the trial imported."""
    parts: list[Record] = field(default_factory=list, repr=False)
    """The subtrials' records, one for each fold and seed, with `folds` or a search's `repeats`."""
    fold: int | None = field(default=None, repr=False)
    """The validation fold of a subtrial, counted from 0."""

    history: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """The learning curve: for each report, a dict of `epoch` and the metrics."""
    run_name: str | None = field(default=None, repr=False)
    run_folder: Path | None = field(default=None, repr=False)
    """The folder of the record's run. Like `run_name`, it is `None` for `trial.parent`."""
    folder: Path = field(repr=False)
    """The folder with the trial's log and files."""
    weights_path: Path | None = field(default=None, repr=False)
    """The path of the saved model on this machine."""
    _code: ProjectCode | None = field(default=None, repr=False, compare=False)

    @property
    def files(self) -> list[Path]:
        """The files in `folder`, except dasktrain's own hidden ones.

        Example:
            plots = [path for path in record.files if path.suffix == ".png"]
        """
        hidden = {each.folder / OWN_FOLDER for each in (self, *self.parts)}
        found = self.folder.rglob("*")
        return sorted(path for path in found if path.is_file() and hidden.isdisjoint(path.parents))

    def load_model(self) -> Any:
        """Load the model that this trial saved.

        The built-in trainer's model is rebuilt with the run's snapshot of the code, and returned as
        a module on the CPU, in evaluation mode. For a trial function, the result is the state dict
        that it saved, or else the path of the saved file or folder. Folds, repeats and an
        ensemble give a list, with one of these for each model.

        Example:
            model = run["search"].best.load_model()
        """
        weights = self._weights()
        models = [self._load(each) for each in members_of(self.desc, weights, self.folder)]
        return models if has_members(weights) else models[0]

    def _load(self, member: Member) -> Any:
        weights = member.weights
        if not work_of(self.desc).rebuilds_model:
            if weights.suffix != ".pt" or weights.is_dir():
                return weights
            import torch

            try:
                return torch.load(weights, map_location="cpu", weights_only=True)
            except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
                problem = f"{weights} is not a plain state dict"
                raise InputError(f"{problem}; open the record's weights_path yourself") from error

        from dasktrain.training.building import load_model

        with self._stored_code():
            return load_model(member.desc, weights, member.folder)

    def predict(self, rows: Any, *, probabilities: bool = False) -> list[Any]:
        """Predict a class or a number for each of `rows`, with the built-in trainer's model.

        The rows are prepared as the validation rows were. With `probabilities` each answer
        is a mapping from class to probability. The outputs of several models are averaged. The
        run's snapshot of the code is executed.

        Example:
            run["search"].best.predict("new_rows.csv")
        """
        with self._predictor(probabilities=probabilities) as predictor:
            answers, chances = predictor.predict(rows)
        return chances if probabilities else answers

    @contextlib.contextmanager
    def _predictor(self, *, probabilities: bool) -> Iterator[Predictor]:
        if not work_of(self.desc).rebuilds_model:
            raise InputError("only the trainer's models can predict; use load_model")
        members = members_of(self.desc, self._weights(), self.folder)

        from dasktrain.training.inference.predicting import Predictor

        with self._stored_code():
            yield Predictor(members, probabilities=probabilities)

    def _weights(self) -> Path:
        name = f"{self.step_name} #{self.worker_id}"
        if self.weights_path is None:
            raise InputError(f"{name} has no weights: it saved none, or it was not kept")
        if not self.weights_path.exists():
            raise InputError(f"the weights of {name} are missing: {self.weights_path}")
        return self.weights_path

    def _stored_code(self) -> contextlib.AbstractContextManager[None]:
        if self._code is None:  # this is `trial.parent`, and the runner has activated the code
            return contextlib.nullcontext()
        if not self._code.snapshot.is_dir():
            raise InputError(f"{self._code.snapshot} is missing; restore it from a backup")
        return self._code.borrowed()
