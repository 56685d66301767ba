"""Nodes from a batch queue: as many jobs as the step can use, for as long as it can use them."""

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
from dasktrain.nodes.provider import Provider, RunAccess, needs
from dasktrain.nodes.queues import ordering
from dasktrain.nodes.queues.jobs import Jobs, QueueJob
from dasktrain.nodes.queues.script import JobFiles, job_script
from dasktrain.nodes.queues.system import State, system_named
from dasktrain.protocol import wire
from dasktrain.spec.plan import StepPlan
from dasktrain.spec.queues import Partition, Queues

_TICK_SECONDS = 0.2
IDLE_SECONDS = 15.0
"""Long enough for a job to be kept from one step to the next."""
_LATE_SECONDS = 60.0
_LOST_SECONDS = 1800.0
"""A job that runs this long without being a node hangs in its set-up, or its machine does."""


@dataclass(frozen=True)
class _Need:
    plan: StepPlan
    gpus: float
    demand: float

    def slots(self, offer: wire.Offer) -> int:
        return offer.slots(self.plan.step.resources.cpus, self.gpus)

    def slots_on(self, node: JoinedNode) -> int:
        return 0 if self.plan.name in node.unfit else self.slots(node.offer)


@dataclass
class _Service:
    """What a job has done for the run."""

    node: JoinedNode | None = None
    slots: set[str] = field(default_factory=set)
    """Every slot that its node has had."""
    has_joined: bool = False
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
        self._shapes = {name: _shape(partition) for name, partition in self._partitions.items()}
        self._jobs = Jobs(master)
        self._services: dict[QueueJob, _Service] = {}
        self._setbacks: dict[tuple[str, str | None], ordering.Setbacks] = defaultdict(
            ordering.Setbacks
        )
        """By partition and step, for jobs of no use to it; with no step, for failures to start."""
        self._wanted: _Need | None = None

    def offers(self) -> list[wire.Offer]:
        return super().offers() + list(self._shapes.values())

    def want(self, plan: StepPlan, gpus: float | None, demand: int | None) -> str | None:
        assert gpus is not None  # there is always a partition to go by
        need = self._wanted = _Need(plan, gpus, math.inf if demand is None else demand)
        self._match_nodes()  # `run` sees nothing for as long as the queue takes to answer
        if demand == 0 or self._present_slots(need):
            return None
        fitting = [name for name, shape in self._shapes.items() if need.slots(shape)]
        if not fitting:
            return (
                f"{plan.name}: no partition of queues has jobs with {needs(plan, gpus)}; "
                "waiting for such a node to be started by hand"
            )
        causes = [self._given_up(name, need) for name in fitting]
        if all(causes) and not any(self._awaited(need).values()):
            raise RunFailed("\n".join([f'no queue gives step "{plan.name}" a node:', *causes]))
        return f"{plan.name}: waiting for a job in {' or '.join(fitting)} to start"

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
            if not await self._order_one():
                await asyncio.sleep(_TICK_SECONDS)

    async def close(self) -> None:
        await self._jobs.close()

    @property
    def _is_over(self) -> bool:
        return self._master.failure.done() or self._master.run.status != "running"

    @property
    def _need(self) -> _Need | None:
        """There is none between steps, as while one is exported."""
        wanted = self._wanted
        if wanted is None or self._is_over or self._master.run.is_finished(wanted.plan.name):
            return None
        return wanted

    # What there is

    def _present_slots(self, need: _Need) -> int:
        nodes = list(self._nodes)
        is_coming = self._own and all(node.offer != self._own for node in nodes)
        own = need.slots(self._own) if self._own and is_coming else 0
        return own + sum(map(need.slots_on, nodes))

    def _awaited(self, need: _Need) -> dict[QueueJob, int]:
        """The jobs that are to become nodes, oldest first, with the slots that each will bring."""
        joined = {node.offer.job for node in self._nodes}
        return {
            job: need.slots(self._shapes[job.queue])
            for job in self._services
            if not job.unwanted and job.record.name not in joined
        }

    def _match_nodes(self) -> None:
        nodes = {node.offer.job: node for node in self._nodes if node.offer.job}
        for job, service in self._services.items():
            node = None if job.unwanted else nodes.get(job.record.name)
            if service.node and not node:
                self._jobs.stir()
            if node and not service.has_joined:
                self._setbacks[job.queue, None].clear()
                self._notice_missing_gpus(job, node)
            if node:
                service.has_joined, service.last_present = True, time.monotonic()
            if node and node.slots:
                service.slots |= node.slots
                service.last_needed = time.monotonic()
            service.node = node

    def _dismiss_strays(self) -> None:
        wanted = {job.record.name for job in self._jobs if not job.unwanted}
        for node in self._nodes:
            if node.offer.job and node.offer.job not in wanted:
                node.dismiss("its job has been given up")

    def _notice_missing_gpus(self, job: QueueJob, node: JoinedNode) -> None:
        need, lack = self._need, self._missing_gpus(job, node)
        if lack and (not need or need.slots_on(node)):  # else it has failed
            self._master.say(f"{job} {lack}")

    def _missing_gpus(self, job: QueueJob, node: JoinedNode) -> str | None:
        asked, told = self._partitions[job.queue].gpus, len(node.offer.gpu_ids)
        if told >= asked:
            return None
        return (
            f"asked for gpus: {asked} and was told of {told}; set queues.gpu_variable to the "
            "variable in which this site lists a job's cards"
        )

    def _began_a_trial(self, service: _Service) -> bool:
        return any(
            attempt.slot in service.slots
            for step in self._master.run.steps.values()
            for trial in step.trials.values()
            for attempt in trial.attempts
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
        """One at a time, since the step moves on while the queue answers."""
        if (need := self._need) is None:
            return False
        choices = {
            name: ordering.PartitionOption(partition.share or 1, need.slots(self._shapes[name]))
            for name, partition in self._partitions.items()
            if not self._given_up(name, need)
        }
        order = ordering.to_order(
            choices,
            [job.queue for job in self._jobs if not job.unwanted],
            need.demand - self._present_slots(need) - sum(self._awaited(need).values()),
            self._queues.jobs - len(self._jobs),
        )
        for name in order:
            if not any(record.pauses(time.monotonic()) for record in self._records(name, need)):
                await self._submit(self._partitions[name])
                return True
        return False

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
        now, need = time.monotonic(), self._need
        awaited = []
        if need:
            awaited = ordering.needed(self._awaited(need), need.demand - self._present_slots(need))
        for job, service in self._services.items():
            if job in awaited or (service.node and service.node.slots):
                service.last_needed = now
            elif not job.is_leaving and now - service.last_needed > IDLE_SECONDS:
                self._master.say(f"giving back {job}: no trial needs it")
                self._cancel(job, "no trial needs it")
                if service.has_joined:  # others may have been refused only for the place it held
                    self._setbacks[job.queue, None].clear()

    def _cancel(self, job: QueueJob, why: str) -> None:
        if node := self._services[job].node:
            node.dismiss(why)
        self._jobs.cancel(job, why)

    # What goes wrong

    async def _judge(self, job: QueueJob) -> None:
        service, need = self._services[job], self._need
        absent = time.monotonic() - max(job.state_since, service.last_present)
        if job.state == "ended":
            if not job.unwanted:
                await self._judge_end(job, service, need)
            self._jobs.forget(job, job.unwanted or job.words or "it has left the queue")
            del self._services[job]
        elif job.is_leaving:
            return
        elif job.state == "stuck":
            self._set_back(job, None, f"{job} cannot start: {job.words}; see {job.files.script}")
        elif service.node:
            if need and not service.node.slots:
                self._judge_node(job, service.node, need)
        elif job.state == "running" and absent > _LOST_SECONDS:
            what = f"has run for {_LOST_SECONDS / 60:g} minutes without joining"
            self._set_back(job, None, await self._jobs.account(job, what))
        elif absent > _LATE_SECONDS and service.late_in != job.state:
            service.late_in = job.state
            if job.state == "running":
                self._master.say(await self._jobs.account(job, "runs, but has not joined"))
            else:
                self._master.say(f"{job} still waits: {await self._jobs.why_waiting(job)}")

    async def _judge_end(self, job: QueueJob, service: _Service, need: _Need | None) -> None:
        words = f": {job.words}" if job.words else ""
        if not service.has_joined:
            cause = await self._jobs.account(job, f"ended before it joined{words}")
            self._set_back(job, None, cause)
        elif need and not self._began_a_trial(service):
            cause = await self._jobs.account(job, f"ended before it began a trial{words}")
            self._set_back(job, need.plan.name, cause)
        else:
            self._master.say(f"{job} has ended{words}")
            for record in self._records(job.queue, need) if need else ():
                record.clear()

    def _judge_node(self, job: QueueJob, node: JoinedNode, need: _Need) -> None:
        if need.slots(self._shapes[job.queue]) and not need.slots_on(node):
            step = need.plan.name
            why = node.unfit.get(step) or self._missing_gpus(job, node) or f"it has {node.offer}"
            self._set_back(job, step, f"{job}, on {node.offer.host}, cannot do the step: {why}")

    def _set_back(self, job: QueueJob, step: str | None, cause: str) -> None:
        record = self._setbacks[job.queue, step]
        counted = record.add(cause, submitted=job.submitted, now=time.monotonic())
        (self._master.say if counted else self._master.log)(cause)
        if counted and record.given_up:
            self._master.say(f"no more jobs go to {job.queue}: {record.count} tries have failed")
        self._cancel(job, "it failed")

    def _records(self, partition: str, need: _Need) -> list[ordering.Setbacks]:
        return [self._setbacks[partition, step] for step in (None, need.plan.name)]

    def _given_up(self, partition: str, need: _Need) -> str:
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


def _shape(partition: Partition) -> wire.Offer:
    """The node that a job of this partition will be."""
    return wire.Offer(partition.name, partition.cores, tuple(map(str, range(partition.gpus))))


def _holds(file: Path, script: str) -> bool:
    try:
        return file.read_bytes() == os.fsencode(script)
    except FileNotFoundError:
        return False
