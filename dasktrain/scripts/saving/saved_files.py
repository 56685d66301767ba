"""The checkpoints and models that one attempt of a script saves, tracked together."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dasktrain.runner.saving import pairing
from dasktrain.scripts.saving.history import History
from dasktrain.scripts.saving.models import Models
from dasktrain.scripts.saving.saves import OpenFiles, Save, Saves
from dasktrain.scripts.scores.reports import Reports
from dasktrain.scripts.workspace import Workspace
from dasktrain.spec.work import CommandWork

if TYPE_CHECKING:
    from dasktrain.runner.running_trial import RunningTrial


class SavedFiles:
    def __init__(
        self,
        work: CommandWork,
        trial: RunningTrial,
        workspace: Workspace,
        stored: History,
        reports: Reports,
        open_files: OpenFiles,
    ) -> None:
        self.workspace, self.reports, self.open_files = workspace, reports, open_files
        self.objective = next(iter(trial.objectives.items()), ("", "min"))
        self.score_rule = trial.job.assignment.score
        self.checkpoints = self.models = None
        if pattern := work.paths.get("checkpoint"):
            self.checkpoints = Saves(workspace, pattern, stored.checkpoints)
        if "model" in work.paths:
            saves = Saves(workspace, work.paths["model"], stored.models, without=pattern)
            store = trial.workspace / "models"
            self.models = Models(
                saves, reports, workspace, trial.folder, store, stored.model_on_disk
            )
        is_paired = trial.objectives and stored.is_whole and self.score_rule != "last"
        self.paired_models = self.models if is_paired else None
        """`models`, if each has to be paired with the report that scored it."""
        self.all = [each for each in (self.models and self.models.saves, self.checkpoints) if each]

    def is_past(self, saves: Saves) -> bool:
        """Whether the script has reported or trained since the last of these saves."""
        last, reports = saves.all[-1], self.reports
        return last.after + last.during < len(reports.scores) or last.phase < reports.phase

    def seal(self, saves: Saves) -> None:
        """Mark the last save as finished, unless it is still being written. A model is copied."""
        if saves.is_sealed or not saves.is_at_rest(self.open_files):
            return
        saves.is_sealed = True
        if (models := self.paired_models) and saves is models.saves:
            models.copy_the_last()
            models.forget_all_but(self.worth_keeping(self.reports.scores, saves.with_weights))

    def seal_all(self) -> None:
        for saves in self.all:
            self.seal(saves)

    def worth_keeping(self, scores: list[pairing.Scored], saves: list[Save]) -> list[Save]:
        """The saved models that may still become the trial's model."""
        best = self.score_rule == "best"
        return [saves[i] for i in pairing.worth_keeping(scores, saves, self.objective, best=best)]
