"""The model as training calls it: through DistributedDataParallel, and compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dasktrain.data.nested import map_tensors
from dasktrain.training.forward import Forward
from dasktrain.training.setup import Setup


def wrap_model(setup: Setup) -> tuple[Forward, DistributedDataParallel | None]:
    trainer = setup.job.trainer
    wrapper: Any = setup.model
    ddp = None
    if setup.replica.processes > 1:
        # DDP only synchronises the parameters that are trainable when it is built. A callback
        # may unfreeze others later, so those are unfrozen while DDP is built.
        floats = (each for each in setup.model.parameters() if each.is_floating_point())
        frozen = [each for each in floats if trainer.callbacks and not each.requires_grad]
        for each in frozen:
            each.requires_grad_(True)
        # find_unused_parameters also stops DDP from rebuilding its gradient buckets after the
        # first step, which would change the order of summation after a resume.
        wrapper = ddp = DistributedDataParallel(wrapper, find_unused_parameters=True)
        for each in frozen:
            each.requires_grad_(False)
    if trainer.compile:
        # Otherwise the runner's earlier trials would use up torch's recompilation limit.
        torch.compiler.reset()
        wrapper = torch.compile(wrapper, **trainer.compile.model_dump())
        if trainer.compile.mode:
            wrapper = _with_cloned_outputs(wrapper)
    device, batch_axis = setup.replica.device, setup.forward.batch_axis
    return Forward(setup.model, trainer.precision, device, batch_axis, wrapper), ddp


def share_buffers(model: nn.Module) -> None:
    """Give every process the buffers of rank 0."""
    for buffer in model.buffers():
        dense = buffer.contiguous()  # NCCL sends nothing else
        torch.distributed.broadcast(dense, src=0)
        if dense is not buffer and not torch.equal(dense, buffer):
            buffer.copy_(dense)


def _with_cloned_outputs(model: Callable[..., Any]) -> Callable[..., Any]:
    """Clone `model`'s outputs: a CUDA graph overwrites them while the metrics still hold them."""
    return lambda *args, **kwargs: map_tensors(torch.clone, model(*args, **kwargs))
