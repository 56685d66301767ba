"""The request to start a run, as built from the command line or from `dasktrain.run`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dasktrain.nodes.options import Options, parse_hosts, parse_scheduler
from dasktrain.spec.document import Document
from dasktrain.spec.schema.node_traits import parse_labels
from dasktrain.worker.devices import parse_ids

if TYPE_CHECKING:
    from dasktrain.master.recorder import Recorder


@dataclass(frozen=True)
class PipelineSource:
    """A pipeline as its user wrote it, with its project folder."""

    document: Document
    project: Path
    default_name: str
    objects: Mapping[str, bytes] = field(default_factory=dict)
    """The pickles of the functions and other objects in a pipeline that was built in Python."""
    file: Path | None = None
    """The pipeline's file, unless it was built in Python."""
    script: Path | None = None
    """The script that built the pipeline. Its functions and classes are pickled in `objects`."""


@dataclass(frozen=True, kw_only=True)
class UpdateFlags:
    """The flags that say how to treat a run's existing results, such as `--update`."""

    update: bool = False
    keep_results: bool = False
    redo: tuple[str, ...] = ()
    retry_failed: bool = False


@dataclass(frozen=True, kw_only=True)
class Request:
    source: PipelineSource | None
    """The pipeline to run, or `None` to resume the stored run in `out`."""
    out: Path | None = None
    project: Path | None = None
    """The project's new location, when resuming a run whose project has moved."""
    options: Options = field(default_factory=Options)
    flags: UpdateFlags = field(default_factory=UpdateFlags)
    smoke: bool = False
    detach: Callable[[Recorder], None] | None = None
    """Under `--detach`: leaves the terminal, once the master has started."""
    if_crashed: bool = False
    """Whether to refuse a run that has not crashed, as it may just have been stopped."""
    security: bytes | None = field(default=None, repr=False)
    """The pickled TLS settings of the user's Dask client. The run does not store them."""

    @classmethod
    def from_flags(cls, source: PipelineSource | None, **given: Any) -> Request:
        """Parse the command line's flags: the fields of `Request`, `Options` and `UpdateFlags`."""
        parsers = {"gpu_ids": parse_ids, "scheduler": parse_scheduler, "hosts": parse_hosts}
        for name, parse in parsers.items():
            if given.get(name) is not None:
                given[name] = parse(given[name])
        given["labels"] = parse_labels(given.get("labels") or ()) or None
        given["redo"] = tuple(given["redo"] or ())
        options = {f.name: given.pop(f.name) for f in fields(Options) if f.name in given}
        flags = {f.name: given.pop(f.name) for f in fields(UpdateFlags) if f.name in given}
        return cls(source=source, options=Options(**options), flags=UpdateFlags(**flags), **given)
