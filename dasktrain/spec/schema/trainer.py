"""The settings of the built-in trainer: the `trainer` key of a desc."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from dasktrain.spec.plain import merge
from dasktrain.spec.schema.data import Stratify
from dasktrain.spec.schema.settings import (
    Component,
    Count,
    Positive,
    Settings,
    explain,
    refuse,
    suggest,
)

NonNegative = Annotated[float, Field(ge=0)]

EVERY_SPLIT = "all"
"""The pseudo split name for a setting that applies to every split without its own value."""

MODEL_LOSS = "model"
"""The value of `trainer.loss` for a model whose `forward` returns its own loss."""

DEFAULT_EPOCHS = 10
MOST_FUSED = 1024

WHOLE_TRIAL_KEYS = (
    *("metrics", "predict", "val_split", "weights", "stages", "device", "precision"),
    *("compile", "processes", "callbacks", "checkpoint_seconds", "fuse"),
    *("class_axis", "stratify", "scale_targets", "deterministic", "tf32", "keep_checkpoints"),
    "f1_class",
)
"""The trainer keys that apply to the entire trial, and that a training stage cannot override."""

_KEYS_ELSEWHERE = {
    **dict.fromkeys(("warmup_steps", "warmup_ratio"), "trainer.warmup"),
    "learning_rate": "trainer.optimizer.lr",
    "weight_decay": "trainer.optimizer.weight_decay",
    "num_train_epochs": "trainer.epochs",
    "gradient_accumulation_steps": "trainer.accumulate",
    "max_grad_norm": "trainer.clip_norm",
    "eval_steps": "trainer.validate_steps",
    "save_steps": "trainer.checkpoint_seconds",
    "collate_fn": "trainer.loader.collate_fn",
    "grace": "grace at the top of the file",
}
"""Key names from other trainers, mapped to ours, where fuzzy matching would suggest a wrong key."""


class Optimizer(Component):
    type: str = "adam"


class Scheduler(Component):
    monitor: str | None = None
    """The metric that is passed to the scheduler's `step`."""


class EarlyStopping(Settings):
    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    patience: Count = 5
    min_delta: NonNegative = 0.0


class Adversarial(Settings):
    eps: Positive
    steps: Count = 10
    step_size: Positive | None = None
    share: Annotated[float, Field(ge=0, le=1)] = 1.0
    random_start: bool = True
    range: list[float] | None = None

    @field_validator("range")
    @classmethod
    def _low_and_high(cls, ends: list[float] | None) -> list[float] | None:
        if ends is not None and (len(ends) != 2 or ends[0] >= ends[1]):
            raise refuse(f"must be [low, high] with low below high, not {ends}")
        return ends


