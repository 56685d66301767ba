"""`Run` and `StepResult`, through which users read a run."""

from __future__ import annotations

import html
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from dasktrain.core.state.trial_state import TrialState
from dasktrain.errors import InputError
from dasktrain.project.code import ProjectCode
from dasktrain.record import Record
from dasktrain.spec.schema.settings import suggest
from dasktrain.store.layout import RunFolder
from dasktrain.store.lock import live_master
from dasktrain.store.reading import RunReader
from dasktrain.views.records import Describer
from dasktrain.views.repeats import has_repeats, leading

if TYPE_CHECKING:
    import pandas

_RUN_COLUMNS = ("run_name", "run_folder")


def describe(reader: RunReader) -> Describer:
    """A `Describer` of the run's current state. Call this again to follow a live run."""
    # The lock is checked before the events are read. In the other order, a master that finishes
    # between the two would look as if it had died.
    alive = live_master(reader.folder) is not None
    run = reader.read()
    try:
        run.inputs.plans  # noqa: B018
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"])) or "a key"
        problem = f"this dasktrain does not understand {key} in its pipeline; install a newer one"
        raise InputError(f"{reader.folder.root}: {problem}") from None
    return Describer(reader.folder, run, alive)


def open_run(path: str | os.PathLike[str]) -> Run:
    """Read a run folder, live or ended. Nothing in it is executed.

    Example:
        run = dasktrain.open_run("runs/digits")
        run["search"].best.hps
        run.dataframe()
    """
    reader = RunReader(RunFolder.find(path), tolerant=True)
    run = Run(describe(reader), reader.problems)
    for step, problem in reader.problems.items():
        warnings.warn(f'step "{step}" could not be read to its end: {problem}', stacklevel=2)
    return run


@dataclass(frozen=True, eq=False, repr=False)
class StepResult:
    """One step of a run, with the records of its trials.

    Example:
        step = dasktrain.open_run("runs/digits")["search"]
        print(step.status, len(step.records), step.best.hps)
        top_three = step.kept[:3]
    """

    name: str
    _describer: Describer
    _problem: str | None = None

    @property
    def status(self) -> str:
        """The step's status, such as `running` or `finished`, or else `unreadable`."""
        return "unreadable" if self._problem else self._describer.step_status(self.name)

    @property
    def message(self) -> str | None:
        """Why the step has failed, stopped or cannot be read, if there is a reason to give."""
        message: str | None = self._problem or self._describer.step(self.name)["message"]
        return message

    @cached_property
    def records(self) -> list[Record]:
        """The records of all trials, in the order of their numbers."""
        return self._records(self._describer.run.steps[self.name].trials.values())

    @cached_property
    def kept(self) -> list[Record]:
        """The records that the step keeps, with their models, best first."""
        by_number = {record.worker_id: record for record in self.records}
        kept = self._describer.run.kept(self.name)
        return [by_number[trial.number] for trial in kept if trial.number in by_number]

    @property
    def best(self) -> Record | None:
        """The best kept record, or `None` if the step has kept none."""
        return self.kept[0] if self.kept else None

    @cached_property
    def set_aside(self) -> list[Record]:
        """The records of trials that an updated pipeline excludes. They are never ranked."""
        step = self._describer.run.steps[self.name]
        return self._records([*step.archived, *step.set_aside.values()])

    def unit(self, name: str) -> list[Record]:
        """The records of the unit with this name, one for each repeat.

        Example:
            losses = [each.performance["val_loss"] for each in step.unit("small")]
        """
        units = self.units()
        if name not in units:
            raise KeyError(f'{self.name} has no unit "{name}"; {suggest(name, units)}')
        return units[name]

    def units(self, containing: str = "") -> dict[str, list[Record]]:
        """The records of each unit whose name has `containing` in it, by unit name.

        Example:
            for name, records in step.units("noisy").items():
                print(name, records[0].performance)
        """
        found: dict[str, list[Record]] = {}
        for record in self.records:
            if record.unit is not None and containing in record.unit:
                found.setdefault(record.unit, []).append(record)
        return found

    def dataframe(self) -> pandas.DataFrame:
        """A table with a row for each trial, and a column for each metric and hyperparameter.

        Example:
            step.dataframe().sort_values("val_loss").head()
        """
        return _records_frame([self])

    def history(self) -> pandas.DataFrame:
        """A table with a row for each epoch of each trial, and a column for each metric.

        Example:
            step.history().pivot(index="epoch", columns="worker_id", values="val_loss").plot()
        """
        return _history_frame([self])

    def __repr__(self) -> str:
        return f"<StepResult {self.name}: {self.status}, {len(self.records)} records>"

    def _repr_html_(self, rows: int = 40) -> str:
        """An HTML table of up to `rows` records, starting with the kept ones, best first."""
        heading = f"<b>{html.escape(self.name)}</b>: {self.status}, {len(self.records)} records"
        if not self.records:
            return f"<p>{heading}</p>"
        kept = {record.worker_id: place for place, record in enumerate(self.kept)}
        frame = (
            self.dataframe().drop(columns=["step_name", *_RUN_COLUMNS]).dropna(axis=1, how="all")
        )
        frame = frame.sort_values("worker_id", key=lambda ids: ids.map(kept), kind="stable")
        more = f" (the first {rows} are shown)" if len(frame) > rows else ""
        table = frame.head(rows).to_html(index=False, na_rep="")
        return f"<p>{heading}{more}</p>{self._means_html(rows)}{table}"

    def _means_html(self, rows: int) -> str:
        """For a step of repeats, a list of its settings with the best mean first."""
        run = self._describer.run
        plan = run.inputs.plans[self.name]
        settings = leading(run, self.name)[:rows] if has_repeats(plan) else []
        lines = (
            f"{x.name(self._describer)}: {x.text(x.headline(plan.objectives))}" for x in settings
        )
        return "".join(f"<div>{html.escape(line)}</div>" for line in lines)

    def _records(self, trials: Iterable[TrialState]) -> list[Record]:
        fields_of = self._describer.recorder(self.name)
        records = []
        for trial in trials:
            try:
                records.append(self._record(trial, fields_of))
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                problem = f"{self.name} #{trial.number} cannot be read, and is left out: {error!r}"
                warnings.warn(problem, stacklevel=4)
        return records

    def _record(
        self, trial: TrialState, fields_of: Callable[[TrialState], dict[str, Any]]
    ) -> Record:
        folder, inputs = self._describer.folder, self._describer.run.inputs
        fields = fields_of(trial)
        fields["parts"] = [self._record(part, fields_of) for part in trial.parts]
        weights = folder.weights(self.name, trial)
        listed = folder.root / fields["weights_file"] if weights else None
        snapshot = folder.snapshot(trial.snapshot or inputs.stored.snapshot)
        return Record(
            **fields,
            history=trial.history,
            run_name=inputs.pipeline.name,
            run_folder=folder.root,
            folder=folder.trial(self.name, trial),
            weights_path=listed if listed and listed.exists() else weights,
            _code=ProjectCode(snapshot, Path(inputs.stored.project), env=inputs.pipeline.env),
        )


