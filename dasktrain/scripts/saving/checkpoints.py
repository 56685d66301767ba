"""Deciding when a script's saved files make a complete checkpoint, and uploading it."""

from __future__ import annotations

import dataclasses
import itertools
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from dasktrain.protocol.attempt_types import Position
from dasktrain.runner.running_trial import RunningTrial
from dasktrain.runner.saving import pairing
from dasktrain.scripts.saving.history import History
from dasktrain.scripts.saving.models import Models
from dasktrain.scripts.saving.saves import Save, Saves
from dasktrain.scripts.scores.reports import Reports

_FREE_WAIT_SECONDS, _SHARE_OF_WAITING = 2.0, 0.05
"""The most time a script may be blocked on uploads: these seconds, plus this share of runtime."""


@dataclasses.dataclass(eq=False)
class Checkpointer:
    """Uploads a script's checkpoints to the master, each with the reports that it covers."""

    trial: RunningTrial
    stored: History
    reports: Reports
    checkpoints: Saves | None
    models: Models | None

    def __post_init__(self) -> None:
        self._scores = self.reports.scores
        self.saved_reports = len(self._scores) if self.stored.is_resumed else -1
        """How many reports the last checkpoint holds."""
        self._committed: object = None
        self._upload: Future[bool | None] | None = None
        self._began, self._waited = time.monotonic(), 0.0
        self.stop: tuple[int, int, int] | None = None
        """The counts of reports, checkpoints and models when the script was asked to stop."""
        self._is_at_rest = True

    def reports_in(self, save: Save) -> int | None:
        """Infer how many reports `save` covers, or `None`. `resume_fault` verifies it later."""
        scores, phase, after = self._scores, self.reports.phase, save.after
        if save.during:
            return after + 1 if save.during == 1 else None
        if not phase:
            leads = self._leads(save)
            is_known = leads is not None and after + leads <= len(scores)
            return after + bool(leads) if is_known else None
        if after and scores[after - 1].phase == save.phase:
            return after
        if after < len(scores):
            return after + (scores[after].phase == save.phase)
        return after if 0 < save.phase < phase else None

    def _leads(self, save: Save) -> bool | None:
        """Whether the script writes this kind of save before it reports, judging by epoch one."""
        assert self.checkpoints is not None
        saves, scores = self.checkpoints.all, self._scores
        alike = (each for each in saves if each.sizes.keys() & save.sizes.keys())
        places = [each.after + each.during for each in itertools.islice(alike, 2)]
        epochs = (s.counters.get("epoch", s.counters.get("loop", i)) for i, s in enumerate(scores))
        length = next((len(list(run)) for _, run in itertools.groupby(epochs)), 1)
        if length > 1 and length == len(scores) and len(places) == 1:
            return None  # the epoch has several validations, and more may come
        return places[0] == 0 or (places[0] == length - 1 and length not in places)

    def take(self, is_boundary: bool, *, may_wait: bool) -> bool:
        """Upload the last save if it is ready. Returns whether its epoch has no more saves due."""
        saves = self.checkpoints
        if not (saves and saves.changed_at and saves.is_sealed):
            return False
        save = saves.all[-1]
        count = self.reports_in(save)
        is_finished = is_boundary or save.is_past(self.reports) or saves.looks_complete()
        if count is None or not is_finished:
            return False
        is_closed = is_boundary or count < len(self._scores) or not count
        is_closed = is_closed or self._scores[count - 1].phase < self.reports.phase
        owed = False if is_closed else self._is_owed(save)
        if owed or (self.models and not self.models.saves.is_sealed):
            return False
        if not self._commit(count, save, is_cut=owed is None, may_wait=may_wait):
            return False
        has_no_habit = self.models is not None and not self.models.saves.all
        is_usual = count > 1 or saves.looks_complete()
        return is_closed or (is_usual and (owed is False or (has_no_habit and count > 1)))

    def _is_owed(self, save: Save) -> bool | None:
        """Whether the last report still awaits a file or a metric. `None` if unknown."""
        assert self.checkpoints is not None
        last, previous = self._scores[-1], self._scores[-2:][0]
        before = (s for s in self.checkpoints.all[-3:] if s.after == save.after and s is not save)
        follows = any(each.after and not each.sizes.keys() & save.sizes.keys() for each in before)
        if follows and save.after < len(self._scores):  # a part is written after the report
            return True
        if (previous.metrics.keys() & self.trial.objectives.keys()) - last.metrics.keys():
            return True
        return self.models.is_owed() if self.models and self.models.is_paired else False

    def _commit(self, count: int, save: Save, *, is_cut: bool, may_wait: bool) -> bool:
        assert self.checkpoints is not None
        models = self._models_up_to(count, save)
        changed_at = self.checkpoints.changed_at
        key = (save.number, changed_at, count, is_cut, repr(models and models[-1]))
        if key == self._committed:
            return True
        if models is None or not self._is_uploaded(may_wait):
            return False
        self.checkpoints.workspace.files.keep()
        watched = (self.models and self.models.saves, self.checkpoints)
        if not all(saves.is_unchanged() for saves in watched if saves):
            return False
        scores = self._scores[:count]
        scores[-1:] = [dataclasses.replace(s, is_cut=s.is_cut or is_cut) for s in scores[-1:]]
        history = self._history(scores, models)
        history.checkpoint, history.phase = save.match, save.phase
        self._store(history)
        self._committed = key
        return True

    def _models_up_to(self, count: int, checkpoint: Save) -> list[Save] | None:
        """The model saves to include in a checkpoint of `count` reports, or `None` if unknown."""
        if not (self.models and self.models.is_paired):
            return []
        saves = self.models.saves.all
        if self.reports.phase:
            return [save for save in saves if save.phase <= checkpoint.phase]
        held = [save for save in saves if save.after + save.during <= count]
        with_weights = self.models.saves.with_weights
        leads = bool(with_weights) and with_weights[0].after + with_weights[0].during == 0
        return None if leads and held and held[-1].after == count else held

    def _history(self, scores: list[pairing.Scored], models: list[Save]) -> History:
        sent, reports = min(self.stored.sent, len(scores)), self.reports
        history = History(scores, sent, reports.phase, reports.habits)
        history.is_whole = self.stored.is_whole
        history.checkpoints = self.checkpoints.all if self.checkpoints else []
        if self.models and self.models.is_paired:
            numbers = {save.number for save in models}
            with_weights = [s for s in self.models.saves.with_weights if s.number in numbers]
            is_on_disk = bool(with_weights) and with_weights[-1].number == self.models.on_disk
            history.models = models
            history.model_on_disk = self.models.on_disk if is_on_disk else None
            self.models.add_to_checkpoint(scores, with_weights)
        return history

    def _store(self, history: History) -> None:
        history.write(self.trial.folder)
        position = Position(history.scores[-1].epoch if history.scores else 0)
        uploader = ThreadPoolExecutor(1)
        self._upload = uploader.submit(self.trial.commit_and_wait, position)
        uploader.shutdown(wait=False)
        self.saved_reports = len(history.scores)

    def _is_uploaded(self, may_wait: bool) -> bool:
        """Wait as allowed, and return whether the upload is done, so the folder may change."""
        if self._upload is None:
            return True
        start = time.monotonic()
        allowed = _FREE_WAIT_SECONDS + _SHARE_OF_WAITING * (start - self._began) - self._waited
        is_needed = self.trial.is_at_its_rung or self.stop
        wait([self._upload], None if is_needed else max(allowed, 0) if may_wait else 0)
        self._waited += time.monotonic() - start
        return self._upload.done()

    def close(self) -> None:
        """Wait until the master has the last checkpoint."""
        if self._upload:
            self._upload.result()

    def raise_if_upload_failed(self) -> None:
        if self._upload and self._upload.done():
            self._upload.result()

    def note_stop(self, *, is_at_rest: bool) -> None:
        """Record what the script had saved and reported before it is sent SIGTERM."""
        self._is_at_rest = is_at_rest
        self.stop = (
            len(self._scores),
            len(self.checkpoints.all) if self.checkpoints else 0,
            len(self.models.saves.all) if self.models else 0,
        )

    def take_the_last(self, *, has_succeeded: bool) -> None:
        """Commit what the script has saved in answer to SIGTERM, once it has exited."""
        assert self.stop is not None
        reports, checkpoints, models = self.stop
        saves = self.checkpoints
        if not (saves and saves.is_sealed):
            return
        is_answer = self._is_at_rest and len(saves.all) > checkpoints
        if is_answer and reports == len(self._scores):
            # A save on SIGTERM lies between two reports, so it is no evidence of a saving policy.
            save = saves.all[-1]
            saves.forget_from(checkpoints)
            if self.models:
                self.models.forget_saves_from(models)
            is_cut = bool(self._scores) and self._scores[-1].phase == self.reports.phase
            self._commit(
                reports, save, is_cut=is_cut and self._is_owed(save) is not False, may_wait=True
            )
        elif is_answer or has_succeeded or (len(saves.all) == checkpoints and self._is_at_rest):
            if self.models and saves.all and saves.all[-1].loop is not None:
                # A model that is saved after the loop was cut short is not the final one.
                later = enumerate(self.models.saves.all[models:], models)
                first = next((index for index, save in later if save.loop is None), None)
                if first is not None:
                    self.models.forget_saves_from(first)
            self.take(is_boundary=False, may_wait=True)

    def store_outcome(self, outcome: dict[str, Any]) -> None:
        """Commit a finished script's outcome, so that a promotion need not run the script again."""
        history = self._history(self._scores, [])
        history.outcome = outcome
        self._store(history)
