"""Running a recorded trial again, in a runner of this process, with no master and no record."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from dasktrain.core.state import events
from dasktrain.core.state.run_state import RunState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.core.steps.endings import ending_of
from dasktrain.errors import InputError
from dasktrain.isolation.patches import debugger
from dasktrain.master.assignments import Assigner, DamagedCheckpoint
from dasktrain.master.stored_code import StoredCode
from dasktrain.project.code import OBJECTS
from dasktrain.project.snapshot import ExtraFiles, Snapshot
from dasktrain.protocol.attempt_types import Assignment, Outcome, Report
from dasktrain.protocol.runner_messages import (
    Commit,
    Ended,
    Regroup,
    RunnerSetup,
    RunTrial,
    SyncPoint,
)
from dasktrain.protocol.slot_messages import Preload
from dasktrain.protocol.variables import Variables
from dasktrain.store.layout import RunFolder
from dasktrain.views.figures import figure
from dasktrain.worker import devices
from dasktrain.worker.downloads import Downloads
from dasktrain.worker.runners import Runner, RunnerDied, Runners
from dasktrain.worker.scratch import Scratch
from dasktrain.worker.sharing.gpu_use import measure
from dasktrain.worker.uploads import TrialFolders

_OUTPUT_SECONDS = 0.03
_EXIT_SECONDS = 10


@dataclasses.dataclass(kw_only=True)
class Replay:
    folder: RunFolder
    run: RunState
    step: str
    trial: TrialState
    scratch: Scratch
    pdb: bool
    current_code: bool
    from_checkpoint: bool
    say: Callable[[str], object]
    show: Callable[[bytes], object]
    """Gets the trial's output as it comes."""

    def __post_init__(self) -> None:
        self._stored = StoredCode(
            self.folder, self.run, self.trial, self.scratch.new_path("project")
        )
        self._then = self._stored.run
        self.replayed: list[TrialState] = []
        """The trial or its subtrials, with their new reports."""
        self.plan = self._then.inputs.plans[self.step]
        name = f"{self.step} {self.trial.label}"
        if self.plan.step.resources.nodes > 1:
            raise InputError(f"{name} needs several nodes, and rerun has only this machine")
        if self.pdb and (self.plan.step.processes or 1) > 1 and not self.trial.work.is_subprocess:
            raise InputError(f"{name} has several processes, which --pdb cannot debug")
        if self.from_checkpoint and not any(each.can_resume for each in self.trial.trainings):
            raise InputError(f"{name} has no checkpoint; leave out --from-checkpoint")

    async def endings(self) -> list[events.TrialEnded]:
        """Run the trial, or its subtrials in turn up to the first that fails."""
        environment = dict(os.environ) | ({debugger.VARIABLE: "1"} if self.pdb else {})
        with contextlib.ExitStack() as stack:
            if os.isatty(0):
                environment |= stack.enter_context(self._lending_the_terminal())
            gpu_ids = stack.enter_context(self._gpus(environment))
            runners = Runners(self.scratch, environment, stdin=None)
            stack.callback(runners.close)
            code = self._stored.code
            if self.current_code:
                code = dataclasses.replace(code, snapshot=self._snapshot_now())
            if changed := self._stored.changed_data():
                self.say(f"{changed}, so the scores may differ.")
            cpus, variables = self.plan.step.resources.cpus, Variables.of(self.plan.pipeline)
            setup = RunnerSetup(code, cpus, gpu_ids, variables=variables)
            found = []
            for recorded in self.trial.trainings:
                if recorded.subtrial_name:
                    self.say(f"{recorded.subtrial_name}:")
                runner = await runners.start(setup, preload=Preload.NOTHING)
                try:
                    found.append(await self._attempt(recorded, runner))
                finally:
                    await runner.close()
                if found[-1].status == "error":
                    break
            return found

    @contextlib.contextmanager
    def _lending_the_terminal(self) -> Iterator[dict[str, str]]:
        """The variable with which a debugger takes the terminal, and Ctrl-C while it has that."""
        pid_file, handler = self.scratch.new_path("debugger"), signal.getsignal(signal.SIGINT)

        def interrupt(number: int, frame: FrameType | None) -> None:
            try:
                os.kill(int(pid_file.read_text()), number)
            except (OSError, ValueError):
                (handler if callable(handler) else signal.default_int_handler)(number, frame)

        signal.signal(signal.SIGINT, interrupt)
        try:
            yield {debugger.PID_FILE: str(pid_file)}
        finally:
            signal.signal(signal.SIGINT, handler)

    @contextlib.contextmanager
    def _gpus(self, environment: dict[str, str]) -> Iterator[tuple[str, ...]]:
        """Lock as many idle GPUs as the trial had."""
        wanted = max((len(each.devices) for each in self.trial.attempts), default=0)
        offered = devices.offered_gpus(None, environment) if wanted else ()
        if wanted and not offered:
            self.say("The trial had a GPU, and runs on the CPU here, so its scores may differ.")
        locks, taken = devices.GpuLocks(), list[str]()
        try:
            for gpu in offered:
                handle = devices.nvml_handle(devices.lock_name(gpu))
                is_idle = handle is None or not measure(handle).occupant()
                if len(taken) < wanted and is_idle and not locks.take([gpu], 1):
                    taken.append(gpu)
            if offered and len(taken) < wanted:
                raise InputError(
                    f"the trial needs {wanted} GPU(s), and {len(taken)} here are idle; see "
                    "`dasktrain top`, or use the CPU with an empty CUDA_VISIBLE_DEVICES"
                )
            yield tuple(taken)
        finally:
            locks.release(taken, 1)

    def _snapshot_now(self) -> Path:
        project, work = self._stored.code.project, self.trial.work
        if not self._stored.has_project:
            raise InputError("the run's project folder is gone; leave out --current-code")
        files = (self._stored.code.snapshot / OBJECTS).glob("*")
        pickles = {file.name: file.read_bytes() for file in files}
        if pickles:
            self.say("Functions and classes that the pipeline gave as objects stay as they were.")
        others = ExtraFiles(project, [work]) if work.is_subprocess else None
        snapshot = Snapshot.take(project, pickles, None, others, self.plan.pipeline.writable)
        snapshot.write(target := self.scratch.new_path("code"), sync=False)
        return target

    async def call(self, message: Any) -> Any:
        """Answer `Downloads`, which asks only for chunks of files."""
        return self._stored.file_server.chunk(message)

    async def _assignment(self, trial: TrialState) -> Assignment:
        assigner = Assigner(self.folder, self._then, self.step, self._stored.file_server)
        try:
            assignment = await assigner.assign(trial, "", None, awaits_decision=False)
        except DamagedCheckpoint as damage:
            raise InputError(f"the checkpoint is damaged: {damage}") from None
        except KeyError:
            raise InputError(f"the parent of {trial.label} has been set aside") from None
        # A debugger needs the plain trainer, in which no trial's output is held back.
        is_fused = assignment.group_size > 1 and not (self.pdb or self.current_code)
        group_size = assignment.group_size if is_fused else 1
        return dataclasses.replace(assignment, group_size=group_size, pause_at=None)

    async def _attempt(self, recorded: TrialState, runner: Runner) -> events.TrialEnded:
        desc = recorded.assumed_desc if self.current_code else recorded.plan.desc
        trial = TrialState(
            dataclasses.replace(recorded.plan, desc=desc), recorded.composite, recorded.part
        )
        self.replayed.append(trial)
        if self.from_checkpoint and recorded.can_resume:
            trial.checkpoint, trial.history = recorded.checkpoint, list(recorded.history)
        place = {"host": "", "slot": "", "snapshot": "", "fingerprint": ""}
        trial.apply(events.AttemptStarted(**trial.ids, time=0, devices=[], other_slots=[], **place))
        assignment = await self._assignment(trial)
        folders = TrialFolders(assignment, self.scratch, runner.log.mask)
        await folders.fetch(Downloads(self, self.scratch))
        runner.send(RunTrial(assignment, folders.own, folders.parent))
        runner.log.chunk_ready = asyncio.Event()  # so that no output is dropped
        showing = asyncio.create_task(self._keep_showing(runner))
        try:
            outcome = await self._outcome(trial, runner)
            await runner.retire(_EXIT_SECONDS)
        except RunnerDied as died:
            outcome = Outcome(error=str(died))
        finally:
            showing.cancel()
            self._show_output(runner)
        return ending_of(self.plan, trial, outcome, 0)

    async def _outcome(self, trial: TrialState, runner: Runner) -> Outcome:
        """Answer the runner as a master would that prunes nothing and stores nothing."""
        fused_end = None
        while True:
            match await runner.receive():
                case Report() as report:
                    self._note(trial, report)
                case Commit():
                    runner.answer_commit(must_stop=False)
                case SyncPoint(news=news):
                    for each in news.values():
                        self.show(each.log)
                        fused_end = each.end or fused_end
                        for report in each.reports:
                            self._note(trial, report)
                    runner.send(Regroup(() if fused_end else (trial.key,), (), ()))
                case Ended(killed_by=int(number)):
                    raise RunnerDied(-number)
                case Ended(outcome=Outcome(restart=str(why))):
                    return Outcome(error=f"it cannot resume from its checkpoint: {why}")
                case Ended(outcome=outcome):
                    return fused_end or outcome

    def _note(self, trial: TrialState, report: Report) -> None:
        if trial.work.returns_metrics and not trial.work.rebuilds_model:  # others print their own
            scores = "  ".join(f"{name}={figure(x)}" for name, x in report.metrics.items())
            self.say(f"epoch {report.epoch}: {scores}")
        trial.apply(
            events.Reported(**trial.ids, time=0, epoch=report.epoch, metrics=report.metrics)
        )

    async def _keep_showing(self, runner: Runner) -> None:
        while True:
            await asyncio.sleep(_OUTPUT_SECONDS)
            self._show_output(runner)

    def _show_output(self, runner: Runner) -> None:
        while output := runner.log.read():
            self.show(output)
