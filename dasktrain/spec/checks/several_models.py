"""Checks of steps whose records hold several models: folds, repeated seeds and ensembles."""

from __future__ import annotations

import json
from collections.abc import Iterator

from dasktrain.spec.planning.limits import Problems
from dasktrain.spec.planning.plan import Example, StepPlan
from dasktrain.spec.schema.data import builtin_data
from dasktrain.spec.work import CommandWork, TrainerWork

MAX_PARTS = 1000


def example_problems(plan: StepPlan, example: Example) -> Problems:
    """Call it for an example whose desc is valid."""
    yield from _folds(plan, example)
    export, parent = plan.step.export, example.parent
    if export and export.format == "module" and example.has_members:
        yield ("export", "format"), "a record of several models is no one module; use state_dict"
    if parent is None:
        return
    if plan.evaluates:
        is_one_by_one = isinstance(example.work, TrainerWork) and not example.work.averages_outputs
        if is_one_by_one and parent.has_members and not parent.parts:
            why = "loss: model and attacks score one model at a time"
            yield ("from",), f"{why}; name the step of this run that trained them"
    elif parent.is_ensemble and example.parent_step:
        yield ("from",), "an ensemble cannot be trained; name the step that made its models"
    elif plan.step.init == "parent" and (problem := _start_problem(plan, example, parent)):
        yield ("init",), problem


def _start_problem(plan: StepPlan, example: Example, parent: Example) -> str | None:
    """Why a trial cannot start from its parent's weights, if it cannot."""
    if parent.has_members and not (parent.parts and parent.parts == plan.parts):
        way = "give this step the same folds, and the step that trained them as its parent, or "
        is_possible = example.parent_step and parent.division.seeds == 1
        return f"the parent has several models; {way if is_possible else ''}train afresh"
    own, parents = _rows_of(example), _rows_of(parent)
    if plan.step.folds and own and parents and own[0] == parents[0] and own != parents:
        way = "give both steps the same folds, data_seed and held-out rows, or train afresh"
        return f"the parent was trained on rows that these folds validate on; {way}"
    return None


def _rows_of(example: Example) -> tuple[object, ...] | None:
    """Where a trainer's rows come from, followed by all that divides them."""
    desc = example.desc
    if not isinstance(example.work, TrainerWork) or "data" not in desc:
        return None
    data, stratify = builtin_data(desc["data"]), desc.get("trainer", {}).get("stratify", False)
    source = (data.path, data.test_split, data.group, data.stratify) if data else (desc["data"],)
    return (*source, example.division, desc.get("data_seed"), stratify)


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


def advice_on(plan: StepPlan) -> Iterator[str]:
    """What is valid, but is unlikely to do what the user means."""
    step, examples = plan.step, plan.examples
    epochs = [each.work.epochs for each in examples if not each.work.may_end_early]
    least = min((each or 1 for each in epochs), default=1) * (len(plan.parts) or 1)
    if step.epoch_budget and step.epoch_budget < 2 * least and least > 1:
        yield f"one trial takes {least:,} epochs, so the epoch_budget leaves little to search"
    if plan.parts and step.pruner and not all(each.work.can_checkpoint for each in examples):
        yield "its parts pause at each rung, and with no command.checkpoint they then begin again"
    parents = plan.parent_steps
    if step.type == "ensemble" and len(parents) == 1 and parents[0].step.type == "search":
        keep = parents[0].step.keep or len(parents[0].objectives)
        if keep == parents[0].parts.seeds == 1:
            yield f"it has only one candidate; raise the keep of {parents[0].name}"
    if step.type == "train" and not (step.folds and step.folds.group):
        for each in examples:
            group = each.parent and (each.parent.division.folds or {}).get("group")
            if group and isinstance(each.work, TrainerWork) and not builtin_data(each.desc["data"]):
                yield f'it fails if it holds out val, as that would split the groups of "{group}"'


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
    folds, seed = example.division.folds, f"data_seed {example.desc['data_seed']}"
    if folds is None:
        return f"no folds, with {seed}"
    group = f" grouped by {json.dumps(folds['group'])}" if "group" in folds else ""
    return f"{folds['k']} folds{group}, with {seed}"
