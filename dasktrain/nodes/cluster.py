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
from dasktrain.worker.dask_threads import task_keys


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
        """Submit a slot's futures and wait for its end. Returns its error as text, if any.

        On an external cluster a slot has a future for each of its cores (`worker/dask_threads.py`).
        """
        units = len(request.gpu_ids) * GPU_UNITS // per_gpu(request.gpus)
        # An external worker declares no Dask resources, so it would never get a task with any.
        resources = None if offer.is_shared else {"CPU": request.cpus, "GPU": units}
        # A slot's GPUs stand idle until it has its threads, so it goes ahead of other tasks.
        priority = int(offer.is_shared and bool(request.gpu_ids))
        keys = task_keys(step, request, self.plugin_name)

        async def submit_and_wait() -> str | None:
            futures = [
                self.client.submit(
                    Shipped(serve_slot),
                    self.plugin_name,
                    pickle.dumps(request),
                    key=key,
                    workers=[worker],
                    resources=resources,
                    priority=priority,
                )
                for key in (keys if offer.is_shared else keys[:1])
            ]
            try:
                with self.client.as_current():  # never `gather`: that would connect to the node
                    future = (await wait(futures, return_when="FIRST_COMPLETED")).done.pop()
                return repr(await future.exception()) if future.status == "error" else None
            finally:
                for future in futures:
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
