"""`export`: copies of a step's kept models under names of the user's choice."""

from __future__ import annotations

import asyncio
import itertools
import json
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

from dasktrain import disk
from dasktrain.core import planning
from dasktrain.core.state.run_state import RunState, keep_rule
from dasktrain.core.state.trial_state import TrialState
from dasktrain.errors import RunFailed
from dasktrain.master.assignments import changed_weights
from dasktrain.master.config import MasterConfig
from dasktrain.master.recorder import Recorder
from dasktrain.project.code import ProjectCode
from dasktrain.protocol.runner_messages import RunnerSetup, SaveModule
from dasktrain.protocol.slot_messages import Preload
from dasktrain.protocol.trial_files import MODEL
from dasktrain.spec.pipeline import Export
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.store.models import recorded_hashes
from dasktrain.views.records import Describer, to_json
from dasktrain.worker.runners import Runner, RunnerDied


async def export_step(
    recorder: Recorder, plan: StepPlan, export: Export, config: MasterConfig
) -> None:
    """Export the step's kept models, skipping those whose export is already complete."""
    run, stored = recorder.run, recorder.run.inputs.stored
    project = Path(stored.project)
    folder = recorder.folder
    target = folder.root / "export" if stored.smoke else folder.locate(export.folder, project)
    describe = Describer(folder, run, alive=True).recorder(plan.name)
    runner: Runner | None = None
    written = 0
    try:
        for position, trial in _in_order(run, plan):
            step, holder = planning.holder_of_weights(run, plan, trial)
            weights, home = folder.weights(step, holder), folder.trial(step, holder)
            if weights is None or holder.weights is None:
                raise RunFailed(f"trial {trial.number} saved no model; call trial.save_model")
            content = await asyncio.to_thread(disk.sha256_of, weights)
            for name, recorded in recorded_hashes(holder):
                is_all = name == holder.weights
                found = content if is_all else await asyncio.to_thread(disk.sha256_of, home / name)
                if found != recorded:
                    raise RunFailed(changed_weights(home / name))
            stem = _stem(export, plan, trial, position, content)
            stats = _stats(home, trial) | {"format": export.format, "sha256": content}
            suffix = holder.weights.removeprefix(MODEL)
            stats["record"], copied = describe(trial), export.format != "module"
            source = weights if copied else None
            path = await asyncio.to_thread(_reserve_path, target, stem, suffix, stats, source)
            if await asyncio.to_thread(_is_in_place, path, source):
                continue
            with disk.replacing(path, durable=True) as partial:
                if not copied:
                    writable = tuple(plan.pipeline.writable)
                    code = ProjectCode(folder.snapshot(stored.snapshot), project, (), writable)
                    setup = RunnerSetup(code, variables=config.variables)
                    runner = runner or await config.runners.start(setup, preload=Preload.TRAINER)
                    module = runner.workspace / "module"  # runners cannot write to the project
                    order = SaveModule(trial.plan.desc, weights, home, module)
                    if problem := await runner.ask(order):
                        raise RunFailed(problem)
                    weights = module
                copy: Any = shutil.copytree if weights.is_dir() else disk.copy_file
                await asyncio.to_thread(copy, weights, partial)
            written += 1
    except (OSError, RunFailed, RunnerDied) as error:
        raise RunFailed(f'step "{plan.name}" finished, but its export failed: {error}') from None
    finally:
        if runner:
            await runner.close()
    if written:
        recorder.say(f"{plan.name}: exported {written} to {target}")


def _in_order(run: RunState, plan: StepPlan) -> list[tuple[int, TrialState]]:
    """The kept trials, each with its index into `export.ids`.

    Under `keep: all` a failed trial keeps its index, so that the other trials' ids do not shift.
    """
    kept = sorted(run.kept(plan.name), key=lambda trial: trial.number)
    if plan.step.type == "search" or keep_rule(plan) != "all":
        return list(enumerate(kept))
    asked = planning.children(run, plan, planning.parents_of(run, plan))
    places = {child.identity: place for place, child in enumerate(asked)}
    return [(places[trial.plan.identity], trial) for trial in kept]


def _stem(export: Export, plan: StepPlan, trial: TrialState, position: int, content: str) -> str:
    unit, repeat = trial.plan.unit, trial.plan.repeat
    ids = export.ids
    if isinstance(ids, dict):
        ids, position = ids.get(unit or "", []), repeat
    if ids is not None and position >= len(ids):
        raise RunFailed(f"export.ids has none for trial {trial.number}; add more, and run again")
    name = export.name.format(
        step=plan.name,
        number=trial.number,
        unit=unit or plan.name,
        repeat=repeat,
        id=ids[position] if ids else "",
        hash=content[:12],
    )
    return re.sub(r"^\.|[/\\\x00-\x1f]", "_", name.removesuffix(".pt"))


def _stats(home: Path, trial: TrialState) -> dict[str, Any]:
    """The trainer's stats, with the settings needed to rebuild and feed the model under `model`."""
    if not trial.work.rebuilds_model:
        return {}
    return {**(_read(home / "stats.json") or {}), "model": _read(home / "model.json")}


def _reserve_path(
    folder: Path, stem: str, suffix: str, stats: dict[str, Any], source: Path | None
) -> Path:
    """Choose the model's path, and reserve the name by creating its stats file exclusively."""
    disk.make_folder(folder, durable=True)
    with disk.locked(folder):
        for count in itertools.count(1):
            name = stem if count == 1 else f"{stem}-{count}"
            model, beside = folder / f"{name}{suffix}", folder / f"{name}.stats.json"
            if _export_key(_read(beside)) == _export_key(stats):
                return model
            if beside.is_file() and not beside.read_bytes().strip(b"\0"):  # as after a power cut
                if _is_in_place(model, source) and disk.sha256_of(model) != stats["sha256"]:
                    continue  # the model file belongs to another export
                beside.unlink()
            elif model.exists():
                continue
            if _create(beside, to_json(stats, indent=2) + "\n"):
                return model
    raise AssertionError("unreachable")


def _create(path: Path, text: str) -> bool:
    """Write a new file completely or not at all. False if it exists, perhaps from another run."""
    try:
        file = path.open("x")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(text)
        disk.sync(path, path.parent)
    except OSError:
        path.unlink()
        raise
    return True


def _is_in_place(model: Path, source: Path | None) -> bool:
    """Whether a complete export is at `model`. `source` is `None` for the format `module`."""
    if not model.exists():
        return False
    return not disk.is_remnant(model, source) if source else zipfile.is_zipfile(model)


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes(), parse_constant=lambda _: None)
    except (FileNotFoundError, ValueError):
        return None


def _export_key(stats: Any) -> tuple[Any, ...] | None:
    """A key that is equal for two stats files that describe the same export."""
    if not isinstance(stats, dict) or not isinstance(record := stats.get("record"), dict):
        return None
    names = ("step_name", "worker_id", "fingerprint")
    return stats.get("format"), stats.get("sha256"), *(record.get(name) for name in names)
