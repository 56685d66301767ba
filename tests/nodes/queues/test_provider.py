"""The master's dealings with a queue that is slow, refuses or fails, on a clock that tests move."""

import asyncio
import contextlib
import time
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from dasktrain.core.slots import ResourceRequest
from dasktrain.core.state import events
from dasktrain.errors import RunFailed
from dasktrain.nodes.membership import Membership
from dasktrain.nodes.provider import Need
from dasktrain.nodes.queues import jobs, provider, slurm
from dasktrain.nodes.queues.system import ListedJob, QueueError
from dasktrain.protocol.node_messages import Hello, Offer
from dasktrain.spec.schema.queues import Queues
from dasktrain.store.layout import RunFolder


class World:
    """A queue, a clock and a recorder in memory. Each tick of the provider takes a second."""

    def __init__(self, folder, monkeypatch):
        self.now, self.demand, self.room = 0.0, 1, 100
        self.queue, self.said, self.more_needs = {}, [], []
        self.while_polling = self.cancel_error = self.provider = None
        self.folder = RunFolder(folder)
        self.folder.logs.mkdir()
        self.say = self.said.append
        self.run = SimpleNamespace(
            jobs={},
            status="running",
            inputs=SimpleNamespace(
                stored=SimpleNamespace(project=str(folder)),
                pipeline=SimpleNamespace(grace=5, secrets=()),
            ),
        )
        clock = SimpleNamespace(monotonic=lambda: self.now, time=time.time)
        for module in (jobs, provider):
            monkeypatch.setattr(module, "time", clock)
        self._stamp(monkeypatch, jobs, "QueueJob", "submitted", "state_since")
        self._stamp(monkeypatch, provider, "_JobUsage", "last_needed")
        monkeypatch.setattr(provider, "asyncio", SimpleNamespace(sleep=self._tick))
        monkeypatch.setattr(jobs.Jobs, "_call", self._call)
        for name in ("submit", "poll", "cancel"):
            monkeypatch.setattr(slurm.SYSTEM, name, getattr(self, f"_{name}"), raising=False)

    def _stamp(self, monkeypatch, module, name, *fields):
        """The defaults of these fields are bound to the real clock."""
        kind = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a: kind(*a, **dict.fromkeys(fields, self.now)))

    async def _call(self, work, *arguments):
        return work(*arguments)

    def _submit(self, script, log, partition, secrets):
        if len(self.queue) >= self.room:
            raise QueueError("QOSMaxSubmitJobPerUserLimit")
        self.queue[script.stem] = "waiting"
        return script.stem

    def _poll(self, names):
        if self.while_polling:
            happen, self.while_polling = self.while_polling, None
            happen()
        return {name: ListedJob(name, state, state) for name, state in self.queue.items()}

    def _cancel(self, job_ids):
        if self.cancel_error:
            raise QueueError(self.cancel_error)
        for name in job_ids:
            del self.queue[name]

    def log(self, text):
        pass

    def record(self, event):
        if isinstance(event, events.JobSubmitted):
            self.run.jobs[event.name] = event
        else:
            del self.run.jobs[event.name]

    def after_sync(self, work, *arguments):
        done = Future()
        done.set_result(work(*arguments))
        return done

    async def _tick(self, _):
        self.now += 1
        for need in (Need("search", 0, ResourceRequest(1, 0), self.demand), *self.more_needs):
            self.provider.want(need)
        next(self._story)

    def master(self, story, partition="cpu", **keys):
        """Runs a provider for as long as `story`, a generator that yields once for each tick."""

        def to_the_end():
            yield from story
            raise asyncio.CancelledError  # as after kill -9, nothing is cancelled

        async def serve():
            self.failure, self.nodes = asyncio.Future(), Membership(30, self.log)
            queues = Queues(system="slurm", **{"partitions": [{"name": partition}]} | keys)
            self.run.inputs.pipeline.queues = queues
            self.provider = provider.QueueProvider(self.nodes, None, self, queues)
            with contextlib.suppress(asyncio.CancelledError):
                await self.provider.run()

        self._story = to_the_end()
        asyncio.run(serve())

    def join(self, name):
        self.queue[name] = "running"
        self.nodes.hello(Hello(name, Offer("host", 1, (), name), name))
        (node,) = (node for node in self.nodes if node.name == name)
        node.slots.append("a slot")
        return node

    def saying(self, text):
        return [line for line in self.said if text in line]


@pytest.fixture
def world(tmp_path, monkeypatch):
    return World(tmp_path, monkeypatch)


def test_a_job_that_joins_while_the_queue_is_slow_to_answer_is_kept(world):
    def story():
        yield from range(3)
        (name,) = world.queue

        def slowly():
            world.join(name)
            world.now += 40

        world.while_polling = slowly
        yield from range(60)
        assert world.queue == {name: "running"}

    world.master(story())
    assert not world.saying("giving back")


