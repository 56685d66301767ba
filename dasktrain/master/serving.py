"""The master's main loop: start the cluster, run the steps, answer nodes, and record the end."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import shlex
import socket
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from dasktrain.core import events
from dasktrain.core.dispatcher import Dispatcher
from dasktrain.errors import Interrupted
from dasktrain.master.attempts import Attempts
from dasktrain.master.backups import Backups
from dasktrain.master.config import MasterConfig, Options
from dasktrain.master.dispatching import Dispatching
from dasktrain.master.file_server import FileServer
from dasktrain.master.ledger import Ledger
from dasktrain.master.meetings import Meetings
from dasktrain.master.reuse import Reuse
from dasktrain.master.step_run import StepServices
from dasktrain.master.steps import Steps
from dasktrain.master.viewer import Viewer
from dasktrain.nodes import credentials
from dasktrain.nodes.membership import Membership
from dasktrain.nodes.network import start_network
from dasktrain.nodes.providers import make_provider
from dasktrain.nodes.scheduler import Cluster, start_cluster
from dasktrain.project.code import ProjectCode, resolve
from dasktrain.protocol import link, wire
from dasktrain.protocol.join_file import JoinFile, join_address, split_address
from dasktrain.store.lock import LockLost
from dasktrain.worker.node import Node

_SHOW_SECONDS = 0.25
_STOP_POLL_SECONDS = 0.02
_SILENT_STOP_SECONDS = 0.5


class Master:
    def __init__(self, ledger: Ledger, config: MasterConfig) -> None:
        self._ledger, self._config = ledger, config
        self._run = ledger.run
        self._alone = config.options.mode == "run"
        """Under `dasktrain run`, the master's own node is the only one."""
        self._nodes = Membership(
            self._run.inputs.pipeline.node_timeout, ledger.log if self._alone else ledger.say
        )
        self._provider = make_provider(ledger, self._nodes, config.offer, alone=self._alone)
        self._file_server = FileServer(ledger.folder, self._run.inputs)
        self._viewer, self._backups = Viewer(ledger), Backups(ledger)
        self._steps: Steps | None = None
        self._attempts: Attempts | None = None
        self._dispatcher: Dispatcher | None = None
        self._is_stopping = False
        self._meetings = Meetings(lambda token: None)
        self._tasks: list[asyncio.Task[None]] = []
        self._own_node: asyncio.Task[None] | None = None
        self._asked_to_stop = False
        """Whether `dasktrain stop` has been called, as opposed to a signal."""

    async def serve(self) -> None:
        """Raises `RunFailed` or `Interrupted` unless every step finishes."""
        options, ledger = self._config.options, self._ledger
        link.route_dask_logs(_LedgerHandler(ledger))
        host, port = split_address("127.0.0.1:0" if self._alone else options.listen or ":0")
        async with (
            start_network(ledger.fail) as network,
            start_cluster(
                network,
                host,
                port,
                self._config.join,
                network.forwarding(self._answer, self._run.inputs.pipeline.node_timeout),
                scratch=self._config.scratch.root,
                dashboard=options.dashboard,
            ) as cluster,
        ):
            join = credentials.advertise(self._config.join, host, cluster.port)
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
                await self._provider.close()
        if problem:
            raise problem

    def stop(self, why: Interrupted, *, hurry_if_stopping: bool = False) -> None:
        """End the run, once its trials have had their `grace` to save."""
        grace, dispatcher = self._run.inputs.pipeline.grace, self._dispatcher
        if self._is_stopping and not hurry_if_stopping:
            return
        if self._is_stopping or not (grace and dispatcher and dispatcher.running_trials):
            self._ledger.fail(why)
            return
        self._is_stopping = True
        dispatcher.wind_down()
        self._nodes.ask_to_save()
        self._start(self._fail_once_saved(why, dispatcher, grace))

    async def _fail_once_saved(
        self, why: Interrupted, dispatcher: Dispatcher, grace: float
    ) -> None:
        began = time.monotonic()
        while dispatcher.running_trials and (waited := time.monotonic() - began) < grace:
            if waited > _SILENT_STOP_SECONDS:
                self._ledger.say_once(
                    f"stopping: trials have up to {grace:g} s to save; a second Ctrl-C ends them"
                )
            await asyncio.sleep(_STOP_POLL_SECONDS)
        if late := dispatcher.running_trials:
            self._ledger.say(
                f"{late} trial(s) had not saved after {grace:g} s, and will go on from an earlier "
                "checkpoint; to give them longer, raise the pipeline's grace"
            )
        self._ledger.fail(why)

    def _announce(self, join: JoinFile, options: Options, cluster: Cluster) -> None:
        folder = self._ledger.folder
        credentials.write_join_file(folder, join)
        started = events.MasterStarted(
            time=self._ledger.now(),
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
        for work in (self._nodes.watch(cluster), self._viewer.keep_fresh(), self._provider.run()):
            self._start(work)
        self._start(self._show())
        self._start(cluster.watch_client())
        if self._config.offer:
            node = Node(
                offer=self._config.offer,
                scratch=self._config.scratch,
                runners=self._config.runners,
                read_join=lambda: join,
                patience=None,
                address=cluster.address,
                say=lambda text: self._ledger.log(f"own node: {text}"),
            )
            self._own_node = self._start(cluster.network.run(node.serve()))
        return self._start(self._prepare_steps(cluster).run())

    def _prepare_steps(self, cluster: Cluster) -> Steps:
        ledger, provider = self._ledger, self._provider
        dispatching = Dispatching(ledger, cluster, self._nodes, provider)
        self._meetings, self._dispatcher = dispatching.meetings, dispatching.dispatcher
        services = StepServices(
            ledger=ledger,
            dispatching=dispatching,
            provider=provider,
            file_server=self._file_server,
            reuse=Reuse(ledger)
            if self._run.inputs.pipeline.reuse and self._config.may_reuse
            else None,
            resolve=self._resolve,
        )
        steps = self._steps = Steps(services, self._viewer, self._backups, self._config.runners)
        self._attempts = Attempts(
            ledger, dispatching, steps.open, other_nodes_may_come=not provider.is_fixed
        )
        return steps

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` beside the rest. If it fails, so does the master."""

        async def guarded() -> None:
            try:
                await work
            except Exception as error:
                self._ledger.fail(error)

        self._tasks.append(asyncio.create_task(guarded()))
        self._tasks[-1].add_done_callback(
            lambda _: work.close()
        )  # in case it was cancelled at once
        return self._tasks[-1]

    async def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _show(self) -> None:
        while True:
            self._ledger.confirm_lock()  # a master with nothing to write has to notice too
            self._config.observer.show(self._ledger.folder, self._run)
            await asyncio.sleep(_SHOW_SECONDS)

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
            if self._steps:
                self._steps.abandon(str(message))
            ledger.record(events.RunEnded(time=self._ledger.now(), status=status, message=message))
            await ledger.synced()
            await self._viewer.finish()
        # After a signal the nodes stay, as a queue may be about to start this master again.
        if not interrupted or self._asked_to_stop:
            with contextlib.suppress(OSError) if problem else contextlib.nullcontext():
                credentials.write_join_file(ledger.folder, dataclasses.replace(join, ended=True))
            await self._nodes.dismiss_all(f"the run has ended ({status})", cluster)
            if self._own_node:  # let it close, as Dask cannot cope with a cancelled close
                await asyncio.wait([self._own_node], timeout=3)
            await self._provider.close()
            self._backups.start()
            await self._backups.finish()

    async def _answer(self, call: wire.Call[Any]) -> Any:
        try:
            return await self._route(call)
        except Exception as error:
            self._ledger.fail(error)
            # Never answer: the node would take an error for a fault of its own.
            await asyncio.Event().wait()

    async def _route(self, call: wire.Call[Any]) -> Any:
        attempts = self._attempts
        match call:
            case wire.UpdateAndClaim() if attempts:
                await attempts.update(call.update, sync=False)
                return await attempts.claim(call.claim)
            case wire.Update():
                return await attempts.update(call) if attempts else wire.Verdict(stale=True)
            case wire.Claim() if attempts:
                return await attempts.claim(call)
            case wire.GiveUp() | wire.CardsInUse() if attempts:
                return attempts.give_up(call)
            case wire.FileEdited() if attempts:
                return attempts.file_edited(call)
            case (
                wire.UpdateAndClaim()
                | wire.Claim()
                | wire.GiveUp()
                | wire.CardsInUse()
                | wire.FileEdited()
            ):
                return None  # from a slot of the master before this one
            case wire.Gather() | wire.Halt() | wire.AwaitHalt():
                return await self._meetings.answer(call)
            case wire.Beat():
                return await self._nodes.beat(call)
            case wire.Hello():
                return self._nodes.hello(call)
            case wire.Goodbye():
                return self._nodes.remove(call.node, "left")
            case wire.GetBundle():
                return await asyncio.to_thread(lambda: self._file_server.bundle)
            case wire.GetChunk():
                return await asyncio.to_thread(self._file_server.chunk, call)
            case wire.Stop():
                self._asked_to_stop = True
                self.stop(Interrupted("`dasktrain stop`", 143))
                return self._run.inputs.pipeline.grace
        raise AssertionError(f"unknown call {call!r}")


class _LedgerHandler(logging.Handler):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger

    def emit(self, record: logging.LogRecord) -> None:
        self._ledger.log(f"{record.name}: {self.format(record)}")
