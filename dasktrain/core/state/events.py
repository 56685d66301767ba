"""The facts that `.reports` files hold. Every field is plain data.

Names and fields are the stored format: add an event, or a field with a default, but never
rename or remove one. Times are seconds since the epoch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from dasktrain.spec.planning.auto import Settled

Status = Literal["unstarted", "running", "paused", "finished", "pruned", "error", "stopped"]
Loss = Literal["process", "node", "blameless"]
"""Why an attempt was lost: its process died, its node failed, or the master took the trial back."""
Metrics = dict[str, float]
Stamp = tuple[int, int, str] | tuple[int, int, str, int]
"""A file's size, times and hash, as `project/data_files.py` describes them."""
Pin = tuple[str, str | None]
"""A library's version and folder, as `project/libraries.py` describes them."""


@dataclass(frozen=True)
class Event:
    """One fact about a run or a step."""


@dataclass(frozen=True, kw_only=True)
class TrialEvent(Event):
    """A fact about one trial of a step, or about one of its folds or seeds."""

    number: int
    part: int | None = None


Emit = Callable[[Event], None]
"""Records an event, and applies it to the state before it returns."""


# The run's own events


@dataclass(frozen=True, kw_only=True)
class PipelineStored(Event):
    """A run's pipeline, code and data files. One event holds them all, so updates are atomic."""

    time: float
    revision: int
    """Goes up when the steps have to check their trials against the pipeline again."""
    pipeline: dict[str, Any]
    project: str
    snapshot: str
    """The name of the folder under `code/`."""
    sources: dict[str, str]
    """The hash of each Python file."""
    files: dict[str, Stamp]
    """The named data files."""
    folders: dict[str, list[dict[str, Any]]]
    """What each step's `models_folder` held."""
    redo: list[str] = field(default_factory=list)
    """The steps that `--redo` named, and those that wait for them."""
    restart: bool = False
    """The run held no results, so every step begins anew."""
    retry_failed: bool = False
    smoke: bool = False
    written: dict[str, Any] | None = None
    """The pipeline as its author wrote it, if `dasktrain set` has changed keys of `pipeline`."""
    reopens: bool = False
    """`set` has given a finished search more trials, so the next master raises the revision."""
    settled: list[Settled] = field(default_factory=list)
    """The samplers and pruners of `pipeline` that were written as `auto`."""
    commit: str | None = None
    """The git commit that the project had checked out."""
    edits: str | None = None
    """A hash of the accepted changes to files that trials had read, if there were any."""


@dataclass(frozen=True, kw_only=True)
class InputsSeen(Event):
    """Files that trials have read, and libraries that their code imports. `None` forgets one."""

    files: dict[str, Stamp | None] = field(default_factory=dict)
    libraries: dict[str, dict[str, Pin | None]] = field(default_factory=dict)
    """By step and distribution."""


@dataclass(frozen=True, kw_only=True)
class MasterStarted(Event):
    time: float
    host: str
    home: int
    """The run folder's inode. A later master that finds another inode is working in a copy."""
    options: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class RunEnded(Event):
    time: float
    status: Status
    message: str | None


@dataclass(frozen=True, kw_only=True)
class JobSubmitted(Event):
    """A queue job. It is recorded before it is submitted, and again with the id that it got."""

    time: float
    name: str
    system: str
    queue: str
    job_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class JobEnded(Event):
    time: float
    name: str
    message: str


# A step's events


@dataclass(frozen=True, kw_only=True)
class StepOpened(Event):
    """A master began to work on the step. Attempts that an earlier master left running are lost."""

    time: float
    revision: int
    afresh: bool = False
    """Every trial so far was archived, as by `--redo`, and numbers start from 0 again."""
    set_aside: list[int] = field(default_factory=list)
    """The trials that the pipeline does not ask for. A later update may bring them back."""
    again: list[int] = field(default_factory=list)
    """The failed or stopped trials that are to run again."""
    accepted: list[int] = field(default_factory=list)
    """The trials that failed for lack of an objective, and have all of today's objectives. They
    are finished now, or else those of their parts are that had trained to the end."""
    objective: str | None = None
    """The metric that each trial's `curve` follows."""
    trainer_rules: int = 1
    """This master's `TRAINER_RULES`. They count only if the step has no scores yet."""


@dataclass(frozen=True, kw_only=True)
class GpusSettled(Event):
    """How many GPUs each trial of the step gets, so that `gpus: auto` is the same on resume."""

    gpus: float


@dataclass(frozen=True, kw_only=True)
class PausingEnded(Event):
    """The step's script does not resume faithfully, so no paused trial's checkpoint is used."""

    message: str


@dataclass(frozen=True, kw_only=True)
class StepDisplaced(Event):
    """Other steps took all the step's slots, so its `time_budget` pauses until its next attempt."""

    time: float


@dataclass(frozen=True, kw_only=True)
class ClockJumped(Event):
    """The wall clock moved while no time passed for the step: it was set, or the machine slept."""

    seconds: float


