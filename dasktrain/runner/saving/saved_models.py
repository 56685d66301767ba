"""The models that a function saves: their files, and which report scored each.

The last save is the trial's model. An earlier one stays beside it while it may still be chosen.
Checkpoints hold these files and their history, so a resume on any node loses neither.
"""

from __future__ import annotations

import copy
import filecmp
import json
import math
import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dasktrain import disk
from dasktrain.errors import TrialError
from dasktrain.isolation import kernel
from dasktrain.isolation.sandbox import Sandbox
from dasktrain.protocol.attempt_types import Assignment, Outcome
from dasktrain.protocol.trial_files import EARLIER_MODELS, MODEL, OWN_FOLDER, PROJECT_FILES
from dasktrain.runner import call_sites
from dasktrain.runner.saving.model_history import Choice, ModelHistory, Save, Scored
from dasktrain.runner.saving.optimizer_watch import OptimizerWatch, checksums_in
from dasktrain.runner.saving.pairing import cost_of

_HISTORY = f"{OWN_FOLDER}/account.json"
_EXACT_REPORTS = 32
"""How many of an attempt's reports wait for the file clock to tick.

A file's mtime then shows exactly whether it precedes them. Later ones may be milliseconds off.
"""


class _Moment(NamedTuple):
    steps: int
    site: call_sites.Site


class _Source(NamedTuple):
    """A path that was given to `save_model`."""

    path: Path
    written_at: int


