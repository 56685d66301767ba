"""A node's slots: each starts a runner on its GPUs, and claims one trial after another for it."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from dasktrain import disk
from dasktrain.protocol.link import Link, MasterError
from dasktrain.protocol.runner_messages import Probe, RunnerSetup
from dasktrain.protocol.slot_messages import (
    Begin,
    Claim,
    FileEdited,
    GiveUp,
    GpusFailed,
    SlotRequest,
)
from dasktrain.worker.devices import GpuLocks
from dasktrain.worker.downloads import Downloads, NodeProject, Unfit
from dasktrain.worker.file_watch import Edited
from dasktrain.worker.gang_member import Stale
from dasktrain.worker.gpu_health import GpuTrouble, check_gpus, examine
from dasktrain.worker.relay import Relay
from dasktrain.worker.runners import Runner, RunnerDied, Runners
from dasktrain.worker.scratch import Scratch, ScratchFull

_START_TRIES = 4
_IDLE_EXIT_SECONDS = 5
"""How long an idle runner may take to exit. A run that is stopped must be gone within 10 s."""
_MIN_HOLD_SECONDS = 5
"""How long a slot keeps its Dask thread while other tasks wait. Yielding costs a new runner."""


@dataclass(eq=False)
class Slots:
    """Owns the node's devices and runners, for the length of one session."""

    link: Link
    scratch: Scratch
    runners: Runners
    say: Callable[[str], object]
    others_wait: Callable[[bool], bool]
    """Tells whether other Dask tasks need the threads of a slot, given whether it has GPUs."""

    def __post_init__(self) -> None:
        self._gpu_locks = GpuLocks()
        self._downloads = Downloads(self.link, self.scratch)
        self._project: asyncio.Task[NodeProject] | None = None
        self._slots: dict[str, asyncio.Task[None]] = {}
        self._relays: dict[str, Relay] = {}
        self._warm: list[tuple[object, Runner]] = []
        """Idle runners kept for reuse, each with the settings that a slot must match to get it."""
        self._reported_causes: set[str] = set()
        self._leaving_leases: frozenset[str] = frozenset()
        self._closed = False

    def saving_leases(self) -> frozenset[str]:
        """The tokens of the leases whose trials save when they are asked to."""
        relays = self._relays.values()
        return frozenset(r.assignment.token for r in relays if r.stopper.saves_on_request)

    def make_way(self, leases: frozenset[str]) -> None:
        """Have the trials of these leases, and of no others, stop as soon as that loses no work."""
        self._leaving_leases = leases
        for relay in self._relays.values():
            relay.stopper.make_way(relay.assignment.token in leases)

    def ask_to_save(self) -> None:
        """Take no more trials, ask those that handle SIGTERM to save, and kill the rest."""
        self._closed = True
        saving = {slot for slot, relay in self._relays.items() if relay.ask_to_save()}
        self.revoke(self._slots.keys() - saving)

    async def let_trials_save(self) -> None:
        """Ask the trials to save, and wait until they have or their `grace` is over."""
        self.ask_to_save()
        grace = max((relay.assignment.grace for relay in self._relays.values()), default=0)
        if grace:
            await asyncio.wait(list(self._slots.values()), timeout=grace)
        if late := sum(not self._slots[slot].cancelling() for slot in self._relays):
            self.say(f"{late} trial(s) had not saved after {grace:g} s; raise the pipeline's grace")

    async def end_trials(self) -> None:
        self._closed = True
        tasks = [*self._slots.values(), *filter(None, [self._project])]
        self.revoke(self._slots)
        if self._project:
            self._project.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)  # `serve` raises slots' errors
        await self._retire_warm(keep=None)

    async def close(self) -> None:
        await self.end_trials()
        if self._project and not self._project.cancelled() and not self._project.exception():
            self._project.result().watch.close()
        for folder in self.scratch.root.glob("project-*"):
            await asyncio.to_thread(disk.remove, folder, ignore_errors=True)

    def revoke(self, slots: Iterable[str]) -> None:
        for slot in slots:
            if (task := self._slots.get(slot)) and not task.cancelling():
                task.cancel()

    async def serve(self, request: SlotRequest) -> None:
        if self._closed or request.slot in self._slots:
            return
        # The slot runs in a separate task, so that Dask does not see a revoked slot's cancellation.
        task = self._slots[request.slot] = asyncio.create_task(self._run_slot(request))
        task.add_done_callback(lambda _: self._slots.pop(request.slot))
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()

    async def _run_slot(self, request: SlotRequest) -> None:
        if not await self.link.call(Begin(request.slot)):
            return
        try:
            if in_use := self._gpu_locks.take(request.gpu_ids, request.gpus):
                raise GpuTrouble(dict.fromkeys(in_use, "another dasktrain worker"), "locked")
            try:
                await self._run_trials(request)
            finally:
                self._gpu_locks.release(request.gpu_ids, request.gpus)
        except Stale:
            return
        except GpuTrouble as trouble:
            await self.link.call(GpusFailed(request.slot, trouble.causes, trouble.kind))
        except Edited as edited:
            await self.link.call(FileEdited(request.slot, str(edited)))
        except (Unfit, ScratchFull, MasterError, OSError) as error:
            if isinstance(error, OSError) and (
                isinstance(error, ConnectionError) or not error.errno
            ):
                raise  # the link to the master failed, which the node's heartbeat deals with
            cause, may_pass = str(error), isinstance(error, ScratchFull)
            if isinstance(error, OSError):
                cause = f"{error.filename or self.scratch.root}: {error.strerror}"
                may_pass = error.errno in (*disk.FULL, *disk.TRANSIENT)
            if cause not in self._reported_causes:
                self._reported_causes.add(cause)
                self.say(f"this node cannot do the step: {cause}")
            await self.link.call(GiveUp(request.slot, cause, may_pass))

    async def _run_trials(self, request: SlotRequest) -> None:
        if self._project is None or (self._project.done() and self._project.exception()):
            self._project = asyncio.create_task(self._downloads.project())
        project = await asyncio.shield(self._project)
        setup = RunnerSetup(
            project.code, request.cpus, request.gpu_ids, project.mirror, variables=project.variables
        )
        settings = (setup, request.preload, request.fresh_process)
        await self._retire_warm(keep=settings)
        runner = self._take_warm(settings)
        examine_gpus = functools.partial(examine, request.gpus, self.runners, setup)
        is_idle = False
        try:
            runner = await self._ready_runner(runner, setup, request, project)
            assignment = await self.link.call(Claim(request.slot))
            may_yield_from = time.monotonic() + _MIN_HOLD_SECONDS

            def must_yield() -> bool:
                return time.monotonic() > may_yield_from and self.others_wait(bool(request.gpu_ids))

            while assignment is not None:
                if not runner.is_alive:
                    runner = await self._ready_runner(runner, setup, request, project)
                relay = self._relays[request.slot] = Relay(
                    assignment,
                    runner,
                    self.link,
                    self.scratch,
                    self._downloads,
                    project,
                    fresh_process=request.fresh_process,
                    examine_gpus=examine_gpus,
                    must_yield=must_yield,
                )
                relay.stopper.make_way(assignment.token in self._leaving_leases)
                try:
                    update = await relay.run()
                finally:
                    del self._relays[request.slot]
                if self._closed:
                    await self.link.call(update)
                    return
                if runner.is_stuck:
                    raise Unfit("a trial's process cannot be killed; is its GPU driver hanging?")
                if must_yield():
                    await self.link.call(update)
                    break
                assignment = await self.link.call(Claim(request.slot, update))
            is_idle = runner.is_alive
        finally:
            if runner and is_idle and not request.gpu_ids:  # an idle runner would hold GPU memory
                self._warm.append((settings, runner))
            elif runner:
                await runner.close(_IDLE_EXIT_SECONDS if is_idle else 0)

    async def _ready_runner(
        self,
        runner: Runner | None,
        setup: RunnerSetup,
        request: SlotRequest,
        project: NodeProject,
    ) -> Runner:
        """A runner that has shown that it can import the step's code, and use its GPUs."""
        for _ in range(_START_TRIES):  # a runner can be killed from outside at any moment
            if runner is None or not runner.is_alive:
                if runner:
                    await runner.close()
                runner = await self.runners.start(setup, preload=request.preload)
            try:
                if request.probes_gpus and request.gpu_ids:
                    await check_gpus(runner)
                if (problem := await runner.ask(Probe(request.descs))) is None:
                    await runner.usage.probed(request, project, self.link)
            except RunnerDied as died:
                log = runner.log.tail(2000)
                problem = f"{died} while it imported the step's code\n{log}".rstrip()
                continue
            except BaseException:
                await runner.close()
                raise
            if problem is None:
                return runner
            break
        assert runner is not None
        await runner.close()
        raise Unfit(problem)

    def _take_warm(self, settings: object) -> Runner | None:
        """Remove and return an idle runner with these settings. `_warm` may hold others too."""
        for position, (its_settings, _) in enumerate(self._warm):
            if its_settings == settings:
                return self._warm.pop(position)[1]
        return None

    async def _retire_warm(self, keep: object) -> None:
        others = [runner for settings, runner in self._warm if settings != keep]
        self._warm = [(settings, runner) for settings, runner in self._warm if settings == keep]
        await asyncio.gather(*(runner.close(_IDLE_EXIT_SECONDS) for runner in others))
