"""Validates a pipeline, plans its steps and takes its snapshot, without writing anything."""

from __future__ import annotations

import dataclasses
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dasktrain.core.state.events import PipelineStored
from dasktrain.core.state.run_state import Inputs, RunState
from dasktrain.errors import InputError
from dasktrain.launch.request import PipelineSource
from dasktrain.project import data_files
from dasktrain.project.command_files import ExtraFiles
from dasktrain.project.snapshot import Snapshot
from dasktrain.protocol.masking import Mask
from dasktrain.spec.checks.validation import blame, validate_plans
from dasktrain.spec.load.resolving import resolve_pipeline
from dasktrain.spec.pipeline import PipelineSpec
from dasktrain.spec.planning.dependencies import RUN_FOLDER, parent_names
from dasktrain.spec.planning.plan import FolderModel, StepPlan, commands_of, plan_steps
from dasktrain.spec.planning.settling import Settled, settled
from dasktrain.spec.schema.settings import KeyPath, suggest
from dasktrain.spec.schema.trainer_defaults import FOR_NEW_RUNS, TrainerDefaults
from dasktrain.store.layout import RunFolder
from dasktrain.store.models_folder import read_models


@dataclass(frozen=True)
class Candidate:
    """A valid pipeline with its code, and the folder that it is to run in."""

    source: PipelineSource
    data: dict[str, Any]
    folder: RunFolder
    plans: dict[str, StepPlan]
    snapshot: Snapshot
    unsettled: dict[str, Any]
    """`data`, with `auto` where that was written."""
    settled: list[Settled]

    def as_settled_in(self, run: RunState | None) -> Candidate:
        """With each `auto`, and each corrected default, as it was when `run` was made."""
        if run is None:
            return self
        folders = {name: plan.folder for name, plan in self.plans.items()}
        is_bound = run.holds_results and _uses_trainer(run.inputs.plans)
        defaults = run.inputs.pipeline.trainer_defaults if is_bound else FOR_NEW_RUNS
        scored_by_last = [
            name
            for name, plan in run.inputs.plans.items()
            if run.holds_results and _lacks_score(plan)
        ]
        data, plans, choices = _settled(
            self.unsettled, folders, run.inputs.stored.settled, defaults, scored_by_last
        )
        return dataclasses.replace(self, data=data, plans=plans, settled=choices)

    def inputs(self, known: Mapping[str, data_files.Stamp], *, smoke: bool = False) -> Inputs:
        """What a run would store. Data files are hashed, unless `known` has them unchanged."""
        files = {}
        for path, named in named_paths(self.plans):
            try:
                for name in data_files.expand(self.source.project, named):
                    files[name] = data_files.stamp(self.source.project, name, known)
            except InputError as error:
                raise self.source.document.error(path, str(error)) from None
        stored = PipelineStored(
            time=0.0,
            revision=1,
            pipeline=self.data,
            project=str(self.source.project),
            snapshot=self.snapshot.name,
            sources=self.snapshot.hashes,
            files=files,
            folders={
                name: [dataclasses.asdict(model) for model in plan.folder]
                for name, plan in self.plans.items()
                if plan.folder
            },
            smoke=smoke,
            commit=_git_commit(self.source.project),
            settled=self.settled,
        )
        return Inputs(stored)


def _git_commit(project: Path) -> str | None:
    command = ["git", "-C", str(project), "rev-parse", "--verify", "--quiet", "HEAD"]
    try:
        found = subprocess.run(command, capture_output=True, check=False)
    except OSError:  # git is not installed
        return None
    return found.stdout.decode().strip() or None


def named_paths(plans: Mapping[str, StepPlan]) -> Iterator[tuple[KeyPath, str]]:
    """Each data path that a pipeline names, in `files` or a built-in data type, with its key."""
    for position, named in enumerate(next(iter(plans.values())).pipeline.files):
        yield ("files", position), named
    seen = set()
    for plan in plans.values():
        for example in plan.examples:
            for key, named in example.work.data_paths():
                if named not in seen:
                    seen.add(named)
                    yield blame(plan, example, key), named


