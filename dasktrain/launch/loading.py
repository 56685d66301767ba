"""Loading the pipeline that the `PIPELINE` argument names: a file, or a Python `module:name`."""

from __future__ import annotations

import dataclasses
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from dasktrain.errors import InputError
from dasktrain.launch.request import PipelineSource
from dasktrain.pipeline import Pipeline
from dasktrain.project.code import importing
from dasktrain.project.markers import REPORTS
from dasktrain.spec.load.overrides import apply_overrides
from dasktrain.spec.load.yaml_file import read_file


def load(pipeline: str | os.PathLike[str], overrides: Iterable[str] = ()) -> PipelineSource:
    path = Path(pipeline).expanduser()
    if not path.exists() and re.fullmatch(r"[\w.]+:[\w.]+", str(pipeline)):
        source = _from_module(str(pipeline))
    elif (home := path if path.is_dir() else path.parent) and (home / REPORTS).exists():
        raise InputError(f"{home} is a run, not a project; `dasktrain resume {home}` continues it")
    elif path.is_dir():
        raise InputError(f"{path} is a folder; name the file, such as {path / 'pipeline.yaml'}")
    else:
        project = path.absolute().parent.resolve()
        name = project.name if path.stem == "pipeline" else path.stem
        source = PipelineSource(read_file(path), project, name, file=path.absolute())
    return with_overrides(source, overrides)


def with_overrides(source: PipelineSource, overrides: Iterable[str]) -> PipelineSource:
    if not isinstance(source.document.data, dict):
        return source  # validation reports that the pipeline is not a mapping
    return dataclasses.replace(source, document=apply_overrides(source.document, overrides))


def from_python(pipeline: object, project: Path, label: str, name: str) -> PipelineSource:
    from dasktrain.spec.load.objects import Freezer

    keys = pipeline.keys if isinstance(pipeline, Pipeline) else pipeline
    if not isinstance(keys, Mapping):
        raise InputError(f"{label} is a {type(keys).__name__}; give a dasktrain.Pipeline or a dict")
    freezer = Freezer(project)
    document = freezer.freeze(keys, label)
    return PipelineSource(document, project, name, objects=freezer.pickles)


def _from_module(reference: str) -> PipelineSource:
    """Import a pipeline object in a child process, so that the master never imports torch."""
    from dasktrain.worker.runners import python_command

    read_end, write_end = os.pipe()
    command = python_command(__name__, f"send_pipeline({reference!r}, {write_end})")
    with (
        # In its own session the child gets no Ctrl-C, and so prints no traceback for it.
        subprocess.Popen(command, pass_fds=[write_end], start_new_session=True) as child,
        open(read_end, "rb") as pipe,
    ):
        os.close(write_end)
        try:
            answer = pipe.read()
        except BaseException:
            child.kill()
            raise
    if not answer:
        raise InputError(f"{reference}: importing it ended Python with status {child.returncode}")
    source: PipelineSource | str = pickle.loads(answer)
    if isinstance(source, str):
        raise InputError(source)
    return source


def send_pipeline(reference: str, descriptor: int) -> None:
    """The child of `_from_module`: import the pipeline, and pickle it or the error to a pipe."""
    from dasktrain.project.code import resolve
    from dasktrain.runner import linux, tracebacks

    linux.die_with_parent()
    os.set_inheritable(descriptor, False)
    project = Path.cwd().resolve()
    sys.path.insert(0, str(project))
    sys.dont_write_bytecode = True
    module = reference.partition(":")[0]
    answer: PipelineSource | str
    try:
        with importing():
            answer = from_python(resolve(reference), project, reference, module.rpartition(".")[2])
    except (Exception, SystemExit) as error:
        problem = tracebacks.describe(error)
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            problem = f'no such file, and no module "{error.name}" in {project}'
        answer = problem if problem.startswith(reference) else f"{reference}: {problem}"
    with open(descriptor, "wb") as pipe:
        pickle.dump(answer, pipe)
    sys.stdout.flush()
    os._exit(0)  # a thread that the module has started must not hold up the run
