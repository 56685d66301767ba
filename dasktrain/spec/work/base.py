"""The interface through which dasktrain learns how to validate, plan and run a trial."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from dasktrain.spec.plain import merge

if TYPE_CHECKING:
    from dasktrain.spec.schema.settings import Problems, Settings

Problem = tuple[str, str]
"""A validation failure in a trial's settings: the dotted key, and a message."""
Plan = Any
"""A `StepPlan`. The class cannot be imported here, because planning imports this package."""


@dataclass(frozen=True)
class Work(ABC):
    """A trial's settings (its desc), interpreted as one kind of work.

    To add a kind, subclass this, override what differs, and list the subclass in `KINDS`.
    """

    desc: Mapping[str, Any]

    kind: ClassVar[str]
    runner_module: ClassVar[str]
    """The module that runs this kind of work, with the functions of `runner.kinds.Kind`."""
    naming_keys: ClassVar[tuple[str, ...]]
    """The keys that select this kind when a step or unit sets them, dropping other kinds' keys."""
    settings_key: ClassVar[str]
    """The key that holds this kind's settings. Every desc of the kind has it, if only as `{}`."""
    has_components: ClassVar[bool] = False
    """Whether a mapping with a `type` under this kind's keys is a `Component`, or ordinary data."""
    has_dotted_params: ClassVar[bool] = False
    """Whether a param's name may contain dots, so that `model` and `model.lr` can both be set."""
    searchable: ClassVar[str]
    """The keys that a search over this kind of work can vary, as text for error messages."""
    default_objectives: ClassVar[Mapping[str, str]] = {}

    picks_best_epoch: ClassVar[bool] = False
    """Whether the first objective selects the epoch whose weights are saved."""
    marks_last_report: ClassVar[bool] = False
    """Whether the work flags its final report, so that the pruner never stops a complete trial."""
    saves_on_request: ClassVar[bool] = False
    """Whether the work always answers SIGTERM with a checkpoint, once it has begun to train."""
    rewinds_history: ClassVar[bool] = True
    """Whether a checkpoint's epoch is known exactly, so that a resume drops the later reports.

    Otherwise those reports are kept until the trial reports the same epochs again.
    """
    rebuilds_model: ClassVar[bool] = False
    """Whether dasktrain can rebuild the `nn.Module` from the desc and the saved weights."""
    uses_trainer_defaults: ClassVar[bool] = False
    """Whether the pipeline's `trainer_defaults` are filled into the desc."""
    uses_torch: ClassVar[bool] = False
    """Whether the work is known to import torch, so that torch can test its GPUs beforehand."""
    is_subprocess: ClassVar[bool] = False
    """Whether the work runs in a process of its own, which the runner can only observe."""
    reports_atomically: ClassVar[bool] = False
    """Whether each epoch's metrics come in one report, which a resume repeats unchanged."""
    returns_metrics: ClassVar[bool] = False
    """Whether the work may return metrics that replace those of its reports."""
    how_to_checkpoint: ClassVar[str] = ""
    """Advice for the user on how to make this kind of work resumable."""
    checkpoint_files: ClassVar[tuple[str, ...]] = ()
    """The checkpoint files that dasktrain itself writes to the trial's folder."""

    @classmethod
    def own_keys(cls) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*cls.naming_keys, cls.settings_key)))

    @classmethod
    def key_type(cls, key: str) -> Any:
        """The type of one of `own_keys` as a step or unit writes it, before layers are merged."""
        return dict[str, Any] | None

    @classmethod
    def schemas(cls) -> dict[str, type[Settings]]:
        """The pydantic model of each of this kind's keys that holds a group of settings."""
        return {}

    @abstractmethod
    def problems(self, step: Mapping[str, Any], *, evaluates: bool) -> Iterator[Problem]:
        """Validate the desc. `step` holds the desc keys that were written on the step itself."""

    def step_problems(self, plan: Plan) -> Problems:
        """The step's keys that conflict with this work. The desc itself must be valid."""
        yield from ()

    def has_ranks(self, processes: int | None, gpus: float) -> bool:
        """Whether dasktrain itself may run the work in several processes of one node."""
        return bool(processes) and not self.is_subprocess

    def merge_params(self, weak: Mapping[str, Any], strong: Mapping[str, Any]) -> Any:
        """The `params` of two layers combined, with `strong` taking precedence."""
        return merge(weak, strong, plain=True)

    @property
    def code(self) -> list[str]:
        """Strings that identify the user's code that the work runs, such as import names."""
        from dasktrain.spec.schema.settings import references_in

        return references_in(self.desc)

    @property
    def entry_module(self) -> str | None:
        """The user's module that a runner imports first, if the work starts in user code."""
        return None

    @property
    def example_line(self) -> list[str]:
        """The argv of the work's subprocess, if it has one, with placeholders for local paths."""
        return []

    @property
    def config(self) -> str | None:
        """The project-relative path of the config file that receives the params, if any."""
        return None

    @property
    def paths(self) -> dict[str, str]:
        """The globs of the output files that the desc names, by key, within the trial's folder."""
        return {}

    @property
    def gets_parent_files(self) -> bool:
        """Whether a trial is given its parent trial's files even without `init: parent`."""
        return True

    @property
    def names_parent_model(self) -> bool:
        """Whether the trial's settings name its parent's weights, which it then requires."""
        return False

    def is_checkpoint_file(self, name: str) -> bool:
        """Whether a trial's file is deleted with its weights, and hidden from child trials."""
        return name in self.checkpoint_files

    def inherited_by_evaluation(self) -> Mapping[str, Any]:
        """The settings of this trial that an `evaluate` step inherits."""
        return self.desc

    @property
    def epochs(self) -> int | None:
        """The maximum number of epochs that the trial trains for, or `None` if it is unknown."""
        return None

    @property
    def may_end_early(self) -> bool:
        """Whether a trial may finish in fewer than its `epochs`."""
        return False

    @property
    def can_checkpoint(self) -> bool:
        """Whether the trial may be able to resume. False if its settings rule that out."""
        return True

    @property
    def restart_advice(self) -> str:
        """A line for the log of a trial that restarts because it has no checkpoint."""
        return ""

    @property
    def gets_its_seed(self) -> bool:
        """Whether dasktrain's seed reaches the work, so that repeats of a trial can differ."""
        return True

    @property
    def averages_outputs(self) -> bool:
        """Whether the work can score the mean of several models' outputs."""
        return False

    @property
    def why_not_averaged(self) -> str:
        """The reason why `averages_outputs` is false, as a noun phrase for error messages."""
        return f"a {self.kind}"

    @property
    def data_split(self) -> tuple[object, ...] | None:
        """The data source and the settings that define its splits. `None` if user code splits."""
        return None

    @property
    def group_size(self) -> int:
        """The maximum number of trials that train together in one slot, as one batched model."""
        return 1

    @property
    def group_key(self) -> str:
        """A key that is equal for the trials that may be fused into one batched model."""
        return ""

    @property
    def reports_steps(self) -> bool:
        """Whether the trial reports a `step` column, which is displayed instead of the epoch."""
        return False

    @property
    def not_scores(self) -> tuple[str, ...]:
        """The reported columns that are not metrics, and are left out of `performance`."""
        return ("epoch",)

    @property
    def depends_on_trainer_rules(self) -> bool:
        """Whether the trial's scores would differ under another version of `TRAINER_RULES`."""
        return False

    def data_paths(self) -> list[tuple[str, str]]:
        """The dotted key and the path of each data file or folder that the desc names."""
        return []

    def with_defaults(self) -> Mapping[str, Any]:
        """The desc, with every omitted setting filled in with its default."""
        return self.desc

    def hashed(self) -> Mapping[str, Any]:
        """The desc in the canonical form that is hashed, which no release may change."""
        return self.desc
