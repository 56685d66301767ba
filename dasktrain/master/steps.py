"""Taking a run through its steps. Each begins once those that it waits for have finished."""

from __future__ import annotations

import asyncio
import contextlib
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dasktrain import disk
from dasktrain.core import planning
from dasktrain.core.cause import cause
from dasktrain.core.search.earlier import earlier_results, uncopied_runs
from dasktrain.core.slots import Slot
from dasktrain.core.state import events
from dasktrain.core.state.trial_state import TrialState
from dasktrain.core.steps.decisions import StepDecisions
from dasktrain.core.steps.diagnostics import unused_checkpoint
from dasktrain.errors import InputError, RunFailed
from dasktrain.master.assignments import Assigner
from dasktrain.master.backups import Backups
from dasktrain.master.config import MasterConfig
from dasktrain.master.dispatching import Dispatching
from dasktrain.master.export import export_step
from dasktrain.master.notifier import Notifier
from dasktrain.master.recorder import Recorder
from dasktrain.master.reuse import Reuse
from dasktrain.master.transfers import FileServer
from dasktrain.master.viewer import Viewer
from dasktrain.nodes.provider import Need, Provider
from dasktrain.project.code import ProjectCode, resolve
from dasktrain.project.snapshot import source_reader
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.store.earlier_runs import read_earlier_run
from dasktrain.store.models import repair
from dasktrain.views.plans import count, describe_step, in_words
from dasktrain.views.result_files import publish_models
from dasktrain.worker.preloading import preload_for

_POLL_SECONDS = 0.25
_SHOWN_FAILURES = 20


@dataclass(kw_only=True, eq=False)
class Steps:
    """The run's steps, and the services of the master that they share."""

    recorder: Recorder
    config: MasterConfig
    dispatching: Dispatching
    provider: Provider
    file_server: FileServer
    viewer: Viewer
    backups: Backups
    notifier: Notifier
    reuse: Reuse | None
    open: dict[str, StepRun] = field(default_factory=dict)
    """The steps that have been opened, and whose end has yet to be recorded."""

    async def run(self) -> None:
        """Run each step once it is ready. Raises `RunFailed` at the end if any has failed."""
        order = planning.StepOrder(self.recorder.run.inputs.plans)
        in_progress: dict[asyncio.Task[str | None], str] = {}
        try:
            while True:
                for plan in order.begin_ready():
                    in_progress[asyncio.create_task(self._run_and_export(plan.name))] = plan.name
                if not in_progress:
                    break
                ended, _ = await asyncio.wait(in_progress, return_when=asyncio.FIRST_COMPLETED)
                for task in ended:
                    name, failure = in_progress.pop(task), task.result()
                    order.note_end(name, failure)
                    if failure and in_progress:
                        others = "the steps that do not wait for it continue"
                        self.recorder.say(f"{name}: failed, and {others}: {cause(failure)}")
        finally:
            for task in in_progress:
                task.cancel()
            await asyncio.gather(*in_progress, return_exceptions=True)
        if order.failures:
            raise RunFailed("\n".join(order.failures.values()))

    def abandon(self, message: str) -> None:
        """Record the end of the open steps, because the master is ending."""
        for name, step in self.open.items():
            self.recorder.record_in(name, step.abandon(message))

    async def _run_and_export(self, name: str) -> str | None:
        """Bring a step to its end, and export it. Returns why it failed, if it did."""
        recorder, run = self.recorder, self.recorder.run
        plan = run.inputs.plans[name]
        try:
            self._notice_missing_weights(name)
            if planning.is_settled(run, plan):
                self.viewer.include(name)
                await asyncio.to_thread(publish_models, recorder.folder, name, run.kept(name))
            else:
                await self._run_step(plan)
            plan = run.inputs.plans[name]  # `dasktrain set` may have changed it meanwhile
            if plan.step.export:
                await export_step(recorder, plan, plan.step.export, self.config)
        except RunFailed as error:
            return str(error)
        return None

    async def _run_step(self, plan: StepPlan) -> None:
        recorder, run, name = self.recorder, self.recorder.run, plan.name
        if not run.steps[name].revision and recorder.folder.workers(name).exists():
            gone, archive = recorder.folder.step_reports(name), recorder.folder.archive(name)
            recorder.say(f"{gone} is gone, so that step runs again; its trials move to {archive}")
        planned = None
        if plan.parent_steps:
            planned = len(planning.children(run, plan, planning.parents_of(run, plan)))
        is_smoke = run.inputs.stored.smoke
        recorder.say(f"{name}: smoke test started" if is_smoke else describe_step(plan, planned))
        step = self.open[name] = StepRun(name, self)
        self.viewer.include(name)
        recorder.after_sync(publish_models, recorder.folder, name, [])  # removes outdated models
        ending = await step.run()
        kept = [run.steps[name].trials[number] for number in ending.kept]
        await asyncio.wrap_future(recorder.after_sync(publish_models, recorder.folder, name, kept))
        recorder.record_in(name, ending)
        del self.open[name]
        if ending.status != "finished":
            raise RunFailed(f'step "{name}" failed: {ending.message}')
        recorder.say(f"{name}: finished" + (f"; {ending.message}" if ending.message else ""))
        await self.viewer.refresh()
        self.backups.start()

    def _notice_missing_weights(self, name: str) -> None:
        """Restore deleted weights from their copy in `output/`, or record that they are gone."""
        for trial in self.recorder.run.steps[name].trials.values():
            weights = self.recorder.folder.weights(name, trial)
            if weights and not weights.exists():
                published = self.recorder.folder.kept_model(name, trial)
                if published and published.exists() and self.recorder.run.is_finished(name):
                    disk.link_or_copy(published, weights)
                else:
                    self.recorder.record_in(name, events.WeightsDropped(number=trial.number))


