"""The keys of a pipeline, their types and their defaults."""

from __future__ import annotations

import posixpath
import re
import string
import sys
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    create_model,
    field_validator,
    model_validator,
)

from dasktrain.spec.schema.command import NotifyWords
from dasktrain.spec.schema.node_traits import GpuMemory, Label
from dasktrain.spec.schema.queues import Queues
from dasktrain.spec.schema.settings import (
    Component,
    Count,
    Positive,
    Settings,
    Text,
    must_be,
    refuse,
    suggest,
)
from dasktrain.spec.schema.space import Domain
from dasktrain.spec.schema.track import Track
from dasktrain.spec.schema.trainer_defaults import TrainerDefaults
from dasktrain.spec.work import DESC_KEYS, KINDS, WORK_KEYS

Objectives = dict[str, Literal["min", "max"]]

_SEARCH = ("space", "trials", "sampler", "pruner", "forbid", "try_first", "time_budget")
_TRAINING = ("models_folder", "repeats", "folds")
KEYS_OF_TYPE = {
    "search": {*_SEARCH, "epoch_budget", "target", "reproducible", "learn_from", *_TRAINING},
    "train": {"from", "take", "init", "units", *_TRAINING},
    "evaluate": {"from", "models_folder"},
    "ensemble": {"from"},
}
TYPED_KEYS = set().union(*KEYS_OF_TYPE.values())
SET_ASIDE = "set_aside"
"""In `learn_from`, the step's own trials that an update has set aside."""
MAX_STEPS = 1000
_DEFAULT_GRACE = 5.0
MAX_SPACE_KEYS = 500
EXPORT_FIELDS = ("step", "number", "unit", "repeat", "id", "hash")
_SET_FOR_EACH_TRIAL = re.compile(
    r"(CUDA|HIP|ROCR)_VISIBLE_DEVICES|(LOCAL_|NODE_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE"
    r"|MASTER_(ADDR|PORT)"
)


def _folder_name(name: str) -> str:
    if name.lower() in ("_steps_", "reports.json"):
        raise ValueError(f'"{name}" is used by the run folder itself; choose another name')
    if not name.isprintable() or name != name.strip() or len(name.encode()) > 100:
        raise ValueError("names a folder: use up to 100 printable letters, with no outer spaces")
    if not name.isascii() and sys.getfilesystemencoding() == "ascii":
        raise ValueError("names a folder, and this locale has only ASCII; set LC_ALL=C.UTF-8")
    if name.startswith(".") or "/" in name or "\\" in name:
        raise ValueError(f'"{name}" names a folder, so it cannot start with "." or hold a slash')
    return name


def _project_folder(path: str) -> str:
    name = posixpath.normpath(path)
    if name.partition("/")[0] in ("", ".", "..", "~") or any(mark in name for mark in "*?\0\n"):
        raise ValueError(f'must name one folder within the project, such as data, not "{path}"')
    return name


FolderName = Annotated[Text, AfterValidator(_folder_name)]


class Resources(Settings):
    cpus: Count = 1
    gpus: float | Literal["auto"] = "auto"
    gpu_memory: GpuMemory | None = None
    labels: list[Label] = []
    nodes: Count = 1
    fresh_process: bool = False

    @field_validator("gpus", mode="before")
    @classmethod
    def _whole_or_fraction(cls, gpus: Any) -> Any:
        if gpus == "auto" or (type(gpus) in (int, float) and gpus >= 0 and gpus % 1 == 0):
            return gpus
        if type(gpus) is float and 0.01 <= gpus < 1:
            return gpus
        raise ValueError(f"must be auto, a whole number or a fraction such as 0.25, not {gpus!r}")


class Folds(Settings):
    k: Annotated[int, Field(ge=2)] = 5
    stratify: bool | None = None
    """Whether folds keep class proportions. `None` does so for built-in classification data."""
    group: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_number(cls, value: Any) -> Any:
        if not isinstance(value, dict) and (type(value) is not int or value < 2):
            raise ValueError(f"must be a whole number from 2, or {{k: 5, ...}}, not {value!r}")
        return value if isinstance(value, dict) else {"k": value}


class MeanOfLast(Settings):
    mean_of_last: Count


class Export(Settings):
    folder: Text
    name: Text = "{step}_{number}"
    format: Literal["state_dict", "module"] = "state_dict"
    ids: list[str | int] | dict[str, list[str | int]] | None = None

    @model_validator(mode="after")
    def _valid_name_pattern(self) -> Self:
        sample = dict.fromkeys(EXPORT_FIELDS, "x") | {"number": 0, "repeat": 0}
        try:
            used = {name for _, name, _, _ in string.Formatter().parse(self.name)} - {None}
            unknown = used - set(EXPORT_FIELDS)
            if not unknown:
                _folder_name(self.name.format(**sample))
        except ValueError as error:
            raise refuse(f"is not a usable file name pattern: {error}", "name") from None
        for name in unknown:
            raise refuse(f"has no field {{{name}}}; {suggest(name, EXPORT_FIELDS)}", "name")
        if ("id" in used) != (self.ids is not None):
            raise refuse("{id} in name and a list of ids go together; give both or neither")
        return self


