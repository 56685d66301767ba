"""Planning a pipeline: each step's parents and objectives, and its trials' settings (descs)."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dasktrain.spec.pipeline import PipelineSpec, Step, Unit
from dasktrain.spec.plain import MISSING, digest, look_up, seed_from
from dasktrain.spec.planning import grid
from dasktrain.spec.planning.dependencies import awaited_names, parent_names
from dasktrain.spec.planning.layers import add_layer, add_sampled
from dasktrain.spec.planning.subtrials import SUBTRIAL_KEYS, Subtrials
from dasktrain.spec.schema.algorithms import AshaSettings
from dasktrain.spec.schema.settings import Component, is_reference
from dasktrain.spec.schema.space import Domain, Space
from dasktrain.spec.schema.trainer_defaults import type_of
from dasktrain.spec.work import Work, work_of

DESC_CHOICE = "desc"
"""The hyperparameter that selects which model of a `models_folder` a search trial uses."""


@dataclass(frozen=True, kw_only=True)
class FolderModel:
    """A model definition read from a `models_folder`, with its weights and results, if any."""

    name: str
    desc: dict[str, Any]
    hps: dict[str, Any] = field(default_factory=dict)
    performance: dict[str, Any] = field(default_factory=dict)
    objectives: dict[str, str] = field(default_factory=dict)
    step_name: str
    worker_id: int
    folder: str
    """The project-relative path of the folder that holds `weights` and `files`."""
    weights: str | None = None
    files: list[str] = field(default_factory=list)
    content: str = ""
    """A hash of the weights file's content."""
    has_members: bool = False
    """Whether the weights file holds several models, from cross-validation or an ensemble."""


@dataclass(frozen=True, kw_only=True)
class Example:
    """A representative trial configuration of a step, validated before any trial runs."""

    desc: dict[str, Any]
    unit: int | None = None
    """The index, in the step's `units`, of the unit that this example represents."""
    space_key: str | None = None
    """The search space key whose value this example tests, if any."""
    parent_step: str | None = None
    """The name of the step from which the example inherits its settings."""
    parent: Example | None = None
    """The parent step's example from which this example inherits, if any."""
    subtrials: Subtrials = field(default_factory=Subtrials)
    """The example's subtrials (folds and seeds). If it has any, `desc` is the first one's."""
    trained_as: Subtrials = field(default_factory=Subtrials)
    """The subtrials that trained the example's models. An evaluate step has its parent's."""
    is_ensemble: bool = False

    @property
    def has_members(self) -> bool:
        return bool(self.trained_as) or self.is_ensemble

    @cached_property
    def work(self) -> Work:
        return work_of(self.desc)


