"""A trial's device, the number of processes that train it, and torch's backend flags."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed

from dasktrain.errors import TrialError
from dasktrain.spec.schema.trainer import Trainer
from dasktrain.training.job import Job

_T = TypeVar("_T")
_CUBLAS_VARIABLE = "CUBLAS_WORKSPACE_CONFIG"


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

    def share_buffers(self, model: torch.nn.Module) -> None:
        """Give every process the buffers of rank 0. All processes must call it."""
        for buffer in model.buffers() if self.processes > 1 else ():
            dense = buffer.contiguous()  # NCCL sends nothing else
            torch.distributed.broadcast(dense, src=0)
            if dense is not buffer and not torch.equal(dense, buffer):
                buffer.copy_(dense)


def check_device(gpus: int) -> None:
    """Raise `TrialError` if GPUs are needed but torch has no CUDA. CUDA is not initialised."""
    if gpus and not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise TrialError(
            f"{_given(gpus)}, but torch {torch.__version__} was built without CUDA; "
            "install a CUDA build, or set resources.gpus to 0"
        )


def _given(gpus: int) -> str:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES", "unset")
    return f"the trial was given {gpus} GPU(s) (CUDA_VISIBLE_DEVICES={mask})"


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


def set_up_replica(job: Job, rank: int = 0, processes: int = 1, gpu: int = 0) -> Replica:
    """Select this process's device. A broken GPU is an error; there is no fallback to the CPU."""
    if not uses_cuda(job):
        return Replica(torch.device("cpu"), rank, processes)
    check_device(job.gpus)
    try:
        torch.ones(1, device=f"cuda:{gpu}").add_(1).item()
    except RuntimeError as error:
        raise TrialError(f"{_given(job.gpus)}, but torch cannot use them: {error}") from None
    torch.cuda.set_device(gpu)
    return Replica(torch.device("cuda", gpu), rank, processes)


@contextlib.contextmanager
def switched(trainer: Trainer) -> Iterator[None]:
    """Set torch's process-wide flags for one trial. Enter before the trial first uses CUDA."""
    backends = torch.backends
    with contextlib.ExitStack() as undo:

        def switch(owner: Any, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if trainer.deterministic:
            if _CUBLAS_VARIABLE not in os.environ:
                os.environ[_CUBLAS_VARIABLE] = ":4096:8"
                undo.callback(os.environ.pop, _CUBLAS_VARIABLE, None)
            undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
            torch.set_deterministic_debug_mode("error")
            switch(backends.cudnn, "deterministic", True)
            switch(backends.cudnn, "benchmark", False)
        matmul = backends.cuda.matmul
        if trainer.tf32 and matmul.fp32_precision != "tf32":
            # Set `allow_tf32`, which also sets the newer `fp32_precision`: code that reads the
            # older flag fails if the two disagree.
            undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            undo.callback(setattr, matmul, "allow_tf32", False)
            matmul.allow_tf32 = True
        yield
