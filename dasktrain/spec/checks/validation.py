"""Validation of a planned pipeline, as far as it needs neither files nor the user's code."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from pydantic import ValidationError

from dasktrain.errors import SettingError
from dasktrain.spec.checks.several_models import ensemble_problems, example_problems
from dasktrain.spec.document import Document
from dasktrain.spec.plain import MISSING, look_up
from dasktrain.spec.planning.auto import AUTO
from dasktrain.spec.planning.dependencies import dependency_problems
from dasktrain.spec.planning.grid import MAX_FORBIDDEN, MAX_GRID
from dasktrain.spec.planning.limits import size_problems
from dasktrain.spec.planning.plan import DESC_CHOICE, Example, StepPlan
from dasktrain.spec.schema.algorithms import PRUNERS, SAMPLERS
from dasktrain.spec.schema.settings import Component, KeyPath, Problems, Settings, explain, suggest
from dasktrain.spec.schema.space import space_problems
from dasktrain.spec.schema.trainer import Trainer
from dasktrain.spec.work import DESC_KEYS, WORK_KEYS, work_of


def validate_plans(plans: Mapping[str, StepPlan], document: Document) -> None:
    """Raise `InputError` with the problems of the first step that has any."""
    for position, plan in enumerate(plans.values()):
        # Each check assumes that the checks before it have passed.
        for check in (
            lambda plan: dependency_problems(plan.pipeline, plan.position),
            *(_parents, _space, size_problems),
            *(_search, _joined_objectives, _objectives, ensemble_problems),
        ):
            try:
                problems = [(("steps", position, *path), text) for path, text in check(plan)]
            except SettingError as error:
                problems = [(("steps", position, "space", error.key), error.problem)]
            if problems:
                raise document.errors(problems)
        for example in plan.examples:
            found = list(_desc(plan, example))
            if found:
                is_join = len(plan.parent_steps) > 1
                whose = f' (for the trials from "{example.parent_step}")' if is_join else ""
                raise document.errors((blame(plan, example, k), text + whose) for k, text in found)
            if conflicts := [*example.work.step_problems(plan), *example_problems(plan, example)]:
                raise document.errors(
                    (("steps", position, *path), text) for path, text in conflicts
                )


def blame(plan: StepPlan, example: Example, key: str) -> KeyPath:
    """The pipeline key to report for a bad setting of a trial: the one that supplied its value."""
    here: KeyPath = ("steps", plan.position)
    if plan.step.folds and plan.step.folds.group and key == "data.group":
        return (*here, "folds", "group")
    parts: KeyPath = tuple(int(part) if part.isdigit() else part for part in key.split("."))
    for searched in (example.space_key, *plan.step.space):
        if searched in plan.step.space and f"{key}.".startswith(f"{searched}."):
            return (*here, "space", searched)
    layers = [(here, plan.step.layer)]
    if plan.step.units and example.unit is not None:
        layers.insert(0, ((*here, "units", example.unit), plan.step.units[example.unit].layer))
    layers.append((("defaults",), plan.pipeline.defaults.layer))
    for length in range(len(parts), 0, -1):
        for path, layer in layers:
            if look_up(layer, ".".join(map(str, parts[:length]))) is not MISSING:
                return (*path, *parts)
    return (*here, *parts)


def _parents(plan: StepPlan) -> Problems:
    step = plan.step
    if plan.needs_parent_weights and not plan.parent_steps and not plan.folder:
        if "from_" in step.model_fields_set and plan.position:
            yield ("from",), "this step needs trained weights; name a step, or give models_folder"
        else:
            key = "type" if plan.evaluates else "init"
            folder = "" if step.type == "ensemble" else ", or give models_folder"
            yield (key,), f"needs trained weights; put a step before this one{folder}"
    elif plan.needs_parent_weights:
        for model in plan.folder:
            if model.weights is None and work_of(model.desc).rebuilds_model:
                yield ("models_folder",), f"{model.name} has no weights; name a step's folder"
    if step.take and {parent.step.type for parent in plan.parent_steps} != {"search"}:
        yield ("take",), "takes the best trials of a search; name one in from"
    if step.export and isinstance(step.export.ids, dict) and step.units:
        units = [unit.name for unit in step.units]
        for name in step.export.ids.keys() - units:
            yield ("export", "ids", name), f"is not a unit of this step; {suggest(name, units)}"
        for name in units:
            if len(step.export.ids.get(name, ())) < step.repeats:
                yield ("export", "ids"), f'needs {step.repeats} for "{name}", one for each repeat'


def _space(plan: StepPlan) -> Problems:
    for key in plan.step.space:
        root, *rest = key.split(".")
        if root not in DESC_KEYS or not all(rest):
            trainer = "trainer" if root in Trainer.model_fields else "trainer.optimizer"
            known = [f"{top}.{key}" for top in ("params", "model", trainer)]
            hint = f"start it with its section, as in {' or '.join(known)}"
            yield ("space", key), f"is not a dotted key of a desc; {hint}"
    yield from space_problems(plan.domains, plan.step.forbid, plan.step.try_first)


def _search(plan: StepPlan) -> Problems:
    step = plan.step
    if step.type != "search":
        return
    yield from _algorithm("sampler", plan.sampler, SAMPLERS)
    if step.pruner:
        yield from _algorithm("pruner", step.pruner, PRUNERS)
    if plan.sampler.type == "grid":
        if step.learn_from:
            yield ("learn_from",), "cannot guide a grid, which tries every point; use sampler: auto"
        for key, domain in step.space.items():
            if domain.is_continuous:
                yield ("space", key), "a grid cannot cover a continuous range; use choice or a step"
        if plan.size is None and plan.space.is_finite:
            passed = f"the grid would skip more than {MAX_FORBIDDEN:,} forbidden points"
            yield ("forbid",), f"{passed}, which is the limit; narrow the space instead"
        elif plan.size and plan.size > MAX_GRID and not step.trials:
            yield ("space",), f"the grid has over {MAX_GRID:,} points; shrink it, or set trials"
    elif not (step.trials or step.time_budget or step.epoch_budget) and step.target is None:
        ends = "a grid, a time_budget, an epoch_budget or a target"
        yield ("trials",), f"is required, unless {ends} ends the search"
    if plan.size == 0:
        yield ("forbid",), "forbids every point of the space; allow at least one"
    for position, partial in enumerate(step.try_first):
        point = plan.space.with_conditions(partial)
        if plan.space.forbids(point) or not all(plan.domains[k].applies(point) for k in point):
            yield ("try_first", position), "is ruled out by forbid or by a when; change one"
    if plan.trials and len(step.try_first) > plan.trials:
        yield ("try_first",), f"has more points than the {plan.trials} trials; raise trials"
    for work in plan.works:
        foreign = set(WORK_KEYS) - set(work.own_keys())
        for key in step.space:
            if key != DESC_CHOICE and key.split(".")[0] in foreign:
                use = work.searchable
                yield ("space", key), f"would have no effect on this kind of trial; search {use}"


def _algorithm(key: str, component: Component, builtin: Mapping[str, type[Settings]]) -> Problems:
    if not component.is_builtin:
        return
    if component.type == AUTO:
        if component.arguments:
            way = "`dasktrain check` says what it stands for; write that out to change it"
            yield (key,), f"auto takes no arguments; {way}"
        return
    if component.type not in builtin:
        advice = suggest(component.type, [*builtin, AUTO])
        yield (key,), f'unknown {key} "{component.type}"; {advice}'
        return
    try:
        builtin[component.type].model_validate(component.arguments)
    except ValidationError as error:
        yield from (((key, *path), text) for path, text in explain(error, component.arguments))


def _joined_objectives(plan: StepPlan) -> Problems:
    """Require `objectives` on a step that ranks trials, if its parent steps share none."""
    if len(plan.parent_steps) < 2 or plan.given_objectives:
        return
    picks_best_epoch = plan.step.type in ("train", "ensemble") and bool(plan.objectives)
    all_use_the_default = plan.objectives and all(
        plan.objectives.items() <= parent.objectives.items() for parent in plan.parent_steps
    )
    if (picks_best_epoch or isinstance(plan.step.keep, int)) and not all_use_the_default:
        theirs = "; ".join(
            f"{parent.name} has {', '.join(parent.objectives) or 'none'}"
            for parent in plan.parent_steps
        )
        yield ("objectives",), f"is required, since the steps in from share none ({theirs})"


def _objectives(plan: StepPlan) -> Problems:
    if not plan.objectives and plan.step.type == "search":
        advice = "add, say, objectives: {loss: min}"
        yield ("objectives",), f"a function or command search needs them; {advice}"
    elif not plan.objectives and isinstance(plan.step.keep, int):
        yield ("keep",), "has nothing to rank by; add objectives"
    elif not plan.objectives and plan.step.score not in ("saved", "last"):
        yield ("score",), "has no metric to select by; add objectives"
    if plan.step.progress in plan.objectives:
        yield ("progress",), "is an objective; name a counter, such as global_step"
    is_module = plan.step.export and plan.step.export.format == "module"
    if is_module and not all(work.rebuilds_model for work in plan.works):
        problem = "only the trainer can rebuild a module; any other model is exported as saved"
        yield ("export", "format"), problem


def _desc(plan: StepPlan, example: Example) -> Iterator[tuple[str, str]]:
    desc = example.desc
    for key in ("seed", "data_seed"):
        if type(desc[key]) is not int or desc[key] < 0:
            yield key, f"must be a whole number from 0, not {desc[key]!r}"
    yield from example.work.problems(plan.step.layer, evaluates=plan.evaluates)
