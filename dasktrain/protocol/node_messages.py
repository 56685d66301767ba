"""How a node joins the master, what resources it offers, and its heartbeat.

Every message from a node is a pickled `Call`. Both ends run the same version of dasktrain.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from dasktrain.protocol.tickets import Machine, Ticket

GREETING = "dasktrain_greeting"
"""The scheduler handler that returns the master's package versions.

The answer is a plain dict whose format never changes, so that any version can read it.
"""
OWN_PLUGIN = "dasktrain"
"""The worker plugin's name on the master's own scheduler, and its prefix on an external one."""
LEAVING = "told to leave by"
"""Begins the line by which a worker that was started over ssh asks not to be started again."""
WHOLE_GPU = math.lcm(*range(1, 101))
"""The units in one GPU, chosen so that each share from 1/2 to 1/100 is a whole number."""
GPU_UNITS = 1000
"""The units in one GPU in Dask's resources, which are floats. Shares are rounded down."""

GpuFault = Literal["locked", "busy", "broken"]
"""Why a GPU is unusable: another worker holds it, another program occupies it, or it fails."""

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
    """The GPUs that the driver lists but cannot open, each with the error."""
    gpu_memory: Mapping[str, int] = field(default_factory=dict, hash=False)
    """The memory in bytes of each of `gpu_ids` whose size is known."""
    labels: tuple[str, ...] = ()
    ssh_host: str | None = None
    """The node's name in `--hosts`, if the master has started it over ssh."""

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
        gpus = f"GPUs {','.join(self.gpu_ids)}" if self.gpu_ids else "no GPU"
        if self.gpu_memory:
            sizes = [in_gb(n) if (n := self.gpu_memory.get(g)) else "unknown" for g in self.gpu_ids]
            gpus += f" of {sizes[0] if len(set(sizes)) == 1 else ','.join(sizes)}"
        return f"{cores}, {gpus}" + (f", labels {','.join(self.labels)}" if self.labels else "")


def in_gb(size: int) -> str:
    return f"{round(size / 1e9, 1):g}GB"


def per_gpu(gpus: float) -> int:
    """How many slots fit on one GPU, if each requests `gpus` of them."""
    return int(1 / gpus + 1e-6) if 0 < gpus < 1 else 1


def gpu_share(gpus: float) -> int:
    """How many of the `WHOLE_GPU` units a slot takes on each of its GPUs."""
    return WHOLE_GPU // per_gpu(gpus)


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
    ticket: Ticket | None = None
    """The run's ticket for the node's machine."""
    leaving_leases: frozenset[str] = frozenset()
    """The tokens of the leases whose trials are to stop, as soon as that loses no work."""


@dataclass(frozen=True)
class Hello(Call[float]):
    """A node joins the run. Answered with `node_timeout`, in seconds."""

    node: str
    offer: Offer
    worker: str
    """The address by which the scheduler knows the node's Dask worker."""
    machine: Machine | None = None


@dataclass(frozen=True)
class MachineChanged(Call[None]):
    """A node with GPUs tells what has changed about the use of them."""

    node: str
    machine: Machine
    saving_leases: frozenset[str]
    """The tokens of the node's leases whose trials save when they are asked to."""


@dataclass(frozen=True)
class Beat(Call[Instructions]):
    """A long-polling heartbeat: the master answers once it has instructions or the next is due."""

    node: str
    others_wait: bool = False
    """Whether tasks that are not the run's wait for a thread of the node's Dask worker."""


@dataclass(frozen=True)
class Goodbye(Call[None]):
    node: str
