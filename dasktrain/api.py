"""`dasktrain.run`, the Python entry point for running a pipeline.

The master runs in a child process, so that it leaves a notebook's event loop, signal handlers and
imports alone, and so that torch is never loaded in the master.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dasktrain.errors import InputError, RunFailed
from dasktrain.launch import loading
from dasktrain.launch.request import PipelineSource, Request
from dasktrain.pipeline import Pipeline
from dasktrain.project.code import IMPORTING
from dasktrain.results.run import Run, open_run
from dasktrain.worker.runners import python_command

if TYPE_CHECKING:
    from distributed import Client


def run(
    pipeline: str | os.PathLike[str] | Mapping[str, Any] | Pipeline,
    out: str | os.PathLike[str] | None = None,
    *,
    cpus: int | None = None,
    gpu_ids: Iterable[int | str] | str | None = None,
    listen: str | None = None,
    client: Client | None = None,
    hosts: Iterable[str] | str | None = None,
    remote_command: str | None = None,
    project: str | os.PathLike[str] | None = None,
    overrides: Iterable[str] = (),
    update: bool = False,
    keep_results: bool = False,
    redo: str | Iterable[str] | None = None,
    retry_failed: bool = False,
    quiet: bool = False,
) -> Run:
    """Run or resume a pipeline, and return the finished `Run`.

    The arguments are the flags of `dasktrain run`; `overrides` is `--set`. With `listen` or
    `hosts` it is `dasktrain master` instead. With a Dask `client`, trials run on the workers of
    its cluster. `project` is the folder of the code and data of a pipeline built in Python: by
    default the script's, or else the current one.

    Raises `InputError` if the pipeline is refused, `RunFailed` if the run fails, and their base
    `DasktrainError` if it is stopped from outside.

    Example:
        run = dasktrain.run("pipeline.yaml", cpus=4)
        model = run["fully_train"].best.load_model()
    """
    if IMPORTING in os.environ:
        raise InputError(
            "this module starts a run as it is imported; put dasktrain.run under "
            '`if __name__ == "__main__":`'
        )
    if cpus is not None and (type(cpus) is not int or cpus < 1):
        raise InputError(f"cpus must be a whole number from 1, not {cpus!r}")
    if gpu_ids is not None and not isinstance(gpu_ids, str):
        if not isinstance(gpu_ids, Iterable):
            raise InputError(f"gpu_ids lists GPUs, as in [0, 1]; it cannot be {gpu_ids!r}")
        gpu_ids = ",".join(map(str, gpu_ids))
    if listen is not None and not (listen and isinstance(listen, str)):
        raise InputError(f'listen is text, "HOST:PORT"; it cannot be {listen!r}')
    if isinstance(overrides, str | Mapping):
        raise InputError('overrides is a list, as in ["steps.search.trials=50"]')
    if hosts is not None and not isinstance(hosts, Iterable):
        raise InputError(f'hosts is a list, as in ["gpu1", "me@gpu2"]; it cannot be {hosts!r}')
    if hosts is not None and not isinstance(hosts, str):
        hosts = ",".join(map(str, hosts))
    scheduler, security = (None, None) if client is None else _cluster_of(client)
    request = Request.from_flags(
        loading.with_overrides(_source(pipeline, project), overrides),
        mode="master" if listen or hosts or scheduler else "run",
        out=None if out is None else Path(out),
        cpus=cpus,
        gpu_ids=gpu_ids,
        listen=listen,
        scheduler=scheduler,
        security=security,
        hosts=hosts,
        remote_command=remote_command,
        update=update,
        keep_results=keep_results,
        redo=[redo] if isinstance(redo, str) else redo,
        retry_failed=retry_failed,
    )
    return open_run(_run_in_child(request, quiet))


def _cluster_of(client: Client) -> tuple[str, bytes]:
    """The scheduler's address and the pickled TLS settings, for the master's own connection."""
    from distributed import Client

    if not isinstance(client, Client):
        raise InputError(f"client is a distributed.Client, as in Client(cluster), not {client!r}")
    if client.status != "running" or client.scheduler is None:
        raise InputError(f"the client is {client.status}; give one that is connected")
    if client.asynchronous and client.cluster is not None:
        raise InputError(
            "dasktrain.run would block the event loop that this client's cluster needs; "
            "call it through asyncio.to_thread"
        )
    return str(client.scheduler.address), pickle.dumps(client.security)


def _source(pipeline: object, project: str | os.PathLike[str] | None) -> PipelineSource:
    if isinstance(pipeline, str | os.PathLike):
        if project is not None:
            raise InputError("the project of a pipeline file is its folder; leave project out")
        return loading.load(pipeline)
    script = _script()
    project_folder = Path(project or (script.parent if script else ".")).expanduser().resolve()
    if not project_folder.is_dir():
        raise InputError(f"the project {project_folder} is not a folder")
    source = loading.from_python(
        pipeline, project_folder, "pipeline", script.stem if script else "pipeline"
    )
    return dataclasses.replace(source, script=script)


def _script() -> Path | None:
    """The user's script, or `None` in a notebook or an installed program such as pytest."""
    file = getattr(sys.modules["__main__"], "__file__", None)
    path = Path(file).resolve() if file and os.path.isfile(file) else None
    installed = (
        Path(sysconfig.get_path(name)).resolve() for name in ("purelib", "scripts", "stdlib")
    )
    if path is None or "site-packages" in path.parts or any(map(path.is_relative_to, installed)):
        return None
    return path


def _run_in_child(request: Request, quiet: bool) -> Path:
    """Run the master in a child process, and return the run folder or raise the master's error."""
    # If stdout is a terminal, the child inherits it and draws the live display there. Otherwise,
    # as in a notebook's cell, this process reads the child's output and prints it.
    relayed = not quiet and not (sys.stdout is sys.__stdout__ and os.isatty(1))
    with tempfile.TemporaryFile() as result_file:
        child = subprocess.Popen(
            python_command("dasktrain.cli.main", f"child_main({result_file.fileno()})"),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL if quiet else subprocess.PIPE if relayed else None,
            pass_fds=[result_file.fileno()],
            start_new_session=True,  # otherwise the child would get Ctrl-C twice
        )
        assert child.stdin is not None
        with child:
            try:
                # After a broken pipe the child has died, and its exit status is reported below.
                with contextlib.suppress(BrokenPipeError), child.stdin:
                    pickle.dump(request, child.stdin)
                _relay_until_exit(child)
            except BaseException:
                # The child must not outlive this call. Keep reading its output while it shuts down,
                # or it could block on a full pipe.
                child.send_signal(signal.SIGINT)
                try:
                    _relay_until_exit(child)
                finally:
                    child.kill()
                raise
        result_file.seek(0)
        pickled_result = result_file.read()
    if not pickled_result:
        raise RunFailed(
            f"the master ended with status {child.returncode}; run it again to continue"
        )
    result: Path | Exception = pickle.loads(pickled_result)
    if isinstance(result, Exception):
        if isinstance(result, InputError) and re.search(r"\s--\w", str(result)):
            result.add_note("In Python, flags are arguments: --update is update=True, and so on.")
        raise result
    return result


def _relay_until_exit(child: subprocess.Popen[bytes]) -> None:
    for line in child.stdout or ():
        print(line.decode(errors="replace"), end="", flush=True)
    child.wait()
