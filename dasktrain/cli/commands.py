"""The commands. Each imports what it needs when it is called, so that `--help` is quick."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

import typer

from dasktrain import __version__
from dasktrain.cli.terminal import write_line
from dasktrain.errors import InputError

app = typer.Typer(
    name="dasktrain",
    help="Search, train and evaluate PyTorch models on Dask, with a resume that can be trusted.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

PipelineArgument = Annotated[
    str, typer.Argument(metavar="PIPELINE", help="A YAML or JSON file, or module:name.")
]
RunArgument = Annotated[
    Path, typer.Argument(metavar="RUN", help="A run folder, or one of its .reports files.")
]
Out = Annotated[
    Path | None,
    typer.Option(
        "--out", metavar="RUN", help="The run folder; by default runs/<name> in the project."
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key, as in steps.search.trials=50."),
]
Cpus = Annotated[
    int | None, typer.Option("--cpus", min=1, metavar="N", help="Cores to offer; by default all.")
]
GpuIds = Annotated[
    str | None, typer.Option("--gpu-ids", metavar="ID,ID", help="GPUs to offer; by default all.")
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
    typer.Option("--hosts", metavar="HOST,USER@HOST", help="Start a worker on each, with ssh."),
]
RemoteCommand = Annotated[
    str | None,
    typer.Option(
        "--remote-command",
        metavar="CMD",
        help="What runs dasktrain on those hosts, such as ~/venv/bin/dasktrain.",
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
    typer.Option("--redo", metavar="STEP", help="Do this step again, and those that wait for it."),
]
RetryFailed = Annotated[bool, typer.Option("--retry-failed", help="Try the failed trials again.")]


def _complete_step(context: typer.Context, incomplete: str) -> list[str]:
    from dasktrain.cli.logs import step_names

    return step_names(context.params["run_folder"])


StepArgument = Annotated[
    str | None, typer.Argument(metavar="STEP", help="A step's name.", autocompletion=_complete_step)
]
TrialArgument = Annotated[int | None, typer.Argument(metavar="ID", min=0, help="A trial's number.")]


def _print_version(asked: bool) -> None:
    if asked:
        write_line(f"dasktrain {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    return


@app.command()
def init(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR_OR_SCRIPT", help="A new folder, a script, or a W&B sweep."),
    ],
) -> None:
    """Write a small working project, or a pipeline for a script or a sweep."""
    from dasktrain.cli.init import write_pipeline_for, write_starter

    is_script = folder.is_file() or folder.suffix in (".py", ".sh", ".yaml", ".yml")
    (write_pipeline_for if is_script else write_starter)(folder)


@app.command()
def check(pipeline: PipelineArgument, overrides: Overrides = None) -> None:
    """Validate a pipeline, its imports and paths; print the plan."""
    from dasktrain.cli.check import check_pipeline

    check_pipeline(pipeline, overrides or [])


@app.command()
def run(
    pipeline: PipelineArgument,
    out: Out = None,
    overrides: Overrides = None,
    cpus: Cpus = None,
    gpu_ids: GpuIds = None,
    update: Update = False,
    keep_results: KeepResults = False,
    redo: Redo = None,
    retry_failed: RetryFailed = False,
    dashboard: Dashboard = None,
    smoke: Annotated[
        bool, typer.Option("--smoke", help="Try each step briefly, in a temporary folder.")
    ] = False,
) -> None:
    """Run a pipeline on this machine, or continue it."""
    _launch("run", **locals())


@app.command()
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
    update: Update = False,
    keep_results: KeepResults = False,
    redo: Redo = None,
    retry_failed: RetryFailed = False,
    dashboard: Dashboard = None,
) -> None:
    """Run a pipeline on other nodes, or continue it.

    They join by hand, or come from --hosts, a --scheduler or the pipeline's queues.
    The master runs trials itself only if given --cpus or --gpu-ids.
    """
    _launch("master", **locals())


@app.command()
def resume(
    out: RunArgument,
    project: Annotated[
        Path | None, typer.Option("--project", metavar="DIR", help="Where the project is now.")
    ] = None,
    listen: Listen = None,
    scheduler: Scheduler = None,
    hosts: Hosts = None,
    remote_command: RemoteCommand = None,
    cpus: Cpus = None,
    gpu_ids: GpuIds = None,
    keep_results: KeepResults = False,
    redo: Redo = None,
    retry_failed: RetryFailed = False,
    dashboard: Dashboard = None,
) -> None:
    """Continue a run with its stored pipeline, code and options."""
    _launch("run", **locals())


def _launch(
    mode: Literal["run", "master"],
    *,
    out: Path | None,
    cpus: int | None,
    gpu_ids: str | None,
    keep_results: bool,
    redo: list[str] | None,
    retry_failed: bool,
    dashboard: int | None,
    pipeline: str | None = None,
    overrides: list[str] | None = None,
    project: Path | None = None,
    listen: str | None = None,
    scheduler: str | None = None,
    hosts: str | None = None,
    remote_command: str | None = None,
    update: bool = False,
    smoke: bool = False,
) -> None:
    from dasktrain.cli.progress import Progress
    from dasktrain.launch.launch import launch
    from dasktrain.launch.loading import load
    from dasktrain.launch.request import Request, UpdateFlags
    from dasktrain.nodes.options import Options, parse_hosts, parse_scheduler
    from dasktrain.worker.devices import parse_ids

    parsed_gpu_ids = None if gpu_ids is None else parse_ids(gpu_ids)
    request = Request(
        source=None if pipeline is None else load(pipeline, overrides or []),
        out=out,
        project=project,
        options=Options(
            mode=mode,
            cpus=cpus,
            gpu_ids=parsed_gpu_ids,
            listen=listen,
            dashboard=dashboard,
            scheduler=None if scheduler is None else parse_scheduler(scheduler),
            hosts=None if hosts is None else parse_hosts(hosts),
            remote_command=remote_command,
        ),
        flags=UpdateFlags(
            update=update,
            keep_results=keep_results,
            redo=tuple(redo or ()),
            retry_failed=retry_failed,
        ),
        smoke=smoke,
    )
    launch(request, Progress())


@app.command()
def worker(
    join_file: Annotated[Path, typer.Argument(metavar="JOIN_FILE", help="The run's join.json.")],
    cpus: Cpus = None,
    gpu_ids: GpuIds = None,
    scratch: Annotated[
        Path | None,
        typer.Option(
            "--scratch", metavar="DIR", help="For trials' files and the cache; by default TMPDIR."
        ),
    ] = None,
    cache_size: Annotated[
        str, typer.Option("--cache-size", metavar="SIZE", help="How much the cache may hold.")
    ] = "20GB",
    wait: Annotated[
        float,
        typer.Option("--wait", min=0, metavar="SECONDS", help="How long to wait for a master."),
    ] = 600,
    address: Annotated[
        str | None,
        typer.Option(
            "--address", metavar="HOST:PORT", help="Connect here instead, as for a tunnel."
        ),
    ] = None,
) -> None:
    """Serve a run on this node until the run ends."""
    from dasktrain.cli.worker import serve_node

    serve_node(
        join_file,
        cpus=cpus,
        gpu_ids=gpu_ids,
        scratch=scratch,
        cache_size=cache_size,
        wait=wait,
        address=address,
    )


@app.command()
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


@app.command("set")
def set_keys(
    run_folder: RunArgument,
    assignments: Annotated[
        list[str], typer.Argument(metavar="KEY=VALUE...", help="As in steps.search.trials=50.")
    ],
) -> None:
    """Change a free key, or a search's trials, of a live or stopped run."""
    from dasktrain.cli.steer import steer
    from dasktrain.store.requests import Request

    steer(run_folder, Request("set", tuple(assignments)))