@dataclass(frozen=True, kw_only=True)
class TrialPlanned(Event):
    number: int
    index: int | None = None
    """The trial's place in a search. It differs from `number` once trials have been set aside."""
    identity: str
    """A hash of the trial's place in the pipeline. Its seed and its children's derive from this."""
    desc: dict[str, Any]
    hps: dict[str, Any]
    parent: dict[str, Any] | None = None
    """The parent's `step_name` and `worker_id`."""
    model: str | None = None
    """The parent's name, if the parent is a model of a `models_folder`."""
    origin: str
    """A hash of what shapes the trial besides its desc: its objective and parent's weights."""
    unit: str | None = None
    repeat: int = 0
    folds: dict[str, Any] | None = None
    seeds: int = 1
    """With `folds` or several seeds, the trial has parts, and only they have attempts."""
    first_rung: int | None = None
    """The `until` of its first turn, in a search under `pause`."""
    candidates: list[dict[str, Any]] | None = None
    """An ensemble's parents, each named as `parent` would be."""
    scores_saved: bool = False
    """Whether `score` is `saved`. It is not in `origin`, since `last` often has the same result."""


@dataclass(frozen=True, kw_only=True)
class TurnGiven(TrialEvent):
    """In a search that pauses: the trial, with all its parts, may run as far as a rung."""

    until: int | None
    """It pauses at its first report from this epoch on. With `None` it runs to its end."""


@dataclass(frozen=True, kw_only=True)
class TrialPaused(TrialEvent):
    """The trial has come as far as its turn allows. It keeps its checkpoint, and holds no slot."""

    time: float


@dataclass(frozen=True, kw_only=True)
class AttemptStarted(TrialEvent):
    time: float
    host: str
    devices: list[str]
    slot: str
    snapshot: str
    fingerprint: str
    other_slots: list[tuple[str, list[str], str]] = field(default_factory=list)
    """For a trial over several nodes: the host, devices and slot on each node but the first."""


@dataclass(frozen=True, kw_only=True)
class EnvironmentSeen(TrialEvent):
    """What an attempt has imported. It comes before the checkpoint or result that rests on it."""

    python: str
    packages: dict[str, str]
    """The version of each distribution."""
    direct: list[str]
    """Those that the user's code imports itself."""


@dataclass(frozen=True, kw_only=True)
class Reported(TrialEvent):
    time: float
    epoch: int
    metrics: Metrics
    value: float | None = None
    """The first objective's value, unless the epoch has been reported before. Pruners see this."""
    pruned_by: str | None = None
    """A hash of the pruner and the objective, if this report got the trial pruned."""


@dataclass(frozen=True, kw_only=True)
class Progressed(TrialEvent):
    """How far a long trial of the trainer has come. It is there only to be shown."""

    time: float
    step: int
    steps: int | None
    seconds_left: float | None


@dataclass(frozen=True, kw_only=True)
class CheckpointSaved(TrialEvent):
    epoch: int
    delivery: str
    """The folder of uploaded files that takes effect with this event. It names the checkpoint."""
    step: int = 0
    changed: dict[str, str] | None = None
    """The SHA-256 of each file that is new or changed since the trial's previous checkpoint.
    `None` in format 1, which has no checksums."""
    removed: list[str] = field(default_factory=list)
    """The files of the previous checkpoint that this one lacks."""


@dataclass(frozen=True, kw_only=True)
class AttemptLost(TrialEvent):
    time: float
    loss: Loss
    message: str
    gpus: float | None = None
    """The share of a GPU that the trial needs from now on, as it has run out of memory."""
    group_limit: int | None = None
    """How many trials its fused group may have from now on, as a larger one has failed."""


@dataclass(frozen=True, kw_only=True)
class TrialEnded(TrialEvent):
    time: float
    status: Status
    performance: Metrics
    message: str | None = None
    weights: str | None = None
    """The saved model's path within the trial's folder."""
    weights_sha256: str | None = None
    """The saved model's hash, as `disk.sha256_of` gives it. Format 1 has none."""
    delivery: str | None = None
    beside_checkpoint: bool = False
    """The trial failed and keeps its checkpoint, so the delivery goes to a folder of its own."""
    unhashed_code: str | None = None
    """Up to format 2: a file of the user's code that the trial ran, and that nothing has hashed."""
    by_request: bool = False
    """The user has stopped this one trial, so no update makes it run again."""
    lacks_objective: bool = False
    """The trial has trained to its end, and failed only because an objective is missing."""
    seeds_itself: bool = False
    """As in `Outcome`."""
    pruned_by: str | None = None
    """As in `Reported`, for a trial that is pruned while it is paused."""
    scored_epoch: int | None = None
    """The report that `performance` comes from, if the kept model was paired with one."""


@dataclass(frozen=True, kw_only=True)
class TrialReused(TrialEvent):
    """The trial's result and files were copied from another run, under `reuse`."""

    time: float
    run: str
    """The other run's folder, relative to this one."""
    trained: float
    """When the other run trained it."""
    status: Status
    performance: Metrics
    history: list[dict[str, float]]
    curve: dict[int, float]
    pruned_by: str | None
    weights: str | None
    weights_dropped: bool
    snapshot: str
    fingerprint: str
    delivery: str | None
    scored_epoch: int | None = None


@dataclass(frozen=True, kw_only=True)
class WeightsDropped(TrialEvent):
    """An ended or paused trial's weights and checkpoint are deleted. Its result stays."""


@dataclass(frozen=True, kw_only=True)
class TrialReset(TrialEvent):
    """The trial starts over: its weights are needed again, or its checkpoint is outdated."""

    message: str
    outdated: bool = False
    """Other code or data made what the trial has, so its curve and its finished parts go too."""


@dataclass(frozen=True, kw_only=True)
class StepEnded(Event):
    time: float
    status: Status
    message: str | None
    kept: list[int]


EVENTS: dict[str, type[Event]] = {
    kind.__name__: kind
    for kind in (*Event.__subclasses__(), *TrialEvent.__subclasses__())
    if kind is not TrialEvent
}