class SavedModels:
    def __init__(self, folder: Path, assignment: Assignment, sandbox: Sandbox | None) -> None:
        self._folder, self._sandbox = folder, sandbox
        self._rule = "saved" if assignment.score == "mean" else assignment.score
        self._criterion = next(iter(assignment.objectives.items()), ("", "min"))
        self._objective = self._criterion[0]
        self._unit = assignment.progress or "epoch"
        self.watch = OptimizerWatch()
        self._history = ModelHistory()
        if assignment.files and (folder / _HISTORY).exists():
            scored, saves, files = json.loads((folder / _HISTORY).read_text())
            self._history = ModelHistory([Scored(**r) for r in scored], [Save(**s) for s in saves])
            self._history.first_files = files
        reports = self._history.reports
        self._attempt = reports[-1].attempt + 1 if reports else 0
        self._began_at = 0 if reports else kernel.file_time()
        self._row: tuple[int | None, dict[str, float]] = None, {}
        self._reported: _Moment | None = None
        self._reports = 0
        self._open = [(s, _Moment(0, [])) for s in self._history.saves if s.report == len(reports)]
        """The saves since the last report, which may yet be paired with the next report."""
        self._source: _Source | None = None

    def last(self) -> str | None:
        own = self._folder / OWN_FOLDER
        names = (f"{OWN_FOLDER}/{name}" for name in (os.listdir(own) if own.is_dir() else ()))
        return next((name for name in names if name.startswith(MODEL)), None)

    def write_history(self) -> None:
        fields = self._history.reports, self._history.saves, self._history.first_files
        disk.write(self._folder / _HISTORY, json.dumps(fields, default=vars))

    def improves(self, metrics: Mapping[str, Any]) -> bool:
        """Whether a report of these metrics would be the best so far."""
        cost = cost_of(metrics, self._criterion)
        return cost < math.inf and all(cost < each.cost for each in self._history.reports)

    def note_report(self, epoch: int, metrics: dict[str, float]) -> None:
        """Add a report to the history. Once one has the objective, skip those that lack it."""
        self.watch.start()
        history, reports = self._history, self._history.reports
        if self._row[0] is None and reports and epoch <= reports[-1].epoch:
            self._rewind(sum(report.epoch < epoch for report in reports))
        self._row = epoch, (self._row[1] if self._row[0] == epoch else {}) | metrics
        has_scores = bool(reports) and self._objective in reports[-1].metrics
        if self._objective not in metrics and reports and reports[-1].epoch == epoch:
            reports[-1].metrics = self._row[1]
        if self._objective not in metrics and (has_scores or len(self._row[1]) > len(metrics)):
            return
        if reports and not has_scores and self._objective in metrics:
            self._rewind(0)
        now = _Moment(self.watch.steps, call_sites.here())
        for save, moment in self._open:
            self._place(save, moment, now)
        if not reports:
            written = [name for name, _ in disk.walk(self._folder)]
            written += map(str, self._sandbox.written()) if self._sandbox else ()
            history.first_files = sorted({part for name in written for part in Path(name).parts})
        seen = self._file_time(), self.watch.stepped_at, self.watch.sample()
        cost = cost_of(metrics, self._criterion)
        reports.append(Scored(epoch, self._row[1], cost, self._attempt, *seen))
        self._reported, self._reports = now, self._reports + 1
        if self._open:
            self._open = []
            self._drop_earlier()

    def _rewind(self, count: int) -> None:
        """Drop all but the first `count` reports, as when the function repeats an epoch."""
        del self._history.reports[count:]
        self._reported = None
        for save in self._history.saves:
            if any(save is each for each, _ in self._open):
                save.gap, save.report = count, None if save.stated is None else count
            elif (save.gap if save.report is None else save.report) >= count:
                save.is_unscored = True

    def _file_time(self) -> int:
        now = time.time_ns()
        while self._reports < _EXACT_REPORTS and kernel.file_time() <= now:
            time.sleep(0.0005)
            now = min(now, time.time_ns())  # the clock may be set back
        return kernel.file_time()

    def _place(self, save: Save, saved: _Moment, report: _Moment) -> None:
        """Assign a save to the report before or after it, by optimizer steps or by call sites."""
        if save.stated is not None:
            return
        before = self._reported
        trained_before = before is None or saved.steps > before.steps
        if report.steps > saved.steps:
            save.is_unscored, save.report = trained_before, save.gap - 1
        elif saved.steps > (before.steps if before else 0):
            save.report = save.gap
        else:
            follows = before is not None and call_sites.precedes(before.site, saved.site)
            if follows != call_sites.precedes(saved.site, report.site):
                save.report = save.gap - follows

    def save(
        self, model: Any, stated: dict[str, float] | None = None, *, is_spare: bool = False
    ) -> None:
        self.watch.start()
        new = self._folder / OWN_FOLDER / "new_model"
        new.parent.mkdir(parents=True, exist_ok=True)
        disk.remove(new)  # left by a call that failed
        suffix, source = _write(model, new), None
        if isinstance(model, str | os.PathLike) and stated is None:
            source = _Source(Path(model).resolve(), _last_written(Path(model)))
        last, saves, reports = self.last(), self._history.saves, self._history.reports
        is_as_before = last and source and source == self._source and new.is_file()
        if is_as_before and filecmp.cmp(new, self._folder / str(last), shallow=False):
            new.unlink()
            return
        if last and saves:
            (self._folder / EARLIER_MODELS).mkdir(exist_ok=True)
            kept = f"{EARLIER_MODELS}/{saves[-1].number}{last.removeprefix(MODEL)}"
            (self._folder / last).rename(self._folder / kept)
        elif last:
            disk.remove(self._folder / last)
        new.rename(self._folder / f"{MODEL}{suffix}")
        save = Save(len(saves), len(reports), stated=stated, is_spare=is_spare and bool(saves))
        now = _Moment(self.watch.steps, call_sites.here())
        if stated is not None:
            agreeing = (n for n, each in enumerate(reports) if _agree(each.metrics, stated))
            save.report = max(agreeing, default=len(reports))
        elif self._reported and now.steps > self._reported.steps:
            save.report = len(reports)
        elif self._reported and (now.steps or call_sites.precedes(self._reported.site, now.site)):
            save.report = len(reports) - 1  # until the next report gives more evidence
        saves.append(save)
        self._source = source
        self._open.append((save, now))
        self._drop_earlier()

    def _earlier(self) -> dict[int, Path]:
        folder = self._folder / EARLIER_MODELS
        paths = folder.iterdir() if folder.is_dir() else ()
        return {int(path.name.partition(".")[0]): path for path in paths}

    def _drop_earlier(self) -> None:
        history, earlier = self._history, self._earlier()
        wanted = {history.last_save.number}
        if earlier and history.reports and self._rule != "last":
            wanted = history.worth_keeping(self._criterion, best=self._rule == "best")
        for number in earlier.keys() - wanted:
            disk.remove(earlier[number])

    def conclude(self, returned: dict[str, float] | None) -> Outcome:
        """Delete all but the chosen model once the function has returned, and give its score."""
        history, outcome = self._history, Outcome(returned)
        if history.saves and history.reports:
            save, outcome = self._choose(returned)
            if save is not history.saves[-1]:
                path = self._earlier()[save.number]
                disk.remove(self._folder / str(self.last()))
                path.rename(self._folder / f"{MODEL}{path.name.removeprefix(str(save.number))}")
        disk.remove(self._folder / EARLIER_MODELS)
        return outcome

    def _choose(self, returned: dict[str, float] | None) -> tuple[Save, Outcome]:
        history, reports = self._history, self._history.reports
        final, last, end = history.saves[-1], history.last_save, len(reports)
        if final.stated and final.report == end and returned is None:
            # The report is older than the history, which began with a later checkpoint.
            return final, Outcome(final.stated, scored_epoch=reports[-1].epoch)
        if self._rule == "last" and (returned is not None or not last.stated):
            return final, Outcome(returned)
        said = (returned or {}).get(self._objective)
        is_echo = any(said == each.metrics.get(self._objective, math.nan) for each in reports)
        if self._rule == "saved" and returned is not None and not is_echo:
            return final, Outcome(returned)  # the function has scored its last model itself
        choices = self._choices()
        on_disk = {*self._earlier(), final.number}
        held = [each for each in choices if each.save.number in on_disk]
        if len(choices) == len(held) == 1 and not self._lacks_the_best(choices[0]):
            return self._outcome_of(choices[0], returned)
        is_open = len({each.save.number for each in choices}) > 1 or len(held) < len(choices)
        if is_open and self._attempt:
            return final, Outcome(restart="its restart leaves open which model it would have kept")
        if said is not None:  # without an epoch, `best` would pick one from the trial's curve
            epoch = reports[-1].epoch if self._rule == "best" else None
            return final, Outcome(returned, scored_epoch=epoch)
        if self._objective not in reports[-1].metrics:  # nothing is ranked by the score
            return final, Outcome(returned)
        raise self._refusal(choices)

    def _outcome_of(
        self, choice: Choice, returned: dict[str, float] | None
    ) -> tuple[Save, Outcome]:
        """The outcome for a chosen model. Returned metrics are added only if it is the last one."""
        final, report = self._history.saves[-1], self._history.reports[choice.report]
        if self._rule == "saved" and returned is not None:
            is_chosens = returned[self._objective] == report.metrics[self._objective]
            if choice.save is final or (final.is_spare and not is_chosens):
                return final, Outcome(returned)
        is_last = choice.save is final or report is self._history.reports[-1]
        added = returned if returned and is_last else {}
        return choice.save, Outcome(added | report.metrics, scored_epoch=report.epoch)

    def _lacks_the_best(self, choice: Choice) -> bool:
        history = self._history
        is_end_only = all(save.gap == len(history.reports) for save in history.saves)
        is_best = history.reports[choice.report].cost == history.lowest_cost
        is_told = choice.save.is_older or choice.save.stated is not None
        return self._rule == "best" and is_end_only and not (is_best or is_told)

    def _choices(self) -> list[Choice]:
        history, end = self._history, len(self._history.reports)
        final, best = history.saves[-1], self._rule == "best"
        is_last_saved = any(s.report == end - 1 and not s.is_unscored for s in history.saves)
        for save in history.saves:
            if save.gap == end and save.stated is None:
                save.is_unscored |= best and save.report == end and is_last_saved
                save.report = end - 1
        if not (positions := self._reports_of_last_model()):
            if final.stated is not None and not best:
                return [Choice(final, min(final.report or 0, end - 1))]
            return history.choices(self._criterion, best=best)
        # A callback has kept the best through each restart, and the function may not have.
        best |= any(save.stated for save in history.saves)
        found = {}
        for position in positions:
            final.report, final.is_older, final.is_unscored = position, True, position < 0
            own = [Choice(final, position)] if position >= 0 else []
            for choice in history.choices(self._criterion, best=True) if best else own:
                found[choice.save.number, choice.report] = choice
        return list(found.values())

    def _reports_of_last_model(self) -> list[int]:
        """The reports that may have scored the last model, if its weights predate the save call.

        The position -1 means that the model is older than all reports.
        """
        history, final, source = self._history, self._history.saves[-1], self._source
        if final.stated is not None or final.is_spare or len(history.reports) < 2:
            return []
        samples = {n: set(each.sample) for n, each in enumerate(history.reports) if each.sample}
        checksums = checksums_in(self._folder / str(self.last())) if samples else set()
        if matching := [n for n, sample in samples.items() if sample <= checksums]:
            return [] if final.report in matching else matching[-1:]
        if source is None or source.written_at < self._began_at or not self._open:
            return []
        if self._reported and call_sites.precedes(self._reported.site, self._open[-1][1].site):
            return []
        places = [self._folder, self._sandbox.folder] if self._sandbox else [self._folder]
        is_covered = any(source.path.is_relative_to(place.resolve()) for place in places)
        name = source.path.name if is_covered else None
        positions = history.reports_of_file(name, source.written_at) or [-1]
        return [] if positions == [final.report] else positions

    def _refusal(self, choices: list[Choice]) -> TrialError:
        reports = self._history.reports
        at = [f"{self._unit} {reports[each.report].epoch}" for each in choices]
        problem = "the order of its saves and reports does not show which report scored the model"
        if len(choices) > 1:
            problem += f": {' or '.join(at)}"
        elif choices and self._lacks_the_best(choices[0]):
            best = min(reports, key=lambda report: report.cost)
            problem = (
                f"score: best needs the model of {self._unit} {best.epoch}, and the function "
                f"saved one only after {at[0]}"
            )
        elif self._history.saves[-1].is_unscored:
            problem = "no report scored the saved model, since the function trained on after it"
        return TrialError(
            f"{problem}. Call save_model in the loop beside the report that scores the model, or "
            "return the model's metrics; with score: last, the last report counts"
        )


