"""Checks of steps whose records hold several models: folds, repeated seeds and ensembles."""

from __future__ import annotations

import json

from dasktrain.spec.data import builtin_data
from dasktrain.spec.limits import Problems
from dasktrain.spec.plan import Example, StepPlan
from dasktrain.spec.work import CommandWork, TrainerWork

MAX_PARTS = 1000


def example_problems(plan: StepPlan, example: Example) -> Problems:
    """Call it for an example whose desc is valid."""
    yield from _folds(plan, example)
    export, parent = plan.step.export, example.parent
    if export and export.format == "module" and example.has_members:
        yield ("export", "format"), "a record of several models is no one module; use state_dict"
    if parent is None or plan.evaluates:
        return
    if not parent.has_members:
        has_seen_the_rows = "data" in parent.desc and parent.desc["data"] == example.desc.get(
            "data"
        )
        if plan.step.folds and plan.step.init == "parent" and has_seen_the_rows:
            problem = "the parent was trained on rows that these folds validate on"
            yield ("init",), f"{problem}; give it the same folds, or train afresh"
    elif parent.is_ensemble and example.parent_step:
        yield ("from",), "an ensemble cannot be trained; name the step that made its models"
    elif plan.step.init == "parent" and (parent.is_ensemble or parent.parts != plan.parts):
        way = "give this step the same folds, or " if parent.parts.seeds == 1 else ""
        yield ("init",), f"the parent has several models; {way}train afresh"


def _folds(plan: StepPlan, example: Example) -> Problems:
    folds, work = plan.step.folds, example.work
    if len(plan.parts) > MAX_PARTS:
        key = "folds" if folds else "repeats"
        yield (key,), f"makes {len(plan.parts):,} models of a trial; the limit is {MAX_PARTS:,}"
    if folds is None:
        return
    if isinstance(work, CommandWork) and not work.gets_its_fold:
        yield ("folds",), "the command would not know its fold; give it {fold} and {folds}"
    if not isinstance(work, TrainerWork):
        for key in folds.model_dump(exclude={"k"}, exclude_none=True):
            yield ("folds", key), f"is for the trainer; a {work.kind} divides its rows itself"
    elif folds.group and (data := builtin_data(work.desc["data"])) and data.group != folds.group:
        yield ("folds", "group"), f'differs from data.group, which is "{data.group}"'


def ensemble_problems(plan: StepPlan) -> Problems:
    """What the pipeline alone shows. The trainer's check compares classes and rows."""
    if plan.step.type != "ensemble":
        return
    for key in plan.step.layer.keys() - {"trainer"}:
        yield (key,), "an ensemble takes its models as they were trained; remove it"
    for key in (plan.step.trainer or {}).keys() - {"metrics", "batch_size", "device"}:
        yield ("trainer", key), "an ensemble can set only metrics, batch_size and device"
    for metric in plan.objectives:
        if not metric.startswith("val_"):
            yield ("objectives",), f'an ensemble is chosen on val rows, so not by "{metric}"'
    divisions: dict[str, str] = {}
    for step in plan.parent_steps:
        for parent in step.examples:
            if parent.is_ensemble:
                yield ("from",), f'"{step.name}" holds an ensemble; name the steps of its models'
                return
            if not parent.work.averages_outputs:
                what = f"a {parent.work.kind}"
                what = "loss: model or an attack" if isinstance(parent.work, TrainerWork) else what
                yield ("from",), f'"{step.name}" has {what}, whose outputs cannot be combined'
                return
            divisions.setdefault(_division(parent), step.name)
    if len(divisions) > 1:
        theirs = "; ".join(f"{name} has {division}" for division, name in divisions.items())
        yield ("from",), f"its parents' folds or validation rows differ ({theirs})"


def _division(example: Example) -> str:
    """In words, the settings that choose a model's validation rows."""
    folds, seed = example.parts.folds, f"data_seed {example.desc['data_seed']}"
    if folds is None:
        return f"no folds, with {seed}"
    group = f" grouped by {json.dumps(folds['group'])}" if "group" in folds else ""
    return f"{folds['k']} folds{group}, with {seed}"
