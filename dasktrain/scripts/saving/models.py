"""Backing up the models that a script overwrites, and choosing the one that its trial keeps."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from dasktrain import disk
from dasktrain.isolation.sandbox import names_in
from dasktrain.protocol.trial_files import EARLIER_MODELS, MODEL
from dasktrain.runner.running_trial import RunningTrial
from dasktrain.runner.saving import pairing
from dasktrain.runner.saving.pairing import Doubt, Kept, Scored
from dasktrain.scripts.saving.history import History
from dasktrain.scripts.saving.saves import Save, Saves
from dasktrain.scripts.scores.reports import Reports

_LATE_SHARE = 0.9
"""A script's only save counts as its final one if it comes after this share of its runtime."""


class Models:
    def __init__(
        self, trial: RunningTrial, saves: Saves, reports: Reports, stored: History
    ) -> None:
        self.saves, self._reports, self._workspace = saves, reports, saves.workspace
        self._trial_folder, self._earlier = trial.folder, trial.folder / EARLIER_MODELS
        self._store = store = trial.workspace / "models"
        self._objective = next(iter(trial.objectives.items()), ("", "min"))
        self._rule = trial.job.assignment.score
        self.is_paired = bool(trial.objectives) and stored.is_whole and self._rule != "last"
        """Whether each model has to be paired with the report that scored it."""
        self.on_disk = stored.model_on_disk
        """The number of the save that the script's own files currently hold."""
        self._began = self._unsaved_at = time.monotonic()
        """The attempt's start time, and the time of the last scan that found no saved model."""
        self._counts_at_the_save: Counter[str] = Counter()
        disk.remove(store)
        store.mkdir()
        for name in names_in(self._earlier):
            shutil.copytree(self._earlier / name, store / name, copy_function=os.link)

    def note_scan(self, *, has_changed: bool) -> None:
        if not self.saves.all:
            self._unsaved_at = time.monotonic()
        if has_changed:
            last, self.on_disk = self.saves.all[-1], self.saves.with_weights[-1].number
            last.follows_a_load = self._reports.has_loaded
            self._counts_at_the_save = self._reports.counts.copy()
            if self.on_disk == last.number:  # the save has grown, so an earlier copy is incomplete
                disk.remove(self._store / str(self.on_disk))

    def copy_the_last(self) -> None:
        """Copy the last model before the script replaces it. The copy is dropped if it changes."""
        for save in (each for each in self.saves.all if each.number == self.on_disk):
            place = self._store / str(save.number)
            with contextlib.suppress(FileNotFoundError, shutil.Error):  # the script has removed it
                self.saves.copy(save.match, place / Path(save.match).name)
                if self.saves.is_unchanged():
                    return
            disk.remove(place)

    def forget_saves_from(self, index: int) -> None:
        """Drop the saves from `index` on, whose weights no report will score."""
        if self.saves.all[index:]:
            self.saves.forget_from(index)
            self.on_disk = None

    def drop_useless_copies(self) -> None:
        wanted = self._worth_keeping(self._reports.scores, self.saves.with_weights)
        for name in set(names_in(self._store)) - set(map(str, wanted)):
            disk.remove(self._store / name)

    def add_to_checkpoint(self, scores: Sequence[Scored], saves: Sequence[Save]) -> None:
        """Hard-link into the checkpoint the overwritten models that may still be chosen."""
        names = set(map(str, self._worth_keeping(scores, saves) - {self.on_disk}))
        for name in set(names_in(self._earlier)) - names:
            disk.remove(self._earlier / name)
        for name in names & set(names_in(self._store)) - set(names_in(self._earlier)):
            shutil.copytree(self._store / name, self._earlier / name, copy_function=os.link)

    def _worth_keeping(self, scores: Sequence[Scored], saves: Sequence[Save]) -> set[int]:
        """The numbers of the saves that may still become the trial's model."""
        found = pairing.worth_keeping(scores, saves, self._objective, best=self._rule == "best")
        return {saves[index].number for index in found}

    def is_owed(self) -> bool | None:
        """Whether the script has yet to save the model of its last report. `None` if unknown."""
        scores, saves = self._reports.scores, self.saves.with_weights
        count = len(scores)
        if not saves:
            return None
        if saves[0].after + saves[0].during == 0 and saves[0].phase == scores[0].phase:
            # The script saves before it reports, unless that save was of untrained weights, which
            # only optimizer steps show.
            return False if count > 1 or scores[0].phase else None
        if saves[-1].after + saves[-1].during >= count:
            return False
        improved = pairing.improvements(scores, self._objective, forgets=True)[1]
        if count - 1 in improved or not {s.after + s.during - 1 for s in saves} <= improved:
            return True
        return False if len(saves) < count - 1 else None

    # Once the script has finished

    def keep_the_scored(self) -> Scored | Doubt:
        """Keep the save chosen by the step's `score` rule. Returns its report, or a `Doubt`."""
        kept = self._choose()
        if isinstance(kept, Doubt):
            return kept
        save = self.saves.with_weights[kept.save]
        own, copy = self._workspace.folder / save.match, self._store / str(save.number)
        if save.number == self.on_disk and own.exists():
            self.saves.copy(save.match, self._target_for(own))
        elif (copy := copy / own.name).exists():
            copy.rename(self._target_for(copy))
            self._reports.later = {}  # the last printed values describe other weights
        else:
            return Doubt("it replaced the scored model before that could be copied")
        return self._reports.scores[kept.report]

    def _choose(self) -> Kept | Doubt:
        reports, scores, saves = self._reports, self._reports.scores, self.saves.with_weights
        last = saves[-1]
        if len(scores) == 1 and reports.has_scored_a_load and last.after == 0:
            return Kept(len(saves) - 1, 0)  # the script has loaded its model to score it
        is_late = self._unsaved_at - self._began > _LATE_SHARE * (time.monotonic() - self._began)
        # the script's buffered output came at its exit
        if len(saves) == 1 and last.during and is_late:
            saves = [dataclasses.replace(last, after=len(scores), during=0)]
        has_reloaded = last.follows_a_load and not reports.loads_between_reports
        has_reloaded &= last.after == len(scores)
        kept = pairing.choose(
            scores, saves, self._objective, best=self._rule == "best", has_reloaded=has_reloaded
        )
        if self._rule == "mean" and last.after and isinstance(kept, Doubt):
            return Kept(len(saves) - 1, last.after - 1)  # a mean belongs to no single model
        return kept

    def keep_the_last(self) -> bool:
        """Keep the script's last model file as the trial's model. Returns whether there is one."""
        saves = self.saves
        if match := self._workspace.newest(saves.all[-1].match if saves.all else saves.pattern):
            saves.copy(str(match.relative_to(self._workspace.folder)), self._target_for(match))
        return match is not None

    def goes_with_the_last_values(self) -> bool:
        """Whether the last metrics of a script that made no report describe its last model."""
        saves, counts = self.saves.with_weights, self._reports.counts
        if len(saves) > 1:
            return len(saves) in counts.values()
        return not saves or all(counts[name] < 2 for name in counts - self._counts_at_the_save)

    def _target_for(self, model: Path) -> Path:
        target = self._trial_folder / f"{MODEL}{'' if model.is_dir() else model.suffix}"
        target.parent.mkdir(exist_ok=True)
        return target
