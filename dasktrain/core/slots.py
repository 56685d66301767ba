"""What the dispatcher keeps track of: nodes, the slots on them, and the leases on those slots."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from dasktrain.core.state.trial_state import TrialState
from dasktrain.protocol.node_messages import Offer, gpu_share, in_gb
from dasktrain.protocol.tickets import Machine, Ticket

_MEMORY_TOLERANCE = 0.01
"""With ECC, a GPU may report slightly less than it is sold with: a 16GB T4 has 15.8GB."""


@dataclass(frozen=True)
class ResourceRequest:
    """The resources of one trial: `cpus` and `gpus` on each of `nodes` nodes."""

    cpus: int
    gpus: float
    nodes: int = 1
    gpu_memory: int = 0
    """The least memory of each GPU, in bytes."""
    labels: tuple[str, ...] = ()

    @property
    def gpu_count(self) -> int:
        """How many GPUs a slot sees. A fraction of a GPU counts as one."""
        return math.ceil(self.gpus)

    @property
    def share(self) -> int:
        """How much a slot takes of each of its GPUs, in units of which a GPU has `WHOLE_GPU`."""
        return gpu_share(self.gpus)

    def suitable_gpus(self, offer: Offer) -> tuple[str, ...]:
        least = self.gpu_memory * (1 - _MEMORY_TOLERANCE)
        return tuple(gpu for gpu in offer.gpu_ids if offer.gpu_memory.get(gpu, 0) >= least)

    def suits(self, offer: Offer) -> bool:
        """Whether a node has the request's labels."""
        return all(label in offer.labels for label in self.labels)

    def slots_on(self, offer: Offer) -> int:
        if self.gpu_memory:
            offer = replace(offer, gpu_ids=self.suitable_gpus(offer))
        return offer.slots(self.cpus, self.gpus) if self.suits(offer) else 0

    def needs_more_than(self, other: ResourceRequest) -> bool:
        return self.cpus > other.cpus or self.gpus > other.gpus or self.nodes > other.nodes

    def describe(self, offer: Offer) -> str:
        """An offer as text, which also says what the request looks for and the offer leaves out."""
        is_unknown = self.gpu_memory and offer.gpu_ids and not offer.gpu_memory
        no_label = ", no label" if self.labels and not offer.labels else ""
        return f"{offer}{no_label}" + ("; NVML gives no GPU memory there" if is_unknown else "")

    def __str__(self) -> str:
        keys = [f"cpus: {self.cpus}"]
        keys += [f"gpus: {self.gpus:g}"] if self.gpus or not self.labels else []
        keys += [f"gpu_memory: {in_gb(self.gpu_memory)}"] if self.gpu_memory else []
        keys += [f"labels: [{', '.join(self.labels)}]"] if self.labels else []
        return f"{', '.join(keys[:-1])} and {keys[-1]}"


@dataclass(eq=False)
class NodeState:
    name: str
    offer: Offer
    slots: list[Slot] = field(default_factory=list)
    """Every slot that holds some of the node's cores and GPUs, including the closing ones."""
    unfit: dict[str, str] = field(default_factory=dict)
    """The steps that the node is ruled out for, each with the cause."""
    suspended: set[str] = field(default_factory=set)
    """The steps that the node gets no trials of until one that failed here is rerun elsewhere."""
    busy_gpus: dict[str, tuple[float, str]] = field(default_factory=dict)
    """GPUs in use by other programs, each with the time to try it again and the cause."""
    broken_gpus: dict[str, str] = field(default_factory=dict)
    """The GPUs that are ruled out, each with the cause."""
    is_draining: bool = False
    """The node is about to leave: its trials may finish, but no new ones begin."""
    is_vacating: bool = False
    """The draining node's trials are also to save and move, as soon as they can without loss."""
    has_begun_a_trial: bool = False
    others_wait: bool = False
    """Other Dask tasks wait for a thread of the node's worker, so idle slots are closed."""
    machine: Machine | None = None
    """The other users of the machine's GPUs. `None` for a node without GPUs."""
    ticket: Ticket | None = None
    """The ticket that the node is to post for the run."""
    obstacles: dict[str, str] = field(default_factory=dict)
    """The GPUs that the run waits for, each with the other run or program that has it."""
    saving_leases: frozenset[str] = frozenset()
    """The tokens of the node's leases whose trials save when they are asked to."""
    leaving_leases: frozenset[str] = frozenset()
    """The tokens of those whose trials are to stop, as soon as that loses no work."""

    @property
    def free_cores(self) -> int:
        return self.offer.cpus - sum(slot.gang.request.cpus for slot in self.slots)

    @property
    def working_offer(self) -> Offer:
        gpu_ids = tuple(gpu for gpu in self.offer.gpu_ids if gpu not in self.broken_gpus)
        return replace(self.offer, gpu_ids=gpu_ids)

    def name_of(self, gpu: str) -> str:
        """A GPU's name, which is the same on all the nodes that offer that GPU."""
        names = self.offer.gpu_names
        return names[self.offer.gpu_ids.index(gpu)] if names else f"{self.name}/{gpu}"

    def lock_name(self, gpu: str) -> str:
        """A GPU's name in the tickets of its machine."""
        return self.name_of(gpu).rpartition("/")[2]

    def unusable_gpus(self, clock: float) -> set[str]:
        busy = {gpu for gpu, (until, _) in self.busy_gpus.items() if clock < until}
        return busy | self.broken_gpus.keys()

    def serves(self, step: str) -> bool:
        return not self.is_draining and step not in self.unfit and step not in self.suspended


