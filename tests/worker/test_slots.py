"""A node's slots, with stand-ins for runners and the master so that a race can be staged."""

import asyncio

from dasktrain.protocol.slot_messages import Begin, Preload, SlotRequest
from dasktrain.worker import devices
from dasktrain.worker.downloads import Downloads, NodeProject
from dasktrain.worker.scratch import Scratch
from dasktrain.worker.slots import Slots


class SlowToClose:
    is_alive = True

    def __init__(self, stage, setup):
        self._stage, self._setup, self.usage = stage, setup, self

    async def probed(self, request, project, link):
        pass

    async def ask(self, probe):
        self._stage.gpus_of[probe.descs[0]["slot"]] = self._setup.devices

    async def close(self, grace=0):
        self._stage.is_closing.set()
        await self._stage.may_close.wait()


class Stage:
    """The node's runners and its link. No claim gets a trial, and slot `late` waits to hear so."""

    def __init__(self):
        self.gpus_of = {}
        self.has_claimed, self.is_closing, self.may_close = (asyncio.Event() for _ in range(3))

    async def start(self, setup, *, preload):
        return SlowToClose(self, setup)

    async def call(self, claim):
        if isinstance(claim, Begin):
            return True
        if claim.slot == "late":
            self.has_claimed.set()
            await self.is_closing.wait()
        return None


def request(slot, gpu_ids=()):
    return SlotRequest(slot, 1, len(gpu_ids), gpu_ids, False, Preload.NOTHING, ({"slot": slot},))


def test_a_slot_with_a_gpu_never_gets_the_idle_runner_of_a_slot_without(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "LOCKS", tmp_path)
    monkeypatch.setattr(
        Downloads, "project", lambda _: asyncio.sleep(0, NodeProject("code", None, None, None))
    )

    async def race(stage):
        plugin = Slots(stage, Scratch(tmp_path), stage, print, lambda has_gpus: False)
        late = asyncio.create_task(plugin.serve(request("late")))
        await stage.has_claimed.wait()
        await plugin.serve(request("early"))
        gpu = asyncio.create_task(plugin.serve(request("gpu", ("0",))))
        await late  # its runner goes idle while `gpu` waits for that of `early` to close
        stage.may_close.set()
        await gpu

    asyncio.run(race(stage := Stage()))
    assert stage.gpus_of == {"late": (), "early": (), "gpu": ("0",)}
