"""Validation of steps whose trials yield several models: folds, repeated seeds and ensembles."""

from __future__ import annotations

import json
from collections.abc import Iterator

from dasktrain.spec.planning.plan import Example, StepPlan
from dasktrain.spec.schema.data import builtin_data
from dasktrain.spec.schema.settings import Problems
from dasktrain.spec.work import Work

MAX_SUBTRIALS = 1000


def example_problems(plan: StepPlan, example: Example) -> Problems:
    """Yield the step's keys that cannot work with the folds, seeds or ensemble of `example`."""
    yield from _subtrial_problems(plan, example.work)
    export, parent = plan.step.export, example.parent
    if export and export.format == "module" and example.has_members:
        yield ("export", "format"), "cannot export several models as one module; use state_dict"
    if parent is None:
        return
    if plan.evaluates:
        is_one_by_one = example.work.rebuilds_model and not example.work.averages_outputs
        if is_one_by_one and parent.has_members and not parent.subtrials:
            why = "loss: model and attacks score one model at a time"
            yield ("from",), f"{why}; name the step of this run that trained them"
    elif parent.is_ensemble and example.parent_step:
        yield ("from",), "an ensemble cannot be trained; name the step that made its models"
    elif plan.step.init == "parent" and (problem := _start_problem(plan, example, parent)):
        yield ("init",), problem


def _start_problem(plan: StepPlan, example: Example, parent: Example) -> str | None:
    """The reason why a trial cannot be initialized from its parent's weights, or `None`."""
    if parent.has_members and not (parent.subtrials and parent.subtrials == plan.parts):
        way = "give this step the same folds, and the step that trained them as its parent, or "
        is_possible = example.parent_step and parent.trained_as.seeds == 1
        return f"the parent has several models; {way if is_possible else ''}train from scratch"
    own, parents = example.work.data_split, parent.work.data_split
    is_split_alike = own == parents and example.trained_as == parent.trained_as
    if plan.step.folds and own and parents and own[0] == parents[0] and not is_split_alike:
        way = "give both steps the same folds, data_seed and held-out rows, or train from scratch"
        return f"the parent was trained on rows that these folds validate on; {way}"
    return None


def _subtrial_problems(plan: StepPlan, work: Work) -> Problems:
    folds, count = plan.step.folds, len(plan.parts)
    if count > MAX_SUBTRIALS:
        key = "folds" if folds else "repeats"
        yield (key,), f"makes {count:,} models of a trial; the limit is {MAX_SUBTRIALS:,}"
    if folds is None:
        return
    if work.data_split is None:
        for key in folds.model_dump(exclude={"k"}, exclude_none=True):
            yield ("folds", key), f"is for the trainer; a {work.kind} splits its data itself"
    elif folds.group and (data := builtin_data(work.desc["data"])) and data.group != folds.group:
        yield ("folds", "group"), f'differs from data.group, which is "{data.group}"'


def advice_on(plan: StepPlan) -> Iterator[str]:
    """Warnings about a step's settings that are valid but probably unintended."""
    step = plan.step
    epochs = [work.epochs for work in plan.works if not work.may_end_early]
    least = min((each or 1 for each in epochs), default=1) * (len(plan.parts) or 1)
    if step.epoch_budget and step.epoch_budget < 2 * least and least > 1:
        yield f"one trial takes {least:,} epochs, so the epoch_budget leaves little to search"
    restarting = next((work for work in plan.works if not work.can_checkpoint), None)
    if plan.parts and step.pruner and restarting:
        problem = "its subtrials pause at each rung, and restart if they have no checkpoint"
        yield f"{problem}; {restarting.how_to_checkpoint}"
    parents = plan.parent_steps
    if step.type == "ensemble" and len(parents) == 1 and parents[0].step.type == "search":
        keep = parents[0].step.keep or len(parents[0].objectives)
        if keep == parents[0].parts.seeds == 1:
            yield f"it has only one candidate; raise the keep of {parents[0].name}"
    if step.type == "train" and not (step.folds and step.folds.group):
        for each in plan.examples:
            group = each.parent and (each.parent.trained_as.folds or {}).get("group")
            if group and each.work.data_split and not builtin_data(each.desc["data"]):
                yield f'it fails if it holds out val, as that would split the groups of "{group}"'


def ensemble_problems(plan: StepPlan) -> Problems:
    """The problems of an ensemble step that can be found without loading its data or models."""
    if plan.step.type != "ensemble":
        return
    for key in plan.step.layer.keys() - {"trainer"}:
        yield (key,), "an ensemble takes its models as they were trained; remove it"
    for key in (plan.step.layer.get("trainer") or {}).keys() - {"metrics", "batch_size", "device"}:
        yield ("trainer", key), "an ensemble can set only metrics, batch_size and device"
    for metric in plan.objectives:
        if not metric.startswith("val_"):
            yield ("objectives",), f'an ensemble is chosen on val rows, so not by "{metric}"'
    splits: dict[str, str] = {}
    for step in plan.parent_steps:
        for parent in step.examples:
            if parent.is_ensemble:
                yield ("from",), f'"{step.name}" holds an ensemble; name the steps of its models'
                return
            if not parent.work.averages_outputs:
                what = parent.work.why_not_averaged
                yield ("from",), f'"{step.name}" has {what}, whose outputs cannot be combined'
                return
            splits.setdefault(_validation_split(parent), step.name)
    if len(splits) > 1:
        theirs = "; ".join(f"{name} has {split}" for split, name in splits.items())
        yield ("from",), f"its parents' folds or validation rows differ ({theirs})"


def _validation_split(example: Example) -> str:
    """A description of the settings that determine a model's validation rows."""
    folds, seed = example.trained_as.folds, f"data_seed {example.desc['data_seed']}"
    if folds is None:
        return f"no folds, with {seed}"
    group = f" grouped by {json.dumps(folds['group'])}" if "group" in folds else ""
    return f"{folds['k']} folds{group}, with {seed}"
