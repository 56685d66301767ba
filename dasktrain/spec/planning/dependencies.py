"""The dependencies between pipeline steps: each step's parents, and the steps it waits for."""

from __future__ import annotations

import posixpath

from dasktrain.spec.pipeline import PipelineSpec
from dasktrain.spec.schema.settings import Problems, suggest

RUN_FOLDER = "{local_base_path}"
"""The placeholder for the run folder in a path that a pipeline names."""


def parent_names(pipeline: PipelineSpec, position: int) -> list[str]:
    """The names of the steps whose kept trials are the parents of the step at `position`."""
    step = pipeline.steps[position]
    if step.type == "search":
        return []
    if step.models_folder:
        folder = posixpath.normpath(step.models_folder)
        return [
            each.name for each in pipeline.steps if folder == f"{RUN_FOLDER}/output/{each.name}"
        ]
    if "from_" in step.model_fields_set:
        return step.from_ or []
    return _step_before(pipeline, position)


def awaited_names(pipeline: PipelineSpec, position: int) -> list[str]:
    """The steps that must finish before the step at `position` begins."""
    after = pipeline.steps[position].after
    named = _step_before(pipeline, position) if after is None else after
    return list(dict.fromkeys([*named, *parent_names(pipeline, position)]))


def uses_after(pipeline: PipelineSpec) -> bool:
    """Whether any step sets `after`. If none does, the steps run one after another."""
    return any(step.after is not None for step in pipeline.steps)


def dependency_problems(pipeline: PipelineSpec, position: int) -> Problems:
    """A problem for each name in `after` or among the parents that is not an earlier step.

    Allowing only earlier steps also rules out cycles.
    """
    step, names = pipeline.steps[position], [each.name for each in pipeline.steps]
    parents_key = "models_folder" if step.models_folder else "from"
    for key, named in (("after", step.after), (parents_key, parent_names(pipeline, position))):
        for place, name in enumerate(named or ()):
            if name in names[:position]:
                continue
            if name not in names and "," in name:
                advice = f"write several steps as a list: [{name}]"
            elif name not in names:
                advice = suggest(name, names[:position])
            elif cycle := _waiting_chain(pipeline, name, step.name):
                advice = f"the steps would wait in a cycle: {' -> '.join([step.name, *cycle])}"
            else:
                advice = f'move it above "{step.name}"'
            path = (key, place) if len(named or ()) > 1 else (key,)
            yield path, f'"{name}" is not an earlier step; {advice}'


def _step_before(pipeline: PipelineSpec, position: int) -> list[str]:
    return [pipeline.steps[position - 1].name] if position else []


def _waiting_chain(pipeline: PipelineSpec, start: str, end: str) -> list[str] | None:
    """A shortest chain of steps from `start` to `end`, in which each waits for the next."""
    positions = {step.name: position for position, step in enumerate(pipeline.steps)}
    chains, seen = [[start]], {start}
    for chain in chains:
        if chain[-1] == end:
            return chain
        for name in awaited_names(pipeline, positions[chain[-1]]):
            if name in positions and name not in seen:
                seen.add(name)
                chains.append([*chain, name])
    return None
