"""Nodes from a batch queue: as many jobs as the steps can use, for as long as they can."""

from __future__ import annotations

import asyncio
import math
import os
import secrets
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from dasktrain.errors import RunFailed
from dasktrain.nodes.membership import JoinedNode, Membership
from dasktrain.nodes.provider import Need, Provider, RunAccess
from dasktrain.nodes.queues import ordering
from dasktrain.nodes.queues.jobs import Jobs, QueueJob
from dasktrain.nodes.queues.ordering import Host
from dasktrain.nodes.queues.script import JobFiles, job_script
from dasktrain.nodes.queues.system import State, system_named
from dasktrain.protocol import wire
from dasktrain.spec.queues import Partition, Queues

_TICK_SECONDS = 0.2
IDLE_SECONDS = 15.0
"""Long enough for a job to be kept from one step to the next."""
_LATE_SECONDS = 60.0
_LOST_SECONDS = 1800.0
"""A job that runs this long without being a node hangs in its set-up, or its machine does."""


@dataclass
class _Service:
    """What a job has done for the run."""

    node: JoinedNode | None = None
    nodes: set[JoinedNode] = field(default_factory=set)
    """Every node that it has been, since a worker that loses its master joins under a new name."""
    failed_steps: set[str] = field(default_factory=set)
    """The steps that it was fit for on paper, and has turned out not to be."""
    last_present: float = -math.inf
    last_needed: float = field(default_factory=time.monotonic)
    late_in: State | None = None
    """The state in which it was last reported as late."""


