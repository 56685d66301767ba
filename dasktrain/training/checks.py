"""Checks of a desc that need torch or the user's code, made before any trial runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from dasktrain.data.holdout import UNUSED_VAL, Fold, Rows, divide
from dasktrain.data.roles import roles_in
from dasktrain.errors import InputError, SettingError
from dasktrain.spec.schema.data import BuiltinData, CsvData, builtin_data, check_builtin
from dasktrain.spec.schema.settings import Component, is_reference, suggest
from dasktrain.spec.schema.trainer import EVERY_SPLIT, Trainer
from dasktrain.training.building import facts_asked_by, model_factory
from dasktrain.training.callbacks import check_callback
from dasktrain.training.components import (
    FUNCTION_ARGUMENTS,
    blaming,
    check_arguments,
    check_function,
    find_reference,
    parameters_of,
)
from dasktrain.training.job import DEFAULT_OBJECTIVES
from dasktrain.training.loading.loading import val_share
from dasktrain.training.optim.optimizers import check_optimizer
from dasktrain.training.scoring import advice
from dasktrain.training.scoring.goals import (
    all_goals,
    check_goal,
    implied_task,
    objective_goals,
    scheduler_goal,
    stopping_goal,
)
from dasktrain.training.scoring.losses import check_loss, kind_of_loss
from dasktrain.training.scoring.metrics import CLASS_METRICS, check_metric, positive_label
from dasktrain.training.torch_internals import check_torch


def check_desc(
    desc: Mapping[str, Any], *, evaluate: bool, objectives: Mapping[str, str]
) -> list[str]:
    """Raise `SettingError` for what would fail, or have no effect, once the trial runs.

    Returns warnings. It imports the user's code, but calls neither their data nor their model.
    """
    check_torch()
    check_builtin(desc)
    _check_factories(desc)
    trainer = Trainer.model_validate(desc.get("trainer", {}))
    objectives = objectives or DEFAULT_OBJECTIVES
    data = builtin_data(desc["data"])
    test = ["test"] if data and data.test_split else []
    splits = {"train", "val", *data.splits, *test} if data else None
    _check_trial_wide_settings(trainer)
    has_model_loss = any(stage.has_model_loss for stage in trainer.by_stage())
    if has_model_loss and Component.model_validate(desc["model"]).is_builtin:
        raise SettingError("trainer.loss", "a built-in model computes no loss of its own")
    for number, stage in enumerate(trainer.by_stage()):
        try:
            _check_stage(stage, objectives, None if evaluate else splits)
        except SettingError as error:
            key = error.key.removeprefix("trainer.")
            if trainer.stages and key.partition(".")[0] in trainer.stages[number]:
                raise SettingError(f"trainer.stages.{number}.{key}", error.problem) from None
            raise
    for goal in objective_goals(objectives) if evaluate else all_goals(trainer, objectives):
        check_goal(goal, trainer, splits, evaluate)
    if trainer.scale_targets and not evaluate:
        _check_targets_can_be_scaled(desc, trainer)
    if data is None:
        return _about_f1(trainer, None)
    for key in () if "fold" in desc else ("val_split", "stratify"):
        is_set = getattr(trainer, key) not in (None, False, "auto")
        if is_set and "val" in data.splits and not evaluate:
            raise SettingError(f"trainer.{key}", "has no effect with data.splits.val")
    return list(_check_builtin_data(desc, data, trainer, objectives, evaluate))


def _about_f1(trainer: Trainer, classes: Sequence[Any] | None) -> list[str]:
    return [] if trainer.f1_class == "rarer" else [*advice.about_f1(trainer.metrics, classes, 1)]


def _check_targets_can_be_scaled(desc: Mapping[str, Any], trainer: Trainer) -> None:
    if builtin_data(desc["data"]) is None or trainer.target_transform:
        problem = "is for built-in data with no target_transform; scale the targets yourself"
    elif "target_std" not in facts_asked_by(*model_factory(desc["model"])):
        problem = "needs a model that takes target_mean and target_std, and scales its output"
    else:
        return
    raise SettingError("trainer.scale_targets", problem)


def _check_builtin_data(
    desc: Mapping[str, Any],
    data: BuiltinData,
    trainer: Trainer,
    objectives: Mapping[str, str],
    evaluate: bool,
) -> Iterator[str]:
    from dasktrain.training.loading.builtin import check_files

    has_folds = "fold" in desc
    task = implied_task(trainer, objectives)
    preview = check_files(data, task, any_size=has_folds or data.group is not None)
    classes = preview.classes if preview and not trainer.target_transform else None
    yield from _about_f1(trainer, classes)
    if isinstance(data, CsvData) and not evaluate:
        yield from roles_in(data).warnings
    if preview is None or evaluate:
        return
    yield from preview.warnings
    yield from advice.about_large_targets(trainer, preview.spread)
    yield from [UNUSED_VAL] if has_folds and "val" in data.splits else []
    for name, metric in (trainer.metrics or {}).items() if classes else ():
        positive_label(name, metric, classes)
    ignored = trainer.loss and trainer.loss.arguments.get("ignore_index")
    if classes and ignored in classes and classes.index(ignored) != ignored:
        raise SettingError(
            "trainer.loss.ignore_index",
            f"counts the classes from 0, so it would not ignore the target {ignored}; to leave "
            f"those rows out, set data.missing to [{ignored}] and data.drop_unlabelled to true",
        )
    if "data_seed" not in desc:
        return
    splits = _divided(desc, data, trainer, val_share(trainer, objectives), preview.rows)
    if classes and (labels := preview.rows.labels):
        is_stratified = data.stratify or trainer.stratify or has_folds
        fix = "a class needs a row, or a group, for each split"
        fix = fix if is_stratified else "set data.stratify to true"
        by_class = {"f1", "balanced_accuracy"} & {m.type for m in (trainer.metrics or {}).values()}
        for split, rows in splits.items():
            names = {labels[row] for row in rows}
            if len(names) == 1 and by_class and data.stratify == "auto" and split != "train":
                problem = f'{split} would hold only the class "{names.pop()}"'
                raise SettingError("data", f"{problem}, so {min(by_class)} means nothing; {fix}")
            present = {label for label, name in enumerate(classes) if name in names}
            lines = advice.about_missing_classes(split, present, range(len(classes)), classes)
            yield from (f"{line}; {fix}" for line in lines)


def describe_data(desc: Mapping[str, Any]) -> list[str]:
    """Describe the role of each column of a table, for `dasktrain check`."""
    data = builtin_data(desc["data"])
    lines = roles_in(data).lines if isinstance(data, CsvData) else []
    return ["\n  ".join([f"columns of {data.path}", *lines])] if data and lines else []


def _divided(
    desc: Mapping[str, Any], data: BuiltinData, trainer: Trainer, share: float | None, rows: Rows
) -> dict[str, list[int]]:
    val = Fold.of(desc) or (None if "val" in data.splits else share)
    with blaming("data", InputError):
        return divide(rows, data, val, desc["data_seed"], stratify_val=trainer.stratify)


def check_together(parents: Sequence[tuple[str, Mapping[str, Any], Mapping[str, str]]]) -> None:
    """Refuse parents of an ensemble that differ in their classes or their held-out rows.

    Each parent is (step name, desc, objectives). The classes of the user's own data can only be
    compared later, by the trial.
    """
    from dasktrain.training.loading.builtin import check_files

    firsts: dict[str, tuple[str, Any]] = {}
    for step, desc, objectives in parents:
        trainer, data = Trainer.model_validate(desc["trainer"]), builtin_data(desc["data"])
        preview = data and check_files(data, implied_task(trainer, objectives), any_size=True)
        share = val_share(trainer, objectives)
        traits: dict[str, Any] = {}
        if data and preview:
            rows = _divided(desc, data, trainer, share, preview.rows)
            traits["classes"] = preview.classes or "none, as its target is a number"
            held_out = (rows.get("val") or data.splits.get("val"), rows.get("test"))
            traits["folds or held-out rows"] = (preview.rows.size, *held_out)
        elif not data:
            fold = Fold.of(desc)
            stratify = trainer.stratify if not fold or fold.stratify is None else fold.stratify
            traits["folds or validation rows"] = (None if fold else share, stratify)
        for what, trait in traits.items():
            first_step, first = firsts.setdefault(what, (step, trait))
            if trait != first:
                whose = (
                    f'within "{step}"' if step == first_step else f'in "{first_step}" and "{step}"'
                )
                detail = f" ({first!s:.200}, and {trait!s:.200})" if what == "classes" else ""
                if not data:
                    detail = "; give them the same trainer.val_split and trainer.stratify"
                raise SettingError("from", f"its parents' {what} differ {whose}{detail}")


def references(desc: Mapping[str, Any]) -> list[str]:
    """The import names of the user's code in a desc."""
    trainer = Trainer.model_validate(desc.get("trainer", {}))
    found = [Component.model_validate(desc[key]).type for key in ("model", "data") if key in desc]
    for stage in trainer.by_stage():
        found += _component_names_in(stage.model_dump())
    return sorted({name for name in found if is_reference(name)})


