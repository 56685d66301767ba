"""Checks that a run reads one version of each file, and a step imports one of each library."""

from __future__ import annotations

from collections.abc import Mapping

from dasktrain.core.state import events
from dasktrain.master.recorder import Recorder
from dasktrain.project.data_files import Stamp
from dasktrain.project.libraries import Library, is_same_version, may_differ, version_here


def take_files(recorder: Recorder, files: Mapping[str, Stamp]) -> str | None:
    """Record that trials have read `files`, or return the name of one whose hash has changed."""
    known = recorder.run.files_read
    for name in files.keys() & known.keys():
        if files[name][2] != known[name][2]:
            return name
    if new := {name: stamp for name, stamp in files.items() if name not in known}:
        recorder.record(events.InputsSeen(files=dict(new)))
    return None


def take_libraries(recorder: Recorder, step: str, libraries: tuple[Library, ...]) -> str | None:
    """Pin the libraries that are new to the step. Returns a message if a node's version differs.

    The head node's version is pinned, or else the first node's.
    """
    for name, version, place in libraries:
        if name not in recorder.run.libraries.get(step, {}):
            pin = (version_here(name, place) or version, place)
            recorder.record(events.InputsSeen(libraries={step: {name: pin}}))
        pinned, folder = recorder.run.libraries[step][name]
        is_free = may_differ(name, recorder.run.inputs.pipeline.may_differ)
        if not is_free and not is_same_version(version, pinned):
            ways = f"install that, or list {name} in the top-level key may_differ"
            if version_here(name, folder) != pinned:
                ways += ", or start the run again with --keep-results"
            return f"it has {name} {version}, and the step uses {pinned}; {ways}"
    return None
