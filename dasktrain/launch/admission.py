"""Comparing a request with the run stored in its folder, to decide which results stay valid."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import os
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dasktrain import disk
from dasktrain.core import planning
from dasktrain.core.opening import assumed_hps, contradicts, opening
from dasktrain.core.state.events import InputsSeen, PipelineStored, StepOpened
from dasktrain.core.state.run_state import Inputs, RunState, best_of
from dasktrain.core.state.step_state import StepState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.errors import InputError
from dasktrain.launch.preparing import named_paths
from dasktrain.launch.request import Request, UpdateFlags
from dasktrain.nodes import credentials
from dasktrain.nodes.options import Options
from dasktrain.project import data_files
from dasktrain.project.libraries import is_same_version, may_differ, version_here
from dasktrain.project.snapshot import SUFFIXES
from dasktrain.protocol.attempt_types import TRAINER_RULES
from dasktrain.protocol.join_file import join_address, split_address
from dasktrain.spec.document import Document
from dasktrain.spec.load.overrides import carried_over, checked_plans, what_was_set
from dasktrain.spec.load.resolving import resolve_pipeline
from dasktrain.spec.plain import MISSING, digest, look_up
from dasktrain.spec.planning.changes import changes
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.spec.schema.settings import suggest
from dasktrain.store.layout import RunFolder
from dasktrain.views.plans import count

_SHOWN = 20
_NEW_CODE = tuple(f"{suffix} is new" for suffix in (".py", *SUFFIXES))


def refuse_foreign(folder: RunFolder) -> None:
    """Raise `InputError` unless the output folder is new, is empty, or holds a run."""
    root = folder.root
    if root.exists() and not root.is_dir():
        raise InputError(f"{root} is a file; give --out a new or an empty folder")
    # A master that was killed during start-up may have left these files behind.
    first = (folder.lock, folder.master_note, folder.reports)
    ours = {*first, *map(disk.partial_name, first), root / "lost+found"}
    if root.is_dir() and not folder.reports.exists():
        for other in sorted(set(root.iterdir()) - ours):
            raise InputError(
                f"{root} holds something other than a run (such as {other.name}); "
                "give --out a new or an empty folder"
            )


def as_stored(run: RunState, project: Path | None, folder: RunFolder) -> Inputs:
    """The inputs for `resume`: the stored pipeline and code, and the data files as they are now."""
    stored = run.inputs.stored
    home = project.expanduser().resolve() if project else Path(stored.project)
    if not home.is_dir():
        raise InputError(f"the project folder {home} is not there; say where it is with --project")
    if not folder.snapshot(stored.snapshot).is_dir():
        raise InputError(f"{folder.snapshot(stored.snapshot)} is missing; restore it from a backup")
    names = (
        name
        for _, named in named_paths(run.inputs.plans)
        for name in data_files.expand(home, named)
    )
    files = {name: data_files.stamp(home, name, stored.files) for name in names}
    return Inputs(dataclasses.replace(stored, project=str(home), files=files))


def with_set_keys(new: Inputs, run: RunState | None, document: Document) -> Inputs:
    """Reapply earlier `dasktrain set` changes to `new`, so that a restart keeps them."""
    if run is None or run.inputs.stored.written is None:
        return new
    written = new.stored.pipeline
    data = carried_over(run.inputs.stored.written, run.inputs.stored.pipeline, written)
    if not what_was_set(written, data):
        return new
    label = f"{document.label}, with the keys that `dasktrain set` has changed"
    steered = Document(label, data)
    resolve_pipeline(steered, data["name"])
    checked_plans(data, new.plans, steered)
    return Inputs(dataclasses.replace(new.stored, pipeline=data, written=written))


def resolved_options(request: Request, run: RunState | None, *, is_copy: bool) -> Options:
    """The request's options, completed with those that the run's last master used."""
    given = options = request.options
    remembered = Options(**run.master.options) if run and run.master else Options()
    if request.source is None:
        options = _for_resuming(given, remembered)
    elif not (given.scheduler or given.hosts):
        options = dataclasses.replace(given, listen=given.listen or remembered.listen)
    options.refuse_contradictions()
    if given.listen and (error := credentials.listen_error(given.listen)):
        raise InputError(f"--listen {given.listen}: {error.strerror}; choose another address")
    is_remembered = options.listen and not given.listen
    if options.listen and is_remembered and (is_copy or credentials.listen_error(options.listen)):
        any_port = join_address(split_address(options.listen)[0], 0)
        options = dataclasses.replace(
            options, listen=None if credentials.listen_error(any_port) else any_port
        )
    if options.dashboard is not None and importlib.util.find_spec("bokeh") is None:
        raise InputError("--dashboard needs Bokeh; run `pip install bokeh`")
    return options


def _for_resuming(given: Options, remembered: Options) -> Options:
    """Merge `resume`'s options over the stored ones, dropping any stored ones that conflict."""
    if given.scheduler or (remembered.scheduler and given.flags_for_an_own_cluster):
        remembered = Options()
    if given.hosts:  # ssh hosts need no open port
        remembered = dataclasses.replace(remembered, listen=None, hosts_left=None)
    stated = {key: value for key, value in vars(given).items() if value is not None}
    stated["mode"] = "master" if given.listen or given.hosts or given.scheduler else remembered.mode
    return dataclasses.replace(remembered, **stated)


