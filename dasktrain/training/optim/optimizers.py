"""Building optimizers and learning rate schedulers, and checking their settings."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn, optim
from torch.optim import lr_scheduler

from dasktrain.errors import SettingError
from dasktrain.spec.schema.settings import Component
from dasktrain.spec.schema.trainer import Trainer
from dasktrain.training.components import (
    TORCH_REFUSES,
    Registry,
    blaming,
    check_arguments,
    is_required,
    parameters_of,
    with_functions,
)
from dasktrain.training.optim.quick_adam import WITH_KERNELS, kernel_options


def _subclasses(module: Any, base: type) -> dict[str, type]:
    return {
        name: cls
        for name, cls in vars(module).items()
        if inspect.isclass(cls) and issubclass(cls, base) and cls is not base and name[0] != "_"
    }


OPTIMIZERS = Registry(_subclasses(optim, optim.Optimizer))
SCHEDULERS = Registry(
    _subclasses(lr_scheduler, lr_scheduler.LRScheduler),
    "LR",
    cosine="CosineAnnealingLR",
    plateau="ReduceLROnPlateau",
    chained="ChainedScheduler",
)
_LENGTH_ARGUMENTS: dict[type, str] = {
    lr_scheduler.CosineAnnealingLR: "T_max",
    lr_scheduler.OneCycleLR: "total_steps",
    lr_scheduler.PolynomialLR: "total_iters",
}
"""For each scheduler that must know its total number of steps, the argument that takes it."""
_RATE_ARGUMENTS: dict[type, str] = {
    lr_scheduler.OneCycleLR: "max_lr",
    lr_scheduler.CyclicLR: "base_lr",
}
"""For each scheduler that overwrites the optimizer's learning rate, the argument it uses.

