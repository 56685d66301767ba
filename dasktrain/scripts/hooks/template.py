"""The template: a Python that imports a script's libraries, and is forked for each of its starts.

The template is started as the script is, but stays in `sitecustomize`. Each fork returns from
there, so Python itself runs the script and exits. `scripts/forks/` is the runner's side.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import random
import signal
import site
import socket
import sys

from ...isolation.patches import forkability, observer
from . import launchers, writes
from .channel import with_socket_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

VARIABLE = "DASKTRAIN_TEMPLATE"
SOCKET = "template.sock"
VERDICT = b"\0template:"
"""Ends what the imports printed. A line of JSON follows: the count of good imports, and why not."""


def serve() -> None:
    """Import the libraries, and fork for each request. Returns only in a fork."""
    order = json.loads(os.environ.pop(VARIABLE))
    if site.ENABLE_USER_SITE:
        site.execusercustomize()
    launchers.install()  # before `subprocess` takes its own reference to `os.waitpid`
    if order["watches_open"]:
        writes.wrap_open()
    with _unseeded_generators() as generators:
        count, obstacle = _import(order["imports"], order["script_folder"])
    server = None if obstacle else _listen(order["workspace"])
    sys.stdout.flush()
    sys.stderr.flush()
    os.write(1, VERDICT + json.dumps([count, obstacle]).encode() + b"\n")
    if server is None:
        os._exit(1)
    # A signal to all of a job's processes is meant for the script. Blocking it changes no handler.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    gc.freeze()  # or each fork's first garbage collection would copy the shared memory pages
    request = _fork_on_request(server)
    _become(request, order["folder"])
    _seed_again(generators)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def _unseeded_generators() -> Iterator[list[random.Random]]:
    """Collect the generators that are made without a seed, as W&B's is for the ids of its runs."""
    found: list[random.Random] = []
    original = random.Random.seed

    def seed(generator: random.Random, a: Any = None, *more: Any, **options: Any) -> None:
        found.extend([generator] if a is None else [])
        original(generator, a, *more, **options)

    random.Random.seed = seed  # type: ignore[method-assign, assignment]
    yield found
    random.Random.seed = original  # type: ignore[method-assign]


def _import(imports: list[Any], script_folder: str) -> tuple[int, str | None]:
    """Run the imports, up to one that rules out a fork. Returns its index, and the reason."""
    shared = forkability.shared_resources()
    sys.path.insert(0, script_folder)
    for count, (module, names) in enumerate(imports):
        known = len(sys.modules)
        try:
            __import__(module, fromlist=names)
        except BaseException as error:  # the script gets the error again
            return count, f"raised {type(error).__name__}"
        if len(sys.modules) > known and (obstacle := _obstacle(shared, script_folder)):
            return count, obstacle
    sys.path.remove(script_folder)
    return len(imports), None


def _obstacle(shared: set[str], script_folder: str) -> str | None:
    own_files = set(os.listdir(script_folder))
    for name, module in list(sys.modules.items()):
        # Not `getattr`, which would load a lazy module.
        file = vars(module).get("__file__") if type(module) is type(os) else None
        if f"{name}.py" in own_files or (isinstance(file, str) and not observer.is_library(file)):
            return f"imported {name}, which is not an installed library"
    return forkability.obstacle(shared, has_children=forkability.has_children())


def _listen(workspace: str) -> socket.socket:
    server = socket.socket(socket.AF_UNIX)
    with_socket_path(workspace, server.bind, SOCKET)
    os.chmod(os.path.join(workspace, SOCKET), 0o600)
    server.listen()
    return server


def _fork_on_request(server: socket.socket) -> dict[str, Any]:
    """Return a request in its fork. The template sends the fork's id, and then each exit."""
    while True:
        connection = server.accept()[0]
        with connection, connection.makefile("rb") as lines:
            request: dict[str, Any] = json.loads(lines.readline())
            if (pid := os.fork()) == 0:
                server.close()
                return request
            with contextlib.suppress(OSError):  # no process is left, or the runner has gone
                connection.sendall(b"%d\n" % pid)
                while True:
                    connection.sendall(b"%d %d\n" % os.wait())


def _become(request: dict[str, Any], first_folder: str) -> None:
    """Make this fork what a new Python would be, if it had been started for the request."""
    output = os.open(request["output"], os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    os.close(output)
    sys.stdout.buffer.write(os.fsencode(request["printed"]))
    sys.stdout.flush()
    forkability.reopen_files()
    os.environ.update(request["variables"])
    os.chdir(folder := request["folder"])
    sys.argv += request["arguments"]
    sys.orig_argv += request["arguments"]
    if folder != first_folder:  # the sandbox has moved, and Python has made these paths absolute
        for index, entry in enumerate(sys.path):
            if f"{entry}/".startswith(f"{first_folder}/"):
                sys.path[index] = folder + entry[len(first_folder) :]
        if sys.argv[0] != "-m":
            file = os.path.join(os.getcwd(), sys.argv[0])
            vars(sys.modules["__main__"]).update(__file__=file, __cached__=None)


def _seed_again(generators: list[random.Random]) -> None:
    """Give each generator a seed of its own, as an import does. Python sees to `random` itself."""
    for generator in generators:
        generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