if TYPE_CHECKING:
    _WorkKeys = Settings
else:  # a field for each key that a kind of work owns, such as `model` or `params`
    _WorkKeys = create_model(
        "_WorkKeys",
        __base__=Settings,
        **{key: (kind.key_type(key), None) for kind in KINDS for key in kind.own_keys()},
    )


class Layer(_WorkKeys):
    """The trial settings that `defaults`, a step or a unit contributes to a desc.

    Their values are fully validated only after all layers are merged.
    """

    seed: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    data_seed: Annotated[int, Field(ge=0, lt=2**31)] | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        written = [key for key in WORK_KEYS if getattr(self, key) is not None]
        for kind in (kind for kind in KINDS if set(kind.naming_keys) & set(written)):
            for key in (key for key in written if key not in kind.own_keys()):
                others = " or ".join(", ".join(kind.naming_keys).rsplit(", ", 1))
                raise refuse(f"cannot be combined with {others}; keep one kind", key)
        return self

    @cached_property
    def layer(self) -> dict[str, Any]:
        """The trial settings that were written here, including any `None` that unsets a key."""
        return {key: getattr(self, key) for key in DESC_KEYS if key in self.model_fields_set}


class Defaults(Layer):
    """The keys of `defaults` that stay there, because a parent trial's values override them."""

    objectives: Objectives | None = None


class Unit(Layer):
    name: Text
    lane: str | int | None = None


def _refuse_bare_values(space: Any) -> Any:
    for key, domain in space.items() if isinstance(space, dict) else ():
        if not isinstance(domain, dict):
            shown = domain if isinstance(domain, list) else [domain]
            raise refuse(f"must be a domain, such as {{choice: {shown}}}", key)
    return space


def _names(names: Any) -> Any:
    """Accept a single name in place of a list, and refuse a name that is listed twice."""
    names = [names] if isinstance(names, str) else names
    for position, name in enumerate(names) if isinstance(names, list) else ():
        if name in names[:position]:
            raise refuse(f'"{name}" is listed twice; keep one', position)
    return names


StepNames = Annotated[list[str] | None, BeforeValidator(_names)]
_BARE_FOLDER = BeforeValidator(lambda value: {"folder": value} if isinstance(value, str) else value)
_NONE_BY_NAME = BeforeValidator(lambda name: None if name in ("none", {"type": "none"}) else name)
_COUNT_OR_ALL = must_be(
    "a whole number from 1, or all", lambda keep: keep == "all" or (type(keep) is int and keep >= 1)
)


class Step(Defaults):
    name: FolderName
    type: Literal["search", "train", "evaluate", "ensemble"]
    after: StepNames = None
    keep: Annotated[int | Literal["all"] | None, _COUNT_OR_ALL] = None
    resources: Resources = Field(default_factory=Resources)
    score: Literal["saved", "best", "last"] | MeanOfLast = "last"
    """The report that scores a trial. `last` is for old stored runs; new runs store `saved`."""
    progress: Text | None = None
    processes: Count | None = None
    concurrency: Count | None = None
    timeout: Positive | None = None
    stall: Annotated[float, Field(ge=1)] | None = None
    retries: Annotated[int, Field(ge=0)] = 1
    allow_failures: bool = False
    export: Annotated[Export | None, _BARE_FOLDER] = None

    space: Annotated[dict[str, Domain], BeforeValidator(_refuse_bare_values)] = {}
    trials: Count | None = None
    sampler: Component | None = None
    pruner: Annotated[Component | None, _NONE_BY_NAME] = None
    forbid: list[dict[str, Any]] = []
    try_first: list[dict[str, Any]] = []
    learn_from: Annotated[list[Text], BeforeValidator(_names)] = []
    time_budget: Positive | None = None
    epoch_budget: Count | None = None
    target: float | None = None
    reproducible: Count | None = None

    from_: StepNames = Field(default=None, alias="from")
    take: Count | None = None
    models_folder: Text | None = None
    repeats: Count = 1
    folds: Folds | None = None
    init: Literal["fresh", "parent"] = "fresh"
    units: Annotated[list[Unit], Field(min_length=1)] | None = None

    @field_validator("score", mode="before")
    @classmethod
    def _rule_or_mean(cls, score: Any) -> Any:
        count = score.get("mean_of_last") if isinstance(score, dict) and len(score) == 1 else None
        if score in ("saved", "best", "last") or (type(count) is int and count >= 1):
            return score
        raise ValueError(
            f"must be saved, best, last or {{mean_of_last: N}} with a whole N from 1, not {score!r}"
        )

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        # `from: null` is allowed on a search, since a search has no parent steps anyway.
        written = self.model_fields_set - (set() if self.from_ else {"from_"})
        for key in sorted({name.rstrip("_") for name in written} & TYPED_KEYS):
            if key not in KEYS_OF_TYPE[self.type]:
                kinds = ", ".join(kind for kind, keys in KEYS_OF_TYPE.items() if key in keys)
                types = " and ".join(kinds.rsplit(", ", 1))
                raise refuse(f"is a key of {types} steps, not of {self.type}; remove it", key)
        if self.from_ and self.models_folder:
            raise refuse("cannot be combined with from; keep one of them", "models_folder")
        if self.take and self.init == "parent":
            raise refuse(
                "gives settings and no weights; use keep on the search, or no init", "take"
            )
        if self.reproducible and self.time_budget:
            raise refuse("depends on timing, so reproducible refuses it; use trials", "time_budget")
        if self.type == "search" and not self.space and not self.models_folder:
            raise refuse("a search needs at least one key to search; add one", "space")
        if len(self.space) > MAX_SPACE_KEYS:
            raise refuse(f"has {len(self.space):,} keys; the limit is {MAX_SPACE_KEYS}", "space")
        _refuse_duplicates([unit.name for unit in self.units or ()], "units")
        return self


