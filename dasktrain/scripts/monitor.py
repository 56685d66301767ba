"""Following one attempt of a script: what to report, when to take a checkpoint, where to end it.

It is told what the script does, in the script's order, and knows nothing of processes.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING

from dasktrain.errors import Paused, TrialError
from dasktrain.protocol.wire import Position
from dasktrain.runner.saving import pairing
from dasktrain.runner.saving.pairing import Saved
from dasktrain.scripts.saving import resuming
from dasktrain.scripts.saving.history import Account, read_account
from dasktrain.scripts.saving.models import Models, is_owed
from dasktrain.scripts.saving.resuming import Restart
from dasktrain.scripts.saving.saves import OpenFiles, Save, Saves
from dasktrain.scripts.scores import explaining
from dasktrain.scripts.scores.reports import Reports
from dasktrain.scripts.scores.values import Values
from dasktrain.scripts.workspace import Workspace
from dasktrain.spec.work import CommandWork

if TYPE_CHECKING:
    from dasktrain.runner.running_trial import RunningTrial

_LEAST_PATIENCE = 3
"""A script that has not saved at its rung runs on for so many reports, or as many again."""
_FREE_WAIT_SECONDS, _SHARE_OF_WAITING = 2.0, 0.05
"""How long in all a script may be held for an earlier checkpoint's upload."""