def prepare(source: PipelineSource, out: Path | None) -> Candidate:
    document = source.document
    data = resolve_pipeline(document, source.default_name)
    pipeline = PipelineSpec.model_validate(data)
    if pipeline.project:
        named = Path(os.path.realpath(source.project / os.path.expanduser(pipeline.project)))
        if not named.is_dir():
            problem = f"{named} is not a folder; this path starts at {source.project}"
            raise document.error(("project",), problem)
        source = dataclasses.replace(source, project=named)
    project = source.project
    folder = RunFolder((out or project / "runs" / pipeline.name).expanduser().resolve())
    folders: dict[str, list[FolderModel]] = {}
    for position, step in enumerate(pipeline.steps):
        if step.models_folder and not parent_names(pipeline, position):
            try:
                path = folder.locate(step.models_folder, project)
                if path.is_relative_to(folder.output):
                    raise InputError(_own_output(pipeline, position))
                folders[step.name] = read_models(path, project)
            except InputError as error:
                raise document.error(("steps", position, "models_folder"), str(error)) from None
    plans = plan_steps(pipeline, folders)
    validate_plans(plans, document)
    if pipeline.backup:
        _check_backup(source, pipeline.backup, folder)
    script = source.script
    if script and f'"{script.stem}:' in str(data).replace("'", '"'):
        script = None  # it is imported by name, like any other module
    commands = commands_of(plans)
    if script and any(script.name in work.words("run") for work in commands):
        script = None
    for position, name in enumerate(pipeline.writable):
        if (project / name).is_file():
            problem = f"{name} is a file; move it to a folder of its own, and name that"
            raise document.error(("writable", position), problem)
    others = ExtraFiles(project, commands) if commands else None
    snapshot = Snapshot.take(project, source.objects, script, others, pipeline.writable)
    _refuse_secrets_in(snapshot, pipeline.secrets)
    final, plans, choices = _settled(data, folders, (), FOR_NEW_RUNS, (), plans)
    return Candidate(source, final, folder, plans, snapshot, data, choices)


def _refuse_secrets_in(snapshot: Snapshot, secrets: Sequence[str]) -> None:
    for secret in filter(os.environ.get, secrets):
        mask = Mask({secret: os.environ[secret]}, {})
        for name, content in {**snapshot.sources, **snapshot.objects}.items():
            if mask.data(content) != content:
                raise InputError(
                    f"{name} holds the value of the secret {secret}, and the run would store it. "
                    "Have it read the variable, or list it in .gitignore if trials do not use it"
                )


def _settled(
    data: dict[str, Any],
    folders: Mapping[str, Sequence[FolderModel]],
    earlier: Sequence[Settled],
    defaults: TrainerDefaults,
    scored_by_last: Sequence[str],
    plans: dict[str, StepPlan] | None = None,
) -> tuple[dict[str, Any], dict[str, StepPlan], list[Settled]]:
    """`plans` are those of `data`, if they have been made already."""
    plans = plans or plan_steps(PipelineSpec.model_validate(data), folders)
    data, choices = settled(data, plans, earlier)
    if uses_trainer := _uses_trainer(plans):
        data["trainer_defaults"] = defaults.model_dump() | data.get("trainer_defaults", {})
    unscored = [n for n, plan in plans.items() if _lacks_score(plan) and n not in scored_by_last]
    data["steps"] = [s | {"score": "saved"} if s["name"] in unscored else s for s in data["steps"]]
    if choices or uses_trainer or unscored:
        plans = plan_steps(PipelineSpec.model_validate(data), folders)
    return data, plans, choices


def _lacks_score(plan: StepPlan) -> bool:
    """Whether a step of functions or commands has no `score`. The trainer's need none."""
    is_trainers = all(example.work.picks_best_epoch for example in plan.examples)
    return "score" not in plan.step.model_fields_set and not is_trainers


def _uses_trainer(plans: Mapping[str, StepPlan]) -> bool:
    works = (example.work for plan in plans.values() for example in plan.examples)
    return any(work.kind == "trainer" for work in works)


def _own_output(pipeline: PipelineSpec, position: int) -> str:
    """The error for a `models_folder` in this run's `output/` that no earlier step fills."""
    if pipeline.steps[position].type == "search":
        return "a search takes its descs from before the run; name a folder outside it"
    earlier = [f"{RUN_FOLDER}/output/{step.name}" for step in pipeline.steps[:position]]
    written = pipeline.steps[position].models_folder
    return f'"{written}" is not the folder of an earlier step; {suggest(written, earlier)}'


def _check_backup(source: PipelineSource, url: str, folder: RunFolder) -> None:
    from dasktrain.store.backup import check_target

    try:
        check_target(url, source.project, folder)
    except InputError as error:
        raise source.document.error(("backup",), str(error)) from None
