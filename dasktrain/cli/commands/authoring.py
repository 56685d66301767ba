"""The commands for writing a pipeline: `init`, `check` and `schema`."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dasktrain.cli.commands.arguments import Overrides, PipelineArgument
from dasktrain.cli.terminal import write_line
from dasktrain.errors import InputError

if TYPE_CHECKING:
    from dasktrain.launch.preparing import Candidate

_STARTER = Path(__file__).parent.parent / "starter"


def init(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR_OR_SCRIPT", help="A new folder, a script, or a W&B sweep."),
    ],
) -> None:
    """Write a small working project, or a pipeline for a script or a sweep."""
    is_script = folder.is_file() or folder.suffix in (".py", ".sh", ".yaml", ".yml")
    (write_pipeline_for if is_script else _write_starter)(folder)


def _write_starter(folder: Path) -> None:
    files = {folder / path.stem: path for path in sorted(_STARTER.glob("*.template"))}
    try:
        for target in files:
            if target.exists():
                raise InputError(f"{target} exists already; give init a new folder")
        folder.mkdir(parents=True, exist_ok=True)
        for target, template in files.items():
            target.write_bytes(template.read_bytes())
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}; give init another folder") from None
    write_line(f"Wrote {' and '.join(map(str, files))}. Next:")
    write_line(f"  dasktrain run {shlex.quote(str(folder / 'pipeline.yaml'))}")


def write_pipeline_for(script: Path) -> None:
    """Generate a pipeline.yaml for a training script or a W&B sweep file.

    The pipeline goes in the current folder if `script` lies within it, and otherwise beside
    `script`.
    """
    from dasktrain.scripts.init.facts import facts_of
    from dasktrain.scripts.init.pipeline import pipeline_text
    from dasktrain.scripts.init.sweep_file import pipeline_text_of

    is_below = not script.is_absolute() and ".." not in script.parts
    project = Path() if is_below else script.parent
    target = project / "pipeline.yaml"
    try:
        if script.suffix.lower() in (".yaml", ".yml", ".json"):
            facts, text = None, pipeline_text_of(script, project)
        else:
            facts = facts_of(script)
            text = pipeline_text(script.relative_to(project), facts)
        with target.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{target} exists already; move it away, or edit it") from None
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None
    if facts and facts.scores_only_test:
        write_line(f"{script} shows a test score and no validation score, so choose objectives.")
    origin = "guesses from the script's source" if facts else "translates the sweep"
    write_line(f"Wrote {target}. It {origin}, so read it. Then:")
    write_line(f"  dasktrain run {shlex.quote(str(target))} --smoke")


def check(pipeline: PipelineArgument, overrides: Overrides = None) -> None:
    """Validate a pipeline, its imports and paths; print the plan."""
    from dasktrain.launch import launch
    from dasktrain.launch.loading import load
    from dasktrain.spec.planning.auto import describe_settled
    from dasktrain.views.plans import describe_step

    candidate, findings = launch.check(load(pipeline, overrides or []))
    scripts = list(_job_scripts(candidate))
    write_line(f"{pipeline} is valid. It would run in {candidate.folder.root}:")
    for plan in candidate.plans.values():
        write_line(f"  {describe_step(plan)}")
        if argv := next(filter(None, (work.example_line for work in plan.works)), None):
            write_line(f"    for example: {shlex.join(argv)}")
    settled = map(describe_settled, candidate.settled)
    for text in (*settled, *findings.notes, *findings.warnings, *scripts):
        write_line(text)


def _job_scripts(candidate: Candidate) -> Iterator[str]:
    pipeline = next(iter(candidate.plans.values())).pipeline
    if (queues := pipeline.queues) is None:
        return
    from dasktrain.nodes.queues.system import checked_system, job_script

    checked_system(queues)
    job = (candidate.folder, "dasktrain-JOB", candidate.source.project, pipeline.grace)
    for name, partition in queues.resolved().items():
        yield f"\nThe script that `dasktrain master` submits to {name}:\n"
        yield job_script(queues, partition, *job).rstrip()


def schema() -> None:
    """Print the JSON Schema of the pipeline file, for editors."""
    from dasktrain.spec.json_schema import pipeline_schema

    write_line(json.dumps(pipeline_schema(), indent=2), is_result=True)
