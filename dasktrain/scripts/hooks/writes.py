"""Telling the runner before the script writes a score, a checkpoint or a model."""

from __future__ import annotations

import builtins
import functools
import io
import os
import re
import sys

from ...isolation.patches.own_folder import WRITE_FLAGS
from ...isolation.patches.patching import when_imported, wrap
from .training import holds_other_weights, loop_position

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .channel import Channel

_COMPARED_FILES = 4
"""How many saved files are compared with the live weights, which walks all Python objects."""
_after_open: list[Callable[[Any, Any], None]] = []


def watch_saves(channel: Channel, pattern: str) -> None:
    """Announce writes to the absolute paths that match the regular expression `pattern`."""
    compared: set[Any] = set()

    def is_about_to_write(path: Any) -> None:
        if _is_at(path, pattern):
            channel.tell("writes", path=os.path.abspath(os.fsdecode(path)), loop=loop_position())

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & WRITE_FLAGS:
            is_about_to_write(arguments[0])
        elif event in ("os.rename", "os.link", "os.symlink"):
            is_about_to_write(arguments[1])
        elif event in ("os.remove", "shutil.rmtree"):
            is_about_to_write(arguments[0])

    def announce_calls(module: str, name: str, position: int) -> None:
        """Wrap a function that opens its file in compiled code, which raises no audit event."""

        def announced(original: Any, *arguments: Any, **keywords: Any) -> Any:
            for path in arguments[position : position + 1]:
                is_about_to_write(path)
            return original(*arguments, **keywords)

        when_imported(module, lambda imported: wrap(imported, name, announced))

    def save(original: Any, obj: Any, f: Any, *arguments: Any, **keywords: Any) -> Any:
        """Wrap `torch.save`. Saving weights other than the live model's is reported as a load."""
        if len(compared) < _COMPARED_FILES and _is_at(f, pattern) and os.fspath(f) not in compared:
            compared.add(os.fspath(f))
            if holds_other_weights(obj):
                channel.tell("loads")
        return original(obj, f, *arguments, **keywords)

    sys.addaudithook(audit)
    when_imported("torch.serialization", lambda module: wrap(module, "save", save))
    announce_calls("torch.serialization", "_open_zipfile_writer", 0)
    announce_calls("safetensors.torch", "serialize_file", 1)


def watch_output(channel: Channel, hint: str, pipe: str) -> None:
    """Announce printed lines that match the regex `hint`, since they may hold the objective."""

    def may_score(data: bytes) -> bool:
        return b"\n" in data and bool(re.search(hint, data.decode(errors="replace"), re.MULTILINE))

    for stream in (sys.stdout, sys.stderr):
        try:
            is_direct = os.path.samestat(os.fstat(stream.fileno()), os.stat(pipe))
        except (AttributeError, OSError, ValueError):  # the stream is closed, or the trial is over
            continue
        _announce_writes(stream, channel, may_score, is_direct=is_direct)


def watch_metrics_file(channel: Channel, pattern: str) -> None:
    """Wrap `open`, so that each row of the metrics file is flushed and announced as written."""
    longest: dict[str, int] = {}

    def announce(opened: Any, file: Any) -> None:
        if isinstance(opened, io.TextIOWrapper) and opened.writable() and _is_at(file, pattern):
            descriptor, name = opened.fileno(), os.fsdecode(file)

            def is_new(data: bytes) -> bool:  # a script may write all earlier rows again
                size = os.fstat(descriptor).st_size + len(data)
                before, longest[name] = longest.get(name, 0), max(longest.get(name, 0), size)
                return size > before

            opened.reconfigure(line_buffering=True)
            _announce_writes(opened, channel, is_new, is_direct=True)

    _after_open.append(announce)
    wrap_open()


@functools.lru_cache(maxsize=1)  # Python 3.8 has no `cache`
def wrap_open() -> None:
    """Wrap `open` once. A template does so early, since libraries keep references to it."""

    def open_watched(original: Any, file: Any, *arguments: Any, **keywords: Any) -> Any:
        opened = original(file, *arguments, **keywords)
        for watch in _after_open:
            watch(opened, file)
        return opened

    wrap(builtins, "open", open_watched)
    vars(io)["open"] = builtins.open


def _announce_writes(
    stream: Any, channel: Channel, may_score: Callable[[bytes], bool], *, is_direct: bool
) -> None:
    # The hook holds no reference to the stream, which would keep a dropped file from closing.
    descriptor = stream.fileno()

    def write(data: Any) -> int:
        if not may_score(bytes(data)):
            return os.write(descriptor, data)
        channel.tell("scores", loop=loop_position())
        written = os.write(descriptor, data)
        channel.tell("scored", is_direct=is_direct)
        return written

    getattr(stream.buffer, "raw", stream.buffer).write = write


def _is_at(path: Any, pattern: str) -> bool:
    try:
        return bool(re.match(pattern, os.path.abspath(os.fsdecode(path))))
    except (TypeError, OSError):  # a file object or a descriptor, or the folder is gone
        return False
