"""A master at work: it opens the cluster, runs the steps in turn, and records how it all ended."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import shlex
import socket
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dasktrain import link, wire
from dasktrain.core import events, wanted
from dasktrain.errors import Interrupted, RunFailed
from dasktrain.join_file import JoinFile, join_address, split_address
from dasktrain.master import credentials
from dasktrain.master.chores import Backups, Viewer
from dasktrain.master.export import export_step
from dasktrain.master.forecast import describe_step
from dasktrain.master.ledger import Ledger
from dasktrain.master.nodes import Nodes
from dasktrain.master.request import Observer, Options
from dasktrain.master.reuse import Reuse
from dasktrain.master.scheduler import Cluster, start_cluster
from dasktrain.master.shelf import Shelf
from dasktrain.master.step_run import StepRun, Surroundings
from dasktrain.master.supply import make_supply
from dasktrain.runner.code import ProjectCode, resolve
from dasktrain.store import durable
from dasktrain.store.lock import HEARTBEAT_SECONDS, LockLost, RunLock
from dasktrain.store.views import publish_models
from dasktrain.worker.node import Node
from dasktrain.worker.runners import Runners
from dasktrain.worker.scratch import Scratch

_SHOW_SECONDS = 0.25


@dataclass(frozen=True, kw_only=True)
class Means:
    """What launching has set up for the master."""

    options: Options
    offer: wire.Offer | None
    """The master's own node, if it runs trials."""
    join: JoinFile
    lock: RunLock
    scratch: Scratch
    runners: Runners
    observer: Observer


