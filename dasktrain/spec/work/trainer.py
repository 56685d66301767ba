"""Work for the built-in trainer: a model, data, and settings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from dasktrain.errors import SettingError
from dasktrain.spec.work.base import Plan, Problem, Work

if TYPE_CHECKING:
    from dasktrain.spec.schema.settings import Problems, Settings
    from dasktrain.spec.schema.trainer import Trainer


class TrainerWork(Work):
    kind = "trainer"
    runner_module = "dasktrain.runner.kinds.trainer"
    group_checks_module = "dasktrain.fusion.refusal"
    naming_keys = ("model", "data", "trainer")
    settings_key = "trainer"
    has_components = True
    searchable = "model, data or trainer"
    default_objectives = {"val_loss": "min"}
    why_not_averaged = "loss: model or an attack"
    gets_parent_files = False

    picks_best_epoch = True
    marks_last_report = True
    saves_on_request = True
    rebuilds_model = True
    uses_trainer_defaults = True
    uses_torch = True
    reports_atomically = True
    checkpoint_files = ("checkpoint.zip", "best.zip", "graph.txt")

    @classmethod
    def key_type(cls, key: str) -> Any:
        return super().key_type(key) if key == "trainer" else Any

    @classmethod
    def schemas(cls) -> dict[str, type[Settings]]:
        from dasktrain.spec.schema.trainer import Trainer

        return {"trainer": Trainer}

    @cached_property
    def settings(self) -> Trainer:
        from dasktrain.spec.schema.trainer import Trainer

        return Trainer.model_validate(self.desc.get("trainer", {}))

    def has_ranks(self, processes: int | None, gpus: float) -> bool:
        return gpus > 1 or (self.settings.processes or 1) > 1

    @property
    def epochs(self) -> int | None:
        stages = self.settings.by_stage()
        if any(stage.counts_steps for stage in stages):
            return None
        return sum(stage.epochs or 0 for stage in stages)

    @property
    def may_end_early(self) -> bool:
        return any(stage.early_stopping for stage in self.settings.by_stage())

    @property
    def averages_outputs(self) -> bool:
        """Outputs can be averaged unless `loss: model` or an attack needs a single model."""
        try:
            stages = self.settings.by_stage()
        except ValueError:  # planning asks before the settings have been validated
            return True
        return not (stages[-1].has_model_loss or self.settings.attack())

    @property
    def data_split(self) -> tuple[object, ...] | None:
        from dasktrain.spec.schema.data import builtin_data

        if "data" not in self.desc:
            return None
        data = builtin_data(self.desc["data"])
        stratify = self.desc.get("trainer", {}).get("stratify", False)
        held_out = (data.test_split, data.group, data.stratify) if data else ()
        source = data.path if data else self.desc["data"]
        return (source, *held_out, self.desc.get("data_seed"), stratify)

    @property
    def group_size(self) -> int:
        return self.settings.fuse

    @cached_property
    def group_key(self) -> str:
        from dasktrain.spec.schema.fusing import group_of

        return group_of(self.desc, self.settings)

    @property
    def reports_steps(self) -> bool:
        return any(stage.validate_steps for stage in self.settings.by_stage())

    @property
    def not_scores(self) -> tuple[str, ...]:
        return ("epoch", "lr", "step") if self.reports_steps else ("epoch", "lr")

    @property
    def depends_on_trainer_rules(self) -> bool:
        losses = [stage.loss.arguments for stage in self.settings.by_stage() if stage.loss]
        return any(
            loss.get("reduction") == "sum" or loss.get("weight") or "ignore_index" in loss
            for loss in losses
        )

    def data_paths(self) -> list[tuple[str, str]]:
        from dasktrain.spec.schema.data import data_paths

        return data_paths(self.desc["data"])

    def with_defaults(self) -> Mapping[str, Any]:
        from dasktrain.spec.schema.data import builtin_data, builtin_model
        from dasktrain.spec.schema.trainer_defaults import type_of

        builtin = {
            key: {"type": type_of(self.desc[key]), **settings.model_dump(mode="json")}
            for key, find in (("model", builtin_model), ("data", builtin_data))
            if key in self.desc and (settings := find(self.desc[key]))
        }
        return {**self.desc, **builtin, "trainer": self.settings.model_dump(mode="json")}

    def hashed(self) -> Mapping[str, Any]:
        if "trainer" not in self.desc:
            return self.desc
        from dasktrain.spec.schema.hashed_settings import hashed_form

        bare = [key for key in ("model", "data") if isinstance(self.desc.get(key), str)]
        components = {key: {"type": self.desc[key]} for key in bare}
        return {**self.desc, **components, "trainer": hashed_form(self.settings)}

    def problems(self, step: Mapping[str, Any], *, evaluates: bool) -> Iterator[Problem]:
        from dasktrain.spec.schema.data import check_builtin
        from dasktrain.spec.schema.fusing import setting_problems
        from dasktrain.spec.schema.settings import Component, problems_in
        from dasktrain.spec.schema.trainer import Trainer

        if "params" in self.desc:
            yield "params", "only a function or a command gets params; name one, or remove them"
            return
        missing = [key for key in ("model", "data") if key not in self.desc]
        advice = "give the trainer a model and data, or name a function or a command"
        yield from ((key, f"is required; {advice}") for key in missing)
        for key, settings in (("model", Component), ("data", Component), ("trainer", Trainer)):
            if key not in missing and (found := problems_in(self.desc[key], settings, key)):
                yield from found
                return
        try:
            if not missing:
                check_builtin(self.desc)
        except SettingError as error:
            yield error.key, error.problem
        if not evaluates:
            yield from setting_problems(self.settings)

    def step_problems(self, plan: Plan) -> Problems:
        from dasktrain.spec.schema import fusing

        step = plan.step
        if step.processes:
            yield ("processes",), "is for functions and commands; here write trainer.processes"
        if step.score not in ("saved", "last", self.settings.weights):
            yield ("score",), "the trainer scores the weights that it saves; set trainer.weights"
        if step.progress:
            yield ("progress",), "is for functions and commands; the trainer counts by itself"
        if plan.group_size_of(self) > 1:
            yield from fusing.step_problems(step)
