"""A run's state, from its `.reports` files."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from dasktrain.core.state.events import Event, PipelineStored
from dasktrain.core.state.run_state import RunState
from dasktrain.core.state.step_state import StepState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.errors import InputError
from dasktrain.project.markers import REPORTS
from dasktrain.spec.schema.settings import suggest
from dasktrain.store.journal import DamagedReports, JournalReader
from dasktrain.store.layout import RunFolder


class RunReader:
    """Follows a run, live or ended. Each `refresh` reads only what is new."""

    def __init__(self, folder: RunFolder, *, tolerant: bool = False) -> None:
        self.folder = folder
        self.state: RunState | None = None
        self.run_journal = JournalReader(folder.reports, "run")
        self.step_journals: dict[str, JournalReader] = {}
        self.problems: dict[str, str] = {}
        """The error of each step that could not be read, if the reader is `tolerant`."""
        self._tolerant = tolerant

    def refresh(self) -> RunState | None:
        """Apply the new events and return the state, or `None` if the run has no pipeline yet."""
        for event in self.run_journal.read():
            if self.state is None and isinstance(event, PipelineStored):
                self.state = RunState.beginning(event)
            else:
                _apply(self.state, event, self.folder.reports)
        for name, step in self.state.steps.items() if self.state else ():
            path = self.folder.step_reports(name)
            journal = self.step_journals.setdefault(name, JournalReader(path, "step"))
            try:
                for event in journal.events():
                    _apply(step, event, path)
            except InputError as error:
                if not self._tolerant:
                    raise
                self.problems[name] = str(error)
        return self.state

    def read(self) -> RunState:
        state = self.refresh()
        if state is None:
            raise InputError(f"{self.folder.root} holds no pipeline yet; start it with `run`")
        return state


def _apply(state: RunState | StepState | None, event: Event, path: Path) -> None:
    try:
        assert state is not None, "it comes before the pipeline"
        state.apply(event)
    except (AssertionError, LookupError, TypeError) as error:
        name = type(event).__name__
        raise DamagedReports(
            f"{path}: {name} does not fit the events before it: {error!r}"
        ) from error


def trial_named(run: RunState, name: str, number: int) -> TrialState:
    """The trial that a user names, which may have been set aside."""
    step = step_named(run, name)
    if trial := step.trials.get(number) or step.set_aside.get(number):
        return trial
    known = f"its last is {step.next_number - 1}" if step.next_number else "it has none yet"
    raise InputError(f'step "{name}" has no trial {number}; {known}')


def step_named(run: RunState, name: str) -> StepState:
    if name not in run.inputs.plans:
        raise InputError(f'there is no step "{name}"; {suggest(name, run.inputs.plans)}')
    return run.steps[name]


def runs_in(folder: Path) -> Iterator[RunFolder]:
    """The run folders directly in `folder`, by name."""
    return (RunFolder(path.parent) for path in sorted(folder.glob(f"*/{REPORTS}")))
