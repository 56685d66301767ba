"""The `queues` of a pipeline."""

from __future__ import annotations

from typing import Literal

from dasktrain.spec.settings import Settings


class Queues(Settings):
    system: Literal["slurm", "sge"]
