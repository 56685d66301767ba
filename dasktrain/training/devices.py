"""Choosing and checking a trial's device, and counting the processes that train it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed

from dasktrain.errors import TrialError
from dasktrain.training.job import Job

_T = TypeVar("_T")


@dataclass(frozen=True)
class Replica:
    """One of a trial's training processes: its device, its rank, and how many there are in all."""

    device: torch.device
    rank: int = 0
    processes: int = 1

    def gather(self, value: _T) -> list[_T]:
        """Each process's `value`, by rank. All processes must call it."""
        values = [value] * self.processes
        if self.processes > 1:
            torch.distributed.all_gather_object(values, value)
        return values


def check_device(gpus: int) -> None:
    """Raise `TrialError` with the cause unless torch can compute on the `gpus` visible cards."""
    if gpus:
        _check_cards(gpus, range(gpus))


def _check_cards(gpus: int, indices: Iterable[int]) -> None:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES", "unset")
    prefix = f"the trial was given {gpus} GPU(s) (CUDA_VISIBLE_DEVICES={mask}), but"
    alternative = "or set resources.gpus to 0"
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise TrialError(
            f"{prefix} torch {torch.__version__} was built without CUDA; "
            f"install a CUDA build, {alternative}"
        )
    try:
        for index in indices:
            # Run a kernel: torch reports a card as available even if this build has no kernels for
            # it, and fails only on first use.
            torch.ones(1, device=f"cuda:{index}").add_(1).item()
    except RuntimeError as error:
        raise TrialError(
            f"{prefix} torch cannot use them: {error}; check the driver, {alternative}"
        ) from None


def uses_cuda(job: Job) -> bool:
    if job.trainer.device == "cuda" and not job.gpus:
        raise TrialError("trainer.device is cuda, but the trial has no GPU; set resources.gpus")
    return bool(job.gpus) and job.trainer.device != "cpu"


def count_processes(job: Job) -> int:
    if not uses_cuda(job):
        return job.trainer.processes or 1
    if job.trainer.processes not in (None, 1, job.gpus):
        raise TrialError(
            f"trainer.processes is {job.trainer.processes}, but the trial has {job.gpus} GPU(s); "
            "remove it to get a process for each GPU"
        )
    return job.trainer.processes or job.gpus


def set_up_replica(job: Job, rank: int = 0, processes: int = 1, card: int = 0) -> Replica:
    """Select this process's device. A broken GPU is an error; there is no fallback to the CPU."""
    if not uses_cuda(job):
        return Replica(torch.device("cpu"), rank, processes)
    _check_cards(job.gpus, [card])
    torch.cuda.set_device(card)
    return Replica(torch.device("cuda", card), rank, processes)
