"""Checking a pipeline's imports and arguments in a runner process, before the run is created."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dasktrain.launch.preparing import Candidate
from dasktrain.master.notifier import notify_warnings
from dasktrain.project.code import ProjectCode
from dasktrain.protocol.runner_messages import (
    CheckAlgorithm,
    CheckDesc,
    Checked,
    CheckEnsemble,
    RunnerSetup,
)
from dasktrain.protocol.variables import Variables
from dasktrain.spec.checks.several_models import advice_on
from dasktrain.spec.checks.validation import blame
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.spec.schema.settings import KeyPath
from dasktrain.worker.preloading import preload_for
from dasktrain.worker.runners import Runner, RunnerDied, Runners
from dasktrain.worker.scratch import Scratch


@dataclass(frozen=True)
class Findings:
    """The messages from checking a valid pipeline's code."""

    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """Informational messages, which `dasktrain check` prints but a run does not."""


async def begin_check(
    candidate: Candidate, scratch: Scratch, runners: Runners, gpu_ids: tuple[str, ...]
) -> Runner:
    """Start the check in a runner, with a GPU if a trial might get one, as imports may need it."""
    snapshot = scratch.new_path("checked")
    candidate.snapshot.write(snapshot, sync=False)
    plans = list(candidate.plans.values())
    preload = min(preload_for(plan, candidate.snapshot.sources.get) for plan in plans)
    cpus = plans[0].step.resources.cpus  # so that the first step reuses the fork server
    devices = gpu_ids[:1] if any(plan.step.resources.gpus != 0 for plan in plans) else ()
    code = ProjectCode(snapshot, candidate.source.project, (), tuple(plans[0].pipeline.writable))
    setup = RunnerSetup(code, cpus, devices, variables=Variables.of(plans[0].pipeline))
    runner = await runners.start(setup, preload=preload)
    for message, _, _ in _checks(candidate):
        runner.send(message)
    return runner


async def finish_check(candidate: Candidate, runner: Runner, *, gpus_elsewhere: bool) -> Findings:
    """Wait for the check, and return its warnings. The first problem raises `InputError`.

    `gpus_elsewhere` says that this machine has no GPU and that other nodes are expected. Imports
    that need a GPU are then left for those nodes to check.
    """
    steps_by_warning: dict[str, dict[str, None]] = {}
    notes: dict[str, None] = {}
    try:
        for _, plan, position in _checks(candidate):
            try:
                found: Checked = await runner.receive()
            except RunnerDied as died:
                said = f"{died}\n{runner.log.tail(3000)}".rstrip()
                found = Checked(("type", f"while this step's code was imported, {said}"))
            if found.gpu_error and gpus_elsewhere and plan.step.resources.gpus != 0:
                why = f"its code needs a GPU to be imported ({found.gpu_error})"
                found = Checked(warnings=(f"{why}, so each node checks it instead",))
            if found.problem:
                path = _path(plan, position, found.problem[0])
                raise candidate.source.document.error(path, found.problem[1])
            notes |= dict.fromkeys(found.notes)
            for warning in found.warnings:
                steps_by_warning.setdefault(warning, {})[plan.name] = None
    finally:
        await runner.close()
    for plan in candidate.plans.values():
        for warning in advice_on(plan):
            steps_by_warning.setdefault(warning, {})[plan.name] = None
    warnings = [f"{', '.join(steps)}: {text}" for text, steps in steps_by_warning.items()]
    pipeline = next(iter(candidate.plans.values())).pipeline
    warnings += notify_warnings(pipeline, str(candidate.source.project))
    return Findings(tuple(warnings), tuple(notes))


def _checks(candidate: Candidate) -> Iterator[tuple[object, StepPlan, int | None]]:
    """Yield each check request for the runner, with its step and its example's index, if any."""
    for plan in candidate.plans.values():
        for position, example in enumerate(plan.examples):
            yield CheckDesc(example.desc, plan.evaluates, plan.objectives), plan, position
        if plan.step.type == "ensemble":
            parents = tuple(
                (step.name, example.trained_as.desc_of(0, example.desc), _trained_by(step))
                for step in plan.parent_steps
                for example in step.examples
            )
            yield CheckEnsemble(parents), plan, None
        for key, component in (("sampler", plan.step.sampler), ("pruner", plan.step.pruner)):
            if component and not component.is_builtin:
                yield CheckAlgorithm(key, component.type, component.arguments), plan, None


def _trained_by(plan: StepPlan) -> dict[str, str]:
    """The objectives under which the step's models were trained."""
    inherits_models = plan.evaluates and plan.parent_steps
    return _trained_by(plan.parent_steps[0]) if inherits_models else plan.objectives


def _path(plan: StepPlan, example: int | None, key: str) -> KeyPath:
    here = ("steps", plan.position)
    if key == "type":
        return here
    return (*here, key) if example is None else blame(plan, plan.examples[example], key)