class QueueProvider(Provider):
    def __init__(
        self, nodes: Membership, own: wire.Offer | None, master: RunAccess, queues: Queues
    ) -> None:
        super().__init__(nodes, own)
        self._master, self._queues = master, queues
        self._system = system_named(queues.system)
        self._partitions = queues.resolved()
        self._offers = {name: _offer_of(partition) for name, partition in self._partitions.items()}
        self._jobs = Jobs(master)
        self._services: dict[QueueJob, _Service] = {}
        self._setbacks: dict[tuple[str, str | None], ordering.Setbacks] = defaultdict(
            ordering.Setbacks
        )
        """By partition and step, for jobs of no use to it; with no step, for failures to start."""
        self._wanted: dict[str, Need] = {}

    def expected(self) -> list[wire.Offer]:
        return super().expected() + list(self._offers.values())

    def want(self, need: Need) -> str | None:
        self._wanted[need.step] = need
        self._match_nodes()  # `run` sees nothing for as long as the queue takes to answer
        if need.slots == 0 or any(host.fits(need) for host in self._hosts() if host.is_present):
            return None
        if not (fitting := self._fitting(need)):
            return (
                f"no partition of queues has jobs with {need.shape}; "
                "waiting for such a node to be started by hand"
            )
        causes = [self._given_up(name, need) for name in fitting]
        if all(causes) and not any(host.fits(need) for host in self._hosts()):
            raise RunFailed("\n".join([f'no queue gives step "{need.step}" a node:', *causes]))
        return f"waiting for a job in {' or '.join(fitting)} to start"

    def release(self, step: str) -> None:
        self._wanted.pop(step, None)

    async def run(self) -> None:
        await self._take_over()
        while not self._is_over:
            if self._jobs.look_is_due:
                await self._jobs.look()
            self._match_nodes()
            self._dismiss_strays()
            for job in self._jobs:
                await self._judge(job)
            self._give_back()
            self._make_way()
            if not await self._order_one():
                await asyncio.sleep(_TICK_SECONDS)

    async def close(self) -> None:
        await self._jobs.close()

    @property
    def _is_over(self) -> bool:
        return self._master.failure.done() or self._master.run.status != "running"

    @property
    def _needs(self) -> list[Need]:
        """The earliest step's first. There is none between steps, as while one is exported."""
        return [] if self._is_over else sorted(self._wanted.values(), key=lambda n: n.position)

    # What there is

    def _fitting(self, need: Need) -> list[str]:
        return [name for name, offer in self._offers.items() if need.shape.slots_on(offer)]

    def _hosts(self) -> list[Host[QueueJob]]:
        """The nodes that are there, and then the jobs that are to become nodes, oldest first."""
        nodes = list(self._nodes)
        jobs = {service.node: job for job, service in self._services.items()}
        hosts = [Host(n.offer, jobs.get(n), True, n.unfit) for n in nodes if not n.is_draining]
        if self._own and all(node.offer != self._own for node in nodes):
            hosts.append(Host(self._own, None, True))
        joined = {node.offer.job for node in nodes}
        awaited = (j for j in self._services if not j.unwanted and j.record.name not in joined)
        return hosts + [Host(self._offers[job.queue], job, False) for job in awaited]

    def _match_nodes(self) -> None:
        nodes = {node.offer.job: node for node in self._nodes if node.offer.job}
        for job, service in self._services.items():
            node = None if job.unwanted else nodes.get(job.record.name)
            if service.node and not node:
                self._jobs.stir()
            if node and not service.nodes:
                self._setbacks[job.queue, None].clear()
                self._notice_missing_gpus(job, node)
            if node:
                service.nodes.add(node)
                service.last_present = time.monotonic()
            if node and node.slots:
                service.last_needed = time.monotonic()
            service.node = node

    def _dismiss_strays(self) -> None:
        wanted = {job.record.name for job in self._jobs if not job.unwanted}
        for node in self._nodes:
            if node.offer.job and node.offer.job not in wanted:
                node.dismiss("its job has been given up")

    def _notice_missing_gpus(self, job: QueueJob, node: JoinedNode) -> None:
        lack = self._missing_gpus(job, node)
        if lack and not self._let_down(job, node):  # else it is reported as a failure
            self._master.say(f"{job} {lack}")

    def _missing_gpus(self, job: QueueJob, node: JoinedNode) -> str | None:
        asked, told = self._partitions[job.queue].gpus, len(node.offer.gpu_ids)
        if told >= asked:
            return None
        return (
            f"asked for gpus: {asked} and was told of {told}; set queues.gpu_variable to the "
            "variable in which this site lists a job's cards"
        )

    # Asking and giving back

    async def _take_over(self) -> None:
        self._jobs.recall()
        await self._jobs.look()
        room = self._queues.jobs
        for job in sorted(self._jobs, key=lambda job: job.state != "running"):
            self._services[job] = _Service()
            partition = self._partitions.get(job.queue)
            if job.is_leaving:
                self._jobs.cancel(job, "there was no master")
            elif not room:
                self._jobs.cancel(job, "queues.jobs allows no more")
            elif partition and _holds(job.files.script, self._script(job.files, partition)):
                room -= 1
                self._master.log(f"taking over {job}")
            else:
                self._jobs.cancel(job, "it was submitted with other settings")

    def _script(self, files: JobFiles, partition: Partition) -> str:
        project = Path(self._master.run.inputs.stored.project)
        return job_script(self._system, partition, files, project=project, wait=self._queues.wait)

    async def _order_one(self) -> bool:
        """One at a time, since the steps move on while the queue answers."""
        hosts, needs = self._hosts(), self._needs
        shortfall = ordering.share_out(needs, hosts).missing
        queues = [job.queue for job in self._jobs if not job.unwanted]
        # A step that no job could serve comes first, or the earliest step would take them all.
        for need in sorted(needs, key=lambda need: any(host.fits(need) for host in hosts)):
            room, options = self._queues.jobs - len(self._jobs), self._options(need)
            for name in ordering.to_order(options, queues, shortfall[need.step], room):
                if not any(each.pauses(time.monotonic()) for each in self._records(name, need)):
                    await self._submit(self._partitions[name])
                    return True
        return False

    def _options(self, need: Need) -> dict[str, ordering.PartitionOption]:
        return {
            name: ordering.PartitionOption(
                self._partitions[name].share or 1, need.shape.slots_on(self._offers[name])
            )
            for name in self._fitting(need)
            if not self._given_up(name, need)
        }

    async def _submit(self, partition: Partition) -> None:
        files = JobFiles(self._master.folder, f"dasktrain-{secrets.token_hex(5)}")
        script = self._script(files, partition)
        job = await self._jobs.submit(files, script, self._queues.system, partition)
        self._services[job] = _Service()
        if job.unwanted is None:
            self._master.say(f"submitted {job}")
        elif not self._is_over:
            cause = f"{partition.name} refused the job {files.script}: {job.unwanted}"
            self._set_back(job, None, cause)

    def _give_back(self) -> None:
        now, awaited = time.monotonic(), ordering.share_out(self._needs, self._hosts()).awaited
        for job, service in self._services.items():
            if job in awaited or (service.node and service.node.slots):
                service.last_needed = now
            elif not job.is_leaving and now - service.last_needed > IDLE_SECONDS:
                self._give_back_one(job, "no trial needs it")

    def _make_way(self) -> None:
        """With `jobs` all taken, free a place for a step that none of them can serve."""
        leaving = [job for job, s in self._services.items() if s.node and s.node.is_draining]
        if len(self._jobs) >= self._queues.jobs and not leaving:
            needs, hosts = [need for need in self._needs if self._options(need)], self._hosts()
            if not any(job.is_leaving for job in self._jobs):
                leaving = list(filter(None, [ordering.to_give_up(needs, hosts)]))
        for job in leaving:
            if node := self._services[job].node:
                node.is_draining = True
            if not job.is_leaving and not (node and node.slots):
                self._give_back_one(job, "another step needs its place among queues.jobs")

    def _give_back_one(self, job: QueueJob, why: str) -> None:
        self._master.say(f"giving back {job}: {why}")
        self._cancel(job, why)
        if self._services[job].nodes:  # others may have been refused only for the place it held
            self._setbacks[job.queue, None].clear()

    def _cancel(self, job: QueueJob, why: str) -> None:
        if node := self._services[job].node:
            node.dismiss(why)
        self._jobs.cancel(job, why)

    # What goes wrong

    async def _judge(self, job: QueueJob) -> None:
        service = self._services[job]
        absent = time.monotonic() - max(job.state_since, service.last_present)
        if job.state == "ended":
            if not job.unwanted:
                await self._judge_end(job, service)
            self._jobs.forget(job, job.unwanted or job.words or "it has left the queue")
            del self._services[job]
        elif job.is_leaving:
            return
        elif job.state == "stuck":
            self._set_back(job, None, f"{job} cannot start: {job.words}; see {job.files.script}")
        elif service.node:
            self._judge_node(job, service, service.node)
        elif job.state == "running" and absent > _LOST_SECONDS:
            what = f"has run for {_LOST_SECONDS / 60:g} minutes without joining"
            self._set_back(job, None, await self._jobs.account(job, what))
        elif absent > _LATE_SECONDS and service.late_in != job.state:
            service.late_in = job.state
            if job.state == "running":
                self._master.say(await self._jobs.account(job, "runs, but has not joined"))
            else:
                self._master.say(f"{job} still waits: {await self._jobs.why_waiting(job)}")

    async def _judge_end(self, job: QueueJob, service: _Service) -> None:
        words = f": {job.words}" if job.words else ""
        needs = [need for need in self._needs if job.queue in self._fitting(need)]
        if not service.nodes:
            cause = await self._jobs.account(job, f"ended before it joined{words}")
            self._set_back(job, None, cause)
        elif needs and not any(node.has_begun_a_trial for node in service.nodes):
            cause = await self._jobs.account(job, f"ended before it began a trial{words}")
            self._set_back(job, needs[0].step, cause)
        else:
            self._master.say(f"{job} has ended{words}")
            for record in (each for need in needs for each in self._records(job.queue, need)):
                record.clear()

    def _let_down(self, job: QueueJob, node: JoinedNode) -> list[Need]:
        """The needs that a job of this partition should meet, and its node does not."""
        return [
            need
            for need in self._needs
            if job.queue in self._fitting(need)
            and not Host(node.offer, job, True, node.unfit).fits(need)
        ]

    def _judge_node(self, job: QueueJob, service: _Service, node: JoinedNode) -> None:
        let_down = self._let_down(job, node)
        for step in (need.step for need in let_down if need.step not in service.failed_steps):
            service.failed_steps.add(step)
            why = node.unfit.get(step) or self._missing_gpus(job, node) or f"it has {node.offer}"
            self._note_setback(job, step, f"{job}, on {node.offer.host}, cannot do the step: {why}")
        if let_down and not node.slots and not any(need.slots_on(node) for need in self._needs):
            self._cancel(job, "it failed")

    def _set_back(self, job: QueueJob, step: str | None, cause: str) -> None:
        self._note_setback(job, step, cause)
        self._cancel(job, "it failed")

    def _note_setback(self, job: QueueJob, step: str | None, cause: str) -> None:
        record = self._setbacks[job.queue, step]
        counted = record.add(cause, submitted=job.submitted, now=time.monotonic())
        (self._master.say if counted else self._master.log)(cause)
        if counted and record.given_up:
            self._master.say(f"no more jobs go to {job.queue}: {record.count} tries have failed")

    def _records(self, partition: str, need: Need) -> list[ordering.Setbacks]:
        return [self._setbacks[partition, step] for step in (None, need.step)]

    def _given_up(self, partition: str, need: Need) -> str:
        """Why no more jobs go to the partition; empty as long as they do."""
        return next((one.cause for one in self._records(partition, need) if one.given_up), "")


class AfterQueues(Provider):
    """For a master without `queues` whose run still has jobs. It cancels them."""

    def __init__(
        self, nodes: Membership, own: wire.Offer | None, master: RunAccess, fixed: bool
    ) -> None:
        super().__init__(nodes, own)
        self.is_fixed = fixed
        self._jobs = Jobs(master)

    async def run(self) -> None:
        await self._jobs.close()

    async def close(self) -> None:
        await self._jobs.close()


def _offer_of(partition: Partition) -> wire.Offer:
    """The node that a job of this partition will be."""
    return wire.Offer(partition.name, partition.cores, tuple(map(str, range(partition.gpus))))


def _holds(file: Path, script: str) -> bool:
    try:
        return file.read_bytes() == os.fsencode(script)
    except FileNotFoundError:
        return False
