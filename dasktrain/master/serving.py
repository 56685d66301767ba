"""The master's main loop: start the cluster, run the steps, answer nodes, and record the end."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import shlex
import socket
import time
from collections.abc import AsyncIterator, Coroutine
from dataclasses import asdict, replace
from typing import Any

from dasktrain.core.schedule.dispatcher import Dispatcher
from dasktrain.core.state import events
from dasktrain.core.state.run_state import Inputs
from dasktrain.errors import InputError, Interrupted
from dasktrain.master import provenance
from dasktrain.master.attempts import Attempts
from dasktrain.master.backups import Backups
from dasktrain.master.config import MasterConfig
from dasktrain.master.dispatching import Dispatching
from dasktrain.master.node_list import describe_nodes
from dasktrain.master.notifier import Notifier
from dasktrain.master.recorder import Recorder
from dasktrain.master.reuse import Reuse
from dasktrain.master.steering import Steering
from dasktrain.master.steps import Steps
from dasktrain.master.tracking import Tracking
from dasktrain.master.transfers import FileServer
from dasktrain.master.viewer import Viewer
from dasktrain.nodes import credentials
from dasktrain.nodes.cluster import Cluster
from dasktrain.nodes.external_cluster import ExternalCluster, ExternalScheduler
from dasktrain.nodes.membership import Membership
from dasktrain.nodes.network import Network, start_network
from dasktrain.nodes.providers import (
    canceller_of_orphaned_jobs,
    make_provider,
    refuse_unservable,
    selective_requests,
)
from dasktrain.nodes.scheduler import OwnCluster, start_cluster
from dasktrain.protocol import link
from dasktrain.protocol.file_messages import (
    FilesRead,
    GetBundle,
    GetChunk,
    GetFilesRead,
    GetSecrets,
)
from dasktrain.protocol.join_file import join_address, split_address
from dasktrain.protocol.node_messages import Beat, Call, Goodbye, Hello, MachineChanged
from dasktrain.protocol.slot_messages import Decision, Lineup, Round, Update
from dasktrain.protocol.variables import KeyPair
from dasktrain.store.lock import LockLost
from dasktrain.store.node_list import NodeList
from dasktrain.store.requests import Answer, Request, mark_stopped, take_requests
from dasktrain.worker.node import Node
from dasktrain.worker.service import NodeContext

_SHOW_SECONDS = 0.25
_REQUEST_POLL_SECONDS = 0.1
_STOP_POLL_SECONDS = 0.02
_SILENT_STOP_SECONDS = 0.5


class Master:
    def __init__(self, recorder: Recorder, config: MasterConfig) -> None:
        self._recorder, self._config = recorder, config
        self._run = recorder.run
        self._recorded_options = config.options
        """The options as the run records them, with the port that was really bound."""
        self._join = self._local_join = config.join
        """The join file for other machines, and the one for nodes on this machine."""
        is_alone = config.options.mode == "run"
        self._nodes = Membership(
            self._run.inputs.pipeline.node_timeout, recorder.log if is_alone else recorder.say
        )
        self._orphaned_jobs = canceller_of_orphaned_jobs(recorder, config.options)
        self._file_server = FileServer(recorder.folder, self._run.inputs)
        self._viewer, self._backups = Viewer(recorder), Backups(recorder)
        self._tracking, self._notifier = Tracking(recorder), Notifier(recorder)
        self._attempts: Attempts | None = None
        self._dispatcher: Dispatcher | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._own_node: asyncio.Task[None] | None = None
        self._asked_to_stop = False
        """Whether the stop came from `dasktrain stop` rather than from a signal."""

    async def serve(self) -> None:
        """Run the pipeline. Raises `RunFailed` or `Interrupted` unless every step finishes."""
        async with self._notifier.telling_the_end():
            await self._serve()

    async def _serve(self) -> None:
        config, recorder = self._config, self._recorder
        link.route_dask_logs(_RecorderHandler(recorder))
        async with start_network(recorder.fail) as network, self._open_cluster(network) as cluster:
            self._provider = make_provider(
                recorder, self._nodes, config.offer, config.options, self._local_join
            )
            started = events.MasterStarted(
                time=recorder.now(),
                host=socket.gethostname(),
                home=recorder.folder.root.stat().st_ino,
                options=asdict(self._recorded_options),
                detached=config.detach is not None,
            )
            recorder.record(started)
            if isinstance(cluster, OwnCluster):
                self._announce(cluster)
            try:
                if config.detach:
                    await recorder.synced()
                    config.detach(recorder)
                steps = self._begin(cluster)
                running = self._start(steps.run())
                recorder.failure.add_done_callback(lambda _: running.cancel())
                await asyncio.wait([running])
                problem = recorder.failure.result() if recorder.failure.done() else None
                if not isinstance(problem, LockLost):
                    await self._end(problem, steps, cluster)
            finally:
                for task in self._tasks:
                    task.cancel()
                await asyncio.gather(*self._tasks, return_exceptions=True)
                await self._give_nodes_back()
        if problem:
            raise problem

    def stop(self, why: Interrupted, *, hurry_if_stopping: bool = False) -> None:
        """End the run, once its trials have had their `grace` to save."""
        if not self._is_unasked(why):
            with contextlib.suppress(OSError):  # a full disk must not prevent the stop
                mark_stopped(self._recorder.folder)
        grace, dispatcher = self._run.inputs.pipeline.grace, self._dispatcher
        is_stopping = dispatcher and dispatcher.is_winding_down
        if is_stopping and not hurry_if_stopping:
            return
        if is_stopping or not (grace and dispatcher and dispatcher.running_trials):
            self._recorder.fail(why)
            return
        dispatcher.is_winding_down = True
        self._nodes.ask_to_save()
        self._start(self._fail_once_saved(why, dispatcher, grace))

    def _is_unasked(self, why: BaseException | None) -> bool:
        """Whether a detached master got SIGTERM, which it takes for the machine's shutdown."""
        return bool(self._config.detach) and isinstance(why, Interrupted) and why.by == "SIGTERM"

    async def _fail_once_saved(
        self, why: Interrupted, dispatcher: Dispatcher, grace: float
    ) -> None:
        began = time.monotonic()
        while dispatcher.running_trials and (waited := time.monotonic() - began) < grace:
            if waited > _SILENT_STOP_SECONDS:
                self._recorder.say_once(
                    f"stopping: trials have up to {grace:g} s to save; a second Ctrl-C ends them"
                )
            await asyncio.sleep(_STOP_POLL_SECONDS)
        if late := dispatcher.running_trials:
            self._recorder.say(
                f"{late} trial(s) had not saved after {grace:g} s, and will resume from an earlier "
                "checkpoint; to give them longer, raise the pipeline's grace"
            )
        self._recorder.fail(why)

    @contextlib.asynccontextmanager
    async def _open_cluster(self, network: Network) -> AsyncIterator[Cluster]:
        """Start the run's own cluster, or connect to an external one, which needs no join file."""
        config, options = self._config, self._config.options
        forward = network.forwarding(self._answer, self._nodes.timeout)
        if options.scheduler:
            scheduler = ExternalScheduler(options.scheduler, config.security)
            external = ExternalCluster(network, scheduler, self._nodes, forward, self._recorder.say)
            async with contextlib.aclosing(external):
                yield external
            return
        # Workers on `hosts` come through their tunnels.
        is_private = options.mode == "run" or (options.hosts and not options.listen)
        host, port = split_address("127.0.0.1:0" if is_private else options.listen or ":0")
        scratch, dashboard = config.scratch.root, options.dashboard
        async with start_cluster(
            network, host, port, config.join, forward, scratch=scratch, dashboard=dashboard
        ) as cluster:
            self._join = credentials.advertise(config.join, host, cluster.port)
            credentials.write_join_file(self._recorder.folder, self._join)
            self._local_join = replace(self._join, address=cluster.address, other_addresses=[])
            if not is_private:
                self._recorded_options = replace(options, listen=join_address(host, cluster.port))
            yield cluster

    def _announce(self, cluster: OwnCluster) -> None:
        """Tell the user how to add nodes."""
        recorder, options = self._recorder, self._recorded_options
        if options.mode == "master" and options.listen:
            has_others = options.hosts or recorder.run.inputs.pipeline.queues
            lead = "To add a node by hand" if has_others else "On each node"
            recorder.say(
                f"listening at {self._join.address}. {lead}, run this (with the path of a copy, "
                "where the node cannot see the join file):\n"
                f"  dasktrain worker {shlex.quote(str(recorder.folder.join))}"
            )
        if options.dashboard is not None:
            port = cluster.scheduler.service_ports["dashboard"]
            recorder.say(f"the Dask dashboard is at http://127.0.0.1:{port}/status")

    def _begin(self, cluster: Cluster) -> Steps:
        config, recorder = self._config, self._recorder
        steps = Steps(
            recorder=recorder,
            config=config,
            dispatching=Dispatching(recorder, cluster, self._nodes, self._provider),
            provider=self._provider,
            file_server=self._file_server,
            viewer=self._viewer,
            backups=self._backups,
            notifier=self._notifier,
            reuse=Reuse(recorder) if self._run.inputs.pipeline.reuse else None,
        )
        self._attempts, self._dispatcher = Attempts(steps), steps.dispatching.dispatcher
        for work in (self._nodes.watch(cluster), self._viewer.keep_fresh(), self._provider.run()):
            self._start(work)
        for work in (self._show(self._dispatcher), self._take_requests(steps), cluster.watch()):
            self._start(work)
        self._start(self._tracking.keep_sending())
        self._start(self._backups.keep_fresh())
        self._start(self._notifier.watch(lambda: {n: s.shortage for n, s in steps.open.items()}))
        if self._orphaned_jobs is not None:
            self._start(self._orphaned_jobs.close())
        if config.offer:
            node_context = NodeContext(
                config.offer,
                config.scratch,
                config.runners,
                say=lambda text: self._recorder.log(f"own node: {text}"),
                is_in_the_master=True,
            )
            node = Node(
                node_context=node_context, read_join=lambda: self._local_join, patience=math.inf
            )
            self._own_node = self._start(cluster.network.run(node.serve()))
        return steps

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` as a background task, whose failure fails the master."""

        async def guarded() -> None:
            with self._recorder.failing_on_error():
                await work

        self._tasks.append(task := asyncio.create_task(guarded()))
        task.add_done_callback(lambda _: work.close())  # in case it is cancelled before it starts
        return task

    async def _give_nodes_back(self) -> None:
        await self._provider.close()
        if self._orphaned_jobs is not None:
            await self._orphaned_jobs.close()

    async def _take_requests(self, steps: Steps) -> None:
        recorder = self._recorder
        steering = Steering(recorder, steps.open, self._check_nodes, self._provider.set_hosts)
        recorder.folder.requests.mkdir(exist_ok=True)  # created here, or another user might own it
        while True:
            # After the run's end, `dasktrain set` waits for this master's exit, and works alone.
            is_over = recorder.failure.done() or self._run.status != "running"
            for request, sender in take_requests(
                recorder.folder, recorder.say_once, only_stop=is_over
            ):
                sender.reply(await self._do(request, steering))
            await asyncio.sleep(_REQUEST_POLL_SECONDS)

    async def _do(self, request: Request, steering: Steering) -> Answer:
        if request.action == "stop":
            self._asked_to_stop = True
            self.stop(Interrupted("`dasktrain stop`", 143))
            return Answer(seconds=self._run.inputs.pipeline.grace)
        try:
            told = steering.do(request)
        except InputError as error:
            return Answer(str(error), is_refusal=True)
        self._recorder.say(told)
        await self._recorder.synced()
        return Answer(told)

    def _check_nodes(self, inputs: Inputs, sets_hosts: bool) -> list[str]:
        """Refuse new resources that no node will have, and warn of those that none has yet."""
        run = self._run
        unfinished = (name for name in inputs.plans if not run.is_finished(name))
        plans = {inputs.plans[name]: run.steps[name].gpus for name in unfinished}
        refuse_unservable(plans, self._config.offer, self._config.options)
        before, warnings = selective_requests(run, run.inputs), []
        for name, request in selective_requests(run, inputs).items():
            if request != before.get(name) and (lack := self._provider.lack(request)):
                if not (sets_hosts or self._provider.may_get_a_node(request)):
                    raise InputError(f"steps.{name}.resources: {lack}")
                warnings.append(f"{name}: {lack}")
        return warnings

    async def _show(self, dispatcher: Dispatcher) -> None:
        shown = None
        while True:
            self._recorder.confirm_lock()  # an idle master must notice a lost lock too
            self._config.observer.show(self._recorder.folder, self._run)
            if self._run.status == "running":
                for name, request in selective_requests(self._run, self._run.inputs).items():
                    if lack := self._provider.lack(request):  # long before a later step begins
                        self._recorder.say_once(f"{name}: {lack}")
                node_list = describe_nodes(self._nodes, dispatcher)
                if node_list != shown:
                    (shown := node_list).write(self._recorder.folder)
            await asyncio.sleep(_SHOW_SECONDS)

    async def _end(self, problem: BaseException | None, steps: Steps, cluster: Cluster) -> None:
        recorder, dispatcher = self._recorder, steps.dispatching.dispatcher
        interrupted = isinstance(problem, Interrupted)
        status: events.Status = "stopped" if interrupted else "error" if problem else "finished"
        message = str(problem) if problem else None
        # On a full disk, recording the end fails too. The first error is the one to report.
        with contextlib.suppress(OSError) if problem else contextlib.nullcontext():
            steps.abandon(str(message))
            ended = events.RunEnded(time=recorder.now(), status=status, message=message)
            recorder.record(replace(ended, unasked=self._is_unasked(problem)))
            NodeList(broken_gpus=dispatcher.describe_broken_gpus()).write(recorder.folder)
            await recorder.synced()
            await self._viewer.finish()
        # After a signal the nodes stay, as a queue may be about to start this master again.
        if not interrupted or self._asked_to_stop:
            with contextlib.suppress(OSError) if problem else contextlib.nullcontext():
                if isinstance(cluster, OwnCluster):  # or its nodes would wait for another master
                    credentials.write_join_file(recorder.folder, replace(self._join, ended=True))
            await self._nodes.dismiss_all(f"the run has ended ({status})", cluster)
            if self._own_node:  # let it close, as Dask cannot cope with a cancelled close
                await asyncio.wait([self._own_node], timeout=3)
            await self._give_nodes_back()
            await self._backups.start()
        await self._tracking.finish()

    async def _answer(self, call: Call[Any]) -> Any:
        with self._recorder.failing_on_error():
            return await self._route(call)
        # Never answer after an error: the node would take it for a fault of its own.
        return await asyncio.Event().wait()

    async def _route(self, call: Call[Any]) -> Any:
        match call:
            case Beat():
                return await self._nodes.beat(call)
            case Hello():
                return self._nodes.hello(call)
            case MachineChanged():
                return self._nodes.machine_changed(call)
            case Goodbye():
                return self._nodes.remove(call.node, "left")
            case FilesRead():
                return provenance.take_files(self._recorder, call.files)
            case GetFilesRead():
                return dict(self._run.files_read)
            case GetBundle():
                return await asyncio.to_thread(lambda: self._file_server.bundle)
            case GetSecrets():
                return KeyPair().encrypt(self._config.variables.secrets, call.public_key)
            case GetChunk():
                return await asyncio.to_thread(self._file_server.chunk, call)
            case _ if self._attempts:
                return await self._attempts.answer(call)
        # No step has begun, so the call is from a slot of an earlier master.
        if isinstance(call, Update):
            return Decision(stale=True)
        return Lineup() if isinstance(call, Round) else None


class _RecorderHandler(logging.Handler):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def emit(self, record: logging.LogRecord) -> None:
        self._recorder.log(f"{record.name}: {self.format(record)}")
