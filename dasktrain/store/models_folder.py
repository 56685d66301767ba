"""Reading a `models_folder`: another run's step folder, or a folder of JSON descs."""

from __future__ import annotations

import os
from pathlib import Path

from pydantic import ValidationError

from dasktrain.disk import natural_order, sha256_of
from dasktrain.errors import InputError
from dasktrain.project.markers import REPORTS
from dasktrain.protocol.members import has_members
from dasktrain.spec.load.yaml_file import read_file
from dasktrain.spec.pipeline import Layer
from dasktrain.spec.planning.plan import FolderModel
from dasktrain.spec.schema.settings import explain
from dasktrain.store.layout import RunFolder
from dasktrain.store.models import files_for_children
from dasktrain.store.reading import RunReader

_NON_DESC_PREFIXES = ("hps_", "performance_")


def read_models(path: Path, project: Path) -> list[FolderModel]:
    if not path.is_dir():
        raise InputError(f"{path} is not a folder; name a step's folder, or one of JSON descs")
    is_step = (path / REPORTS).exists() and (path.parent.parent / REPORTS).exists()
    models = _read_step_folder(path, project) if is_step else _read_desc_files(path, project)
    if not models:
        raise InputError(f"{path} holds no desc; name a step's folder, or one of JSON descs")
    return models


def _read_step_folder(path: Path, project: Path) -> list[FolderModel]:
    folder, name = RunFolder(path.parent.parent), path.name
    run = RunReader(folder).read()
    if name not in run.inputs.plans or not run.is_finished(name):
        raise InputError(f"{path} is a step that has not finished; let its run finish first")
    models = []
    for trial in run.kept(name):
        trial_folder, weights = folder.trial(name, trial), folder.weights(name, trial)
        if weights and not weights.exists():
            raise InputError(f"{weights} is missing; `dasktrain resume {folder.root}` remakes it")
        models.append(
            FolderModel(
                name=f"desc_{trial.number}",
                desc=trial.plan.desc,
                hps=trial.plan.hps,
                performance=trial.performance,
                objectives=run.inputs.plans[name].objectives,
                step_name=name,
                worker_id=trial.number,
                folder=os.path.relpath(trial_folder, project),
                weights=trial.weights,
                files=sorted(files_for_children(folder, name, trial)),
                content=sha256_of(weights) if weights else "",
                has_members=bool(weights and has_members(weights)),
            )
        )
    return models


def _read_desc_files(path: Path, project: Path) -> list[FolderModel]:
    files = [
        file
        for file in sorted(path.glob("*.json"), key=lambda file: natural_order(file.name))
        if not file.name.startswith((".", *_NON_DESC_PREFIXES))
        and file.name not in ("reports.json", "set_aside.json")
    ]
    models = []
    for position, file in enumerate(files):
        document = read_file(file)
        try:
            desc = Layer.model_validate(document.data).layer
        except ValidationError as error:
            raise document.errors(explain(error, document.data)) from None
        weights = path / f"{file.stem.replace('desc_', 'model_', 1)}.pt"
        found = [weights.name] if weights.is_file() else []
        models.append(
            FolderModel(
                name=file.stem,
                desc=desc,
                step_name=path.name,
                worker_id=position,
                folder=os.path.relpath(path, project),
                weights=weights.name if found else None,
                files=found,
                content=sha256_of(weights) if found else "",
            )
        )
    return models