class SlotState(Enum):
    STARTING = auto()
    """The node is fetching files, and starting a runner."""
    IDLE = auto()
    LEASED = auto()
    CLOSING = auto()
    """The slot gets no more trials, but holds its cores and GPUs until its runner has ended."""


@dataclass(eq=False)
class Slot:
    """Cores and GPUs of one node, on which a runner does one step's trials one after another."""

    name: str
    gang: Gang = field(repr=False)
    node: NodeState = field(repr=False)
    gpu_ids: tuple[str, ...]
    state: SlotState = SlotState.STARTING
    has_begun: bool = False
    """Whether the slot's future has got a thread of the node's Dask worker."""
    problem: str | None = None
    """The transient fault that made the node abandon the slot."""

    @property
    def waits_for_a_thread(self) -> bool:
        return self.node.offer.is_shared and not self.has_begun


@dataclass(eq=False)
class Gang:
    """The slots that a trial needs, one on each of its nodes. They open and close together."""

    step: str
    request: ResourceRequest
    opened_at: float
    late_at: float
    """The time after which the step may open another gang, if this one is still starting."""
    queued_at: float
    """Like `late_at`, but for a gang whose Dask tasks are still queued behind other tasks."""
    fresh_process: bool
    slots: list[Slot] = field(default_factory=list)
    lease: Lease | None = None
    is_new: bool = True
    """The gang has yet to be offered its first trial."""
    time_slice_ends: float = math.inf
    """Until this time, the gang keeps GPUs that an equal run has as much right to."""

    @property
    def is_idle(self) -> bool:
        return all(slot.state is SlotState.IDLE for slot in self.slots)

    def late_slots(self, clock: float) -> list[Slot]:
        if clock <= self.late_at:
            return [s for s in self.slots if s.waits_for_a_thread] if clock > self.queued_at else []
        return [slot for slot in self.slots if slot.state is SlotState.STARTING]

    @property
    def is_protected(self) -> bool:
        """Whether the gang keeps its resources for now, even against a step with higher priority.

        A new gang gets one trial, however long it takes to start. Otherwise two steps could take
        the same resources from each other for ever, with neither running a trial.
        """
        return self.lease is not None or self.is_new

    def is_in_the_way_of(self, request: ResourceRequest) -> bool:
        """Whether the gang holds GPUs or cores that `request` needs, on a node that it fits."""
        return any(
            (slot.gpu_ids and request.gpu_count) or slot.node.free_cores < request.cpus
            for slot in self.slots
            if request.slots_on(slot.node.offer)
        )


@dataclass(eq=False)
class Lease:
    """The right of a gang to run some trials, and to report on them."""

    token: str
    """Identifies the lease in a node's messages, which are refused as stale once it has ended."""
    gang: Gang = field(repr=False)
    trials: list[TrialState] = field(default_factory=list)
    starts: int = 0
    leaving: set[TrialState] = field(default_factory=set)
    """The trials that have left their fused group, and whose results are still being uploaded."""
    interruption: str | None = None
    """Why the trials were asked to save and stop, if they ever were."""

    @property
    def running(self) -> list[TrialState]:
        """`trials`, without those that a budget, a target or the user has stopped."""
        return [trial for trial in self.trials if trial.status == "running"]
