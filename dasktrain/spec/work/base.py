"""All that dasktrain has to know about a kind of work, outside the runner that does it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from dasktrain.spec.plain import merge

if TYPE_CHECKING:
    from dasktrain.spec.schema.settings import Problems, Settings

Problem = tuple[str, str]
"""A dotted key of a desc, and what is wrong with its value."""
Plan = Any
"""A `StepPlan`. The class cannot be imported here, because planning imports this package."""


@dataclass(frozen=True)
class Work(ABC):
    """A desc, read as one kind of work."""

    desc: Mapping[str, Any]

    kind: ClassVar[str]
    runner_module: ClassVar[str]
    """The module that runs this kind of work, with the functions of `runner.kinds.Kind`."""
    naming_keys: ClassVar[tuple[str, ...]]
    """A layer with any of these keys selects this kind, and drops the keys of other kinds."""
    settings_key: ClassVar[str]
    """The key of this kind's settings. Every desc of the kind has it, if only as `{}`."""
    has_components: ClassVar[bool] = False
    """Whether, within this kind's keys, a mapping with a `type` is a component or just data."""
    has_dotted_params: ClassVar[bool] = False
    """Whether a param's name may contain dots, so that `model` and `model.lr` can both be set."""
    searchable: ClassVar[str]
    """For error messages: the keys that a search of this kind can vary."""
    default_objectives: ClassVar[Mapping[str, str]] = {}

    picks_best_epoch: ClassVar[bool] = False
    """Whether the first objective decides which weights are saved, and so shapes the result."""
    marks_last_report: ClassVar[bool] = False
    """Whether the work always says which report is its last, so that it is not pruned there."""
    rewinds_history: ClassVar[bool] = True
    """Whether a checkpoint's epoch is exact, so that later reports can be dropped on resuming.
    Otherwise they stand until the trial reports their epochs again."""
    rebuilds_model: ClassVar[bool] = False
    """Whether dasktrain can make the whole model again from the desc and the saved weights."""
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
    """For messages: what the user does so that the work can resume."""
    checkpoint_files: ClassVar[tuple[str, ...]] = ()
    """The files that dasktrain itself writes to the trial's folder, for the trial to go on from."""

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
        """What is wrong with the desc. `step` has the desc keys written on the step itself."""

    def step_problems(self, plan: Plan) -> Problems:
        """The step's keys that conflict with this work. The desc itself must be valid."""
        folds = plan.step.folds
        for key in folds.model_dump(exclude={"k"}, exclude_none=True) if folds else ():
            yield ("folds", key), f"is for the trainer; a {self.kind} splits its data itself"

    def merge_params(self, weak: Mapping[str, Any], strong: Mapping[str, Any]) -> Any:
        """The `params` of two layers combined, with `strong` taking precedence."""
        return merge(weak, strong, plain=True)

    @property
    def code(self) -> list[str]:
        """Strings that identify the user's code that the work runs, such as import names."""
        from dasktrain.spec.schema.settings import references_in

        return references_in(self.desc)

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
        """Whether a trial gets its parent's files even without `init: parent`."""
        return True

    @property
    def names_parent_model(self) -> bool:
        """Whether the desc itself shows that the trial loads its parent's weights."""
        return False

    def is_checkpoint_file(self, name: str) -> bool:
        """Whether this file of the trial's folder is removed with its weights. No child gets it."""
        return name in self.checkpoint_files

    def inherited_by_evaluation(self) -> Mapping[str, Any]:
        """The part of the desc that an `evaluate` step starts from."""
        return self.desc

    @property
    def epochs(self) -> int | None:
        """The most epochs that the trial trains for, or `None` if the desc does not say."""
        return None

    @property
    def may_end_early(self) -> bool:
        """Whether a trial may finish in fewer than its `epochs`."""
        return False

    @property
    def can_checkpoint(self) -> bool:
        """False if the desc shows that a trial can only ever start from its beginning."""
        return True

    @property
    def restart_advice(self) -> str:
        """A line for the log of a trial that restarts because it has no checkpoint."""
        return ""

    @property
    def gets_its_seed(self) -> bool:
        return True

    @property
    def averages_outputs(self) -> bool:
        """Whether the work can score the mean of several models' outputs."""
        return False

    @property
    def why_not_averaged(self) -> str:
        """For error messages: what about the work makes `averages_outputs` false."""
        return f"a {self.kind}"

    @property
    def data_split(self) -> tuple[object, ...] | None:
        """The data's source, then each setting that splits it. `None` if user code splits it."""
        return None

    @property
    def splits_without_groups(self) -> bool:
        """Whether dasktrain would hold out validation rows without knowing the rows' groups."""
        return False

    @property
    def group_size(self) -> int:
        """How many trials may train in one slot, as one batched model."""
        return 1

    @property
    def group_key(self) -> str:
        """Equal for the trials that may be fused with one another."""
        return ""

    @property
    def reports_steps(self) -> bool:
        """Whether the history has a `step`, which displays show in place of the epoch."""
        return False

    @property
    def not_scores(self) -> tuple[str, ...]:
        """Columns of the history that are left out of a record's `performance`."""
        return ("epoch",)

    @property
    def depends_on_trainer_rules(self) -> bool:
        """Whether the desc alone shows that other `TRAINER_RULES` would give other scores."""
        return False

    def data_paths(self) -> list[tuple[str, str]]:
        """Each file or folder that the desc names as data: its dotted key, and its path."""
        return []

    def with_defaults(self) -> Mapping[str, Any]:
        """The desc, with the settings that it leaves to their defaults written out."""
        return self.desc

    def hashed(self) -> Mapping[str, Any]:
        """The desc, with this kind's keys in a canonical form that no release may change."""
        return self.desc