These schedulers step after each batch by default.
"""
_SCHEDULER_KEY = "trainer.scheduler"
_NO_DECAY_KEY = "trainer.no_decay"
_BAD_ARGUMENTS = (TypeError, ValueError, RuntimeError, IndexError, KeyError)
_NORM = re.compile("Norm(?!al)")


def build_optimizer(
    settings: Component,
    model: nn.Module,
    parameters: list[nn.Parameter],
    no_decay: bool | list[str] = False,
) -> optim.Optimizer:
    make = OPTIMIZERS.find("trainer.optimizer", settings.type)
    arguments = settings.arguments
    if isinstance(arguments.get("betas"), list):
        arguments["betas"] = tuple(float(beta) for beta in arguments["betas"])
    arguments |= kernel_options(make, arguments, model, parameters)
    if not no_decay:
        optimizer: optim.Optimizer = make(model if _takes_model(make) else parameters, **arguments)
        return optimizer
    exempt = _exempt_from_decay(model, no_decay)
    groups: list[dict[str, Any]] = [
        {"params": [each for each in parameters if each not in exempt]},
        {"params": [each for each in parameters if each in exempt], "weight_decay": 0.0},
    ]
    if not groups[0]["params"]:
        raise SettingError(_NO_DECAY_KEY, "covers every parameter; set weight_decay to 0 instead")
    grouped: optim.Optimizer = make(groups, **arguments)
    _check_decays(grouped)
    return grouped


def _takes_model(make: Any) -> bool:
    return make not in WITH_KERNELS and next(iter(parameters_of(make) or ()), None) == "model"


def _exempt_from_decay(model: nn.Module, no_decay: bool | list[str]) -> set[nn.Parameter]:
    named = dict(model.named_parameters(remove_duplicate=False))
    if isinstance(no_decay, bool):
        # Match norm layers by class name, since libraries define their own, such as LlamaRMSNorm.
        norms = (each for each in model.modules() if _NORM.search(type(each).__name__))
        exempt = {each for norm in norms for each in norm.parameters(recurse=False)}
        exempt |= {each for name, each in named.items() if "bias" in name.rpartition(".")[2]}
        if not exempt:
            raise SettingError(_NO_DECAY_KEY, "has no effect: the model has no bias and no norm")
        return exempt
    exempt = set()
    for pattern in no_decay:
        matches = [name for name in named if pattern in name or fnmatchcase(name, pattern)]
        if not matches:
            examples = ", ".join(list(named)[:4])
            problem = f'"{pattern}" matches no parameter; they have names such as {examples}'
            raise SettingError(_NO_DECAY_KEY, problem)
        exempt.update(named[name] for name in matches)
    return exempt


def _check_decays(optimizer: optim.Optimizer) -> None:
    if not optimizer.param_groups[0].get("weight_decay"):
        problem = "has no effect without weight decay; set trainer.optimizer.weight_decay"
        raise SettingError(_NO_DECAY_KEY, problem)


def needs_closure(optimizer: optim.Optimizer) -> bool:
    closure = (parameters_of(optimizer.step) or {}).get("closure")
    return closure is not None and is_required(closure)


def load_optimizer(optimizer: optim.Optimizer, saved: dict[str, Any]) -> None:
    """Load the optimizer's state, keeping each tensor's saved dtype.

    `load_state_dict` alone casts to the parameter's dtype, which rounds float32 counters.
    """
    optimizer.load_state_dict(saved)
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    for index, state in saved["state"].items():
        loaded = optimizer.state[parameters[index]] if isinstance(index, int) else {}
        for name, value in loaded.items():
            if isinstance(value, torch.Tensor) and value.dtype != state[name].dtype:
                loaded[name] = state[name].to(value.device)


def scheduler_interval(trainer: Trainer) -> str | None:
    """When the scheduler steps: each `batch`, each `epoch`, or on each validated `metric`."""
    if not trainer.scheduler:
        return None
    make = SCHEDULERS.find(_SCHEDULER_KEY, trainer.scheduler.type)
    if _is_plateau(make) or trainer.scheduler.monitor:
        return "metric"
    is_by_steps = trainer.counts_steps or trainer.warmup
    is_by_batch = (
        make in _RATE_ARGUMENTS
        or trainer.epochs is None
        or (is_by_steps and _is_given_its_length(make, trainer.scheduler.arguments))
    )
    return trainer.scheduler_interval or ("batch" if is_by_batch else "epoch")


def _is_given_its_length(make: Any, arguments: Mapping[str, Any]) -> bool:
    return make in _LENGTH_ARGUMENTS and not {_LENGTH_ARGUMENTS[make], "epochs"} & set(arguments)


def build_scheduler(
    settings: Component,
    optimizer: optim.Optimizer,
    total_steps: Callable[[], int],
    mode: str | None,
    key: str = _SCHEDULER_KEY,
) -> Any:
    """Build a scheduler for `optimizer`.

    `total_steps()` is how many times it will be stepped. `mode` is `min` or `max`, for a scheduler
    that monitors a metric.
    """
    make = SCHEDULERS.find(key, settings.type)
    arguments = with_functions(key, settings.arguments)
    if _is_given_its_length(make, arguments):
        arguments[_LENGTH_ARGUMENTS[make]] = total_steps()
    if make in _RATE_ARGUMENTS:
        arguments.setdefault(_RATE_ARGUMENTS[make], [g["lr"] for g in optimizer.param_groups])
    if _is_plateau(make) and mode:
        arguments.setdefault("mode", mode)
    if make in (lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler):
        starts = [0, *arguments.get("milestones", ())]

        def steps_of_child(index: int) -> Callable[[], int]:
            if index + 1 < len(starts):
                return lambda: int(starts[index + 1] - starts[index])
            return lambda: int(total_steps() - starts[-1])

        arguments["schedulers"] = [
            build_scheduler(
                part, optimizer, steps_of_child(index), mode, f"{key}.schedulers.{index}"
            )
            for index, part in enumerate(_child_schedulers(key, arguments))
        ]
        check_arguments(key, make, {**arguments, "optimizer": optimizer})
        return make(optimizer=optimizer, **arguments)
    check_arguments(key, make, arguments, positional=1)
    return make(optimizer, **arguments)


def check_warm_up(trainer: Trainer, *, starts_at_zero: bool) -> None:
    """Refuse a scheduler that is stepped by epoch, but was evidently written for batches."""
    assert trainer.scheduler is not None
    epochs = trainer.epochs or math.inf
    too_long = [
        name
        for name, value in trainer.scheduler.arguments.items()
        if "warm" in name and "step" in name and type(value) is int and value >= epochs
    ]
    if starts_at_zero and (trainer.epochs == 1 or not trainer.scheduler_interval):
        problem = "it starts at a rate of 0, so a whole epoch would learn nothing"
    elif too_long and not trainer.scheduler_interval:
        problem = f"its {too_long[0]} would outlast the {trainer.epochs} epochs"
    else:
        return
    raise SettingError(
        _SCHEDULER_KEY,
        f"it is stepped once an epoch, and {problem}; set trainer.scheduler_interval to batch"
        + ("" if trainer.scheduler_interval else ", or to epoch if that is meant"),
    )


def check_optimizer(trainer: Trainer) -> None:
    """Refuse wrong names and arguments. Torch's own classes are tried on a small layer."""
    key, layer = "trainer.optimizer", nn.Linear(2, 2, bias=False)
    make = OPTIMIZERS.find(key, trainer.optimizer.type)
    check_arguments(key, make, trainer.optimizer.arguments, positional=1)
    optimizer: optim.Optimizer = optim.Adam(layer.parameters())
    if trainer.no_decay and _takes_model(make):
        raise SettingError(_NO_DECAY_KEY, "has no effect on an optimizer that takes the model")
    if trainer.optimizer.is_builtin:
        _check_numbers(key, make, trainer.optimizer.arguments)
        with blaming(key, *_BAD_ARGUMENTS, prefix=TORCH_REFUSES):
            optimizer = build_optimizer(trainer.optimizer, layer, [*layer.parameters()])
        if trainer.no_decay:
            _check_decays(optimizer)
        if needs_closure(optimizer) and trainer.precision == "fp16":
            raise SettingError("trainer.precision", f"{make.__name__} cannot use fp16; use bf16")
    if not (scheduler := trainer.scheduler):
        return
    make = SCHEDULERS.find(_SCHEDULER_KEY, scheduler.type)
    if trainer.warmup and make in _RATE_ARGUMENTS:
        raise SettingError("trainer.warmup", f"{make.__name__} warms up by itself; set only one")
    is_by_steps = trainer.counts_steps or trainer.warmup
    if make is lr_scheduler.LinearLR and is_by_steps and not scheduler.arguments:
        raise SettingError(
            _SCHEDULER_KEY,
            "torch's linear raises the rate over five steps, and never lowers it; "
            "use polynomial for a linear decay to 0, or give linear its arguments",
        )
    if _is_plateau(make) and trainer.scheduler_interval == "batch":
        raise SettingError("trainer.scheduler_interval", "must be epoch: it follows a metric")
    if not scheduler.is_builtin and make.__module__ != lr_scheduler.__name__:
        check_arguments(_SCHEDULER_KEY, make, scheduler.arguments, positional=1)
        return
    if scheduler.monitor and not _is_plateau(make):
        raise SettingError(f"{_SCHEDULER_KEY}.monitor", f"has no effect on {make.__name__}")
    _check_numbers(_SCHEDULER_KEY, make, scheduler.arguments)
    rate = _RATE_ARGUMENTS.get(make, "")
    given = (scheduler.arguments.get(rate), trainer.optimizer.arguments.get("lr"))
    if None not in given and given[0] != given[1]:
        raise SettingError(
            f"{_SCHEDULER_KEY}.{rate}",
            "overwrites trainer.optimizer.lr, which would have no effect; set only one of them",
        )
    with blaming(_SCHEDULER_KEY, *_BAD_ARGUMENTS, prefix=TORCH_REFUSES):
        build_scheduler(scheduler, optimizer, lambda: 10**6, "min")


def _is_plateau(make: Any) -> bool:
    return inspect.isclass(make) and issubclass(make, lr_scheduler.ReduceLROnPlateau)


def _child_schedulers(key: str, arguments: Mapping[str, Any]) -> list[Component]:
    try:
        return [Component.model_validate(part) for part in arguments.get("schedulers") or [None]]
    except (ValidationError, TypeError):
        raise SettingError(f"{key}.schedulers", "must be a list of schedulers") from None


def _check_numbers(key: str, make: Any, arguments: Mapping[str, Any]) -> None:
    """Refuse a string or bool for a numeric argument: torch may accept it, and fail much later."""
    for name, parameter in (parameters_of(make) or {}).items():
        numeric = str(parameter.annotation).removeprefix("<class '").startswith(("int", "float"))
        if numeric and isinstance(arguments.get(name), (str, bool)):
            raise SettingError(f"{key}.{name}", f"must be a number, not {arguments[name]!r}")
