"""The file in which a runner's guards tell each other and the worker what its trials have run.

A note is a letter, a path and a NUL. The limits that `guard.py` states hold for this file too.
"""

from __future__ import annotations

import os

EDITED = "e"
"""A note that an edited file was read in the project."""
UNSTORED = "u"
"""A note that code ran which the snapshot lacks."""
STARTED = "s"
"""A note that such a script was started. Eight digits of its checksum come before its path."""
WRITTEN = "w"
"""A note that a trial wrote a script itself, so that the project's is the one to run."""


def read_notes(path: str, kind: str) -> list[str]:
    """The files that guards have noted with this kind."""
    notes = os.fsdecode(read_bytes(path)).split("\0")[:-1] if os.path.exists(path) else []
    return sorted({note[1:] for note in notes if note[0] == kind})


def workspace_beside(notes: str) -> str:
    """The folder for the runner's own files, among which are its commands' folders."""
    return f"{notes}-workspace"


def read_bytes(path: str) -> bytes:
    with open(os.fsencode(path), "rb") as file:  # the audit hook ignores a path given as bytes
        return file.read()
