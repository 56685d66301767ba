"""The functions by which a runner checks and runs a command, as `runner.kinds.Kind` lists them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

from dasktrain.errors import Paused, Pruned, SettingError
from dasktrain.project.code import ProjectCode
from dasktrain.project.data_files import is_within
from dasktrain.protocol.attempt_types import Outcome
from dasktrain.runner.running_trial import RunningTrial
from dasktrain.scripts import params
from dasktrain.scripts.attempt import TEMPLATE, run_command
from dasktrain.scripts.process import missing_program, template_for
from dasktrain.spec.schema.command_line import placeholders_in
from dasktrain.spec.work import CommandWork, work_of


def references(work: CommandWork) -> list[str]:
    return []


def check(work: CommandWork, *, evaluates: bool, objectives: Mapping[str, str]) -> list[str]:
    if evaluates and not work.gets_parent_files:
        return ["the command does not get the model to score; give it {parent_model}"]
    return []


def describe(work: CommandWork) -> list[str]:
    return []


def check_node(work: CommandWork, code: ProjectCode, gpu_count: int) -> None:
    """Check the command's paths and program. GPUs are not checked, as it may use any library."""
    for key, path in work.paths.items():
        if is_within(f"{path}/", code.writable):
            why = "lies in a writable folder, so trials would take each other's; move it"
            raise SettingError(f"command.{key}", why)
    params.check_config(work, code)
    program, *arguments = work.words("run")
    if placeholders_in(program):
        return
    if problem := missing_program(program, code.snapshot, code.project):
        raise SettingError("command.run", problem)
    script = next(iter(arguments), "")
    places = (folder / script for folder in (code.snapshot, code.project))
    is_script = script.endswith((".py", ".sh")) and not placeholders_in(script)
    if is_script and not script.startswith("-") and not any(map(Path.is_file, places)):
        raise SettingError("command.run", params.missing_file(script, code))


def prepare(trial: RunningTrial) -> None:
    work = work_of(trial.desc)
    assert isinstance(work, CommandWork)
    trial.cache[TEMPLATE] = template_for(work, trial)


def entry(work: CommandWork, *, evaluates: bool) -> Callable[[RunningTrial], Outcome]:
    def run(trial: RunningTrial) -> Outcome:
        (trial.workspace / params.NOTES).unlink(missing_ok=True)
        try:
            outcome = run_command(work, trial)
        except (Pruned, Paused):
            params.confirm(work, trial)
            raise
        params.confirm(work, trial)
        return outcome

    return run
