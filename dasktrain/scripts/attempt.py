"""One attempt at a command trial, from making its folder to keeping its files."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import shlex
import signal
import sys
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from dasktrain import disk, stop_signal
from dasktrain.errors import Paused, ProcessKilled, Pruned, Stopped, TrialError
from dasktrain.protocol.trial_files import EARLIER_MODELS
from dasktrain.protocol.wire import Outcome
from dasktrain.runner.running_trial import SMOKE_REPORTS, RunningTrial
from dasktrain.scripts import params
from dasktrain.scripts.hooks import channel
from dasktrain.scripts.launchers import killing_signal
from dasktrain.scripts.listener import Listener
from dasktrain.scripts.monitor import Monitor
from dasktrain.scripts.process import Process
from dasktrain.scripts.saving import resuming
from dasktrain.scripts.saving.resuming import Restart
from dasktrain.scripts.scores import explaining
from dasktrain.scripts.scores.metrics_file import MetricsFile
from dasktrain.scripts.scores.output import Output
from dasktrain.scripts.scores.reports import SOURCES
from dasktrain.scripts.scores.values import LineReader, Values, values_of_log
from dasktrain.scripts.variables import variables_for
from dasktrain.scripts.workspace import Workspace
from dasktrain.spec.work import CommandWork

_POLL_SECONDS = 0.05
_PAUSE_FOR_EACH_SECOND = 20
"""So that looking at a large folder takes a small share of a core."""
_QUIET_SECONDS = {True: 0.05, None: 0.25, False: math.inf}
"""By whether the process that announced a save is alive. A kill closes a file too, and where no
process has announced the save, that takes a moment to show."""
_REPORTS_BEFORE_A_REMARK = 4
_RELAY_SECONDS = 0.1
"""How long a line may take through a `tee`."""
_STRAGGLER_SECONDS = 1.0
"""How long what a command leaves running, such as a `tee`, may go on after the command's end."""


class _StoppedForSmoke(Exception):
    pass


def run_command(work: CommandWork, trial: RunningTrial) -> Outcome:
    assert trial.sandbox is not None
    try:
        try:
            return _Attempt(work, trial).run()
        except _StoppedForSmoke:
            print("dasktrain: --smoke has stopped the script, to try its resume", file=sys.stderr)
            trial.sandbox.reset()
            return _Attempt(work, trial).run()
    except Restart as restart:
        if trial.smoke:
            raise TrialError(f"{restart}; correct command.checkpoint or command.resume") from None
        ends_pausing = restart.is_the_scripts or trial.job.assignment.has_paused
        return Outcome(restart=str(restart), ends_pausing=ends_pausing)