class Run(Mapping[str, StepResult]):
    """A run as it was when it was opened: a mapping from step name to `StepResult`.

    Example:
        run = dasktrain.open_run("runs/digits")
        for name, step in run.items():
            print(name, step.status)
    """

    def __init__(self, describer: Describer, problems: Mapping[str, str]) -> None:
        self.name: str = describer.run.inputs.pipeline.name
        self.folder: Path = describer.folder.root
        self.status: str = describer.status
        self.crashed: bool = describer.has_crashed
        """Whether the run is `stopped` though nobody asked for that, as after a reboot."""
        self.message: str | None = describer.run.message
        self.commit: str | None = describer.run.inputs.stored.commit
        """The project's git commit, when the pipeline was last stored."""
        self._steps = {
            name: StepResult(name, describer, problems.get(name))
            for name in describer.run.inputs.plans
        }

    def __getitem__(self, name: str) -> StepResult:
        if name not in self._steps:
            raise KeyError(f'there is no step "{name}"; {suggest(name, self._steps)}')
        return self._steps[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._steps)

    def __len__(self) -> int:
        return len(self._steps)

    def __repr__(self) -> str:
        steps = ", ".join(f"{name} {step.status}" for name, step in self.items())
        return f"<Run {self.name} in {self.folder}: {steps}>"

    def dataframe(self) -> pandas.DataFrame:
        """The `StepResult.dataframe` of all steps, as one table.

        Example:
            run.dataframe().groupby("step_name")["val_loss"].min()
        """
        return _records_frame(self.values())

    def history(self) -> pandas.DataFrame:
        """The `StepResult.history` of all steps, as one table.

        Example:
            run.history().query("step_name == 'search' and worker_id == 3")
        """
        return _history_frame(self.values())

    def _repr_html_(self) -> str:
        heading = f"<p><b>{html.escape(self.name)}</b>: {self.status}</p>"
        return heading + "".join(step._repr_html_(rows=10) for step in self.values())


def _frame(rows: list[tuple[Record, dict[str, Any]]], if_empty: Sequence[str]) -> pandas.DataFrame:
    """A table of `rows`, each followed by its record's `outdated` mark, run name and run folder."""
    import pandas

    marked = [row | {"outdated": each.outdated} if each.outdated else row for each, row in rows]
    runs = [(str(record.run_name), str(record.run_folder)) for record, _ in rows]
    frame = pandas.DataFrame(marked, columns=None if rows else list(if_empty))
    frame = frame.rename(columns={name: f"performance.{name}" for name in _RUN_COLUMNS})
    return frame.join(pandas.DataFrame(runs, columns=list(_RUN_COLUMNS)))


def _beside(fixed: dict[str, Any], metrics: dict[str, Any]) -> dict[str, Any]:
    """The fixed columns and then the metrics, with a prefix on any metric whose name is taken."""
    return fixed | {f"performance.{k}" if k in fixed else k: v for k, v in metrics.items()}


def _records_frame(steps: Iterable[StepResult]) -> pandas.DataFrame:
    fixed_columns = ("step_name", "worker_id", "status", "kept", "unit", "repeat", "current_epoch")
    rows = []
    for step in steps:
        kept = {record.worker_id for record in step.kept}
        for record in step.records:
            fields = vars(record) | {"kept": record.worker_id in kept}
            fixed = {name: fields[name] for name in fixed_columns}
            rows.append((record, _beside(fixed, record.performance) | record.hps))
    return _frame(rows, fixed_columns)


def _history_frame(steps: Iterable[StepResult]) -> pandas.DataFrame:
    rows = [
        (record, _beside({"step_name": record.step_name, "worker_id": record.worker_id}, row))
        for step in steps
        for record in step.records
        for row in record.history
    ]
    return _frame(rows, ("step_name", "worker_id", "epoch"))
