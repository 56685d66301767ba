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
from dasktrain.project.snapshot import ExtraFiles, Snapshot
from dasktrain.protocol.masking import Mask
from dasktrain.spec.checks.validation import blame, validate_plans
from dasktrain.spec.load.resolving import resolve_pipeline
from dasktrain.spec.pipeline import PipelineSpec
from dasktrain.spec.planning.auto import Settled, settled
from dasktrain.spec.planning.dependencies import RUN_FOLDER, parent_names
from dasktrain.spec.planning.plan import FolderModel, StepPlan, plan_steps
from dasktrain.spec.schema.settings import KeyPath, suggest
from dasktrain.spec.schema.trainer_defaults import FOR_NEW_RUNS
from dasktrain.store.layout import RunFolder
from dasktrain.store.models_folder import read_models


@dataclass(frozen=True)
class Candidate:
    """A validated pipeline with its code snapshot and run folder, before anything is stored."""

    source: PipelineSource
    data: dict[str, Any]
    folder: RunFolder
    plans: dict[str, StepPlan]
    snapshot: Snapshot
    settled: Sequence[Settled] = ()
    unsettled: Candidate | None = None
    """The candidate as it was before `sampler: auto`, `pruner: auto` and defaults were resolved."""

    def as_settled_in(self, run: RunState | None) -> Candidate:
        """A copy with `auto` and the stored defaults resolved as in `run`, or as for a new run."""
        written = self.unsettled or self
        plans = written.plans
        data, choices = settled(written.data, plans, run.inputs.stored.settled if run else ())
        defaults, unscored = FOR_NEW_RUNS, _lacking_score(plans)
        if run and run.holds_results:  # its results bind it to the defaults that it began with
            unscored -= _lacking_score(run.inputs.plans)
            if _uses_trainer(run.inputs.plans):
                defaults = run.inputs.pipeline.trainer_defaults
        if uses_trainer := _uses_trainer(plans):
            data["trainer_defaults"] = defaults.model_dump() | data.get("trainer_defaults", {})
        for step in data["steps"]:
            if step["name"] in unscored:
                step["score"] = "saved"
        if choices or uses_trainer or unscored:
            folders = {name: plan.folder for name, plan in plans.items()}
            plans = plan_steps(PipelineSpec.model_validate(data), folders)
        return dataclasses.replace(self, data=data, plans=plans, settled=choices, unsettled=written)

    def inputs(self, known: Mapping[str, data_files.Stamp], *, smoke: bool = False) -> Inputs:
        """The inputs that the run would store. Files are hashed unless unchanged since `known`."""
        files = {}
        for path, named in named_paths(self.plans):
            with self.source.document.blaming(path):
                for name in data_files.expand(self.source.project, named):
                    files[name] = data_files.stamp(self.source.project, name, known)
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
            settled=list(self.settled),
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
    """The key and path of each input file or folder named in `files` or by built-in data."""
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
            with document.blaming(("steps", position, "models_folder")):
                path = folder.locate(step.models_folder, project)
                if path.is_relative_to(folder.output):
                    raise InputError(_own_output(pipeline, position))
                folders[step.name] = read_models(path, project)
    plans = plan_steps(pipeline, folders)
    validate_plans(plans, document)
    if pipeline.backup:
        from dasktrain.store.backup import check_target

        with document.blaming(("backup",)):
            check_target(pipeline.backup, project, folder)
    script = source.script
    if script and f'"{script.stem}:' in str(data).replace("'", '"'):
        script = None  # the script is imported by name, so the snapshot must include it
    programs = [work for plan in plans.values() for work in plan.works if work.is_subprocess]
    if script and any(script.name in work.code for work in programs):
        script = None
    for position, name in enumerate(pipeline.writable):
        if (project / name).is_file():
            problem = f"{name} is a file; move it to a folder of its own, and name that"
            raise document.error(("writable", position), problem)
    others = ExtraFiles(project, programs) if programs else None
    snapshot = Snapshot.take(project, source.objects, script, others, pipeline.writable)
    _refuse_secrets_in(snapshot, pipeline.secrets)
    return Candidate(source, data, folder, plans, snapshot).as_settled_in(None)


def _refuse_secrets_in(snapshot: Snapshot, secrets: Sequence[str]) -> None:
    for secret in filter(os.environ.get, secrets):
        mask = Mask({secret: os.environ[secret]}, {})
        for name, content in {**snapshot.sources, **snapshot.objects}.items():
            if mask.data(content) != content:
                raise InputError(
                    f"{name} holds the value of the secret {secret}, and the run would store it. "
                    "Have it read the variable, or list it in .gitignore if trials do not use it"
                )


def _lacking_score(plans: Mapping[str, StepPlan]) -> set[str]:
    """The names of the function and command steps that do not set `score`."""
    unset = (plan for plan in plans.values() if "score" not in plan.step.model_fields_set)
    return {plan.name for plan in unset if not all(work.picks_best_epoch for work in plan.works)}


def _uses_trainer(plans: Mapping[str, StepPlan]) -> bool:
    return any(work.uses_trainer_defaults for plan in plans.values() for work in plan.works)


def _own_output(pipeline: PipelineSpec, position: int) -> str:
    """The error for a `models_folder` in this run's `output/` that no earlier step fills."""
    if pipeline.steps[position].type == "search":
        return "a search takes its descs from before the run; name a folder outside it"
    earlier = [f"{RUN_FOLDER}/output/{step.name}" for step in pipeline.steps[:position]]
    written = pipeline.steps[position].models_folder
    return f'"{written}" is not the folder of an earlier step; {suggest(written, earlier)}'