def _component_names_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            if key in ("type", *FUNCTION_ARGUMENTS) and isinstance(item, str):
                yield item
            elif key == "schedulers" and isinstance(item, list):
                for part in item:
                    yield from [part] if isinstance(part, str) else _component_names_in(part)
            elif "type" not in value:  # a component's other arguments are never imported
                yield from _component_names_in(item)


def _check_factories(desc: Mapping[str, Any]) -> None:
    """Check that the user's `model` and `data` can be imported and take their arguments."""
    for key in ("model", "data"):
        component = Component.model_validate(desc[key])
        if component.is_builtin:
            continue
        make = find_reference(key, component.type)
        if isinstance(make, torch.nn.Module):
            problem = (
                "is a model that was already made; name its class, or a function that makes it"
            )
            raise SettingError(key, f'"{component.type}" {problem}')
        if key == "model":
            supplied = list(facts_asked_by(make, component.arguments))
        else:
            supplied = [name for name in parameters_of(make) or () if name == "data_seed"]
        check_arguments(key, make, dict.fromkeys(supplied) | component.arguments)


def _check_trial_wide_settings(trainer: Trainer) -> None:
    for name, metric in (trainer.metrics or {}).items():
        key = f"trainer.metrics.{name}"
        check_metric(key, metric)
        if metric.type == "adversarial_accuracy" and not trainer.attack():
            raise SettingError(key, "needs an attack; add trainer.adversarial")
        is_regression = kind_of_loss(trainer.loss) == "regression" and not trainer.predict
        if metric.type in CLASS_METRICS and is_regression:
            raise SettingError(
                key, "needs classes, but the loss is for numbers; set trainer.predict"
            )
    for name, callback in trainer.callbacks.items():
        check_callback(f"trainer.callbacks.{name}", callback)
    if trainer.predict:
        check_function("trainer.predict", trainer.predict, positional=1)
    if trainer.compile:
        backend, known = trainer.compile.backend, torch.compiler.list_backends(())
        if backend not in known:
            problem = f"unknown value {backend!r}; {suggest(backend, known)}"
            raise SettingError("trainer.compile.backend", problem)


