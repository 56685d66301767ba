"""Slots of several runs on the threads of one real Dask worker, in this process."""

import asyncio
import random

import pytest
from distributed import Client, Scheduler, Worker, get_worker

from dasktrain.protocol.slot_messages import Preload, SlotRequest
from dasktrain.worker import dask_threads
from dasktrain.worker.dask_threads import DaskThreads, task_keys


async def slot_task(run, slot):
    lab = get_worker().lab
    await lab.of(run).hold(slot, lambda: lab.work(slot))


async def foreign_task(name):
    await get_worker().lab.work(name)


class Lab:
    """Each slot or foreign task that has begun is in `running`, until its gate opens."""

    def __init__(self, client, worker):
        self.client, self.state, worker.lab = client, worker.state, self
        self.running, self.gates, self._runs = set(), {}, {}

    def of(self, run):
        return self._runs.setdefault(run, DaskThreads(self.state, f"run_{run}"))

    async def work(self, name):
        self.running.add(name)
        await self.gates.setdefault(name, asyncio.Event()).wait()
        self.running.remove(name)

    def end(self, *names):
        for name in names:
            self.gates.setdefault(name, asyncio.Event()).set()

    def tasks(self, run, slot, cpus, gpus=0):
        """A function for each of a slot's tasks, which submits it."""
        request = SlotRequest(slot, cpus, gpus, ("0",) * gpus, False, Preload.NOTHING, ())
        return [
            lambda key=key: self.client.submit(slot_task, run, slot, key=key, priority=gpus)
            for key in task_keys("fit", request, f"run_{run}")
        ]

    def open(self, *slot, **gpus):
        """Submit a slot. The returned task releases it once one of its Dask tasks has ended."""
        return self.release_at_the_end([submit() for submit in self.tasks(*slot, **gpus)])

    def release_at_the_end(self, futures):
        async def release():
            try:
                await until(lambda: any(future.done() for future in futures))
            finally:
                for future in futures:
                    future.release()

        return asyncio.create_task(release())

    def foreign(self, name):
        return self.client.submit(foreign_task, name)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.fixture
def on_four_threads(tmp_path):
    async def play(story):
        local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
        async with (
            Scheduler(port=0, **local) as scheduler,
            Worker(scheduler.address, nthreads=4, memory_limit=0, local_directory=tmp_path, **local) as worker,
            Client(scheduler.address, asynchronous=True, set_as_default=False) as client,
        ):  # fmt: skip
            await story(Lab(client, worker))

    return lambda story: asyncio.run(play(story))


def test_a_slot_waits_for_all_its_threads_and_keeps_them_from_other_tasks(on_four_threads):
    async def story(lab):
        futures = [lab.foreign("first")]
        await until(lambda: lab.running)
        lab.open("a", "slot", 4)
        await until(lambda: len(lab.state.executing) == 4 and lab.state.ready)
        assert lab.running == {"first"}
        lab.end("first")
        await until(lambda: lab.running == {"slot"})
        futures.append(lab.foreign("second"))
        await until(lab.of("a").others_wait)
        assert lab.running == {"slot"}
        lab.end("slot")
        await until(lambda: lab.running == {"second"})

    on_four_threads(story)


def test_of_two_slots_that_each_hold_half_of_their_threads_one_withdraws(on_four_threads):
    async def story(lab):
        a, b = lab.tasks("a", "a", 4), lab.tasks("b", "b", 4)
        of_a = [submit() for submit in a[:2]]
        await until(lambda: len(lab.state.executing) == 2)
        of_b = [submit() for submit in b[:2]]
        await until(lambda: len(lab.state.executing) == 4)
        lab.release_at_the_end(of_a + [submit() for submit in a[2:]])
        await lab.release_at_the_end(of_b + [submit() for submit in b[2:]])
        await until(lambda: lab.running == {"a"})

    on_four_threads(story)


@pytest.mark.parametrize("why", ["cancelled", "closed", "out of patience"])
def test_a_slot_that_lacks_threads_gives_its_own_back(on_four_threads, monkeypatch, why):
    async def story(lab):
        futures = [lab.foreign("long")]
        await until(lambda: lab.running)
        slot = lab.open("a", "slot", 4)
        await until(lambda: len(lab.state.executing) == 4)
        futures.append(lab.foreign("short"))
        if why == "cancelled":
            slot.cancel()
        elif why == "closed":
            lab.of("a").is_closed = True
        else:
            monkeypatch.setattr(dask_threads, "_PATIENCE_SECONDS", 0)
        await until(lambda: lab.running == {"long", "short"} and len(lab.state.executing) == 2)

    on_four_threads(story)


def test_a_gpu_slot_yields_only_to_what_cannot_fit_beside_it(on_four_threads):
    async def story(lab):
        lab.open("a", "gpu", 2, gpus=1)
        lab.open("a", "cpu", 2)
        await until(lambda: lab.running == {"gpu", "cpu"})
        lab.open("b", "small", 2)
        await until(lab.of("a").others_wait)
        assert not lab.of("a").others_wait(has_gpus=True)
        assert not lab.of("b").others_wait()
        lab.open("b", "large", 3)
        await until(lambda: lab.of("a").others_wait(has_gpus=True))

    on_four_threads(story)


def test_a_gpu_slot_gets_the_idle_threads_of_a_slot_that_waits_for_more(on_four_threads):
    async def story(lab):
        futures = [lab.foreign("one"), lab.foreign("two")]
        await until(lambda: len(lab.running) == len(futures))
        lab.open("a", "cpu", 3)
        await until(lambda: len(lab.state.executing) == 4)
        lab.open("b", "gpu", 1, gpus=1)
        await until(lambda: "gpu" in lab.running)

    on_four_threads(story)


@pytest.mark.parametrize("seed", range(3))
def test_random_slots_all_run_and_never_on_more_cores_than_there_are(on_four_threads, seed):
    async def story(lab):
        draw, cores, done = random.Random(seed), {}, set()

        async def work(slot):
            lab.running.add(slot)
            peaks.append(sum(cores[each] for each in lab.running))
            await asyncio.sleep(draw.random() / 20)
            lab.running.remove(slot)
            done.add(slot)

        async def run(name):
            for number in range(4):
                cpus, gpus, tries = draw.randint(1, 4), draw.randint(0, 1), []
                while not done.intersection(tries):
                    tries.append(slot := f"{name}{number}x{len(tries)}")
                    cores[slot], futures = cpus, []
                    for submit in lab.tasks(name, slot, cpus, gpus):  # interleaved with other runs'
                        futures.append(submit())
                        await asyncio.sleep(draw.random() / 100)
                    await lab.release_at_the_end(futures)

        lab.work, peaks = work, []
        await asyncio.gather(*map(run, "abcd"))
        assert (len(done), max(peaks) <= 4) == (16, True)

    on_four_threads(story)
