"""One attempt at a command trial, from making its folder to keeping its files."""

from __future__ import annotations

import json
import math
import os
import shlex
import signal
import sys
import time
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from dasktrain import disk, stop_signal
from dasktrain.errors import Paused, ProcessKilled, Pruned, Stopped, TrialError
from dasktrain.protocol.attempt_types import Outcome
from dasktrain.protocol.trial_files import EARLIER_MODELS
from dasktrain.runner.running_trial import RunningTrial
from dasktrain.scripts import params
from dasktrain.scripts.hooks import installing
from dasktrain.scripts.listener import Listener
from dasktrain.scripts.monitor import Monitor
from dasktrain.scripts.process import Process, killing_signal, variables_for
from dasktrain.scripts.saving import history
from dasktrain.scripts.saving.history import Restart, dump_outcome, load_outcome
from dasktrain.scripts.scores import explaining
from dasktrain.scripts.scores.metrics_file import MetricsFile
from dasktrain.scripts.scores.output import Output
from dasktrain.scripts.scores.reports import SOURCES
from dasktrain.scripts.scores.values import LineReader, Values, values_of_log
from dasktrain.scripts.smoke import SmokeTest, StoppedForSmoke
from dasktrain.scripts.workspace import Workspace
from dasktrain.spec.work import CommandWork

TEMPLATE = "template"
"""The key of `trial.cache` for the process from which scripts are forked."""
_POLL_SECONDS = 0.05
_IDLE_PER_SCAN_SECOND = 20
"""Idle time between scans of the saved files, per second of scanning, which bounds the CPU use."""
_QUIET_SECONDS = {True: 0.05, None: 0.25, False: math.inf}
"""Seconds without change after which a save is finished, keyed by `Listener.is_writer_alive`.

A killed writer closes its file too. If the writer is unknown, a kill takes a moment to detect.
"""
_REPORTS_BEFORE_WARNING = 4
_RELAY_SECONDS = 0.1
"""How long a printed line may take to arrive through a `tee`."""
_STRAGGLER_SECONDS = 1.0
"""How long a command's remaining processes, such as a `tee`, may run on after it exits."""


def run_command(work: CommandWork, trial: RunningTrial) -> Outcome:
    assert trial.sandbox is not None
    try:
        try:
            return _Attempt(work, trial).run()
        except StoppedForSmoke:
            print("dasktrain: --smoke has stopped the script, to try its resume", file=sys.stderr)
            trial.sandbox.reset()
            return _Attempt(work, trial).run()
    except Restart as restart:
        if trial.smoke:
            raise TrialError(f"{restart}; correct command.checkpoint or command.resume") from None
        ends_pausing = restart.blames_script or trial.job.assignment.has_paused
        return Outcome(restart=str(restart), ends_pausing=ends_pausing)


