"""The Dask cluster that a master works on, whether it has started it or is a guest there."""

from __future__ import annotations

import pickle
from abc import ABC, abstractmethod

from distributed import Client, wait

from dasktrain import __version__
from dasktrain.nodes.network import Network
from dasktrain.nodes.shipped import Shipped
from dasktrain.nodes.shipped.worker_plugin import NodePlugin, serve_slot
from dasktrain.protocol import wire


def pickled_plugin(name: str) -> bytes:
    """The worker plugin, as a scheduler holds it for its workers."""
    return pickle.dumps(Shipped(NodePlugin, name, __version__))


class Cluster(ABC):
    """Its methods are for the master's main thread. Dask's objects run in that of `network`."""

    network: Network
    client: Client
    plugin_name: str

    async def run_slot(
        self, step: str, worker: str, offer: wire.Offer, order: wire.SlotRequest
    ) -> str | None:
        """Submit a slot's future and wait for it to end. Returns its error as text, if any."""
        units = len(order.gpu_ids) * wire.GPU_UNITS // wire.per_gpu(order.gpus)
        # A worker of someone else's declares no resources, so it would never get such a task.
        resources = None if offer.is_shared else {"CPU": order.cpus, "GPU": units}

        async def submit_and_wait() -> str | None:
            future = self.client.submit(
                Shipped(serve_slot),
                self.plugin_name,
                pickle.dumps(order),
                # Dask estimates durations by the first word, which other work must not share.
                key=f"dasktrain_{step}-{order.slot}-{self.plugin_name}",
                workers=[worker],
                resources=resources,
            )
            try:
                with self.client.as_current():
                    await wait(future)  # never `gather`: that would connect to the node
                return repr(await future.exception()) if future.status == "error" else None
            finally:
                future.release()

        return await self.network.run(submit_and_wait())

    @abstractmethod
    async def watch(self) -> None:
        """Runs for as long as the master does. Raises `RunFailed` once the cluster is lost."""

    @abstractmethod
    def is_connected(self, worker: str) -> bool:
        """Whether the scheduler still has the worker that has joined with this address."""

    @abstractmethod
    async def drop(self, worker: str) -> None:
        """The master has given this worker's node up."""
