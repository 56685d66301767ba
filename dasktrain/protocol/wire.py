"""What a node and the master say to each other. Both ends run the same version."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

from dasktrain.protocol.trial_info import TrialInfo

if TYPE_CHECKING:
    from dasktrain.project.data_files import Stamp
    from dasktrain.project.libraries import Library

GREETING = "dasktrain_greeting"
"""The scheduler handler that returns the master's package versions.

The answer is a plain dict whose format never changes, so that any version can read it.
"""
OWN_PLUGIN = "dasktrain"
"""The worker plugin's name on the master's own scheduler, and its prefix on an external one."""
CHUNK_BYTES = 4 * 1024 * 1024
WHOLE_GPU = math.lcm(*range(1, 101))
"""The units in one GPU, chosen so that each share from 1/2 to 1/100 is a whole number."""
GPU_UNITS = 1000
"""The units in one GPU in Dask's resources, which are floats. Shares are rounded down."""

TRAINER_RULES = 2
"""The version of the trainer's scoring rules. A step records it, so that scores of different
versions are never ranked together. In version 1, each loss was averaged by rows."""

GpuFault = Literal["locked", "busy", "broken"]
"""Why a GPU is unusable: another worker holds it, another program occupies it, or it fails."""

ScoreRule = Literal["saved", "best", "last", "mean"]
"""Which report is a trial's score: the one at which the model was saved; the best, with the model
of that moment; or the last, with the final model. `mean` is like `saved`, except that the master
averages the reports up to that one."""

EndReason = Literal["finished", "pruned", "paused", "stopped", "failed"]
"""Why an attempt ended. A paused or stopped trial resumes later, from its last checkpoint."""

TrialKey = tuple[int, int]
"""A trial's number in its step, and the number of its subtrial, or 0 if it has none."""

Reply = TypeVar("Reply")


class Call(Generic[Reply]):
    """A message from a node, which the master answers with a `Reply`."""


