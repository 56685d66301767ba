"""One attempt at a command trial, from making its folder to keeping its files."""

from __future__ import annotations

import contextlib
import json
import shlex
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dasktrain import disk, stop_signal
from dasktrain.errors import ProcessKilled, Pruned, Stopped, TrialError
from dasktrain.protocol.trial_files import MODEL, OWN_FOLDER
from dasktrain.protocol.wire import Outcome, Position, Report
from dasktrain.runner.command import explaining, params
from dasktrain.runner.command.launchers import killing_signal
from dasktrain.runner.command.metrics_file import MetricsFile
from dasktrain.runner.command.output import Output
from dasktrain.runner.command.pause import Pause
from dasktrain.runner.command.process import Process
from dasktrain.runner.command.reports import Reports
from dasktrain.runner.command.saves import Saves
from dasktrain.runner.command.values import LineReader
from dasktrain.runner.command.variables import variables_for
from dasktrain.runner.command.workspace import Workspace
from dasktrain.runner.running_trial import RunningTrial
from dasktrain.spec.work import CommandWork

_READING_STATE = f"{OWN_FOLDER}/reading.json"
_POLL_SECONDS = 0.05
_STRAGGLER_SECONDS = 1.0
"""How long what a command leaves running, such as a `tee`, may go on after the command's end."""