@app.command()
def status(
    run_folder: RunArgument,
    as_json: Annotated[bool, typer.Option("--json", help="In the shape of reports.json.")] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep showing it until its master ends.")
    ] = False,
) -> None:
    """Show how far a run has come."""
    from dasktrain.cli.status import print_status, watch_status

    if watch and as_json:
        raise InputError("--watch and --json do not go together; leave one out")
    if watch:
        watch_status(run_folder)
    else:
        print_status(run_folder, as_json=as_json)


@app.command()
def logs(
    run_folder: RunArgument,
    step: StepArgument = None,
    number: TrialArgument = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until it has ended.")
    ] = False,
) -> None:
    """Print the log of the master, of a step's trials, or of one."""
    from dasktrain.cli.logs import print_logs

    print_logs(run_folder, step, number, follow=follow)


@app.command()
def report(run_folder: RunArgument) -> None:
    """Write RUN/report.html, one file that works offline."""
    from dasktrain.cli.status import write_html_report

    write_html_report(run_folder)


@app.command()
def predict(
    run_folder: RunArgument,
    rows: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A table, or a folder of images or texts.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="The CSV to write.")
    ],
    step: Annotated[
        str | None,
        typer.Option("--step", metavar="STEP", help="By default the last that has a model."),
    ] = None,
    number: Annotated[
        int | None, typer.Option("--id", min=0, metavar="N", help="By default the step's best.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option("--keep", metavar="COLUMN", help="Copy this column to the output."),
    ] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add a column for each class.")
    ] = False,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="How INPUT is written, as in data.sep=;."),
    ] = None,
) -> None:
    """Write a model's predictions for new rows."""
    from dasktrain.cli.predict import write_predictions

    write_predictions(
        run_folder,
        rows,
        output,
        step=step,
        number=number,
        kept=keep or [],
        probabilities=probabilities,
        overrides=overrides or [],
    )


@app.command()
def compare(
    run_folders: Annotated[list[Path], typer.Argument(metavar="RUN RUN...", help="Run folders.")],
    html: Annotated[
        Path | None,
        typer.Option("--html", metavar="FILE", help="Also write a page, with the curves."),
    ] = None,
) -> None:
    """Show the best scores of runs side by side, and what differs between them."""
    from dasktrain.cli.compare import print_comparison

    print_comparison(run_folders, html)


@app.command()
def track(
    run_folder: RunArgument,
    mlflow: Annotated[
        str | None,
        typer.Option("--mlflow", metavar="URI", help="The server; by default the pipeline's."),
    ] = None,
) -> None:
    """Send a run's trials to MLflow, but for what is there already."""
    from dasktrain.cli.track import send_run

    send_run(run_folder, mlflow)


@app.command()
def ls(folder: Annotated[Path, typer.Argument(metavar="FOLDER")] = Path()) -> None:
    """List the runs in a folder, and in its runs/."""
    from dasktrain.cli.status import list_runs

    list_runs(folder)


@app.command()
def schema() -> None:
    """Print the JSON Schema of the pipeline file, for editors."""
    import json

    from dasktrain.spec.json_schema import pipeline_schema

    write_line(json.dumps(pipeline_schema(), indent=2), is_result=True)
