"""Monitoring one attempt of a script: what to report, when to checkpoint, and when to pause.

The monitor is told what the script does, in the script's order, and knows nothing of processes.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from pathlib import Path

from dasktrain.errors import Paused, TrialError
from dasktrain.runner.running_trial import RunningTrial
from dasktrain.runner.saving import pairing
from dasktrain.runner.saving.pairing import Saved
from dasktrain.scripts.saving import history
from dasktrain.scripts.saving.checkpoints import Checkpointer
from dasktrain.scripts.saving.history import Restart, read_history
from dasktrain.scripts.saving.models import Models
from dasktrain.scripts.saving.saves import OpenFiles, Saves
from dasktrain.scripts.scores.reports import Reports
from dasktrain.scripts.scores.values import Values
from dasktrain.scripts.workspace import Workspace
from dasktrain.spec.work import CommandWork

_LEAST_PATIENCE = 3
"""The minimum number of reports past its rung that a script may take to checkpoint and pause."""


class Monitor:
    """Handles a script's events. Raises `Restart`, `Pruned` or `Paused` to end the script."""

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
        self.stored = stored = read_history(trial.folder)
        self.is_resumed = stored.is_resumed
        self.reports = Reports(
            trial.objectives,
            progress=self._assignment.progress,
            scores=stored.scores,
            habits=stored.habits,
            phase=stored.phase,
        )
        self.scores = self.reports.scores
        self.checkpoints = self.models = None
        if pattern := work.paths.get("checkpoint"):
            self.checkpoints = Saves(workspace, pattern, stored.checkpoints)
        if "model" in work.paths:
            saves = Saves(workspace, work.paths["model"], stored.models, without=pattern)
            self.models = Models(trial, saves, self.reports, stored)
        self._all_saves = [s for s in (self.models and self.models.saves, self.checkpoints) if s]
        self.checkpointer = Checkpointer(trial, stored, self.reports, self.checkpoints, self.models)
        self._earlier_models = len(stored.models)
        self._as_sent = dict(self.scores[self.stored.sent - 1].metrics) if self.stored.sent else {}
        self._sent_epoch: int | None = None
        self.resumed_at = len(self.scores)
        self._before_scan = len(self.scores)
        """The report count at the last scan or score. File changes found later come after these."""
        self._loop: int | None = None
        self.is_between_saves = False

    def begin(self) -> None:
        """Send the reports that an earlier attempt withheld because they were past its rung."""
        self._send()
        if self._trial.is_at_its_rung and (self.holds_reports or not self.stored.outcome):
            raise Paused
        is_checked = self.stored.is_whole and not self.stored.outcome
        if is_checked and self.scores and not self.scores[-1].counters:
            self.note_fault(history.NO_COUNTER)
        if self.models and self.models.is_paired:
            self.models.copy_the_last()

    @property
    def holds_reports(self) -> bool:
        return self.stored.sent < len(self.scores)

    # The script's events. The script is blocked during each of them, except `poll`.

    def poll(self, *, quiet_seconds: float) -> None:
        """Scan the files. A save is finished once it has looked complete for `quiet_seconds`."""
        self.scan()
        for saves in self._all_saves:
            is_quiet = time.monotonic() - saves.changed_at >= quiet_seconds
            if saves.is_sealed:
                continue
            if saves.all[-1].is_past(self.reports) or (is_quiet and saves.looks_complete()):
                self._seal(saves)
        self._checkpoint_or_pause(is_quiet=True)

    def seal_saves(self) -> None:
        """Treat the saves so far as finished, as when the script is about to score, or exits."""
        self.scan()
        self._seal(*self._all_saves)

    def has_scored(self, rows: Iterable[Values]) -> None:
        self.take(rows)
        self._before_scan = len(self.scores)
        self._checkpoint_or_pause()

    def is_about_to_write(self, path: Path, loop: int | None) -> None:
        self.scan()
        self._loop = loop
        name = self._workspace.name_of(path)
        for saves in self._all_saves:
            if saves.holds(name):
                self._seal(saves)
            saves.wait_for_a_tick(name)
        if self.checkpoints and self.checkpoints.is_at(name) and self.checkpoints.all:
            last = self.checkpoints.all[-1]
            # If the last checkpoint preceded its report, this write belongs to the next epoch.
            is_boundary = last.after < (self.checkpointer.reports_in(last) or 0)
            if is_boundary:
                self._seal(*self._all_saves)
            self._checkpoint_or_pause(is_boundary=is_boundary, may_wait=True)

    def is_about_to_train(self, release: Callable[[], None]) -> None:
        """Handle an optimizer step. `release` unblocks the script while its files are copied."""
        self.scan()
        self.reports.note_training()
        release()
        self._seal(*self._all_saves)
        self._send()
        self._checkpoint_or_pause(is_boundary=True)

    def is_about_to_load(self) -> None:
        self.seal_saves()
        self.reports.has_loaded = True

    def note_fault(self, fault: history.Fault | None) -> None:
        is_fit = self._assignment.is_searched and not self._assignment.smoke
        if fault and self.is_resumed and (fault.miscounts or is_fit):
            raise Restart(fault.cause, blames_script=True)

    # Reports

    def take(self, rows: Iterable[Values]) -> None:
        reports, before, repeats = self.reports, len(self.scores), self.reports.repeats
        for values in rows:
            reports.take(values)
        count = len(self.scores)
        # a buffer may have delayed these reports past a save
        if self.models and count - before > 1:
            for save in self.models.saves.all:
                save.during += count - before if save.after + save.during == before else 0
        if self.models and reports.repeats > repeats:  # a repeated score comes with a repeated save
            self.models.forget_saves_from(self._earlier_models)
        # A faulty resume may show only after enough reports to reveal the counters' strides.
        # Checking at each power of two keeps the cost linear.
        if (count - self.resumed_at).bit_length() > (before - self.resumed_at).bit_length():
            self.check_resumes()
        self._send()

    def check_resumes(self) -> None:
        if self.stored.is_whole and self.is_resumed:
            self.note_fault(history.resume_fault(self.scores))

    def _send(self) -> None:
        if self.stored.sent and self.scores[self.stored.sent - 1].metrics != self._as_sent:
            self.stored.sent -= 1  # resend the last report, which has gained metrics
        while self.holds_reports:
            score = self.scores[self.stored.sent]
            if self._trial.is_at_its_rung and score.epoch != self._sent_epoch:
                return
            self.stored.sent, self._as_sent = self.stored.sent + 1, dict(score.metrics)
            self._sent_epoch = score.epoch
            self._trial.report_epoch(score.metrics, score.epoch, last=score.last)

    # Saves

    def read(self) -> None:
        """Read the script's new output, and scan its saved files if the output had a new report."""
        before = len(self.scores)
        self.take(self._read())
        if len(self.scores) > before:
            self.scan()

    def scan(self) -> None:
        self.take(self._read())
        after, self._before_scan = self._before_scan, len(self.scores)
        changed = [(saves, changes) for saves in self._all_saves if (changes := saves.changes())]
        if changed:
            self.take(self._read())
        place = Saved(after, self.reports.phase, len(self.scores) - after, self._loop)
        for saves, changes in changed:
            saves.record(changes, place)
            # a file that is open now stays part of this save
            saves.is_at_rest(self._open_files)
        if self.models:
            self.models.note_scan(has_changed=any(each is self.models.saves for each, _ in changed))

    def _seal(self, *watched: Saves) -> None:
        """Mark each latest save as finished, unless it is still being written. Back up a model."""
        for saves in watched:
            if not saves.is_sealed and saves.is_at_rest(self._open_files):
                saves.is_sealed = True
                if self.models and self.models.is_paired and saves is self.models.saves:
                    self.models.copy_the_last()
                    self.models.drop_useless_copies()

    def _checkpoint_or_pause(
        self, *, is_boundary: bool = False, is_quiet: bool = False, may_wait: bool = False
    ) -> None:
        checkpointer = self.checkpointer
        checkpointer.raise_if_upload_failed()
        if checkpointer.stop:
            return
        is_complete = checkpointer.take(is_boundary, may_wait=may_wait or not is_quiet)
        is_up_to_date = is_complete and checkpointer.saved_reports == len(self.scores)
        # An epoch's saves and lines end at the next optimizer step, or else at a silence.
        is_between = is_up_to_date and (is_boundary or (is_quiet and not self.reports.phase))
        sent = self.stored.sent
        is_saved = checkpointer.saved_reports >= sent
        self.is_between_saves = is_between or (is_complete and not is_up_to_date)
        if not self._trial.is_at_its_rung:
            return
        patience = max(_LEAST_PATIENCE, sent) if self.checkpoints else 0
        patience = 1 if is_saved else patience
        if (is_saved and is_between) or len(self.scores) - sent > patience:
            raise Paused

    # The end

    def note_stop(self) -> None:
        """Record the state of the script's files before it is asked to save and exit."""
        self.scan()
        is_at_rest = all(
            saves.is_sealed or (saves.looks_complete() and saves.is_at_rest(self._open_files))
            for saves in self._all_saves
        )
        if is_at_rest:
            self._seal(*self._all_saves)
        self.checkpointer.note_stop(is_at_rest=is_at_rest)

    def note_success(self) -> None:
        """After exit status 0, raise `Restart` unless a resumed script continued correctly."""
        self.seal_saves()
        self.check_resumes()
        if self.is_resumed and self.stored.is_whole and len(self.scores) == self.resumed_at:
            saves = self.stored.checkpoints
            is_seen = self.reports.phase or (saves and saves[-1].loop is not None)
            if self.scores and not (is_seen or self.scores[-1].last):
                cause = "it ended as it resumed, so nothing shows the epoch of its checkpoint"
                raise Restart(cause, blames_script=False)

    def keep_the_model(self) -> pairing.Scored | None:
        """Keep a finished script's model, and return the report that scored it, if one did."""
        if self.models is None:
            return None
        if not (self.models.is_paired and self.models.saves.all and self.scores):
            was_cut = any(score.is_cut for score in self.scores) and not self._assignment.smoke
            if not self.models.keep_the_last() and was_cut:
                raise Restart("it was ended before it saved its model", blames_script=False)
            return None
        kept = self.models.keep_the_scored()
        if not isinstance(kept, pairing.Doubt):
            return kept
        if self.is_resumed:
            raise Restart(kept.cause, blames_script=False)
        advice = "set score: best, last or {mean_of_last: N}, as fits"
        if self._assignment.score == "best":
            advice = "remove score: best"
        raise TrialError(
            f"no model can be kept, as {kept.cause}. Have the script print and flush the score of "
            f"each model that it saves, or {advice}"
        )
