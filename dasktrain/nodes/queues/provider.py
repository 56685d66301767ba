"""Nodes from a batch queue: as many jobs as the steps can use, for as long as they need them."""

from __future__ import annotations

import asyncio
import math
import os
import secrets
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from dasktrain.core.slots import ResourceRequest
from dasktrain.errors import RunFailed
from dasktrain.nodes.membership import JoinedNode, Membership
from dasktrain.nodes.provider import Need, Provider, RunAccess
from dasktrain.nodes.queues import ordering
from dasktrain.nodes.queues.jobs import Jobs, QueueJob
from dasktrain.nodes.queues.ordering import FailureStreak, Host, PartitionOption
from dasktrain.nodes.queues.system import State, job_script
from dasktrain.protocol.node_messages import Offer
from dasktrain.spec.schema.node_traits import bytes_in
from dasktrain.spec.schema.queues import Partition, Queues

_TICK_SECONDS = 0.2
IDLE_SECONDS = 15.0
"""An idle job is cancelled after this long, which is enough to keep it between two steps."""
_LATE_SECONDS = 60.0
"""The user is told of a job that has waited this long, or has run this long without joining."""
_LOST_SECONDS = 1800.0
"""A job that runs this long without joining is cancelled: its set-up or its machine hangs."""


@dataclass
class _JobUsage:
    """A queue job's nodes, and when the job was last connected and last needed by a step."""

    node: JoinedNode | None = None
    nodes: set[JoinedNode] = field(default_factory=set)
    """Every node the job has joined as. A worker that loses its master rejoins under a new name."""
    failed_steps: set[str] = field(default_factory=set)
    """The steps that the job's node cannot run, although its partition's resources should do."""
    last_present: float = -math.inf
    last_needed: float = field(default_factory=time.monotonic)
    late_in: State | None = None
    """The job's state when the user was last told that the job is late."""