def _agree(one: Mapping[str, float], other: Mapping[str, float]) -> bool:
    shared = one.keys() & other.keys()
    return bool(shared) and all(one[name] == other[name] for name in shared)


def _last_written(path: Path) -> int:
    files = [path / name for name, _ in disk.walk(path)] if path.is_dir() else [path]
    return max((file.stat().st_mtime_ns for file in files), default=0)


def _write(model: Any, new: Path) -> str:
    """Write or copy a model to `new`, and return the suffix that its name is to have."""
    if not isinstance(model, str | os.PathLike):
        save_state_dict(model, new)
        return ".pt"
    source = Path(model)
    if not source.exists():
        raise TrialError(f"save_model was given {source}, which does not exist")
    if not source.is_dir():
        disk.copy_file(source, new)
        return source.suffix
    shutil.copytree(source, new, ignore=shutil.ignore_patterns(OWN_FOLDER, PROJECT_FILES))
    if not any(disk.walk(new)):
        shutil.rmtree(new)
        raise TrialError(f"save_model was given {source}, which holds no file")
    return ""


def save_state_dict(model: Any, path: Path) -> None:
    if not isinstance(model, Mapping) and not hasattr(model, "state_dict"):
        raise TrialError(
            f"save_model takes a torch module, a state dict or a path, not a "
            f"{type(model).__name__}; write it to a file in trial.folder, and pass that"
        )
    import torch

    from dasktrain.training.modes import has_own_modes, weights_in

    def on_cpu(value: Any) -> Any:
        if isinstance(value, Mapping):
            # A state dict's `_metadata` holds its modules' versions, so it is kept.
            moved = copy.copy(value) if hasattr(value, "_metadata") else {}
            moved.update({key: on_cpu(item) for key, item in value.items()})  # type: ignore[attr-defined]
            return moved
        if type(value) in (list, tuple):
            return type(value)(map(on_cpu, value))
        if type(value).__module__ == "numpy":  # torch.load(weights_only=True) refuses arrays
            return torch.as_tensor(value)
        return value.detach().cpu() if isinstance(value, torch.Tensor) else value

    state = model = getattr(model, "_orig_mod", model)
    if isinstance(model, torch.nn.Module) and has_own_modes(model):
        state = weights_in(model, {})  # as in a new model, which is in training mode
    elif not isinstance(model, Mapping):
        state = model.state_dict()
    with path.open("wb") as file:  # given a path, torch would store the file's name inside it
        torch.save(on_cpu(state), file)
