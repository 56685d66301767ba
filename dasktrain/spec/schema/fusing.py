"""The conditions under which `trainer.fuse` can train several trials as one batched model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from dasktrain.spec.plain import digest
from dasktrain.spec.schema.settings import Problems
from dasktrain.spec.schema.space import Domain
from dasktrain.spec.schema.trainer import Trainer

_PER_TRIAL_KEYS = {
    *("epochs", "scheduler", "scheduler_interval", "warmup", "early_stopping", "weights"),
    *("validate_every", "log_every", "checkpoint_seconds", "keep_checkpoints"),
}
"""The trainer keys that may differ between the trials of one fused group."""
_CLIPS = ("clip_norm", "clip_value")
_OPTIMIZER_NUMBERS = ("lr", "betas", "eps", "weight_decay", "momentum", "dampening")
_ADVICE = "remove it, or set trainer.fuse to 1"

_UNFUSABLE = {
    "stages": "each stage would need a batched model of its own",
    "max_steps": "fused trials synchronize only between epochs",
    "validate_steps": "fused trials synchronize only between epochs",
    "callbacks": "they could change one trial's model during the shared training step",
    "adversarial": "an attack runs its own forward and backward passes",
    "compile": "the batched model is not made by torch.compile",
}


def group_of(desc: Mapping[str, Any], trainer: Trainer) -> str:
    """A hash of the settings that trials must share in order to be fused together."""
    shared = trainer.model_dump(mode="json", exclude=_PER_TRIAL_KEYS)
    shared |= {key: bool(shared[key]) for key in _CLIPS}
    for name in _OPTIMIZER_NUMBERS:
        shared["optimizer"].pop(name, None)
    return digest({**desc, "seed": None, "fold": None, "trainer": shared})


def shapes_the_group(key: str) -> bool:
    """Whether two trials that differ in the dotted setting `key` must be in different groups."""
    own = [*_PER_TRIAL_KEYS, *_CLIPS, *(f"optimizer.{name}" for name in _OPTIMIZER_NUMBERS)]
    return key != "seed" and not f"{key}.".startswith(tuple(f"trainer.{each}." for each in own))


def setting_problems(trainer: Trainer) -> Iterator[tuple[str, str]]:
    """The (dotted key, message) of each trainer setting that conflicts with `trainer.fuse`."""
    if trainer.fuse == 1:
        return
    causes = {key: cause for key, cause in _UNFUSABLE.items() if getattr(trainer, key)}
    if trainer.accumulate > 1:
        causes["accumulate"] = "a fused step takes one batch, which can be larger instead"
    if (trainer.processes or 1) > 1:
        causes["processes"] = "fused trials share one process"
    if trainer.precision == "fp16":
        causes["precision"] = "fp16 needs a scaler for each trial, unlike bf16"
    if any(loader.num_workers for loader in trainer.loader.values()):
        causes["loader"] = "with num_workers, each trial would start processes of its own"
    weights = trainer.loss.arguments.get("weight") if trainer.loss else None
    if isinstance(weights, list) and 0 in weights:
        causes["loss.weight"] = "with a weight of 0, the loss has to look at each batch's classes"
    for key, cause in causes.items():
        yield f"trainer.{key}", f"cannot be fused: {cause}; {_ADVICE}"


def groups_in_space(domains: Mapping[str, Domain]) -> int:
    """An upper bound on the number of fused groups that a search over `domains` can need."""
    shaping = (domain for key, domain in domains.items() if shapes_the_group(key))
    return math.prod(1 if each.is_continuous else len(each.values) for each in shaping)


def step_problems(step: Any) -> Problems:
    """The keys of a pipeline `Step` that need a process per trial, and so rule out fusing."""
    resources = step.resources
    alone = f"cannot be fused, since fused trials share one process on one device; {_ADVICE}"
    if step.timeout:
        yield ("timeout",), alone
    if resources.fresh_process:
        yield ("resources", "fresh_process"), alone
    if resources.nodes > 1:
        yield ("resources", "nodes"), alone
    if resources.gpus != "auto" and resources.gpus > 1:
        yield ("resources", "gpus"), alone
    for position, unit in enumerate(step.units or ()):
        if unit.lane is not None:
            yield ("units", position, "lane"), f"cannot be fused: a lane runs serially; {_ADVICE}"
    for key, domain in step.space.items():
        if domain.is_continuous and shapes_the_group(key):
            problem = "must be equal in trials that are fused, and no two would be"
            advice = "give a choice of few values, or set trainer.fuse to 1"
            yield ("space", key), f"{problem}; {advice}"