class CommandAttempt:
    def __init__(self, work: CommandWork, trial: RunningTrial) -> None:
        self._work, self._trial = work, trial
        self._is_heard = trial.team.node_rank == 0
        self._is_cut_short = self._is_paused = False
        self._reading = threading.RLock()
        self._home = trial.workspace
        assert trial.view is not None
        self._workspace = Workspace(trial.view, work.paths.values(), trial.folder)
        saved = trial.folder / _READING_STATE
        state = json.loads(saved.read_text()) if saved.exists() else {}
        self._saved_outcome: dict[str, Any] | None = state.pop("outcome", None)
        self._pause = Pause(state.pop("unsent", ()), state.get("epoch", 0), work.can_checkpoint)
        self._reports = Reports(trial.objectives, self._report, **state)
        self._file = MetricsFile(trial.objectives) if "metrics_file" in work.paths else None
        self._reader = LineReader(trial.objectives, work.keys.get("patterns", {}))
        reader = self._reader if self._is_heard and not self._file else None
        self._output = Output(self._home, reader, self._reports)
        self._read_file(is_new=False)

    def run(self) -> Outcome:
        try:
            for report in self._pause.take_unsent():
                if self._lets_through(report):  # the script may yet begin at an earlier epoch
                    self._trial.report_epoch(report.metrics, report.epoch, last=report.last)
            if self._saved_outcome is not None and not self._pause.held:
                return Outcome(**self._saved_outcome)
            if self._is_due_to_pause:
                raise Pruned
            words = self._words()
            try:
                status = self._run(words)
            finally:
                self._remark()
            if self._pause.held and not (self._is_paused or status):
                self._save_its_end(self._outcome(status))
            if self._is_paused or self._pause.held:
                raise Pruned
            number = killing_signal(status, self._work, self._output.rank_status)
            if number and not self._is_cut_short:
                raise ProcessKilled(number)
            return self._outcome(status) if self._is_heard or status else Outcome()
        finally:
            self._output.close()

    def _words(self) -> list[str]:
        work, folder, parent = self._work, self._workspace.folder, self._trial.parent
        model = parent and parent.weights_path
        if work.gets_parent_files and not model:
            raise TrialError("{parent_model} has no value, since the parent has kept no model")
        saved = self._newest("checkpoint")
        checkpoint = str(saved) if saved else None
        words = work.command_line(
            folder=str(folder), parent_model=str(model), checkpoint=checkpoint
        )
        print(f"$ {shlex.join(words)}", file=sys.stderr)
        return words

    def _newest(self, key: str) -> Path | None:
        return self._workspace.newest(self._work.paths[key]) if key in self._work.paths else None

    def _run(self, words: list[str]) -> int:
        """Returns the command's exit status, once nothing of it is left."""
        folder, output, saves = self._workspace.folder, self._output, None
        if self._is_heard and "checkpoint" in self._work.paths:
            saves = Saves(
                self._workspace,
                self._work.paths,
                report_times=self._report_times,
                commit=self._commit,
            )
        variables = variables_for(self._work, self._trial, folder, output.other_ranks.path)
        assert self._trial.view is not None
        variables |= params.hand_over(self._work, self._trial.view, self._home)
        self._trial.listen()
        process = Process(words, folder, variables, output.main.path)
        with contextlib.closing(process), ThreadPoolExecutor(1) as thread:
            watching = thread.submit(saves.watch, process) if saves else None
            try:
                while process.status is None and not self._is_cut_short:
                    if stop_signal.has_come():
                        break
                    self._wait_and_read(process)
                    if process.status is None and self._is_due_to_pause:
                        self._is_paused = self._is_cut_short = True
                    if watching and watching.done():
                        watching.result()
            finally:
                if saves:
                    saves.is_over.set()
            if stop_signal.has_come() and not self._is_cut_short:
                if watching:
                    watching.result()
                self._let_it_save(process, saves)
                raise Stopped
            self._wind_down(process)
        if watching:
            watching.result()
        self._read(is_over=True)
        assert process.status is not None
        return process.status

    def _wind_down(self, process: Process) -> None:
        seconds = _STRAGGLER_SECONDS
        if self._is_cut_short:
            seconds = self._trial.job.assignment.grace
            process.signal_all(signal.SIGTERM)
        self._wait_for_its_end(process, seconds)

    def _let_it_save(self, process: Process, saves: Saves | None) -> None:
        """Send the script SIGTERM, and take what it saves before it ends as the checkpoint."""
        at_rest = saves.state_at_rest(process) if saves else None
        process.ask_to_end()
        self._wait_for_its_end(process, self._trial.job.assignment.grace)
        if saves and not process.descendants():
            self._read(is_over=True)
            saves.take_the_last(process, at_rest)

    def _wait_for_its_end(self, process: Process, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while process.descendants() and time.monotonic() < deadline:
            self._wait_and_read(process)

    def _wait_and_read(self, process: Process) -> None:
        pipes = (self._output.main, self._output.other_ranks)
        process.wait_for((pipe.descriptor for pipe in pipes), _POLL_SECONDS)
        self._read()

    def _read(self, *, is_over: bool = False) -> None:
        with self._reading:
            self._output.read(is_over=is_over)
            self._read_file(is_over=is_over)

    def _read_file(self, *, is_over: bool = False, is_new: bool = True) -> None:
        """The rows that came with the checkpoint are not new: an earlier attempt reported them."""
        if self._file and self._is_heard and (path := self._newest("metrics_file")):
            for values in self._file.new_rows(path, is_over=is_over):
                if is_new:
                    self._reports.take(values)

    def _report_times(self) -> list[tuple[float, int]]:
        self._read()
        return self._reports.times

    @property
    def _is_due_to_pause(self) -> bool:
        return self._trial.is_at_its_rung and self._pause.is_due()

    def _lets_through(self, report: Report) -> bool:
        if self._trial.is_at_its_rung and report.epoch != self._pause.epoch:
            self._pause.hold(report)
            return False
        self._pause.epoch = report.epoch
        return True

    def _report(self, report: Report) -> None:
        if not self._is_cut_short and self._lets_through(report):
            try:
                self._trial.report(report.metrics, epoch=report.epoch, last=report.last)
            except Pruned:
                self._is_cut_short = True

    def _save_its_end(self, outcome: Outcome) -> None:
        """The script has ended before it could be paused, so it need never run again."""
        saved = {"later_metrics": outcome.later_metrics, "where_it_looked": outcome.where_it_looked}
        self._commit(self._pause.held[-1].epoch, outcome=saved)

    def _commit(self, epoch: int, **more: object) -> None:
        with self._reading:
            state = json.dumps(self._reports.state_at(epoch) | self._pause.state_at(epoch) | more)
        disk.write(self._trial.folder / _READING_STATE, state)
        self._trial.commit_and_wait(Position(epoch))
        self._pause.saved_epoch = epoch

    def _remark(self) -> None:
        remarks = [
            f"lines that gave {name} with several values were not read; give command.patterns"
            for name in sorted(self._reader.ambiguous - self._work.keys.get("patterns", {}).keys())
        ]
        for remark in remarks:
            print(f"dasktrain: {remark}", file=sys.stderr)

    def _outcome(self, status: int) -> Outcome:
        trial, reports = self._trial, self._reports
        has_failed = bool(status) and not self._is_cut_short
        model = None if has_failed or self._is_cut_short else self._newest("model")
        if model:
            self._keep_model(model)
        if self._is_heard:
            self._workspace.files.keep(move=True)
        for name, _ in list(disk.walk(trial.folder)) if self._is_cut_short else ():
            if self._work.is_checkpoint_file(name):  # it will never be kept, and may be large
                (trial.folder / name).unlink()
        if has_failed:
            raise TrialError(explaining.failure(status, self._output))
        if "model" in self._work.paths and not model and not self._is_cut_short:
            raise TrialError(explaining.missing_model(self._work, trial.folder))
        trial.was_cut_short = self._is_cut_short
        source = self._file or self._reader
        return Outcome(
            later_metrics={} if self._is_cut_short else reports.later,
            where_it_looked=explaining.search(
                self._work, trial.objectives, reports, source, self._output
            ),
            what_it_read=explaining.readings(reports) if trial.smoke else None,
        )

    def _keep_model(self, model: Path) -> None:
        """Its checkpoints are no part of it, even where the script keeps both in one folder."""
        pattern = self._work.paths.get("checkpoint")
        checkpoints = self._workspace.matches(pattern) if pattern else []
        target = self._trial.folder / f"{MODEL}{'' if model.is_dir() else model.suffix}"
        target.parent.mkdir(exist_ok=True)

        def within(folder: str, names: list[str]) -> list[str]:
            return [name for name in names if Path(folder, name) in checkpoints]

        if model.is_dir():
            shutil.copytree(model, target, ignore=within, ignore_dangling_symlinks=True)
        if not model.is_dir():
            disk.copy_file(model, target)
        elif not any(disk.walk(target)):  # its checkpoints are all that it holds
            shutil.copytree(model, target, dirs_exist_ok=True, ignore_dangling_symlinks=True)
