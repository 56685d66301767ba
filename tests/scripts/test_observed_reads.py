"""A read that passes through one of the hooks is still recorded as the script's."""

import json
import os
import subprocess
import sys

from dasktrain.isolation.patches import observer
from dasktrain.isolation.patches.notes import read_notes
from dasktrain.scripts.hooks import installing
from dasktrain.scripts.process import HOOKS
from tests.harness import write_files_in

SCRIPT = "import pathlib; open('a.txt').read(); pathlib.Path('b.txt').read_text()"


def test_reads_are_noted_while_open_is_wrapped_for_the_metrics_file(tmp_path):
    project, snapshot, scratch = (tmp_path / name for name in ("project", "snapshot", "scratch"))
    write_files_in(project, {"t.py": SCRIPT, "a.txt": "1", "b.txt": "2"})
    write_files_in(snapshot, {"t.py": SCRIPT})
    scratch.mkdir()
    notes = str(scratch / "notes")
    settings = {"folder": str(scratch), "saves": None, "metrics_file": r".*/metrics\.csv"}
    variables = os.environ | {
        "PYTHONPATH": f"{observer.DASKTRAIN}isolation/patches/startup",
        "DASKTRAIN_STORED_CODE": f"{snapshot}\n{project}\n{notes}",
        "DASKTRAIN_HOOKS": HOOKS,
        installing.SETTINGS: json.dumps(settings),
    }
    done = subprocess.run([sys.executable, "t.py"], cwd=project, env=variables, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    reads = read_notes(observer.usage_beside(notes), observer.READ)
    assert {note.rpartition("\t")[2] for note in reads} - {"t.py"} == {"a.txt", "b.txt"}
