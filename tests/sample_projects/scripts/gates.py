"""Lets a test see what a script does, and hold it at a place. The folder is outside the run."""

import os
import time
from pathlib import Path

FOLDER = Path(os.environ.get("GATES", "unset"))  # a test that loads a model imports this too


def note(*words):
    with (FOLDER / "notes").open("a") as file:
        file.write(" ".join(map(str, words)) + "\n")


def hold(place):
    """Waits for as long as the test keeps a file named for this place."""
    if (FOLDER / f"hold-{place}").exists():
        (FOLDER / f".{os.getpid()}").write_text(str(os.getpid()))
        (FOLDER / f".{os.getpid()}").rename(FOLDER / f"at-{place}")
    while (FOLDER / f"hold-{place}").exists():
        time.sleep(0.02)
