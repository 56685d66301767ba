"""Choosing the model to export, and writing its folder whole or not at all."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dasktrain import disk
from dasktrain.core import planning
from dasktrain.core.cause import cause
from dasktrain.core.state.trial_state import TrialState
from dasktrain.errors import InputError
from dasktrain.handover.loader_settings import loader_settings
from dasktrain.handover.readme import Exported, readme
from dasktrain.master.assignments import changed_weights
from dasktrain.master.stored_code import StoredCode
from dasktrain.project.code import OBJECTS
from dasktrain.project.markers import EXPORT
from dasktrain.protocol.masking import Mask
from dasktrain.protocol.members import members_of
from dasktrain.protocol.runner_messages import FindHeldOut, RunnerSetup
from dasktrain.protocol.slot_messages import Preload
from dasktrain.protocol.trial_files import MODEL, MODEL_FILE
from dasktrain.protocol.variables import Variables
from dasktrain.results.run import describe
from dasktrain.spec.checks.credentials import credentials_in, is_credential_file
from dasktrain.spec.load.yaml_file import to_yaml
from dasktrain.spec.schema.data import ImagesData, builtin_data
from dasktrain.spec.schema.trainer_defaults import type_of
from dasktrain.store.layout import RunFolder, refuse_as_output
from dasktrain.store.models import recorded_hashes
from dasktrain.store.reading import RunReader, step_named, trial_named
from dasktrain.views.records import Describer, to_json
from dasktrain.views.repeats import branch_of, leading
from dasktrain.worker.runners import RunnerDied, Runners
from dasktrain.worker.scratch import Scratch

_HERE = Path(__file__).parent
_OF_THIS_LAB = ("project", "backup", "track", "notify", "queues")
"""The pipeline's keys that name its owner's folders and servers, and cannot change a result."""


def export(path: Path, target: Path, step: str | None, number: int | None) -> list[str]:
    """Write the folder `target`, and return what to tell the user."""
    describer = describe(RunReader(RunFolder.find(path)))
    step, trial = _chosen(describer, step, number)
    refuse_as_output(target, "export")
    target = target.resolve()
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{target} is not an empty folder; name a new one")
        with contextlib.closing(Scratch()) as scratch, _filling(target) as partial:
            notes = _Writer(describer, step, trial, scratch, partial).write()
    except OSError as error:
        raise InputError(f"{error.filename or target}: {error.strerror}") from None
    branch = branch_of(describer.run, step, trial)
    name = " ".join(
        filter(None, (step, trial.label, trial.plan.unit, branch and f"(from {branch})"))
    )
    return [
        *notes,
        f"Exported {name} to {target}; its README.md says how to load it",
    ]


@contextlib.contextmanager
def _filling(target: Path) -> Iterator[Path]:
    """A folder whose files move into `target` at the end. A shell may be standing in `target`."""
    is_new = not target.exists()
    (partial := target / ".partial").mkdir(parents=True)
    try:
        yield partial
        for entry in sorted(partial.iterdir(), key=lambda each: each.name == "README.md"):
            entry.rename(target / entry.name)
    except BaseException:
        disk.remove(target if is_new else partial)
        raise
    partial.rmdir()


def _chosen(describer: Describer, step: str | None, number: int | None) -> tuple[str, TrialState]:
    """The named trial, or else the best one that has a model, of the setting with the best mean."""
    run = describer.run

    def has_model(name: str, trial: TrialState) -> bool:
        if trial.status != "finished" or trial.number not in run.steps[name].trials:
            return False
        return bool(planning.holder_of_weights(run, run.inputs.plans[name], trial)[1].weights)

    def best(name: str) -> TrialState | None:
        kept = [trial for trial in run.kept(name) if has_model(name, trial)]
        settings = (set(setting.trials) for setting in leading(run, name))
        return next((trial for repeats in settings for trial in kept if trial in repeats), None)

    step = step or next(filter(best, reversed(run.inputs.plans)), None)
    if step is None:
        raise InputError(f"{describer.folder.root} has no saved model yet")
    step_named(run, step)
    trial = best(step) if number is None else trial_named(run, step, number)
    if trial is None or not run.is_current(step) or not has_model(step, trial):
        name = f'step "{step}"' if trial is None else f"{step} {trial.label}"
        raise InputError(f"{name} has no model: it has saved none, or none that was kept")
    return step, trial


class _Writer:
    def __init__(
        self, describer: Describer, step: str, trial: TrialState, scratch: Scratch, folder: Path
    ) -> None:
        run = describer.run
        self._describer, self._scratch, self._folder = describer, scratch, folder
        self._step, self._trial = step, trial
        self._holder_step, self._holder = planning.holder_of_weights(
            run, run.inputs.plans[step], trial
        )
        self._stored = StoredCode(describer.folder, run, trial, scratch.new_path("project"))
        pipeline = self._stored.run.inputs.pipeline
        secrets = {name: os.environ[name] for name in pipeline.secrets if os.environ.get(name)}
        self._variables, self._mask = Variables(pipeline.env, secrets), Mask(secrets, os.environ)
        self._notes: list[str] = []

    def write(self) -> list[str]:
        (self._folder / EXPORT).touch()
        model = self._write_model()
        self._write_code()
        record = self._describer.recorder(self._step)(self._trial) | {"weights_file": model.name}
        self._write_text("record.json", to_json(record, indent=2))
        pipeline = self._stored.run.inputs.stored.pipeline
        shared = {key: value for key, value in pipeline.items() if key not in _OF_THIS_LAB}
        self._write_text("pipeline.yaml", to_yaml(shared))
        self._write_text("requirements.txt", "\n".join(self._requirements()))
        settings = self._write_loader(model) if self._holder.work.rebuilds_model else None
        trial, is_pickled = self._trial, any((self._stored.code.snapshot / OBJECTS).glob("*"))
        exported = Exported(self._describer, self._step, trial, model.name, settings, is_pickled)
        for name in self._importing_dasktrain() if settings else ():
            self._notes.append(f"{name} imports dasktrain; its reader has to remove that line")
        self._write_text("README.md", readme(exported))
        return self._notes

    def _write_model(self) -> Path:
        holder, home = self._holder, self._describer.folder.trial(self._holder_step, self._holder)
        assert holder.weights is not None
        for name, recorded in recorded_hashes(holder):
            if not (home / name).exists() or disk.sha256_of(home / name) != recorded:
                raise InputError(changed_weights(home / name))
        source = home / holder.weights
        model = self._folder / f"model{holder.weights.removeprefix(MODEL)}"
        if source.is_dir():
            shutil.copytree(source, model, copy_function=disk.copy_file)
        else:
            disk.copy_file(source, model)
        if holder.work.rebuilds_model and (home / MODEL_FILE).is_file():
            disk.copy_file(home / MODEL_FILE, self._folder / MODEL_FILE)
        return model

    def _write_code(self) -> None:
        snapshot = self._stored.code.snapshot
        (self._folder / "code").mkdir()
        for name in self._stored.run.inputs.stored.sources:
            if is_credential_file(name, content := (snapshot / name).read_bytes()):
                continue  # an old release may have stored it
            (copy := self._folder / "code" / name).parent.mkdir(parents=True, exist_ok=True)
            self._write_text(f"code/{name}", content.decode("latin-1"), "latin-1")
            shutil.copymode(snapshot / name, copy)
            disk.restrict_like(copy, snapshot / name)

    def _write_text(self, name: str, text: str, encoding: str = "utf-8") -> None:
        """Write a file, with stars in place of the credentials in it."""
        text = text if name.startswith("code/") else f"{text.rstrip()}\n"
        masked = text
        for start, end in credentials_in(text, is_python=name.endswith(".py")):
            masked = masked[:start] + "*" * (end - start) + masked[end:]
        content = self._mask.log(masked.encode(encoding, "backslashreplace"))
        if content != text.encode(encoding, "backslashreplace"):
            self._notes.append(f"{name} seems to hold a credential, which the export has as stars")
        (self._folder / name).write_bytes(content)

    def _importing_dasktrain(self) -> Iterator[str]:
        """The modules of the model and the data that import dasktrain at their top level."""
        desc = self._trial.plan.desc
        for module in {type_of(desc[key]).partition(":")[0] for key in ("model", "data")}:
            file = self._folder / "code" / f"{module.replace('.', '/')}.py"
            if file.is_file() and re.search(rb"(?m)^(import|from) dasktrain\b", file.read_bytes()):
                yield str(file.relative_to(self._folder))

    def _requirements(self) -> Iterator[str]:
        """The libraries that the user's code imports, without a local suffix such as `+cu128`."""
        seen = [e for t in (self._holder, self._trial) for p in t.trainings for e in p.environments]
        versions = {name: version for each in seen for name, version in each.packages.items()}
        names = {name for each in seen for name in each.direct} - {"dasktrain"}
        if self._holder.work.rebuilds_model:
            data = builtin_data(self._trial.plan.desc["data"])
            names |= {"torch", "numpy", *(["pandas"] if data else [])}
            names |= {"pillow"} if isinstance(data, ImagesData) else set()
        for name in sorted(names):
            yield f"{name}=={re.sub(r'[+].*', '', versions[name])}" if name in versions else name

    def _write_loader(self, model: Path) -> dict[str, Any]:
        members = members_of(self._trial.plan.desc, model, self._folder)
        settings = loader_settings(members, self._folder, self._stored.code.import_folders)
        settings["held_out"] = asyncio.run(self._held_out(members[0].desc, settings["members"][0]))
        self._write_text("load.json", to_json(settings))
        shutil.copyfile(_HERE / "load.py.template", self._folder / "load.py")
        if any(":" not in each["model"] for each in settings["members"]):
            shutil.copyfile(_HERE.parent / "training/models.py", self._folder / "builtin_models.py")
        return settings

    async def _held_out(self, desc: Any, member: dict[str, Any]) -> dict[str, list[Any]]:
        """The rows that the trainer drew for its scores. The user's data code runs in a sandbox."""
        about = member["about"]
        if not (builtin_data(desc["data"]) or about["val_split"]):
            return {}
        with contextlib.closing(Runners(self._scratch)) as runners:
            setup = RunnerSetup(self._stored.code, variables=self._variables)
            runner = await runners.start(setup, preload=Preload.NOTHING)
            try:
                found = self._stored.changed_data() or await runner.ask(FindHeldOut(desc, about))
            except RunnerDied as died:
                found = str(died)
            finally:
                await runner.close()
        if isinstance(found, str):
            self._notes.append(f"The export does not list the held-out rows: {cause(found)}")
            return {}
        return dict(found)
