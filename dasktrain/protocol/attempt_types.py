"""One attempt at a trial: its assignment, its reports, and how it ended."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from dasktrain.protocol.file_messages import FileRef

TRAINER_RULES = 2
"""The version of the trainer's scoring rules. A step records it, so that scores of different
versions are never ranked together. In version 1, each loss was averaged by rows."""

ScoreRule = Literal["saved", "best", "last", "mean"]
"""Which report scores a trial. `saved`: the one at which the model was saved. `best`: the best
one, with the model of that moment. `last`: the last, with the final model. `mean`: like `saved`,
but the master averages the reports up to that one."""

EndReason = Literal["finished", "pruned", "paused", "stopped", "failed"]
"""Why an attempt ended. A paused or stopped trial resumes later, from its last checkpoint."""

TrialKey = tuple[int, int]
"""A trial's number in its step, and the number of its subtrial, or 0 if it has none."""


class Candidate(NamedTuple):
    """A model that an ensemble may include. `folder` is its prefix in `Assignment.parent_files`."""

    step_name: str
    worker_id: int
    desc: dict[str, Any]
    folder: str
    weights: str


@dataclass(frozen=True, kw_only=True)
class TrialInfo:
    """The facts about a trial that a callback reads as `training.trial`. The names are public.

    The master fills them in (`master/assignments.py`), and they reach the callback unchanged.

    Example:
        def on_start(self, training):
            print(training.trial.step_name, training.trial.number, training.trial.hps)
    """

    run_name: str = ""
    """The name of the run's folder."""
    step_name: str = ""
    number: int = 0
    hps: dict[str, Any] = field(default_factory=dict)
    desc: dict[str, Any] = field(default_factory=dict)
    fold: int | None = None
    part: str | None = None
    """Under `folds` or `repeats`: the name of the subtrial's folder, such as `fold_2`."""


@dataclass(frozen=True)
class Assignment:
    """All that a node needs to run one attempt at a trial."""

    token: str
    """The lease's token. Dask may run a task twice, so only updates with the newest one count."""
    number: int
    desc: dict[str, Any]
    objectives: dict[str, str]
    evaluates: bool
    start_from_parent: bool
    timeout: float | None
    awaits_decision: bool
    """Whether the step has a pruner, so that each report waits for the master's `Decision`."""
    smoke: bool
    files: tuple[FileRef, ...] = ()
    """The files of the trial's folder at its last checkpoint."""
    parent: dict[str, Any] | None = None
    parent_files: tuple[FileRef, ...] = ()
    parent_weights: str | None = None
    parent_group: str | None = None
    """The parent's `folds.group`, so that the trainer can refuse a val split that cuts a group."""
    cut_short: bool = False
    """Whether the trial may be stopped after a few reports. Only ever set under --smoke."""
    grace: float = 0
    listens_before_training: bool = False
    """Whether the work sends `Listening` first, so that a kill before that loses nothing."""
    stall: float | None = None
    processes: int | None = None
    nodes: int = 1
    node_rank: int = 0
    """This node's index among the trial's nodes. Only the reports and files of node 0 count."""
    pause_at: int | None = None
    """The rung: the trial pauses at its first report of the first objective from this epoch on."""
    asks_at_rungs: bool = False
    """Whether the trial asks the master at its rung, which may move `pause_at` or prune it."""
    has_paused: bool = False
    score: ScoreRule = "saved"
    progress: str | None = None
    """The metric, such as `global_step`, whose value numbers the reports in place of epochs."""
    is_searched: bool = False
    """Whether a search ranks the trial, so that resuming must not change how it trains."""
    is_repeated: bool = False
    """Whether other subtrials differ from this one only in their seeds."""
    candidates: tuple[Candidate, ...] = ()
    """The records from which an ensemble chooses its members."""
    layer: dict[str, Any] = field(default_factory=dict)
    """The desc overrides of an evaluate step, applied to each member of a multi-model parent."""
    info: TrialInfo = field(default_factory=TrialInfo)
    key: TrialKey = (0, 0)
    group_size: int = 1
    """How many fused trials the lease may run at once. The others come in answers to `Round`."""


@dataclass(frozen=True)
class Report:
    epoch: int
    metrics: dict[str, float]
    last: bool = False
    made_at: float = field(default_factory=time.monotonic, compare=False)
    """On the node's clock, since reports reach the master in batches."""


@dataclass(frozen=True)
class Progress:
    """How far the trainer has come, between two reports."""

    step: int
    steps: int | None
    """The most optimizer steps that the trial will make, if that is known."""
    seconds_left: float | None


class Position(NamedTuple):
    """How far a trial had come when it took a checkpoint."""

    epoch: int
    step: int = 0
    """Optimizer steps since the trial began, where the work counts them."""
    flaw: str | None = None
    """Why a resume from here would train differently, so that the trial has to restart instead."""


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended (`reason`), and its results. An `error` makes the reason `failed`."""

    performance: dict[str, float] | None = None
    later_metrics: dict[str, float] = field(default_factory=dict)
    """What a command printed after its last report."""
    where_it_looked: str | None = None
    """If a command reported no objective: where scores were sought, and what was found there."""
    what_it_read: str | None = None
    """Under --smoke: the scores and files that were found in a command's output."""
    error: str | None = None
    weights: str | None = None
    reason: EndReason = "finished"
    missing_module: str | None = None
    seeds_itself: bool = False
    """Whether a function under `repeats` ignored its seed and set another, so repeats are equal."""
    scored_epoch: int | None = None
    """The epoch whose report belongs to the model in `weights`. `performance` has its metrics."""
    restart: str | None = None
    """Why the trial has to run again from its beginning, without its checkpoint."""
    ends_pausing: bool = False
    """Whether the cause of `restart` affects all of the step's trials, which disables `pause`."""

    def __post_init__(self) -> None:
        if self.error is not None:
            object.__setattr__(self, "reason", "failed")


@dataclass(frozen=True)
class Environment:
    """What an attempt has imported so far. The fields are those of the event `EnvironmentSeen`."""

    python: str
    packages: dict[str, str]
    direct: list[str]


@dataclass(frozen=True)
class Death:
    """The trial's process ended without an outcome."""

    how: str