@dataclass(frozen=True)
class Offer:
    """The cores and GPUs that a node makes available to the run."""

    host: str
    cpus: int
    gpu_ids: tuple[str, ...]
    job: str | None = None
    """The name of the queue job that the node runs in, if the master submitted the job."""
    worker: str | None = None
    """The name of the node's Dask worker, if the worker belongs to an external cluster."""
    gpu_names: tuple[str, ...] = ()
    """For each of `gpu_ids`, a name that is the same in all workers that offer that GPU."""
    skipped_gpus: tuple[str, ...] = ()
    """The GPUs that the driver counts and refuses, each with the cause."""

    @property
    def is_shared(self) -> bool:
        """Whether the node is part of an external cluster, whose other tasks share its threads."""
        return self.worker is not None

    @property
    def label(self) -> str:
        """The node's name in messages. An external cluster often has several workers on a host."""
        return f"{self.host} (worker {self.worker})" if self.is_shared else self.host

    def slots(self, cpus: int, gpus: float) -> int:
        """How many trials of this size the node can run at once."""
        if gpus == 0:
            return self.cpus // cpus
        return min(self.cpus // cpus, len(self.gpu_ids) * per_gpu(gpus) // math.ceil(gpus))

    def __str__(self) -> str:
        cores = "1 core" if self.cpus == 1 else f"{self.cpus} cores"
        return f"{cores}, " + (f"GPUs {','.join(self.gpu_ids)}" if self.gpu_ids else "no GPU")


def per_gpu(gpus: float) -> int:
    """How many slots fit on one GPU, if each requests `gpus` of them."""
    return int(1 / gpus + 1e-6) if 0 < gpus < 1 else 1


def gpu_share(gpus: float) -> int:
    """How many of the `WHOLE_GPU` units a slot takes on each of its GPUs."""
    return WHOLE_GPU // per_gpu(gpus)


@dataclass(frozen=True)
class FileRef:
    """A file that a node can download from the master, by its hash."""

    name: str
    size: int
    sha256: str
    mtime_ns: int = 0
    executable: bool = False
    audience: int = 0o777
    """The permission bits that a copy may have."""


@dataclass(frozen=True)
class Bundle:
    """The code of a run, and the data files that its pipeline names."""

    project: str
    project_inode: int
    """The project folder's inode, which tells a shared folder from another at the same path."""
    code: tuple[FileRef, ...]
    data: tuple[FileRef, ...]
    python: str | None
    """The version of Python that pickled the snapshot's objects, if it has any."""
    import_folders: tuple[str, ...] = ()
    """The project's folders that are on the head node's `sys.path`."""
    folders: tuple[str, ...] = ()
    """The project's upper-level folders, which a trial may expect to exist even if empty."""
    env: dict[str, str] = field(default_factory=dict, kw_only=True)
    has_secrets: bool = field(default=False, kw_only=True)
    writable: tuple[str, ...] = ()


class Preload(IntEnum):
    """What is imported once for a node, before its runners are forked."""

    NOTHING = 0
    TORCH = 1
    TRAINER = 2


@dataclass(frozen=True)
class SlotRequest:
    """The request to open a slot on a node, passed as the argument of the slot's Dask task."""

    slot: str
    cpus: int
    gpus: float
    gpu_ids: tuple[str, ...]
    fresh_process: bool
    preload: Preload
    descs: tuple[dict[str, Any], ...]
    """Enough of the step's descs to name all the code that it uses."""
    probes_gpus: bool = False
    """Whether to test the GPUs first, which is possible if the work is known to use torch."""


class Candidate(NamedTuple):
    """A model that an ensemble may include, with its files in `folder` of `parent_files`."""

    step_name: str
    worker_id: int
    desc: dict[str, Any]
    folder: str
    weights: str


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
    """The `group` of the parent's folds, for a trial that has yet to split its rows."""
    cut_short: bool = False
    """Whether the work may be stopped after a few reports. Only ever set under --smoke."""
    grace: float = 0
    processes: int | None = None
    nodes: int = 1
    node_rank: int = 0
    """This node's index among the trial's nodes. Only the reports and files of node 0 count."""
    pause_at: int | None = None
    """The rung: the trial pauses at its first report of the first objective from this epoch on."""
    has_paused: bool = False
    score: ScoreRule = "saved"
    progress: str | None = None
    """The reported counter that numbers the reports, in place of their epochs."""
    is_searched: bool = False
    """Whether a search ranks the trial, so that resuming must not change how it trains."""
    is_repeated: bool = False
    """Whether other subtrials differ from this one only in their seeds."""
    candidates: tuple[Candidate, ...] = ()
    """The records from which an ensemble chooses its members."""
    layer: dict[str, Any] = field(default_factory=dict)
    """The desc keys that an evaluating step sets itself, which hold for each of several models."""
    info: TrialInfo = field(default_factory=TrialInfo)
    key: TrialKey = (0, 0)
    group_size: int = 1
    """How many trials the lease may run at once. Above 1, `Round` brings the others."""


@dataclass(frozen=True)
class Report:
    epoch: int
    metrics: dict[str, float]
    last: bool = False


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


class FileSum(NamedTuple):
    """A file's entry in the manifest of an upload. The fields mean the same as in `FileRef`."""

    size: int
    sha256: str
    mtime_ns: int
    executable: bool
    audience: int = 0o777


@dataclass(frozen=True)
class Chunk:
    """A byte range of a file in a trial's folder, on its way to the master."""

    name: str
    offset: int
    data: bytes
    crc32: int


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended (`reason`), and its results. An `error` makes the reason `failed`."""

    performance: dict[str, float] | None = None
    later_metrics: dict[str, float] = field(default_factory=dict)
    """What a command printed after its last report."""
    where_it_looked: str | None = None
    """For a command that lacks an objective: how that was looked for, and what was there."""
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
    """Whether the cause of the `restart` holds for all of the step's trials, so none may pause."""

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


@dataclass(frozen=True)
class Decision:
    """The master's answer to an `Update`."""

    stale: bool = False
    """Whether the attempt's lease has ended, in which case the master ignored the update."""
    pruned: bool = False


@dataclass(frozen=True)
class Instructions:
    """The master's answer to a `Beat`."""

    revoked: tuple[str, ...] = ()
    """The slots that the node has to close at once."""
    leave: str | None = None
    """If set, the node is to leave the run for good, and this is the reason."""
    unknown: bool = False
    """Whether the master has forgotten this node, which then has to join again."""
    save: bool = False
    """Whether the run is stopping, so that the node's trials have to save and stop."""


@dataclass(frozen=True)
class Hello(Call[float]):
    """A node joins the run. Answered with `node_timeout`, in seconds."""

    node: str
    offer: Offer
    worker: str
    """The address by which the scheduler knows the node's Dask worker."""


@dataclass(frozen=True)
class Beat(Call[Instructions]):
    """A heartbeat, which the master answers when it has instructions or the next one is due."""

    node: str
    others_wait: bool = False
    """Whether tasks that are not the run's wait for a thread of the node's Dask worker."""


@dataclass(frozen=True)
class Goodbye(Call[None]):
    node: str


@dataclass(frozen=True)
class GetBundle(Call[Bundle]):
    pass


@dataclass(frozen=True)
class GetSecrets(Call[bytes]):
    """Requests the values of the pipeline's `secrets`, encrypted to a `KeyPair`'s public key."""

    public_key: bytes


@dataclass(frozen=True)
class GetChunk(Call[bytes]):
    sha256: str
    offset: int


@dataclass(frozen=True)
class Begin(Call[bool]):
    """The slot's Dask task has started. Answered with whether the slot is still wanted."""

    slot: str


@dataclass(frozen=True)
class Claim(Call[Assignment | None]):
    """Waits for a slot's next trial. `None` means that the slot is no longer needed."""

    slot: str


@dataclass(frozen=True)
class Update(Call[Decision]):
    """An attempt's new log, reports, files or end, which the master applies in field order."""

    token: str
    log: bytes = b""
    reports: tuple[Report, ...] = ()
    progress: Progress | None = None
    environment: Environment | None = None
    """The versions that the trial has imported. Sent only with a checkpoint or an end."""
    chunks: tuple[Chunk, ...] = ()
    manifest: dict[str, FileSum] | None = None
    """With a checkpoint or an outcome: every file that the trial's folder now holds."""
    checkpoint: Position | None = None
    end: Outcome | Death | None = None
    trial: TrialKey | None = None
    """The trial of a group that the update concerns. `None` means all of the lease's trials."""
    is_shared: bool = False
    """Whether `end` hit a process with several trials, even if some have been stopped since."""


@dataclass(frozen=True)
class Lineup:
    """The master's answer to a `Round`."""

    staying: tuple[TrialKey, ...] = ()
    """The group's trials that continue. Any other has ended, or has to be dropped."""
    pruned: tuple[TrialKey, ...] = ()
    """The trials among `staying` that the pruner has stopped, and that now have to end."""
    joining: tuple[Assignment, ...] = ()


@dataclass(frozen=True)
class Round(Call[Lineup]):
    """The updates of a group of trials at a sync point, with at most one for each trial."""

    token: str
    updates: tuple[Update, ...]
    takes_more: bool
    leaving: tuple[TrialKey, ...] = ()
    """Trials that have ended and can be replaced. Their outcomes follow in later rounds."""


@dataclass(frozen=True)
class UpdateAndClaim(Call[Assignment | None]):
    """Ends one trial and claims the next, so that both take one round trip and one disk sync."""

    update: Update
    claim: Claim


@dataclass(frozen=True)
class Gather(Call[tuple[Any, ...] | None]):
    """Waits until each node of a trial has given a value for `topic`.

    Answered with the values in the order of the nodes, or with `None` once the lease has ended.
    """

    token: str
    topic: str
    node_rank: int
    value: Any


@dataclass(frozen=True)
class Halt(Call[None]):
    """Tells the other nodes of a multi-node trial that it is over, so that they stop waiting."""

    token: str


@dataclass(frozen=True)
class AwaitHalt(Call[None]):
    """Waits until a node of the trial has sent `Halt`, or the lease has ended."""

    token: str


@dataclass(frozen=True)
class GiveUp(Call[None]):
    """The slot's node cannot do this step's work."""

    slot: str
    cause: str
    may_pass: bool = False
    """Whether the node is worth trying again, as when another trial has filled its scratch."""


@dataclass(frozen=True)
class Imported(Call[str | None]):
    """The libraries that a slot's code imports. Answered with why the node is unfit, if it is."""

    slot: str
    libraries: tuple[Library, ...]


@dataclass(frozen=True)
class FilesRead(Call[str | None]):
    """Trials have read these files. Answered with any whose hash differs from the run's."""

    files: dict[str, Stamp]


@dataclass(frozen=True)
class GetFilesRead(Call["dict[str, Stamp]"]):
    pass


@dataclass(frozen=True)
class FileEdited(Call[None]):
    """The slot's trial may have read a file that has changed since the run hashed it."""

    slot: str
    name: str


@dataclass(frozen=True)
class GpusFailed(Call[None]):
    """Some of the slot's GPUs are unusable. `causes` maps each one's id to the reason."""

    slot: str
    causes: dict[str, str]
    kind: GpuFault
