"""Steps and trials as the plain data of `reports.json`, and helpers that the views share."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from dasktrain.core.search.epochs import epochs_spent
from dasktrain.core.state.events import Metrics, Status
from dasktrain.core.state.run_state import RunState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.store.layout import RunFolder

_SUBTRIAL_FIELDS = (
    "fold",
    "repeat",
    "status",
    "performance",
    "current_epoch",
    "scored_epoch",
    "weights_file",
    "message",
)


def iso(time: float | None) -> str | None:
    if time is None:
        return None
    return datetime.fromtimestamp(time).astimezone().isoformat(timespec="milliseconds")


def finite(metrics: dict[str, float]) -> dict[str, float | None]:
    """The metrics with `None` in place of NaN and infinity, which strict JSON does not have."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def scores_of(trial: TrialState) -> Metrics:
    """A trial's final metrics, or its latest ones while it has not ended."""
    return trial.performance if trial.has_ended else trial.last_metrics


def has_diverged(trial: TrialState, objectives: Iterable[str]) -> bool:
    """Whether the trial has finished with an objective that is NaN or infinite."""
    scores = (trial.performance.get(metric, 0) for metric in objectives)
    return trial.status == "finished" and not all(map(math.isfinite, scores))


def hps_with_unit(trial: TrialState) -> dict[str, Any]:
    return trial.plan.hps | ({"unit": trial.plan.unit} if trial.plan.unit else {})


def names_in(mappings: Iterable[Iterable[str]]) -> list[str]:
    """The keys of all `mappings`, each once, in the order of their first appearance."""
    return list(dict.fromkeys(name for mapping in mappings for name in mapping))


def to_json(value: Any, *, indent: int | None = None, sort_keys: bool = False) -> str:
    return json.dumps(value, allow_nan=False, indent=indent, sort_keys=sort_keys)


def environment_of(trial: TrialState) -> dict[str, Any] | None:
    """A trial's Python and package versions.

    `earlier_packages` has any other versions that a checkpoint or a subtrial was made with.
    """
    seen = [each for training in trial.trainings for each in training.environments]
    if not seen:
        return None
    versions = dict.fromkeys(pair for each in seen for pair in each.packages.items())
    packages = {name: version for each in seen for name, version in each.packages.items()}
    earlier: dict[str, list[str]] = {}
    for name, version in versions:
        if version != packages[name]:
            earlier.setdefault(name, []).append(version)
    environment = {"python": seen[-1].python, "packages": dict(sorted(packages.items()))}
    return environment | {"earlier_packages": earlier} if earlier else environment


@dataclass(frozen=True)
class Describer:
    """Gives the statuses, step summaries and trial records that users see of a run's state."""

    folder: RunFolder
    run: RunState
    alive: bool
    """Whether the run has a master. Without one, nothing is running, whatever the events say."""

    @property
    def status(self) -> Status:
        return "stopped" if self.run.status == "running" and not self.alive else self.run.status

    @property
    def has_crashed(self) -> bool:
        """Whether the run has stopped though nobody asked it to. Its `status` is `stopped`."""
        is_cut_off = self.run.status == "running" or self.run.ended_unasked
        return is_cut_off and self.status == "stopped" and not self.folder.stop_mark.exists()

    def step_status(self, name: str) -> Status:
        status = self.run.steps[name].status if self.run.is_current(name) else "unstarted"
        return "stopped" if status == "running" and not self.alive else status

    def trial_status(self, name: str, trial: TrialState) -> Status:
        step = self.run.steps[name]
        is_current = step.trials.get(trial.number) is (trial.composite or trial)
        if trial.has_ended or (is_current and trial.status == "paused"):
            return trial.status
        active = is_current and self.step_status(name) == "running"
        return "stopped" if trial.attempts and not active else trial.status

    def label(self, trial: TrialState) -> str:
        """The trial's number, with a mark such as "older code" if it is outdated."""
        mark = self.run.outdated(trial)
        return f"#{trial.number} ({mark})" if mark else f"#{trial.number}"

    def scored_trials(self, name: str) -> int:
        """How many trials a step's best was picked from."""
        return sum(bool(scores_of(trial)) for trial in self.run.steps[name].trials.values())

    def step_message(self, name: str) -> str | None:
        step = self.run.steps[name]
        if step.trials and not self.run.is_current(name):
            return "the pipeline was updated; this step has yet to be brought up to date"
        if step.status == "running" and not self.alive:
            return "the master is gone; `dasktrain resume` continues"
        return step.message

    def step(self, name: str) -> dict[str, Any]:
        step = self.run.steps[name]
        if self.run.inputs.plans[name].step.epoch_budget:
            epochs = round(sum(map(epochs_spent, step.trials.values())))
        else:
            epochs = sum(each.epoch for trial in step.trials.values() for each in trial.trainings)
        return {
            "step_name": name,
            "status": self.step_status(name),
            "start_time": iso(step.start_time),
            "end_time": iso(step.end_time),
            "message": self.step_message(name),
            "num_models": len(step.trials),
            "num_epochs": epochs,
            "best_models": [trial.number for trial in self.run.kept(name)],
        }

    def recorder(self, name: str) -> Callable[[TrialState], dict[str, Any]]:
        """A function that gives the record of any trial of the step."""
        step = self.run.steps[name]
        published = {step.trials[n] for n in step.kept} if self.run.is_finished(name) else set()
        objectives = self.run.inputs.plans[name].objectives
        tags = self.run.inputs.pipeline.tags

        def record(trial: TrialState) -> dict[str, Any]:
            place = self.folder.kept_model if trial in published else self.folder.weights
            weights = place(name, trial)
            inputs = self.run.inputs_of(trial)
            last = trial.attempts[-1] if trial.attempts else None
            parts = [{k: each[k] for k in _SUBTRIAL_FIELDS} for each in map(record, trial.parts)]
            return {
                "step_name": name,
                "worker_id": trial.number,
                "status": self.trial_status(name, trial),
                "desc": trial.plan.desc,
                "hps": trial.plan.hps,
                "performance": finite(scores_of(trial)),
                "objectives": objectives,
                "current_epoch": trial.epoch,
                "scored_epoch": trial.scored_epoch,
                "start_time": iso(trial.attempts[0].start if last else trial.end_time),
                "end_time": iso(trial.end_time),
                "message": trial.message,
                "weights_file": self.folder.relative(weights) if weights else None,
                "parent": trial.plan.parent,
                "host": last.host if last else None,
                "devices": last.devices if last else [],
                "attempts": len(trial.attempts),
                "tags": {} if tags is None else tags,
                "unit": trial.plan.unit,
                "repeat": trial.plan.repeat,
                "code": trial.snapshot,
                "commit": inputs.stored.commit if inputs else None,
                "fingerprint": trial.fingerprint,
                "reused_from": trial.reused_from,
                "environment": environment_of(trial),
                "outdated": self.run.outdated(trial),
                **({"fold": trial.plan.desc.get("fold")} if trial.composite else {}),
                **({"parts": parts} if parts else {}),
            }

        return record

    def everything(self) -> dict[str, Any]:
        """The whole content of `reports.json`."""
        names = list(self.run.inputs.plans)
        records = {n: list(map(self.recorder(n), self.run.steps[n].trials.values())) for n in names}
        return {"_steps_": [self.step(name) for name in names], **records}
