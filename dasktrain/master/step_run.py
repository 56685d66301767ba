"""Driving one step, from its opening until all its trials' processes have exited."""

from __future__ import annotations

import asyncio
import contextlib
import math
from dataclasses import dataclass

from dasktrain.core.cause import cause
from dasktrain.core.slots import Slot
from dasktrain.core.state import events
from dasktrain.core.state.trial_state import TrialState
from dasktrain.core.steps.decisions import StepDecisions
from dasktrain.core.steps.diagnostics import unused_checkpoint
from dasktrain.errors import RunFailed
from dasktrain.master.assignments import Assigner
from dasktrain.master.dispatching import Dispatching
from dasktrain.master.file_server import FileServer
from dasktrain.master.recorder import Recorder
from dasktrain.master.reuse import Reuse
from dasktrain.nodes.provider import Need, Provider
from dasktrain.project.snapshot import source_reader
from dasktrain.search.algorithms import Resolve
from dasktrain.store.models import repair
from dasktrain.views.plans import in_words
from dasktrain.worker.preloading import preload_for

_POLL_SECONDS = 0.25
_SHOWN_FAILURES = 20


@dataclass(frozen=True, kw_only=True)
class StepServices:
    """The services of the master that all steps share."""

    recorder: Recorder
    dispatching: Dispatching
    provider: Provider
    file_server: FileServer
    reuse: Reuse | None
    resolve: Resolve


class StepRun:
    """Drives one step, and leaves every decision to `core`. Constructing it opens the step."""

    def __init__(self, name: str, services: StepServices) -> None:
        self.name = name
        self._recorder, self._provider = services.recorder, services.provider
        self._dispatching, self._dispatcher = services.dispatching, services.dispatching.dispatcher
        self._failed_trials = 0
        run = self._recorder.run
        self._intact = {run.steps[name].trials[number] for number in run.steps[name].kept}
        """The trials whose models need no check, including those that were published before."""
        self._retrained: set[TrialState] = set()
        self.decisions = StepDecisions(
            run, name, self._emit, services.resolve, self._recorder.now()
        )
        self.assigner = Assigner(self._recorder, self.decisions, services.file_server)
        self.choosing = asyncio.Lock()
        """Held from choosing a trial until it has started, so that no two slots get the same."""
        self.error: RunFailed | None = None
        """The error that stopped the step, other than the failure of its trials."""
        is_redone = run.redone.get(name) == self.decisions.state.generation
        self._reuse = None if is_redone else services.reuse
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
        """End the step as "stopped". With "error", a resume would retry its failed trials."""
        return self.decisions.abandon("stopped", message, self._recorder.now())

    async def next_trial(self, slot: Slot | None) -> TrialState | None:
        """The next trial that needs a slot; trials that `reuse` can supply are ended on the way.

        The caller must hold `choosing`.
        """
        while not self.is_over and (trial := self.decisions.next_trial(slot, self._recorder.now())):
            if not self._reuse or not await self._reuse.try_reuse(self.decisions, trial):
                return trial if trial.status == "unstarted" else None
        return None

    async def _until_the_end(self) -> events.StepEnded:
        if ending := await self._conclude():
            return ending
        stored = self._recorder.run.inputs.stored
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

    def _ask_for_nodes(self) -> None:
        shortage: str | None = "waiting for a node to join"
        if request := self.decisions.request:
            demand = self.decisions.demand(self._recorder.now())
            slots = math.inf if demand is None else demand
            need = Need(self.name, self.decisions.plan.position, request, slots)
            shortage = self._provider.want(need)
        else:
            self._provider.want_any()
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
            case events.PausingEnded():
                recorder.say(f"{name}: continues without pausing, as {event.message}")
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
        epoch, step = trial.checkpoint.position
        origin = f"step {step}" if step else f"{counter or 'epoch'} {epoch}"
    why = ", after a pause" if any(each.paused for each in trial.attempts[-2:-1]) else ""
    line = f"--- attempt {len(trial.attempts)}{why}, on {hosts}, from {origin} ---\n"
    if trial.checkpoint or len(trial.attempts) == 1:
        return line
    advice = trial.work.restart_advice
    return f"{line}dasktrain: {advice}\n" if advice else line
