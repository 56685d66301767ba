"""The test's side of `sample_projects/scripts/gates.py`."""

import shutil

from dasktrain.core.state.events import CheckpointSaved
from tests.harness import ROOT


class Gates:
    def __init__(self, project):
        self._project, self.folder = project, project.base / "gates"
        self.folder.mkdir(exist_ok=True)
        project.env["GATES"] = str(self.folder)
        shutil.copy(ROOT / "tests/sample_projects/scripts/gates.py", project.folder)

    def hold(self, *places):
        for place in places:
            (self.folder / f"hold-{place}").touch()

    def release(self, *places):
        for place in places:
            (self.folder / f"hold-{place}").unlink()

    def reached(self, command, place):
        """Wait until a process reaches the gate `place`, and return its pid.

        Each is reported once.
        """
        mark = self.folder / f"at-{place}"
        command.until(mark.exists, f"coming to {place}")
        pid = int(mark.read_text())
        mark.unlink()
        return pid

    def saved(self, command, step, number, epoch):
        def has_come():
            saved = self._project.events(step, CheckpointSaved)
            return (number, epoch) in {(event.number, event.epoch) for event in saved}

        command.until(has_come, f"the checkpoint of epoch {epoch}")

    @property
    def notes(self):
        path = self.folder / "notes"
        return path.read_text().splitlines() if path.exists() else []
