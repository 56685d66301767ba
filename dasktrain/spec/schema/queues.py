"""The `queues` key: the Slurm or Grid Engine jobs that the master may submit for workers."""

from __future__ import annotations

import math
import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from dasktrain.spec.schema.node_traits import GpuMemory, Label
from dasktrain.spec.schema.settings import Count, Settings, Text, must_be, refuse

_SHARE_TOLERANCE = 0.011  # so that thirds can be written as 0.33


def _matching(pattern: str, wanted: str) -> BeforeValidator:
    return must_be(wanted, lambda v: isinstance(v, str) and re.fullmatch(pattern, v, re.ASCII))


Name = Annotated[str, _matching(r"[\w*][\w.,:@*+-]*", "a name, with no spaces or quotes")]
Variable = Annotated[str, _matching(r"[A-Za-z_]\w*", "the name of an environment variable")]
GpuUuid = Annotated[str, Field(pattern=r"^(GPU|MIG)-[\w/-]+$")]
Memory = Annotated[
    str, _matching(r"(?=[0.]*[1-9])\d+(\.\d+)? ?[MGT](i?B)?", "a size such as 500MB or 32GB")
]
Walltime = Annotated[
    str,
    _matching(r"(?=.*[1-9])\d+:[0-5]\d:[0-5]\d", 'hours, minutes and seconds, such as "04:00:00"'),
]
Directive = Annotated[
    str, _matching(r"-[^\r\n]+", "one line of options with no #SBATCH or #$, such as -A physics")
]


class JobSettings(Settings):
    """The settings that can be given once for all partitions, or on a single partition."""

    walltime: Walltime | None = None
    directives: list[Directive] = []
    setup: list[Text] = []
    gpu_resource: Name = "gpu"
    gpu_variable: Variable | None = None
    gpu_names: dict[Name, Annotated[int, Field(ge=0)] | GpuUuid] = {}
    parallel_environment: Name | None = None


class Partition(JobSettings):
    name: Name
    cpus: Count | None = None
    gpus: Annotated[int, Field(ge=0)] = 0
    gpu_memory: GpuMemory | None = None
    labels: list[Label] = []
    memory: Memory | None = None
    share: Annotated[float, Field(gt=0, le=1)] | None = None

    @property
    def cores(self) -> int:
        return self.cpus or self.gpus or 1

    @property
    def seconds(self) -> float:
        """The partition's wall time in seconds, or infinity if none is given."""
        if self.walltime is None:
            return math.inf
        hours, minutes, seconds = map(int, self.walltime.split(":"))
        return 3600 * hours + 60 * minutes + seconds


class Queues(JobSettings):
    system: Literal["slurm", "sge"]
    """The batch system, which is also the name of its module in `dasktrain.nodes.queues`."""
    jobs: Count = 1
    wait: Annotated[float, Field(ge=1)] = 600.0
    partitions: Annotated[list[Partition], Field(min_length=1)]

    @model_validator(mode="after")
    def _partitions_fit_together(self) -> Self:
        names = [partition.name for partition in self.partitions]
        shares = [partition.share for partition in self.partitions if partition.share]
        for position, partition in enumerate(self.partitions):
            if partition.name in names[:position]:
                raise refuse("is listed twice; keep one", "partitions", position, "name")
            if shares and partition.share is None:
                raise refuse("has no share; give one to all or to none", "partitions", position)
        if shares and not math.isclose(sum(shares), 1, abs_tol=_SHARE_TOLERANCE):
            raise refuse(f"the shares add up to {sum(shares):g}; make that 1", "partitions")
        return self

    def resolved(self) -> dict[str, Partition]:
        """Each partition by name, with the common settings filled in.

        A partition's `directives` and `setup` lines follow the common ones. Its other settings
        override the common ones.
        """
        common = {key: getattr(self, key) for key in JobSettings.model_fields}
        return {
            partition.name: Partition(
                **common
                | partition.model_dump(exclude_unset=True, exclude_none=True)
                | {key: common[key] + getattr(partition, key) for key in ("directives", "setup")}
            )
            for partition in self.partitions
        }