class Compile(Settings):
    backend: str = "inductor"
    mode: Literal["reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] | None = None
    dynamic: bool = False
    fullgraph: bool = False


class Loader(Settings):
    """Arguments for a split's `DataLoader`. `None` means the shared or default value."""

    batch_size: Count | None = None
    shuffle: bool | None = None
    drop_last: bool | None = None
    sampler: Component | None = None
    collate_fn: Component | None = None
    num_workers: Annotated[int, Field(ge=0)] | None = None
    worker_init_fn: Component | None = None
    prefetch_factor: Count | None = None
    persistent_workers: bool | None = None
    timeout: NonNegative | None = None
    pin_memory: bool | None = None


_ORDER_KEYS = ("shuffle", "drop_last", "sampler")
_WORKER_KEYS = ("worker_init_fn", "prefetch_factor", "persistent_workers", "timeout")


def _component_by_split(value: Any) -> Any:
    if isinstance(value, str) or (isinstance(value, Mapping) and "type" in value):
        return {EVERY_SPLIT: value}
    return value


def _loader_by_split(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    splits = {key: entry for key, entry in value.items() if key not in Loader.model_fields}
    for key, entry in splits.items():
        if entry is not None and not isinstance(entry, Mapping):
            raise refuse(f"unknown key; {suggest(key, Loader.model_fields)}", key)
    if shared := {key: entry for key, entry in value.items() if key not in splits}:
        splits[EVERY_SPLIT] = {**(splits.get(EVERY_SPLIT) or {}), **shared}
    return splits


Transforms = Annotated[dict[str, Component], BeforeValidator(_component_by_split)]


class Trainer(Settings):
    """The built-in trainer's settings, all optional. docs/reference/trainer.md describes each."""

    epochs: Count | None = DEFAULT_EPOCHS
    """The number of epochs, or `None` if only `max_steps` ends the training."""
    max_steps: Count | None = None
    batch_size: Count = 32
    optimizer: Optimizer = Field(default_factory=Optimizer)
    loss: Component | None = None
    scheduler: Scheduler | None = None
    scheduler_interval: Literal["epoch", "batch"] | None = None
    warmup: NonNegative | None = None
    no_decay: bool | list[str] = False
    accumulate: Count = 1
    clip_norm: Positive | None = None
    clip_value: Positive | None = None
    metrics: dict[str, Component] | None = None
    f1_class: Literal["rarer", "second"] = "second"
    predict: Component | None = None
    class_axis: Literal[1, -1] | None = None
    scale_targets: bool = False
    val_split: Annotated[float, Field(gt=0, lt=1)] | None = None
    stratify: Stratify = False
    loader: dict[str, Loader] = Field(default_factory=dict)
    transform: Transforms = Field(default_factory=dict)
    target_transform: Transforms = Field(default_factory=dict)
    early_stopping: EarlyStopping | None = None
    weights: Literal["best", "last"] = "best"
    adversarial: Adversarial | None = None
    stages: Annotated[list[dict[str, Any]], Field(min_length=1)] | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    deterministic: bool = False
    tf32: bool = False
    compile: Compile | None = None
    processes: Count | None = None
    callbacks: dict[str, Component] = Field(default_factory=dict)
    validate_every: Count = 1
    validate_steps: Count | None = None
    log_every: Count | None = None
    checkpoint_seconds: NonNegative = 30.0
    keep_checkpoints: bool = True
    fuse: Annotated[int, Field(ge=1, le=MOST_FUSED)] = 1

    @property
    def counts_steps(self) -> bool:
        return bool(self.max_steps or self.validate_steps)

    @property
    def has_model_loss(self) -> bool:
        return self.loss is not None and self.loss.type == MODEL_LOSS

    def by_stage(self) -> list[Trainer]:
        """The full settings of each stage. A trainer without `stages` is its own single stage."""
        return [self._stage_settings(changes) for changes in self.stages] if self.stages else [self]

    def with_batch_size(self, size: int) -> Trainer:
        """A copy of the trainer settings in which every split uses the batch size `size`."""
        loader = {
            k: each.model_copy(update={"batch_size": None}) for k, each in self.loader.items()
        }
        return self.model_copy(update={"batch_size": size, "loader": loader})

    def batch_size_of(self, split: str) -> int:
        return self.loader_of(split).batch_size or self.batch_size

    def loader_of(self, split: str) -> Loader:
        """The `DataLoader` arguments for `split`. Its own settings override the shared ones.

        Only `train` inherits `shuffle`, `drop_last` and `sampler`.
        """
        shared = dict(self.loader.get(EVERY_SPLIT) or ())
        if split != "train":
            shared.update(dict.fromkeys(_ORDER_KEYS))
        own = {key: value for key, value in self.loader.get(split) or () if value is not None}
        return Loader.model_construct(**{**shared, **own})

    def attack(self) -> Adversarial | None:
        """The adversarial attack for evaluation: `trainer.adversarial`, or the last stage's."""
        attacks = [stage.adversarial for stage in (*self.by_stage(), self) if stage.adversarial]
        return attacks[-1] if attacks else None

    def _stage_settings(self, changes: Mapping[str, Any]) -> Trainer:
        shared = self.model_dump(exclude={"stages", "epochs"}, exclude_defaults=True)
        shared |= {"epochs": self.epochs} if self.epochs else {}
        shared["optimizer"] = self.optimizer.model_dump()
        changes = dict(changes)
        for key in changes.keys() & {"loader", "transform", "target_transform"}:
            by_split = _loader_by_split if key == "loader" else _component_by_split
            changes[key] = by_split(changes[key])
        if changes.get("scheduler", ...) is None:
            shared.pop("scheduler_interval", None)
        return Trainer.model_validate(merge(shared, changes))

    @model_validator(mode="before")
    @classmethod
    def _max_steps_lifts_the_default_epochs(cls, value: Any) -> Any:
        if not isinstance(value, Mapping) or value.get("epochs") is not None:
            return value
        stages = value.get("stages")
        stages = list(stages.values()) if isinstance(stages, Mapping) else stages
        parts = [value, *(stages if isinstance(stages, list) else ())]
        if any(isinstance(each, Mapping) and each.get("max_steps") for each in parts):
            return {**value, "epochs": None}
        if "epochs" in value:
            raise refuse("must be a whole number, unless max_steps ends the training", "epochs")
        return value

    @model_validator(mode="before")
    @classmethod
    def _keys_of_other_trainers(cls, value: Any) -> Any:
        for key in value if isinstance(value, Mapping) else ():
            if key in _KEYS_ELSEWHERE:
                raise refuse(f"unknown key; use {_KEYS_ELSEWHERE[key]}", key)
        return value

    @field_validator("warmup")
    @classmethod
    def _share_or_steps(cls, value: float | None) -> float | None:
        if value is not None and value >= 1 and value % 1:
            raise refuse(f"must be a whole number of steps, or a share below 1, not {value}")
        if value == 1:
            raise refuse("of one step has no effect; give more steps, or a share below 1")
        return value

    @field_validator("no_decay", mode="before")
    @classmethod
    def _switch_or_patterns(cls, value: Any) -> Any:
        patterns = [value] if isinstance(value, str) else value
        are_patterns = isinstance(patterns, list) and all(isinstance(x, str) for x in patterns)
        if not (isinstance(value, bool) or (are_patterns and all(patterns))):
            raise refuse(f"must be true, or a list of patterns of names, not {value!r}")
        return patterns

    @field_validator("metrics", "callbacks", mode="before")
    @classmethod
    def _keyed_by_name(cls, value: Any) -> Any:
        if isinstance(value, str) or (isinstance(value, Mapping) and "type" in value):
            value = [value]
        if not isinstance(value, list):
            return value
        named = {}
        for index, entry in enumerate(value):
            kind = entry.get("type") if isinstance(entry, Mapping) else entry
            if not isinstance(kind, str):
                raise refuse("must be a name, or {type: NAME, ...arguments}", index)
            name = kind.partition("@")[0].rpartition(":")[2].rpartition(".")[2]
            if name in named:
                raise refuse(f'"{name}" comes twice; name each, as in {{a: ..., b: ...}}', index)
            named[name] = entry
        return named

    @field_validator("metrics")
    @classmethod
    def _loss_is_reserved(cls, value: dict[str, Component] | None) -> dict[str, Component] | None:
        if value and "loss" in value:
            raise refuse('"loss" is always reported; remove it, or choose another name', "loss")
        return value

    @field_validator("loader", mode="before")
    @classmethod
    def _arguments_by_split(cls, value: Any) -> Any:
        return _loader_by_split(value)

    @field_validator("compile", mode="before")
    @classmethod
    def _on_or_off(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value

    @field_validator("stages", mode="before")
    @classmethod
    def _stages_as_list(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        by_number = {str(key): stage for key, stage in value.items()}
        if set(by_number) != {str(number) for number in range(len(value))}:
            raise refuse("must be a list, or a mapping whose keys count from 0 without a gap")
        return [by_number[str(number)] for number in range(len(value))]

    @model_validator(mode="after")
    def _each_key_has_an_effect(self) -> Self:
        if self.tf32 and self.device == "cpu":
            raise refuse("has no effect with device: cpu", "tf32")
        if self.stages:
            self._check_stages(self.stages)
            return self
        if self.scheduler_interval and not self.scheduler:
            raise refuse("has no effect without a scheduler", "scheduler_interval")
        if self.scheduler and self.scheduler.monitor and self.scheduler_interval == "batch":
            raise refuse("must be epoch for a scheduler with a monitor", "scheduler_interval")
        if self.processes and self.processes > self.batch_size:
            raise refuse(f"is more than the {self.batch_size} rows of a batch", "processes")
        if self.has_model_loss and self.loss and self.loss.arguments:
            raise refuse("model takes no arguments; give them to the model", "loss")
        if self.has_model_loss and self.scale_targets:
            raise refuse("has no effect with loss: model", "scale_targets")
        self._check_steps()
        for split in self.loader:
            self._check_loader(split)
        return self

    def _check_steps(self) -> None:
        if self.validate_steps and self.validate_every > 1:
            raise refuse("has no effect with validate_steps; set only one", "validate_every")
        if self.max_steps and (self.validate_steps or 0) > self.max_steps:
            raise refuse(f"would never come in {self.max_steps} steps", "validate_steps")
        if self.max_steps and (self.warmup or 0) >= self.max_steps > 1:
            raise refuse(f"would last for all {self.max_steps} steps", "warmup")

    def _check_stages(self, stages: list[dict[str, Any]]) -> None:
        for number, changes in enumerate(stages):
            for key in changes:
                if key in WHOLE_TRIAL_KEYS:
                    raise refuse("applies to all stages; set it on trainer", "stages", number, key)
            try:
                self._stage_settings(changes)
            except ValidationError as error:
                path, problem = next(explain(error, changes))
                raise refuse(problem, "stages", number, *path) from None

    def _check_loader(self, split: str) -> None:
        own, merged = self.loader[split], self.loader_of(split)
        place = ("loader",) if split == EVERY_SPLIT else ("loader", split)
        if split in ("train", EVERY_SPLIT):
            if own.batch_size:
                raise refuse("use trainer.batch_size for training", *place, "batch_size")
            order = self.loader_of("train")
            if order.sampler and order.shuffle:
                raise refuse("has no effect with a sampler", *place, "shuffle")
        else:
            for key in _ORDER_KEYS:
                if getattr(own, key):
                    raise refuse("is only for train: evaluation counts every row once", *place, key)
        affected_loaders = self.loader.values() if split == EVERY_SPLIT else [merged]
        for key in _WORKER_KEYS:
            if getattr(own, key) and not any(each.num_workers for each in affected_loaders):
                raise refuse("has no effect without num_workers", *place, key)