def _check_variable(name: Any, *below: str | int) -> None:
    """Validate an environment variable's name. Errors never quote it, as it may be a secret."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise refuse("must be only the name of an environment variable, as in HF_TOKEN", *below)
    if _SET_FOR_EACH_TRIAL.fullmatch(name):
        raise refuse("is set for each trial; use a step's resources, or --gpu-ids", *below)


def _env_as_text(env: Any) -> Any:
    if not isinstance(env, dict):
        raise refuse("must be a mapping, as in {NAME: text}")
    for name, value in env.items():
        _check_variable(name, name)
        if type(value) not in (str, int):
            raise refuse("must be text; put it in quotes", name)
        if "\0" in str(value) or len(str(value).encode(errors="replace")) > 100_000:
            raise refuse("must have no NUL and at most 100,000 bytes, as a variable", name)
    return {name: str(value) for name, value in env.items()}


def _secret_names(secrets: Any) -> Any:
    if not isinstance(secrets, list):
        raise refuse("must be a list of names, as in [HF_TOKEN]; export their values")
    for position, name in enumerate(secrets):
        _check_variable(name, position)
    return secrets


class PipelineSpec(Settings):
    name: FolderName
    project: Text | None = None
    seed: int = 0
    defaults: Defaults = Field(default_factory=Defaults)
    trainer_defaults: TrainerDefaults = Field(default_factory=TrainerDefaults)
    steps: Annotated[list[Step], Field(min_length=1)]
    files: list[Text] = []
    writable: list[Annotated[Text, AfterValidator(_project_folder)]] = []
    may_differ: list[Text] | Literal["all"] = []
    tags: Any = None
    env: Annotated[dict[str, str], BeforeValidator(_env_as_text)] = {}
    secrets: Annotated[list[str], BeforeValidator(_secret_names)] = []
    backup: Text | None = None
    backup_seconds: Positive = 600
    track: Track | None = None
    notify: NotifyWords | None = None
    reuse: bool = False
    node_timeout: Annotated[float, Field(ge=1)] = 30.0
    grace: Annotated[float, Field(ge=0)] = _DEFAULT_GRACE
    queues: Queues | None = None
    priority: Annotated[int, Field(ge=-1_000_000, le=1_000_000)] = 0
    use_busy_gpus: bool = False

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        # Some file systems take "Train" and "train" for one folder.
        _refuse_duplicates([step.name.casefold() for step in self.steps], "steps")
        for name in sorted(self.env.keys() & self.secrets):
            raise refuse("is in secrets too; keep one of them", "env", name)
        if self.queues and self.grace > _DEFAULT_GRACE:
            for name, partition in self.queues.resolved().items():
                if self.grace >= partition.seconds:
                    raise refuse(f"takes up the whole walltime of {name}; lower it", "grace")
        return self


def _refuse_duplicates(names: list[str], key: str) -> None:
    seen = set()
    for position, name in enumerate(names):
        if name in seen:
            raise refuse("is the name of an earlier one too; rename one", key, position, "name")
        seen.add(name)