class StepRun:
    """Drives one step, and leaves every decision to `core`. Constructing it opens the step."""

    def __init__(self, name: str, steps: Steps) -> None:
        self.name = name
        self._recorder, self._provider = steps.recorder, steps.provider
        self._dispatching, self._dispatcher = steps.dispatching, steps.dispatching.dispatcher
        self._notifier, self._failed_trials = steps.notifier, 0
        self.shortage: str | None = None
        """What the step waits for, if no node can serve it."""
        run = self._recorder.run
        self._intact = {run.steps[name].trials[number] for number in run.steps[name].kept}
        """The trials whose model files were verified already, or were kept when the step began."""
        self._retrained: set[TrialState] = set()
        self.decisions = StepDecisions(run, name, self._emit, self._resolve, self._recorder.now())
        folder, run = self._recorder.folder, self._recorder.run
        self.assigner = Assigner(folder, run, self.decisions.plan.name, steps.file_server)
        self.choosing = asyncio.Lock()
        """Held from choosing a trial until it has started, so that no two slots get the same."""
        self.error: RunFailed | None = None
        """The error that stopped the step, other than the failure of its trials."""
        is_redone = run.redone.get(name) == self.decisions.state.generation
        self._reuse = None if is_redone else steps.reuse
        self._has_news = asyncio.Event()
        self.is_over = False

    async def run(self) -> events.StepEnded:
        """Run the step, and return its `StepEnded` for the caller to record."""
        try:
            ending = await self._until_the_end()
        except RunFailed as error:
            self.fail(error)
            ending = self.abandon(str(self.error))
        finally:
            self._stop()
        while self._dispatcher.has_slots(self.name):
            await self._sleep()
        return ending

    def wake(self) -> None:
        self._has_news.set()

    def fail(self, error: RunFailed) -> None:
        self.error = self.error or error
        self._stop()

    def abandon(self, message: str) -> events.StepEnded:
        """End the step as "stopped", not "error", so that a resume retries no failed trials."""
        return self.decisions.abandon("stopped", message, self._recorder.now())

    async def next_trial(self, slot: Slot | None) -> TrialState | None:
        """The next trial that needs a slot. Trials that `reuse` copies from other runs are skipped.

        The caller must hold `choosing`.
        """
        while not self.is_over and (trial := self.decisions.next_trial(slot, self._recorder.now())):
            if not self._reuse or not await self._reuse.try_reuse(self.decisions, trial):
                return trial if trial.status == "unstarted" else None
        return None

    async def _until_the_end(self) -> events.StepEnded:
        stored, plan = self._recorder.run.inputs.stored, self.decisions.plan
        for name in uncopied_runs(self.decisions.state, plan):
            try:
                self._emit(
                    await asyncio.to_thread(read_earlier_run, name, plan, Path(stored.project))
                )
            except InputError as error:
                raise RunFailed(str(error)) from None
        for name, results in earlier_results(self.decisions.state, plan).items():
            self._recorder.say(f"{self.name}: learns from {count(len(results), 'trial')} of {name}")
        if ending := await self._conclude():
            return ending
        sources = source_reader(self._recorder.folder.snapshot(stored.snapshot))
        preload = preload_for(self.decisions.plan, sources)
        if warning := self.decisions.sizing_warning():
            self._recorder.say(f"{self.name}: {warning}")
        self._dispatching.add_step(self.decisions, preload, self.wake)
        while ending is None:
            self._dispatching.arrange_soon()
            await asyncio.sleep(0)  # lets the dispatcher run, and resolve `gpus: auto`
            self._ask_for_nodes()
            self._dispatching.wake_slots(self.name)
            await self._sleep()
            ending = await self._conclude()
        return ending

    async def _conclude(self) -> events.StepEnded | None:
        if self._reuse and not self._dispatcher.has_slots(self.name):
            async with self.choosing:  # reusing a trial needs no slot
                await self.next_trial(None)
        if self.error:
            raise self.error
        while (ending := self.decisions.conclude(self._recorder.now())) is not None:
            kept = (self.decisions.state.trials[number] for number in ending.kept)
            if not (unchecked := [trial for trial in kept if trial not in self._intact]):
                break
            await self._retrain_lost_models(unchecked)
        return ending

    async def _retrain_lost_models(self, kept: list[TrialState]) -> None:
        """Restart the kept trials whose model files are missing or differ from their records."""
        folder = self._recorder.folder
        await self._recorder.synced()
        found = await asyncio.to_thread(lambda: [repair(folder, self.name, each) for each in kept])
        self._intact.update(trial for trial, lost in zip(kept, found, strict=True) if not lost)
        for training in (each for lost in found for each in lost if each.status == "finished"):
            why = f"its model {folder.weights(self.name, training)} is gone or has changed"
            if training in self._retrained:
                raise RunFailed(f"{training.label}: {why}, for the second time")
            self._retrained.add(training)
            self.decisions.restart(training, why)

    def _resolve(self, reference: str) -> Any:
        """Import a user's sampler or pruner, which is the only user code that the master runs."""
        stored = self._recorder.run.inputs.stored
        snapshot = self._recorder.folder.snapshot(stored.snapshot)
        ProjectCode(snapshot, Path(stored.project)).activate()
        return resolve(reference)

    def _ask_for_nodes(self) -> None:
        shortage: str | None = "waiting for a node to join"
        request = self.decisions.least_request
        if self.decisions.request or request.labels:
            demand = self.decisions.demand(self._recorder.now())
            slots = math.inf if demand is None else demand
            need = Need(self.name, self.decisions.plan.position, request, slots)
            shortage = self._provider.want(need)
        else:
            self._provider.want_any()
        self.shortage = shortage
        if shortage:
            self._recorder.say_once(f"{self.name}: {shortage}")

    def _stop(self) -> None:
        self.is_over = True
        self._dispatcher.end_step(self.name)
        self._provider.release(self.name)
        self.wake()

    async def _sleep(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                await self._has_news.wait()
        self._has_news.clear()

    def _emit(self, event: events.Event) -> None:
        """Record an event of the step, and tell the user of failures, restarts and warnings."""
        recorder, name = self._recorder, self.name
        state = recorder.run.steps[name]
        if isinstance(event, events.TrialEnded) and not (trial := state.subject_of(event)).parts:
            if event.status == "error":
                recorder.append_log(name, trial, f"{event.message}\n".encode(errors="replace"))
            if event.status != "finished":
                recorder.sync_log(name, trial)
        recorder.record_in(name, event)
        if isinstance(event, events.TrialEnded) and event.part is None:
            self._notifier.note_trial(name, event)
        match event:
            case events.TrialEnded(status="error", message=str(message), part=None):
                self._failed_trials += 1
                tell = recorder.say if self._failed_trials <= _SHOWN_FAILURES else recorder.log
                tell(f"{name} #{event.number} failed: {cause(message)}")
            case events.AttemptLost(loss="process" | "node") | events.AttemptLost(gpus=float()):
                recorder.say(f"{name} {state.subject_of(event).label} will resume: {event.message}")
            case events.TrialReset():
                recorder.say(f"{name} {state.subject_of(event).label} restarts: {event.message}")
            case events.AttemptStarted():
                trial, counter = state.subject_of(event), self.decisions.plan.step.progress
                recorder.append_log(name, trial, _attempt_heading(trial, counter).encode())
            case events.Reported(value=None) | events.TrialPaused():
                if warning := unused_checkpoint(event, state.subject_of(event)):
                    recorder.say_once(f"{name}: {warning}")
            case events.CostsMeasured(includes_imports=False):
                costs = f"a start takes {event.start:.2g} s, a pause {event.save:.2g} s"
                recorder.log(f"{name}: {costs}, and an epoch {event.epoch:.2g} s")
            case events.PrunedAtRung():
                recorder.say_once(
                    f"{name}: a restart costs several epochs, so trials no longer pause"
                )
            case events.PausingEnded():
                pauses = self.decisions.plan.rungs.pause
                news = "continues without pausing" if pauses else "a trial cannot resume"
                recorder.say(f"{name}: {news}, as {event.message}")
            case events.GpusSettled(gpus=gpus):
                auto = " (gpus: auto)" if self.decisions.plan.step.resources.gpus == "auto" else ""
                share = "no GPU" if gpus == 0 else "1 GPU" if gpus == 1 else f"{gpus:g} GPUs"
                recorder.say(f"{name}: each trial gets {share}{auto}")


def _attempt_heading(trial: TrialState, counter: str | None) -> str:
    """The line in the trial's log that separates its latest attempt from the one before."""
    attempt = trial.attempts[-1]
    if len(trial.attempts) == 1 and not attempt.other_slots:
        return ""
    hosts = in_words([attempt.host, *(host for host, _, _ in attempt.other_slots)])
    origin = "the start"
    if trial.checkpoint:
        epoch, step, _ = trial.checkpoint.position
        origin = f"step {step}" if step else f"{counter or 'epoch'} {epoch}"
    why = ", after a pause" if any(each.paused for each in trial.attempts[-2:-1]) else ""
    line = f"--- attempt {len(trial.attempts)}{why}, on {hosts}, from {origin} ---\n"
    if trial.checkpoint or len(trial.attempts) == 1:
        return line
    advice = trial.work.restart_advice
    return f"{line}dasktrain: {advice}\n" if advice else line