class _Attempt:
    def __init__(self, work: CommandWork, trial: RunningTrial) -> None:
        self._work, self._trial = work, trial
        self._is_first_node = self._is_monitored = trial.gang.node_rank == 0
        assert trial.sandbox is not None
        self._workspace = Workspace(trial.sandbox, work.paths.values(), trial.folder)
        self._file = MetricsFile(trial.objectives) if "metrics_file" in work.paths else None
        self._reader = LineReader(trial.objectives, work.keys.get("patterns", {}))
        has_patterns = next(iter(trial.objectives), None) in work.keys.get("patterns", {})
        self._logger = "output" if has_patterns else work.keys.get("logger")
        is_read = self._is_first_node and not self._file and self._logger in (None, "output")
        self._output = Output(trial.workspace, self._reader if is_read else None)
        self._listener = Listener(trial.workspace)
        self._process: Process | None = None
        self._is_over = False
        self._loop: int | None = None
        """The script's outer loop counter when it last announced that it would print a score."""
        self._read()  # an earlier attempt has reported the rows that came with the checkpoint
        self._monitor = Monitor(work, trial, self._workspace, self._read, self._open_files)
        self._smoke = SmokeTest(work, trial, self._monitor) if trial.smoke else None
        self._next_poll, self._lost_lines = 0.0, 0
        self._has_reported = self._has_warned = False

    def run(self) -> Outcome:
        monitor = self._monitor
        with closing(self._output), closing(self._listener), closing(monitor.checkpointer):
            try:
                if self._is_first_node:
                    monitor.begin()
                if monitor.stored.outcome is not None:
                    return load_outcome(monitor.stored.outcome)
                status = self._run(self._words())
            except Pruned:
                monitor.checkpointer.close()
                return self._cut_short()
            finally:
                self._warn_of_ambiguous_lines()
            monitor.checkpointer.close()
            if number := killing_signal(status, self._work, self._output.rank_status):
                raise ProcessKilled(number)
            # the trial may never be promoted as far as the failure
            if status and monitor.holds_reports:
                raise Paused
            outcome = self._outcome(status) if self._is_first_node or status else Outcome()
            if monitor.holds_reports:
                monitor.checkpointer.store_outcome(dump_outcome(outcome))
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

    def _variables(self, parent: int) -> dict[str, str]:
        work, trial, workspace = self._work, self._trial, self._workspace
        variables = variables_for(work, trial, workspace.folder)
        variables[installing.OTHER_RANKS] = str(self._output.other_ranks.path)
        variables |= params.hand_over(work, workspace.sandbox, trial.workspace, parent)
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
        if self._is_first_node:
            variables[installing.SETTINGS] = json.dumps(settings)
        return variables

    # While the script runs

    def _run(self, words: list[str]) -> int:
        """Run the command, and return its exit status once all its processes have ended."""
        monitor, template = self._monitor, self._trial.cache.get(TEMPLATE)
        template = template if template and template.is_alive else None
        variables = self._variables(template.pid if template else os.getpid())
        self._trial.listen(saves=False)
        process = Process(
            words, self._workspace.folder, variables, self._output.main.path, template
        )
        self._process = process
        with closing(process):
            try:
                while process.status is None and not stop_signal.has_come():
                    self._follow(process)
            except (Pruned, Paused, Restart, StoppedForSmoke):
                process.signal_all(signal.SIGTERM)
                self._is_monitored = False
                self._wait_for_exit(process, self._trial.job.assignment.grace)
                self._output.read(is_over=True)
                raise
            if stop_signal.has_come():
                self._stop_gracefully(process)
                raise Stopped
            self._wait_for_exit(process, _STRAGGLER_SECONDS)
        self._read_remaining_output()
        assert process.status is not None
        if not process.status and self._is_first_node:
            monitor.note_success()
        return process.status

    def _follow(self, process: Process) -> None:
        pipes = [self._output.main.descriptor, self._output.other_ranks.descriptor]
        process.wait_for([*pipes, *self._listener.descriptors], _POLL_SECONDS)
        for message in self._listener.messages():
            if self._is_monitored:
                self._take(message, process)
                if self._smoke:
                    self._smoke.end_if_enough()
        if not self._is_monitored:
            self._output.read()
            return
        self._monitor.read()
        if (start := time.monotonic()) >= self._next_poll and process.status is None:
            self._monitor.poll(quiet_seconds=_QUIET_SECONDS[self._listener.is_writer_alive])
            took = min(time.monotonic() - start, _POLL_SECONDS)  # a copy takes longer, and is rare
            self._next_poll = start + max(_POLL_SECONDS / 2, _IDLE_PER_SCAN_SECOND * took)
        if self._smoke:
            self._smoke.end_if_enough()
        self._note_first_report()
        self._warn_of_open_checkpoint()

    def _take(self, message: dict[str, Any], process: Process) -> None:
        monitor = self._monitor
        match message["kind"]:
            case "scores":
                monitor.seal_saves()
                self._loop = message["loop"]
            case "scored":
                monitor.has_scored(self._read() or self._relayed(process, message["is_direct"]))
                self._loop = None
            case "logs" if message["wait"]:
                monitor.seal_saves()
                monitor.has_scored([values_of_log(message)])
            case "logs":
                monitor.take([values_of_log(message)])
            case "writes":
                monitor.is_about_to_write(Path(message["path"]), message["loop"])
            case "trains":
                monitor.is_about_to_train(self._listener.release)
            case "loads":
                monitor.is_about_to_load()
            case "handles_sigterm" if "checkpoint" in self._work.paths and self._trial.nodes == 1:
                self._trial.listen(saves=True)
            case "optimizer":
                monitor.reports.has_optimizer = True
            case "fresh_optimizer":
                monitor.note_fault(history.FRESH_OPTIMIZER)
            case "skipped_weights":
                monitor.note_fault(history.SKIPPED_WEIGHTS)

    def _relayed(self, process: Process, is_direct: bool) -> list[Values]:
        """Wait briefly for a score line delayed by a pipe such as `tee`, unless 3 waits failed."""
        if is_direct or self._lost_lines > 2:
            return []
        process.wait_for([self._output.main.descriptor], _RELAY_SECONDS)
        rows = self._read()
        self._lost_lines = 0 if rows else self._lost_lines + 1
        return rows

    def _read(self) -> list[Values]:
        rows = self._output.read(is_over=self._is_over)
        if self._file and self._is_first_node:
            path = self._workspace.newest(self._work.paths["metrics_file"])
            rows += self._file.new_rows(path, is_over=self._is_over) if path else ()
        for row in rows:
            row.loop = self._loop
        return rows

    def _open_files(self, paths: Collection[Path]) -> list[str]:
        if self._listener.is_writer_alive:  # avoids a search of all the machine's processes
            pids = self._listener.pids
        else:
            pids = {each.pid for each in self._process.descendants()} if self._process else set()
        return [name for pid in pids for name in self._workspace.open_files(pid, paths)]

    def _note_first_report(self) -> None:
        source = self._monitor.reports.habits.source
        is_new = len(self._monitor.scores) > self._monitor.resumed_at
        if source and is_new and not self._has_reported:
            self._has_reported = True
            params.confirm(self._work, self._trial)
            print(f"dasktrain: scores come from {SOURCES[source]}", file=sys.stderr)

    # When the script ends

    def _stop_gracefully(self, process: Process) -> None:
        """Send the script SIGTERM, and take what it saves before it ends as the checkpoint."""
        with suppress(Pruned, Paused, Restart, StoppedForSmoke):
            self._monitor.note_stop()
            process.ask_to_end()
            self._wait_for_exit(process, self._trial.job.assignment.grace)
            if self._is_first_node and not process.descendants():
                self._read_remaining_output()
                self._monitor.seal_saves()
                self._monitor.checkpointer.take_the_last(has_succeeded=process.status == 0)

    def _wait_for_exit(self, process: Process, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while process.descendants() and time.monotonic() < deadline:
            self._follow(process)

    def _read_remaining_output(self) -> None:
        for message in self._listener.messages():
            if message["kind"] == "logs":
                self._monitor.take([values_of_log(message)])
        self._is_over = True
        self._monitor.read()
        self._monitor.reports.finish()
        self._monitor.take(())
        self._note_first_report()

    def _warn_of_ambiguous_lines(self) -> None:
        for name in sorted(self._reader.ambiguous - self._work.keys.get("patterns", {}).keys()):
            remark = f"lines that gave {name} with several values were not read"
            print(f"dasktrain: {remark}; give command.patterns", file=sys.stderr)

    def _warn_of_open_checkpoint(self) -> None:
        saves, monitor = self._monitor.checkpoints, self._monitor
        unsaved = len(monitor.scores) - monitor.checkpointer.saved_reports
        is_behind = unsaved > _REPORTS_BEFORE_WARNING
        if saves and saves.held_open and is_behind and not self._has_warned:
            self._has_warned = True
            remark = f"no checkpoint is taken while the script has {saves.held_open[0]} open"
            print(f"dasktrain: {remark}", file=sys.stderr)

    def _keep_files(self) -> None:
        if self._is_first_node:
            self._workspace.files.keep(move=True)
        disk.remove(self._trial.folder / EARLIER_MODELS)

    def _cut_short(self) -> Outcome:
        self._keep_files()
        for name, _ in list(disk.walk(self._trial.folder)):
            # the checkpoint is never used, and may be large
            if self._work.is_checkpoint_file(name):
                (self._trial.folder / name).unlink()
        return Outcome(
            reason="pruned",
            where_it_looked=self._where_it_looked(),
            what_it_read=self._smoke.summary() if self._smoke else None,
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
            raise TrialError(explaining.missing_save(work, "model", trial.folder))
        if self._smoke:
            self._smoke.check_checkpoint()
        looked, later = self._where_it_looked(), monitor.reports.later
        unscored = None if monitor.scores else monitor.models
        if looked and unscored and unscored.is_paired and not unscored.goes_with_the_last_values():
            # otherwise `--update` could rank this model by another's score
            raise TrialError(looked)
        return Outcome(
            performance=scored.metrics | later | scored.metrics if scored else None,
            scored_epoch=scored.epoch if scored else None,
            later_metrics=later,
            where_it_looked=looked,
            what_it_read=self._smoke.summary() if self._smoke else None,
        )

    def _where_it_looked(self) -> str | None:
        source, reports = self._file or self._reader, self._monitor.reports
        return explaining.search(self._work, reports, source, self._output)