@dataclass(frozen=True, eq=False)
class StepPlan:
    """A pipeline step, with what follows from it: parents, objectives and trial settings."""

    pipeline: PipelineSpec
    step: Step
    parent_steps: tuple[StepPlan, ...]
    """The earlier steps whose kept records are this step's parents."""
    folder: Sequence[FolderModel]
    """The models in the step's `models_folder`."""
    position: int
    """The step's index in the pipeline."""
    waits_for: tuple[str, ...]
    """The steps that must finish before this one begins."""

    @property
    def name(self) -> str:
        return self.step.name

    @property
    def needs_parent_weights(self) -> bool:
        return self.evaluates or self.step.init == "parent"

    @property
    def evaluates(self) -> bool:
        """Whether the step scores its parents' weights, and trains nothing."""
        return self.step.type in ("evaluate", "ensemble")

    def group_size_of(self, work: Work) -> int:
        """The number of this step's trials of `work` that run together in one slot."""
        return 1 if self.evaluates else work.group_size

    @cached_property
    def max_group_size(self) -> int:
        return max((self.group_size_of(work) for work in self.works), default=1)

    @cached_property
    def parts(self) -> Subtrials:
        """The folds and seeds of each trial. A train step's `repeats` are separate trials."""
        folds = self.step.folds.model_dump(exclude_none=True) if self.step.folds else None
        return Subtrials(folds, self.step.repeats if self.step.type == "search" else 1)

    def subtrials_of_child(self, work: Work, of_parent: Subtrials) -> Subtrials:
        """The subtrials of a child trial, given those of its parent.

        An evaluation that cannot average the outputs of its parent's models scores each one in a
        separate subtrial.
        """
        is_one_by_one = self.step.type == "evaluate" and not work.averages_outputs
        return of_parent if is_one_by_one else self.parts

    @cached_property
    def rungs(self) -> AshaSettings:
        """The step's ASHA settings, which define the rungs. Defaults if the pruner is not ASHA."""
        pruner = self.step.pruner
        return AshaSettings(**(pruner.arguments if pruner and pruner.type == "asha" else {}))

    @cached_property
    def objectives(self) -> dict[str, str]:
        if self.given_objectives:
            return self.given_objectives
        defaults = (work.default_objectives for work in self.works)
        return dict(next(filter(None, defaults), {}))

    @cached_property
    def given_objectives(self) -> dict[str, str]:
        """The objectives that the pipeline sets for this step, directly or by inheritance."""
        if "objectives" in self.step.model_fields_set:
            return dict(self.step.objectives or {})
        if self.parent_steps:  # inherit only the objectives that all parent steps share
            first, *others = (plan.given_objectives for plan in self.parent_steps)
            shared = {m: goal for m, goal in first.items() if all(o.get(m) == goal for o in others)}
            if shared or not others:
                return shared
        inherited = self.folder[0].objectives if self.folder else None
        return dict(inherited or self.pipeline.defaults.objectives or {})

    @cached_property
    def domains(self) -> dict[str, Domain]:
        names = [model.name for model in self.folder if self.step.type == "search"]
        return ({DESC_CHOICE: Domain(choice=list(names))} if names else {}) | self.step.space

    @cached_property
    def space(self) -> Space:
        return Space.ordered(self.domains, self.step.forbid)

    @cached_property
    def sampler(self) -> Component:
        each_once = self.folder and not self.step.space and not self.step.trials
        return self.step.sampler or Component(type="grid" if each_once else "random")

    @cached_property
    def size(self) -> int | None:
        """The number of points in the search space, or `None` if it is infinite or uncountable.

        Counting stops at one more than `trials` or `MAX_GRID`, whichever is less.
        """
        if not self.space.is_finite:
            return None
        return grid.count(self.space, min(self.step.trials or grid.MAX_GRID, grid.MAX_GRID) + 1)

    @cached_property
    def trials(self) -> int | None:
        """The number of trials in a search, or `None` if only a budget or a target ends it."""
        if self.sampler.type == "grid" and self.size is not None and self.size <= grid.MAX_GRID:
            return min(self.size, self.step.trials or self.size)
        return self.step.trials

    @property
    def children_per_parent(self) -> int:
        return len(self.step.units or (None,)) * self.step.repeats

    @cached_property
    def expected_parents(self) -> int:
        """The number of parent trials that the step will have if none fails, as far as is known."""
        expected = (plan._expected_kept(self.step.take) for plan in self.parent_steps)
        return sum(expected) or len(self.folder) or 1

    def _expected_kept(self, take: int | None) -> int:
        step = self.step
        if step.type == "search":
            # With a budget, a target or a pruner, a search may finish as few as one trial.
            budget = step.time_budget or step.epoch_budget
            trials = 1 if budget or step.target is not None or step.pruner else self.trials or 1
        elif step.type == "ensemble":
            trials = 1
        else:
            trials = self.expected_parents * self.children_per_parent
        keep = take or step.keep or (1 if step.type == "search" else "all")
        return trials if isinstance(keep, str) else min(trials, keep)

    def search_identity(self, index: int) -> str:
        return digest(self.name, index)

    def search_desc(self, index: int, hps: Mapping[str, Any]) -> dict[str, Any]:
        chosen = (model.desc for model in self.folder if model.name == hps[DESC_CHOICE])
        desc = self._layered(next(chosen, None), None, self.search_identity(index), 0)
        sampled = {key: hps[key] for key in hps if key != DESC_CHOICE}
        return self._with_trainer_defaults(self._with_group(add_sampled(desc, sampled)), None)

    def _with_trainer_defaults(
        self, desc: dict[str, Any], parent: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        if not work_of(desc).uses_trainer_defaults:
            return desc
        has_same_type = type_of((parent or {}).get("data")) == type_of(desc.get("data"))
        keeps_rows = self.needs_parent_weights and has_same_type
        return self.pipeline.trainer_defaults.filled_in(
            desc, keeps_rows=keeps_rows, has_folds=bool(self.step.folds)
        )

    def _with_group(self, desc: dict[str, Any]) -> dict[str, Any]:
        """Copy `folds.group` into built-in data, so later steps hold out the same test rows."""
        group, data = self.step.folds and self.step.folds.group, desc.get("data")
        if group and isinstance(data, dict) and not is_reference(type_of(data)):
            return desc | {"data": {"group": group, **data}}
        return desc

    def child_identity(self, parent: str | None, unit: Unit | None, repeat: int) -> str:
        return digest(self.name, parent, unit.name if unit else None, repeat)

    def child_hps(
        self,
        hps: Mapping[str, Any],
        parent: Mapping[str, Any],
        child: Mapping[str, Any],
        unit: Unit | None,
    ) -> dict[str, Any]:
        """The parent's hyperparameters that the child trial inherits without overriding them."""
        layers = (self.step.layer, unit.layer if unit else {})
        return {
            key: value
            for key, value in hps.items()
            if look_up(parent, key) == look_up(child, key)
            and all(look_up(layer, key) is MISSING for layer in layers)
        }

    def child_desc(
        self, parent: Mapping[str, Any] | None, unit: Unit | None, identity: str, repeat: int
    ) -> dict[str, Any]:
        return self._with_trainer_defaults(self._layered(parent, unit, identity, repeat), parent)

    def _layered(
        self, parent: Mapping[str, Any] | None, unit: Unit | None, identity: str, repeat: int
    ) -> dict[str, Any]:
        # A trial that loads its parent's weights must keep the data split that they were trained
        # on, so it inherits `data_seed` even from another run.
        own_split = not self.parent_steps and not self.needs_parent_weights
        parent_is_record = parent is not None and "seed" in parent
        withheld = ("seed", "data_seed") if own_split else ("seed",)
        inherited = {
            k: v for k, v in (parent or {}).items() if k not in (*withheld, *SUBTRIAL_KEYS)
        }
        defaults = self.pipeline.defaults.layer
        if parent_is_record:
            # A finished trial's desc already includes the defaults. A key that it lacks was unset
            # on purpose, so the defaults must not bring that key back.
            desc = add_layer(inherited, {key: defaults[key] for key in withheld if key in defaults})
        else:
            desc = add_layer(add_layer({}, defaults), inherited)
        if self.step.type == "evaluate":
            desc = dict(work_of(desc).inherited_by_evaluation())
        desc = add_layer(desc, self.step.layer)
        desc = self._with_group(add_layer(desc, unit.layer if unit else {}))
        seed = desc["seed"] + repeat if "seed" in desc else seed_from(self.pipeline.seed, identity)
        data_seed = desc.get("data_seed", seed_from(self.pipeline.seed, "data"))
        settings = work_of(desc).settings_key
        return {**desc, settings: desc.get(settings, {}), "seed": seed, "data_seed": data_seed}

    @cached_property
    def examples(self) -> list[Example]:
        """Sample trials that together cover every setting that the step's trials can get."""
        distinct: dict[str, Example] = {}
        for example in self._all_examples():
            records = [example, *filter(None, [example.parent])]
            layouts = [
                (vars(each.trained_as), len(each.subtrials), each.is_ensemble) for each in records
            ]
            distinct.setdefault(digest({**example.desc, "seed": 0}, layouts), example)
        return list(distinct.values())

    @property
    def works(self) -> list[Work]:
        return [example.work for example in self.examples]

    @cached_property
    def distinct_code(self) -> list[Work]:
        """One `Work` for each distinct set of user code that the step's trials can run."""
        return list({(work.kind, *work.code): work for work in self.works}.values())

    def _all_examples(self) -> Iterator[Example]:
        if self.step.type == "search":
            for key, point in self.space.examples():
                desc = self.parts.desc_of(0, self.search_desc(0, point))
                yield Example(desc=desc, space_key=key, subtrials=self.parts, trained_as=self.parts)
            return
        parents: list[tuple[str | None, Example | None]] = [
            (plan.name, example) for plan in self.parent_steps for example in plan.examples
        ]
        parents += [(None, Example(desc=m.desc, is_ensemble=m.has_members)) for m in self.folder]
        for name, parent in parents or [(None, None)]:
            for position, unit in enumerate(self.step.units) if self.step.units else [(None, None)]:
                desc = self.child_desc(parent.desc if parent else {}, unit, "", 0)
                runs_in = self.subtrials_of_child(
                    work_of(desc), parent.subtrials if parent else Subtrials()
                )
                scored = parent if self.evaluates else None
                yield Example(
                    desc=runs_in.desc_of(0, desc),
                    unit=position,
                    parent_step=name,
                    parent=parent,
                    subtrials=runs_in,
                    trained_as=scored.trained_as if scored else self.parts,
                    is_ensemble=self.step.type == "ensemble" or bool(scored and scored.is_ensemble),
                )


def plan_steps(
    pipeline: PipelineSpec, folders: Mapping[str, Sequence[FolderModel]]
) -> dict[str, StepPlan]:
    plans: dict[str, StepPlan] = {}
    for position, step in enumerate(pipeline.steps):
        plans[step.name] = StepPlan(
            pipeline=pipeline,
            step=step,
            # Validation refuses a name that is not an earlier step's.
            parent_steps=tuple(plans[n] for n in parent_names(pipeline, position) if n in plans),
            folder=folders.get(step.name, ()),
            position=position,
            waits_for=tuple(awaited_names(pipeline, position)),
        )
    return plans
