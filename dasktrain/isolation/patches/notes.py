"""Append-only files through which the patches in a trial's processes inform a runner or worker.

A note is one letter for its kind, a text and a NUL.
"""

from __future__ import annotations

import os

from ...project.stored_imports import read_bytes

EDITED = "e"
"""The kind of note for a project file that a trial used although it differs from the snapshot."""
UNSTORED = "u"
"""The kind of note for a file of code that a trial ran although the snapshot lacks it."""


def add_note(file: str, kind: str, text: str) -> None:
    """Append a note. The file is opened each time, since the worker rotates it when it is large."""
    descriptor = os.open(os.fsencode(file), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, os.fsencode(f"{kind}{text}\0"))
    finally:
        os.close(descriptor)


def notes_in_order(file: str, kind: str) -> list[str]:
    """The text of each note of this kind, oldest first."""
    notes = os.fsdecode(read_bytes(file)).split("\0")[:-1] if os.path.exists(file) else []
    return [note[1:] for note in notes if note[0] == kind]


def read_notes(file: str, kind: str) -> list[str]:
    """The distinct texts of the notes of this kind, sorted."""
    return sorted(set(notes_in_order(file, kind)))


def workspace_beside(notes: str) -> str:
    """The folder beside a runner's notes file, which holds the runner's sandbox and other files."""
    return f"{notes}-workspace"
