"""Copies of a script's models, so that the scored one outlives what the script saves later."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from dasktrain import disk
from dasktrain.isolation.view import names_in
from dasktrain.protocol.trial_files import EARLIER_MODELS, MODEL
from dasktrain.runner import pairing
from dasktrain.runner.command.saves import Save, Saves
from dasktrain.runner.command.workspace import Workspace
from dasktrain.runner.pairing import Objective, Scored


class Models:
    def __init__(
        self,
        saves: Saves,
        workspace: Workspace,
        trial_folder: Path,
        store: Path,
        on_disk: int | None,
    ) -> None:
        """`on_disk` is the number of the save that the script's own files are those of."""
        self.saves, self._workspace, self._store = saves, workspace, store
        self._trial_folder, self._earlier = trial_folder, trial_folder / EARLIER_MODELS
        self.on_disk = on_disk
        disk.remove(store)
        store.mkdir()
        for name in names_in(self._earlier):
            shutil.copytree(self._earlier / name, store / name, copy_function=os.link)

    def note_change(self) -> None:
        self.on_disk = self.saves.weighty[-1].number
        if self.on_disk == self.saves.all[-1].number:  # any copy lacks a part of it
            disk.remove(self._store / str(self.on_disk))

    def copy_the_last(self) -> None:
        """Call it while the script's files are at rest. Nothing is kept if they change."""
        for save in (each for each in self.saves.all if each.number == self.on_disk):
            place = self._store / str(save.number)
            with contextlib.suppress(FileNotFoundError, shutil.Error):  # the script has removed it
                self.saves.copy(save.match, place / Path(save.match).name)
                if self.saves.is_unchanged():
                    return
            disk.remove(place)

    def forget_saves_from(self, index: int) -> None:
        """The later ones are of weights that no report will score."""
        if self.saves.all[index:]:
            self.saves.forget_from(index)
            self.on_disk = None

    def forget_all_but(self, wanted: Collection[Save]) -> None:
        for name in set(names_in(self._store)) - {str(save.number) for save in wanted}:
            disk.remove(self._store / name)

    def add_to_checkpoint(self, wanted: Collection[Save]) -> None:
        """The script's own files are in the checkpoint already."""
        names = {str(save.number) for save in wanted if save.number != self.on_disk}
        for name in set(names_in(self._earlier)) - names:
            disk.remove(self._earlier / name)
        for name in names & set(names_in(self._store)) - set(names_in(self._earlier)):
            shutil.copytree(self._store / name, self._earlier / name, copy_function=os.link)

    def keep(self, save: Save) -> bool:
        """Make it the trial's model, unless it is gone."""
        if save.number == self.on_disk and (self._workspace.folder / save.match).exists():
            self.keep_as_it_is(self._workspace.folder / save.match)
            return True
        copy = self._store / str(save.number) / Path(save.match).name
        if copy.exists():
            copy.rename(self._target_for(copy))
            return True
        return False

    def keep_as_it_is(self, match: Path) -> None:
        self.saves.copy(str(match.relative_to(self._workspace.folder)), self._target_for(match))

    def _target_for(self, model: Path) -> Path:
        target = self._trial_folder / f"{MODEL}{'' if model.is_dir() else model.suffix}"
        target.parent.mkdir(exist_ok=True)
        return target


def is_owed(scores: Sequence[Scored], saves: Sequence[Save], objective: Objective) -> bool | None:
    """Whether the script will yet save a model for its last report. `None` if nothing shows it."""
    count = len(scores)
    if not saves:
        return None
    if saves[0].after + saves[0].during == 0 and saves[0].phase == scores[0].phase:
        # It saves first, unless that was of untrained weights, which only optimizer steps show.
        return False if count > 1 or scores[0].phase else None
    if saves[-1].after + saves[-1].during >= count:
        return False
    improved = pairing.improvements(scores, objective, forgets=True)[1]
    if count - 1 in improved or not {s.after + s.during - 1 for s in saves} <= improved:
        return True
    return False if len(saves) < count - 1 else None
