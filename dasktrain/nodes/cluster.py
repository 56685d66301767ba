"""The Dask cluster that a master uses, whether it is the master's own or an external one."""

from __future__ import annotations

import pickle
from abc import ABC, abstractmethod

from distributed import Client, wait

from dasktrain import __version__
from dasktrain.nodes.network import Network
from dasktrain.nodes.shipped import Shipped
from dasktrain.nodes.shipped.worker_plugin import NodePlugin, serve_slot
from dasktrain.protocol.node_messages import GPU_UNITS, Offer, per_gpu
from dasktrain.protocol.slot_messages import SlotRequest


def pickled_plugin(name: str) -> bytes:
    """The pickled worker plugin, which a scheduler sends to each of its workers."""
    return pickle.dumps(Shipped(NodePlugin, name, __version__))


class Cluster(ABC):
    """A Dask cluster, as the master's main thread uses it.

    The Dask client and any scheduler run in the thread of `network`.
    """

    network: Network
    client: Client
    plugin_name: str

    async def run_slot(
        self, step: str, worker: str, offer: Offer, request: SlotRequest
    ) -> str | None:
        """Submit a slot's future and wait for it to end. Returns its error as text, if any."""
        units = len(request.gpu_ids) * GPU_UNITS // per_gpu(request.gpus)
        # An external worker declares no Dask resources, so it would never get a task with any.
        resources = None if offer.is_shared else {"CPU": request.cpus, "GPU": units}

        async def submit_and_wait() -> str | None:
            future = self.client.submit(
                Shipped(serve_slot),
                self.plugin_name,
                pickle.dumps(request),
                # Dask estimates durations by key prefix, so other tasks must not share ours.
                key=f"dasktrain_{step}-{request.slot}-{self.plugin_name}",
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
        """Watch the cluster while the master runs, and raise `RunFailed` if it is lost."""

    @abstractmethod
    def is_connected(self, worker: str) -> bool:
        """Whether the Dask worker at this address is still connected to the scheduler."""

    @abstractmethod
    async def drop(self, worker: str) -> None:
        """Disconnect a worker whose node the master has removed from the run."""
