"""Taking a run through its steps. Each begins once those that it waits for have finished."""

from __future__ import annotations

import asyncio

from dasktrain import disk
from dasktrain.core import planning
from dasktrain.core.cause import cause
from dasktrain.core.state import events
from dasktrain.errors import RunFailed
from dasktrain.master.backups import Backups
from dasktrain.master.config import MasterConfig
from dasktrain.master.export import export_step
from dasktrain.master.step_run import StepRun, StepServices
from dasktrain.master.viewer import Viewer
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.views.plans import describe_step
from dasktrain.views.result_files import publish_models


class Steps:
    def __init__(
        self, services: StepServices, viewer: Viewer, backups: Backups, config: MasterConfig
    ) -> None:
        self.open: dict[str, StepRun] = {}
        """The steps that have been opened, and whose end has yet to be recorded."""
        self._services, self._recorder = services, services.recorder
        self._run = services.recorder.run
        self._viewer, self._backups, self._config = viewer, backups, config

    async def run(self) -> None:
        """Run each step once it is ready. Raises `RunFailed` at the end if any has failed."""
        order = planning.StepOrder(self._run.inputs.plans)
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
                        self._recorder.say(f"{name}: failed, and {others}: {cause(failure)}")
        finally:
            for task in in_progress:
                task.cancel()
            await asyncio.gather(*in_progress, return_exceptions=True)
        if order.failures:
            raise RunFailed("\n".join(order.failures.values()))

    def abandon(self, message: str) -> None:
        """Record the end of the open steps, because the master is ending."""
        for name, step in self.open.items():
            self._recorder.record_in(name, step.abandon(message))

    async def _run_and_export(self, name: str) -> str | None:
        """Bring a step to its end, and export it. Returns why it failed, if it did."""
        recorder, plan = self._recorder, self._run.inputs.plans[name]
        try:
            self._notice_missing_weights(name)
            if planning.is_settled(self._run, plan):
                self._viewer.include(name)
                await asyncio.to_thread(publish_models, recorder.folder, name, self._run.kept(name))
            else:
                await self._run_step(plan)
            plan = self._run.inputs.plans[name]  # `dasktrain set` may have changed it meanwhile
            if plan.step.export:
                await export_step(recorder, plan, plan.step.export, self._config)
        except RunFailed as error:
            return str(error)
        return None

    async def _run_step(self, plan: StepPlan) -> None:
        recorder, name = self._recorder, plan.name
        if not self._run.steps[name].revision and recorder.folder.workers(name).exists():
            gone, archive = recorder.folder.step_reports(name), recorder.folder.archive(name)
            recorder.say(f"{gone} is gone, so that step runs again; its trials move to {archive}")
        planned = None
        if plan.parent_steps:
            planned = len(planning.children(self._run, plan, planning.parents_of(self._run, plan)))
        is_smoke = self._run.inputs.stored.smoke
        recorder.say(f"{name}: smoke test started" if is_smoke else describe_step(plan, planned))
        step = self.open[name] = StepRun(name, self._services)
        self._viewer.include(name)
        recorder.after_sync(publish_models, recorder.folder, name, [])  # removes outdated models
        ending = await step.run()
        kept = [self._run.steps[name].trials[number] for number in ending.kept]
        await asyncio.wrap_future(recorder.after_sync(publish_models, recorder.folder, name, kept))
        recorder.record_in(name, ending)
        del self.open[name]
        if ending.status != "finished":
            raise RunFailed(f'step "{name}" failed: {ending.message}')
        recorder.say(f"{name}: finished" + (f"; {ending.message}" if ending.message else ""))
        await self._viewer.refresh()
        self._backups.start()

    def _notice_missing_weights(self, name: str) -> None:
        """Restore deleted weights from their copy in `output/`, or record that they are gone."""
        for trial in self._run.steps[name].trials.values():
            weights = self._recorder.folder.weights(name, trial)
            if weights and not weights.exists():
                published = self._recorder.folder.kept_model(name, trial)
                if published and published.exists() and self._run.is_finished(name):
                    disk.link_or_copy(published, weights)
                else:
                    self._recorder.record_in(name, events.WeightsDropped(number=trial.number))
