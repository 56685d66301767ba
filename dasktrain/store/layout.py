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
    """Raise `InputError` if `path` is one that any run uses, or may come to use."""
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
class RunFolder:
    root: Path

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

    @property
    def reports(self) -> Path:
        return self.root / REPORTS

    @property
    def gitignore(self) -> Path:
        return self.root / ".gitignore"

    @property
    def lock(self) -> Path:
        return self.root / ".lock"

    @property
    def track_lock(self) -> Path:
        return self.root / ".track.lock"

    @property
    def master_note(self) -> Path:
        return self.root / ".master.json"

    @property
    def requests(self) -> Path:
        return self.root / ".requests"

    @property
    def node_list(self) -> Path:
        return self.root / ".nodes.json"

    @property
    def incoming(self) -> Path:
        return self.root / ".incoming"

    @property
    def pipeline(self) -> Path:
        return self.root / "pipeline.yaml"

    @property
    def join(self) -> Path:
        return self.root / "join.json"

    @property
    def output(self) -> Path:
        return self.root / "output"

    @property
    def html_report(self) -> Path:
        return self.root / "report.html"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def master_log(self) -> Path:
        return self.logs / "master.log"

    @property
    def code(self) -> Path:
        return self.root / "code"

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
