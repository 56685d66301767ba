"""Binding a `TCPStore` that is meant for this machine to the loopback interface.

torch listens on every interface whatever host it is given, and the store has no authentication.
torchrun, Lightning and `init_process_group` all make one.
"""

from __future__ import annotations

import contextlib
import sys

from .patching import when_imported, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install() -> None:
    when_imported("torch.distributed.rendezvous", _patch_store)  # imported along with the store


def _patch_store(_: object) -> None:
    store = getattr(sys.modules.get("torch._C._distributed_c10d"), "TCPStore", None)
    if store is not None and "master_listen_fd" in str(store.__init__.__doc__):  # torch 2.1 on
        wrap(store, "__init__", _listen_on_loopback)


def _listen_on_loopback(
    init: Any,
    store: object,
    host_name: str,
    port: int,
    world_size: int | None = None,
    is_master: bool = False,
    *more: object,
    **options: object,
) -> None:
    import socket

    host = "127.0.0.1" if host_name == "localhost" else host_name
    is_local = host.startswith("127.") or host == "::1"
    if is_master and is_local and options.get("master_listen_fd") is None:
        # If the port is taken, torch shares this process's store on it, or reports the error.
        with contextlib.suppress(OSError):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=4096)
            host_name, port = host, listener.getsockname()[1]
            options["master_listen_fd"] = listener.detach()
    init(store, host_name, port, world_size, is_master, *more, **options)