def _check_stage(stage: Trainer, objectives: Mapping[str, str], splits: set[str] | None) -> None:
    check_optimizer(stage)
    if stage.loss:
        check_loss(stage.loss)
    for key in ("transform", "target_transform", "loader"):
        for split, entry in getattr(stage, key).items():
            entry_key = f"trainer.{key}" if split == EVERY_SPLIT else f"trainer.{key}.{split}"
            if splits and split not in (*splits, EVERY_SPLIT):
                raise SettingError(
                    entry_key, f"the data has no such split; {suggest(split, splits)}"
                )
            if key != "loader":
                check_function(entry_key, entry, positional=1)
                continue
            for name in ("collate_fn", "worker_init_fn"):
                if function := getattr(entry, name):
                    check_function(f"{entry_key}.{name}", function, positional=1)
            if entry.sampler:
                make = find_reference(f"{entry_key}.sampler", entry.sampler.type)
                check_arguments(f"{entry_key}.sampler", make, entry.sampler.arguments, positional=1)
    builtin_scheduler = stage.scheduler and stage.scheduler.is_builtin
    for key, goal in (
        ("trainer.early_stopping", stopping_goal(stage, objectives)),
        ("trainer.scheduler", scheduler_goal(stage, objectives) if builtin_scheduler else None),
    ):
        if goal and not goal.mode:
            check_goal(goal, stage, splits, evaluate=False)
            raise SettingError(f"{key}.mode", f"is required for {goal.metric}: min or max")
