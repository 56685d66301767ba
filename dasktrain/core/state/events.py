"""The events that a run's journals, the `.reports` files, hold. Every field is plain data.

Names and fields are the stored format: add an event, or a field with a default, but never rename or
remove one. Times are seconds since the epoch. A `delivery` is the name of an upload.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, dataclass_transform

from dasktrain.spec.planning.auto import Settled

Status = Literal["unstarted", "running", "paused", "finished", "pruned", "error", "stopped"]
Loss = Literal["process", "node", "blameless"]
"""Why an attempt was lost: its process died, its node failed, or the master took the trial back."""
Metrics = dict[str, float]
Stamp = tuple[int, int, str] | tuple[int, int, str, int]
"""A file's size, times and hash, as `project/data_files.py` describes them."""
Pin = tuple[str, str | None]
"""A library's version and folder, as `project/libraries.py` describes them."""


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
@dataclass(frozen=True)
class Event:
    """One fact about a run or a step. Every subclass is a frozen, keyword-only dataclass."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)


class TrialEvent(Event):
    """A fact about one trial of a step or, with `part`, about one subtrial (a fold or a seed)."""

    number: int
    part: int | None = None


class TrialIds(TypedDict):
    """The fields by which a `TrialEvent` names its trial or subtrial."""

    number: int
    part: int | None


Emit = Callable[[Event], None]
"""Records an event, and applies it to the state before it returns."""


# The run's own events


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
    """By step, the models that were found in its `models_folder`."""
    redo: list[str] = field(default_factory=list)
    """The steps that `--redo` named, and those that wait for them."""
    restart: bool = False
    """Whether every step restarts from scratch, because the run had no results yet."""
    retry_failed: bool = False
    smoke: bool = False
    written: dict[str, Any] | None = None
    """The pipeline as its author wrote it, if `dasktrain set` has changed keys of `pipeline`."""
    reopens: bool = False
    """Whether `dasktrain set` has added trials to a finished search, which needs a new revision."""
    settled: list[Settled] = field(default_factory=list)
    """The choices made for the samplers and pruners that the user wrote as `auto`."""
    commit: str | None = None
    """The git commit that the project had checked out."""
    edits: str | None = None
    """A hash of the accepted changes to files that trials had read, if there were any."""


class InputsSeen(Event):
    """Files that trials have read, and libraries that they import. `None` removes an entry."""

    files: dict[str, Stamp | None] = field(default_factory=dict)
    libraries: dict[str, dict[str, Pin | None]] = field(default_factory=dict)
    """The library versions, by step and distribution."""


class MasterStarted(Event):
    time: float
    host: str
    home: int
    """The run folder's inode, by which a later master can tell that it works in a copy."""
    options: dict[str, Any]
    detached: bool = False


class HostsChanged(Event):
    """The run's ssh hosts, which replace those among the last master's options."""

    hosts: list[str]
    left: list[str] = field(default_factory=list)
    """The names of the hosts whose workers were told to leave."""


class RunEnded(Event):
    time: float
    status: Status
    message: str | None
    unasked: bool = False
    """Whether SIGTERM stopped a detached master, as at a shutdown. That counts as a crash."""


class JobSubmitted(Event):
    """A queue job, recorded once before its submission and again with the id that it got."""

    time: float
    name: str
    system: str
    queue: str
    job_id: str | None = None


class JobEnded(Event):
    time: float
    name: str
    message: str


# A step's events


class StepOpened(Event):
    """A master began to work on the step. Attempts that an earlier master left running are lost."""

    time: float
    revision: int
    afresh: bool = False
    """Whether all earlier trials were archived, as by `--redo`, so that numbers restart at 0."""
    set_aside: list[int] = field(default_factory=list)
    """The trials that the pipeline does not ask for. A later update may bring them back."""
    again: list[int] = field(default_factory=list)
    """The failed or stopped trials that are to run again."""
    accepted: list[int] = field(default_factory=list)
    """The trials that failed for lack of an objective, but have all the current ones. They now
    count as finished, and so do those subtrials that had trained to the end."""
    assumed: dict[int, dict[str, Any]] = field(default_factory=dict)
    """By trial, the `was` of the keys that were added to the space later. They join its hps."""
    objective: str | None = None
    """The metric that each trial's `curve` follows."""
    trainer_rules: int = 1
    """This master's `TRAINER_RULES`, which apply only if the step has no scores yet."""


class GpusSettled(Event):
    """How many GPUs each trial of the step gets, so that `gpus: auto` is the same on resume."""

    gpus: float


class PausingEnded(Event):
    """The step's trials resume wrongly. Any `pause` is disabled, and its checkpoints go unused."""

    message: str


class EarlierRunCopied(Event):
    """The results of a run in `learn_from`, so that the search no longer needs its folder."""

    name: str
    results: list[tuple[dict[str, Any], float]]
    """Each trial's hyperparameters and cost. Lower is better."""


class CostsMeasured(Event):
    """The median seconds that a search's attempts take to start, to pause, and for an epoch."""

    start: float
    save: float
    epoch: float
    includes_imports: bool
    """Whether `start` is an upper bound, as only the first attempts of slots have been seen."""


class StepDisplaced(Event):
    """Other steps took all the step's slots. Its `time_budget` clock stops until a trial starts."""

    time: float