class Monitor:
    """Its methods raise `Restart`, `Pruned` or `Paused` where the script is to be ended."""

    def __init__(
        self,
        work: CommandWork,
        trial: RunningTrial,
        workspace: Workspace,
        read: Callable[[], Iterable[Values]],
        open_files: OpenFiles,
    ) -> None:
        """`read` gives the values that the script has printed or written since its last call."""
        self._trial, self._workspace, self._read = trial, workspace, read
        self._assignment, self._open_files = trial.job.assignment, open_files
        self.stored = stored = read_account(trial.folder)
        self.is_resumed = bool(stored.checkpoint) or not stored.is_whole
        self.reports = Reports(
            trial.objectives,
            progress=self._assignment.progress,
            scores=stored.scores,
            habits=stored.habits,
            phase=stored.phase,
        )
        self.scores = self.reports.scores
        self._objective = next(iter(trial.objectives.items()), ("", "min"))
        self.checkpoints = self.models = None
        if pattern := work.paths.get("checkpoint"):
            self.checkpoints = Saves(workspace, pattern, stored.checkpoints)
        if "model" in work.paths:
            saves = Saves(workspace, work.paths["model"], stored.models, without=pattern)
            store = trial.workspace / "models"
            self.models = Models(
                saves, self.reports, workspace, trial.folder, store, stored.model_on_disk
            )
        self._earlier_models = len(stored.models)
        self.pairs = bool(self.models and trial.objectives and stored.is_whole)
        self.pairs &= self._assignment.score != "last"
        self.sent = stored.sent
        self._as_sent = dict(self.scores[self.sent - 1].metrics) if self.sent else {}
        self._sent_epoch: int | None = None
        self._resumed_at = len(self.scores)
        self._before_the_look = len(self.scores)
        """How many reports are known to precede any change that the next look finds."""
        self.saved_reports = len(self.scores) if self.is_resumed else -1
        """How many reports the last checkpoint holds."""
        self._loop: int | None = None
        self._committed: object = None
        self._upload: Future[None] | None = None
        self._began, self._waited = time.monotonic(), 0.0
        self._stop: tuple[int, int, int] | None = None
        """The counts of reports, checkpoints and models when the script was asked to stop."""
        self._is_at_rest, self.is_between_saves = True, False

    def close(self) -> None:
        """Wait until the last checkpoint is with the master."""
        if self._upload:
            self._upload.result()

    def begin(self) -> None:
        """Send the reports that an earlier attempt has held back."""
        self._send()
        if self._trial.is_at_its_rung and (self.holds_reports or not self.stored.outcome):
            raise Paused
        is_checked = self.stored.is_whole and not self.stored.outcome
        if is_checked and self.scores and not self.scores[-1].counters:
            self.note_fault(resuming.NO_COUNTER)
        if self.models and self.pairs:
            self.models.copy_the_last()

    @property
    def holds_reports(self) -> bool:
        return self.sent < len(self.scores)

    # What the script does. Except in `poll`, it waits meanwhile.

    def poll(self, *, quiet_seconds: float) -> None:
        """A save counts as finished once it has looked whole for `quiet_seconds`."""
        self.look()
        for saves in self._all_saves():
            is_quiet = time.monotonic() - saves.changed_at >= quiet_seconds
            if not saves.is_sealed and (self._is_past(saves) or (is_quiet and saves.looks_whole())):
                self._seal(saves)
        self._go_on(is_quiet=True)

    def is_about_to_score(self) -> None:
        self.look()
        for saves in self._all_saves():
            self._seal(saves)

    def has_scored(self, rows: Iterable[Values]) -> None:
        self.take(rows)
        self._before_the_look = len(self.scores)
        self._go_on()

    def is_about_to_write(self, path: Path, loop: int | None) -> None:
        self.look()
        self._loop = loop
        name = self._workspace.name_of(path)
        for saves in self._all_saves():
            if saves.holds(name):
                self._seal(saves)
            saves.wait_for_a_tick(name)
        if self.checkpoints and self.checkpoints.is_at(name) and self.checkpoints.all:
            last = self.checkpoints.all[-1]
            # If the last one came before its report, this one is of the next epoch.
            is_boundary = last.after < (self._reports_in(last) or 0)
            for saves in self._all_saves() if is_boundary else ():
                self._seal(saves)
            self._go_on(is_boundary=is_boundary, may_wait=True)

    def is_about_to_train(self, release: Callable[[], None]) -> None:
        """`release` lets the script go on, so that it trains while its files are copied."""
        self.look()
        self.reports.note_training()
        release()
        for saves in self._all_saves():
            self._seal(saves)
        self._send()
        self._go_on(is_boundary=True)

    def is_about_to_load(self) -> None:
        self.is_about_to_score()
        self.reports.has_loaded = True

    def note_fault(self, fault: resuming.Fault | None) -> None:
        is_fit = self._assignment.is_searched and not self._assignment.smoke
        if fault and self.is_resumed and (fault.miscounts or is_fit):
            raise Restart(fault.cause, is_the_scripts=True)

    # Reports

    def take(self, rows: Iterable[Values]) -> None:
        reports, before, repeats = self.reports, len(self.scores), self.reports.repeats
        for values in rows:
            reports.take(values)
        count = len(self.scores)
        if self.models and count - before > 1:  # a buffer may have held them back
            for save in self.models.saves.all:
                save.during += count - before if save.after + save.during == before else 0
        if self.models and reports.repeats > repeats:  # so it has saved that model again too
            self.models.forget_saves_from(self._earlier_models)
        # A fault may show only once the script has given enough counters to show their rhythm.
        # So it is sought ever less often, which keeps the cost linear.
        if (count - self._resumed_at).bit_length() > (before - self._resumed_at).bit_length():
            self.check_resumes()
        self._send()

    def check_resumes(self) -> None:
        if self.stored.is_whole and self.is_resumed:
            self.note_fault(resuming.resume_fault(self.scores))

    def _send(self) -> None:
        if self.sent and self.scores[self.sent - 1].metrics != self._as_sent:
            self.sent -= 1  # metrics have come after its score
        while self.holds_reports:
            score = self.scores[self.sent]
            if self._trial.is_at_its_rung and score.epoch != self._sent_epoch:
                return
            self.sent, self._as_sent = self.sent + 1, dict(score.metrics)
            self._sent_epoch = score.epoch
            self._trial.report_epoch(score.metrics, score.epoch, last=score.last)

    # Saves

    def _all_saves(self) -> list[Saves]:
        return [each for each in (self.models and self.models.saves, self.checkpoints) if each]

    def read(self) -> None:
        """Take what the script has printed, and look at its files if that held a report."""
        before = len(self.scores)
        self.take(self._read())
        if len(self.scores) > before:
            self.look()

    def look(self) -> None:
        self.take(self._read())
        after, self._before_the_look = self._before_the_look, len(self.scores)
        changed = [(saves, changes) for saves in self._all_saves() if (changes := saves.changes())]
        if changed:
            self.take(self._read())
        place = Saved(after, self.reports.phase, len(self.scores) - after, self._loop)
        for saves, changes in changed:
            saves.record(changes, place)
            saves.is_at_rest(self._open_files)  # a file that is open now goes on as this save
        if self.models:
            self.models.note_look(has_changed=any(each is self.models.saves for each, _ in changed))

    def _is_past(self, saves: Saves) -> bool:
        """Whether the script has reported or trained since its last save."""
        last = saves.all[-1]
        return last.after + last.during < len(self.scores) or last.phase < self.reports.phase

    def _seal(self, saves: Saves) -> None:
        if saves.is_sealed or not saves.is_at_rest(self._open_files):
            return
        saves.is_sealed = True
        if self.models and self.pairs and saves is self.models.saves:
            self.models.copy_the_last()
            self.models.forget_all_but(self._worth_keeping(self.scores, saves.weighty))

    def _worth_keeping(self, scores: list[pairing.Scored], saves: list[Save]) -> list[Save]:
        best = self._assignment.score == "best"
        return [saves[i] for i in pairing.worth_keeping(scores, saves, self._objective, best=best)]

    # Checkpoints and pauses

    def _reports_in(self, save: Save) -> int | None:
        assert self.checkpoints is not None
        return resuming.reports_in(save, self.checkpoints.all, self.scores, self.reports.phase)

    def _go_on(
        self, *, is_boundary: bool = False, is_quiet: bool = False, may_wait: bool = False
    ) -> None:
        """Take a checkpoint if one is ready, and pause if that is due."""
        if self._upload and self._upload.done():
            self._upload.result()
        if self._stop:
            return
        is_complete = self._take_checkpoint(is_boundary, may_wait=may_wait or not is_quiet)
        is_up_to_date = is_complete and self.saved_reports == len(self.scores)
        # Optimizer steps show where an epoch's saves and lines end. Otherwise habit does.
        is_between = is_up_to_date and (is_boundary or (is_quiet and not self.reports.phase))
        is_saved = self.saved_reports >= self.sent
        self.is_between_saves = is_between or (is_complete and not is_up_to_date)
        if not self._trial.is_at_its_rung:
            return
        patience = 1 if is_saved else max(_LEAST_PATIENCE, self.sent) if self.checkpoints else 0
        if (is_saved and is_between) or len(self.scores) - self.sent > patience:
            raise Paused

    def _take_checkpoint(self, is_boundary: bool, *, may_wait: bool) -> bool:
        """Returns whether the last checkpoint holds all that the script saves for its report."""
        saves = self.checkpoints
        if not (saves and saves.changed_at and saves.is_sealed):
            return False
        save = saves.all[-1]
        count = self._reports_in(save)
        if count is None or not (is_boundary or self._is_past(saves) or saves.looks_whole()):
            return False
        is_closed = is_boundary or count < len(self.scores) or not count
        is_closed = is_closed or self.scores[count - 1].phase < self.reports.phase
        owed = False if is_closed else self._is_owed(save)
        if owed or (self.models and not self.models.saves.is_sealed):
            return False
        if not self._commit(count, save, is_cut=owed is None, may_wait=may_wait):
            return False
        has_no_habit = self.models is not None and not self.models.saves.all
        is_usual = count > 1 or saves.looks_whole()
        return is_closed or (is_usual and (owed is False or (has_no_habit and count > 1)))

    def _is_owed(self, save: Save) -> bool | None:
        """Whether the script has yet to save or print something that belongs to its last report."""
        assert self.checkpoints is not None
        last, previous = self.scores[-1], self.scores[-2:][0]
        before = (s for s in self.checkpoints.all[-3:] if s.after == save.after and s is not save)
        follows = any(each.after and not each.sizes.keys() & save.sizes.keys() for each in before)
        if follows and save.after < len(self.scores):  # a part of it comes after the report
            return True
        if (previous.metrics.keys() & self._trial.objectives.keys()) - last.metrics.keys():
            return True
        if not (self.models and self.pairs):
            return False
        return is_owed(self.scores, self.models.saves.weighty, self._objective)

    def _commit(self, count: int, save: Save, *, is_cut: bool, may_wait: bool) -> bool:
        assert self.checkpoints is not None
        models = self._models_up_to(count, save)
        key = (save.number, self.checkpoints.changed_at, count, is_cut, repr(models and models[-1]))
        if key == self._committed:
            return True
        if models is None or not self._is_uploaded(may_wait):
            return False
        self._workspace.files.keep()
        if not all(saves.is_unchanged() for saves in self._all_saves()):
            return False
        scores = self.scores[:count]
        scores[-1:] = [dataclasses.replace(s, is_cut=s.is_cut or is_cut) for s in scores[-1:]]
        account = self._account(scores, models)
        account.checkpoint, account.phase = save.match, save.phase
        self._store(account)
        self._committed = key
        return True

    def _models_up_to(self, count: int, checkpoint: Save) -> list[Save] | None:
        """The model's saves that a checkpoint holds, or `None` if that is not known."""
        if not (self.models and self.pairs):
            return []
        saves = self.models.saves.all
        if self.reports.phase:
            return [save for save in saves if save.phase <= checkpoint.phase]
        held = [save for save in saves if save.after + save.during <= count]
        weighty = self.models.saves.weighty
        leads = bool(weighty) and weighty[0].after + weighty[0].during == 0
        return None if leads and held and held[-1].after == count else held

    def _account(self, scores: list[pairing.Scored], models: list[Save]) -> Account:
        account = Account(
            scores, min(self.sent, len(scores)), self.reports.phase, self.reports.habits
        )
        account.is_whole = self.stored.is_whole
        account.checkpoints = self.checkpoints.all if self.checkpoints else []
        if self.models and self.pairs:
            numbers = {save.number for save in models}
            weighty = [save for save in self.models.saves.weighty if save.number in numbers]
            is_on_disk = bool(weighty) and weighty[-1].number == self.models.on_disk
            account.models = models
            account.model_on_disk = self.models.on_disk if is_on_disk else None
            self.models.add_to_checkpoint(self._worth_keeping(scores, weighty))
        return account

    def _store(self, account: Account) -> None:
        account.write(self._trial.folder)
        position = Position(account.scores[-1].epoch if account.scores else 0)
        uploader = ThreadPoolExecutor(1)
        self._upload = uploader.submit(self._trial.commit_and_wait, position)
        uploader.shutdown(wait=False)
        self.saved_reports = len(account.scores)

    def _is_uploaded(self, may_wait: bool) -> bool:
        """The trial's folder must not change while it is sent."""
        if self._upload is None:
            return True
        start = time.monotonic()
        allowed = _FREE_WAIT_SECONDS + _SHARE_OF_WAITING * (start - self._began) - self._waited
        is_needed = self._trial.is_at_its_rung or self._stop
        wait([self._upload], None if is_needed else max(allowed, 0) if may_wait else 0)
        self._waited += time.monotonic() - start
        return self._upload.done()

    # The end

    def note_stop(self) -> None:
        """The script is about to be asked to save and end."""
        self.look()
        self._is_at_rest = all(
            saves.is_sealed or (saves.looks_whole() and saves.is_at_rest(self._open_files))
            for saves in self._all_saves()
        )
        for saves in self._all_saves() if self._is_at_rest else ():
            self._seal(saves)
        checkpoints, models = self.checkpoints, self.models
        self._stop = (
            len(self.scores),
            len(checkpoints.all) if checkpoints else 0,
            len(models.saves.all) if models else 0,
        )

    def take_the_last_checkpoint(self, *, has_succeeded: bool) -> None:
        """After a script has ended on SIGTERM."""
        assert self._stop is not None
        self.is_about_to_score()
        reports, checkpoints, models = self._stop
        saves = self.checkpoints
        if not (saves and saves.is_sealed):
            return
        is_its_answer = self._is_at_rest and len(saves.all) > checkpoints
        if is_its_answer and reports == len(self.scores):
            # Its weights are between two reports, which says nothing of the script's habits.
            save = saves.all[-1]
            saves.forget_from(checkpoints)
            if self.models:
                self.models.forget_saves_from(models)
            is_cut = bool(self.scores) and self.scores[-1].phase == self.reports.phase
            self._commit(
                reports, save, is_cut=is_cut and self._is_owed(save) is not False, may_wait=True
            )
        elif is_its_answer or has_succeeded or (len(saves.all) == checkpoints and self._is_at_rest):
            self._take_checkpoint(is_boundary=False, may_wait=True)

    def note_success(self) -> None:
        """The script has ended with status 0."""
        self.is_about_to_score()
        self.check_resumes()
        if self.is_resumed and self.stored.is_whole and len(self.scores) == self._resumed_at:
            saves = self.stored.checkpoints
            is_seen = self.reports.phase or (saves and saves[-1].loop is not None)
            if self.scores and not (is_seen or self.scores[-1].last):
                cause = "it ended as it resumed, so nothing shows the epoch of its checkpoint"
                raise Restart(cause, is_the_scripts=False)

    def keep_the_model(self) -> pairing.Scored | None:
        """Of a script that has finished. Returns the report that scored the model, if one did."""
        if self.models is None:
            return None
        if not (self.pairs and self.models.saves.all and self.scores):
            was_cut = any(score.is_cut for score in self.scores) and not self._assignment.smoke
            if not self.models.keep_the_last() and was_cut:
                raise Restart("it was ended before it saved its model", is_the_scripts=False)
            return None
        kept = self.models.keep_the_scored(self._objective, self._assignment.score)
        if not isinstance(kept, pairing.Doubt):
            return kept
        if self.is_resumed:
            raise Restart(kept.cause, is_the_scripts=False)
        raise TrialError(explaining.doubt(kept.cause, is_best=self._assignment.score == "best"))

    def keep_its_end(self, outcome: dict[str, object]) -> None:
        account = self._account(self.scores, [])
        account.outcome = outcome
        self._store(account)
