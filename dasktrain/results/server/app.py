"""The web server. A GET gives a page, and a POST to the same address what is new for that page."""

from __future__ import annotations

import asyncio
import errno
import hmac
import importlib
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from pydantic import BaseModel, Field, ValidationError
from tornado import httpserver, netutil, web

from dasktrain.errors import InputError
from dasktrain.results.comparing import Comparison, page_of
from dasktrain.results.report.contents import Cursor, contents
from dasktrain.results.report.page import as_json, report_page, run_list_page
from dasktrain.results.server.access import LOOPBACK_NAMES, token_for
from dasktrain.results.server.following import Followed, Runs
from dasktrain.results.server.logs import WantedLog, read_log
from dasktrain.store.node_list import NodeList

_PORTS = range(8790, 8890)
_MAX_REQUEST_BYTES = 1 << 20


def serve(folder: Path, port: int | None, say: Callable[[str], object]) -> None:
    runs = Runs(folder)
    sockets = _listening(_PORTS if port is None else [port])
    port = sockets[0].getsockname()[1]
    token = token_for(runs.root, port)
    pages = [("/", _RunList), ("/run", _Report), ("/compare", _Comparison)]

    async def main() -> None:
        application = web.Application(
            list(pages),
            default_handler_class=_Handler,
            runs=runs,
            token=token,
            log_function=lambda _: None,  # an address holds the token
        )
        httpserver.HTTPServer(application, max_body_size=_MAX_REQUEST_BYTES).add_sockets(sockets)
        say(f"The runs in {runs.root} are at\n  http://127.0.0.1:{port}/?token={token}")
        say(
            f"From another machine, first: ssh -N -L {port}:127.0.0.1:{port} {socket.gethostname()}"
        )
        _import_the_estimator()
        while True:
            await asyncio.sleep(5)
            runs.forget_idle()

    asyncio.run(main())


def _import_the_estimator() -> None:
    """Import scikit-learn without its optional pandas, which would take a quarter of the memory."""
    sys.modules["pandas"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("sklearn.ensemble")
    finally:
        del sys.modules["pandas"]


def _listening(ports: range | list[int]) -> list[socket.socket]:
    for port in ports:
        try:
            return netutil.bind_sockets(port, "127.0.0.1")
        except OSError as error:
            if error.errno != errno.EADDRINUSE or port == ports[-1]:
                problem = f"cannot listen on port {port}: {error.strerror}"
                raise InputError(f"{problem}; give another --port") from None
    raise AssertionError("unreachable")


class _Refusal(web.HTTPError):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(status)
        self.text = text


class _Handler(web.RequestHandler):
    @property
    def runs(self) -> Runs:
        runs: Runs = self.settings["runs"]
        return runs

    def set_default_headers(self) -> None:
        self.set_header("Cache-Control", "no-store")
        self.set_header("Referrer-Policy", "no-referrer")
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("X-Frame-Options", "DENY")

    def compute_etag(self) -> None:
        return None

    def decode_argument(self, value: bytes, name: str | None = None) -> str:
        return os.fsdecode(value)

    def prepare(self) -> None:
        if self.request.host_name not in LOOPBACK_NAMES:
            raise _Refusal(403, "This server answers only as 127.0.0.1 or localhost.")
        given = os.fsencode(self.get_query_argument("token", ""))
        if not hmac.compare_digest(given, self.settings["token"].encode()):
            raise _Refusal(403, "Open the address that `dasktrain serve` prints, with its token.")
        if type(self) is _Handler:
            raise _Refusal(404, "There is no such page.")

    def log_exception(self, *error: Any) -> None:
        if not isinstance(error[1], web.HTTPError | InputError):
            self.request.uri = self.request.path  # without the token
            super().log_exception(*error)

    def write_error(self, status_code: int, **details: Any) -> None:
        error = details.get("exc_info", (None, None))[1]
        if isinstance(error, InputError):
            self.set_status(409)
        text = error.text if isinstance(error, _Refusal) else str(error)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish(f"{text}\n".encode(errors="backslashreplace"))

    def write_json(self, data: Any) -> None:
        self.set_header("Content-Type", "application/json")
        self.write(as_json(data))

    def named_runs(self) -> list[Followed]:
        found = [self.runs.named(name) for name in self.get_query_arguments("name", strip=False)]
        if not found or None in found:
            raise _Refusal(404, f"There is no such run in {self.runs.root}.")
        return list(filter(None, found))


class _RunList(_Handler):
    async def _contents(self) -> dict[str, Any]:
        rows = []
        for name, run in self.runs.refresh().items():
            shown = {"name": run.folder.root.name if name == "." else name}
            rows.append(
                shown | {"query": f"name={quote(os.fsencode(name))}"} | run.overview()._asdict()
            )
            await asyncio.sleep(0)  # many runs must not hold up the pages that follow one
        return {"folder": str(self.runs.root), "runs": rows}

    async def get(self) -> None:
        self.write(run_list_page(self.runs.root.name, await self._contents()))

    async def post(self) -> None:
        self.write_json(await self._contents())


class _Wanted(BaseModel):
    cursor: Cursor | None = None
    curves: Annotated[list[tuple[str, int]], Field(max_length=1000)] = []
    logs: Annotated[list[WantedLog], Field(max_length=10)] = []


class _Report(_Handler):
    def _contents(self, wanted: _Wanted) -> dict[str, Any]:
        run = self.named_runs()[0]
        describer = run.describer()
        nodes = NodeList.read(run.folder).nodes if describer.alive else []
        live = {
            "nodes": list(map(asdict, nodes)),
            "logs": [read_log(describer, each) for each in wanted.logs],
        }
        return contents(describer, wanted.cursor, wanted.curves, run.analyses) | {"live": live}

    def get(self) -> None:
        data = self._contents(_Wanted())
        self.write(report_page(data["name"], data))

    def post(self) -> None:
        try:
            wanted = _Wanted.model_validate_json(self.request.body)
        except ValidationError:
            raise _Refusal(400, "This page is of another dasktrain; reload it.") from None
        self.write_json(self._contents(wanted))


class _Comparison(_Handler):
    def get(self) -> None:
        self.write(page_of(Comparison([run.describer() for run in self.named_runs()])))