@dataclass(frozen=True)
class Drift:
    """The changes, since a run's last start, in the files and libraries that its trials used."""

    files: dict[str, str] = field(default_factory=dict)
    """A message for each file whose content has changed, keyed by its path."""
    libraries: list[str] = field(default_factory=list)
    """A message for each library whose version has changed."""
    accepted: InputsSeen = field(default_factory=InputsSeen)

    @classmethod
    def of(cls, run: RunState | None, new: Inputs, flags: UpdateFlags) -> Drift:
        drift = cls()
        if run:
            drift._compare_files(run, new)
            drift._compare_libraries(run, new, flags)
        return drift

    @property
    def lines(self) -> list[str]:
        return [*dict.fromkeys(self.libraries), *sorted(self.files.values())]

    def edits_after(self, earlier: str | None) -> str | None:
        """The new value of `PipelineStored.edits`, a hash of all accepted file changes."""
        stamps = {name: self.accepted.files[name] for name in self.files}
        hashes = {name: stamp and stamp[2] for name, stamp in stamps.items()}
        return digest(earlier, hashes) if hashes else earlier

    def event_for(self, run: RunState) -> InputsSeen | None:
        """The event that accepts the changes to files and libraries that `run` still tracks."""
        files = {name: now for name, now in self.accepted.files.items() if name in run.files_read}
        pins = {step: now for step, now in self.accepted.libraries.items() if step in run.libraries}
        return InputsSeen(files=files, libraries=pins) if files or pins else None

    def _compare_files(self, run: RunState, new: Inputs) -> None:
        project, writable = Path(new.stored.project), new.pipeline.writable
        for name, before in run.files_read.items():
            if data_files.is_within(name, writable):
                self.accepted.files[name] = None
                continue
            now = data_files.stamp_if_there(project, name, run.files_read)
            if now is None and name.startswith("../"):
                continue  # code that only other nodes have
            if now != before:
                self.accepted.files[name] = now
            if now is None or now[2] != before[2]:
                how = "has changed" if now else "is gone"
                if os.path.basename(name).startswith("*"):
                    how += ": a trial has listed that folder, and such a file was added or removed"
                self.files[name] = f"{name} {how}"

    def _compare_libraries(self, run: RunState, new: Inputs, flags: UpdateFlags) -> None:
        pins = self.accepted.libraries
        for step in (step for step in run.libraries if step in new.plans):
            for name, (before, folder) in run.libraries[step].items():
                if may_differ(name, new.pipeline.may_differ):
                    continue
                now = version_here(name, folder)
                if now and not is_same_version(now, before):
                    pins.setdefault(step, {})[name] = (now, folder)
                    self.libraries.append(f"the library {name} {before} is now {now}")
                elif now is None and flags.keep_results:  # the first node decides again
                    pins.setdefault(step, {})[name] = None


def admit(
    run: RunState | None,
    new: Inputs,
    flags: UpdateFlags,
    folder: RunFolder,
    now: float,
    drift: Drift = Drift(),
) -> PipelineStored | None:
    """The journal event that stores `new` as the run's inputs, or `None` if nothing has changed.

    Raises `InputError` if the inputs differ from the stored ones in a way that `flags` do not
    allow.
    """
    names = list(new.plans)
    for unknown in (name for name in flags.redo if name not in names):
        advice = "give --redo once for each step" if "," in unknown else suggest(unknown, names)
        raise InputError(f'--redo: there is no step "{unknown}"; {advice}')
    plain = dataclasses.replace(
        new.stored, time=now, redo=[], restart=False, retry_failed=False, reopens=False
    )
    if run is None:
        return plain
    old = run.inputs
    settings = [*changes(old.plans, new.plans), *_folder_changes(old, new)]
    content = content_changes(old, new, drift)
    plain = dataclasses.replace(plain, edits=drift.edits_after(old.stored.edits))
    if (settings or content) and not run.holds_results:
        is_of_use = run.holds_failed_work and not flags.redo and (flags.keep_results or not content)
        plain = plain if is_of_use else dataclasses.replace(plain, edits=None)
        return dataclasses.replace(
            plain, revision=run.revision + 1, restart=not is_of_use, retry_failed=is_of_use
        )
    if not (settings or content) and _is_interrupted_redo(flags, run):
        flags = UpdateFlags()
    redoes = bool(flags.redo)
    if (settings and not (flags.update or redoes)) or (
        content and not (flags.keep_results or redoes)
    ):
        raise InputError(_refusal(folder, old, new, settings, drift))
    _refuse_mixed_scores(run, new, flags, settings)
    _refuse_a_false_was(run, new, flags)
    if settings or content or redoes or flags.retry_failed or old.stored.reopens:
        update = dataclasses.replace(
            plain,
            revision=run.revision + 1,
            redo=_with_dependents(flags.redo, new.plans),
            retry_failed=flags.retry_failed,
        )
        return dataclasses.replace(update, edits=None) if run.begins_anew_with(update) else update
    same = all(
        getattr(old.stored, part) == getattr(new.stored, part)
        for part in ("pipeline", "project", "snapshot", "files", "folders", "written", "settled")
    )
    return None if same else dataclasses.replace(plain, revision=run.revision)


