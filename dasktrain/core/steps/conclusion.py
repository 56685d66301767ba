"""Whether a step has failed, and the message that it ends with."""

from __future__ import annotations

import itertools
from collections import Counter

from dasktrain.core.state.run_state import entry_of
from dasktrain.core.state.step_state import StepState
from dasktrain.core.state.trial_state import TrialState, WeightsFate
from dasktrain.spec.planning.plan import StepPlan

FIRST_FAILURES = 5
"""A step is given up if this many of its first trials have all failed."""


def early_failure(step: StepState) -> str | None:
    """Why a step is given up before it has run all its trials, if it is."""
    first = list(itertools.islice(step.trials.values(), FIRST_FAILURES))
    if len(first) == FIRST_FAILURES and all(trial.status == "error" for trial in first):
        return _because_of(first[0], f"its first {FIRST_FAILURES} trials all failed")
    return None


def failure(trials: list[TrialState], kept: list[TrialState], allow_failures: bool) -> str | None:
    """Why a step whose trials have all ended has failed, if it has."""
    failed = [trial for trial in trials if trial.status == "error"]
    if not kept:
        counts = sorted(Counter(trial.status for trial in trials).items())
        tally = ", ".join(f"{count} {status}" for status, count in counts) or "no trials"
        cause = failed[0] if failed else next((t for t in trials if t.message), None)
        return _because_of(cause, f"it has nothing to keep ({tally})")
    if failed and not allow_failures:
        return _because_of(failed[0], f"{len(failed)} of {len(trials)} trials failed")
    stuck = next((t for t in kept if t.weights_fate is WeightsFate.UNRECOVERED), None)
    return _because_of(stuck, "a kept trial could not be trained again") if stuck else None


def summary(
    plan: StepPlan, trials: list[TrialState], kept: list[TrialState], first_note: str | None
) -> str | None:
    """The message of a finished step: `first_note`, and why trials are missing from `kept`."""
    count, keep = len(trials), plan.step.keep
    failed = sum(trial.status == "error" for trial in trials)
    pruned = sum(trial.status == "pruned" for trial in trials)
    not_finite = sum(t.status == "finished" and not entry_of(plan, t) for t in trials)
    stopped = sum(trial.was_stopped_by_request for trial in trials)
    is_short = pruned and isinstance(keep, int) and len(kept) < keep
    notes = (
        first_note,
        is_short and f"it keeps {len(kept)}, not {keep}, as the pruner stopped {pruned}",
        failed and f"{failed} of {count} trials failed",
        stopped and f"{stopped} of {count} trials were stopped by `dasktrain stop`",
        not_finite and f"{not_finite} of {count} cannot be kept, as an objective is not finite",
    )
    return "; ".join(note for note in notes if note) or None


def _because_of(trial: TrialState | None, what: str) -> str:
    return f"{what}. Trial {trial.number}: {trial.message}" if trial else what
