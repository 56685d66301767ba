"""A run in a few lines: what closes `run`, and what `status` prints."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from dasktrain.core.trial_state import TrialState
from dasktrain.store.records import Describer

_SHOWN_KEPT = 10
_SHOWN_FAILURES = 5


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes = int(seconds // 60)
    return (
        f"{minutes} min {seconds % 60 // 1:.0f} s"
        if minutes < 60
        else f"{minutes // 60} h {minutes % 60} min"
    )


def pairs(values: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in values.items()
    )


def summary(describer: Describer) -> Iterator[str]:
    run = describer.run
    died = " (its master is gone)" if describer.status != run.status else ""
    yield f"{run.inputs.pipeline.name}: {describer.status}{died}"
    for name in run.inputs.plans:
        yield from _step(describer, name)
    if not run.inputs.stored.smoke:
        yield f"Output: {describer.folder.output}"


def _step(describer: Describer, name: str) -> Iterator[str]:
    step, status = describer.run.steps[name], describer.step_status(name)
    if status == "unstarted":
        yield f"{name}: unstarted"
        return
    counts = Counter(describer.trial_status(name, trial) for trial in step.trials.values())
    reused = sum(trial.reused_from is not None for trial in step.trials.values())
    tally = ", ".join(
        f"{count} {'failed' if kind == 'error' else kind}" for kind, count in counts.items()
    )
    spent = step.elapsed(time.time()) if status == "running" else step.spent
    yield f"{name}: {status}, {duration(spent)}; trials: {tally or 'none'}" + (
        f" ({reused} reused)" if reused else ""
    )
    kept = describer.run.kept(name)
    for trial in kept[:_SHOWN_KEPT]:
        yield from _kept(trial, describer.run.inputs.plans[name].objectives)
    if len(kept) > _SHOWN_KEPT:
        yield f"  and {len(kept) - _SHOWN_KEPT} more kept"
    failed = [trial for trial in step.trials.values() if trial.status == "error"]
    for trial in failed[:_SHOWN_FAILURES]:
        yield f"  #{trial.number} failed: {(trial.message or ' ').splitlines()[-1]}"
    if len(failed) > _SHOWN_FAILURES:
        yield f"  and {len(failed) - _SHOWN_FAILURES} more failures"


def _kept(trial: TrialState, objectives: Mapping[str, str]) -> Iterator[str]:
    # The objectives first, then what is new in an evaluate step, and the rest if it is little.
    ranked = sorted(
        trial.performance, key=lambda m: (m not in objectives, not m.startswith("test"))
    )
    scores = {metric: trial.performance[metric] for metric in ranked[: max(4, len(objectives))]}
    unit = f" {trial.plan.unit}" if trial.plan.unit else ""
    yield f"  #{trial.number}{unit}  {pairs(scores)}".rstrip()
    if trial.plan.hps and trial.plan.index is not None:
        yield f"      {pairs(trial.plan.hps)}"