def test_jobs_go_only_to_partitions_that_may_have_the_labels_and_the_gpu_memory(world):
    partitions = [
        {"name": "small", "gpus": 1, "gpu_memory": "16GB", "labels": ["ssd"]},
        {"name": "unlabelled", "gpus": 1, "gpu_memory": "80GB"},
        {"name": "unstated", "gpus": 1, "labels": ["ssd"]},
    ]
    world.demand = 0
    world.more_needs = [Need("big", 1, ResourceRequest(1, 1, 1, 40 * 10**9, ("ssd",)), 3)]

    def story():
        yield from range(3)
        assert [job.queue for job in world.run.jobs.values()] == ["unstated"] * 3
        lack = world.provider.lack(ResourceRequest(1, 1, labels=("sdd",)))
        assert "small: jobs with 1 core, GPUs 0 of 16GB, labels ssd" in lack
        assert "unstated: jobs with 1 core, GPUs 0, labels ssd" in lack
        name = next(iter(world.queue))
        offer = Offer("host", 1, ("0",), name, gpu_memory={"0": 24 * 10**9}, labels=("ssd",))
        world.nodes.hello(Hello(name, offer, name))
        yield from range(20)
        assert world.saying("cannot do the step: it has 1 core, GPUs 0 of 24GB")
        assert name not in world.queue

    world.master(story(), partitions=partitions, jobs=3)


def test_a_node_of_a_partition_that_is_no_longer_listed_is_sent_away(world):
    world.master(range(3))
    (old,) = world.queue
    nodes = []
    world.while_polling = lambda: nodes.append(world.join(old))
    world.master(range(10), partition="other")
    assert nodes[0].leave
    assert [job.queue for job in world.run.jobs.values()] == ["other"]
    assert old not in world.queue


def test_a_master_takes_over_no_more_jobs_than_it_may_have_and_prefers_those_that_run(world):
    world.demand = 4
    world.master(range(3), jobs=4)
    first, _, _, last = world.queue
    world.queue[last] = "running"
    world.master(range(10), jobs=2)
    assert list(world.queue) == [first, last]


def test_a_limit_on_submitted_jobs_does_not_close_a_partition_for_later_steps(world):
    def story():
        yield from range(3)
        node = world.join(*world.queue)
        yield from range(2000)
        assert world.saying("no more jobs go to cpu")
        world.demand = 0
        node.slots.clear()
        yield from range(30)
        assert not world.queue
        world.demand = 1
        yield from range(10)
        assert len(world.queue) == 1

    world.demand, world.room = 2, 1
    world.master(story(), jobs=2)


def test_jobs_that_die_before_their_first_trial_are_given_up(world):
    def story():
        for _ in range(200):
            for name in list(world.queue):
                world.join(name)
                yield
                world.nodes.remove(name, "was lost")
                del world.queue[name]
            yield

    with pytest.raises(RunFailed, match="ended before it began a trial"):
        world.master(story())
    assert len(world.saying("submitted")) == 3


def test_a_step_that_needs_other_jobs_gets_the_place_of_one_once_its_trial_has_ended(world):
    def queues():
        return sorted(world.run.jobs[name].queue for name in world.queue)

    def story():
        yield from range(3)
        first, second = (world.join(name) for name in list(world.queue))
        world.more_needs = [Need("large", 1, ResourceRequest(4, 0), 3)]
        yield from range(30)
        assert (queues(), first.is_draining, second.is_draining) == (["small"] * 2, False, True)
        second.slots.clear()
        yield from range(100)
        assert (queues(), first.is_draining) == (["large", "small"], False)

    world.demand = 9
    partitions = [{"name": "small", "share": 0.9}, {"name": "large", "cpus": 4, "share": 0.1}]
    world.master(story(), jobs=2, partitions=partitions)
    assert len(world.saying("giving back")) == 1


def test_a_job_that_waited_long_is_reported_again_if_it_runs_and_does_not_join(world):
    def story():
        yield from range(100)
        world.queue = dict.fromkeys(world.queue, "running")
        yield from range(200)

    world.master(story())
    assert len(world.saying("still waits")) == len(world.saying("runs, but has not joined")) == 1


def test_a_job_that_cannot_be_cancelled_is_reported_once(world):
    def story():
        yield from range(3)
        world.queue = dict.fromkeys(world.queue, "stuck")
        yield from range(300)

    world.cancel_error = "Access/permission denied"
    world.master(story())
    assert len(world.saying("Access/permission denied")) == 1


@pytest.mark.parametrize("order", [1, -1])
def test_a_job_that_another_cluster_of_a_federation_runs_has_not_ended(order, monkeypatch):
    def squeue(command):
        lines = ["mine|7|REVOKED|None", *(["mine|7|RUNNING|None"] * ("--sibling" in command))]
        return "\n".join(lines[::order])

    monkeypatch.setattr(slurm.SYSTEM, "call", squeue)
    assert slurm.SYSTEM.poll(["mine"])["mine"].state == "running"
