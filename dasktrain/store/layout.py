"""Every path of a run folder."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from dasktrain.core.state.trial_state import TrialState
from dasktrain.errors import InputError
from dasktrain.project.markers import REPORTS
from dasktrain.protocol.trial_files import MODEL
from dasktrain.spec.planning.dependencies import RUN_FOLDER

_WORKERS = "workers"


def refuse_as_output(path: Path, flag: str) -> None:
    """Raise `InputError` if `path` is among the files that a run folder has or may get."""
    real = Path(os.path.realpath(path))
    for root in (folder for folder in reversed(real.parents) if os.path.isfile(folder / REPORTS)):
        run, top = RunFolder(root), root / real.relative_to(root).parts[0]
        own = (run.pipeline, run.join, run.html_report, run.output, run.logs, run.code)
        own_too = (run.workers("_").parent, run.visual("_").parent, run.archive("_").parent)
        if top in (*own, *own_too) or top.name.startswith("."):
            raise InputError(
                f"{path} is among the files of the run {root}; give {flag} another path"
            )


@dataclass(frozen=True)
class _Under:
    """An attribute of `RunFolder` that gives a fixed path under its root."""

    name: str

    def __get__(self, folder: RunFolder, owner: type) -> Path:
        return folder.root / self.name


@dataclass(frozen=True)
class RunFolder:
    root: Path

    reports = _Under(REPORTS)
    gitignore = _Under(".gitignore")
    lock = _Under(".lock")
    track_lock = _Under(".track.lock")
    master_note = _Under(".master.json")
    requests = _Under(".requests")
    stop_mark = _Under(".stopped")
    node_list = _Under(".nodes.json")
    incoming = _Under(".incoming")
    pipeline = _Under("pipeline.yaml")
    join = _Under("join.json")
    output = _Under("output")
    html_report = _Under("report.html")
    logs = _Under("logs")
    master_log = _Under("logs/master.log")
    code = _Under("code")

    @classmethod
    def find(cls, path: str | os.PathLike[str]) -> RunFolder:
        """The run that `path` names: its folder, or any of its `.reports` files."""
        found = Path(path).expanduser().resolve()
        if found.name == REPORTS:
            found = found.parent
        if found.parent.name == "output" and (found.parent.parent / REPORTS).is_file():
            found = found.parent.parent
        if not (found / REPORTS).is_file():
            why = f"it has no {REPORTS}" if found.exists() else "it does not exist"
            if found.is_file():
                why = "it is a file, and a pipeline's runs are in runs/ beside it"
            raise InputError(f"{path} is not a run folder: {why}. `dasktrain ls` lists runs")
        return cls(found)

    def job_script(self, name: str) -> Path:
        return self.logs / "jobs" / f"{name}.sh"

    def snapshot(self, name: str) -> Path:
        return self.code / name

    def step_output(self, step: str) -> Path:
        return self.output / step

    def step_reports(self, step: str) -> Path:
        return self.output / step / REPORTS

    def workers(self, step: str) -> Path:
        return self.root / _WORKERS / step

    def visual(self, step: str) -> Path:
        return self.root / "visual" / step

    def archive(self, step: str, revision: int | None = None) -> Path:
        """Where a step's trial folders are moved when a revision starts the step from scratch."""
        return self.root / "set_aside" / step / ("" if revision is None else str(revision))

    def trial(self, step: str, trial: TrialState) -> Path:
        if trial.composite:
            return self.trial(step, trial.composite) / str(trial.subtrial_name)
        if trial.archive is None:
            return self.root.joinpath(_WORKERS, step, str(trial.number))
        return self.archive(step, trial.archive) / str(trial.number)

    def weights(self, step: str, trial: TrialState) -> Path | None:
        return self.trial(step, trial) / trial.weights if trial.weights else None

    def kept_model(self, step: str, trial: TrialState) -> Path | None:
        suffix = trial.weights and trial.weights.removeprefix(MODEL)
        return None if suffix is None else self.step_output(step) / f"model_{trial.number}{suffix}"

    def relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def locate(self, written: str, project: Path) -> Path:
        """The full path for a path written in the pipeline.

        `{local_base_path}` stands for the run folder, and a relative path starts at the project.
        """
        path = os.path.expanduser(written.replace(RUN_FOLDER, str(self.root)))
        return Path(os.path.normpath(project / path))