class QueueProvider(Provider):
    def __init__(
        self, nodes: Membership, own: Offer | None, master: RunAccess, queues: Queues
    ) -> None:
        super().__init__(nodes, own)
        self._master, self._initial_queues = master, queues
        self._partitions = queues.resolved()
        self._offers = {name: _offer_of(partition) for name, partition in self._partitions.items()}
        self._jobs = Jobs(master)
        self._usage: dict[QueueJob, _JobUsage] = {}
        self._failures: dict[tuple[str, str | None], FailureStreak] = defaultdict(FailureStreak)
        """Failures by partition and step, of jobs that were of no use to the step.

        Jobs that failed to start are counted under the step `None`.
        """
        self._wanted: dict[str, Need] = {}

    @property
    def _queues(self) -> Queues:
        """The current settings: `dasktrain set` can change `jobs` and `wait` in a live run."""
        return self._master.run.inputs.pipeline.queues or self._initial_queues

    def expected(self) -> list[Offer]:
        return super().expected() + list(self._offers.values())

    def _describe(self, request: ResourceRequest, offer: Offer) -> str:
        if offer not in self._offers.values():
            return super()._describe(request, offer)
        memory = offer.gpu_memory if self._partitions[offer.host].gpu_memory else {}
        return f"jobs with {replace(offer, gpu_memory=memory)}"

    def want(self, need: Need) -> str | None:
        self._wanted[need.step] = need
        self._match_nodes()  # `run` cannot do this while it waits for a queue command
        hosts = self._hosts()
        if need.slots == 0 or ordering.is_served(need, (h for h in hosts if h.is_present)):
            return None
        by_hand = sum(host.job is None and host.fits(need) for host in hosts)
        if need.request.nodes > self._queues.jobs + by_hand:
            return (
                f"a trial needs {need.request.nodes} nodes, and queues.jobs allows "
                f"{self._queues.jobs}; raise it, or start more nodes by hand"
            )
        if not (fitting := self._fitting_partitions(need)):
            return (
                f"no partition of queues has jobs with {need.request}; "
                "waiting for such a node to be started by hand"
            )
        causes = [self._why_given_up(name, need) for name in fitting]
        if all(causes) and not ordering.is_served(need, hosts):
            raise RunFailed("\n".join([f'no queue gives step "{need.step}" a node:', *causes]))
        return f"waiting for a job in {' or '.join(fitting)} to start"

    def release(self, step: str) -> None:
        self._wanted.pop(step, None)

    async def run(self) -> None:
        await self._take_over_jobs()
        while not self._is_over:
            if self._jobs.poll_is_due:
                await self._jobs.poll()
            self._match_nodes()
            self._dismiss_unwanted_nodes()
            for job in self._jobs:
                await self._check_job(job)
            self._give_back_idle_jobs()
            self._displace_job_for_unserved_step()
            if not await self._submit_one_if_needed():
                await asyncio.sleep(_TICK_SECONDS)

    async def close(self) -> None:
        await self._jobs.close()

    @property
    def _is_over(self) -> bool:
        return self._master.failure.done() or self._master.run.status != "running"

    @property
    def _needs(self) -> list[Need]:
        """The slots that each running step could use, in pipeline order. Empty between steps."""
        return [] if self._is_over else sorted(self._wanted.values(), key=lambda n: n.position)

    # Nodes and jobs

    def _fitting_partitions(self, need: Need) -> list[str]:
        return [name for name, offer in self._offers.items() if need.request.slots_on(offer)]

    def _hosts(self) -> list[Host[QueueJob]]:
        """The nodes that are present, and then the jobs that have yet to join, oldest first."""
        nodes = list(self._nodes)
        jobs = {usage.node: job for job, usage in self._usage.items()}
        hosts = [Host(n.offer, jobs.get(n), True, n.unfit) for n in nodes if not n.is_draining]
        if self._own and all(node.offer != self._own for node in nodes):
            hosts.append(Host(self._own, None, True))
        joined = {node.offer.job for node in nodes}
        awaited = (j for j in self._usage if not j.unwanted and j.record.name not in joined)
        return hosts + [Host(self._offers[job.queue], job, False) for job in awaited]

    def _match_nodes(self) -> None:
        nodes = {node.offer.job: node for node in self._nodes if node.offer.job}
        for job, usage in self._usage.items():
            node = None if job.unwanted else nodes.get(job.record.name)
            if usage.node and not node:
                self._jobs.expect_change()
            if node and not usage.nodes:
                self._failures[job.queue, None].clear()
                lack = self._missing_gpus(job, node)
                if lack and not self._unmet_needs(job, node):  # otherwise `_check_node` says so
                    self._master.say(f"{job} {lack}")
            if node:
                usage.nodes.add(node)
                usage.last_present = time.monotonic()
            if node and node.slots:
                usage.last_needed = time.monotonic()
            usage.node = node

    def _dismiss_unwanted_nodes(self) -> None:
        wanted = {job.record.name for job in self._jobs if not job.unwanted}
        for node in self._nodes:
            if node.offer.job and node.offer.job not in wanted:
                node.dismiss("its job has been given up")

    def _missing_gpus(self, job: QueueJob, node: JoinedNode) -> str | None:
        asked, told = self._partitions[job.queue].gpus, len(node.offer.gpu_ids)
        if told >= asked:
            return None
        return (
            f"asked for gpus: {asked} and was told of {told}; set queues.gpu_variable to the "
            "variable in which this site lists a job's GPUs"
        )

    # Submitting and cancelling

    async def _take_over_jobs(self) -> None:
        """Keep the jobs of an earlier master that match the settings, and cancel the others."""
        self._jobs.track_earlier_jobs()
        await self._jobs.poll()
        vacancies = self._queues.jobs
        for job in sorted(self._jobs, key=lambda job: job.state != "running"):
            self._usage[job] = _JobUsage()
            partition = self._partitions.get(job.queue)
            script = job.script.read_bytes() if job.script.exists() else None
            if job.is_leaving:
                self._jobs.cancel(job, "there was no master")
            elif not vacancies:
                self._jobs.cancel(job, "queues.jobs allows no more")
            elif partition and script == self._script(job.record.name, partition):
                vacancies -= 1
                self._master.log(f"taking over {job}")
            else:
                self._jobs.cancel(job, "it was submitted with other settings")

    def _script(self, name: str, partition: Partition) -> bytes:
        inputs, folder = self._master.run.inputs, self._master.folder
        project, grace = Path(inputs.stored.project), inputs.pipeline.grace
        queues = self._initial_queues.model_copy(update={"wait": self._queues.wait})
        return os.fsencode(job_script(queues, partition, folder, name, project, grace))

    async def _submit_one_if_needed(self) -> bool:
        """Submit one job if a step needs it, and return whether one was submitted.

        Jobs are submitted singly, because the steps' needs change while the submit command runs.
        """
        hosts, needs = self._hosts(), self._needs
        shortfall = ordering.allocate(needs, hosts, self._queues.jobs).missing
        queues = [job.queue for job in self._jobs if not job.unwanted]
        # A step that no host can serve goes first. Otherwise the earliest step would take all of
        # `queues.jobs`.
        for need in sorted(needs, key=lambda need: ordering.is_served(need, hosts)):
            vacancies, options = self._queues.jobs - len(self._jobs), self._options(need)
            for name in ordering.jobs_to_submit(options, queues, shortfall[need.step], vacancies):
                streaks = self._streaks(name, need)
                if not any(streak.is_backing_off(time.monotonic()) for streak in streaks):
                    await self._submit(self._partitions[name])
                    return True
        return False

    def _options(self, need: Need) -> dict[str, PartitionOption]:
        return {
            name: PartitionOption(
                self._partitions[name].share or 1, need.request.slots_on(self._offers[name])
            )
            for name in self._fitting_partitions(need)
            if not self._why_given_up(name, need)
        }

    async def _submit(self, partition: Partition) -> None:
        name = f"dasktrain-{secrets.token_hex(5)}"
        script = self._script(name, partition)
        job = await self._jobs.submit(name, script, self._initial_queues.system, partition)
        self._usage[job] = _JobUsage()
        if job.unwanted is None:
            self._master.say(f"submitted {job}")
        elif not self._is_over:
            cause = f"{partition.name} refused the job {job.script}: {job.unwanted}"
            self._fail_job(job, None, cause)

    def _give_back_idle_jobs(self) -> None:
        now = time.monotonic()
        awaited = ordering.allocate(self._needs, self._hosts(), self._queues.jobs).awaited
        for job, usage in self._usage.items():
            if job in awaited or (usage.node and usage.node.slots):
                usage.last_needed = now
            elif not job.is_leaving and now - usage.last_needed > IDLE_SECONDS:
                self._give_back_one(job, "no trial needs it")

    def _displace_job_for_unserved_step(self) -> None:
        """If `queues.jobs` is reached, drain and cancel a job for a step that no job can serve."""
        leaving = [job for job, use in self._usage.items() if use.node and use.node.is_draining]
        if len(self._jobs) >= self._queues.jobs and not leaving:
            needs, hosts = [need for need in self._needs if self._options(need)], self._hosts()
            if not any(job.is_leaving for job in self._jobs):
                leaving = list(filter(None, [ordering.job_to_displace(needs, hosts)]))
        for job in leaving:
            if node := self._usage[job].node:
                node.is_draining = True
            if not job.is_leaving and not (node and node.slots):
                self._give_back_one(job, "another step needs its place among queues.jobs")

    def _give_back_one(self, job: QueueJob, why: str) -> None:
        self._master.say(f"giving back {job}: {why}")
        self._cancel(job, why)
        # The queue may have refused other jobs only because this job filled a limit.
        if self._usage[job].nodes:
            self._failures[job.queue, None].clear()

    def _cancel(self, job: QueueJob, why: str) -> None:
        if node := self._usage[job].node:
            node.dismiss(why)
        self._jobs.cancel(job, why)

    # Jobs that end, fail or are late

    async def _check_job(self, job: QueueJob) -> None:
        usage = self._usage[job]
        absent = time.monotonic() - max(job.state_since, usage.last_present)
        if job.state == "ended":
            if not job.unwanted:
                await self._check_ended_job(job, usage)
            self._jobs.forget(job, job.unwanted or job.state_text or "it has left the queue")
            del self._usage[job]
        elif job.is_leaving:
            return
        elif job.state == "stuck":
            self._fail_job(job, None, f"{job} cannot start: {job.state_text}; see {job.script}")
        elif usage.node:
            self._check_node(job, usage, usage.node)
        elif job.state == "running" and absent > _LOST_SECONDS:
            what = f"has run for {_LOST_SECONDS / 60:g} minutes without joining"
            self._fail_job(job, None, await job.with_log(what))
        elif absent > _LATE_SECONDS and usage.late_in != job.state:
            usage.late_in = job.state
            if job.state == "running":
                self._master.say(await job.with_log("runs, but has not joined"))
            else:
                self._master.say(f"{job} still waits: {await self._jobs.why_waiting(job)}")

    async def _check_ended_job(self, job: QueueJob, usage: _JobUsage) -> None:
        state_text = f": {job.state_text}" if job.state_text else ""
        needs = [need for need in self._needs if job.queue in self._fitting_partitions(need)]
        if not usage.nodes:
            cause = await job.with_log(f"ended before it joined{state_text}")
            self._fail_job(job, None, cause)
        elif needs and not any(node.has_begun_a_trial for node in usage.nodes):
            cause = await job.with_log(f"ended before it began a trial{state_text}")
            self._fail_job(job, needs[0].step, cause)
        else:
            self._master.say(f"{job} has ended{state_text}")
            for streak in (each for need in needs for each in self._streaks(job.queue, need)):
                streak.clear()

    def _unmet_needs(self, job: QueueJob, node: JoinedNode) -> list[Need]:
        """The steps' needs that the job's partition should meet, but its actual node does not."""
        return [
            need
            for need in self._needs
            if job.queue in self._fitting_partitions(need)
            and not Host(node.offer, job, True, node.unfit).fits(need)
        ]

    def _check_node(self, job: QueueJob, usage: _JobUsage, node: JoinedNode) -> None:
        unmet = self._unmet_needs(job, node)
        for step in (need.step for need in unmet if need.step not in usage.failed_steps):
            usage.failed_steps.add(step)
            offered = f"it has {self._wanted[step].request.describe(node.offer)}"
            why = node.unfit.get(step) or self._missing_gpus(job, node) or offered
            self._count_failure(
                job, step, f"{job}, on {node.offer.host}, cannot do the step: {why}"
            )
        if unmet and not node.slots and not any(need.slots_on(node) for need in self._needs):
            self._cancel(job, "it failed")

    def _fail_job(self, job: QueueJob, step: str | None, cause: str) -> None:
        self._count_failure(job, step, cause)
        self._cancel(job, "it failed")

    def _count_failure(self, job: QueueJob, step: str | None, cause: str) -> None:
        streak = self._failures[job.queue, step]
        counted = streak.add(cause, submitted=job.submitted, now=time.monotonic())
        (self._master.say if counted else self._master.log)(cause)
        if counted and streak.given_up:
            self._master.say(f"no more jobs go to {job.queue}: {streak.count} tries have failed")

    def _streaks(self, partition: str, need: Need) -> list[FailureStreak]:
        return [self._failures[partition, step] for step in (None, need.step)]

    def _why_given_up(self, partition: str, need: Need) -> str:
        """Why no more jobs are submitted to the partition for this need, or "" while they are."""
        return next((one.cause for one in self._streaks(partition, need) if one.given_up), "")


def _offer_of(partition: Partition) -> Offer:
    """What a job of this partition is expected to offer as a node.

    GPUs of unstated memory count as large enough, until the partition's jobs have shown otherwise.
    """
    gpu_ids, labels = tuple(map(str, range(partition.gpus))), tuple(partition.labels)
    memory = dict.fromkeys(gpu_ids, bytes_in(partition.gpu_memory) or sys.maxsize)
    return Offer(partition.name, partition.cores, gpu_ids, gpu_memory=memory, labels=labels)
