"""The commands that start a run, serve it, change it and stop it."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from dasktrain.cli.commands.arguments import (
    Overrides,
    PipelineArgument,
    RunArgument,
    StepArgument,
    TrialArgument,
)
from dasktrain.cli.terminal import write_line
from dasktrain.errors import InputError

Out = Annotated[
    Path | None,
    typer.Option(
        "--out", metavar="RUN", help="The run folder; by default runs/<name> in the project."
    ),
]
Cpus = Annotated[
    int | None, typer.Option("--cpus", min=1, metavar="N", help="CPU cores to use; by default all.")
]
GpuIds = Annotated[
    str | None, typer.Option("--gpu-ids", metavar="ID,ID", help="GPUs to use; by default all.")
]
Labels = Annotated[
    list[str] | None,
    typer.Option(
        "--label", metavar="NAME", help="A label of this machine, for resources.labels; repeatable."
    ),
]
Listen = Annotated[
    str | None,
    typer.Option(
        "--listen",
        metavar="HOST:PORT",
        help="Where nodes connect; by default as before, or else a free port on every interface.",
    ),
]
Scheduler = Annotated[
    str | None,
    typer.Option(
        "--scheduler", metavar="ADDRESS_OR_FILE", help="Use the workers of this Dask cluster."
    ),
]
Hosts = Annotated[
    str | None,
    typer.Option(
        "--hosts",
        metavar="HOST,USER@HOST",
        help="Start a worker on each, with ssh. HOST=LABEL+LABEL gives a host labels.",
    ),
]
RemoteCommand = Annotated[
    str | None,
    typer.Option(
        "--remote-command",
        metavar="CMD",
        help="The dasktrain command on those hosts, such as ~/venv/bin/dasktrain.",
    ),
]
Dashboard = Annotated[
    int | None,
    typer.Option(
        "--dashboard", min=0, max=65535, metavar="PORT", help="Serve Dask's dashboard on loopback."
    ),
]
Update = Annotated[
    bool,
    typer.Option("--update", help="Accept a changed pipeline; keep the trials that still apply."),
]
KeepResults = Annotated[
    bool, typer.Option("--keep-results", help="Accept changed code or data; keep finished trials.")
]
Redo = Annotated[
    list[str] | None,
    typer.Option("--redo", metavar="STEP", help="Rerun this step and the steps that depend on it."),
]
Detach = Annotated[
    bool, typer.Option("--detach", help="After the checks, continue in the background.")
]
RetryFailed = Annotated[bool, typer.Option("--retry-failed", help="Retry the failed trials.")]


def run(
    pipeline: PipelineArgument,
    out: Out = None,
    overrides: Overrides = None,
    cpus: Cpus = None,
    gpu_ids: GpuIds = None,
    labels: Labels = None,
    update: Update = False,
    keep_results: KeepResults = False,
    redo: Redo = None,
    retry_failed: RetryFailed = False,
    dashboard: Dashboard = None,
    detach: Detach = False,
    smoke: Annotated[
        bool, typer.Option("--smoke", help="Try each step briefly, in a temporary folder.")
    ] = False,
) -> None:
    """Run a pipeline on this machine, or resume it."""
    _launch(**locals())


def master(
    pipeline: PipelineArgument,
    out: Out = None,
    overrides: Overrides = None,
    listen: Listen = None,
    scheduler: Scheduler = None,
    hosts: Hosts = None,
    remote_command: RemoteCommand = None,
    cpus: Cpus = None,
    gpu_ids: GpuIds = None,
    labels: Labels = None,
    update: Update = False,
    keep_results: KeepResults = False,
    redo: Redo = None,
    retry_failed: RetryFailed = False,
    dashboard: Dashboard = None,
    detach: Detach = False,
) -> None:
    """Run a pipeline on other nodes, or resume it.

    Nodes join through `dasktrain worker`, --hosts, --scheduler or the pipeline's queues.
    The master runs trials itself only if given --cpus or --gpu-ids.
    """
    _launch(mode="master", **locals())


def resume(
    out: Annotated[
        Path | None, typer.Argument(metavar="RUN", help="A run folder; none with --crashed.")
    ] = None,
    project: Annotated[
        Path | None, typer.Option("--project", metavar="DIR", help="Where the project is now.")
    ] = None,
    listen: Listen = None,
    scheduler: Scheduler = None,
    hosts: Hosts = None,
    remote_command: RemoteCommand = None,
    cpus: Cpus = None,
    gpu_ids: GpuIds = None,
    labels: Labels = None,
    keep_results: KeepResults = False,
    redo: Redo = None,
    retry_failed: RetryFailed = False,
    dashboard: Dashboard = None,
    detach: Detach = False,
    crashed: Annotated[
        bool,
        typer.Option(
            "--crashed", help="Resume all your detached runs that crashed on this machine."
        ),
    ] = False,
) -> None:
    """Resume a run with its stored pipeline, code and options."""
    flags = dict(locals())
    if flags.pop("crashed"):
        from dasktrain.cli.crashed import resume_crashed

        if any(v is not None and v is not False for k, v in flags.items() if k != "detach"):
            raise InputError("--crashed resumes runs as they were; give no RUN and no other flag")
        resume_crashed()
    elif out is None:
        raise InputError("name the run to resume, or give --crashed; `dasktrain ls` lists runs")
    else:
        _launch(**flags)


def _launch(*, detach: bool, **arguments: Any) -> None:
    from dasktrain.cli import detached

    if not detach:
        detached.launch_here(**arguments)
        return
    if arguments.get("smoke"):
        raise InputError("a smoke test leaves no run to look at later; leave out --detach")
    status, errors = detached.start(arguments, write_line)
    if errors:
        write_line(errors, sys.stderr)
    raise typer.Exit(status)


def worker(
    join_file: Annotated[Path, typer.Argument(metavar="JOIN_FILE", help="The run's join.json.")],
    cpus: Cpus = None,
    gpu_ids: GpuIds = None,
    labels: Labels = None,
    scratch: Annotated[
        Path | None,
        typer.Option(
            "--scratch", metavar="DIR", help="For trials' files and the cache; by default TMPDIR."
        ),
    ] = None,
    cache_size: Annotated[
        str, typer.Option("--cache-size", metavar="SIZE", help="The size limit of the file cache.")
    ] = "20GB",
    wait: Annotated[
        float,
        typer.Option("--wait", min=0, metavar="SECONDS", help="How long to wait for a master."),
    ] = 600,
    address: Annotated[
        str | None,
        typer.Option(
            "--address", metavar="HOST:PORT", help="Connect here instead, such as to a tunnel."
        ),
    ] = None,
) -> None:
    """Serve a run on this node until the run ends."""
    from dasktrain.cli.worker import serve_node

    serve_node(
        join_file,
        cpus=cpus,
        gpu_ids=gpu_ids,
        labels=labels or (),
        scratch=scratch,
        cache_size=cache_size,
        wait=wait,
        address=address,
    )


def top(
    hosts: Annotated[
        str | None,
        typer.Option("--hosts", metavar="HOST,USER@HOST", help="Show these hosts, with ssh."),
    ] = None,
    remote_command: RemoteCommand = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until Ctrl-C.")] = False,
) -> None:
    """Show who uses each GPU of this machine, and who waits."""
    from dasktrain.cli.top.showing import show_top

    show_top(hosts, remote_command, as_json=as_json, watch=watch)


def stop(run_folder: RunArgument, step: StepArgument = None, number: TrialArgument = None) -> None:
    """Stop a run, which can be resumed; or only one of its trials."""
    from dasktrain.cli.steer import steer, stop_run
    from dasktrain.store.requests import Request

    if step is None:
        stop_run(run_folder)
    elif number is None:
        raise InputError(f"give the number of the trial too, as in `stop {run_folder} {step} 3`")
    else:
        steer(run_folder, Request("stop_trial", (step, str(number))))


def set_keys(
    run_folder: RunArgument,
    assignments: Annotated[
        list[str], typer.Argument(metavar="KEY=VALUE...", help="As in steps.search.trials=50.")
    ],
) -> None:
    """Change a search's trials, a key that cannot affect results, or hosts=A,B, in a run."""
    from dasktrain.cli.steer import steer
    from dasktrain.store.requests import Request

    steer(run_folder, Request("set", tuple(assignments)))
