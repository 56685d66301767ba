"""The thread in which a master's Dask scheduler, client and own node run.

The main thread schedules trials, renders views and runs users' samplers, all of which can be slow.
Meanwhile this thread keeps the nodes' heartbeats answered.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from dasktrain.protocol.node_messages import Beat, Call, Instructions
from dasktrain.threads import in_daemon_thread

Result = TypeVar("Result")
Answer = Callable[[Call[Any]], Coroutine[Any, Any, Any]]

_CLOSE_SECONDS = 3


class Network:
    """The main thread's handle on the network thread. Create and use it in the main thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._main_loop = loop, asyncio.get_running_loop()

    async def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Run `work` in the network thread. If cancelled, cancel `work` and wait until it ends."""
        ended: Future[asyncio.Task[Result]] = Future()
        started: list[asyncio.Task[Result]] = []

        def start() -> None:
            started.append(asyncio.ensure_future(work))
            started[0].add_done_callback(ended.set_result)

        self._loop.call_soon_threadsafe(start)
        waiting = asyncio.wrap_future(ended)
        try:
            return (await asyncio.shield(waiting)).result()
        except asyncio.CancelledError:
            self._loop.call_soon_threadsafe(lambda: started[0].cancel())
            (await asyncio.shield(waiting)).result()
            raise

    def forwarding(self, answer: Answer, node_timeout: float) -> Answer:
        """A handler for the network thread, which calls `answer` in the main thread.

        If the main thread is late, a heartbeat gets an empty reply, and the next one gets the
        instructions.
        """
        unanswered: dict[str, asyncio.Future[Any]] = {}

        def ask(call: Call[Any]) -> asyncio.Future[Any]:
            asked = asyncio.run_coroutine_threadsafe(answer(call), self._main_loop)
            return asyncio.wrap_future(asked)

        async def forward(call: Call[Any]) -> Any:
            if not isinstance(call, Beat):
                return await ask(call)
            instructions = unanswered.pop(call.node, None) or ask(call)
            await asyncio.wait([instructions], timeout=node_timeout / 3)
            if instructions.done():
                return instructions.result()
            unanswered[call.node] = instructions
            return Instructions()

        return forward


@contextlib.asynccontextmanager
async def start_network(fail: Callable[[OSError], None]) -> AsyncIterator[Network]:
    """Start the network thread. If file descriptors run out, the main thread calls `fail`."""
    main_loop, loop = asyncio.get_running_loop(), asyncio.new_event_loop()
    stop = asyncio.Event()

    def on_error(_: object, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            main_loop.call_soon_threadsafe(fail, error)
        else:
            loop.default_exception_handler(context)

    def serve() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            asyncio.set_event_loop(loop)
            runner.run(stop.wait())

    loop.set_exception_handler(on_error)
    stopped = in_daemon_thread(serve)
    try:
        yield Network(loop)
    finally:
        loop.call_soon_threadsafe(stop.set)
        await asyncio.wait([stopped], timeout=_CLOSE_SECONDS)
