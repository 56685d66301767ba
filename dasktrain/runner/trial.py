"""The `Trial` that a user's function is handed. Pickled code names this module by its path."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dasktrain.record import Record


class Trial(ABC):
    """The argument of a trial function: its params, and the way to report, save and resume.

    Example:
        def train(trial):
            state = trial.restore() or {"epoch": 0, "weight": 0.0}
            while state["epoch"] < trial.params["epochs"]:
                state = one_epoch(state, trial.params["lr"])
                trial.report({"loss": state["loss"]}, checkpoint=state)
    """

    id: int
    """The trial's number within its step."""
    seed: int
    """The trial's seed. `random`, and NumPy and torch if imported, are already seeded with it."""
    data_seed: int
    """A seed that is the same for every trial of the run: use it to split the data."""
    fold: int | None
    """Under `folds`: the index of the fold to validate on, from 0."""
    folds: int | None
    """Under `folds`: the number of folds."""
    params: dict[str, Any]
    """The step's `params`, with the values that the search chose."""
    device: str
    """`"cuda"` if the trial was given GPUs, else `"cpu"`. Each rank has its own, as `"cuda:1"`."""
    rank: int
    """This process's rank within the trial. Only rank 0's reports and files count."""
    world_size: int
    """How many processes the trial has: `processes` on each of its `nodes`."""
    local_rank: int
    """This process's rank on its node."""
    processes: int
    nodes: int
    parent: Record | None
    """The record that this trial comes from, with its files on this node."""
    smoke: bool
    """True under `run --smoke`: do as little as shows that the code works."""

    if not TYPE_CHECKING:  # a type checker must still refuse unknown names

        def __getattr__(self, name):
            hint = ""
            if name.startswith("suggest"):
                hint = "; put the range in the step's space, and read trial.params"
            elif name == "should_prune":
                hint = "; trial.report stops a pruned trial by itself"
            raise AttributeError(f"a dasktrain.Trial has no {name!r}{hint}", name=name, obj=self)

    @property
    @abstractmethod
    def folder(self) -> Path:
        """A folder whose files are saved with each checkpoint, and kept with the trial's record."""

    @abstractmethod
    def report(
        self,
        metrics: Mapping[str, Any],
        *,
        checkpoint: Any = None,
        epoch: int | None = None,
        last: bool = False,
    ) -> None:
        """Record the metrics of the next epoch, or of `epoch`.

        A `checkpoint` is anything that can be pickled, and is stored once this returns.
        Raises a `BaseException` when the pruner stops or pauses the trial, which it never does at
        a report with `last=True`.
        """

    @property
    def stopping(self) -> bool:
        """Whether the trial is being stopped or pre-empted. Take a checkpoint then, and return.

        The trial has the pipeline's `grace` for that, and resumes from the checkpoint later.
        A function that has never read this in its main thread is ended at once instead.
        """
        return False

    def save_checkpoint(self, state: Any, step: int = 0) -> None:
        """Take a checkpoint between two reports. `step` is the global step, for the log."""
        raise NotImplementedError

    @abstractmethod
    def restore(self) -> Any:
        """The last checkpoint of this trial, or `None` on a first start."""

    @abstractmethod
    def save_model(self, model: Any) -> None:
        """Keep a torch module, a state dict, or the path of a file or folder as the model."""
