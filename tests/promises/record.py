"""Records what a release offers and stores, for every later release to be tested against.

    python -m tests.promises.record surface   # adds to released.txt
    python -m tests.promises.record runs      # a half-done and a finished run of a new format
    python -m tests.promises.record command   # and a half-done run of a script
    python -m tests.promises.record folds     # and one with folds that are paused
    python -m tests.promises.record pausing   # a pausing search, half-done and finished
    python -m tests.promises.record fused     # the same of a fused one
    python -m tests.promises.record protocol  # adds this version to protocols.json

Recorded runs hold the project's path and the host's name, so both have to be neutral:

    unshare --mount --uts sh -c 'hostname node1; mount -t tmpfs tmpfs /srv; exec "$@"' - python ...
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import dasktrain
from dasktrain.core.state.events import CheckpointSaved
from dasktrain.store.journal import FORMAT_VERSION
from tests.harness import ROOT, Project
from tests.promises.surface import protocol, surface

FIXTURES = ROOT / "tests" / "fixtures"
# They can be made again, or hold credentials, or belong to the master that was killed.
_LEFT_OUT = shutil.ignore_patterns(
    "join.json", "report.html", "visual", "logs", ".lock", ".master.json", ".gitignore"
)


def record_surface():
    file = FIXTURES / "released.txt"
    earlier = file.read_text().splitlines() if file.exists() else []
    file.write_text("".join(f"{line}\n" for line in sorted({*earlier, *surface()})))


def record_runs():
    with contextlib.closing(Project(Path("/srv"))) as project:
        project.copy("tests/sample_projects/stored")
        notes = project.base / "notes"
        run = project.start_run(env={"STORED_HOLD": "1", "STORED_NOTES": str(notes)})

        def both_hang_after_a_checkpoint():
            saved = [event for event in project.events("fit") if hasattr(event, "delivery")]
            hanging = notes.read_text().count(" 4\n") if notes.exists() else 0
            return hanging == 2 == sum(event.epoch == 3 for event in saved)

        run.until(both_hang_after_a_checkpoint)
        run.kill()
        _keep(project, "half-done")
        project.run()
        _keep(project, "finished")


def record_command():
    with contextlib.closing(Project(Path("/srv"))) as project:
        project.copy("tests/sample_projects/stored_command")
        run = project.start_run(env={"STORED_HOLD": "1"})
        run.until(lambda: 2 in [each.epoch for each in project.events("fit", CheckpointSaved)])
        run.kill()
        _keep(project, "command-half-done")


def record_folds():
    with contextlib.closing(Project(Path("/srv"))) as project:
        project.copy("tests/sample_projects/stored")
        project.file, notes = project.folder / "folds.yaml", project.base / "notes"
        run = project.start_run(cpus=1, env={"STORED_HOLD": "1", "STORED_NOTES": str(notes)})
        run.until(lambda: notes.exists() and " 4\n" in notes.read_text())
        run.kill()
        _keep(project, "folds-half-done")


def record_pausing():
    _record_search("pausing")


def record_fused():
    _record_search("fused")


def _record_search(name):
    with contextlib.closing(Project(Path("/srv"))) as project:
        project.copy("tests/sample_projects/stored_searches")
        project.file, notes = project.folder / f"{name}.yaml", project.base / "notes"
        run = project.start_run(cpus=1, env={"STORED_HOLD": "1", "STORED_NOTES": str(notes)})
        run.until(lambda: notes.exists() and "3" in notes.read_text())
        run.until(lambda: 2 in [each.epoch for each in project.events("search", CheckpointSaved)])
        run.kill()
        _keep(project, f"{name}-half-done")
        project.run(cpus=1)
        _keep(project, f"{name}-finished")


def record_protocol():
    """A version that has been released keeps its entry, since its workers exist."""
    file = FIXTURES / "protocols.json"
    earlier = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps({dasktrain.__version__: protocol()} | earlier, indent=1) + "\n")


def _keep(project, state):
    """It fails if the fixture exists: a recorded run is never made anew."""
    shutil.copytree(project.out, FIXTURES / f"format-{FORMAT_VERSION}-{state}", ignore=_LEFT_OUT)


if __name__ == "__main__":
    globals()[f"record_{sys.argv[1]}"]()