def _refuse_a_false_was(run: RunState, new: Inputs, flags: UpdateFlags) -> None:
    redone = _with_dependents(flags.redo, new.plans)
    for name, plan in new.plans.items():
        has_was = any(domain.has_was for domain in plan.step.space.values())
        is_checked = has_was and name in run.steps and name not in redone
        for trial in run.steps[name].trials.values() if is_checked else ():
            for key, was in assumed_hps(plan, trial).items():
                if contradicts(trial, {key: was}):
                    had = look_up(trial.work.with_defaults(), key)
                    value = "another value" if had is MISSING else json.dumps(had)
                    raise InputError(
                        f"steps.{name}.space.{key}.was: {name} {trial.label} had {value}, not "
                        f"{json.dumps(was)}; correct it, or remove it to set such trials aside"
                    )


def _refuse_mixed_scores(
    run: RunState, new: Inputs, flags: UpdateFlags, settings: list[str]
) -> None:
    """Refuse to add trials to a step whose scores an older release computed by different rules."""
    redone = _with_dependents(flags.redo, new.plans)
    for name in new.plans:
        step = run.steps.get(name)
        if not step or step.trainer_rules == TRAINER_RULES or name in redone:
            continue
        if max(run.redone.get(name, 0), run.restarted) > step.revision:
            continue  # an earlier command has already asked to redo this step
        trials = step.trials.values()
        gets_more = (
            step.status != "finished"
            or any(line.startswith(f"steps.{name}.") for line in settings)
            or (flags.retry_failed and any(trial.status == "error" for trial in trials))
        )
        scored = (t for each in trials for t in each.trainings if t.history or t.performance)
        if gets_more and any(trial.work.depends_on_trainer_rules for trial in scored):
            raise InputError(
                f'an older dasktrain began the step "{name}", and averaged its loss in another '
                "way, so new scores could not be ranked with those it has. Nothing was changed; "
                f"run it again with --redo {shlex.quote(name)}"
            )


def _is_interrupted_redo(flags: UpdateFlags, run: RunState) -> bool:
    """Whether the run's last update was this same `--redo`, and was interrupted."""
    steps = _with_dependents(flags.redo, run.inputs.plans)
    begun = {name for name, revision in run.redone.items() if revision == run.revision}
    if not steps or set(steps) != begun or (flags.retry_failed and run.retried != run.revision):
        return False
    if run.status != "error":
        return run.status != "finished"
    # The run failed. The redo continues if the cause was outside these steps, such as a full disk.
    has_failed = any(run.is_current(n) and run.steps[n].status == "error" for n in steps)
    return not has_failed and not all(map(run.is_finished, steps))


def _with_dependents(names: Collection[str], plans: Mapping[str, StepPlan]) -> list[str]:
    found: list[str] = []
    for name, plan in plans.items():
        if name in names or any(awaited in found for awaited in plan.waits_for):
            found.append(name)
    return found


def _folder_changes(old: Inputs, new: Inputs) -> Iterator[str]:
    for name in old.plans.keys() & new.plans.keys():
        before, after = (
            {model.name: (model.desc, model.content) for model in inputs.plans[name].folder}
            for inputs in (old, new)
        )
        yield from (f"steps.{name}.models_folder: {line}" for line in _differences(before, after))


def content_changes(old: Inputs, new: Inputs, drift: Drift) -> list[str]:
    """A message for each change in the code, the data files or the library versions."""
    stored = _differences(*(i.stored.sources | _hashes(i.stored) for i in (old, new)))
    return list(dict.fromkeys([*stored, *drift.lines]))


def _hashes(stored: PipelineStored) -> dict[str, str]:
    return {name: stamp[2] for name, stamp in stored.files.items()}