class ClockJumped(Event):
    """The wall clock was set, or the machine slept. The jump does not count as the step's time."""

    seconds: float


class TrialPlanned(Event):
    number: int
    index: int | None = None
    """The trial's index in its search, which differs from `number` once trials are set aside."""
    identity: str
    """A hash of the trial's place in the pipeline. Its seed and its children's derive from this."""
    desc: dict[str, Any]
    hps: dict[str, Any]
    parent: dict[str, Any] | None = None
    """The parent's `step_name` and `worker_id`."""
    model: str | None = None
    """The parent's name, if the parent is a model of a `models_folder`."""
    origin: str
    """A hash of what affects the trial besides its desc: its objective and parent's weights."""
    unit: str | None = None
    repeat: int = 0
    folds: dict[str, Any] | None = None
    seeds: int = 1
    """With `folds` or several seeds, the trial has subtrials, and only they have attempts."""
    first_rung: int | None = None
    """The epoch at which the trial first pauses, in a search under `pause`."""
    candidates: list[dict[str, Any]] | None = None
    """An ensemble's parents, each in the form of `parent`."""
    scores_saved: bool = False
    """Whether `score` is `saved`. `origin` omits this, since `last` often gives the same result."""


class TurnGiven(TrialEvent):
    """A promotion in a search that pauses: the trial and its subtrials may run up to a rung.

    A trial that is promoted as it reaches its rung goes on in the same attempt.
    """

    until: int | None
    """The trial pauses at its first report from this epoch on. With `None` it runs to its end."""


class TrialPaused(TrialEvent):
    """The trial has reached its rung, and waits there with its checkpoint but without a slot."""

    time: float


class PrunedAtRung(TrialEvent):
    """A running trial has lost at its rung, and ends there, as a resume would cost too much."""

    pruned_by: str


class AttemptStarted(TrialEvent):
    time: float
    host: str
    devices: list[str]
    slot: str
    snapshot: str
    fingerprint: str
    other_slots: list[tuple[str, list[str], str]] = field(default_factory=list)
    """For a trial over several nodes: the host, devices and slot on each node but the first."""


class EnvironmentSeen(TrialEvent):
    """The packages that an attempt has imported, recorded before its checkpoint or result."""

    python: str
    packages: dict[str, str]
    """The version of each distribution."""
    direct: list[str]
    """The distributions that the user's code imports directly."""


class Reported(TrialEvent):
    time: float
    epoch: int
    metrics: Metrics
    value: float | None = None
    """The first objective's value for the pruner; `None` if the epoch was reported before."""
    pruned_by: str | None = None
    """A hash of the pruner and the objective, if this report got the trial pruned."""
    delay: float = 0
    """The seconds that the report had waited on its node by `time`."""


class Progressed(TrialEvent):
    """The progress of a long trial of the trainer, recorded only for display."""

    time: float
    step: int
    steps: int | None
    seconds_left: float | None


class SilenceSeen(TrialEvent):
    """A running trial is unusually silent, or is no longer. Recorded only for display."""

    since: float | None


class CheckpointSaved(TrialEvent):
    epoch: int
    delivery: str
    """The name of the upload that takes effect with this event, and so of the checkpoint."""
    step: int = 0
    changed: dict[str, str] | None = None
    """The SHA-256 of each file that is new or changed since the trial's previous checkpoint.
    `None` in format 1, which has no checksums."""
    removed: list[str] = field(default_factory=list)
    """The files of the previous checkpoint that this one lacks."""
    flaw: str | None = None
    """Why the checkpoint would not resume exactly. The trial's next attempt does not get it."""


class AttemptLost(TrialEvent):
    time: float
    loss: Loss
    message: str
    gpus: float | None = None
    """The share of a GPU that the trial needs from now on, after running out of memory."""
    group_limit: int | None = None
    """The largest fused group that the trial may join from now on, as a larger one has failed."""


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
    """Whether a failed trial's last files go to a separate folder, to preserve its checkpoint."""
    unhashed_code: str | None = None
    """Only up to format 2: a source file that the trial ran, and that no hash covers."""
    by_request: bool = False
    """Whether the user stopped this trial, in which case no update makes it run again."""
    lacks_objective: bool = False
    """The trial has trained to its end, and failed only because an objective is missing."""
    seeds_itself: bool = False
    """Whether the trial's function set a seed of its own, and ignored the one that it was given."""
    pruned_by: str | None = None
    """A hash of the pruner and the objective, if the trial was pruned while it was paused."""
    scored_epoch: int | None = None
    """The epoch whose report `performance` comes from, if the kept model is paired with one."""


class TrialReused(TrialEvent):
    """The trial's result and files were copied from another run, under `reuse`."""

    time: float
    run: str
    """The other run's folder, relative to this one."""
    trained: float
    """When the other run trained the trial."""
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


class WeightsDropped(TrialEvent):
    """An ended or paused trial's weights and checkpoint are deleted. Its result stays."""


class TrialReset(TrialEvent):
    """The trial restarts from epoch 0, as its weights are gone or its checkpoint is invalid."""

    message: str
    outdated: bool = False
    """The code or data has changed, so the trial's curve and finished subtrials are dropped too."""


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
