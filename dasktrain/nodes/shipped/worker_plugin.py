"""The plugin that makes a Dask worker a node of a run, and the Dask task that serves a slot."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import socket
import sys
from typing import Any

from distributed import Worker, WorkerPlugin, get_worker


async def serve_slot(plugin_name: str, request: bytes) -> None:
    """Serve one slot of a step, by claiming and running one trial after another."""
    # Dask runs a task again on a worker that comes back at the same address, perhaps after the run.
    if service := getattr(get_worker().plugins.get(plugin_name), "service", None):
        await service.serve(request)


class NodePlugin(WorkerPlugin):
    """Starts a node in a Dask worker. The plugin never raises, as that could kill the worker."""

    def __init__(self, name: str, version: str) -> None:
        self.name, self._version = name, version
        self.service: Any = None
        self.problem: str | None = None
        """Why the worker cannot be a node."""

    def setup(self, worker: Worker) -> None:
        try:
            self.problem = self._other_version()
            if self.problem is None:
                from dasktrain.worker.service import NodeService

                self.service = NodeService(worker, self.name)
        except ModuleNotFoundError as error:
            self.problem = f'its Python, {sys.executable}, lacks the module "{error.name}"'
        except Exception as error:
            self.problem = str(error) or repr(error)
        if self.problem:
            self._telling = asyncio.ensure_future(self._tell_the_master(worker))

    def _other_version(self) -> str | None:
        importlib.invalidate_caches()  # dasktrain may have been installed since the worker started
        found = getattr(importlib.import_module("dasktrain"), "__version__", None)
        if found == self._version:
            return None
        if found is None:  # only a folder named dasktrain was found, such as a clone
            raise ModuleNotFoundError(name="dasktrain")
        return (
            f"it has dasktrain {found}, and the master has {self._version}; "
            "install the same version there, and restart the worker"
        )

    async def _tell_the_master(self, worker: Worker) -> None:
        refuse = getattr(worker.scheduler, f"{self.name}_refuse")
        with contextlib.suppress(OSError):  # without its scheduler, the worker is about to close
            await refuse(worker=worker.contact_address, host=socket.gethostname(), why=self.problem)

    async def teardown(self, worker: Worker) -> None:
        if self.service:
            await self.service.close()