def _differences(before: Mapping[str, object], after: Mapping[str, object]) -> Iterator[str]:
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            how = "is new" if name not in before else "has changed" if name in after else "is gone"
            yield f"{name} {how}"


def _refusal(folder: RunFolder, old: Inputs, new: Inputs, settings: list[str], drift: Drift) -> str:
    """The error for a changed run: the differences, and each way of proceeding that applies."""
    content = content_changes(old, new, drift)
    found = settings + content
    more = [f"and {len(found) - _SHOWN} more"] if len(found) > _SHOWN else []
    resume = f"dasktrain resume {shlex.quote(str(folder.root))}"
    remedies = {resume: "resume with the run's stored pipeline and code, ignoring your edits"}
    # A run keeps its code, but not its data or libraries.
    if drift.lines or _hashes(old.stored) != _hashes(new.stored):
        what = "libraries and data" if drift.libraries else "data files"
        remedies = {f"put the {what} back as they were": "and give the same command again"}
    if content:
        remedies["--update --keep-results" if settings else "--keep-results"] = (
            "keep finished trials, though other code or data made them"
        )
        firsts = [name for name, plan in new.plans.items() if not plan.waits_for]
        remedies[" ".join(f"--redo {shlex.quote(name)}" for name in firsts)] = "do every step again"
    else:
        remedies["--update"] = "keep the trials that still apply, and run the rest"
    if any(line.endswith(_NEW_CODE) for line in content):
        remedies["list the new file in .gitignore"] = (
            "if trials do not use it, as with a script that plots"
        )
    if drift.libraries:
        remedies["list the library in may_differ"] = "if its version cannot change a result"
    if drift.files:
        remedies["list the file's folder in writable"] = "if it is a cache, and no input"
    remedies["--out FOLDER"] = "start a new run"
    return "\n".join(
        [
            f"{folder.root} holds results of a run that differs from this one:",
            *(f"  {line}" for line in (*found[:_SHOWN], *more)),
            "The run folder has not been modified. To continue, choose one of these:",
            *(f"  {way}\n      {what}" for way, what in remedies.items()),
        ]
    )


def describe_update(run: RunState) -> Iterator[str]:
    """Yield a summary line per step, after the new pipeline is stored but before any step opens."""
    foreseen: dict[str, list[TrialState]] = {}
    for name, plan in run.inputs.plans.items():
        step = run.steps[name]
        everything = step.trials | step.set_aside
        redone = run.redone.get(name, 0) > step.revision
        if not everything or redone:
            aside = f"sets aside {count(len(step.trials), 'trial')}, and " if everything else ""
            yield f"  {name}: {aside}runs from the start"
            continue
        if any(parent.name not in foreseen for parent in plan.parent_steps):
            parent_steps = " or ".join(parent.name for parent in plan.parent_steps)
            yield f"  {name}: keeps the trials whose parents are still kept by {parent_steps}"
            continue
        parents = planning.parents_of(run, plan, foreseen)
        opened = opening(run, plan, parents, 0.0)
        gone = set(opened.set_aside)
        staying = [trial for number, trial in everything.items() if number not in gone]
        done = [trial for trial in staying if trial.has_ended and trial.number not in opened.again]
        is_search = plan.step.type == "search"
        total = plan.trials if is_search else len(planning.children(run, plan, parents))
        more = "more" if total is None else count(total - len(done), "trial")
        budget = plan.step.time_budget or plan.step.epoch_budget
        if total != len(done) and (budget or plan.step.target is not None):
            more += " if its budget and target allow"
        leaving = len(gone & step.trials.keys())
        line = f"  {name}: keeps {count(len(done), 'trial')}, sets aside {leaving}, runs {more}"
        if total == len(done):
            kept = best_of(plan, done)
            if lacking := sum(trial.weights_dropped for trial in kept):
                line += f", retrains {lacking} whose weights had been removed"
            elif kept:
                foreseen[name] = done
            if is_search and plan.sampler.type != "grid":
                line += " (to try new points, raise trials)"
        yield line
        yield from _about_new_keys(plan, step, opened)


def _about_new_keys(plan: StepPlan, step: StepState, opened: StepOpened) -> Iterator[str]:
    """Say what `was` assumes of a search's trials, or that it could keep them."""
    leaving = [step.trials[number] for number in opened.set_aside if number in step.trials]
    for key, domain in plan.step.space.items():
        if assumed := sum(key in hps for hps in opened.assumed.values()):
            value = json.dumps(domain.was)
            yield f"    takes {key} to have been {value} in {count(assumed, 'earlier trial')}"
        elif not domain.has_was and any(
            key not in trial.sampled and domain.applies(trial.sampled) for trial in leaving
        ):
            yield f"    to keep the trials from before {key}, give its domain their value as `was`"
