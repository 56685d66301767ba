"""Keeps a `TCPStore` that is meant for this machine off the network.

torch listens on every interface whatever host it is given, and the store has no authentication.
torchrun, Lightning and `init_process_group` all make one. Like the guard, this module is imported
by any Python that a trial starts, so it needs only the standard library.
"""

from __future__ import annotations

import contextlib
import sys

_IMPORTED_WITH_THE_STORE = "torch.distributed.rendezvous"


def install() -> None:
    if _IMPORTED_WITH_THE_STORE in sys.modules:
        _patch()
    else:
        sys.meta_path.insert(0, _OnImport())


class _OnImport:
    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == _IMPORTED_WITH_THE_STORE:
            _patch()


def _patch() -> None:
    import socket

    store = getattr(sys.modules.get("torch._C._distributed_c10d"), "TCPStore", None)
    if store is None or "master_listen_fd" not in str(store.__init__.__doc__):  # before torch 2.1
        return
    original = store.__init__

    def init(
        self: object,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        *more: object,
        **options: object,
    ) -> None:
        host = "127.0.0.1" if host_name == "localhost" else host_name
        is_local = host.startswith("127.") or host == "::1"
        if is_master and is_local and options.get("master_listen_fd") is None:
            # If the port is taken, torch shares this process's store on it, or reports the error.
            with contextlib.suppress(OSError):
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                listener = socket.create_server((host, port), family=family, backlog=4096)
                host_name, port = host, listener.getsockname()[1]
                options["master_listen_fd"] = listener.detach()
        original(self, host_name, port, world_size, is_master, *more, **options)

    store.__init__ = init
