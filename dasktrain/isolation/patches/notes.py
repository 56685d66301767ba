"""The file in which a runner's guards tell each other and the worker what its trials have run.

A note is a letter, a path and a NUL. The limits that `guard.py` states hold for this file too.
"""

from __future__ import annotations

import os

from ...project.stored_imports import read_bytes

EDITED = "e"
"""A note that an edited file was read in the project."""
UNSTORED = "u"
"""A note that code ran which the snapshot lacks."""


def read_notes(path: str, kind: str) -> list[str]:
    """The files that guards have noted with this kind."""
    notes = os.fsdecode(read_bytes(path)).split("\0")[:-1] if os.path.exists(path) else []
    return sorted({note[1:] for note in notes if note[0] == kind})


def add_note(notes: str, kind: str, path: str) -> None:
    with open(notes, "ab") as file:
        file.write(os.fsencode(f"{kind}{path}\0"))


def workspace_beside(notes: str) -> str:
    """The folder for the runner's own files, among which are those of its trials' view."""
    return f"{notes}-workspace"
