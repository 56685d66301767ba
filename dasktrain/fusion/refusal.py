"""Refusing to fuse: before the run starts, or once a trial's model turns out to be unfit."""

from __future__ import annotations

import importlib

import torch

from dasktrain.errors import SettingError, TrialError
from dasktrain.spec.schema.trainer import Trainer
from dasktrain.training.optim.optimizers import OPTIMIZERS


def check_group(trainer: Trainer) -> None:
    """Raise `SettingError` if the optimizer, or this version of torch, does not allow fusing."""
    fusable = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
    if OPTIMIZERS.find("trainer.optimizer", trainer.optimizer.type) not in fusable:
        problem = "cannot be fused; use adam, adamw or sgd, or set trainer.fuse to 1"
        raise SettingError("trainer.optimizer", f'"{trainer.optimizer.type}" {problem}')
    try:
        importlib.import_module("dasktrain.fusion.torch_internals")
    except (ImportError, AttributeError) as error:
        problem = f"needs a private name that torch {torch.__version__} lacks ({error})"
        raise SettingError("trainer.fuse", f"{problem}; set it to 1, or change torch") from None


def unfusable(cause: str) -> TrialError:
    return TrialError(f"trainer.fuse: {cause}. Change that, or set trainer.fuse to 1")
