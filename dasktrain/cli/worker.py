"""The `worker` command."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
from datetime import datetime
from pathlib import Path
from typing import Any

from dask.utils import parse_bytes

from dasktrain.cli.terminal import write_line
from dasktrain.errors import InputError, Interrupted
from dasktrain.protocol.join_file import JoinFile, join_address, split_address
from dasktrain.protocol.link import route_dask_logs
from dasktrain.worker.devices import make_offer, parse_ids
from dasktrain.worker.node import Node
from dasktrain.worker.runners import Runners, claim_file_descriptors
from dasktrain.worker.scratch import Scratch


def serve_node(
    join_file: Path,
    *,
    cpus: int | None,
    gpu_ids: str | None,
    scratch: Path | None,
    cache_size: str,
    wait: float,
    address: str | None,
    job: str | None = None,
) -> None:
    claim_file_descriptors()
    offer = make_offer(cpus, None if gpu_ids is None else parse_ids(gpu_ids), job)
    try:
        cache_bytes = parse_bytes(cache_size)
    except ValueError:
        raise InputError(f"--cache-size {cache_size}: write a size such as 500MB or 20GB") from None
    address = address and join_address(*split_address(address))
    with (
        contextlib.closing(Scratch(scratch, cache_bytes)) as space,
        contextlib.closing(Runners(space)) as runners,
    ):
        # Dask's messages about a master that has gone look like a crash, so they go to a file.
        route_dask_logs(logging.FileHandler(space.root / "dask.log", delay=True))
        node = Node(
            offer=offer,
            scratch=space,
            runners=runners,
            read_join=lambda: JoinFile.read(join_file),
            patience=wait,
            address=address,
            say=lambda text: write_line(f"{datetime.now():%H:%M:%S} {text}"),
        )
        asyncio.run(_until_signal(node))


async def _until_signal(node: Node) -> None:
    serving = asyncio.create_task(node.serve())
    received: asyncio.Future[signal.Signals] = asyncio.get_running_loop().create_future()

    def on_signal(number: signal.Signals) -> None:
        if not received.done():
            received.set_result(number)
        elif number == signal.SIGINT:  # a queue may well send its SIGTERM twice
            os._exit(128 + number)  # the keepers kill the trials, and the master notices the loss

    # SIGUSR1 is Grid Engine's warning that a job's time is nearly up.
    for number in (signal.SIGINT, signal.SIGTERM, *[signal.SIGUSR1] * bool(node.offer.job)):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    either: list[asyncio.Future[Any]] = [serving, received]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    if not received.done():
        return serving.result()
    await node.let_trials_save()
    serving.cancel()
    await asyncio.wait([serving])
    raise Interrupted(received.result().name, 128 + received.result())