class _Attempt:
    def __init__(self, work: CommandWork, trial: RunningTrial) -> None:
        self._work, self._trial = work, trial
        self._is_heard = trial.gang.node_rank == 0
        assert trial.sandbox is not None
        self._workspace = Workspace(trial.sandbox, work.paths.values(), trial.folder)
        self._file = MetricsFile(trial.objectives) if "metrics_file" in work.paths else None
        self._reader = LineReader(trial.objectives, work.keys.get("patterns", {}))
        has_patterns = next(iter(trial.objectives), None) in work.keys.get("patterns", {})
        self._logger = "output" if has_patterns else work.keys.get("logger")
        is_read = self._is_heard and not self._file and self._logger in (None, "output")
        self._output = Output(trial.workspace, self._reader if is_read else None)
        self._listener = Listener(trial.workspace)
        self._process: Process | None = None
        self._is_over = False
        self._loop: int | None = None
        """That of the line which the script has announced, and may have printed by now."""
        self._read()  # an earlier attempt has reported the rows that came with the checkpoint
        self._monitor = Monitor(work, trial, self._workspace, self._read, self._open_files)
        self._resumed_at = len(self._monitor.scores)
        self._is_checked = trial.smoke and trial.id == 0 and trial.nodes == 1
        self._next_poll, self._lost_lines = 0.0, 0
        self._has_reported = self._has_remarked = False

    def run(self) -> Outcome:
        monitor = self._monitor
        with contextlib.ExitStack() as stack:
            for each in (self._output, self._listener, monitor):
                stack.callback(each.close)
            try:
                if self._is_heard:
                    monitor.begin()
                if monitor.stored.outcome is not None:
                    return Outcome(
                        **{k: v for k, v in monitor.stored.outcome.items() if k != "paused"}
                    )
                status = self._run(self._words())
            except Pruned:
                monitor.close()
                return self._cut_short()
            finally:
                self._remark()
            monitor.close()
            if number := killing_signal(status, self._work, self._output.rank_status):
                raise ProcessKilled(number)
            if status and monitor.holds_reports:  # it may never be asked to go that far
                raise Paused
            outcome = self._outcome(status) if self._is_heard or status else Outcome()
            if monitor.holds_reports:
                stored = dataclasses.asdict(outcome)
                del stored["reason"]  # which follows from `error`, and is not in the stored format
                monitor.keep_its_end(stored)
                raise Paused
            return outcome

    def _words(self) -> list[str]:
        work, folder, parent = self._work, self._workspace.folder, self._trial.parent
        model = parent and parent.weights_path
        if work.gets_parent_files and not model:
            raise TrialError("{parent_model} has no value, since the parent has kept no model")
        pattern = self._monitor.stored.checkpoint or work.paths.get("checkpoint")
        saved = self._workspace.newest(pattern) if pattern else None
        words = work.command_line(
            folder=str(folder), parent_model=str(model), checkpoint=str(saved) if saved else None
        )
        print(f"$ {shlex.join(words)}", file=sys.stderr)
        return words

    def _variables(self) -> dict[str, str]:
        work, trial, workspace = self._work, self._trial, self._workspace
        assert trial.sandbox is not None
        variables = variables_for(work, trial, workspace.folder, self._output.other_ranks.path)
        variables |= params.hand_over(work, trial.sandbox, trial.workspace)
        saves = [work.paths[key] for key in ("checkpoint", "model") if key in work.paths]
        settings = {
            "folder": str(trial.workspace),
            "pipe": str(self._output.main.path),
            "saves": workspace.regex_for(saves),
            "metrics_file": self._file and workspace.regex_for([work.paths["metrics_file"]]),
            "logger": self._logger,
            "objective": next(iter(trial.objectives), None),
            "hint": self._reader.hint,
        }
        return variables | ({channel.VARIABLE: json.dumps(settings)} if self._is_heard else {})

    # While the script runs

    def _run(self, words: list[str]) -> int:
        """Returns the command's exit status, once nothing of it is left."""
        variables, monitor = self._variables(), self._monitor
        self._trial.listen()
        process = Process(words, self._workspace.folder, variables, self._output.main.path)
        self._process = process
        with contextlib.closing(process):
            try:
                while process.status is None and not stop_signal.has_come():
                    self._follow(process)
            except (Pruned, Paused, Restart, _StoppedForSmoke):
                process.signal_all(signal.SIGTERM)
                self._wait_for_its_end(process, self._trial.job.assignment.grace, is_heeded=False)
                raise
            if stop_signal.has_come():
                self._let_it_save(process)
                raise Stopped
            self._wait_for_its_end(process, _STRAGGLER_SECONDS)
        self._take_the_rest()
        assert process.status is not None
        if not process.status and self._is_heard:
            monitor.note_success()
        return process.status

    def _follow(self, process: Process, *, is_heeded: bool = True) -> None:
        pipes = [self._output.main.descriptor, self._output.other_ranks.descriptor]
        process.wait_for([*pipes, *self._listener.descriptors], _POLL_SECONDS)
        is_heeded &= self._is_heard
        for message in self._listener.messages():
            if is_heeded:
                self._take(message, process)
                self._judge_smoke()
        if not is_heeded:
            self._output.read()
            return
        self._monitor.read()
        if (start := time.monotonic()) >= self._next_poll and process.status is None:
            self._monitor.poll(quiet_seconds=_QUIET_SECONDS[self._listener.is_writer_alive])
            took = min(time.monotonic() - start, _POLL_SECONDS)  # a copy takes longer, and is rare
            self._next_poll = start + max(_POLL_SECONDS / 2, _PAUSE_FOR_EACH_SECOND * took)
        self._judge_smoke()
        self._note_first_report()
        self._remark_if_held_up()

    def _take(self, message: dict[str, Any], process: Process) -> None:
        monitor = self._monitor
        match message["kind"]:
            case "scores":
                monitor.is_about_to_score()
                self._loop = message["loop"]
            case "scored":
                monitor.has_scored(self._read() or self._relayed(process, message["is_direct"]))
                self._loop = None
            case "logs" if message["wait"]:
                monitor.is_about_to_score()
                monitor.has_scored([values_of_log(message)])
            case "logs":
                monitor.take([values_of_log(message)])
            case "writes":
                monitor.is_about_to_write(Path(message["path"]), message["loop"])
            case "trains":
                monitor.is_about_to_train(self._listener.release)
            case "loads":
                monitor.is_about_to_load()
            case "optimizer":
                monitor.reports.has_optimizer = True
            case "fresh_optimizer":
                monitor.note_fault(resuming.FRESH_OPTIMIZER)

    def _relayed(self, process: Process, is_direct: bool) -> list[Values]:
        """The line that a script has printed into a pipe, unless such lines never arrive."""
        if is_direct or self._lost_lines > 2:
            return []
        process.wait_for([self._output.main.descriptor], _RELAY_SECONDS)
        rows = self._read()
        self._lost_lines = 0 if rows else self._lost_lines + 1
        return rows

    def _read(self) -> list[Values]:
        rows = self._output.read(is_over=self._is_over)
        if self._file and self._is_heard:
            path = self._workspace.newest(self._work.paths["metrics_file"])
            rows += self._file.new_rows(path, is_over=self._is_over) if path else ()
        for row in rows:
            row.loop = self._loop
        return rows

    def _open_files(self, paths: Collection[Path]) -> list[str]:
        if self._listener.is_writer_alive:  # which spares a search of all the machine's processes
            pids = self._listener.pids
        else:
            pids = {each.pid for each in self._process.descendants()} if self._process else set()
        return [name for pid in pids for name in self._workspace.open_files(pid, paths)]

    def _note_first_report(self) -> None:
        source = self._monitor.reports.habits.source
        if source and len(self._monitor.scores) > self._resumed_at and not self._has_reported:
            self._has_reported = True
            params.confirm(self._work, self._trial)
            print(f"dasktrain: scores come from {SOURCES[source]}", file=sys.stderr)

    def _judge_smoke(self) -> None:
        """The first trial also shows that the script resumes, and that it saves its model."""
        monitor, scores = self._monitor, self._monitor.scores
        if not (self._trial.smoke and scores) or scores[-1].last:
            return
        if self._is_checked and monitor.checkpoints and not monitor.is_resumed:
            # Without optimizer steps, a second start at epoch 1 looks like a score given again.
            is_far_enough = monitor.saved_reports >= (1 if monitor.reports.phase else 2)
            if is_far_enough and monitor.is_between_saves:
                raise _StoppedForSmoke
            return
        if self._is_checked and monitor.models and not monitor.models.saves.all:
            return
        is_enough = len(scores) >= max(SMOKE_REPORTS, self._resumed_at + 1)
        has_all = self._trial.objectives.keys() <= scores[-1].metrics.keys()
        if self._trial.job.assignment.cut_short and is_enough and has_all:
            raise Pruned

    # Its end

    def _let_it_save(self, process: Process) -> None:
        """Send the script SIGTERM, and take what it saves before it ends as the checkpoint."""
        with contextlib.suppress(Pruned, Paused, Restart, _StoppedForSmoke):
            self._monitor.note_stop()
            process.ask_to_end()
            self._wait_for_its_end(process, self._trial.job.assignment.grace)
            if self._is_heard and not process.descendants():
                self._take_the_rest()
                self._monitor.take_the_last_checkpoint(has_succeeded=process.status == 0)

    def _wait_for_its_end(
        self, process: Process, seconds: float, *, is_heeded: bool = True
    ) -> None:
        deadline = time.monotonic() + seconds
        while process.descendants() and time.monotonic() < deadline:
            self._follow(process, is_heeded=is_heeded)
        if not is_heeded:
            self._output.read(is_over=True)

    def _take_the_rest(self) -> None:
        assert self._process is not None
        for message in self._listener.messages():
            if message["kind"] == "logs":
                self._monitor.take([values_of_log(message)])
        self._is_over = True
        self._monitor.read()
        self._monitor.reports.finish()
        self._monitor.take(())
        self._note_first_report()

    def _remark(self) -> None:
        for name in sorted(self._reader.ambiguous - self._work.keys.get("patterns", {}).keys()):
            remark = f"lines that gave {name} with several values were not read"
            print(f"dasktrain: {remark}; give command.patterns", file=sys.stderr)

    def _remark_if_held_up(self) -> None:
        saves, monitor = self._monitor.checkpoints, self._monitor
        is_behind = len(monitor.scores) > monitor.saved_reports + _REPORTS_BEFORE_A_REMARK
        if saves and saves.held_open and is_behind and not self._has_remarked:
            self._has_remarked = True
            remark = f"no checkpoint is taken while the script has {saves.held_open[0]} open"
            print(f"dasktrain: {remark}", file=sys.stderr)

    def _keep_files(self) -> None:
        if self._is_heard:
            self._workspace.files.keep(move=True)
        disk.remove(self._trial.folder / EARLIER_MODELS)

    def _cut_short(self) -> Outcome:
        self._keep_files()
        for name, _ in list(disk.walk(self._trial.folder)):
            if self._work.is_checkpoint_file(name):  # it will never be kept, and may be large
                (self._trial.folder / name).unlink()
        return Outcome(
            reason="pruned", where_it_looked=self._where_it_looked(), what_it_read=self._readings()
        )

    def _outcome(self, status: int) -> Outcome:
        work, trial, monitor = self._work, self._trial, self._monitor
        try:
            scored = None if status else monitor.keep_the_model()
        finally:
            self._keep_files()
        if status:
            has_resumed = trial.smoke and monitor.is_resumed
            raise TrialError(explaining.failure(status, self._output, has_resumed=has_resumed))
        if monitor.models and not trial.saved_model():
            raise TrialError(explaining.missing_model(work, trial.folder))
        if self._is_checked and monitor.checkpoints and not monitor.checkpoints.all:
            raise TrialError(explaining.missing_checkpoint(work, trial.folder))
        looked, later = self._where_it_looked(), monitor.reports.later
        unscored = monitor.models if monitor.pairs and not monitor.scores else None
        if looked and unscored and not unscored.goes_with_the_last_values():
            raise TrialError(looked)  # so that no update ranks this model by another's score
        return Outcome(
            performance=scored.metrics | later | scored.metrics if scored else None,
            scored_epoch=scored.epoch if scored else None,
            later_metrics=later,
            where_it_looked=looked,
            what_it_read=self._readings(),
        )

    def _where_it_looked(self) -> str | None:
        source, reports = self._file or self._reader, self._monitor.reports
        return explaining.search(self._work, self._trial.objectives, reports, source, self._output)

    def _readings(self) -> str | None:
        if not self._trial.smoke:
            return None
        monitor = self._monitor
        watched = {
            "checkpoint": monitor.checkpoints,
            "model": monitor.models and monitor.models.saves,
        }
        matches = {
            key: saves.all[-1].match for key, saves in watched.items() if saves and saves.all
        }
        resumed = monitor.scores[: self._resumed_at]
        return explaining.readings(monitor.reports, matches, resumed[-1].epoch if resumed else None)