class Master:
    def __init__(self, ledger: Ledger, means: Means) -> None:
        self._ledger, self._means = ledger, means
        self._run = ledger.run
        self._alone = means.options.mode == "run"
        self._nodes = Nodes(
            self._run.inputs.pipeline.node_timeout, ledger.log if self._alone else ledger.say
        )
        self._supply = make_supply(ledger, self._nodes, means.options, means.offer)
        self._shelf = Shelf(ledger.folder, self._run.inputs)
        self._viewer, self._backups = Viewer(ledger), Backups(ledger)
        self._step: tuple[str, StepRun] | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._own_node: asyncio.Task[None] | None = None
        self._stopped = False

    async def serve(self) -> None:
        """Raises `RunFailed` or `Interrupted` unless every step finishes."""
        options, ledger = self._means.options, self._ledger
        link.route_dask_logs(_LedgerHandler(ledger))
        host, port = split_address("127.0.0.1:0" if self._alone else options.listen or ":0")
        async with start_cluster(
            host,
            port,
            self._means.join,
            self._answer,
            scratch=self._means.scratch.root,
            dashboard=options.dashboard,
        ) as cluster:
            join = credentials.advertise(self._means.join, host, cluster.port)
            if not self._alone:
                options = dataclasses.replace(options, listen=join_address(host, cluster.port))
            self._announce(join, options, cluster)
            try:
                steps = self._begin(join, cluster)
                ledger.failure.add_done_callback(lambda _: steps.cancel())
                await asyncio.wait([steps])
                problem = ledger.failure.result() if ledger.failure.done() else None
                if not isinstance(problem, LockLost):
                    await self._end(problem, join, cluster)
            finally:
                await self._cancel_tasks()
                await self._supply.close()
        if problem:
            raise problem

    def _announce(self, join: JoinFile, options: Options, cluster: Cluster) -> None:
        folder = self._ledger.folder
        credentials.write_join_file(folder, join)
        started = events.MasterStarted(
            time=time.time(),
            host=socket.gethostname(),
            home=folder.root.stat().st_ino,
            options=dataclasses.asdict(options),
        )
        self._ledger.record(started)
        if not self._alone:
            lead = "To add a node by hand" if self._run.inputs.pipeline.queues else "On each node"
            self._ledger.say(
                f"listening at {join.address}. {lead}, run this (with the path of a copy, "
                "where the node cannot see the join file):\n"
                f"  dasktrain worker {shlex.quote(str(folder.join))}"
            )
        if options.dashboard is not None:
            port = cluster.scheduler.service_ports["dashboard"]
            self._ledger.say(f"the Dask dashboard is at http://127.0.0.1:{port}/status")

    def _begin(self, join: JoinFile, cluster: Cluster) -> asyncio.Task[None]:
        for work in (self._nodes.watch(cluster), self._viewer.keep_fresh(), self._supply.run()):
            self._start(work)
        self._start(self._hold_lock())
        self._start(self._show())
        self._start(cluster.watch_client())
        if self._means.offer:
            node = Node(
                offer=self._means.offer,
                scratch=self._means.scratch,
                runners=self._means.runners,
                read_join=lambda: join,
                patience=None,
                address=cluster.address,
                say=lambda text: self._ledger.log(f"own node: {text}"),
            )
            self._own_node = self._start(node.serve())
        return self._start(self._run_steps(cluster))

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` beside the rest. If it fails, so does the master."""

        async def guarded() -> None:
            try:
                await work
            except Exception as error:
                self._ledger.fail(error)

        self._tasks.append(asyncio.create_task(guarded()))
        self._tasks[-1].add_done_callback(lambda _: work.close())  # if it never got to start
        return self._tasks[-1]

    async def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _hold_lock(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await asyncio.to_thread(self._means.lock.beat)

    async def _show(self) -> None:
        while True:
            self._means.observer.show(self._ledger.folder, self._run)
            await asyncio.sleep(_SHOW_SECONDS)

    async def _run_steps(self, cluster: Cluster) -> None:
        ledger = self._ledger
        around = Surroundings(
            ledger=ledger,
            cluster=cluster,
            nodes=self._nodes,
            supply=self._supply,
            shelf=self._shelf,
            reuse=Reuse(ledger) if self._run.inputs.pipeline.reuse else None,
            resolve=self._resolve,
        )
        for name, plan in self._run.inputs.plans.items():
            self._notice_missing_weights(name)
            if wanted.is_settled(self._run, plan):
                await asyncio.to_thread(publish_models, ledger.folder, name, self._run.kept(name))
            else:
                await self._run_step(name, around)
            if plan.step.export:
                await export_step(ledger, plan, plan.step.export, self._means.runners)

    async def _run_step(self, name: str, around: Surroundings) -> None:
        ledger = self._ledger
        if not self._run.steps[name].revision and ledger.folder.workers(name).exists():
            ledger.say(f"{ledger.folder.step_reports(name)} is gone, so that step runs anew")
        smoke = self._run.inputs.stored.smoke
        ledger.say(f"{name}: trying it" if smoke else describe_step(self._run.inputs.plans[name]))
        self._step = name, StepRun(name, around)
        ledger.after_sync(publish_models, ledger.folder, name, [])
        ending = await self._step[1].run()
        kept = [self._run.steps[name].trials[number] for number in ending.kept]
        await asyncio.wrap_future(ledger.after_sync(publish_models, ledger.folder, name, kept))
        ledger.record_in(name, ending)
        self._step = None
        if ending.status != "finished":
            raise RunFailed(f'step "{name}" failed: {ending.message}')
        ledger.say(f"{name}: finished" + (f"; {ending.message}" if ending.message else ""))
        await self._viewer.refresh()
        self._backups.start()

    def _notice_missing_weights(self, name: str) -> None:
        """Weights that someone has deleted count as removed, and are made again if needed."""
        for trial in self._run.steps[name].trials.values():
            weights = self._ledger.folder.weights(name, trial)
            if weights and not weights.exists():
                published = self._ledger.folder.kept_model(name, trial)
                if published and published.exists() and self._run.is_finished(name):
                    durable.link_or_copy(published, weights)
                else:
                    self._ledger.record_in(name, events.WeightsDropped(number=trial.number))

    def _resolve(self, reference: str) -> Any:
        """A user's sampler or pruner is the only code of theirs that the master runs."""
        stored = self._run.inputs.stored
        ProjectCode(self._ledger.folder.snapshot(stored.snapshot), Path(stored.project)).activate()
        return resolve(reference)

    async def _end(self, problem: BaseException | None, join: JoinFile, cluster: Cluster) -> None:
        ledger = self._ledger
        interrupted = isinstance(problem, Interrupted)
        status: events.Status = "stopped" if interrupted else "error" if problem else "finished"
        message = str(problem) if problem else None
        # With a full disk this fails too. The first error is then the one to report.
        with contextlib.suppress(OSError) if problem else contextlib.nullcontext():
            if self._step:
                name, step = self._step
                # Only a step that failed by its own trials has them tried again.
                ledger.record_in(name, step.abandon("stopped", str(message)))
            ledger.record(events.RunEnded(time=time.time(), status=status, message=message))
            await ledger.synced()
            await self._viewer.finish()
        # After a signal the nodes stay, as a queue may be about to start this master again.
        if not interrupted or self._stopped:
            with contextlib.suppress(OSError) if problem else contextlib.nullcontext():
                credentials.write_join_file(ledger.folder, dataclasses.replace(join, ended=True))
            await self._nodes.dismiss_all(f"the run has ended ({status})", cluster)
            if self._own_node:  # Dask takes it badly when a worker's close is cancelled
                await asyncio.wait([self._own_node], timeout=3)
            await self._supply.close()
            self._backups.start()
            await self._backups.finish()

    async def _answer(self, call: wire.Call[Any]) -> Any:
        try:
            return await self._dispatch(call)
        except Exception as error:
            self._ledger.fail(error)
            await asyncio.Event().wait()  # the node must not take this for a fault of its own

    async def _dispatch(self, call: wire.Call[Any]) -> Any:
        step = self._step[1] if self._step else None
        match call:
            case wire.UpdateAndClaim():
                if step:
                    await step.update(call.update, sync=False)
                return await step.claim(call.claim) if step else None
            case wire.Update():
                return await step.update(call) if step else wire.Verdict(stale=True)
            case wire.Claim():
                return await step.claim(call) if step else None
            case wire.GiveUp():
                return step.give_up(call) if step else None
            case wire.Beat():
                return await self._nodes.beat(call)
            case wire.Hello():
                return self._nodes.hello(call)
            case wire.Goodbye():
                return self._nodes.remove(call.node, "left")
            case wire.GetBundle():
                return await asyncio.to_thread(lambda: self._shelf.bundle)
            case wire.GetChunk():
                return await asyncio.to_thread(self._shelf.chunk, call)
            case wire.Stop():
                self._stopped = True
                return self._ledger.fail(Interrupted("`dasktrain stop`", 143))
        raise AssertionError(f"unknown call {call!r}")


class _LedgerHandler(logging.Handler):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger

    def emit(self, record: logging.LogRecord) -> None:
        self._ledger.log(f"{record.name}: {self.format(record)}")
